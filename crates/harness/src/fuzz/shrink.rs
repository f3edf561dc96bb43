//! Makes a finding's script as simple as it can be.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::demand::LEGAL;
use super::file::MAX_REPEAT;
use super::fuzzer::Fuzzer;
use super::kind::Kind;
use super::outcome::{Demise, Fault, Finding, Run};
use super::run::Pace;
use super::script::{Base, Connection, Recipe, Script, Step, Value};
use crate::{Field, Opcode};

/// The most runs that are spent on one finding.
const MAX_RUNS: usize = 1000;
/// The most time that is spent on one finding, in timeouts. No run counts for more than one, so that a
/// process that was suspended still shrinks its finding.
const MAX_TIMEOUTS: u32 = 20;
/// In a longer sequence only whole connections are dropped.
const FEW_CONNECTIONS: usize = 4;
/// Up to this many steps, each pair of them is dropped too.
const FEW_STEPS: usize = 6;

impl Run {
    /// What two runs share if they show the same thing.
    pub(super) fn symptom(&self) -> Option<(String, Option<String>)> {
        Some((self.finding.as_ref().map(Finding::signature)?, self.demise.as_ref().map(Demise::fingerprint)))
    }

    /// A far end that takes a bad frame and then refuses a later one seems to give a wrong reason. So does
    /// one that refuses a legal frame ahead of a bad one. Without the later frame, the real fault shows.
    fn lays_bare(&self, earlier: &Self) -> bool {
        self.finding.as_ref().zip(earlier.finding.as_ref()).is_some_and(|(now, then)| {
            let is_cause = match now.fault {
                Fault::Overrun | Fault::Accepted => now.rule == then.rule,
                Fault::Refused => self.transcript.last() == earlier.transcript.last(),
                _ => false,
            };
            is_cause && matches!(then.fault, Fault::WrongTerminate | Fault::NoTerminate)
        })
    }
}

impl Fuzzer {
    /// The simplest script found that shows the same kind of finding as `run`, and its own run.
    pub fn shrink(&self, script: Script, run: Run) -> (Script, Run) {
        self.shrink_without(script, run, &[], |_, _| false)
    }

    /// Tries no script with parts of these `kinds`. `is_known` tells the cases that set off an earlier finding.
    pub(super) fn shrink_without(
        &self,
        mut script: Script,
        mut run: Run,
        kinds: &[Kind],
        is_known: impl Fn(&Script, &Run) -> bool,
    ) -> (Script, Run) {
        let timeout = self.target.timeout.max(Duration::from_secs(2));
        let mut time_left = timeout * MAX_TIMEOUTS;
        // A hang would cost a whole timeout each time that it is shown.
        let pace = if run.trace.timed_out { Pace::hurried } else { Pace::brisk }(self.target.timeout);
        let (mut tried, mut index, mut has_shrunk) = (HashSet::new(), 0, false);
        let mut is_dead = run.fault() == Some(Fault::Died);
        while tried.len() < MAX_RUNS && !time_left.is_zero() && !self.target.is_cancelled() {
            let candidate = match simplification(&script, &self.profile.usual, index) {
                Some(candidate) => candidate,
                None if std::mem::take(&mut has_shrunk) => {
                    index = 0;
                    continue;
                }
                None => break,
            };
            let is_allowed = candidate.clone().without(kinds) == candidate;
            if candidate != script && is_allowed && tried.insert(candidate.to_string()) {
                let began = Instant::now();
                // What builds up over connections must be counted from the start each time.
                if (is_dead || script.connections() > 1) && !self.refresh() {
                    break;
                }
                let attempt = self.run_within(&candidate, pace);
                is_dead = attempt.fault() == Some(Fault::Died);
                let shows_it = attempt.symptom() == run.symptom() || attempt.lays_bare(&run);
                // Two crashes can look alike. A change that brings in a known one's fault has left this one.
                let has_strayed = ![run.trace.reason, LEGAL].contains(&attempt.trace.reason)
                    && is_known(&candidate, &attempt);
                time_left = time_left.saturating_sub(began.elapsed().min(timeout));
                if shows_it && !has_strayed && !self.target.is_cancelled() {
                    (script, run, has_shrunk) = (candidate, attempt, true);
                    continue;
                }
            }
            index += 1;
        }
        (script, run)
    }
}

/// Applies one of the changes that are offered to it, so that the others cost nothing.
struct Chooser {
    left: Option<usize>,
}

impl Chooser {
    fn offer(&mut self, change: impl FnOnce()) {
        if self.left == Some(0) {
            change();
        }
        self.left = self.left.and_then(|left| left.checked_sub(1));
    }

