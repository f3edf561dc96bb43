//! The receiver: a thread for each copy, which stores the chunks in order and gives credits back.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rnic_sim::{
    Access, Buffer, CompletionQueue, ConnectRequest, ConnectionOptions, Device, MemoryRegion,
    ProtectionDomain, QueuePair, RecvRequest, SendRequest,
};

use crate::file::Sink;
use crate::protocol::{self, CHUNK, MAX_LANES, Offer, SLOTS};

const MAX_COPIES: usize = 64;
/// How long a sender may take to connect its next lane, or to hang up.
const PROMPTLY: Duration = Duration::from_secs(10);

pub(crate) fn serve(folder: &Path, address: &str) -> Result<()> {
    let device = Device::new()?;
    let listener = device.listen(address, &ConnectionOptions::new())?;
    writeln!(std::io::stdout(), "listening on {}", listener.local_addr())?;
    let mut copies: HashMap<u64, (SyncSender<ConnectRequest>, JoinHandle<()>)> = HashMap::new();
    loop {
        let request = listener.next().wait()?;
        copies.retain(|_, (_, thread)| !thread.is_finished());
        let admit = |offer: Offer| {
            if offer.lane == 0 {
                ensure!(copies.len() < MAX_COPIES, "{MAX_COPIES} copies are under way");
                let sink = Sink::create(folder, &offer)?;
                let (door, lanes) = mpsc::sync_channel(MAX_LANES);
                let (device, offer, id) = (device.clone(), offer.clone(), offer.id);
                let thread = thread::spawn(move || report(&offer, &copy(&device, &offer, &lanes, sink)));
                copies.insert(id, (door, thread));
            }
            copies.get(&offer.id).map(|(door, _)| door.clone()).context("no such copy is under way")
        };
        match Offer::from_bytes(&request.peer().private_data).and_then(admit) {
            // A request that the copy has no use for is dropped, which rejects it.
            Ok(door) => drop(door.try_send(request)),
            Err(error) => {
                eprintln!("refused {}: {error:#}", request.peer_addr());
                let _ = request.reject(protocol::reason(&error));
            }
        }
    }
}

fn report(offer: &Offer, outcome: &Result<()>) {
    match outcome {
        Ok(()) => eprintln!("stored {:?}, {} bytes", offer.name, offer.size),
        Err(error) => eprintln!("gave up on {:?}: {error:#}", offer.name),
    }
}

struct Lane {
    qp: QueuePair,
    /// A region each, so that storing one chunk does not hold up the placement of the next.
    slots: Vec<MemoryRegion>,
    /// The chunks that wait in them.
    full: usize,
}

impl Lane {
    fn accept(pd: &ProtectionDomain, cq: &CompletionQueue, id: u64, request: ConnectRequest) -> Result<Self> {
        let qp = pd.create_qp(cq)?;
        qp.post_recv_list((0..=SLOTS).map(|_| RecvRequest::new(id, vec![0; blake3::OUT_LEN])))?;
        let slots = (0..SLOTS).map(|_| pd.register(vec![0; CHUNK], Access::REMOTE_WRITE));
        let slots = slots.collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> = slots.iter().flat_map(|slot| slot.remote().to_bytes()).collect();
        request.accept_with(&qp, &ConnectionOptions::new().private_data(addresses))?;
        Ok(Self { qp, slots, full: 0 })
    }
}

fn copy(device: &Device, offer: &Offer, requests: &Receiver<ConnectRequest>, sink: Sink) -> Result<()> {
    // A domain of its own keeps other senders out of this copy's slots.
    let (pd, cq) = (device.create_pd(), device.create_cq(MAX_LANES * SLOTS * 4)?);
    let mut lanes = Vec::new();
    for id in 0..offer.lanes {
        let request = requests.recv_timeout(PROMPTLY).map_err(|_| anyhow!("lane {id} did not connect"))?;
        lanes.push(Lane::accept(&pd, &cq, id.into(), request)?);
    }
    let outcome = store(offer, &cq, &mut lanes, sink);
    lanes[0].qp.post_send(SendRequest::send(0, protocol::verdict(&outcome)))?;
    let _ = lanes[0].qp.closed().wait_timeout(PROMPTLY);
    outcome
}

fn store(offer: &Offer, cq: &CompletionQueue, lanes: &mut [Lane], mut sink: Sink) -> Result<()> {
    let mut digest = None;
    for (index, slot, len) in offer.chunks() {
        while lanes[index].full == 0 {
            digest = receive(cq, lanes)?.or(digest);
        }
        let lane = &mut lanes[index];
        lane.slots[slot].with(|bytes| sink.write(&bytes[..len]))?;
        lane.full -= 1;
        lane.qp.post_send_list([SendRequest::send(0, Buffer::empty()).unsignaled()])?;
    }
    loop {
        match digest {
            Some(digest) => return sink.finish(&digest),
            None => digest = receive(cq, lanes)?,
        }
    }
}

/// Takes the sender's next message: the notice of a chunk, or the checksum, which it returns.
fn receive(cq: &CompletionQueue, lanes: &mut [Lane]) -> Result<Option<Vec<u8>>> {
    let done = protocol::next(cq)?.ok().context("the sender has gone")?;
    if done.len > 0 {
        return Ok(Some(done.into_data()));
    }
    let lane = &mut lanes[done.id as usize];
    ensure!(lane.full < SLOTS, "the sender wrote without a credit");
    lane.full += 1;
    lane.qp.post_recv(RecvRequest::new(done.id, done.buffer))?;
    Ok(None)
}
