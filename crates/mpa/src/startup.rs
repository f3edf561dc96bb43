//! The Request and Reply frames (RFC 5044 7.1.1, RFC 6581 6 and 9).

use std::fmt;

use nom::Parser;
use nom::number::complete::{be_u8, be_u16};

/// The most private data that a frame carries, the enhanced word included.
pub const MAX_PRIVATE_DATA: usize = 512;

const KEY_LEN: usize = 16;
const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECT: u8 = 0x20;
const ENHANCED: u8 = 0x10;

/// Which startup frame a side sends. It need not match who opened the TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Sends the Request.
    Initiator,
    /// Sends the Reply.
    Responder,
}

impl Role {
    /// The other side.
    pub fn peer(self) -> Self {
        match self {
            Self::Initiator => Self::Responder,
            Self::Responder => Self::Initiator,
        }
    }

    /// The key that opens this side's frame.
    pub fn key(self) -> &'static [u8; KEY_LEN] {
        match self {
            Self::Initiator => b"MPA ID Req Frame",
            Self::Responder => b"MPA ID Rep Frame",
        }
    }

    fn frame_name(self) -> &'static str {
        match self {
            Self::Initiator => "Request",
            Self::Responder => "Reply",
        }
    }
}

/// The empty message with which an initiator says "ready to receive" (RFC 6581 9.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rtr {
    /// An RDMA Read of no bytes.
    Read,
    /// An RDMA Write of no bytes.
    Write,
    /// A Send of no bytes.
    Send,
}

/// A set of [`Rtr`] types.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct RtrSet(u8);

impl RtrSet {
    /// No type.
    pub const NONE: Self = Self(0);

    /// Whether `rtr` is in the set.
    pub fn contains(self, rtr: Rtr) -> bool {
        self.0 & Self::from(rtr).0 != 0
    }

    /// The members, in the order of preference that suits most hardware: Read, Write, Send.
    pub fn iter(self) -> impl Iterator<Item = Rtr> {
        [Rtr::Read, Rtr::Write, Rtr::Send].into_iter().filter(move |rtr| self.contains(*rtr))
    }

    /// The preferred type among those in both sets.
    pub fn common(self, other: Self) -> Option<Rtr> {
        Self(self.0 & other.0).iter().next()
    }
}

impl From<Rtr> for RtrSet {
    fn from(rtr: Rtr) -> Self {
        Self(1 << rtr as u8)
    }
}

impl FromIterator<Rtr> for RtrSet {
    fn from_iter<I: IntoIterator<Item = Rtr>>(types: I) -> Self {
        Self(types.into_iter().fold(0, |set, rtr| set | Self::from(rtr).0))
    }
}

impl fmt::Debug for RtrSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// The enhanced word that opens the private data when flag S is set (RFC 6581 9).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Enhanced {
    /// Flag A: the peer-to-peer model, in which the initiator sends an RTR.
    pub peer_to_peer: bool,
    /// Flags B, C and D. They mean nothing without flag A.
    pub rtr: RtrSet,
    /// The sender's inbound Read depth, in 14 bits.
    pub ird: u16,
    /// The sender's outbound Read depth, in 14 bits.
    pub ord: u16,
}

impl Enhanced {
    /// Bytes on the wire.
    pub const LEN: usize = 4;
    /// As an IRD or ORD: the application settles this depth itself (RFC 6581 9.1).
    pub const UNNEGOTIATED: u16 = 0x3fff;

    const PEER_TO_PEER: u32 = 1 << 31;
    const RTR_FLAGS: [(Rtr, u32); 3] = [(Rtr::Send, 1 << 30), (Rtr::Write, 1 << 15), (Rtr::Read, 1 << 14)];

    fn from_word(word: u32) -> Self {
        Self {
            peer_to_peer: word & Self::PEER_TO_PEER != 0,
            rtr: Self::RTR_FLAGS.iter().filter(|(_, flag)| word & flag != 0).map(|(rtr, _)| *rtr).collect(),
            ird: (word >> 16) as u16 & Self::UNNEGOTIATED,
            ord: word as u16 & Self::UNNEGOTIATED,
        }
    }

    fn to_word(self) -> u32 {
        let rtr: u32 =
            Self::RTR_FLAGS.iter().filter(|(rtr, _)| self.rtr.contains(*rtr)).map(|(_, f)| f).sum();
        let depths =
            u32::from(self.ird & Self::UNNEGOTIATED) << 16 | u32::from(self.ord & Self::UNNEGOTIATED);
        rtr | depths | if self.peer_to_peer { Self::PEER_TO_PEER } else { 0 }
    }
}

/// An MPA Request or Reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StartupFrame {
    /// Who sends it, and so which of the two it is.
    pub sender: Role,
    /// Flag M: the sender wants markers in what it receives.
    pub markers: bool,
    /// Flag C: the sender wants CRCs.
    pub crc: bool,
    /// Flag R: the responder rejects the connection. It means nothing in a Request.
    pub reject: bool,
    /// The MPA revision.
    pub revision: u8,
    /// Present when flag S is set, from revision 2 on.
    pub enhanced: Option<Enhanced>,
    /// The application's private data.
    pub private_data: Vec<u8>,
}

