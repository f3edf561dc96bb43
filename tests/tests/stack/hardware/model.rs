//! Strict stand-ins for adapters. They are models built from driver source, not results from hardware.

use std::io::Read;

use iwarp_harness::{
    Cause, Event, Frame, Opcode, Peer, ReadRequest, RemoteAddress, Role, Rtr, Stag, StartupFrame,
};
use iwarp_mpa::{Enhanced, Framing, RtrSet};
use iwarp_rdmap::Segment;

/// The link's MSS, which the tests set on the socket.
pub(super) const MSS: u16 = 1460;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Model {
    /// Chelsio T4 to T6 under Linux.
    Cxgb4,
    /// Intel X722 and E810.
    Irdma,
    /// Marvell FastLinQ.
    Qedr,
    /// Windows on a Chelsio T4.
    WindowsT4,
}

/// Why a stand-in gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Revision,
    FrameInPieces,
    BytesAfterFrame,
    PrivateData,
    NoPeerToPeer,
    RtrType,
    Depths,
    NoCrc,
    StagZero,
    FpduTooLong,
    Unsupported,
    BadTerminate,
    /// Not a refusal: the connection ended.
    Gone,
}

pub(super) struct StandIn {
    model: Model,
    pub(super) peer: Peer,
}

use Model::*;

impl StandIn {
    pub(super) fn new(model: Model, peer: Peer) -> Self {
        Self { model, peer }
    }

    /// Resets the connection, unless `holds`.
    fn insist(&mut self, holds: bool, why: Refusal) -> Result<(), Refusal> {
        if !holds {
            self.peer.reset_on_drop();
        }
        holds.then_some(()).ok_or(why)
    }

    fn terminate<T>(&mut self, cause: Cause, why: Refusal) -> Result<T, Refusal> {
        // Chelsio and Intel give MPA's errors type 3, which RFC 5041 7.2 sets aside for the layer below.
        let cause = match cause.numbers() {
            (2, 0, code) if self.model != Qedr => Cause::new(2, 3, code),
            _ => cause,
        };
        let _ = self.peer.send(Frame::terminate(cause));
        Err(why)
    }

    fn frame(&self, sender: Role, enhanced: Option<Enhanced>) -> StartupFrame {
        let (revision, private_data) = match self.model {
            WindowsT4 => (1, [16_u32, 16].map(u32::to_be_bytes).concat()),
            _ => (if enhanced.is_some() { 2 } else { 1 }, Vec::new()),
        };
        StartupFrame { sender, markers: false, crc: true, reject: false, revision, enhanced, private_data }
    }

    /// One read stands for one TCP segment.
    fn hear(&mut self) -> Result<StartupFrame, Refusal> {
        let (mut bytes, mut len) = ([0; 2048], 0);
        let frame = loop {
            len += self
                .peer
                .stream()
                .read(&mut bytes[len..])
                .ok()
                .filter(|len| *len > 0)
                .ok_or(Refusal::Gone)?;
            match StartupFrame::parse(&bytes[..len], self.peer.role().peer()).unwrap() {
                Some(frame) => break frame,
                None => self.insist(self.model != Irdma, Refusal::FrameInPieces)?,
            }
        };
        let (revisions, private_data) = match self.model {
            Cxgb4 => (0..=2, 255),
            Irdma | Qedr => (1..=2, 512),
            WindowsT4 => (1..=1, 255),
        };
        self.insist(revisions.contains(&frame.revision), Refusal::Revision)?;
        self.insist(frame.wire_len() - StartupFrame::HEADER_LEN <= private_data, Refusal::PrivateData)?;
        // irdma throws such bytes away, which loses the connection too.
        self.insist(frame.wire_len() == len || self.model == Qedr, Refusal::BytesAfterFrame)?;
        match self.model {
            Irdma if frame.revision == 2 => {
                let word = frame.enhanced.unwrap_or_default();
                self.insist(word.peer_to_peer, Refusal::NoPeerToPeer)?;
                self.insist(word.rtr.contains(Rtr::Read) || word.rtr.contains(Rtr::Write), Refusal::RtrType)?;
            }
            WindowsT4 => {
                let depths =
                    frame.private_data.as_chunks::<4>().0.iter().take(2).filter(|depth| **depth != [0; 4]);
                self.insist(depths.count() == 2, Refusal::Depths)?;
                self.insist(frame.crc, Refusal::NoCrc)?;
            }
            _ => {}
        }
        // All of them use CRCs whatever the peer says, and send markers when asked.
        self.peer.set_framing(
            Framing { crc: true, markers: frame.markers },
            Framing { crc: true, markers: false },
        );
        Ok(frame)
    }

