//! Results that take time, for callers with or without an executor.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::Error;

/// A result to come. `.await` it on any executor, or block with [`wait`](Self::wait).
///
/// The work behind it is already under way. Dropping it is always safe; each method that returns one
/// says whether that cancels anything.
#[must_use = "await it, or call `wait`"]
pub struct Pending<T>(Pin<Box<dyn Future<Output = T> + Send>>);

impl<T> Pending<T> {
    pub(crate) fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self(Box::pin(future))
    }

    /// Blocks until the result is there.
    ///
    /// Like any blocking call, this must not be made from a task of the runtime that the device uses.
    pub fn wait(mut self) -> T {
        loop {
            if let Some(result) = self.wait_timeout(Duration::MAX) {
                return result;
            }
        }
    }

    /// Blocks for at most `timeout`. After `None` it may be waited on again; after `Some` it is spent.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<T> {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }

        let (start, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
        // Tokio's fairness budget expects a return to its scheduler, which a blocked thread never makes.
        let mut future = tokio::task::coop::unconstrained(self);
        loop {
            if let Poll::Ready(result) = Pin::new(&mut future).poll(&mut Context::from_waker(&waker)) {
                return Some(result);
            }
            thread::park_timeout(timeout.checked_sub(start.elapsed())?);
        }
    }
}

impl<T: Send + 'static> Pending<Result<T, Error>> {
    /// Runs `work` on `runtime` until it ends or the result is dropped.
    pub(crate) fn spawn(
        runtime: &Handle,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Self {
        let mut task = Task(runtime.spawn(work));
        Self::new(async move { task.join().await.unwrap_or(Err(Error::Aborted)) })
    }

    pub(crate) fn failed(error: Error) -> Self {
        Self::new(async { Err(error) })
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.0.as_mut().poll(cx)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// A tokio task that stops when its owner is dropped.
#[derive(Debug)]
pub(crate) struct Task<T = ()>(pub(crate) JoinHandle<T>);

impl<T> Task<T> {
    async fn join(&mut self) -> Option<T> {
        (&mut self.0).await.ok()
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Tries `take` now and at each ring of `bell`, until it gives something or the bell is gone. No lock is
/// held meanwhile, so a waiter that nobody polls holds up no other.
pub(crate) async fn take_when<T>(mut bell: watch::Receiver<()>, take: impl Fn() -> Option<T>) -> Option<T> {
    loop {
        bell.mark_unchanged();
        if let Some(taken) = take() {
            return Some(taken);
        }
        if bell.changed().await.is_err() {
            return take();
        }
    }
}
