//! Results that take time, for callers with or without an executor.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::executor::{Executor, WhenBlocked};
use crate::types::error::Error;

/// A result to come. `.await` it on any executor, or block with [`wait`](Self::wait).
///
/// The work behind it is already under way. Dropping it is always safe; each method that returns one
/// says whether that cancels anything.
#[must_use = "await it, or call `wait`"]
pub struct Pending<T> {
    future: Pin<Box<dyn Future<Output = T> + Send>>,
    /// The runtime whose tasks bring the result about.
    executor: Executor,
}

impl<T> Pending<T> {
    pub(crate) fn new(executor: &Executor, future: impl Future<Output = T> + Send + 'static) -> Self {
        Self { future: Box::pin(future), executor: executor.clone() }
    }

    /// Blocks until the result is there. In async code, use `.await` instead.
    ///
    /// # Panics
    /// After two seconds, if this blocks the only thread of the device's runtime, as in `#[tokio::test]`. The
    /// result could then never come. [`DeviceBuilder::own_runtime`](crate::DeviceBuilder::own_runtime) makes
    /// blocking safe anywhere.
    #[track_caller]
    pub fn wait(mut self) -> T {
        self.executor.clone().block(|timeout| self.wait_timeout(timeout), WhenBlocked::Panic)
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
    /// Runs `work` as a task until it ends or the result is dropped.
    pub(crate) fn spawn(
        executor: &Executor,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Self {
        let mut task = executor.spawn(work);
        Self::new(executor, async move { task.join().await.unwrap_or(Err(Error::Aborted)) })
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.future.as_mut().poll(cx)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