    pub(super) fn initiate(&mut self) -> Result<(), Refusal> {
        self.initiate_in(if self.model == WindowsT4 { 1 } else { 2 })
    }

    /// Chelsio and Intel retry in revision 1 after a reset, and then still open with an empty Read.
    pub(super) fn initiate_in(&mut self, revision: u8) -> Result<(), Refusal> {
        let (offer, ird, ord): (&[Rtr], _, _) = match self.model {
            Cxgb4 | WindowsT4 => (&[Rtr::Read], 32, 1),
            Irdma => (&[Rtr::Read, Rtr::Write], 16, 127),
            Qedr => (&[Rtr::Read, Rtr::Write, Rtr::Send], 32, 32),
        };
        let word = Enhanced { peer_to_peer: true, rtr: offer.iter().copied().collect(), ird, ord };
        self.peer.send_startup(&self.frame(Role::Initiator, Some(word).filter(|_| revision == 2)));
        let Some(reply) = self.hear()?.enhanced else { return self.send_rtr(Rtr::Read) };
        let rtr = word.rtr.common(reply.rtr).filter(|_| reply.peer_to_peer);
        match self.model {
            Cxgb4 if rtr.is_none() || reply.rtr.contains(Rtr::Write) => {
                self.terminate(Cause::NO_MATCHING_RTR, Refusal::RtrType)?
            }
            Qedr if rtr.is_none() => self.terminate(Cause::NO_MATCHING_RTR, Refusal::RtrType)?,
            Cxgb4 | Qedr if reply.ord > ird => self.terminate(Cause::INSUFFICIENT_IRD, Refusal::Depths)?,
            Irdma => {
                self.insist(reply.ord <= ird && (reply.ird > 0 || rtr != Some(Rtr::Read)), Refusal::Depths)?
            }
            _ => {}
        }
        self.send_rtr(rtr.unwrap())
    }

    fn send_rtr(&mut self, rtr: Rtr) -> Result<(), Refusal> {
        let (source, sink) = if self.model == Irdma { (0x1234, 0xabcd) } else { (1, 1) };
        let [source, sink] = [source, sink].map(|stag| RemoteAddress::new(Stag(stag), 1));
        let _ = self.peer.send(match rtr {
            Rtr::Read => Frame::read(sink, 0, source),
            Rtr::Write => Frame::write(RemoteAddress::default(), []),
            Rtr::Send => Frame::send([]),
        });
        if rtr == Rtr::Read {
            assert_eq!(Segment::parse(&self.next()?).unwrap().header, Opcode::ReadResponse.tagged(sink));
        }
        Ok(())
    }

