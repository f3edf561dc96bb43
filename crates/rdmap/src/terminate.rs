//! The Terminate message and its error codes (RFC 5040 4.8).

use std::fmt;

use iwarp_ddp::{EncodedHeader, Header, Target};
use iwarp_mpa::FpduError;

use crate::{Opcode, Queue, ReadRequest};

const HAS_LENGTH: u8 = 0x80;
const HAS_HEADER: u8 = 0x40;
const HAS_READ_REQUEST: u8 = 0x20;
const CONTROL_LEN: usize = 4;

/// The layer that found an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layer {
    /// Layer 0.
    Rdmap,
    /// Layer 1.
    Ddp,
    /// Layer 2.
    Mpa,
    /// A number that no RFC assigns.
    Unknown(u8),
}

/// The layer, error type and error code of a Terminate. Unknown values survive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cause {
    layer: u8,
    error_type: u8,
    code: u8,
}

macro_rules! causes {
    ($($name:ident = $layer:literal / $error_type:literal / $code:literal, $section:literal, $text:literal;)*) => {
        impl Cause {
            $(
                #[doc = concat!($layer, "/", $error_type, "/", stringify!($code), ": ", $text, " (RFC ", $section, ").")]
                pub const $name: Self = Self::new($layer, $error_type, $code);
            )*

            fn entry(self) -> Option<(&'static str, &'static str)> {
                match self.canonical().numbers() {
                    $(($layer, $error_type, $code) => Some(($text, concat!("RFC ", $section))),)*
                    // Any code goes with this type (RFC 5040 4.8).
                    (0, 0, _) => Self::LOCAL_CATASTROPHIC.entry(),
                    _ => None,
                }
            }
        }
    };
}

causes! {
    LOCAL_CATASTROPHIC = 0/0/0x00, "5040 7.1", "a local failure at the sender of the Terminate";
    SOURCE_INVALID_STAG = 0/1/0x00, "5040 7.2", "a request names an invalid STag";
    SOURCE_BOUNDS = 0/1/0x01, "5040 7.2", "a request reaches outside its buffer";
    ACCESS_RIGHTS = 0/1/0x02, "5040 7.2", "the buffer's access rights forbid the request";
    SOURCE_NOT_ASSOCIATED = 0/1/0x03, "5040 7.2", "a request names an STag of another stream";
    SOURCE_OFFSET_WRAP = 0/1/0x04, "5040 7.2", "a request's tagged offset wraps";
    CANNOT_INVALIDATE = 0/1/0x09, "5040 5.3", "the STag cannot be invalidated";
    PROTECTION_UNSPECIFIED = 0/1/0xff, "5040 4.8", "an unspecified protection error";
    RDMAP_VERSION = 0/2/0x05, "5040 7.2", "invalid RDMAP version";
    UNEXPECTED_OPCODE = 0/2/0x06, "5040 7.2", "unexpected opcode";
    STREAM_CATASTROPHIC = 0/2/0x07, "5040 4.8", "an operation that the stream cannot survive";
    GLOBAL_CATASTROPHIC = 0/2/0x08, "5040 4.8", "an operation that the device cannot survive";
    OPERATION_CANNOT_INVALIDATE = 0/2/0x09, "5040 5.3", "the STag cannot be invalidated";
    OPERATION_UNSPECIFIED = 0/2/0xff, "5040 4.8", "a malformed message";
    DDP_CATASTROPHIC = 1/0/0x00, "5041 7.2", "a local failure in placement";
    INVALID_STAG = 1/1/0x00, "5041 7.1", "a tagged segment names an invalid STag or one without write access";
    BOUNDS = 1/1/0x01, "5041 7.1", "a tagged segment reaches outside its buffer";
    STAG_NOT_ASSOCIATED = 1/1/0x02, "5041 7.1", "a tagged segment names an STag of another stream";
    OFFSET_WRAP = 1/1/0x03, "5041 7.1", "a segment's tagged offset wraps";
    TAGGED_VERSION = 1/1/0x04, "5041 4.1", "invalid DDP version in a tagged segment";
    INVALID_QUEUE = 1/2/0x01, "5041 7.1", "invalid queue number";
    NO_BUFFER = 1/2/0x02, "5041 7.1", "no receive buffer is posted, or too many Reads are outstanding";
    MSN_RANGE = 1/2/0x03, "5041 7.1", "the message sequence number is out of range";
    INVALID_OFFSET = 1/2/0x04, "5041 7.1", "the message offset is outside the receive buffer";
    TOO_LONG = 1/2/0x05, "5041 7.1", "the message is too long for the receive buffer";
    UNTAGGED_VERSION = 1/2/0x06, "5041 4.1", "invalid DDP version in an untagged segment";
    TCP_LOST = 2/0/0x01, "5044 8", "the TCP connection was closed or lost";
    CRC = 2/0/0x02, "5044 8", "an FPDU's CRC is wrong";
    MARKER = 2/0/0x03, "5044 8", "a marker and the length fields disagree";
    INVALID_STARTUP = 2/0/0x04, "5044 8", "invalid MPA Request or Reply";
    MPA_CATASTROPHIC = 2/0/0x05, "6581 8", "a local failure in connection setup";
    INSUFFICIENT_IRD = 2/0/0x06, "6581 9.1", "the inbound Read depth is too small";
    NO_MATCHING_RTR = 2/0/0x07, "6581 9.2", "no RTR type in common";
}

