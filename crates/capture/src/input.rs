//! A window on a file's bytes, compressed or not.

use std::io::{self, Read};

use crate::unpack::unpack;

const FIRST_CAPACITY: usize = 256 * 1024;

/// A failure ends the input, so that all before it is still decoded.
pub(crate) struct Input<'a> {
    reader: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    failure: Option<io::Error>,
}

impl<'a> Input<'a> {
    pub(crate) fn open(file: impl Read + 'a) -> io::Result<Self> {
        Ok(Self { reader: unpack(file)?, buffer: vec![0; FIRST_CAPACITY], start: 0, end: 0, failure: None })
    }

    /// The next `len` bytes, unless the input ends first.
    pub(crate) fn peek(&mut self, len: usize) -> Option<&[u8]> {
        while self.held().len() < len && self.failure.is_none() {
            if self.start > 0 {
                self.buffer.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
            }
            // Bytes make the buffer grow; a length field alone does not.
            if self.end == self.buffer.len() {
                self.buffer.resize(2 * self.end, 0);
            }
            match self.reader.read(&mut self.buffer[self.end..]) {
                Ok(0) => break,
                Ok(read) => self.end += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.failure = Some(error),
            }
        }
        self.held().get(..len)
    }

    /// Drops bytes that [`peek`](Self::peek) has shown.
    pub(crate) fn advance(&mut self, len: usize) {
        self.start += len;
    }

    pub(crate) fn held(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub(crate) fn into_failure(self) -> Option<io::Error> {
        self.failure
    }
}
