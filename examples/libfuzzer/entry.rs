//! A libFuzzer entry for an iWARP stack in C. `build` links it with the target.

use std::ffi::c_int;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::{LazyLock, Mutex, Once};
use std::{env, process, slice};

use iwarp_harness::fuzz::Linked;

unsafe extern "C" {
    /// The target: an rping server for one TCP connection. It returns when that has ended, and leaves the
    /// socket open.
    fn iwarp_serve(socket: c_int);
}

static SERVER: LazyLock<Mutex<Linked>> = LazyLock::new(|| {
    // SAFETY: the socket stays open until the call returns.
    let serve = |stream: TcpStream| unsafe { iwarp_serve(stream.as_raw_fd()) };
    Mutex::new(Linked::new(serve).expect("the target must serve a plain ping"))
});
static SHOWN: Once = Once::new();

/// Runs the case that libFuzzer's bytes stand for, and aborts on a finding.
///
/// # Safety
///
/// `data` must point to `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, len: usize) -> c_int {
    // SAFETY: the caller vouches for the bytes, and an empty input's pointer is not used.
    let input = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(data, len) } };
    let mut server = SERVER.lock().expect("a panic here aborts");
    let script = server.script(input);
    // A crash leaves no chance to print the script afterwards. libFuzzer may run one input twice.
    if env::var_os("IWARP_SHOW").is_some() {
        SHOWN.call_once(|| print!("{script}"));
    }
    let run = server.run(&script);
    if let Some(finding) = run.finding.clone() {
        eprintln!("# {finding}\n{}", server.shrink(script, run).0);
        process::abort();
    }
    0
}