impl Cause {
    /// A cause from its three numbers. The first two have four bits each.
    pub const fn new(layer: u8, error_type: u8, code: u8) -> Self {
        Self { layer: layer & 0x0f, error_type: error_type & 0x0f, code }
    }

    /// The layer that found the error.
    pub fn layer(self) -> Layer {
        [Layer::Rdmap, Layer::Ddp, Layer::Mpa]
            .get(usize::from(self.layer))
            .map_or(Layer::Unknown(self.layer), |l| *l)
    }

    /// The layer, error type and error code as numbers.
    pub fn numbers(self) -> (u8, u8, u8) {
        (self.layer, self.error_type, self.code)
    }

    /// The same error under the numbers of this type's constants: compare this with them.
    ///
    /// Chelsio and Intel adapters send MPA's errors as 2/3/code, since RFC 5041 7.2 sets type 3 aside for
    /// the layer below. RFC 6581 8 later chose 2/0/code. Any other cause is returned as it is.
    pub fn canonical(self) -> Self {
        match self.numbers() {
            (2, 3, code @ 1..=7) => Self::new(2, 0, code),
            _ => self,
        }
    }

    /// The error in words, if an RFC defines it.
    pub fn description(self) -> Option<&'static str> {
        self.entry().map(|(text, _)| text)
    }

    /// Where the error is defined, such as `"RFC 5041 7.1"`.
    pub fn section(self) -> Option<&'static str> {
        self.entry().map(|(_, section)| section)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layer, error_type, code } = *self;
        let name = ["RDMAP", "DDP", "MPA"].get(usize::from(layer)).unwrap_or(&"layer");
        match self.entry() {
            Some((text, section)) => write!(f, "{text} ({name} {layer}/{error_type}/{code:#04x}, {section})"),
            None => write!(f, "an error that no RFC defines ({name} {layer}/{error_type}/{code:#04x})"),
        }
    }
}

impl From<iwarp_ddp::Error> for Cause {
    fn from(error: iwarp_ddp::Error) -> Self {
        let (error_type, code) = error.code();
        Self::new(1, error_type, code)
    }
}

impl From<FpduError> for Cause {
    fn from(error: FpduError) -> Self {
        match error {
            FpduError::Crc { .. } => Self::CRC,
            FpduError::Marker { .. } => Self::MARKER,
        }
    }
}

/// The sizes of a Send that found no receive, or one that was too short. See [`Terminate::misfit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Misfit {
    /// The bytes of the Send, up to the end of the segment that was refused.
    pub message_len: u64,
    /// That segment was the last. If not, the Send is longer still: DDP does not say by how much.
    pub whole: bool,
    /// The bytes that the receive holds. It is `None` if there was no receive, or if the peer made the Terminate.
    pub receive_len: Option<usize>,
}

/// The body of a Terminate. It keeps the bytes as they came, and any bytes will do: a peer's last
/// words are never an error of their own.
#[derive(Clone, PartialEq, Eq)]
pub struct Terminate {
    body: Box<[u8]>,
    receive_len: ReceiveLen,
}

/// The length of the receive that was too short, which only the side that made a Terminate knows. It is not on
/// the wire, so it never makes two Terminates unequal.
#[derive(Clone, Copy, Eq)]
struct ReceiveLen(Option<u32>);

impl PartialEq for ReceiveLen {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Terminate {
    /// A Terminate with nothing attached.
    pub fn new(cause: Cause) -> Self {
        Self::from_bytes(&[cause.layer << 4 | cause.error_type, cause.code, 0, 0])
    }

    /// A Terminate that carries the offending segment's length and header, and perhaps its Read Request.
    pub fn about(
        cause: Cause,
        segment_len: u16,
        header: &EncodedHeader,
        request: Option<&ReadRequest>,
    ) -> Self {
        let mut body = Self::new(cause).body.into_vec();
        body[2] = HAS_LENGTH | HAS_HEADER | request.map_or(0, |_| HAS_READ_REQUEST);
        body.extend(segment_len.to_be_bytes());
        body.extend(&**header);
        body.extend(request.iter().flat_map(|request| request.encode()));
        Self::from_bytes(&body)
    }

