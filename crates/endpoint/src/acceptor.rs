//! Accepts in the background, as a TCP listener does, so that a connect need not wait for an `accept` call.

use std::net::SocketAddr;
use std::sync::Arc;

use rnic_sim::{ConnectRequest, Error, Listener};
use tracing::debug;

use crate::mailbox::Mailbox;
use crate::sync::{OnDrop, OwnedTask};

/// How many accepted clients wait for the application. More wait for their MPA Reply.
const BACKLOG: usize = 128;

pub(crate) struct Acceptor<T> {
    /// The task has only a weak reference, so that dropping this frees the port at once.
    listener: Arc<Listener>,
    accepted: Arc<Mailbox<T>>,
    _task: OwnedTask,
}

impl<T: Send + 'static> Acceptor<T> {
    /// Answers each request with `accept`. Its failure concerns one client, and so is only logged.
    pub(crate) fn start(
        listener: Listener,
        accept: impl Fn(ConnectRequest) -> Result<T, Error> + Send + 'static,
    ) -> Self {
        let (listener, accepted) = (Arc::new(listener), Arc::new(Mailbox::new(BACKLOG)));
        let (source, sink, ended) = (Arc::downgrade(&listener), accepted.clone(), accepted.clone());
        let finish = OnDrop(move || ended.end(Error::Aborted));
        let task = tokio::spawn(async move {
            let _finish = finish;
            while let Some(next) = source.upgrade().map(|listener| listener.next())
                && let Ok(request) = next.await
            {
                let peer = request.peer_addr();
                match accept(request) {
                    Ok(client) => sink.put(client, 1).await,
                    Err(error) => debug!(target: "iwarp::endpoint", %peer, %error, "cannot accept"),
                }
                tokio::task::coop::consume_budget().await;
            }
        });
        Self { listener, accepted, _task: OwnedTask(task) }
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    pub(crate) async fn next(&self) -> Result<T, Error> {
        self.accepted.take().await
    }
}
