//! Makes a faulty peer of a correct one, by changing what passes between it and the tester.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::thread;

use iwarp_harness::{Field, Frame, Role, StartupFrame};
use iwarp_mpa::{Decoder, Encoder, Negotiated};

#[derive(Clone, Copy)]
pub(crate) enum Flaw {
    None,
    /// Changes the Request, or as much as has come, before the peer sees it.
    Request(fn(&mut Vec<u8>)),
    Reply(fn(&mut Vec<u8>)),
    /// Changes the frames that the peer gets, if the first function picks them.
    Takes(fn(&Frame) -> bool, fn(Frame) -> Vec<Frame>),
    /// Changes the frames that it sends.
    Sends(fn(&Frame) -> bool, fn(Frame) -> Vec<Frame>),
}

/// The address of `server` with `flaw`.
pub(crate) fn relay(server: SocketAddr, flaw: Flaw) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(server) else { continue };
            let frames = Arc::<[OnceLock<StartupFrame>; 2]>::default();
            for (from, to, sender) in [(&near, &far, Role::Initiator), (&far, &near, Role::Responder)] {
                let (from, mut to, frames) =
                    (from.try_clone().unwrap(), to.try_clone().unwrap(), frames.clone());
                thread::spawn(move || {
                    let mut rest = Vec::new();
                    let _ = to.set_nodelay(true);
                    forward(&from, &to, sender, &frames, flaw, &mut rest);
                    let _ = to.write_all(&rest).and_then(|()| std::io::copy(&mut &from, &mut to));
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    address
}

/// Returns when the stream ends or cannot be followed, with what has not been passed on in `bytes`.
fn forward(
    mut from: &TcpStream,
    mut to: &TcpStream,
    sender: Role,
    frames: &[OnceLock<StartupFrame>; 2],
    flaw: Flaw,
    bytes: &mut Vec<u8>,
) -> Option<()> {
    let mut fill = |bytes: &mut Vec<u8>| {
        let mut chunk = [0; 16_384];
        from.read(&mut chunk).ok().filter(|len| *len > 0).map(|len| bytes.extend(&chunk[..len]))
    };
    let ours = loop {
        fill(bytes)?;
        if let (Flaw::Request(change), Role::Initiator) | (Flaw::Reply(change), Role::Responder) =
            (flaw, sender)
            && bytes.len() >= StartupFrame::HEADER_LEN
        {
            change(bytes);
        }
        if let Some(frame) = StartupFrame::parse(bytes, sender).ok()? {
            break frames[sender as usize].get_or_init(|| frame);
        }
    };
    to.write_all(bytes.drain(..ours.wire_len()).as_slice()).ok()?;

    fill(bytes).or((!bytes.is_empty()).then_some(()))?;
    let framing = Negotiated::framing_only(ours, frames[sender.peer() as usize].get()?).send;
    let (mut decoder, mut encoder) = (Decoder::new(framing), Encoder::new(framing));
    loop {
        let mut wire = Vec::new();
        while let Some(fpdu) = decoder.peek(bytes) {
            let pad = fpdu.pad().first().copied().unwrap_or(0);
            let frame = Frame::raw(fpdu.to_vec())
                .set(Field::Pad, pad.into())
                .set(Field::CrcFlip, fpdu.verify().is_err().into());
            let changed = match (flaw, sender) {
                (Flaw::Takes(picks, change), Role::Initiator)
                | (Flaw::Sends(picks, change), Role::Responder)
                    if picks(&frame) =>
                {
                    change(frame)
                }
                _ => vec![frame],
            };
            wire.extend(changed.iter().flat_map(|frame| frame.encode(&mut encoder)));
            decoder.advance(fpdu.wire().len());
            bytes.drain(..fpdu.wire().len());
        }
        to.write_all(&wire).ok()?;
        fill(bytes)?;
    }
}
