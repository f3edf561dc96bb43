//! The receiver: a thread for each copy, which stores the chunks in order and gives credits back.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use iwarp_endpoint::{Access, Connection, Incoming, Listener, Loan};
use tokio::runtime::Handle;

use crate::file::Sink;
use crate::protocol::{self, CHUNK, MAX_LANES, MAX_VERDICT, Offer, SLOTS};

const MAX_COPIES: usize = 64;
/// How long a sender may take to connect its next lane, or to hang up.
const PROMPTLY: Duration = Duration::from_secs(10);

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn serve(folder: &Path, address: &str) -> Result<()> {
    let listener = Listener::builder().max_message(MAX_VERDICT).bind_screening(address).await?;
    writeln!(std::io::stdout(), "listening on {}", listener.local_addr())?;
    let mut copies: HashMap<u64, (SyncSender<Incoming>, JoinHandle<()>)> = HashMap::new();
    loop {
        let request = listener.next().await?;
        copies.retain(|_, (_, thread)| !thread.is_finished());
        let admit = |offer: Offer| {
            if offer.lane == 0 {
                ensure!(copies.len() < MAX_COPIES, "{MAX_COPIES} copies are under way");
                let sink = Sink::create(folder, &offer)?;
                let (door, lanes) = mpsc::sync_channel(MAX_LANES);
                let (runtime, offer, id) = (Handle::current(), offer.clone(), offer.id);
                // The disk blocks, so a copy has a thread of its own.
                let thread =
                    thread::spawn(move || report(&offer, &runtime.block_on(copy(&offer, &lanes, sink))));
                copies.insert(id, (door, thread));
            }
            copies.get(&offer.id).map(|(door, _)| door.clone()).context("no such copy is under way")
        };
        match Offer::from_bytes(request.private_data()).and_then(admit) {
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
    connection: Connection,
    /// A loan each, so that storing one chunk does not hold up the placement of the next.
    slots: Vec<Loan>,
}

async fn copy(offer: &Offer, requests: &Receiver<Incoming>, sink: Sink) -> Result<()> {
    let mut lanes = Vec::new();
    for id in 0..offer.lanes {
        let request = requests.recv_timeout(PROMPTLY).map_err(|_| anyhow!("lane {id} did not connect"))?;
        let slots = (0..SLOTS).map(|_| request.lend(vec![0; CHUNK], Access::REMOTE_WRITE));
        let slots = slots.collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> = slots.iter().flat_map(|slot| slot.remote().to_bytes()).collect();
        lanes.push(Lane { connection: request.accept_with(addresses)?, slots });
    }
    let outcome = store(offer, &lanes, sink).await;
    let first = &lanes[0].connection;
    if first.send(protocol::verdict(&outcome)).await.is_ok() && outcome.is_ok() {
        // The sender closes first, so that no other lane's end overtakes the verdict.
        let _ = tokio::time::timeout(PROMPTLY, first.closed()).await;
    }
    outcome
}

async fn store(offer: &Offer, lanes: &[Lane], mut sink: Sink) -> Result<()> {
    for (lane, slot, len) in offer.chunks() {
        let Lane { connection, slots } = &lanes[lane];
        protocol::next(connection).await?;
        slots[slot].with(|bytes| sink.write(&bytes[..len]))?;
        connection.send([]).await?;
    }
    sink.finish(&protocol::next(&lanes[0].connection).await?)
}
