//! Enough of rping's protocol to tell whether a far end has taken a message in.

use std::ops::{Deref, DerefMut};

use iwarp_mpa::{Config, Role, StartupFrame};

use crate::expect::NOWHERE;
use crate::{Frame, Mismatch, Opcode, Peer, ReadRequest, RemoteAddress, Stag};

/// The length of each of rping's Sends, and of its one receive buffer.
pub(crate) const MESSAGE_LEN: usize = 16;
/// The length of a ping: what `rping -s` takes without `-S`.
pub(crate) const TEXT_LEN: usize = 64;
const SOURCE: RemoteAddress = RemoteAddress::new(Stag(0x0a0b_0c01), 0x1_0000_1000);
const SINK: RemoteAddress = RemoteAddress::new(Stag(0x0a0b_0d02), 0x2_0000_2000);

/// A connection to a far end that waits for our next [`message`](Self::message): an rping server or
/// client, or any service at all. It is a [`Peer`] as well.
#[derive(Debug)]
pub struct Session {
    peer: Peer,
    /// The private data for a service whose upper layer is unknown. An empty Read then stands for a round.
    service: Option<Vec<u8>>,
    /// What a server is asked to read and write back, ending in a NUL.
    pub(crate) text: Vec<u8>,
    /// The source that a client has advertised, and its length.
    pub(crate) source: (RemoteAddress, u32),
}

impl Session {
    pub(crate) fn new(peer: Peer) -> Self {
        Self { peer, service: None, text: text(TEXT_LEN), source: Default::default() }
    }

    /// A session with any service that accepts this private data.
    pub(crate) fn with_service(mut peer: Peer, private_data: &[u8]) -> Self {
        peer.ignores_upper_layer = true;
        Self { service: Some(private_data.to_vec()), ..Self::new(peer) }
    }

    /// Starts MPA in this side's role. Returns the far end's startup frame.
    pub(crate) fn start(&mut self, config: &Config) -> Result<StartupFrame, Mismatch> {
        let private_data = self.service.clone().unwrap_or_default();
        let theirs = if self.role() == Role::Initiator {
            self.initiate(config, &private_data)
        } else {
            self.respond(config, &private_data)
        }?;
        self.begin().map(|()| theirs)
    }

    /// Call it after a startup done by hand: a client speaks first.
    pub(crate) fn begin(&mut self) -> Result<(), Mismatch> {
        if self.role() == Role::Responder && self.service.is_none() {
            self.source = self.expect_advert()?;
        }
        Ok(())
    }

    /// The payload that the far end waits for.
    pub(crate) fn payload(&self) -> Vec<u8> {
        advert(SOURCE, self.text.len())
    }

    /// An untagged message that the far end will answer: rping's next Send, or for any other service an
    /// empty Read Request.
    pub fn message(&self) -> Frame {
        if self.service.is_some() { Frame::read(SINK, 0, NOWHERE) } else { Frame::send(self.payload()) }
    }

    /// Sends frames that add up to [`message`](Self::message), and sees the round through.
    pub fn deliver(&mut self, frames: impl IntoIterator<Item = Frame>) -> Result<(), Mismatch> {
        self.send_all(frames);
        self.confirm()
    }

    /// A plain round, which proves that the far end still serves this connection.
    pub fn ping(&mut self) -> Result<(), Mismatch> {
        self.deliver([self.message()])
    }

    /// Finishes the round that [`message`](Self::message) started, and checks its data.
    pub fn confirm(&mut self) -> Result<(), Mismatch> {
        if self.service.is_some() {
            return self.expect_read_response(SINK, 0).map(drop);
        }
        if self.role() == Role::Initiator {
            let (request, text) = (self.expect_read()?, self.text.clone());
            self.serve(&request, &text);
            return self.expect_echo();
        }
        let (sink, _) = self.expect_advert()?;
        self.echo(sink)
    }

    /// A server's Read of the text.
    pub(crate) fn expect_read(&mut self) -> Result<ReadRequest, Mismatch> {
        let (request, len) = (self.expect_read_request()?, self.text.len());
        let asked = format_args!("a Read of {} bytes from {}", request.len, request.source);
        let fits = (request.source, request.len as usize) == (SOURCE, len);
        Mismatch::unless(fits, format_args!("a Read of {len} bytes from {SOURCE}"), asked).map(|()| request)
    }

    /// The rest of a server's round, once its Read has been answered.
    pub(crate) fn expect_echo(&mut self) -> Result<(), Mismatch> {
        self.expect_send()?;
        let _ = self.peer.send(Frame::send(advert(SINK, self.text.len())));
        let write = self.expect(&[Opcode::Write])?;
        let came = format_args!(
            "\"{}\" at {}",
            write.payload[..write.payload.len().min(80)].escape_ascii(),
            write.address().unwrap_or_default()
        );
        let fits = write.payload == self.text && write.address() == Some(SINK);
        Mismatch::unless(fits, format_args!("the text written back to {SINK}"), came)?;
        self.expect_send().map(drop)
    }

    /// The rest of a client's round, once it has advertised its sink.
    pub(crate) fn echo(&mut self, sink: RemoteAddress) -> Result<(), Mismatch> {
        let (source, len) = self.source;
        let text = self.read(source, len)?;
        let segment_len = self.segment_len();
        for (index, part) in text.chunks(segment_len).enumerate() {
            let _ = self.send(Frame::write(sink + (index * segment_len) as u64, part));
        }
        let _ = self.peer.send(self.message());
        self.begin()
    }

    pub(crate) fn expect_advert(&mut self) -> Result<(RemoteAddress, u32), Mismatch> {
        let mut message = self.expect(&[Opcode::Send, Opcode::SendSolicited, Opcode::ReadRequest])?;
        // Adapters open with an empty Read in revision 1 too, where nothing announces it.
        if message.opcode == Opcode::ReadRequest {
            let read = ReadRequest::parse(&message.payload).filter(|read| read.len == 0);
            self.serve(&read.ok_or_else(|| Mismatch::new("rping's Send", "a Read Request for data"))?, &[]);
            message.payload = self.expect_send()?;
        }
        let message = message.payload;
        let fields = message[..].try_into().map(u128::from_be_bytes);
        let fields = fields.map_err(|_| {
            Mismatch::new("rping's Send of 16 bytes", format_args!("one of {}", message.len()))
        })?;
        Ok((RemoteAddress::new(Stag((fields >> 32) as u32), (fields >> 64) as u64), fields as u32))
    }
}

impl Deref for Session {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        &self.peer
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Peer {
        &mut self.peer
    }
}

pub(crate) fn text(len: usize) -> Vec<u8> {
    (b'a'..=b'z').cycle().take(len - 1).chain([0]).collect()
}

fn advert(at: RemoteAddress, len: usize) -> Vec<u8> {
    [&at.offset.to_be_bytes()[..], &at.stag.0.to_be_bytes(), &(len as u32).to_be_bytes()].concat()
}
