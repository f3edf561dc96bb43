//! Memory that a peer may use, and what becomes of it when the peer is late.

use std::collections::VecDeque;
use std::fmt;
use std::ops::RangeBounds;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rnic_sim::{Access, Error, MemoryRegion, QueuePair, RegionOptions, RemoteAddress};

use crate::message::Payload;
use crate::sync::Mutex;

/// How many retired loans a connection remembers with their bytes, and how many more without.
const REMEMBERED: usize = 32_768;
/// A retired loan still takes an STag. Once the process remembers this many, half of a device's STags,
const CROWDED: usize = 1 << 19;
/// each connection remembers only this many of either kind.
const REMEMBERED_WHEN_CROWDED: usize = 32;

static REMEMBERED_IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// Memory that the peer of one connection may use, from [`Connection::lend`](crate::Connection::lend).
///
/// Tell the peer its [`remote`](Self::remote) address in a message. The peer may be writing at any moment, so
/// this side reaches the bytes through a copy or a closure.
///
/// # Ending a loan
///
/// iWARP answers a use of an ended loan by terminating the connection. So a loan can end in two ways:
///
/// | | when | a late Write | a late Read or atomic |
/// |---|---|---|---|
/// | [`revoke`](Self::revoke) | the peer has finished, or is not trusted | terminates | terminates |
/// | [`retire`](Self::retire), or drop | you gave up waiting | harms nothing | gets the true bytes |
pub struct Loan(Arc<Term>);

/// What a loan shares with its slices. Whichever of them is dropped last retires the loan.
struct Term {
    /// `None` only once the loan has ended.
    lent: Option<Lent>,
    retired: Weak<Mutex<Retired>>,
}

struct Lent {
    region: MemoryRegion,
    access: Access,
    /// The memory behind the region, which may be more than its length.
    capacity: usize,
}

impl Loan {
    pub(crate) fn new(
        qp: &QueuePair,
        retired: &Arc<Mutex<Retired>>,
        bytes: Vec<u8>,
        access: Access,
    ) -> Result<Self, Error> {
        let capacity = bytes.capacity();
        let region = qp.pd().register(bytes, RegionOptions::new(access).only_for(qp))?;
        let lent = Some(Lent { region, access, capacity });
        Ok(Self(Arc::new(Term { lent, retired: Arc::downgrade(retired) })))
    }

    /// The address of the first byte, for the peer. Add a number to it for a later byte.
    pub fn remote(&self) -> RemoteAddress {
        self.region().remote()
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.region().len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.region().is_empty()
    }

    /// Whether the peer can still use the loan. It cannot after its Send with Invalidate.
    pub fn is_valid(&self) -> bool {
        self.region().is_valid()
    }

    /// A copy of the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        self.region().to_vec()
    }

    /// Shows the bytes to `f`. The peer's Writes wait meanwhile, so keep it short.
    pub fn with<R>(&self, f: impl FnOnce(&[u8]) -> R) -> R {
        self.region().with(f)
    }

    /// Lets `f` change the bytes. The peer's operations wait meanwhile, so keep it short.
    pub fn with_mut<R>(&self, f: impl FnOnce(&mut [u8]) -> R) -> R {
        self.region().with_mut(f)
    }

    /// Some of the bytes, to send or write on the same connection without a copy. They last until that
    /// operation has finished, even if its future is dropped and the loan ends first.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Payload, Error> {
        Ok(Payload { buffer: self.region().slice(range)?, hold: Some(self.0.clone()) })
    }

    /// Ends the loan strictly, and gives the bytes back. From now on the peer cannot touch them, and an
    /// attempt terminates the connection. The bytes are copied only if a [`slice`](Self::slice) is still in use.
    pub fn revoke(mut self) -> Vec<u8> {
        if let Some(lent) = Arc::get_mut(&mut self.0).and_then(|term| term.lent.take()) {
            return lent.region.deregister();
        }
        self.region().revoke();
        self.to_vec()
    }

    /// Ends the loan so that a peer which is late does no harm. Dropping a loan does the same, so a timeout
    /// needs no care.
    ///
    /// A loan that the peer may only write is freed at once, and later Writes to it are thrown away. Any
    /// other stays readable, because made-up bytes would be worse than an error. A connection keeps the
    /// latest [64 MiB](crate::Builder::retired_bytes) of those; an older one is freed, and then takes only
    /// Writes. Use [`revoke`](Self::revoke) for bytes that the peer must no longer see.
    ///
    /// A connection remembers at least its latest 32,768 retired loans, and older ones count as revoked.
    /// That falls to 32 while the whole process remembers more than 524,288.
    pub fn retire(self) {}

    fn region(&self) -> &MemoryRegion {
        &self.0.lent.as_ref().expect("ending a loan consumes it").region
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        if let Some(lent) =
            self.lent.take().filter(|lent| lent.access != Access::LOCAL && lent.region.is_valid())
            && let Some(retired) = self.retired.upgrade()
        {
            retired.lock().add(lent);
        }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("remote", &self.remote()).field("len", &self.len()).finish()
    }
}

/// A connection's retired loans, oldest first.
pub(crate) struct Retired {
    /// The loans that still have their bytes.
    whole: VecDeque<(Lent, Tally)>,
    whole_bytes: usize,
    max_bytes: usize,
    /// The loans that are only an STag, whose Writes are thrown away.
    hollow: VecDeque<(MemoryRegion, Tally)>,
}

impl Retired {
    pub(crate) fn new(max_bytes: usize) -> Self {
        Self { whole: VecDeque::new(), whole_bytes: 0, max_bytes, hollow: VecDeque::new() }
    }

    fn add(&mut self, lent: Lent) {
        let is_readable =
            lent.access.contains(Access::REMOTE_READ) || lent.access.contains(Access::REMOTE_ATOMIC);
        if is_readable && lent.capacity <= self.max_bytes {
            self.whole_bytes += lent.capacity;
            self.whole.push_back((lent, Tally::new()));
        } else {
            self.hollow_out(lent);
        }
        let crowded = REMEMBERED_IN_PROCESS.load(Relaxed) > CROWDED;
        let most = if crowded { REMEMBERED_WHEN_CROWDED } else { REMEMBERED };
        while (self.whole_bytes > self.max_bytes || self.whole.len() > most)
            && let Some((oldest, _)) = self.whole.pop_front()
        {
            self.whole_bytes -= oldest.capacity;
            self.hollow_out(oldest);
        }
        self.hollow.drain(..self.hollow.len().saturating_sub(most));
    }

    fn hollow_out(&mut self, lent: Lent) {
        drop(lent.region.discard_writes());
        self.hollow.push_back((lent.region, Tally::new()));
    }
}

/// Counts one loan in [`REMEMBERED_IN_PROCESS`] for as long as it lives.
struct Tally(());

impl Tally {
    fn new() -> Self {
        REMEMBERED_IN_PROCESS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        REMEMBERED_IN_PROCESS.fetch_sub(1, Relaxed);
    }
}
