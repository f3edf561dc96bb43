//! The client, with one request under way at a time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rnic_sim::{
    Completion, CompletionQueue, ConnectionOptions, Device, QueuePair, RecvRequest, RemoteAddress,
    SendRequest,
};

use crate::Transport;
use crate::envelope::{self, OVERHEAD, Opened};
use crate::store::{self, MAX_MESSAGE, Request};

/// Most answers fit in the first Read. A longer one says there how long it is.
const FIRST_READ: usize = 256;
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Client {
    qp: QueuePair,
    cq: CompletionQueue,
    /// Where a fetching client Writes and where it Reads.
    mailbox: Option<(RemoteAddress, RemoteAddress)>,
    /// The buffer for answers, between requests.
    spare: Vec<u8>,
    number: u64,
    pub(crate) reads: u64,
    pub(crate) torn: u64,
}

impl Client {
    pub(crate) fn connect(address: &str, by: Transport) -> Result<Self> {
        let device = Device::new()?;
        let cq = device.create_cq(4)?;
        let qp = device.create_pd().create_qp(&cq)?;
        let reply = qp.connect(address, &ConnectionOptions::new().private_data([by as u8])).wait()?;
        let mut addresses =
            reply.private_data.chunks(RemoteAddress::LEN).filter_map(RemoteAddress::from_bytes);
        let mailbox = addresses.next().zip(addresses.next());
        ensure!(mailbox.is_some() == (by == Transport::Fetch), "that is not an rdma-kv server");
        Ok(Self { qp, cq, mailbox, spare: Vec::new(), number: 0, reads: 0, torn: 0 })
    }

    pub(crate) fn call(&mut self, request: Request<'_>) -> Result<Vec<u8>> {
        let (request, deadline) = (request.to_bytes()?, Instant::now() + PATIENCE);
        match self.mailbox {
            Some((to, from)) => self.fetch(&request, to, from, deadline),
            None => self.exchange(request, deadline),
        }
    }

    fn fetch(
        &mut self,
        request: &[u8],
        to: RemoteAddress,
        from: RemoteAddress,
        deadline: Instant,
    ) -> Result<Vec<u8>> {
        self.number += 1;
        self.qp.post_send(SendRequest::write(0, envelope::seal(self.number, request), to).unsignaled())?;
        let mut len = FIRST_READ;
        loop {
            self.reads += 1;
            let buffer = self.buffer(len);
            self.qp.post_send(SendRequest::read(0, buffer, from))?;
            self.spare = self.poll(deadline)?.into_data();
            match envelope::open(self.number, &self.spare) {
                Opened::Whole(answer) => return store::read_answer(answer),
                Opened::Longer(total) if total <= MAX_MESSAGE + OVERHEAD => len = total,
                Opened::Longer(_) | Opened::Torn => self.torn += 1,
                Opened::Stale => {}
            }
        }
    }

    fn exchange(&mut self, request: Vec<u8>, deadline: Instant) -> Result<Vec<u8>> {
        let buffer = self.buffer(MAX_MESSAGE);
        self.qp.post_recv(RecvRequest::new(0, buffer))?;
        self.qp.post_send(SendRequest::send(0, request).unsignaled())?;
        let done = self.poll(deadline)?;
        let answer = store::read_answer(done.data().unwrap_or_default());
        self.spare = done.buffer.into_vec();
        answer
    }

    fn buffer(&mut self, len: usize) -> Vec<u8> {
        self.spare.resize(len, 0);
        std::mem::take(&mut self.spare)
    }

    fn poll(&self, deadline: Instant) -> Result<Completion> {
        loop {
            ensure!(Instant::now() < deadline, "no answer in {} s", PATIENCE.as_secs());
            if let Some(done) = self.cq.poll() {
                return done.ok().context("the server has gone");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use iwarp_tests::process::eventually;
    use rnic_sim::Access;

    use super::*;

    #[test]
    fn a_torn_answer_is_read_again() {
        let device = Device::new().unwrap();
        let (pd, whole) = (device.create_pd(), envelope::seal(1, b"+the new value"));
        let qp = pd.create_qp(&device.create_cq(1).unwrap()).unwrap();
        let request = pd.register(vec![0; FIRST_READ], Access::REMOTE_WRITE).unwrap();
        let answer = pd.register(vec![0; FIRST_READ], Access::REMOTE_READ).unwrap();
        answer.write(0, &whole).unwrap();
        answer.write(17, b"old").unwrap();
        let addresses = [request.remote().to_bytes(), answer.remote().to_bytes()].concat();
        let listener =
            device.listen("127.0.0.1:0", &ConnectionOptions::new().private_data(addresses)).unwrap();
        let address = listener.local_addr().to_string();
        let client = std::thread::spawn(move || {
            let mut client = Client::connect(&address, Transport::Fetch).unwrap();
            (client.call(Request::Get(b"key")).unwrap(), client.torn)
        });
        listener.next().wait().unwrap().accept(&qp).unwrap();
        eventually(|| qp.counters().received.reads >= 3);
        answer.write(0, &whole).unwrap();
        let (value, torn) = client.join().unwrap();
        assert_eq!(value, b"the new value");
        assert!(torn >= 1);
    }
}
