//! One thread that watches every client's memory and one completion queue.

use std::collections::HashMap;
use std::io::Write;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rnic_sim::{
    Access, Completion, CompletionKind, CompletionQueue, ConnectRequest, ConnectionOptions, Device,
    MemoryRegion, QpState, QueuePair, RecvRequest, SendRequest,
};

use crate::Transport;
use crate::envelope::{self, OVERHEAD, Opened};
use crate::store::{MAX_MESSAGE, Store};

const MAX_CLIENTS: usize = 1024;
/// A Write raises no event, so the server spins for this long after a request, and then naps.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_millis(1);

struct Client {
    qp: QueuePair,
    mailbox: Option<Mailbox>,
}

/// A fetching client's memory. Nothing is ever posted for it.
struct Mailbox {
    request: MemoryRegion,
    answer: MemoryRegion,
    expected: u64,
}

pub(crate) fn serve(address: &str) -> Result<()> {
    let device = Device::new()?;
    let cq = device.create_cq(2 * MAX_CLIENTS)?;
    let listener = device.listen(address, &ConnectionOptions::new())?;
    writeln!(std::io::stdout(), "listening on {}", listener.local_addr())?;
    let (door, requests) = mpsc::sync_channel(0);
    thread::spawn(move || while listener.next().wait().is_ok_and(|request| door.send(request).is_ok()) {});

    let (mut store, mut clients) = (Store::default(), HashMap::<u64, Client>::new());
    let mut last_request = Instant::now();
    loop {
        // Polling also places the clients' Writes and answers their Reads, on this thread.
        let done = if last_request.elapsed() < SPIN { cq.poll() } else { cq.wait_timeout(NAP) };
        let mut busy = done.is_some();
        if let Some(done) = done
            && let (id, Some(client)) = (done.qp, clients.get(&done.qp))
            && client.complete(done, &mut store).is_err()
        {
            clients.remove(&id);
        }
        for mailbox in clients.values_mut().filter_map(|client| client.mailbox.as_mut()) {
            busy |= mailbox.serve(&mut store)?;
        }
        if let Ok(request) = requests.try_recv() {
            clients.retain(|_, client| client.qp.state() == QpState::ReadyToSend);
            if clients.len() < MAX_CLIENTS {
                let accepted =
                    Client::accept(&device, &cq, request).inspect_err(|error| eprintln!("{error:#}"));
                clients.extend(accepted.map(|client| (client.qp.id(), client)));
            }
        }
        if busy {
            last_request = Instant::now();
        }
    }
}

impl Client {
    fn accept(device: &Device, cq: &CompletionQueue, request: ConnectRequest) -> Result<Self> {
        // A domain each, so that no client can Read another's answers.
        let pd = device.create_pd();
        let qp = pd.create_qp(cq)?;
        if request.peer().private_data != [Transport::Fetch as u8] {
            qp.post_recv(RecvRequest::new(0, vec![0; MAX_MESSAGE]))?;
            request.accept(&qp)?;
            return Ok(Self { qp, mailbox: None });
        }
        let region = |access| pd.register(vec![0; MAX_MESSAGE + OVERHEAD], access);
        let mailbox = Mailbox {
            request: region(Access::REMOTE_WRITE)?,
            answer: region(Access::REMOTE_READ)?,
            expected: 1,
        };
        let addresses = [&mailbox.request, &mailbox.answer].map(|region| region.remote().to_bytes()).concat();
        request.accept_with(&qp, &ConnectionOptions::new().private_data(addresses))?;
        Ok(Self { qp, mailbox: Some(mailbox) })
    }

    fn complete(&self, done: Completion, store: &mut Store) -> Result<()> {
        let done = done.ok()?;
        if done.kind == CompletionKind::Recv {
            let answer = store.answer(done.data().unwrap_or_default());
            self.qp.post_recv(RecvRequest::new(0, done.buffer))?;
            self.qp.post_send(SendRequest::send(0, answer).unsignaled())?;
        }
        Ok(())
    }
}

impl Mailbox {
    /// Answers the next request if all of it is there.
    fn serve(&mut self, store: &mut Store) -> Result<bool> {
        let answer = self.request.with(|bytes| match envelope::open(self.expected, bytes) {
            Opened::Whole(request) => Some(store.answer(request)),
            _ => None,
        });
        let Some(answer) = answer else { return Ok(false) };
        self.answer.write(0, &envelope::seal(self.expected, &answer))?;
        self.expected += 1;
        Ok(true)
    }
}
