//! Turns a suspicion into a finding that holds: it finds the culprit, shrinks it, and replays it.

use std::collections::VecDeque;

use super::file::MAX_CONNECTIONS;
use super::fuzzer::Fuzzer;
use super::kind::Kind;
use super::outcome::{Fault, Finding, Run};
use super::script::{Connection, Script};

/// How often a lone case is tried before it is taken not to reproduce.
const TRIES: usize = 3;
/// Far ends refuse legal traffic for many reasons, so this many are told apart.
const MAX_REFUSALS: usize = 8;

/// Whether a finding showed again when its script was run once more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replayed {
    /// It did.
    Reproduced,
    /// It did not.
    NotReproduced,
    /// The far end did not come back, or the search was cancelled.
    NotTried,
}

/// A finding, ready to be saved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// What is wrong.
    pub finding: Finding,
    /// The simplest script found for it.
    pub script: Script,
    /// A run that shows it.
    pub run: Run,
    /// Whether the script shows it again.
    pub replayed: Replayed,
    /// Unless it was reproduced, the last 10,000 connections that led up to it.
    pub history: Option<Script>,
}

/// The connections made since the far end last started, oldest first.
pub(super) struct History {
    all: VecDeque<Connection>,
    /// The last few, with their runs. One of them killed the far end, if any one did.
    recent: VecDeque<(Connection, Run)>,
    jobs: usize,
}

impl History {
    pub(super) fn new(jobs: usize) -> Self {
        Self { all: VecDeque::new(), recent: VecDeque::new(), jobs }
    }

    pub(super) fn push(&mut self, connection: Connection, run: Run) {
        self.all.drain(..usize::from(self.all.len() == MAX_CONNECTIONS));
        self.recent.drain(..usize::from(self.recent.len() > 2 * self.jobs));
        self.all.push_back(connection.clone());
        self.recent.push_back((connection, run));
    }

    pub(super) fn last(&self) -> Option<&(Connection, Run)> {
        self.recent.back()
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.jobs);
    }
}

/// What a shrunk case consists of, less the values that vary while the bug stays the same: the words of its
/// settings, and then those of each step.
#[derive(PartialEq, Eq)]
struct Shape(Vec<Vec<String>>);

impl Shape {
    fn of(connection: &Connection) -> Self {
        let is_choice = |key| ["opcode", "tagged", "last", "buffer", "layout", "rtr"].contains(&key);
        let word = |(key, value)| if is_choice(key) { format!("{key}={value}") } else { key.into() };
        let startup = connection.startup.iter().map(|(field, _)| field.name().into());
        let settings = connection.settings().into_iter().map(word).chain(startup).collect();
        let steps = connection
            .steps
            .iter()
            .map(|step| step.keys().into_iter().map(word).chain([step.head()]).collect());
        Self([settings].into_iter().chain(steps).collect())
    }

    /// Whether `larger` has all the same parts in the same order, and perhaps more.
    fn is_within(&self, larger: &Self) -> bool {
        let mut lines = larger.0.iter();
        self.0.iter().all(|line| lines.any(|other| line.iter().all(|word| other.contains(word))))
    }
}

struct Known {
    symptom: (String, Option<String>),
    /// Of the shrunk case's first connection, with what the model made of it. `None` if it did not reproduce.
    cause: Option<(Shape, &'static str)>,
    sightings: usize,
}

/// The findings so far.
#[derive(Default)]
pub(super) struct Findings {
    known: Vec<Known>,
    /// One of them is a hang, which costs a timeout whenever a case sets it off again.
    pub(super) has_hang: bool,
}

impl Findings {
    pub(super) fn len(&self) -> usize {
        self.known.len()
    }

    /// Whether `run` shows nothing new, if one of `suspects` caused it.
    pub(super) fn explain<'a>(
        &self,
        run: &Run,
        suspects: impl Iterator<Item = (&'a Connection, &'a Run)>,
    ) -> bool {
        let Some(symptom) = run.symptom() else { return true };
        let alike: Vec<_> = self.known.iter().filter(|known| known.symptom == symptom).collect();
        let tells_apart = match run.fault() {
            Some(Fault::Died) => true,
            Some(Fault::Refused) => alike.len() < MAX_REFUSALS,
            _ => false,
        };
        if !tells_apart {
            return alike.iter().any(|known| known.cause.is_some() || known.sightings >= TRIES);
        }
        let causes: Vec<_> = alike.iter().filter_map(|known| known.cause.as_ref()).collect();
        !causes.is_empty() && { suspects }.any(|(connection, run)| {
            let shape = Shape::of(connection);
            causes.iter().any(|(known, reason)| *reason == run.trace.reason && known.is_within(&shape))
        })
    }

