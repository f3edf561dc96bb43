//! The baseline: the same files and checksum over plain TCP, one copy at a time.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use anyhow::Result;

use crate::file::{Sink, Source};
use crate::protocol::{self, CHUNK, MAX_VERDICT, Offer, PATIENCE, STORED};

pub(crate) fn send(source: &mut Source, offer: &Offer, to: &str) -> Result<blake3::Hash> {
    let mut stream = prepare(TcpStream::connect(to)?)?;
    let header = offer.to_bytes();
    stream.write_all(&[&u16::try_from(header.len())?.to_be_bytes(), &header[..]].concat())?;
    let mut chunk = vec![0; CHUNK];
    for (_, _, len) in offer.chunks() {
        source.read(&mut chunk[..len])?;
        stream.write_all(&chunk[..len])?;
    }
    let digest = source.finish()?;
    stream.write_all(digest.as_bytes())?;
    let mut verdict = Vec::new();
    stream.take(MAX_VERDICT as u64).read_to_end(&mut verdict)?;
    if verdict == STORED { Ok(digest) } else { Err(protocol::refusal(&verdict)) }
}

pub(crate) fn serve(folder: &Path, address: &str) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    writeln!(std::io::stdout(), "listening on {}", listener.local_addr()?)?;
    loop {
        let mut stream = prepare(listener.accept()?.0)?;
        let outcome = store(folder, &mut stream);
        let _ = stream.write_all(&protocol::verdict(&outcome));
        outcome.unwrap_or_else(|error| eprintln!("gave up: {error:#}"));
    }
}

fn store(folder: &Path, stream: &mut TcpStream) -> Result<()> {
    let (mut chunk, mut len, mut digest) = (vec![0; CHUNK], [0; 2], [0; blake3::OUT_LEN]);
    stream.read_exact(&mut len)?;
    let header = &mut chunk[..u16::from_be_bytes(len).into()];
    stream.read_exact(header)?;
    let offer = Offer::from_bytes(header)?;
    let mut sink = Sink::create(folder, &offer)?;
    for (_, _, len) in offer.chunks() {
        stream.read_exact(&mut chunk[..len])?;
        sink.write(&chunk[..len])?;
    }
    stream.read_exact(&mut digest)?;
    sink.finish(&digest)
}

fn prepare(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}
