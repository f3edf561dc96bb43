//! Ctrl-C as a request to stop and report.

use std::ffi::c_int;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use signal_hook::{flag, low_level};

/// Says whether one of the caught signals has come. Clones share it.
#[derive(Clone)]
pub(crate) struct Interrupt {
    /// The signal's number, or 0.
    signal: Arc<AtomicUsize>,
    /// Becomes readable when the signal comes.
    wakeup: Arc<UnixStream>,
}

impl Interrupt {
    /// From now on the first of these signals is only noted. A second one kills.
    pub(crate) fn catch(signals: &[c_int]) -> io::Result<Self> {
        let (seen, number) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let (wakeup, waker) = UnixStream::pair()?;
        wakeup.set_nonblocking(true)?;
        for signal in signals.iter().copied() {
            flag::register_conditional_default(signal, seen.clone())?;
            flag::register(signal, seen.clone())?;
            flag::register_usize(signal, number.clone(), signal as usize)?;
            low_level::pipe::register(signal, waker.try_clone()?)?;
        }
        Ok(Self { signal: number, wakeup: Arc::new(wakeup) })
    }

    pub(crate) fn has_come(&self) -> bool {
        self.signal.load(SeqCst) != 0
    }

    pub(crate) async fn wait(&self) -> io::Result<()> {
        tokio::net::UnixStream::from_std(self.wakeup.try_clone()?)?.readable().await
    }

    /// If a signal has come, ends the process by that signal, so that a shell's loop stops too.
    pub(crate) fn pass_on(&self) -> io::Result<()> {
        match self.signal.load(SeqCst) {
            0 => Ok(()),
            signal => low_level::emulate_default_handler(signal as c_int),
        }
    }
}