impl StartupFrame {
    /// Bytes before the private data.
    pub const HEADER_LEN: usize = 20;

    /// How long `bytes` must be to make progress: to the end of the frame if its header is there, and
    /// otherwise to the end of the header. Fails on the first byte that rules out a frame from `sender`.
    pub fn wanted(bytes: &[u8], sender: Role) -> Result<usize, StartupError> {
        Ok(Self::HEADER_LEN + header(bytes, sender)?.map_or(0, |(_, _, len)| len))
    }

    /// Parses the frame at the start of `bytes`, or gives `None` if some of it is missing.
    pub fn parse(bytes: &[u8], sender: Role) -> Result<Option<Self>, StartupError> {
        let Some((flags, revision, len)) = header(bytes, sender)? else { return Ok(None) };
        let Some(mut data) = bytes[Self::HEADER_LEN..].get(..len) else { return Ok(None) };
        let mut enhanced = None;
        // Before revision 2, flag S is one of the reserved bits that a receiver ignores.
        if flags & ENHANCED != 0 && revision >= 2 {
            let (word, rest) = data.split_first_chunk().ok_or(StartupError::NoEnhancedWord)?;
            (enhanced, data) = (Some(Enhanced::from_word(u32::from_be_bytes(*word))), rest);
        }
        let [markers, crc, reject] = [MARKERS, CRC, REJECT].map(|flag| flags & flag != 0);
        Ok(Some(Self { sender, markers, crc, reject, revision, enhanced, private_data: data.to_vec() }))
    }

    /// The frame's length on the wire.
    pub fn wire_len(&self) -> usize {
        Self::HEADER_LEN + self.enhanced.map_or(0, |_| Enhanced::LEN) + self.private_data.len()
    }

    /// The frame's bytes. The length of the private data is not checked.
    pub fn encode(&self) -> Vec<u8> {
        let flags = [
            (self.markers, MARKERS),
            (self.crc, CRC),
            (self.reject, REJECT),
            (self.enhanced.is_some(), ENHANCED),
        ];
        let mut out = Vec::with_capacity(self.wire_len());
        out.extend(self.sender.key());
        out.extend([flags.iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum(), self.revision]);
        out.extend(((self.wire_len() - Self::HEADER_LEN) as u16).to_be_bytes());
        out.extend(self.enhanced.iter().flat_map(|word| word.to_word().to_be_bytes()));
        out.extend(&self.private_data);
        out
    }
}

impl fmt::Display for StartupFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rejecting = if self.reject && self.sender == Role::Responder { " (reject)" } else { "" };
        write!(f, "MPA {}{rejecting} rev={}", self.sender.frame_name(), self.revision)?;
        for (set, name) in [(self.crc, " CRC"), (self.markers, " markers")] {
            f.write_str(if set { name } else { "" })?;
        }
        if let Some(word) = self.enhanced {
            write!(f, " IRD={} ORD={}", word.ird, word.ord)?;
            if word.peer_to_peer {
                write!(f, " RTR={:?}", word.rtr)?;
            }
        }
        match self.private_data.len() {
            0 => Ok(()),
            len => write!(f, " private={len}B"),
        }
    }
}

/// Flags, revision and PD_Length.
fn header(bytes: &[u8], sender: Role) -> Result<Option<(u8, u8, usize)>, StartupError> {
    let (key, rest) = bytes.split_at(bytes.len().min(KEY_LEN));
    if !sender.key().starts_with(key) {
        return Err(match sender.peer().key().starts_with(key) {
            true => StartupError::SameRole(sender.peer()),
            false => StartupError::NotMpa(key.to_vec()),
        });
    }
    let fields: nom::IResult<_, _, ()> = (be_u8, be_u8, be_u16).parse(rest);
    match fields {
        Ok((_, (_, _, len))) if usize::from(len) > MAX_PRIVATE_DATA => {
            Err(StartupError::PrivateDataLength(len))
        }
        Ok((_, (flags, revision, len))) => Ok(Some((flags, revision, len.into()))),
        Err(_) => Ok(None),
    }
}

/// Why a peer's startup frame is unusable. The connection must then be closed (RFC 5044 7.1.2).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StartupError {
    /// The key is wrong; these bytes came in its place.
    #[error("the peer does not speak MPA: it opened with \"{}\" (RFC 5044 7.1.1)", .0.escape_ascii())]
    NotMpa(Vec<u8>),
    /// Both sides took this role.
    #[error("the peer sent an MPA {}, as this side does (RFC 5044 7.1.2)", .0.frame_name())]
    SameRole(Role),
    /// PD_Length is over the limit.
    #[error("the peer announced {0} bytes of private data, over the limit of 512 (RFC 5044 7.1.1)")]
    PrivateDataLength(u16),
    /// Flag S is set, but the private data is too short for the enhanced word.
    #[error("the peer set flag S but sent no enhanced word (RFC 6581 6)")]
    NoEnhancedWord,
    /// A revision other than 1 or 2, or a Reply in a later one than its Request.
    #[error("the peer uses MPA revision {0}, which does not fit this connection (RFC 5044 7.1.1)")]
    Revision(u8),
}
