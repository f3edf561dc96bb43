//! The search: several connections at once, steered by what the far end answers.

use std::collections::HashSet;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use super::dice::Dice;
use super::fuzzer::Fuzzer;
use super::generate::Generator;
use super::kind::Kind;
use super::outcome::{Fault, Run};
use super::run::Pace;
use super::script::{Connection, Script};
use super::triage::{Findings, History, Report, Triage};

const MAX_CORPUS: usize = 10_000;
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// The settings of a search. As in AFLNet, a case whose responses follow one another in a new way is kept,
/// and half of all later cases are mutations of the kept ones.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Campaign {
    /// With one job, the same seed and corpus give the same cases for as long as the far end answers alike.
    pub seed: u64,
    /// Stop after this many new cases. The default is 10,000.
    pub cases: u64,
    /// Stop after this long.
    pub time: Option<Duration>,
    /// Stop after this many findings.
    pub findings: Option<usize>,
    /// How many connections are open at once. The default is 1.
    pub jobs: usize,
    /// Start at most this many cases a second.
    pub rate: Option<u32>,
    /// The kinds of case to leave out.
    pub skip: Vec<Kind>,
    /// Cases that an earlier search kept. Those for the far end's role run first.
    pub corpus: Vec<Script>,
}

/// How far a search has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The new cases that have run.
    pub cases: u64,
    /// Those of them that neither passed nor showed a finding.
    pub unjudged: u64,
    /// The distinct responses, each in its context.
    pub states: usize,
    /// The cases kept for mutation.
    pub kept: usize,
    /// The distinct findings.
    pub findings: usize,
    /// How often the far end has died.
    pub deaths: u64,
    /// The far end has died and not come back.
    pub is_gone: bool,
}

/// News from a search.
#[derive(Debug)]
#[non_exhaustive]
pub enum Update {
    /// Comes about ten times a second.
    Progress(Totals),
    /// A new case has joined the corpus.
    Kept(Script),
    /// A new finding, and the number of cases that it took.
    Finding(Box<Report>, u64),
}

impl Campaign {
    /// The default settings, with this seed.
    pub fn new(seed: u64) -> Self {
        let (skip, corpus) = Default::default();
        Self { seed, cases: 10_000, time: None, findings: None, jobs: 1, rate: None, skip, corpus }
    }

    /// Searches until a limit is reached, the target is [cancelled](crate::Target::cancel_when), or `observe`
    /// fails.
    pub fn run<E>(
        &self,
        fuzzer: &Fuzzer,
        mut observe: impl FnMut(Update) -> Result<(), E>,
    ) -> Result<Totals, E> {
        let jobs = self.jobs.max(1);
        let for_role = self.corpus.iter().rev().filter(|script| script.far_end == fuzzer.far_end());
        // An earlier search may have had a server with a longer buffer.
        let adapted = |it: &Connection| Connection { times: 1, size: fuzzer.profile.size, ..it.clone() };
        let inherited = for_role.flat_map(|script| &script.connections).map(adapted);
        let (started, totals, corpus, states, transitions, findings) = Default::default();
        let state = State {
            inherited: inherited.collect(),
            history: History::new(jobs),
            started,
            totals,
            corpus,
            states,
            transitions,
            findings,
            restarts: 0,
            is_over: false,
        };
        let search = Search {
            campaign: self,
            fuzzer,
            began: Instant::now(),
            state: Mutex::new(state),
            floor: RwLock::new(()),
        };
        let (updates, news) = mpsc::channel();
        thread::scope(|scope| {
            let search = &search;
            scope.spawn(move || {
                thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(|| search.work(&updates)))));
                search.last_look(&updates);
            });
            let mut reported = Instant::now();
            let mut relay = || loop {
                match news.recv_timeout(PROGRESS_EVERY) {
                    Ok(update) => observe(update)?,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
                if reported.elapsed() >= PROGRESS_EVERY {
                    reported = Instant::now();
                    let totals = search.state().totals;
                    observe(Update::Progress(totals))?;
                }
            };
            relay().inspect_err(|_| search.state().is_over = true)
        })?;
        Ok(search.state().totals)
    }
}

struct Search<'a> {
    campaign: &'a Campaign,
    fuzzer: &'a Fuzzer,
    began: Instant,
    state: Mutex<State>,
    /// Each case holds this for reading. An inquiry into a finding holds it alone.
    floor: RwLock<()>,
}

struct State {
    /// The cases of an earlier corpus that are still to run, last first.
    inherited: Vec<Connection>,
    /// The new cases that have been handed out.
    started: u64,
    totals: Totals,
    corpus: Vec<Connection>,
    states: HashSet<u64>,
    transitions: HashSet<(u64, u64)>,
    history: History,
    findings: Findings,
    /// Counts the inquiries into deaths. A case from before one has nothing to add to it.
    restarts: u64,
    is_over: bool,
}

struct Case {
    connection: Connection,
    is_new: bool,
    /// It waits only briefly, since a hang is known already.
    is_hurried: bool,
    restarts: u64,
}

