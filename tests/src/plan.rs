//! Random work for one side of a connection, and a model of what it must do to the other's memory.

use iwarp_rdmap::Atomic;

use crate::dice::Dice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Send {
        solicited: bool,
        invalidate: bool,
    },
    Write {
        at: usize,
        immediate: Option<u64>,
    },
    Immediate(u64),
    Read {
        at: usize,
    },
    Atomic {
        at: usize,
        operation: Atomic,
    },
    /// A Write past the end of the region. It is the last step, and ends the connection.
    Trespass,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub action: Action,
    pub fence: bool,
    /// What is sent, or what a Read or an atomic must bring back.
    pub data: Vec<u8>,
}

impl Step {
    pub fn fetches(&self) -> bool {
        matches!(self.action, Action::Read { .. } | Action::Atomic { .. })
    }

    pub fn immediate(&self) -> Option<u64> {
        match self.action {
            Action::Write { immediate, .. } => immediate,
            Action::Immediate(value) => Some(value),
            _ => None,
        }
    }

    pub fn takes_a_receive(&self) -> bool {
        matches!(self.action, Action::Send { .. }) || self.immediate().is_some()
    }
}

pub struct Plan {
    pub steps: Vec<Step>,
    /// The peer's region at the start, and after each step that changes it.
    pub history: Vec<Vec<u8>>,
}

impl Plan {
    pub fn new(dice: &mut Dice<'_>, may_trespass: bool) -> Self {
        let len = if dice.one_in(24) { 150_000 } else { 1200 };
        let mut plan = Self { steps: Vec::new(), history: vec![dice.filler(len)] };
        for _ in 0..dice.range(1..=12) {
            plan.add(dice);
        }
        if may_trespass && dice.one_in(8) {
            plan.steps.push(Step { action: Action::Trespass, fence: false, data: vec![0xee; 9] });
        }
        plan
    }

    fn add(&mut self, dice: &mut Dice<'_>) {
        let mut memory = self.last().to_vec();
        let len = dice.size(memory.len());
        let (at, mut data) = (dice.range(0..=memory.len() - len), dice.filler(len));
        let action = match dice.range(0..=9) {
            0..3 => {
                let spent = |step: &Step| matches!(step.action, Action::Send { invalidate: true, .. });
                let invalidate = dice.one_in(3) && !self.steps.iter().any(spent);
                Action::Send { solicited: dice.one_in(2), invalidate }
            }
            3..6 => {
                memory[at..][..len].copy_from_slice(&data);
                Action::Write { at, immediate: dice.one_in(4).then(|| dice.bits(64)) }
            }
            6..8 => {
                data = memory[at..][..len].to_vec();
                Action::Read { at }
            }
            8 => {
                let at = at.min(memory.len() - 8) / 8 * 8;
                let word = memory[at..].first_chunk_mut().unwrap();
                let old = u64::from_ne_bytes(*word);
                let (value, mask) = (dice.bits(64), dice.bits(64));
                let (operation, new) = match dice.range(0..=2) {
                    0 => (Atomic::FetchAdd { add: value, mask }, add_fields(old, value, mask)),
                    1 => (Atomic::compare_swap(!old, value), old),
                    _ => (
                        Atomic::CompareSwap {
                            compare: old ^ 1,
                            compare_mask: !1,
                            swap: value,
                            swap_mask: mask,
                        },
                        old & !mask | value & mask,
                    ),
                };
                (data, *word) = (old.to_ne_bytes().to_vec(), new.to_ne_bytes());
                Action::Atomic { at, operation }
            }
            _ => {
                data.clear();
                Action::Immediate(dice.bits(64))
            }
        };
        // Without a fence, a Read may see a later Write (RFC 5040 5.5).
        let fence = matches!(action, Action::Write { .. }) || dice.one_in(8);
        self.steps.push(Step { action, fence, data });
        if memory != self.last() {
            self.history.push(memory);
        }
    }

    pub fn last(&self) -> &[u8] {
        self.history.last().unwrap()
    }

    pub fn trespasses(&self) -> bool {
        self.steps.last().is_some_and(|step| step.action == Action::Trespass)
    }

    /// The steps that each complete a receive at the peer, in order.
    pub fn messages(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| step.takes_a_receive())
    }

    /// Whether every byte is one that was meant to be there at some time.
    pub fn explains(&self, memory: &[u8]) -> bool {
        self.history.iter().any(|state| state == memory)
            || memory.iter().enumerate().all(|(at, byte)| self.history.iter().any(|state| state[at] == *byte))
    }
}

/// RFC 7306 5.1.1, one bit at a time.
fn add_fields(a: u64, b: u64, mask: u64) -> u64 {
    let (mut sum, mut carry) = (0, 0);
    for bit in 0..64 {
        let total = (a >> bit & 1) + (b >> bit & 1) + carry;
        sum |= (total & 1) << bit;
        carry = total >> 1 & !(mask >> bit);
    }
    sum
}
