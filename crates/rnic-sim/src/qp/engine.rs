//! The state behind a queue pair. Any thread that holds its lock may move its bytes.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Instant;

use iwarp_rdmap::{Host as _, Stream, Unfinished};
use rustix::event::epoll::EventFlags;
use tokio::sync::Notify;
use tracing::debug;

use super::host::{Host, Queues};
use super::link::Link;
use super::{QpBuilder, QpCounters, QpState};
use crate::cq::{Catcher, Slots};
use crate::pending::Task;
use crate::reactor::{Reactor, Watcher};
use crate::socket::{Input, Socket};
use crate::sync::{AtomicUsize, Mutex, MutexGuard};
use crate::work::Work;
use crate::{
    Cause, CompletionQueue, ConnectionInfo, Device, Error, Event, RecvRequest, Refused, SendRequest,
};

pub(crate) struct Engine {
    pub(crate) id: u64,
    pub(super) setup: QpBuilder,
    pub(super) send_slots: Slots,
    pub(super) recv_slots: Slots,
    pub(super) reactor: Arc<Reactor>,
    state: Mutex<State>,
    /// Threads that wait for the lock. A poller would otherwise retake it before they wake.
    contenders: AtomicUsize,
    on_finish: Notify,
}

#[derive(Default)]
struct State {
    queues: Queues,
    link: Option<Box<Link>>,
    connecting: bool,
    /// The application has been told of the ending.
    announced: bool,
    info: Option<ConnectionInfo>,
    /// The counters of a link that is gone.
    counters: QpCounters,
}

