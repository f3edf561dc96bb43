//! A TCP connection in memory, which can be made to fail at a chosen byte.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};

use iwarp_rdmap::Transport;

/// What happens to the byte at some offset of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// These bits are flipped.
    Flip(u8),
    /// The connection is reset in its place.
    Reset,
    /// A FIN comes in its place.
    Fin,
}

/// One direction.
#[derive(Default)]
pub struct Pipe {
    pub bytes: VecDeque<u8>,
    pub capacity: usize,
    pub written: usize,
    pub writes: usize,
    pub damage: Option<(usize, Damage)>,
    pub closed: bool,
    pub reset: bool,
}

/// One end, for one call. It moves at most `quantum` bytes at a time.
pub struct Wire<'a> {
    pub input: &'a mut Pipe,
    pub output: &'a mut Pipe,
    pub quantum: usize,
    pub mss: usize,
}

impl Transport for Wire<'_> {
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match self.input {
            Pipe { bytes, .. } if !bytes.is_empty() => {
                let mut ready = &bytes.as_slices().0[..self.quantum.min(bytes.as_slices().0.len())];
                ready.read_vectored(into).inspect(|len| drop(bytes.drain(..*len)))
            }
            Pipe { reset: true, .. } => Err(ErrorKind::ConnectionReset.into()),
            Pipe { closed: true, .. } => Ok(0),
            _ => Err(ErrorKind::WouldBlock.into()),
        }
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        self.output.writes += 1;
        let pipe = &mut *self.output;
        if pipe.reset || pipe.closed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let (before, start) = (pipe.bytes.len(), pipe.written);
        let mut room = pipe.capacity.saturating_sub(before).min(self.quantum);
        for piece in from {
            let piece = &piece[..piece.len().min(room)];
            pipe.bytes.extend(piece);
            (room, pipe.written) = (room - piece.len(), pipe.written + piece.len());
        }
        match pipe.damage.take_if(|(at, _)| *at < pipe.written) {
            Some((at, Damage::Flip(bits))) => pipe.bytes[before + at - start] ^= bits,
            Some((at, damage)) => {
                pipe.bytes.truncate(before + at - start);
                (pipe.closed, pipe.reset) = (true, damage == Damage::Reset);
                self.input.reset |= pipe.reset;
            }
            None => {}
        }
        Some(pipe.written - start).filter(|len| *len > 0).ok_or(ErrorKind::WouldBlock.into())
    }

    fn shutdown(&mut self) {
        self.output.closed = true;
    }

    fn mss(&mut self) -> usize {
        self.mss
    }
}
