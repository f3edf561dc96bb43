//! What the far end may do about the frames sent so far, and the verdict on what it did.

use iwarp_capture::Level;
use iwarp_ddp::{Header, Target};
use iwarp_rdmap::Segment;

use super::outcome::{Fault, Finding};
use crate::lawful::{BadFrame, Reaction};
use crate::{Mismatch, Opcode, ReadRequest, Terminate};

/// What a demand rests on while nothing is wrong or in doubt.
pub(super) const LEGAL: &str = "legal";

/// A reason for which the far end must refuse a frame.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flaw {
    pub(super) rule: &'static str,
    /// The entries of the table of lawful reactions that apply. A reaction may suit any of them.
    pub(super) kinds: &'static [BadFrame],
    /// Taking the frame means touching memory outside a buffer.
    pub(super) is_overrun: bool,
}

/// How a case ends.
#[derive(Debug)]
pub(super) enum Verdict {
    Passed,
    /// The RFCs leave the reaction to this open.
    Unjudged(&'static str),
    Found(Finding),
}

/// What a Terminate should say of the frame that it is about (RFC 5040 4.8, Figure 10).
#[derive(Clone, Copy)]
struct Culprit {
    header: Header,
    len: usize,
    read: Option<ReadRequest>,
}

/// By default all is legal, and the far end must go on.
#[derive(Default)]
pub(super) struct Demand {
    /// The flaws of the first bad frame.
    flaws: Vec<Flaw>,
    /// Other entries of the table that may explain why the far end refuses that frame.
    excuses: Vec<BadFrame>,
    /// What the far end may object to in the frame under review, whether or not that has a flaw.
    objection: Option<&'static str>,
    /// The bad frame, unless the far end may blame another.
    culprit: Option<Culprit>,
    /// A Send whose only fault is that there may be no receive for it.
    unbuffered: Option<Header>,
    /// The far end may find the flaw only after it has placed later frames.
    is_late: bool,
    /// The bad frame takes a place in the far end's queue of Reads and atomics.
    is_request: bool,
    /// Something that the far end may take or refuse.
    doubt: Option<&'static str>,
    /// Something after which the far end may rightly wait. Only its answer to a close can be judged.
    unsettled: Option<&'static str>,
    /// The far end may wait for a buffer or drop an FPDU, and then need not answer even a close.
    may_stall: bool,
    /// The rule that forbids delivering the unsettling message, whatever else happens, and that message.
    pub(super) undeliverable: Option<(&'static str, &'static str)>,
    /// Something was sent that the far end only SHOULD take.
    pub(super) is_discouraged: bool,
    pub(super) has_wrong_marker: bool,
    /// This side has sent a correct Terminate.
    pub(super) is_terminated: bool,
}

impl Demand {
    pub(super) fn add(&mut self, flaw: Flaw) {
        self.flaws.push(flaw);
    }

    pub(super) fn flaw(&mut self, rule: &'static str, kinds: &'static [BadFrame]) {
        self.add(Flaw { rule, kinds, is_overrun: false });
    }

    pub(super) fn doubt(&mut self, what: &'static str) {
        self.doubt.get_or_insert(what);
    }

    pub(super) fn excuse(&mut self, kinds: &[BadFrame]) {
        self.excuses.extend(kinds);
    }

    /// The far end may take this frame, or refuse it as one of these kinds.
    pub(super) fn may_object(&mut self, what: &'static str, kinds: &[BadFrame]) {
        self.objection = Some(what);
        self.excuse(kinds);
    }

    pub(super) fn unsettle(&mut self, what: &'static str) {
        self.unsettled.get_or_insert(what);
    }

    /// DDP may wait for a buffer (RFC 5041 7.1), and MPA may drop an FPDU in silence (RFC 5044 8).
    pub(super) fn stall(&mut self, what: &'static str) {
        self.unsettle(what);
        self.may_stall = true;
    }

    /// A receiver may keep a message whose MSN is ahead, but delivers in order (RFC 5041 5.3).
    pub(super) fn hold_back(&mut self) {
        self.stall("an MSN that is a little ahead");
        self.undeliverable = Some(("msn", "a message ahead of its turn"));
    }

    /// A message is delivered only with its last segment (RFC 5041 5.4).
    pub(super) fn cut_short(&mut self) {
        self.unsettle("a close");
        self.undeliverable = Some(("last", "a message without its last segment"));
    }

    /// There may be no receive for this segment. `is_sound` says that nothing else can be wrong with it.
    pub(super) fn starve(&mut self, header: Header, is_sound: bool) {
        self.unbuffered = Some(header).filter(|_| is_sound && self.is_clear() && self.objection.is_none());
        self.stall("a Send for which there may be no receive yet");
    }

