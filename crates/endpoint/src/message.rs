//! What is sent, and what is received.

use std::fmt;
use std::ops::Deref;

use bytes::Bytes;
use rnic_sim::{Buffer, Completion, SendRequest, Stag};

use crate::requests::Hold;

/// A Send from the peer, or its Immediate Data. It derefs to its bytes.
#[derive(Clone)]
pub struct Message {
    bytes: Vec<u8>,
    solicited: bool,
    invalidated: Option<Stag>,
    immediate: Option<u64>,
    written: usize,
}

impl Message {
    /// Copies the bytes out, so that a short message does not hold a buffer made for the longest.
    pub(crate) fn new(received: &Completion) -> Self {
        let Completion { solicited, invalidated, immediate, len, .. } = *received;
        let bytes = received.data().unwrap_or_default().to_vec();
        Self { bytes, solicited, invalidated, immediate, written: immediate.map_or(0, |_| len) }
    }

    /// The bytes, without a copy.
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes
    }

    /// The value, if this is Immediate Data. Such a message has no bytes.
    pub fn immediate(&self) -> Option<u64> {
        self.immediate
    }

    /// For Immediate Data that follows a Write, how many bytes that Write placed. Otherwise 0.
    pub fn written(&self) -> usize {
        self.written
    }

    /// Whether the peer marked the message with [`SendOptions::solicited`].
    pub fn is_solicited(&self) -> bool {
        self.solicited
    }

    /// The STag of the loan that this message ended, if the peer used [`SendOptions::invalidate`].
    pub fn invalidated(&self) -> Option<Stag> {
        self.invalidated
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Compares the bytes alone.
impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for Message {
    fn eq(&self, other: &T) -> bool {
        self.bytes == other.as_ref()
    }
}

impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        message.bytes
    }
}

impl From<Message> for Bytes {
    fn from(message: Message) -> Self {
        message.bytes.into()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 64;
        if let Some(immediate) = self.immediate {
            return write!(f, "Message(immediate {immediate:#x})");
        }
        let more = if self.len() > SHOWN { "..." } else { "" };
        write!(f, "Message({} bytes: \"{}{more}\")", self.len(), self[..self.len().min(SHOWN)].escape_ascii())
    }
}

/// Bytes to send or write. An operation owns its bytes, so that it can outlive a cancelled future.
///
/// | made from | cost |
/// |---|---|
/// | `Vec<u8>`, `String`, [`Bytes`], [`Message`], [`Loan::slice`](crate::Loan::slice) | none |
/// | an array, or a reference to bytes or text | a copy |
///
/// To send the same large buffer many times, clone a [`Bytes`].
#[derive(Debug)]
pub struct Payload {
    pub(crate) buffer: Buffer,
    /// The loan that the bytes lie in, if any.
    pub(crate) hold: Option<Hold>,
}

impl From<Buffer> for Payload {
    fn from(buffer: Buffer) -> Self {
        Self { buffer, hold: None }
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Buffer::from(bytes).into()
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Buffer::from(bytes).into()
    }
}

impl From<Message> for Payload {
    fn from(message: Message) -> Self {
        message.bytes.into()
    }
}

impl<const N: usize> From<[u8; N]> for Payload {
    fn from(bytes: [u8; N]) -> Self {
        Buffer::inline(&bytes).into()
    }
}

impl<T: AsRef<[u8]> + ?Sized> From<&T> for Payload {
    fn from(bytes: &T) -> Self {
        Buffer::inline(bytes.as_ref()).into()
    }
}

/// Chooses among the four kinds of Send, for [`Connection::send_with`](crate::Connection::send_with).
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct SendOptions {
    solicited: bool,
    invalidate: Option<Stag>,
}

impl SendOptions {
    /// A plain Send.
    pub fn new() -> Self {
        Self::default()
    }

    /// Marks the message as urgent: it wakes a verbs program that sleeps through other messages.
    pub fn solicited(mut self) -> Self {
        self.solicited = true;
        self
    }

    /// Ends the peer's loan with this STag as the message arrives. The peer terminates the connection if it
    /// has no such loan.
    pub fn invalidate(mut self, stag: Stag) -> Self {
        self.invalidate = Some(stag);
        self
    }

    pub(crate) fn request(self, id: u64, data: Buffer) -> SendRequest {
        let request = match self.invalidate {
            Some(stag) => SendRequest::send_with_invalidate(id, data, stag),
            None => SendRequest::send(id, data),
        };
        if self.solicited { request.solicited() } else { request }
    }
}
