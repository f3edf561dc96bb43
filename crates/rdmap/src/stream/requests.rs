//! The work that is outstanding on a stream: this side's requests, and the responses that it owes.

use std::collections::VecDeque;

use super::context::Stop;
use super::origin::Origin;
use super::send_queue::SendQueue;
use super::startup::Startup;
use crate::host::Host;
use crate::{AtomicRequest, AtomicResponse, ReadRequest};

pub(super) struct Requests<W> {
    /// What the host has posted.
    pub(super) send_queue: SendQueue<W>,
    /// The peer's Reads and atomics, oldest first. Each stays here until its response is framed to the end.
    pub(super) responses: VecDeque<Response>,
}

impl<W> Default for Requests<W> {
    fn default() -> Self {
        Self { send_queue: SendQueue::default(), responses: VecDeque::new() }
    }
}

impl<W> Requests<W> {
    /// Whether the peer owes this side a response, to a request or to the RTR.
    #[inline]
    pub(super) fn awaits_response(&self, startup: &Startup) -> bool {
        self.send_queue.unanswered() > 0 || startup.awaits_rtr_response()
    }

    pub(super) fn trim(&mut self) {
        self.send_queue.trim();
        self.responses.shrink_to_fit();
    }

    /// Queues the response to an atomic. The atomic runs now, unless an earlier Read has yet to fetch its
    /// bytes, which must not show the atomic's effect.
    pub(super) fn accept_atomic(
        &mut self,
        host: &mut impl Host,
        request: AtomicRequest,
        origin: Origin,
    ) -> Result<(), Stop> {
        let response = match self.responses.iter().all(|earlier| matches!(earlier, Response::AtomicDone(_))) {
            true => Response::AtomicDone(run_atomic(host, &request, &origin)?),
            false => Response::Atomic(request, origin),
        };
        self.responses.push_back(response);
        Ok(())
    }
}

/// An entry of the inbound Read queue.
#[derive(Clone, Copy, Debug)]
pub(super) enum Response {
    Read(ReadRequest, Origin),
    /// An atomic that has not run, because it waits behind a Read.
    Atomic(AtomicRequest, Origin),
    AtomicDone(AtomicResponse),
}

pub(super) fn run_atomic(
    host: &mut impl Host,
    request: &AtomicRequest,
    origin: &Origin,
) -> Result<AtomicResponse, Stop> {
    match host.atomic(request.target, request.operation) {
        Ok(original) => Ok(AtomicResponse { id: request.id, original }),
        Err(error) => Err(Stop::denied(error, |error| origin.fault(error.in_request()))),
    }
}
