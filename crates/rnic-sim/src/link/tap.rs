//! Shows a link's bytes to the application's observer, in order and with no queue pair locked.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Wake;

use iwarp_mpa::Role;
use iwarp_rdmap::Span;

use crate::sync::afterwards::shielded;
use crate::sync::locks::Mutex;

pub(crate) type Observer = Box<dyn FnMut(Role, &[u8]) + Send>;
/// Makes an observer for a connection, from its initiator's and its responder's addresses.
pub(crate) type Tap = Box<dyn Fn(SocketAddr, SocketAddr) -> Observer + Send + Sync>;

thread_local! {
    static IS_OBSERVING: Cell<bool> = const { Cell::new(false) };
}

enum Record {
    /// A sender's bytes, or none for its FIN.
    Bytes(Role, Vec<u8>),
    End,
}

/// One link's observer, and what it has yet to see.
pub(crate) struct Recording {
    queue: Mutex<VecDeque<Record>>,
    /// This lock only makes threads take turns at the observer. It is taken with no other lock held.
    observer: Mutex<Option<Observer>>,
}

impl Recording {
    pub(super) fn open(tap: &Tap, initiator: SocketAddr, responder: SocketAddr) -> Option<Arc<Self>> {
        let observer = shielded(|| tap(initiator, responder))?;
        Some(Arc::new(Self { queue: Mutex::default(), observer: Mutex::new(Some(observer)) }))
    }

    /// Copies the first `len` bytes of `spans`.
    #[cold]
    pub(super) fn record<'a>(&self, sender: Role, spans: impl IntoIterator<Item = Span<'a>>, len: usize) {
        let mut bytes = Vec::with_capacity(len);
        for span in spans {
            span.slice(..span.len().min(len - bytes.len())).append_to(&mut bytes);
        }
        self.queue.lock().push_back(Record::Bytes(sender, bytes));
    }

    /// Has the observer dropped once it has seen the rest.
    pub(crate) fn end(&self) {
        self.queue.lock().push_back(Record::End);
    }

    /// Returns once the observer has seen all that was recorded, so a slow one holds the link back. But an
    /// observer that calls into the device does not wait for itself or another: the busy thread shows the rest.
    pub(crate) fn show(&self) {
        let is_nested = IS_OBSERVING.replace(true);
        while let Some(mut observer) =
            if is_nested { self.observer.try_lock() } else { Some(self.observer.lock()) }
        {
            while let Some(record) = self.next_record() {
                shielded(|| match (record, &mut *observer) {
                    (Record::Bytes(sender, bytes), Some(observer)) => observer(sender, &bytes),
                    (_, observer) => drop(observer.take()),
                });
            }
            drop(observer);
            // A nested call may have left a record just before the lock was released.
            if self.queue.lock().is_empty() {
                break;
            }
        }
        IS_OBSERVING.set(is_nested);
    }

    fn next_record(&self) -> Option<Record> {
        self.queue.lock().pop_front()
    }
}

/// As a waker, a recording is an errand that shows its records.
impl Wake for Recording {
    fn wake(self: Arc<Self>) {
        self.show();
    }
}