    pub(super) fn respond(&mut self) -> Result<(), Refusal> {
        let asked = self.hear()?.enhanced;
        // What the firmware waits for is not always what the Reply names.
        let (mut awaited, mut word) = (RtrSet::from(Rtr::Read), None);
        if let Some(asked) = asked {
            let offer = if asked.peer_to_peer { asked.rtr } else { RtrSet::NONE };
            let named;
            (named, awaited) = match self.model {
                Cxgb4 if offer.contains(Rtr::Write) => (Rtr::Read.into(), Rtr::Write.into()),
                Qedr => (offer, offer),
                _ => [RtrSet::from_iter(offer.iter().find(|rtr| *rtr != Rtr::Send)); 2].into(),
            };
            let ird = if self.model == Irdma { 127 } else { asked.ord.clamp(1, 32) };
            word = Some(Enhanced {
                peer_to_peer: named != RtrSet::NONE,
                rtr: named,
                ird,
                ord: asked.ird.min(32),
            });
        }
        self.peer.send_startup(&self.frame(Role::Responder, word));
        if awaited == RtrSet::NONE || word.is_none() && matches!(self.model, Irdma | Qedr) {
            return Ok(());
        }
        let first = self.next()?;
        let segment = Segment::parse(&first).unwrap();
        match (segment.opcode().unwrap(), ReadRequest::parse(segment.payload)) {
            (Opcode::ReadRequest, Some(read)) if read.len == 0 && awaited.contains(Rtr::Read) => {
                self.peer.serve(&read, &[])
            }
            (Opcode::Write, _) if segment.payload.is_empty() && awaited.contains(Rtr::Write) => {}
            (Opcode::Send, _) if segment.payload.is_empty() && awaited.contains(Rtr::Send) => {}
            _ => self.terminate(Cause::LOCAL_CATASTROPHIC, Refusal::RtrType)?,
        }
        Ok(())
    }

    /// Answers a Write to an STag with the wrong key. Intel's code for that is one that no RFC defines.
    pub(super) fn refuse_stag(&mut self) {
        let cause = if self.model == Irdma { Cause::new(0, 2, 0) } else { Cause::INVALID_STAG };
        let _ = self.peer.send(Frame::terminate(cause));
    }

    /// The next ULPDU, if the adapter would take it.
    pub(super) fn next(&mut self) -> Result<Vec<u8>, Refusal> {
        let ulpdu = match self.peer.receive_within(iwarp_tests::endpoint::PATIENCE) {
            Event::Fpdu(ulpdu) => ulpdu,
            Event::Malformed(_) => return self.terminate(Cause::CRC, Refusal::NoCrc),
            _ => return Err(Refusal::Gone),
        };
        let segment = Segment::parse(&ulpdu).unwrap();
        let (opcode, chelsio) = (segment.opcode().unwrap(), matches!(self.model, Cxgb4 | WindowsT4));
        let longest = if self.model == Cxgb4 { 16_384 } else { MSS.into() };
        let read = ReadRequest::parse(segment.payload).filter(|_| opcode == Opcode::ReadRequest);
        let stag_0 = segment.header.is_tagged() && ulpdu[2..6] == [0; 4]
            || read.is_some_and(|read| read.source.stag.0 == 0 || read.sink.stag.0 == 0);
        match opcode {
            _ if (ulpdu.len() + 6).next_multiple_of(4) > longest => {
                self.terminate(Cause::CRC, Refusal::FpduTooLong)
            }
            _ if stag_0 && chelsio => self.terminate(Cause::INVALID_STAG, Refusal::StagZero),
            Opcode::AtomicRequest => self.terminate(Cause::UNEXPECTED_OPCODE, Refusal::Unsupported),
            Opcode::Immediate if matches!(self.model, Qedr | WindowsT4) => {
                self.terminate(Cause::UNEXPECTED_OPCODE, Refusal::Unsupported)
            }
            Opcode::Terminate if self.model == Irdma && segment.header != opcode.untagged(1, None) => {
                self.terminate(Cause::OPERATION_UNSPECIFIED, Refusal::BadTerminate)
            }
            _ => Ok(ulpdu),
        }
    }

    /// The payload of the next message, which must be of this type, and in order.
    pub(super) fn message(&mut self, opcode: Opcode) -> Vec<u8> {
        let mut payload = Vec::new();
        loop {
            let ulpdu = self.next().unwrap();
            let segment = Segment::parse(&ulpdu).unwrap();
            // An empty Write means nothing, and a slow answer may bring one.
            if segment.opcode() == Some(Opcode::Write) && segment.payload.is_empty() {
                continue;
            }
            assert_eq!(segment.opcode(), Some(opcode));
            payload.extend(segment.payload);
            if segment.header.last {
                return payload;
            }
        }
    }
}