    /// Returns whether the report is news.
    fn add(&mut self, report: &Report) -> bool {
        let Some(symptom) = report.run.symptom() else { return false };
        let cause = (report.replayed == Replayed::Reproduced)
            .then(|| (Shape::of(&report.script.connections[0]), report.run.trace.reason));
        self.has_hang |= cause.is_some() && report.run.trace.timed_out;
        let is_same =
            |known: &&mut Known| known.symptom == symptom && (cause.is_none() || known.cause == cause);
        match self.known.iter_mut().find(is_same) {
            Some(known) => known.sightings += 1,
            None => {
                self.known.push(Known { symptom, cause, sightings: 1 });
                return true;
            }
        }
        false
    }
}

/// An inquiry into one finding. No other connection is open meanwhile.
pub(super) struct Triage<'a> {
    pub(super) fuzzer: &'a Fuzzer,
    pub(super) skip: &'a [Kind],
    pub(super) history: &'a History,
    /// The case that showed it. For a death, that may only have been the first to notice.
    pub(super) connection: &'a Connection,
    pub(super) run: Run,
}

impl Triage<'_> {
    /// The report, if it is news. With `is_shaky` it is no news unless it reproduces.
    pub(super) fn conclude(self, findings: &mut Findings, is_shaky: bool) -> Option<Report> {
        let finding = self.run.finding.clone()?;
        let recent = self.history.recent.iter().map(|(connection, run)| (connection, run));
        if finding.fault == Fault::Died && findings.explain(&self.run, recent) {
            return None;
        }
        let (script, run, replayed) = match self.reproduce(is_shaky) {
            Ok((script, run)) => self.shrink(script, run, findings),
            Err(replayed) => (self.suspects(), self.run.clone(), replayed),
        };
        let is_reproduced = replayed == Replayed::Reproduced;
        let history = (!is_reproduced).then(|| self.whole_history());
        let report = Report { finding: run.finding.clone()?, script, run, replayed, history };
        ((is_reproduced || !is_shaky) && findings.add(&report)).then_some(report)
    }

    fn is_death(&self) -> bool {
        self.run.fault() == Some(Fault::Died)
    }

    fn script(&self, connections: impl IntoIterator<Item = Connection>) -> Script {
        let mut connections: Vec<_> = connections.into_iter().collect();
        if connections.is_empty() || !self.is_death() && connections.last() != Some(self.connection) {
            connections.push(self.connection.clone());
        }
        connections.drain(..connections.len().saturating_sub(MAX_CONNECTIONS));
        Script { far_end: self.fuzzer.far_end(), connections }
    }

    /// The cases that most likely caused it.
    fn suspects(&self) -> Script {
        let recent = &self.history.recent;
        let count = if self.is_death() { self.history.jobs + 1 } else { 0 };
        self.script(
            recent.iter().skip(recent.len().saturating_sub(count)).map(|(connection, _)| connection.clone()),
        )
    }

    fn whole_history(&self) -> Script {
        self.script(self.history.all.iter().cloned())
    }

    /// Runs a script from a fresh start. `Err` if that cannot be done.
    fn attempt(&self, script: &Script) -> Result<Run, Replayed> {
        let run = self.fuzzer.refresh().then(|| self.fuzzer.run(script));
        run.filter(|_| !self.fuzzer.target.is_cancelled()).ok_or(Replayed::NotTried)
    }

    /// Tries single cases, then each recent case over and over, and then all that came before.
    fn reproduce(&self, alone: bool) -> Result<(Script, Run), Replayed> {
        let recent = || self.history.recent.iter().rev().map(|(connection, _)| connection.clone());
        let singles: Vec<_> = match self.is_death() {
            true => recent().map(|connection| self.script([connection])).collect(),
            false => vec![self.script([])],
        };
        let times = self.history.all.len().max(2) as u32;
        let repeats = recent().map(|connection| self.script([Connection { times, ..connection }]));
        let sequences = repeats.chain(std::iter::once_with(|| self.whole_history())).take_while(|_| !alone);
        let tries = if alone { 1 } else { TRIES };
        for script in std::iter::repeat_n(singles, tries).flatten().chain(sequences) {
            let run = self.attempt(&script)?;
            // A target's last line may be a log of some other connection's, so any death will do.
            if run.finding.as_ref().map(Finding::signature)
                == self.run.finding.as_ref().map(Finding::signature)
            {
                return Ok((script, run));
            }
        }
        Err(Replayed::NotReproduced)
    }

    /// Shrinks a script that has reproduced the finding, and replays what is to be saved.
    fn shrink(&self, script: Script, run: Run, findings: &Findings) -> (Script, Run, Replayed) {
        let is_known = |script: &Script, run: &Run| {
            self.is_death() && findings.explain(run, script.connections.iter().map(|it| (it, run)))
        };
        let (small, small_run) = self.fuzzer.shrink_without(script.clone(), run.clone(), self.skip, is_known);
        for (candidate, shown) in [(&small, &small_run), (&small, &small_run), (&script, &run)] {
            match self.attempt(candidate) {
                Ok(again) if again.symptom() == shown.symptom() => {
                    return (candidate.clone(), again, Replayed::Reproduced);
                }
                Ok(_) => {}
                Err(replayed) => return (small.clone(), small_run.clone(), replayed),
            }
        }
        (script, run, Replayed::NotReproduced)
    }
}
