//! Makes another peer of ours, faulty or just different, by changing what passes between it and the tester.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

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
    /// Ends in this way instead of sending a frame that the function picks.
    Instead(fn(&Frame) -> bool, Ending),
    /// Sends these bytes and closes, if the function gives any for what has come of the Request.
    Answers(fn(&[u8]) -> Option<Vec<u8>>),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending {
    Silence,
    Close,
    Reset,
}

impl Ending {
    fn befall(self, mut tester: &TcpStream) {
        match self {
            Self::Silence => {
                let _ = std::io::copy(&mut tester, &mut std::io::sink());
                thread::sleep(Duration::from_secs(30));
            }
            Self::Close => {
                let _ = tester.shutdown(Shutdown::Write);
                let _ = std::io::copy(&mut tester, &mut std::io::sink());
            }
            // The reset leaves when the other direction's thread has let go of the socket too.
            Self::Reset => {
                let _ = socket2::SockRef::from(tester).set_linger(Some(Duration::ZERO));
                let _ = tester.shutdown(Shutdown::Read);
            }
        }
    }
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
                    if let Some(ending) = forward(&from, &to, sender, &frames, flaw, &mut rest) {
                        return ending.befall(if sender == Role::Initiator { &from } else { &to });
                    }
                    let _ = to.write_all(&rest).and_then(|()| std::io::copy(&mut &from, &mut to));
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    address
}

/// Returns when the stream ends or cannot be followed, with what has not been passed on in `bytes`.
/// If the flaw ends the connection, it returns how.
fn forward(
    from: &TcpStream,
    mut to: &TcpStream,
    sender: Role,
    frames: &[OnceLock<StartupFrame>; 2],
    flaw: Flaw,
    bytes: &mut Vec<u8>,
) -> Option<Ending> {
    let fill = |bytes: &mut Vec<u8>| {
        let mut chunk = [0; 16_384];
        { from }.read(&mut chunk).ok().filter(|len| *len > 0).map(|len| bytes.extend(&chunk[..len]))
    };
    let ours = loop {
        fill(bytes)?;
        if let (Flaw::Request(change), Role::Initiator) | (Flaw::Reply(change), Role::Responder) =
            (flaw, sender)
            && bytes.len() >= StartupFrame::HEADER_LEN
        {
            change(bytes);
        }
        if let (Flaw::Answers(answer), Role::Initiator) = (flaw, sender)
            && let Some(answer) = answer(bytes)
        {
            return { from }.write_all(&answer).ok().map(|()| Ending::Close);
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
                .set(Field::CrcFlip, fpdu.verify_crc().is_err().into());
            let changed = match (flaw, sender) {
                (Flaw::Takes(picks, change), Role::Initiator)
                | (Flaw::Sends(picks, change), Role::Responder)
                    if picks(&frame) =>
                {
                    change(frame)
                }
                (Flaw::Instead(picks, ending), Role::Responder) if picks(&frame) => {
                    return to.write_all(&wire).ok().map(|()| ending);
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