    /// Offers to drop each half of `items`, then each quarter, and so on.
    fn offer_cuts<T>(&mut self, items: &mut Vec<T>, keep: usize) {
        let len = items.len();
        let sizes = std::iter::successors(Some(len.next_power_of_two()), |size| {
            Some(size / 2).filter(|size| *size > 0)
        });
        for (size, start) in sizes.flat_map(|size| (0..len).step_by(size).map(move |start| (size, start))) {
            let end = len.min(start + size);
            if len - (end - start) >= keep {
                self.offer(|| drop(items.drain(start..end)));
            }
        }
    }

    /// Offers numbers that are nearer to 0.
    fn offer_smaller(&mut self, value: &mut Value) {
        let is_negative = value.anchor.is_some() && (value.number as i64) < 0;
        let size = if is_negative { value.number.wrapping_neg() } else { value.number };
        let one_less = if size <= 32 { size.saturating_sub(1) } else { size };
        for smaller in [0, 1, size >> 32, size >> 8, size / 2, one_less] {
            self.offer(|| {
                value.number = if is_negative { smaller.min(size).wrapping_neg() } else { smaller.min(size) }
            });
        }
    }

    fn offer_smaller_len(&mut self, len: &mut usize) {
        let mut value = Value::from(*len as u64);
        self.offer_smaller(&mut value);
        *len = value.number as usize;
    }
}

/// The script made simpler in way number `index`, which may change nothing. `None` if there are fewer ways.
fn simplification(script: &Script, usual: &Connection, index: usize) -> Option<Script> {
    let (mut script, mut ways) = (script.clone(), Chooser { left: Some(index) });
    ways.offer_cuts(&mut script.connections, 1);
    if script.connections.len() <= FEW_CONNECTIONS {
        script
            .connections
            .iter_mut()
            .for_each(|connection| simplify_connection(connection, usual, &mut ways));
    }
    ways.left.is_none().then_some(script)
}

fn simplify_connection(it: &mut Connection, usual: &Connection, ways: &mut Chooser) {
    ways.offer(|| it.times = it.times.div_ceil(8));
    ways.offer(|| it.times = it.times.div_ceil(2));
    ways.offer_cuts(&mut it.steps, 0);
    ways.offer_cuts(&mut it.startup, 0);
    ways.offer(|| it.split = 0);
    ways.offer(|| it.warm_up = 0);
    ways.offer(|| it.reading = false);
    ways.offer(|| it.agent = false);
    ways.offer(|| it.markers = usual.markers);
    ways.offer(|| it.crc = usual.crc);
    ways.offer(|| it.rtr = usual.rtr);
    ways.offer(|| it.ird = usual.ird);
    ways.offer(|| it.ord = None);
    ways.offer_smaller_len(&mut it.split);
    for index in 1..it.steps.len() {
        if let Some([Step::Frame(first), Step::Frame(second)]) = it.steps.get(index - 1..=index)
            && let Some(both) = merged(first, second)
        {
            ways.offer(|| drop(it.steps.splice(index - 1..=index, [Step::Frame(both)])));
        }
    }
    for step in &mut it.steps {
        match step {
            Step::Frame(recipe) => simplify_recipe(recipe, ways),
            Step::Text(len) => ways.offer_smaller(len),
            _ => {}
        }
        // The step that does just what these frames do says it better.
        let is_plain = *step == Step::Frame(Recipe::plain(Base::Message));
        ways.offer(|| *step = if is_plain { Step::HalfPing } else { step.clone() });
        // A wait behind a doubtful frame sends an empty Read, which may be all that matters of both.
        if *step == Step::Wait {
            ways.offer(|| *step = Step::Frame(Recipe::plain(Base::EmptyRead)));
        }
    }
    // One step may only undo another, as a Read Response does a half ping.
    let len = if it.steps.len() <= FEW_STEPS { it.steps.len() } else { 0 };
    for pair in (1..len).flat_map(|later| (0..later).map(move |earlier| [later, earlier])) {
        ways.offer(|| pair.into_iter().for_each(|index| drop(it.steps.remove(index))));
    }
}

/// One recipe for two that differ at most in how often they are sent.
fn merged(first: &Recipe, second: &Recipe) -> Option<Recipe> {
    let [a, b] = [first, second].map(|recipe| recipe.repeat.unwrap_or(1.into()));
    let sum = Value { anchor: a.anchor.or(b.anchor), number: a.number.wrapping_add(b.number) };
    let [first, second] = [first, second].map(|recipe| Recipe { repeat: Some(sum), ..recipe.clone() });
    (first == second && (sum.anchor.is_some() || sum.number <= MAX_REPEAT)).then_some(first)
}

