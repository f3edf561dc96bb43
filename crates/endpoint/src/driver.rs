//! What the handles of a connection share, and the task that works for them.
//!
//! The task moves each message from its receive to the inbox, posts that receive again, and routes the
//! completions that come late. While the inbox is full it posts nothing. The device then stops reading, and
//! TCP holds the peer back. The task outlives the handles until the connection has closed.

use std::future::pending;
use std::sync::Arc;

use rnic_sim::{CompletionQueue, Error, ProtectionDomain, QueuePair, RecvRequest};

use crate::builder::Builder;
use crate::loan::Retired;
use crate::mailbox::Mailbox;
use crate::message::Message;
use crate::requests::{Requests, SEND_DEPTH};
use crate::sync::{Mutex, OnDrop};

/// The posted receives take about this much memory,
const RECEIVE_BYTES: usize = 256 << 10;
/// but their number stays within these bounds.
const RECEIVES: (usize, usize) = (2, 64);
/// What a message weighs in the inbox beyond its bytes, so that empty ones fill it too.
const MESSAGE_OVERHEAD: usize = 64;
/// How much more the inbox takes once this side is closing. The peer's FIN lies behind all that TCP holds, which
/// is usually a few MiB. There is a bound because a peer might never close.
const CLOSING_BYTES: usize = 64 << 20;

pub(crate) struct Driver {
    pub(crate) qp: QueuePair,
    pub(crate) requests: Requests,
    pub(crate) inbox: Mailbox<Message>,
    pub(crate) retired: Arc<Mutex<Retired>>,
    pub(crate) max_message: usize,
    unread_bytes: usize,
}

/// The application's hold on a driver. Dropping it closes the connection in good order.
pub(crate) struct Owner(pub(crate) Arc<Driver>);

impl Owner {
    /// Makes a queue pair that is ready to connect or accept, and starts its task.
    pub(crate) fn start(domain: &ProtectionDomain, settings: &Builder) -> Result<Self, Error> {
        let Builder { max_message, unread_bytes, retired_bytes, .. } = *settings;
        let receives = (RECEIVE_BYTES / max_message.max(1)).clamp(RECEIVES.0, RECEIVES.1);
        let device = domain.device();
        let (send_cq, recv_cq) = (device.create_cq(SEND_DEPTH)?, device.create_cq(receives)?);
        let qp = domain.qp_builder(&send_cq).recv_cq(&recv_cq).send_depth(SEND_DEPTH).recv_depth(receives);
        let qp = qp.build()?;
        qp.post_recv_list((0..receives).map(|_| RecvRequest::new(0, vec![0; max_message])))?;

        let driver = Arc::new(Driver {
            qp,
            requests: Requests::new(send_cq),
            inbox: Mailbox::new(unread_bytes),
            retired: Arc::new(Mutex::new(Retired::new(retired_bytes))),
            max_message,
            unread_bytes,
        });
        tokio::spawn(driver.clone().run(recv_cq));
        Ok(Self(driver))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.inbox.abandon();
        self.0.qp.disconnect();
    }
}

impl Driver {
    /// Begins a close in good order, and keeps the messages that are still on their way.
    pub(crate) fn disconnect(&self) {
        self.inbox.widen(self.unread_bytes.saturating_add(CLOSING_BYTES));
        self.qp.disconnect();
    }

    fn run(self: Arc<Self>, recv_cq: CompletionQueue) -> impl Future<Output = ()> {
        // The guard is made out here because a runtime may drop a task that it has never polled.
        let driver = self.clone();
        let finish = OnDrop(move || driver.finish());
        async move {
            let _finish = finish;
            let until_closed = async {
                self.inbox.end(self.receive(&recv_cq).await);
                let _ = self.qp.closed().await;
            };
            tokio::select! {
                biased;
                () = until_closed => {}
                () = self.requests.serve() => {}
            }
        }
    }

    /// Fills the inbox until the connection ends, and returns why it did.
    async fn receive(&self, cq: &CompletionQueue) -> Error {
        loop {
            let received = cq.next().await;
            if let Err(ending) = received.result {
                return ending;
            }
            let message = Message::new(&received);
            let weight = message.len() + MESSAGE_OVERHEAD;
            tokio::select! {
                biased;
                () = self.inbox.put(message, weight) => {}
                () = self.make_room_after_hang_up() => {}
            }
            if let Err(refused) = self.qp.post_recv(RecvRequest::new(0, received.buffer)) {
                return refused.error;
            }
        }
    }

    /// Lets the inbox take all that a peer which has gone left in TCP's buffer. The device would keep those
    /// messages only for the close timeout. It never returns.
    async fn make_room_after_hang_up(&self) {
        self.qp.hung_up().await;
        self.inbox.widen(usize::MAX);
        pending().await
    }

    /// Leaves no future waiting for the task. The connection is still open only if the runtime is stopping.
    fn finish(&self) {
        self.qp.abort();
        self.requests.route();
        self.inbox.end(Error::Aborted);
        *self.retired.lock() = Retired::new(0);
    }
}
