//! The agent's protocol on our stack, for tests that have no verbs headers to compile `agent.c` with.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;

use rnic_sim::{
    Access, Completion, CompletionKind, CompletionQueue, ConnectRequest, ConnectionOptions, Device, Error,
    MemoryRegion, ProtectionDomain, QueuePair, RecvRequest, RegionOptions, RemoteAddress, SendRequest, Stag,
};

const HELLO: &[u8] = b"iwarp-agent/1";
const REGION: usize = 65_536;
const MESSAGE: usize = 4096;
const RECEIVES: usize = 16;
const DEPTH: u16 = 16;

/// What differs between lawful devices.
#[derive(Clone, Copy)]
pub(crate) struct Choices {
    pub(crate) reports_invalidation: bool,
    /// Without windows, the device also lets no peer invalidate a region.
    pub(crate) has_windows: bool,
    pub(crate) has_atomics: bool,
    /// Verbs shows the 32 bits of Immediate Data that start at this bit.
    pub(crate) immediate_shift: u32,
    pub(crate) ird: u16,
}

pub(crate) const USUAL: Choices = Choices {
    reports_invalidation: true,
    has_windows: true,
    has_atomics: true,
    immediate_shift: 0,
    ird: DEPTH,
};

struct Agent {
    choices: Choices,
    pd: ProtectionDomain,
    /// The regions `open`, `read-only`, `write-only` and `foreign`.
    shared: [MemoryRegion; 4],
}

pub(crate) fn start(choices: Choices) -> SocketAddr {
    let device = Device::builder().build().unwrap();
    let listener = device.listen("127.0.0.1:0", &ConnectionOptions::new()).unwrap();
    let (address, pd) = (listener.local_addr(), device.create_pd());
    let atomic = if choices.has_atomics { Access::REMOTE_ATOMIC } else { Access::LOCAL };
    let shared = [
        expose(&pd, read_write() | atomic),
        expose(&pd, Access::REMOTE_READ),
        expose(&pd, Access::REMOTE_WRITE),
        expose(&device.create_pd(), read_write()),
    ];
    let agent = Arc::new(Agent { choices, pd, shared });
    thread::spawn(move || {
        while let Ok(request) = listener.next().wait() {
            let agent = agent.clone();
            thread::spawn(move || agent.serve(request));
        }
    });
    address
}

fn read_write() -> Access {
    Access::REMOTE_READ | Access::REMOTE_WRITE
}

fn expose(pd: &ProtectionDomain, access: Access) -> MemoryRegion {
    let pattern: Vec<u8> = (0..251).collect();
    let mut bytes = pattern.repeat(REGION.div_ceil(251));
    bytes.truncate(REGION);
    pd.register(bytes, RegionOptions::new(access).refuse_invalidation()).unwrap()
}

impl Agent {
    fn serve(&self, request: ConnectRequest) -> Result<(), Error> {
        let cq = self.pd.device().create_cq(128)?;
        let (qp, is_agent) = (self.pd.create_qp(&cq)?, request.peer().private_data.starts_with(HELLO));
        let (receives, len, hello) = if is_agent { (RECEIVES, MESSAGE, HELLO) } else { (1, 16, &[][..]) };
        for _ in 0..receives {
            qp.post_recv(RecvRequest::new(0, vec![0; len]))?;
        }
        let options = ConnectionOptions::new().private_data(hello).read_depths(self.choices.ird, DEPTH);
        request.accept_with(&qp, &options)?;
        let _ = if is_agent { self.report_each(&qp, &cq) } else { serve_pings(&qp, &cq) };
        qp.disconnect();
        qp.closed().wait()
    }

    fn report_each(&self, qp: &QueuePair, cq: &CompletionQueue) -> Result<(), Error> {
        let (own, window) = (expose(&self.pd, read_write()), self.pd.create_window()?);
        loop {
            let received = cq.wait().ok()?;
            if !matches!(received.kind, CompletionKind::Recv | CompletionKind::RecvImmediate) {
                continue;
            }
            let head = self.head(&received);
            let mut body = if received.immediate.is_some() { Vec::new() } else { received.into_data() };
            let (is_fenced, reads) = (body == b"!fence", if body == b"!read" { DEPTH } else { 0 });
            if body == b"!list" {
                let mut bound = RemoteAddress::default();
                if self.choices.has_windows {
                    let (bind, address) =
                        window.bind_request(0, &own, .., RegionOptions::new(read_write()).only_for(qp))?;
                    qp.post_send(bind)?;
                    bound = address;
                }
                let addresses = self.shared.iter().chain([&own]).map(MemoryRegion::remote).chain([bound]);
                body =
                    addresses.flat_map(|at| at.to_bytes()).chain([self.choices.has_atomics.into()]).collect();
            } else if body == b"!revoke" {
                window.revoke();
                own.revoke();
            }
            for index in 0..u64::from(reads.max(is_fenced.into())) {
                qp.post_send(SendRequest::read(0, vec![0; 8], RemoteAddress::new(Stag(1), 8 * index)))?;
            }
            qp.post_recv(RecvRequest::new(0, vec![0; MESSAGE]))?;
            let report = SendRequest::send(0, [head, body].concat());
            qp.post_send(if is_fenced { report.fence() } else { report })?;
        }
    }

    /// The four words that start a report.
    fn head(&self, received: &Completion) -> Vec<u8> {
        let invalidated =
            received.invalidated.filter(|_| self.choices.reports_invalidation).map(|stag| stag.0);
        let immediate = received.immediate.map(|value| (value >> self.choices.immediate_shift) as u32);
        let value = invalidated.or(immediate).unwrap_or(0);
        let words = [immediate.is_some().into(), invalidated.is_some().into(), value, received.len as u32];
        words.map(u32::to_be_bytes).concat()
    }
}

/// rping's server, with a buffer that is as long as each ping.
fn serve_pings(qp: &QueuePair, cq: &CompletionQueue) -> Result<(), Error> {
    let mut text: Option<Vec<u8>> = None;
    loop {
        let done = cq.wait().ok()?;
        if done.kind == CompletionKind::Read {
            text = Some(done.into_data());
        } else {
            let advert = u128::from_be_bytes(done.into_data().try_into().map_err(|_| Error::Aborted)?);
            let at = RemoteAddress::new(Stag((advert >> 32) as u32), (advert >> 64) as u64);
            qp.post_recv(RecvRequest::new(0, vec![0; 16]))?;
            let Some(text) = text.take() else {
                qp.post_send(SendRequest::read(0, vec![0; usize::from(advert as u16)], at))?;
                continue;
            };
            qp.post_send(SendRequest::write(0, text, at).unsignaled())?;
        }
        qp.post_send(SendRequest::send(0, &[0; 16]).unsignaled())?;
    }
}