fn simplify_recipe(it: &mut Recipe, ways: &mut Chooser) {
    ways.offer(|| *it = Recipe::plain(it.base));
    ways.offer_cuts(&mut it.changes, 0);
    ways.offer(|| it.repeat = None);
    ways.offer(|| it.layout = None);
    ways.offer(|| it.segment_size = None);
    ways.offer(|| it.length = None);
    ways.offer(|| it.payload = None);
    ways.offer(|| it.buffer = None);
    // A frame is best called by what it has become, and otherwise by the plainest kind that will do.
    let opcode = it.changes.iter().rfind(|(field, value)| *field == Field::Opcode && value.anchor.is_none());
    let opcode = opcode.and_then(|(_, value)| Opcode::from_control(value.number as u8));
    let has_data = it.payload.is_some() || it.changes.iter().any(|(field, _)| *field == Field::ReadSize);
    for (base, _) in Base::ALL {
        if opcode == Some(base.opcode()) {
            ways.offer(|| {
                it.changes.retain(|(field, _)| ![Field::Opcode, Field::Tagged, Field::Queue].contains(field));
                it.base = base;
            });
        } else if base < it.base
            && (base == Base::Message || base <= Base::EmptyRead && !has_data)
            && it.changes.iter().all(|(field, _)| has(base, *field))
        {
            ways.offer(|| it.base = base);
        }
    }
    for index in 0..it.changes.len() {
        let (field, value) = it.changes[index];
        if !has(it.base, field) && value.anchor.is_none() {
            ways.offer(|| drop(it.changes.splice(index..=index, renamed(it.base, field, value.number))));
        }
    }
    it.changes.iter_mut().map(|(_, value)| value).chain(&mut it.payload).chain(&mut it.repeat).for_each(
        |value| {
            ways.offer_smaller(value);
        },
    );
    if let Some(length) = &mut it.length {
        ways.offer_smaller_len(length);
    }
}

/// Whether a frame of this kind has the field. Setting one that it lacks overwrites some other.
fn has(base: Base, field: Field) -> bool {
    field.bits().is_none()
        || field.width() <= 4 && field != Field::AtomicCode
        || base.fields().contains(&field)
}

/// The change in terms of the frame's own fields that lie wholly or partly in the same place.
fn renamed(base: Base, field: Field, value: u64) -> Vec<(Field, Value)> {
    let on = |fill| crate::Frame::raw([fill; 80]).set(field, value);
    let (on_zeros, on_ones) = (on(0), on(0xff));
    let is_touched = |own: &Field| {
        on_zeros.get(*own) != Some(0) || on_ones.get(*own) != Some(u64::MAX >> (64 - own.width()))
    };
    base.fields()
        .into_iter()
        .filter(is_touched)
        .map(|own| (own, on_zeros.get(own).unwrap_or(0).into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Shrinks by a test of the text in place of a far end.
    fn shrunk(lines: &str, still_shows: impl Fn(&str) -> bool) -> String {
        let mut script: Script = format!("iwarp-fuzz 2\n{lines}").parse().unwrap();
        loop {
            let candidates = (0..).map_while(|index| simplification(&script, &Connection::PLAIN, index));
            let Some(next) = { candidates }.find(|next| *next != script && still_shows(&next.to_string()))
            else {
                return script.to_string().lines().skip(2).collect::<Vec<_>>().join("; ");
            };
            script = next;
        }
    }

    #[test]
    fn only_what_matters_is_left() {
        let lines =
            "rtr send\nsplit 9\nping\nframe atomic pad=7 crc-flip=0x8000 segments=3\nframe empty-read";
        assert_eq!(
            shrunk(lines, |text| text.contains("crc-flip") && !text.contains("=0x0")),
            "frame send crc-flip=0x1"
        );
    }

    #[test]
    fn like_frames_become_one() {
        let lines = "frame empty-read\nframe empty-read repeat=ird";
        let is_one_more = |text: &str| text.contains("read repeat=ird+1") || text.contains(lines);
        assert_eq!(shrunk(lines, is_one_more), "frame empty-read repeat=ird+1");
    }

    #[test]
    fn frames_and_fields_get_their_own_names() {
        let is_terminate = |text: &str| text.contains("opcode=0x7") || text.contains("frame terminate");
        assert_eq!(shrunk("frame send opcode=7 qn=2", is_terminate), "frame terminate");
        let is_moved = |text: &str| text.contains("write msn=0x5") || text.contains("write to=0x5");
        assert_eq!(shrunk("frame empty-write msn=5", is_moved), "frame empty-write to=0x5");
    }
}