    /// Notes, for this side alone, the length of the receive that a Send did not fit.
    pub(crate) fn with_receive_len(self, len: usize) -> Self {
        Self { receive_len: ReceiveLen(Some(len.try_into().unwrap_or(u32::MAX))), ..self }
    }

    /// Wraps a received body.
    pub fn from_bytes(body: &[u8]) -> Self {
        Self { body: body.into(), receive_len: ReceiveLen(None) }
    }

    /// The bytes on the wire.
    pub fn as_bytes(&self) -> &[u8] {
        &self.body
    }

    /// What the sender meant, allowing for [`has_siw_bit_order`](Self::has_siw_bit_order).
    pub fn cause(&self) -> Cause {
        let stated = self.stated_cause();
        if self.has_siw_bit_order() {
            Cause::new(stated.error_type, stated.layer, stated.code)
        } else {
            stated
        }
    }

    /// The cause when read strictly as RFC 5040 4.8 lays it out.
    pub fn stated_cause(&self) -> Cause {
        Cause::new(self.byte(0) >> 4, self.byte(0), self.byte(1))
    }

    /// Whether the bit fields look reversed, as Linux siw sends them on little-endian machines: layer
    /// and type in each other's place, and flags M, D and R at the wrong end of their byte.
    pub fn has_siw_bit_order(&self) -> bool {
        let stated = self.stated_cause();
        let only_swapped_makes_sense = stated.entry().is_none()
            && Cause::new(stated.error_type, stated.layer, stated.code).entry().is_some();
        match self.byte(2) {
            0 => only_swapped_makes_sense,
            1..=7 => only_swapped_makes_sense || self.body.len() > CONTROL_LEN,
            _ => false,
        }
    }

    /// The length of the offending segment, if flag M is set.
    pub fn segment_len(&self) -> Option<u16> {
        let field = self.body.get(CONTROL_LEN..)?.first_chunk()?;
        self.flag(HAS_LENGTH).then(|| u16::from_be_bytes(*field))
    }

    /// The DDP header of the offending segment, if flag D is set.
    pub fn header(&self) -> Option<Header> {
        Header::parse(self.body.get(CONTROL_LEN + 2..)?).filter(|_| self.flag(HAS_HEADER))
    }

    /// What was left of the offending Read Request, if flag R is set.
    pub fn read_request(&self) -> Option<ReadRequest> {
        let before =
            self.header().map_or(self.segment_len().map_or(0, |_| 2), |header| 2 + header.wire_len());
        ReadRequest::parse(self.body.get(CONTROL_LEN + before..)?).filter(|_| self.flag(HAS_READ_REQUEST))
    }

    /// The sizes involved, if the Terminate says that a Send found no receive or one that was too short.
    pub fn misfit(&self) -> Option<Misfit> {
        let header = self.header().filter(|_| matches!(self.cause(), Cause::NO_BUFFER | Cause::TOO_LONG))?;
        let Target::Untagged { queue, offset, .. } = header.target else { return None };
        let is_send = Opcode::from_control(header.ulp_control).is_some_and(Opcode::is_send);
        let payload_len = usize::from(self.segment_len()?).checked_sub(header.wire_len())?;
        (is_send && queue == Queue::Send as u32).then_some(Misfit {
            message_len: u64::from(offset) + payload_len as u64,
            whole: header.last,
            receive_len: self.receive_len.0.map(|len| len as usize),
        })
    }

    fn flag(&self, flag: u8) -> bool {
        self.byte(2) & if self.has_siw_bit_order() { flag.reverse_bits() } else { flag } != 0
    }

    fn byte(&self, index: usize) -> u8 {
        self.body.get(index).copied().unwrap_or(0)
    }
}

impl fmt::Debug for Terminate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Terminate({self})")
    }
}

impl fmt::Display for Terminate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cause())?;
        if let Some(Misfit { message_len, whole, receive_len }) = self.misfit() {
            write!(f, ": a Send of {}{message_len} bytes found ", if whole { "" } else { "at least " })?;
            match (receive_len, self.cause()) {
                (Some(len), _) => write!(f, "a receive of {len}")?,
                (None, Cause::TOO_LONG) => f.write_str("a shorter receive")?,
                (None, _) => f.write_str("no receive")?,
            }
        }
        if self.has_siw_bit_order() {
            let raw = u32::from_be_bytes([0, 1, 2, 3].map(|index| self.byte(index)));
            write!(f, " [in Linux siw's reversed bit order: {raw:08x}]")?;
        }
        Ok(())
    }
}
