//! The other end of two of rdma-core's test programs, for `tests/interop/siw-rsocket.sh`.
//!
//! ```text
//! stock_peer rstream listen|connect ADDRESS ITERATIONS COUNT SIZE    for `rstream -T v -I -C -S`
//! stock_peer rping   listen|connect ADDRESS COUNT SIZE               for `rping -V -C -S`
//! ```

use std::error::Error;

use iwarp_endpoint::{Access, Connection, Listener, Loan, RemoteAddress, Stag, Stream, StreamBuilder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [program, role, address, numbers @ ..] = &arguments[..] else {
        return Err("too few arguments".into());
    };
    let numbers =
        numbers.iter().map(|number| number.parse()).collect::<std::result::Result<Vec<usize>, _>>()?;
    match (&program[..], &role[..], &numbers[..]) {
        ("rstream", "connect", &[iterations, count, size]) => {
            rstream(stream_settings(size).connect(address).await?, true, iterations, count, size).await?;
        }
        ("rstream", "listen", &[iterations, count, size]) => {
            let stream = stream_settings(size).bind(address).await?.accept().await?;
            rstream(stream, false, iterations, count, size).await?;
        }
        ("rping", "connect", &[count, size]) => {
            ping(Connection::connect(address).await?, count, size).await?
        }
        ("rping", "listen", &[count, _]) => {
            pong(Listener::bind(address).await?.accept().await?, count).await?
        }
        _ => return Err("unknown arguments".into()),
    }
    println!("passed");
    Ok(())
}

/// siw 6.12 finds a false CRC error in an FPDU that TCP splits after its pad, so padded ones go aligned.
fn stream_settings(size: usize) -> StreamBuilder {
    Stream::builder().wire(|wire| wire.align_fpdus(!size.is_multiple_of(4)))
}

/// The ends take turns, the client first: a greeting of 16 bytes, and then bursts of `count` transfers. In
/// each direction the bytes count up.
async fn rstream(mut stream: Stream, client: bool, iterations: usize, count: usize, size: usize) -> Result {
    let turns = [(1, 16)].into_iter().chain(std::iter::repeat_n((count, size), iterations));
    let (mut outgoing, mut expected) = ((0..=u8::MAX).cycle(), (0..=u8::MAX).cycle());
    for (turn, (count, size)) in turns.enumerate() {
        for sends in [client, !client] {
            for _ in 0..count {
                if sends {
                    stream.write_all(&outgoing.by_ref().take(size).collect::<Vec<_>>()).await?;
                } else {
                    let mut transfer = vec![0; size];
                    stream.read_exact(&mut transfer).await?;
                    assert!(transfer.into_iter().eq(expected.by_ref().take(size)), "a wrong byte came");
                }
            }
            // A client gets its last answers over a half-closed stream.
            if sends && turn == iterations {
                stream.shutdown().await?;
            }
        }
    }
    assert_eq!(stream.read(&mut [0]).await?, 0, "bytes came after the last transfer");
    Ok(())
}

/// The client offers a source, which the server Reads, and then a sink, to which the server Writes it back.
async fn ping(connection: Connection, count: usize, size: usize) -> Result {
    let offer = async |loan: &Loan| -> Result {
        let RemoteAddress { stag, offset } = loan.remote();
        connection
            .send([&offset.to_be_bytes()[..], &stag.0.to_be_bytes(), &(size as u32).to_be_bytes()].concat())
            .await?;
        connection.recv().await?.ok_or("the server has gone")?;
        Ok(())
    };
    for round in 0..count {
        // The server Writes back as far as the first zero byte.
        let text: Vec<u8> = (b'a'..=b'z').cycle().skip(round).take(size - 1).chain([0]).collect();
        let source = connection.lend(text, Access::REMOTE_READ)?;
        let sink = connection.lend(vec![0xff; size], Access::REMOTE_WRITE)?;
        offer(&source).await?;
        offer(&sink).await?;
        assert!(source.revoke() == sink.revoke(), "other bytes came back");
    }
    Ok(connection.shutdown().await?)
}

async fn pong(connection: Connection, count: usize) -> Result {
    let next_offer = async || -> Result<(RemoteAddress, usize)> {
        let offer =
            u128::from_be_bytes(connection.recv().await?.ok_or("the client has gone")?[..].try_into()?);
        Ok((RemoteAddress::new(Stag((offer >> 32) as u32), (offer >> 64) as u64), offer as u32 as usize))
    };
    for _ in 0..count {
        let (source, len) = next_offer().await?;
        let text = connection.read(source, len).await?;
        connection.send([0; 16]).await?;
        connection.write(text, next_offer().await?.0).await?;
        connection.send([0; 16]).await?;
    }
    Ok(connection.closed().await?)
}
