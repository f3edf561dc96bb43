//! The sender: Writes chunks for as long as it has credits.

use anyhow::{Context, Result, ensure};
use rnic_sim::{
    Buffer, Completion, CompletionKind, CompletionQueue, ConnectionOptions, Device, Error, ProtectionDomain,
    QueuePair, RecvRequest, RemoteAddress, SendRequest,
};

use crate::file::Source;
use crate::protocol::{self, MAX_LANES, MAX_VERDICT, Offer, SLOTS, STORED};

struct Lane {
    qp: QueuePair,
    slots: Vec<RemoteAddress>,
    credits: usize,
}

struct Sender {
    cq: CompletionQueue,
    lanes: Vec<Lane>,
    /// Buffers that completions have given back.
    spare: Vec<Vec<u8>>,
    stored: bool,
}

pub(crate) fn send(source: &mut Source, offer: &Offer, to: &str) -> Result<blake3::Hash> {
    let device = Device::new()?;
    let (pd, cq) = (device.create_pd(), device.create_cq(MAX_LANES * SLOTS * 4)?);
    let lanes = (0..offer.lanes).map(|lane| Lane::connect(&pd, &cq, &Offer { lane, ..offer.clone() }, to));
    let mut sender = Sender { lanes: lanes.collect::<Result<_>>()?, cq, spare: Vec::new(), stored: false };

    for (lane, slot, len) in offer.chunks() {
        while let Some(done) = sender.cq.poll() {
            sender.complete(done)?;
        }
        while sender.lanes[lane].credits == 0 {
            sender.complete(protocol::next(&sender.cq)?)?;
        }
        let mut chunk = sender.spare.pop().unwrap_or_default();
        chunk.resize(len, 0);
        source.read(&mut chunk)?;
        let lane = &mut sender.lanes[lane];
        lane.credits -= 1;
        // The Send is delivered only after the Write is placed (RFC 5040 5.5).
        let notice = SendRequest::send(0, Buffer::empty()).unsignaled();
        lane.qp.post_send_list([SendRequest::write(0, chunk, lane.slots[slot]), notice])?;
    }

    let digest = source.finish()?;
    sender.lanes[0].qp.post_send(SendRequest::send(0, Buffer::inline(digest.as_bytes())))?;
    while !sender.stored {
        sender.complete(protocol::next(&sender.cq)?)?;
    }
    // Only now may the receiver close, so that no lane's end overtakes the verdict.
    sender.lanes.iter().for_each(|lane| lane.qp.disconnect());
    Ok(digest)
}

impl Lane {
    fn connect(pd: &ProtectionDomain, cq: &CompletionQueue, offer: &Offer, to: &str) -> Result<Self> {
        let qp = pd.create_qp(cq)?;
        qp.post_recv_list((0..=SLOTS).map(|_| RecvRequest::new(offer.lane.into(), vec![0; MAX_VERDICT])))?;
        let options = ConnectionOptions::new().private_data(offer.to_bytes()).long_private_data(true);
        let reply = match qp.connect(to, &options).wait() {
            Err(Error::Rejected(peer)) => return Err(protocol::refusal(&peer.private_data)),
            reply => reply?,
        };
        let slots: Vec<_> =
            reply.private_data.chunks(RemoteAddress::LEN).filter_map(RemoteAddress::from_bytes).collect();
        ensure!(slots.len() == SLOTS, "that is not an rdma-copy receiver");
        Ok(Self { qp, slots, credits: SLOTS })
    }
}

impl Sender {
    fn complete(&mut self, done: Completion) -> Result<()> {
        let done = done.ok().context("the receiver has gone")?;
        match done.kind {
            CompletionKind::Write => self.spare.push(done.buffer.into_vec()),
            CompletionKind::Recv if done.len == 0 => {
                let lane = &mut self.lanes[done.id as usize];
                ensure!(lane.credits < SLOTS, "the receiver gave a credit too many");
                lane.credits += 1;
                lane.qp.post_recv(RecvRequest::new(done.id, done.buffer))?;
            }
            CompletionKind::Recv => match done.into_data() {
                verdict if verdict == STORED => self.stored = true,
                reason => return Err(protocol::refusal(&reason)),
            },
            _ => {}
        }
        Ok(())
    }
}
