//! Listeners: many handshakes at once, none of which can hold up the others.

use std::collections::VecDeque;
use std::fmt;
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};
use tracing::debug;

use super::options::ConnectionOptions;
use super::request::{ConnectRequest, read_request};
use crate::context::Device;
use crate::event::Event;
use crate::executor::{Executor, Task};
use crate::pending::Pending;
use crate::portmap;
use crate::sync::afterwards::Afterwards;
use crate::sync::locks::Mutex;
use crate::sync::signal::{Signal, Urgency};
use crate::sys::wait::watch_input;
use crate::types::error::Error;

/// The kernel lowers this to its own limit.
const TCP_BACKLOG: i32 = 65_535;
/// A handshake has at least this long before it must make way. A peer sends its Request at once.
const GRACE: Duration = Duration::from_millis(250);
/// The pause after a failed accept, which would fail again at once while descriptors are short.
const PAUSE: Duration = Duration::from_millis(20);

/// Takes connections and reads their MPA Requests. Dropping it stops listening, and rejects the
/// requests that wait; accepted connections go on.
///
/// A peer that sends no usable Request never shows up here, only as [`Event::HandshakeFailed`].
pub struct Listener {
    socket: Arc<TcpListener>,
    address: SocketAddr,
    requests: Arc<Mutex<mpsc::Receiver<ConnectRequest>>>,
    on_request: Arc<Signal>,
    executor: Executor,
    _task: Task,
    _announcement: Option<portmap::Announcement>,
}

impl Listener {
    pub(crate) fn new(
        device: &Device,
        socket: TcpListener,
        options: &ConnectionOptions,
    ) -> Result<Self, Error> {
        options.mpa.request(&options.private_data).map_err(Error::from_mpa)?;
        options.before_handshake((&socket).into())?;
        SockRef::from(&socket).listen(TCP_BACKLOG)?;
        socket.set_nonblocking(true)?;
        let (address, socket) = (socket.local_addr()?, Arc::new(socket));
        let (ready, requests) = mpsc::channel(options.max_handshakes);
        let (executor, on_request) = (&device.0.executor, Arc::<Signal>::default());
        let _runtime = executor.enter();
        let acceptor = Acceptor {
            device: device.clone(),
            socket: watch_input(socket.clone())?,
            options: Arc::new(options.clone()),
            handshakes: JoinSet::new(),
            by_age: VecDeque::new(),
        };
        let announce = options.answer_port_mapper && !address.ip().to_canonical().is_loopback();
        Ok(Self {
            socket,
            address,
            requests: Arc::new(Mutex::new(requests)),
            _task: executor.spawn(acceptor.run(Outlet { ready, bell: Bell(on_request.clone()) })),
            on_request,
            executor: executor.clone(),
            _announcement: announce
                .then(|| device.0.port_mappers.announce(executor, address, iwarp_mpa::portmap::PORT)),
        })
    }

    /// The address it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next request to accept or reject. It fails only once the listener or its runtime is gone.
    /// Dropping the result loses nothing.
    pub fn next(&self) -> Pending<Result<ConnectRequest, Error>> {
        let (requests, on_request) = (self.requests.clone(), self.on_request.clone());
        let take = move || match requests.lock().try_recv() {
            Err(TryRecvError::Empty) => None,
            taken => Some(taken.map_err(|_| Error::Aborted)),
        };
        Pending::new(&self.executor, async move { on_request.until(take).await })
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The task lets go of the socket a little later; the port should be free now.
        let _ = SockRef::from(&*self.socket).shutdown(Shutdown::Both);
    }
}

/// The way from the acceptor to the application. The bell comes last, so that it rings once the channel is closed.
struct Outlet {
    ready: mpsc::Sender<ConnectRequest>,
    bell: Bell,
}

struct Bell(Arc<Signal>);

impl Bell {
    fn ring(&self) {
        self.0.notify(Urgency::Normal, &mut Afterwards::default());
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        self.ring();
    }
}

struct Acceptor {
    device: Device,
    socket: AsyncFd<Arc<TcpListener>>,
    options: Arc<ConnectionOptions>,
    handshakes: JoinSet<(SocketAddr, Result<ConnectRequest, Error>)>,
    /// The handshakes under way, oldest first, with when each may be dropped.
    by_age: VecDeque<(Instant, AbortHandle)>,
}

impl Acceptor {
    async fn run(mut self, outlet: Outlet) {
        let mut paused_until = None;
        loop {
            let full = self.by_age.len() >= self.options.max_handshakes;
            let not_before = paused_until.max(self.by_age.front().filter(|_| full).map(|(at, _)| *at));
            let accepting = async {
                if let Some(at) = not_before.filter(|at| *at > Instant::now()) {
                    sleep_until(at).await;
                }
                self.socket.async_io(Interest::READABLE, |socket| socket.accept()).await
            };
            tokio::select! {
                biased;
                Some(joined) = self.handshakes.join_next_with_id() => {
                    let Ok((id, (peer, result))) = joined else { continue };
                    self.by_age.retain(|(_, task)| task.id() != id);
                    match result {
                        Ok(request) => {
                            let _ = outlet.ready.send(request).await;
                            outlet.bell.ring();
                        }
                        Err(error) => {
                            debug!(target: "iwarp::mpa", %peer, %error, "handshake failed");
                            self.device.0.events.raise(&Event::HandshakeFailed { peer, error }, &mut Afterwards::default());
                        }
                    }
                }
                accepted = accepting => match accepted {
                    Ok((stream, peer)) => {
                        self.drop_oldest(full.into());
                        let reading = read_request(self.device.clone(), stream, self.options.clone());
                        let task = self.handshakes.spawn(async move { (peer, reading.await) });
                        self.by_age.push_back((Instant::now() + GRACE, task));
                    }
                    Err(error) => {
                        debug!(target: "iwarp::rnic", %error, "cannot accept");
                        // Silent peers may be what holds the descriptors.
                        self.drop_oldest(self.by_age.len().div_ceil(2));
                        paused_until = Some(Instant::now() + PAUSE);
                    }
                },
            }
        }
    }

    /// Drops up to `count` handshakes that have had their grace.
    fn drop_oldest(&mut self, count: usize) {
        let now = Instant::now();
        let overdue = self.by_age.iter().take(count).take_while(|(at, _)| *at <= now).count();
        self.by_age.drain(..overdue).for_each(|(_, task)| task.abort());
    }
}
