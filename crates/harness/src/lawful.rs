//! What a receiver may do about each kind of bad frame. `check` and `fuzz` both judge by this table.
//!
//! A MUST needs a sentence that binds the receiver. A SHOULD stands for the RFCs' own SHOULD, and for what
//! they describe without a keyword.

use iwarp_capture::Level::{self, Must, Should};

use crate::{Cause, Event, Opcode, Terminate};

/// Codes of RFC 5040's Figure 9 that name no particular error.
const GENERAL: [Cause; 4] = [
    Cause::PROTECTION_UNSPECIFIED,
    Cause::OPERATION_UNSPECIFIED,
    Cause::STREAM_CATASTROPHIC,
    Cause::GLOBAL_CATASTROPHIC,
];

/// What the far end did about a bad frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reaction {
    /// It acted on the frame, or on one behind it.
    WentOn,
    /// It neither went on nor gave up the connection.
    Silence,
    Closed,
    Reset,
    Terminate(Cause),
}

impl Reaction {
    /// Any FPDU but a Terminate counts as going on, so pass over those that were due anyway.
    pub(crate) fn of(event: &Event) -> Self {
        match (event, event.segment()) {
            (Event::Silence, _) => Self::Silence,
            (Event::Closed, _) => Self::Closed,
            (Event::Reset, _) => Self::Reset,
            (_, Some(segment)) if segment.opcode() == Some(Opcode::Terminate) => {
                Self::Terminate(Terminate::from_bytes(segment.payload).cause())
            }
            _ => Self::WentOn,
        }
    }
}

/// Which layer finds a fault, which decides what the receiver owes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Duty {
    /// MPA passes nothing on, and may drop the TCP segment without a word (RFC 5044 8).
    Mpa,
    /// DDP drops this segment and all later ones (RFC 5041 7.1). A Terminate is a SHOULD (RFC 5040 6.2.1).
    Ddp,
    /// DDP has no buffer yet, and may wait for one (RFC 5041 7.1, item 2).
    Wait,
    /// The message reaches RDMAP, which MUST send a Terminate (RFC 5040 7.1). No sentence ties a code
    /// to the error, so a general code will do, and a misleading one breaks no MUST.
    Rdmap,
    /// The same, but the RFC prescribes the code.
    RdmapCode,
    /// The rule binds the sender. Of the receiver the RFC only says that an error is surfaced.
    Sender,
}

