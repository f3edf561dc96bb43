//! What one case of the fuzzer does.

use crate::rping::TEXT_LEN;
use crate::{Field, Opcode, Role, Rtr, StartupField};

/// One case. It names frames and buffers by their purpose, since STags differ from one connection to the
/// next. It displays as, and parses from, the text of a saved finding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Script {
    pub(super) far_end: Role,
    /// At least one. The last is judged, and those before it bring the far end into some state.
    pub(super) connections: Vec<Connection>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Connection {
    /// How often the connection is made.
    pub(super) times: u32,
    /// Speak the agent's protocol, and not rping's.
    pub(super) agent: bool,
    pub(super) revision: u8,
    pub(super) crc: bool,
    pub(super) markers: bool,
    pub(super) rtr: Option<Rtr>,
    pub(super) ird: u16,
    pub(super) ord: Option<u16>,
    /// A server takes pings of at least this size.
    pub(super) size: usize,
    /// Changes to this side's startup frame. With any, the steps are not taken.
    pub(super) startup: Vec<(StartupField, u64)>,
    /// The length of a ping that comes first; 0 for none.
    pub(super) warm_up: usize,
    /// Have a server's Read outstanding when the steps begin.
    pub(super) reading: bool,
    /// Cut each batch of the steps' bytes after this many; 0 for no cut.
    pub(super) split: usize,
    pub(super) steps: Vec<Step>,
}

/// Frames that follow one another are sent as one batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Frame(Recipe),
    /// Later pings carry a new text of this length.
    Text(Value),
    /// Wait for all that the far end owes.
    Wait,
    /// Go on with plain frames to the middle of a ping, where the far end has shown all its buffers.
    HalfPing,
    /// Go on with plain frames to the end of a ping.
    Ping,
    Close,
    Reset,
}

/// How to make one message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Recipe {
    pub(super) base: Base,
    /// Address the start of this buffer.
    pub(super) buffer: Option<BufferName>,
    /// The length of the payload.
    pub(super) payload: Option<Value>,
    /// Cut or fill the ULPDU, header included, to this length.
    pub(super) length: Option<usize>,
    /// Send it in segments of this much payload.
    pub(super) segment_size: Option<usize>,
    pub(super) layout: Option<Layout>,
    pub(super) repeat: Option<Value>,
    pub(super) changes: Vec<(Field, Value)>,
}

/// The correct frame that a recipe starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Base {
    /// The Send that the far end waits for.
    Message,
    EmptyWrite,
    EmptyRead,
    /// The answer to the server's Read.
    Response,
    Write,
    Read,
    Invalidate,
    Immediate,
    Atomic,
    Terminate,
}

/// A buffer that the far end has shown. The first two are rping's, and the rest are the agent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BufferName {
    Source,
    Sink,
    Own,
    Open,
    ReadOnly,
    WriteOnly,
    Foreign,
}

/// A legal but unusual arrangement of a message's segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    /// All segments but the last go in falling order.
    Backward,
    EmptyFirst,
    EmptyLast,
}

/// A number, or a distance from something that is known only once the connection is up. Sums wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Value {
    pub(super) anchor: Option<Anchor>,
    pub(super) number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Anchor {
    /// What the correct frame has there.
    Due,
    /// The size of the buffer that the frame is for.
    Size,
    /// The first offset past that buffer.
    End,
    /// How many Reads the far end serves at once.
    Ird,
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self { anchor: None, number }
    }
}

impl Anchor {
    pub(super) fn plus(self, distance: i64) -> Value {
        Value { anchor: Some(self), number: distance as u64 }
    }
}

impl Base {
    pub(super) const ALL: [(Self, &str); 10] = [
        (Self::Message, "send"),
        (Self::EmptyWrite, "empty-write"),
        (Self::EmptyRead, "empty-read"),
        (Self::Response, "read-response"),
        (Self::Write, "write"),
        (Self::Read, "read"),
        (Self::Invalidate, "send-invalidate"),
        (Self::Immediate, "immediate"),
        (Self::Atomic, "atomic"),
        (Self::Terminate, "terminate"),
    ];

    pub(super) fn opcode(self) -> Opcode {
        match self {
            Self::Message => Opcode::Send,
            Self::EmptyWrite | Self::Write => Opcode::Write,
            Self::EmptyRead | Self::Read => Opcode::ReadRequest,
            Self::Response => Opcode::ReadResponse,
            Self::Invalidate => Opcode::SendInvalidate,
            Self::Immediate => Opcode::Immediate,
            Self::Atomic => Opcode::AtomicRequest,
            Self::Terminate => Opcode::Terminate,
        }
    }

    /// The fields that this kind of frame has, besides those of the two control bytes and of MPA.
    pub(super) fn fields(self) -> Vec<Field> {
        use Field::*;
        let body: &[Field] = match self {
            Self::EmptyWrite | Self::Write | Self::Response => return vec![Stag, TaggedOffset],
            Self::EmptyRead | Self::Read => &[SinkStag, SinkOffset, ReadSize, SourceStag, SourceOffset],
            Self::Atomic => &[
                AtomicReserved,
                AtomicCode,
                AtomicId,
                AtomicStag,
                AtomicOffset,
                AtomicData,
                AtomicMask,
                CompareData,
                CompareMask,
            ],
            Self::Terminate => &[TerminateControl],
            Self::Message | Self::Invalidate | Self::Immediate => &[],
        };
        [&[Stag, Queue, Msn, MessageOffset], body].concat()
    }

    /// The fields that hold the STag and the offset of the buffer that this kind of frame is for.
    pub(super) fn address_fields(self) -> (Field, Field) {
        match self {
            Self::EmptyWrite | Self::Write | Self::Response => (Field::Stag, Field::TaggedOffset),
            Self::EmptyRead | Self::Read => (Field::SourceStag, Field::SourceOffset),
            Self::Atomic => (Field::AtomicStag, Field::AtomicOffset),
            _ => (Field::Stag, Field::MessageOffset),
        }
    }
}

impl Recipe {
    pub(super) fn plain(base: Base) -> Self {
        Self {
            base,
            buffer: None,
            payload: None,
            length: None,
            segment_size: None,
            layout: None,
            repeat: None,
            changes: Vec::new(),
        }
    }
}

impl Connection {
    /// The plainest connection, with no steps.
    pub(super) const PLAIN: Self = Self {
        times: 1,
        agent: false,
        revision: 2,
        crc: true,
        markers: false,
        rtr: Some(Rtr::Read),
        ird: 32,
        ord: None,
        size: TEXT_LEN,
        startup: Vec::new(),
        warm_up: 0,
        reading: false,
        split: 0,
        steps: Vec::new(),
    };

    /// The plainest connection that starts as `config` says.
    pub(super) fn usual(config: &crate::Config) -> Self {
        let (revision, crc, markers) = (config.revision, config.crc, config.markers);
        Self { revision, crc, markers, rtr: config.rtr.iter().next(), ..Self::PLAIN }
    }
}

impl Script {
    pub(super) fn of(far_end: Role, connection: Connection) -> Self {
        Self { far_end, connections: vec![connection] }
    }

    /// The role that the far end must have.
    pub fn far_end(&self) -> Role {
        self.far_end
    }

    /// How many connections it makes.
    pub fn connections(&self) -> u64 {
        self.connections.iter().map(|connection| u64::from(connection.times)).sum()
    }
}