    /// All of a frame's flaws have been noted. `is_first` says that no segment of its message came before it.
    pub(super) fn close_frame(&mut self, segment: Option<Segment<'_>>, is_first: bool) {
        let header = segment.map(|segment| segment.header);
        if self.flaws.is_empty() {
            self.doubt = self.doubt.or(self.objection.take());
            self.excuses.clear();
        }
        self.is_request = matches!(header, Some(Header { target: Target::Untagged { queue: 1, .. }, .. }));
        let is_rdmaps = |kind: BadFrame| kind.terminate() == Level::Must || kind.refusal() == Level::Should;
        self.is_late = self.is_request || self.kinds().all(is_rdmaps);
        // RDMAP judges a whole message, and may attach the header of any of its segments.
        self.culprit = segment.filter(|_| is_first || !self.is_late).map(|segment| Culprit {
            header: segment.header,
            len: segment.header.wire_len() + segment.payload.len(),
            read: ReadRequest::parse(segment.payload)
                .filter(|_| segment.opcode() == Some(Opcode::ReadRequest)),
        });
    }

    /// Another frame follows the one that settled the demand. Returns whether the far end may act on it.
    pub(super) fn follow(&mut self) -> bool {
        (self.culprit, self.undeliverable) = (None, None);
        if self.is_late && !self.flaws.is_empty() {
            self.doubt("frames behind a bad one");
        }
        self.is_late || self.is_unsettled()
    }

    /// The closing empty Read follows the bad frame, and `places` were free in the far end's queue before
    /// both. If that is too few, DDP may refuse the Read before RDMAP has looked at the bad frame.
    pub(super) fn follow_with_probe(&mut self, places: usize) {
        if self.is_late && places <= usize::from(self.is_request) {
            self.excuse(&[BadFrame::Msn]);
            self.culprit = None;
        }
    }

    /// Whether no later frame can change the demand.
    pub(super) fn is_final(&self) -> bool {
        !self.flaws.is_empty() || self.is_unsettled() || self.is_terminated
    }

    pub(super) fn is_unsettled(&self) -> bool {
        self.unsettled.is_some()
    }

    /// Whether all that was sent is legal.
    pub(super) fn is_clear(&self) -> bool {
        !self.is_final() && self.doubt.is_none() && !self.has_wrong_marker
    }

    /// What the demand rests on.
    pub(super) fn reason(&self) -> &'static str {
        let rule = self.flaws.first().map(|flaw| flaw.rule).or(self.is_terminated.then_some("terminate"));
        self.unsettled.or(rule).or(self.doubt).unwrap_or(LEGAL)
    }

    fn kinds(&self) -> impl Iterator<Item = BadFrame> {
        self.flaws.iter().flat_map(|flaw| flaw.kinds).copied()
    }

    /// The level of the rule that a reaction breaks, by the most lenient entry that applies.
    fn breach(&self, reaction: Reaction) -> Option<Level> {
        let levels = self.kinds().map(|kind| kind.judge(reaction));
        // Going on breaks every rule that applies, but any one of them can explain a refusal.
        if reaction == Reaction::WentOn {
            return levels.flatten().max_by_key(|level| *level == Level::Must);
        }
        let excuses = self.excuses.iter().chain(self.has_wrong_marker.then_some(&BadFrame::Marker));
        let levels = levels.chain(excuses.map(|kind| kind.judge(reaction)));
        levels.min_by_key(|level| level.map(|level| level == Level::Must)).unwrap_or(Some(Level::Must))
    }

    /// Whether the far end may say nothing at all.
    pub(super) fn allows_silence(&self) -> bool {
        self.may_stall
            || !self.is_unsettled() && !self.is_terminated && self.breach(Reaction::Silence).is_none()
    }

    /// The verdict on a far end that acted on a frame behind a final demand, or on the frame itself.
    pub(super) fn went_on(&self, how: &str) -> Verdict {
        let finding = |fault, rule, what| Finding::new(fault, rule, format_args!("{how}, after {what}"));
        Verdict::Found(match (self.unsettled, self.flaws.first()) {
            (Some(what), _) => return Verdict::Unjudged(what),
            (_, Some(flaw)) => {
                let found = match flaw.is_overrun {
                    true => finding(Fault::Overrun, flaw.rule, "a frame that reaches outside its buffer"),
                    false => finding(Fault::Accepted, flaw.rule, "a frame that it must refuse"),
                };
                let Some(level) = self.breach(Reaction::WentOn) else { return Verdict::Passed };
                found.at(level)
            }
            _ => finding(Fault::Accepted, "terminate", "a Terminate"),
        })
    }