#[expect(clippy::result_large_err, reason = "a refusal returns the request, and must not allocate")]
impl Engine {
    pub(super) fn new(setup: QpBuilder) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            id: crate::device::next_id(),
            reactor: CompletionQueue::shared_reactor(&setup.send_cq, &setup.recv_cq)?,
            setup,
            send_slots: Slots::default(),
            recv_slots: Slots::default(),
            state: Mutex::default(),
            contenders: AtomicUsize::new(0),
            on_finish: Notify::new(),
        }))
    }

    pub(crate) fn device(&self) -> &Device {
        self.setup.pd.device()
    }

    /// Claims an idle queue pair for one connection.
    pub(crate) fn begin_connecting(&self) -> Result<(), Error> {
        let mut state = self.lock();
        if state.connecting || state.queues.ending.is_some() {
            return Err(Error::InvalidArgument("the queue pair is not idle: each carries one connection"));
        }
        state.connecting = true;
        Ok(())
    }

    /// Enters full operation. With `refusal`, only to send that error's Terminate.
    pub(crate) fn attach(
        self: &Arc<Self>,
        stream: Stream<Work>,
        socket: Socket,
        info: ConnectionInfo,
        refusal: Option<Error>,
    ) -> Result<(), Error> {
        let mut state = self.lock();
        if let Some(error) = &state.queues.ending {
            return Err(error.clone());
        }
        debug!(target: "iwarp::rnic", connection = self.id, local = %socket.local, peer = %socket.peer, "connected");
        self.reactor.join(self);
        (state.link, state.info) = (Some(Link::new(stream, socket)), Some(info));
        match &refusal {
            Some(error) => self.fail_locked(&mut state, error.clone(), error.cause()),
            None => self.drive(&mut state, Link::transmit),
        }
        drop(state);
        self.reactor.ensure_task();
        refusal.map_or(Ok(()), Err)
    }

    #[inline]
    pub(super) fn post_send(self: &Arc<Self>, request: SendRequest) -> Result<(), Refused<SendRequest>> {
        let len = if request.awaits_response() { 0 } else { request.work.buffer.len() };
        let mut state = self.lock();
        self.enqueue(&mut state, request)?;
        let State { link: Some(link), queues, .. } = &mut *state else { return Ok(()) };
        if link.send_or_defer(&mut Host::new(self, queues), len, || self.reactor.defer(self)) {
            self.settle(&mut state);
        }
        Ok(())
    }

    /// Posts without sending. Call [`flush`](Self::flush) afterwards.
    #[inline]
    pub(super) fn queue_send(self: &Arc<Self>, request: SendRequest) -> Result<(), Refused<SendRequest>> {
        self.enqueue(&mut self.lock(), request)
    }

    #[inline(always)]
    fn enqueue(
        self: &Arc<Self>,
        state: &mut State,
        request: SendRequest,
    ) -> Result<(), Refused<SendRequest>> {
        let admitted = request.check(&self.setup.pd.0).and_then(|()| match &state.info {
            None if state.queues.ending.is_none() => Err(Error::NotConnected),
            Some(info) if info.ord == 0 && request.awaits_response() => {
                Err(Error::InvalidArgument("this connection allows no Reads or atomics: its ORD is 0"))
            }
            _ => self.send_slots.claim(self.setup.send_depth),
        });
        if let Err(error) = admitted {
            return Err(Refused { error, request });
        }
        let mut host = Host::new(self, &mut state.queues);
        match &mut state.link {
            Some(link) => link.stream.post(&mut host, request.operation, request.fence, request.work),
            None => host.send_done(request.work, Err(Unfinished::Flushed)),
        }
        Ok(())
    }

    /// Unless this is the `last` of a list, call [`use_receives`](Self::use_receives) afterwards.
    #[inline]
    pub(super) fn post_recv(
        self: &Arc<Self>,
        request: RecvRequest,
        last: bool,
    ) -> Result<(), Refused<RecvRequest>> {
        let mut state = self.lock();
        let admitted = request.0.buffer.check(self.setup.pd.0.id, true).and_then(|()| match self.setup.srq {
            Some(_) => {
                Err(Error::InvalidArgument("the queue pair takes its receives from a shared receive queue"))
            }
            None => self.recv_slots.claim(self.setup.recv_depth),
        });
        if let Err(error) = admitted {
            return Err(Refused { error, request });
        }
        state.queues.receives.push_back(request.0);
        if last {
            self.use_receives_locked(&mut state);
        }
        Ok(())
    }

    /// Goes on with a Send that waits for a receive, or flushes receives that came too late.
    pub(crate) fn use_receives(self: &Arc<Self>) {
        self.use_receives_locked(&mut self.lock());
    }

    #[inline]
    fn use_receives_locked(self: &Arc<Self>, state: &mut State) {
        if state.queues.ending.is_some() || state.link.as_ref().is_some_and(|link| link.stream.is_stalled()) {
            self.drive(state, exchange);
        }
    }

    /// Sends what posts have left.
    pub(crate) fn flush(self: &Arc<Self>) {
        self.drive(&mut self.lock(), Link::transmit);
    }

    /// One turn, for what epoll reported.
    pub(crate) fn turn(self: &Arc<Self>, ready: EventFlags) {
        self.drive(&mut self.lock(), |link, host| {
            if ready != EventFlags::OUT {
                link.receive(host);
            }
            if ready.intersects(EventFlags::ERR | EventFlags::HUP) && link.stream.is_stalled() {
                link.on_hang_up(host);
            }
            if ready != EventFlags::IN || !link.stream.is_blocked() {
                link.transmit(host);
            }
        });
    }

    /// One turn on the off chance, unless another thread is there. Returns the bytes moved.
    #[inline]
    pub(crate) fn try_turn(self: &Arc<Self>, catcher: Option<Catcher<'_>>) -> u64 {
        let free = (self.contenders.load(Relaxed) == 0).then(|| self.state.try_lock());
        let Some(mut state) = free.flatten() else { return 0 };
        let State { link: Some(link), queues, .. } = &mut *state else { return 0 };
        let (mut host, before) = (Host::new(self, queues), link.bytes_moved());
        host.catcher = catcher;
        let came = link.stream.wants_read() && link.receive(&mut host);
        // Room in a full socket comes a little at a time; epoll waits until it is worth a write.
        if link.stream.wants_write() && !link.stream.is_blocked() {
            link.transmit(&mut host);
        } else if !came {
            return 0;
        }
        let moved = link.bytes_moved() - before;
        self.settle(&mut state);
        moved
    }

    pub(crate) fn set_watcher(self: &Arc<Self>, watcher: Watcher) {
        self.drive(&mut self.lock(), |link, _| {
            link.watched = watcher == Watcher::Epoll;
            if watcher == Watcher::Tokio { link.socket.follow() } else { link.socket.unfollow() }
        });
    }

    /// Serves input for as long as tokio watches for it and the stream has a use for it.
    pub(crate) async fn follow(self: &Arc<Self>) {
        let input = |cx: &mut Context<'_>| match &mut self.lock().link {
            Some(link) if link.stream.wants_read() => link.socket.poll_input(cx),
            _ => Poll::Ready(None),
        };
        while let Some(input) = poll_fn(input).await {
            if input == Input::More {
                tokio::task::yield_now().await;
            }
            self.turn(EventFlags::IN);
        }
    }

    pub(super) fn disconnect(self: &Arc<Self>) {
        let mut state = self.lock();
        if state.link.is_none() {
            let ending = if state.connecting { Error::Aborted } else { Error::Closed };
            state.queues.ending.get_or_insert(ending);
        }
        self.drive(&mut state, |link, host| {
            link.stream.close(host);
            exchange(link, host);
        });
    }

    /// Enters the error state, unless the queue pair has ended already. `cause` goes into a Terminate.
    pub(crate) fn fail(self: &Arc<Self>, error: Error, cause: Option<Cause>) {
        let mut state = self.lock();
        // Posts that a burst held back would have gone by now on an idle queue.
        if state.link.as_ref().is_some_and(|link| link.deferred > 0) {
            self.drive(&mut state, Link::transmit);
        }
        self.fail_locked(&mut state, error, cause);
    }

    /// Fails, and closes the socket at once: no task is left to see a close through.
    pub(crate) fn abandon(self: &Arc<Self>) {
        let mut state = self.lock();
        self.fail_locked(&mut state, Error::Aborted, None);
        self.detach(&mut state);
    }

    /// Resolves, with the ending, once there is one and the socket is closed.
    pub(crate) async fn finished(&self) -> Error {
        self.reactor.hand_over();
        loop {
            let finish = self.on_finish.notified();
            if let State { link: None, queues: Queues { ending: Some(ending), .. }, .. } = &*self.lock() {
                return ending.clone();
            }
            finish.await;
        }
    }

    pub(super) fn state(&self) -> QpState {
        let state = self.lock();
        match (&state.queues.ending, &state.link) {
            (Some(Error::Closed), _) => QpState::Closed,
            (Some(_), _) => QpState::Error,
            (None, Some(link)) if link.stream.is_closing() => QpState::Closing,
            (None, Some(_)) => QpState::ReadyToSend,
            (None, None) if state.connecting => QpState::Connecting,
            (None, None) => QpState::Idle,
        }
    }

    pub(super) fn ending(&self) -> Option<Error> {
        self.lock().queues.ending.clone()
    }

    pub(super) fn info(&self) -> Option<ConnectionInfo> {
        self.lock().info.clone()
    }

    pub(super) fn counters(&self) -> QpCounters {
        let state = self.lock();
        state.link.as_ref().map_or(state.counters, |link| link.counters())
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let state = self.state.lock();
            self.contenders.fetch_sub(1, Relaxed);
            state
        })
    }

    fn fail_locked(self: &Arc<Self>, state: &mut State, error: Error, cause: Option<Cause>) {
        state.queues.ending.get_or_insert(error);
        self.drive(state, |link, host| {
            link.stream.abort(host, cause);
            link.transmit(host);
        });
    }

    /// Runs `step` on the link, if there is one, and deals with what follows from it.
    #[inline]
    fn drive(self: &Arc<Self>, state: &mut State, step: impl FnOnce(&mut Link, &mut Host<'_>)) {
        if let Some(link) = &mut state.link {
            step(link, &mut Host::new(self, &mut state.queues));
        }
        self.settle(state);
    }

    /// Brings epoll, the timer and the application up to date with the stream.
    #[inline]
    fn settle(self: &Arc<Self>, state: &mut State) {
        if state.queues.ending.is_some() {
            self.announce(state);
        } else if state.queues.overran {
            return self.fail_locked(state, Error::CqOverrun, Some(Cause::LOCAL_CATASTROPHIC));
        }
        let Some(link) = &mut state.link else { return };
        if link.stream.is_finished() {
            return self.detach(state);
        }
        let interest = link.wanted_interest();
        if interest != link.interest {
            if let Err(error) = self.reactor.watch(self.id, &link.socket, link.interest, interest) {
                state.queues.ending.get_or_insert(error.into());
                link.stream.abort(&mut Host::new(self, &mut state.queues), None);
                self.announce(state);
                return self.detach(state);
            }
            link.interest = interest;
        }
        match link.deadline() {
            Some(at) if link.timer.as_ref().is_none_or(|(set, _)| at < *set) => {
                link.timer = Some((at, self.spawn_timer(at)));
            }
            // Any timer makes each of tokio's sleeps dearer. Later ones are left to run out, to be used again.
            None if std::mem::take(&mut link.starting) => link.timer = None,
            _ => {}
        }
    }

    /// Flushes the receives, and raises the event that says that all work is back.
    #[cold]
    fn announce(self: &Arc<Self>, state: &mut State) {
        let receives = std::mem::take(&mut state.queues.receives);
        let mut host = Host::new(self, &mut state.queues);
        receives.into_iter().for_each(|work| host.receive_done(work, Err(Unfinished::Flushed)));
        if let (false, Some(error)) = (state.announced, state.queues.ending.clone()) {
            state.announced = true;
            debug!(target: "iwarp::rnic", connection = self.id, %error, "all work is back");
            self.device().0.events.raise(match error {
                Error::Closed => Event::QpClosed { qp: self.id },
                error => Event::QpFailed { qp: self.id, error },
            });
            self.on_finish.notify_waiters();
        }
    }

    #[cold]
    fn detach(&self, state: &mut State) {
        if let Some(link) = state.link.take() {
            // Closing is not enough if the application holds a duplicate of the descriptor.
            let _ = self.reactor.watch(self.id, &link.socket, link.interest, EventFlags::empty());
            state.counters = link.counters();
            drop(link);
            self.reactor.leave(self.id);
            self.on_finish.notify_waiters();
        }
    }

    #[cold]
    fn spawn_timer(self: &Arc<Self>, mut at: Instant) -> Task {
        let engine = Arc::downgrade(self);
        Task(self.device().0.runtime.spawn(async move {
            loop {
                tokio::time::sleep_until(at.into()).await;
                match engine.upgrade().and_then(|engine| engine.on_timer(at)) {
                    Some(next) => at = next,
                    None => return,
                }
            }
        }))
    }

    /// Returns when to call again.
    fn on_timer(self: &Arc<Self>, at: Instant) -> Option<Instant> {
        let mut state = self.lock();
        // A timer that was replaced may fire before its abort takes effect.
        state.link.as_ref()?.timer.as_ref().filter(|(set, _)| *set == at)?;
        self.drive(&mut state, |link, host| {
            // What has arrived counts, however late this thread is.
            link.receive(host);
            link.expire(host);
            link.transmit(host);
        });
        let link = state.link.as_mut()?;
        let next = link.deadline();
        link.timer = link.timer.take().zip(next).map(|((_, task), next)| (next, task));
        next
    }
}

#[inline]
fn exchange(link: &mut Link, host: &mut Host<'_>) {
    link.receive(host);
    link.transmit(host);
}
