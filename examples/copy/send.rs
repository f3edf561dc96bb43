//! The sender: Writes chunks for as long as it has credits.

use anyhow::{Result, ensure};
use iwarp_endpoint::{Connection, Error, RemoteAddress};

use crate::file::Source;
use crate::protocol::{self, MAX_VERDICT, Offer, SLOTS, STORED};

type Lane = (Connection, Vec<RemoteAddress>);

/// Reading the file blocks the runtime, which has nothing else to do.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn send(source: &mut Source, offer: &Offer, to: &str) -> Result<blake3::Hash> {
    let mut lanes = Vec::new();
    for lane in 0..offer.lanes {
        lanes.push(connect(&Offer { lane, ..offer.clone() }, to).await?);
    }
    for (number, (lane, slot, len)) in offer.chunks().enumerate() {
        let (connection, slots) = &lanes[lane];
        let mut chunk = vec![0; len];
        source.read(&mut chunk)?;
        let write = async {
            if number >= SLOTS * lanes.len() {
                let credit = protocol::next(connection).await?;
                ensure!(credit.is_empty(), protocol::refusal(&credit));
            }
            connection.write(chunk, slots[slot]).await?;
            // The Send is delivered only after the Write is placed (RFC 5040 5.5).
            Ok(connection.send([]).await?)
        };
        if let Err(error) = write.await {
            // A receiver that gives up says why on the first lane, and then closes them all.
            let reason = verdict(&lanes[0].0).await.map(|reason| protocol::refusal(&reason));
            return Err(reason.unwrap_or(error));
        }
    }
    let digest = source.finish()?;
    let sent = lanes[0].0.send(digest.as_bytes()).await;
    let verdict = verdict(&lanes[0].0).await?;
    ensure!(verdict == STORED, protocol::refusal(&verdict));
    Ok(sent.map(|()| digest)?)
}

async fn connect(offer: &Offer, to: &str) -> Result<Lane> {
    let settings = Connection::builder().max_message(MAX_VERDICT).private_data(offer.to_bytes());
    let connection = match settings.wire(|wire| wire.long_private_data(true)).connect(to).await {
        Err(Error::Rejected(peer)) => return Err(protocol::refusal(&peer.private_data)),
        connection => connection?,
    };
    let slots = connection.private_data().chunks(RemoteAddress::LEN).filter_map(RemoteAddress::from_bytes);
    let slots: Vec<_> = slots.collect();
    ensure!(slots.len() == SLOTS, "that is not an rdma-copy receiver");
    Ok((connection, slots))
}

/// The receiver's last word, behind the credits that were not needed.
async fn verdict(first_lane: &Connection) -> Result<Vec<u8>> {
    loop {
        let message = protocol::next(first_lane).await?;
        if !message.is_empty() {
            return Ok(message.into());
        }
    }
}