impl Search<'_> {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, updates: &Sender<Update>) {
        let (Campaign { rate, jobs, .. }, timeout) = (self.campaign, self.fuzzer.target.timeout);
        loop {
            let shared = self.floor.read();
            let (Some(case), began) = (self.next_case(), Instant::now()) else { return };
            let pace = if case.is_hurried { Pace::hurried(timeout) } else { Pace::brisk(timeout) };
            let run = self.fuzzer.play(&case.connection, pace);
            // A case that took this long was suspended, and the far end's timers may have run out meanwhile.
            let is_shaky = began.elapsed() > timeout * 2
                || case.is_hurried && run.trace.timed_out
                || run.trace.has_shared && run.fault() == Some(Fault::Corrupted);
            // Most cases show that the far end serves, so only the others cost a ping.
            let seems_dead = !run.trace.started && self.fuzzer.ping(timeout).is_err();
            if self.fuzzer.target.is_cancelled() {
                return;
            }
            let is_news = self.record(&case, &run, updates);
            drop(shared);
            if seems_dead || is_news {
                self.inquire(&case, run, is_shaky, updates);
            }
            if let Some(rate) = rate {
                thread::sleep(
                    (Duration::from_secs(*jobs as u64) / *rate.max(&1)).saturating_sub(began.elapsed()),
                );
            }
        }
    }

    fn next_case(&self) -> Option<Case> {
        let (Campaign { seed, cases, time, skip, .. }, mut state) = (self.campaign, self.state());
        if state.is_over || state.started >= *cases || time.is_some_and(|time| self.began.elapsed() >= time) {
            return None;
        }
        let inherited = state.inherited.pop();
        let is_new = inherited.is_none();
        let mut connection = inherited.unwrap_or_else(|| {
            let (index, corpus) = (state.started, &state.corpus);
            let mut dice = Dice::seeded(*seed, index);
            let parents =
                (index % 2 == 1 && !corpus.is_empty()).then(|| [(); 2].map(|()| dice.below(corpus.len())));
            let mut generator = Generator::new(dice, &self.fuzzer.profile);
            match parents {
                Some([parent, other]) => generator.mutate(&corpus[parent], &corpus[other]),
                None => generator.connection(),
            }
        });
        connection.leave_out(skip);
        state.started += u64::from(is_new);
        Some(Case { connection, is_new, is_hurried: state.findings.has_hang, restarts: state.restarts })
    }

    /// Learns from a run. Returns whether its finding may be a new one.
    fn record(&self, case: &Case, run: &Run, updates: &Sender<Update>) -> bool {
        let state = &mut *self.state();
        state.totals.cases += u64::from(case.is_new);
        state.totals.unjudged += u64::from(case.is_new && run.unjudged.is_some());
        if run.finding.is_none() {
            let (known, states) = (state.transitions.len(), &run.trace.states);
            state.states.extend(states);
            state.transitions.extend(states.windows(2).map(|pair| (pair[0], pair[1])));
            if state.transitions.len() > known && state.corpus.len() < MAX_CORPUS {
                state.corpus.push(case.connection.clone());
                if case.is_new {
                    let _ = updates
                        .send(Update::Kept(Script::of(self.fuzzer.far_end(), case.connection.clone())));
                }
            }
            (state.totals.states, state.totals.kept) = (state.states.len(), state.corpus.len());
        }
        if run.trace.connected {
            state.history.push(case.connection.clone(), run.clone());
        }
        !state.findings.explain(run, [(&case.connection, run)].into_iter())
    }

    /// A far end that died of the last cases has not been missed yet.
    fn last_look(&self, updates: &Sender<Update>) {
        let (last, restarts) = {
            let state = self.state();
            (state.history.last().filter(|_| !state.is_over).cloned(), state.restarts)
        };
        if let Some((connection, run)) = last.filter(|_| self.fuzzer.far_end() == crate::Role::Responder) {
            let case = Case { connection, is_new: false, is_hurried: false, restarts };
            self.inquire(&case, Run { finding: None, ..run }, false, updates);
        }
    }

    fn inquire(&self, case: &Case, mut run: Run, is_shaky: bool, updates: &Sender<Update>) {
        let (_alone, fuzzer) = (self.floor.write(), self.fuzzer);
        // The state is not held meanwhile, so that progress can still be shown.
        let (mut history, mut findings) = {
            let state = &mut *self.state();
            if state.is_over || state.restarts != case.restarts {
                return;
            }
            (std::mem::replace(&mut state.history, History::new(0)), std::mem::take(&mut state.findings))
        };
        if let Some(death) = run.demise.is_none().then(|| fuzzer.death(fuzzer.target.timeout)).flatten() {
            let last = history.last().filter(|_| !run.trace.connected).map(|(_, last)| last.clone());
            run = last.unwrap_or(run).with_death(death);
        }
        let has_died = run.fault() == Some(Fault::Died) && !fuzzer.target.is_cancelled();
        let is_open = has_died
            || !fuzzer.target.is_cancelled()
                && !findings.explain(&run, [(&case.connection, &run)].into_iter());
        let (skip, connection) = (&self.campaign.skip, &case.connection);
        let triage = is_open.then_some(Triage { fuzzer, skip, history: &history, connection, run });
        let report = triage.and_then(|triage| triage.conclude(&mut findings, is_shaky && !has_died));
        let was_lost = report.as_ref().is_some_and(|report| report.replayed == super::Replayed::NotTried);
        let is_back = !is_open || !was_lost && fuzzer.recover();
        if has_died || is_open && fuzzer.starts_server() {
            history.clear();
        }

        let state = &mut *self.state();
        state.restarts += u64::from(has_died);
        state.totals.deaths += u64::from(has_died);
        state.totals.findings = findings.len();
        state.totals.is_gone = !is_back && !fuzzer.target.is_cancelled();
        state.is_over |= !is_back || self.campaign.findings.is_some_and(|most| findings.len() >= most);
        (state.history, state.findings) = (history, findings);
        if let Some(report) = report {
            let _ = updates.send(Update::Finding(Box::new(report), state.totals.cases));
        }
    }
}
