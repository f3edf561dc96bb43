//! What a thread brings to the queue pairs that it serves: working memory, and a share of its time.

use std::cell::Cell;

use iwarp_rdmap::{Scratch, Stream};

use super::host::Host;
use crate::socket::Socket;
use crate::work::Work;

/// A queue pair sends this many bytes, and then others get their turn.
pub(super) const TURN: usize = 256 * 1024;
/// One that has the thread to itself sends this many. Linux handles the ACKs that arrive during a write
/// all at once, so this gains 10 to 15%.
const LONG_TURN: usize = 1024 * 1024;
/// It has the thread to itself after this many turns in a row.
const ALONE_AFTER: u32 = 8;
/// A read of more than this is data, not just requests for it.
const REQUESTS_LEN: u64 = 8 * 1024;

/// It is per thread, so an idle connection has no staging and a busy thread's stays in its cache.
#[derive(Default)]
pub(super) struct Worker {
    scratch: Scratch,
    streak: Streak,
}

#[inline(always)]
pub(super) fn with<R>(f: impl FnOnce(&mut Worker) -> R) -> R {
    thread_local!(static WORKER: Cell<Option<Box<Worker>>> = const { Cell::new(None) });
    // A handle may be dropped by another thread-local's destructor, after this one's.
    let mut worker = WORKER.try_with(Cell::take).ok().flatten().unwrap_or_default();
    let result = f(&mut worker);
    let _ = WORKER.try_with(|slot| slot.replace(Some(worker)));
    result
}

impl Worker {
    /// Returns whether anything came.
    #[inline]
    pub(super) fn receive(
        &mut self,
        stream: &mut Stream<Work>,
        host: &mut Host<'_>,
        socket: &mut Socket,
    ) -> bool {
        let before = stream.counters().1.bytes;
        let came = stream.receive(host, socket, &mut self.scratch);
        if came {
            let len = stream.counters().1.bytes - before;
            self.streak.received(host.qp(), len);
            host.engine.reactor.moderator.received(len as usize);
        }
        came
    }

    #[inline]
    pub(super) fn transmit(&mut self, stream: &mut Stream<Work>, host: &mut Host<'_>, socket: &mut Socket) {
        // While Reads are outstanding, the flow goes on whatever else is sent.
        if stream.unanswered() == 0 {
            host.engine.reactor.moderator.sent();
        }
        let budget = self.streak.next_turn(host.qp(), stream.is_blocked());
        stream.transmit(host, socket, &mut self.scratch, budget);
    }
}

/// How long one queue pair's sending has been all that the thread did.
#[derive(Default)]
struct Streak {
    qp: u64,
    turns: u32,
}

impl Streak {
    /// Reads are never long, so long writes would outrun them.
    #[inline]
    fn received(&mut self, qp: u64, len: u64) {
        if qp != self.qp || len > REQUESTS_LEN {
            self.turns = 0;
        }
    }

    /// What a `blocked` socket refuses has to be copied, so it gets no long turn.
    #[inline]
    fn next_turn(&mut self, qp: u64, blocked: bool) -> usize {
        let turns = if qp == self.qp && !blocked { self.turns.saturating_add(1) } else { 0 };
        *self = Self { qp, turns };
        if turns >= ALONE_AFTER { LONG_TURN } else { TURN }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alone() -> Streak {
        let mut streak = Streak::default();
        (0..ALONE_AFTER).for_each(|_| assert_eq!(streak.next_turn(1, false), TURN));
        assert_eq!(streak.next_turn(1, false), LONG_TURN);
        streak
    }

    #[test]
    fn turns_are_long_only_while_nothing_else_needs_the_thread() {
        let after = |event: fn(&mut Streak)| {
            let mut streak = alone();
            event(&mut streak);
            streak.next_turn(1, false)
        };
        assert_eq!(after(|streak| streak.received(1, 52)), LONG_TURN);
        assert_eq!(after(|streak| streak.received(1, 65_536)), TURN);
        assert_eq!(after(|streak| streak.received(2, 52)), TURN);
        assert_eq!(after(|streak| assert_eq!(streak.next_turn(2, false), TURN)), TURN);
        assert_eq!(after(|streak| assert_eq!(streak.next_turn(1, true), TURN)), TURN);
    }
}