macro_rules! faults {
    ($($(#[$doc:meta])* $name:ident: $duty:ident [$($cause:ident),*];)*) => {
        /// A kind of bad frame.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum BadFrame {
            $($(#[$doc])* $name,)*
        }

        impl BadFrame {
            fn duty(self) -> Duty {
                match self {
                    $(Self::$name => Duty::$duty,)*
                }
            }

            /// The codes that name it, the most exact first. None are listed if any code will do.
            pub(crate) fn causes(self) -> &'static [Cause] {
                match self {
                    $(Self::$name => &[$(Cause::$cause),*],)*
                }
            }
        }
    };
}

faults! {
    Crc: Mpa [CRC];
    /// A wrong marker under a right CRC. A receiver need not check markers at all (RFC 5044 8).
    Marker: Mpa [MARKER];
    /// A ULPDU that ends inside its DDP header.
    ShortUlpdu: Ddp [];
    /// A ULPDU of no bytes, which has no field to find invalid.
    EmptyUlpdu: Sender [];
    TaggedVersion: Ddp [TAGGED_VERSION];
    UntaggedVersion: Ddp [UNTAGGED_VERSION];
    /// A queue number above 3. A stack may first find no buffer there, or the opcode wrong for it.
    Queue: Ddp [INVALID_QUEUE, NO_BUFFER, UNEXPECTED_OPCODE];
    /// An MSN that is past, or further ahead than any queue is deep.
    Msn: Ddp [MSN_RANGE, NO_BUFFER];
    /// A Send for which a receive may yet be posted.
    NoBuffer: Wait [NO_BUFFER, MSN_RANGE, DDP_CATASTROPHIC];
    /// An untagged segment that starts outside its buffer.
    Offset: Ddp [INVALID_OFFSET, TOO_LONG];
    /// An untagged segment that ends outside its buffer.
    TooLong: Ddp [TOO_LONG, INVALID_OFFSET];
    /// A Write to an STag that is unknown, revoked or another's. An STag that we made up may be in use.
    Stag: Ddp [INVALID_STAG, STAG_NOT_ASSOCIATED, BOUNDS];
    Bounds: Ddp [BOUNDS];
    /// A Write whose offset wraps, or that starts before its buffer.
    Wrap: Ddp [OFFSET_WRAP, BOUNDS];
    /// A Write without write access, for which DDP has no code of its own.
    Rights: Ddp [INVALID_STAG, ACCESS_RIGHTS];
    /// A Read Response outside every buffer. RDMAP may be the first to object (RFC 5040 5.2.2).
    Response: Ddp [BOUNDS, INVALID_STAG, STAG_NOT_ASSOCIATED, OFFSET_WRAP, UNEXPECTED_OPCODE,
                   OPERATION_UNSPECIFIED, STREAM_CATASTROPHIC];
    /// A Read Response or Atomic Response that nothing asked for, and that has no buffer.
    Unsolicited: Ddp [];
    /// Version 2 or 3. Version 0 is the RDMA Consortium's, and valid (RFC 5040 4.1).
    RdmapVersion: Rdmap [RDMAP_VERSION];
    /// A reserved opcode.
    Opcode: Rdmap [UNEXPECTED_OPCODE];
    /// A known opcode in the wrong buffer model, or on another's queue.
    Misplaced: Sender [];
    /// A Read Request or Atomic Request of the wrong length.
    RequestLength: Sender [];
    /// A Read from an STag that is unknown, revoked or another's.
    SourceStag: Rdmap [SOURCE_INVALID_STAG, SOURCE_NOT_ASSOCIATED, ACCESS_RIGHTS, SOURCE_BOUNDS];
    SourceBounds: Rdmap [SOURCE_BOUNDS];
    /// A Read whose offset wraps, or that starts before its buffer.
    SourceWrap: Rdmap [SOURCE_OFFSET_WRAP, SOURCE_BOUNDS];
    SourceRights: Rdmap [ACCESS_RIGHTS, SOURCE_INVALID_STAG];
    /// A Send that invalidates an unknown STag, or another's. Code 9 stands under two types (RFC 5040 5.3),
    /// and the checks of section 7.2 have codes too.
    Invalidate: RdmapCode [CANNOT_INVALIDATE, OPERATION_CANNOT_INVALIDATE, SOURCE_INVALID_STAG,
                           SOURCE_NOT_ASSOCIATED];
    /// An atomic on an unknown STag. To a peer without RFC 7306 it is an unknown opcode, or too long for a
    /// Read Request's buffer, which DDP finds.
    AtomicStag: Ddp [SOURCE_INVALID_STAG, SOURCE_NOT_ASSOCIATED, UNEXPECTED_OPCODE, TOO_LONG, INVALID_STAG,
                     PROTECTION_UNSPECIFIED, OPERATION_UNSPECIFIED, STREAM_CATASTROPHIC];
    /// An atomic outside its buffer, at a peer that has atomics. RFC 7306 does not say which layer objects.
    AtomicBounds: Rdmap [SOURCE_BOUNDS, BOUNDS];
    AtomicRights: Rdmap [ACCESS_RIGHTS, SOURCE_INVALID_STAG, INVALID_STAG];
    /// A misaligned atomic, at a peer that has atomics (RFC 7306 8.2).
    Misaligned: RdmapCode [STREAM_CATASTROPHIC];
    /// A reserved atomic operation code, at a peer that has atomics.
    AtomicCode: Rdmap [];
    /// Immediate Data that is not 8 bytes long. To a peer without RFC 7306 it is an unknown opcode. DDP
    /// may be the one to find the length wrong.
    ImmediateLength: Ddp [];
}

impl BadFrame {
    /// How firmly the RFCs forbid going on.
    pub(crate) fn refusal(self) -> Level {
        if matches!(self.duty(), Duty::Wait | Duty::Sender) { Should } else { Must }
    }

    /// How firmly they ask for a Terminate.
    pub(crate) fn terminate(self) -> Level {
        if matches!(self.duty(), Duty::Rdmap | Duty::RdmapCode) { Must } else { Should }
    }

    /// The level of the rule that `reaction` breaks, or `None` if it is lawful.
    pub(crate) fn judge(self, reaction: Reaction) -> Option<Level> {
        match reaction {
            Reaction::WentOn => (self != Self::Marker).then(|| self.refusal()),
            Reaction::Silence if matches!(self.duty(), Duty::Mpa | Duty::Wait) => None,
            Reaction::Silence | Reaction::Closed => Some(self.terminate()),
            // A peer may tear the connection down right behind its Terminate, which is then lost. That it
            // closes gracefully instead is only a SHOULD (RFC 5040 6.2.1).
            Reaction::Reset => Some(Should),
            Reaction::Terminate(cause) if self.fits(cause) => None,
            Reaction::Terminate(_) => Some(if self.duty() == Duty::RdmapCode { Must } else { Should }),
        }
    }

    /// Whether MPA finds the fault, and so may drop the frame in silence.
    pub(crate) fn is_mpa(self) -> bool {
        self.duty() == Duty::Mpa
    }

    /// The sentences that [`judge`](Self::judge) goes by, for a reader of its verdict.
    pub(crate) fn grounds(self) -> &'static str {
        match self.duty() {
            Duty::Mpa => "MPA MUST NOT deliver the FPDU, but MAY drop it in silence (RFC 5044 8)",
            Duty::Ddp => {
                "DDP MUST drop the segment and all later ones (RFC 5041 7.1), and a Terminate SHOULD follow \
                 (RFC 5040 6.2.1)"
            }
            Duty::Wait => "DDP MAY wait for a buffer (RFC 5041 7.1), or else SHOULD send a Terminate",
            Duty::Rdmap => "RDMAP MUST send a Terminate for a message that DDP has delivered (RFC 5040 7.1)",
            Duty::RdmapCode => "RDMAP MUST send a Terminate with this code (RFC 5040 5.3, RFC 7306 8.2)",
            Duty::Sender => {
                "the rule binds the sender, and a receiver SHOULD send a Terminate (RFC 5040 6.2.1)"
            }
        }
    }

    /// Whether a Terminate may give this cause.
    pub(crate) fn fits(self, cause: Cause) -> bool {
        let general = GENERAL.contains(&cause) || matches!(cause.numbers(), (0, 0, _));
        self.causes().is_empty()
            || self.causes().contains(&cause.canonical())
            || general && self.duty() == Duty::Rdmap
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_layer_owes_what_its_rfc_says() {
        let unspecified = Reaction::Terminate(Cause::OPERATION_UNSPECIFIED);
        let reactions = [Reaction::WentOn, Reaction::Silence, Reaction::Closed, Reaction::Reset, unspecified];
        let (must, should) = (Some(Must), Some(Should));
        for (fault, levels) in [
            (BadFrame::Crc, [must, None, should, should, should]),
            (BadFrame::Marker, [None, None, should, should, should]),
            (BadFrame::Stag, [must, should, should, should, should]),
            (BadFrame::NoBuffer, [should, None, should, should, should]),
            (BadFrame::Opcode, [must, must, must, should, None]),
            (BadFrame::Invalidate, [must, must, must, should, must]),
            (BadFrame::Misplaced, [should, should, should, should, None]),
        ] {
            assert_eq!(reactions.map(|reaction| fault.judge(reaction)), levels, "{fault:?}");
        }
        assert_eq!(BadFrame::SourceBounds.judge(Reaction::Terminate(Cause::CRC)), should);
        assert!(BadFrame::Crc.fits(Cause::new(2, 3, 2)) && !BadFrame::Crc.fits(Cause::new(2, 3, 3)));
    }
}
