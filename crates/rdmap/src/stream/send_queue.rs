//! Requests from posting to completion, which happens in posting order (RFC 5040 5.5).

use std::collections::VecDeque;

use iwarp_ddp::Target;

use crate::host::{Buffer, Host, Operation, Unfinished};
use crate::{Layer, Queue, Terminate};

pub(super) fn awaits_response(operation: &Operation) -> bool {
    matches!(operation, Operation::Read(_) | Operation::Atomic(..))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Queued,
    /// Done once TCP has taken the stream up to this offset.
    Framed(u64),
    /// Its request went out with this MSN, and this much of the response has been placed.
    Awaiting {
        msn: u32,
        placed: u64,
    },
    Answered(Option<u64>),
    Failed,
}

pub(super) struct Entry<W> {
    pub(super) operation: Operation,
    pub(super) state: State,
    pub(super) work: W,
    fence: bool,
}

pub(super) struct SendQueue<W> {
    entries: VecDeque<Entry<W>>,
    /// Entries are numbered from the stream's start. This is the number of the front one.
    first: u64,
    /// The first that has not been sent.
    next: u64,
    /// The first that came too late to be sent, or the end of the queue.
    limit: u64,
    awaiting: VecDeque<u64>,
    bytes_read: u64,
}

impl<W> Default for SendQueue<W> {
    fn default() -> Self {
        Self {
            entries: VecDeque::new(),
            first: 0,
            next: 0,
            limit: 0,
            awaiting: VecDeque::new(),
            bytes_read: 0,
        }
    }
}

impl<W> SendQueue<W> {
    #[inline]
    pub(super) fn push(&mut self, operation: Operation, fence: bool, work: W, in_time: bool) {
        self.entries.push_back(Entry { operation, state: State::Queued, work, fence });
        self.limit += u64::from(in_time);
    }

    /// Whether the next request may start, given room for `depth` outstanding Reads and atomics.
    #[inline]
    pub(super) fn has_ready(&self, depth: usize) -> bool {
        self.next < self.limit && {
            // Only Reads and atomics that are under way can hold it back.
            if self.awaiting.is_empty() && depth > 0 {
                return true;
            }
            let entry = &self.entries[(self.next - self.first) as usize];
            let fenced = entry.fence && !self.awaiting.is_empty();
            !fenced && (!awaits_response(&entry.operation) || self.awaiting.len() < depth)
        }
    }

    /// The request being sent, or next to be.
    #[inline]
    pub(super) fn current(&mut self) -> &mut Entry<W> {
        &mut self.entries[(self.next - self.first) as usize]
    }

    /// The current request has been framed.
    #[inline]
    pub(super) fn advance(&mut self, state: State) {
        self.current().state = state;
        if matches!(state, State::Awaiting { .. }) {
            self.awaiting.push_back(self.next);
        }
        self.next += 1;
    }

    /// The payload of the current request has been framed, up to this stream offset.
    #[inline]
    pub(super) fn end_payload(&mut self, offset: u64) {
        match &mut self.current().operation {
            // The Immediate Data follows as a message of its own.
            Operation::Immediate { write, .. } => *write = None,
            _ => self.advance(State::Framed(offset)),
        }
    }

    /// The oldest Read, or the oldest atomic, that awaits its response.
    #[inline]
    pub(super) fn oldest(&mut self, read: bool) -> Option<&mut Entry<W>> {
        let number = self.awaiting[self.position(read)?];
        Some(&mut self.entries[(number - self.first) as usize])
    }

    /// The bytes that the oldest Read still waits for.
    pub(super) fn unread(&mut self) -> usize
    where
        W: Buffer,
    {
        match self.oldest(true) {
            Some(Entry { state: State::Awaiting { placed, .. }, work, .. }) => {
                work.len().saturating_sub(*placed as usize)
            }
            _ => 0,
        }
    }

    /// The response to [`oldest`](Self::oldest) is whole.
    pub(super) fn answer(&mut self, read: bool, value: Option<u64>) {
        if let Some(number) = self.position(read).and_then(|position| self.awaiting.remove(position)) {
            self.entries[(number - self.first) as usize].state = State::Answered(value);
        }
    }

    #[inline]
    fn position(&self, read: bool) -> Option<usize> {
        let is_read = |number: &u64| {
            matches!(self.entries[(number - self.first) as usize].operation, Operation::Read(_))
        };
        self.awaiting.iter().position(|number| is_read(number) == read)
    }

    #[inline]
    pub(super) fn count_read(&mut self, bytes: usize) {
        self.bytes_read += bytes as u64;
    }

    /// Grows with each request sent or completed, and with each byte read.
    pub(super) fn progress(&self) -> u64 {
        self.first + self.next + self.bytes_read
    }

    /// How many requests have not been framed whole.
    #[inline]
    pub(super) fn unsent(&self) -> u64 {
        self.limit - self.next
    }

    #[inline]
    pub(super) fn unanswered(&self) -> usize {
        self.awaiting.len()
    }

    /// Whether all that came in time has been sent and answered.
    #[inline]
    pub(super) fn is_drained(&self) -> bool {
        self.next == self.limit && self.awaiting.is_empty()
    }

    /// Completes what is done, given that TCP has taken `written` bytes.
    #[inline]
    pub(super) fn retire(&mut self, host: &mut impl Host<Work = W>, written: u64) {
        loop {
            let value = match self.entries.front().map(|entry| entry.state) {
                Some(State::Framed(end)) if end <= written => None,
                Some(State::Answered(value)) => value,
                _ => return,
            };
            self.first += 1;
            if let Some(entry) = self.entries.pop_front() {
                host.send_done(entry.work, Ok(value));
            }
        }
    }

    /// Marks the Read or atomic that a peer's Terminate is about, if there is one. A Send or Write has
    /// usually completed by then (RFC 5040 7).
    pub(super) fn blame(&mut self, terminate: &Terminate) {
        let msn = match terminate.header().map(|header| header.target) {
            Some(Target::Untagged { queue, msn, .. }) if queue == Queue::Request as u32 => Some(msn),
            None if terminate.cause().layer() == Layer::Rdmap && terminate.cause().numbers().1 == 1 => None,
            _ => return,
        };
        let named =
            |state| matches!(state, State::Awaiting { msn: sent, .. } if msn.is_none_or(|msn| msn == sent));
        if let Some(entry) = self.entries.iter_mut().find(|entry| named(entry.state)) {
            entry.state = State::Failed;
        }
    }

    pub(super) fn has_failure(&self) -> bool {
        self.entries.iter().any(|entry| entry.state == State::Failed)
    }

    pub(super) fn flush(&mut self, host: &mut impl Host<Work = W>) {
        for Entry { state, work, .. } in std::mem::take(self).entries {
            host.send_done(
                work,
                Err(if state == State::Failed { Unfinished::Failed } else { Unfinished::Flushed }),
            );
        }
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.entries.capacity() * size_of::<Entry<W>>()
    }

    pub(super) fn trim(&mut self) {
        self.entries.shrink_to_fit();
    }
}