    /// The verdict on a far end that has given up the connection, or fallen silent. `seen` says how.
    pub(super) fn stopped(&self, reaction: Reaction, terminate: Option<&Terminate>, seen: &str) -> Verdict {
        let rule = self.flaws.first().map_or("marker", |flaw| flaw.rule);
        let is_bad = !self.flaws.is_empty() || self.has_wrong_marker;
        let level = self.breach(reaction).filter(|_| is_bad);
        let (fault, rule, detail) = match (reaction, self.unsettled, self.doubt) {
            (Reaction::Terminate(cause), ..) if self.misnames_no_buffer(terminate) => {
                let mismatch = Mismatch::new(BadFrame::NoBuffer.causes()[0], cause);
                let finding = Finding::new(Fault::WrongTerminate, "no-buffer", mismatch);
                return Verdict::Found(finding.at(Level::Should));
            }
            (Reaction::Silence, Some(what), _) if self.may_stall => return Verdict::Unjudged(what),
            (Reaction::Silence, ..) if self.allows_silence() => return Verdict::Passed,
            (Reaction::Silence, ..) => {
                (Fault::Silent, "connection", "it neither answered nor gave up the connection".into())
            }
            (_, Some(what), _) => return Verdict::Unjudged(what),
            // The far end may have stopped for the doubtful frame, and never have seen the bad one.
            (_, _, Some(what)) if self.flaws.is_empty() || level.is_some() => return Verdict::Unjudged(what),
            (_, _, Some(_)) => return Verdict::Passed,
            (Reaction::Closed | Reaction::Reset, ..) if self.is_terminated => return Verdict::Passed,
            _ if !is_bad => (Fault::Refused, self.reason(), format!("legal frames were answered by {seen}")),
            _ if level.is_none() => return self.check_attached(terminate),
            (Reaction::Terminate(_), ..) => {
                let cause = self.kinds().chain([BadFrame::Marker]).flat_map(BadFrame::causes).next();
                let expected = cause.map(ToString::to_string).unwrap_or_default();
                (Fault::WrongTerminate, rule, Mismatch::new(expected, seen).to_string())
            }
            _ => (Fault::NoTerminate, rule, Mismatch::new("a Terminate", seen).to_string()),
        };
        // To answer a close, or to take a Terminate without objection, is only a SHOULD (RFC 5040 6.2).
        let otherwise = if self.is_clear() && !self.is_discouraged { Level::Must } else { Level::Should };
        let level = level.filter(|_| !self.is_unsettled()).unwrap_or(otherwise);
        Verdict::Found(Finding::new(fault, rule, detail).at(level))
    }

    fn misnames_no_buffer(&self, terminate: Option<&Terminate>) -> bool {
        terminate.zip(self.unbuffered).is_some_and(|(terminate, header)| {
            terminate.header() == Some(header) && !BadFrame::NoBuffer.fits(terminate.cause())
        })
    }

    /// A Terminate should carry the offending header, its segment's length and, for a protection error, its
    /// Read Request (RFC 5040 4.8, Figure 10). Errors of MPA and local ones carry nothing.
    fn check_attached(&self, terminate: Option<&Terminate>) -> Verdict {
        let Some((terminate, culprit)) = terminate.zip(self.culprit) else { return Verdict::Passed };
        let (layer, error_type, _) = terminate.cause().numbers();
        let is_due = self.kinds().chain(self.excuses.iter().copied()).all(calls_for_headers);
        let detail = match terminate.header() {
            _ if self.has_wrong_marker || layer == 2 || (layer, error_type) == (0, 0) => {
                return Verdict::Passed;
            }
            Some(header) if header != culprit.header => {
                "the header in its Terminate is not that of the bad frame"
            }
            _ if !is_due => return Verdict::Passed,
            None => "its Terminate lacks the header of the bad frame",
            _ if terminate.segment_len().map(usize::from) != Some(culprit.len) => {
                "its Terminate does not give the length of the bad frame"
            }
            _ if (layer, error_type) == (0, 1)
                && culprit.read.is_some_and(|read| terminate.read_request() != Some(read)) =>
            {
                "its Terminate lacks the bad Read Request"
            }
            _ => return Verdict::Passed,
        };
        Verdict::Found(Finding::new(Fault::WrongTerminate, "header", detail).at(Level::Should))
    }
}

/// The faults for which the RFCs name no layer or no header are left out, as they are by `check`.
fn calls_for_headers(kind: BadFrame) -> bool {
    !kind.causes().is_empty() && !kind.is_mpa() && kind != BadFrame::AtomicStag
}
