//! This crate beside its baselines, for `scripts/bench.py`.
//!
//! `endpoint ping|write|stream SECONDS` prints both figures as a JSON object. Each end has a thread and a
//! current-thread runtime of its own, and CRC is on. The two contenders take turns, and each figure is the
//! median of its turns.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use iwarp_endpoint::rnic_sim::{
    Buffer, CompletionKind, CompletionQueue, QueuePair, RecvRequest, SendRequest,
};
use iwarp_endpoint::*;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Announce = oneshot::Sender<SocketAddr>;

const ANY_PORT: &str = "127.0.0.1:0";
const MIB: usize = 1 << 20;
const TURNS: u32 = 15;
/// The Writes that the baseline keeps posted. Ours are awaited one by one, as users write them.
const POSTED_WRITES: usize = 16;

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let time = Duration::from_secs_f64(arguments.get(1).map_or(1.0, |text| text.parse().unwrap())) / TURNS;
    let wanted = |name| arguments.first().is_none_or(|wanted| wanted == name);
    if wanted("ping") {
        compare("rnic-sim", || run(echo, ping, time), || run(queue_echo, queue_ping, time));
    }
    if wanted("write") {
        compare("rnic-sim", || run(lend, write, time), || run(queue_lend, queue_write, time));
    }
    if wanted("stream") {
        compare("TCP", || run(stream_sink, stream_source, time), || run(tcp_sink, tcp_source, time));
    }
}

fn compare(baseline_name: &str, ours: impl Fn() -> f64, baseline: impl Fn() -> f64) {
    let (ours, baseline) = (0..TURNS).map(|_| (ours(), baseline())).unzip();
    println!(r#"{{"endpoint": {}, "{baseline_name}": {}}}"#, median(ours), median(baseline));
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Runs each end as a task, and returns the client's figure.
fn run<S, C>(server: fn(Announce) -> S, client: fn(SocketAddr, Duration) -> C, time: Duration) -> f64
where
    S: Future<Output = Result> + Send + 'static,
    C: Future<Output = Result<f64>> + Send + 'static,
{
    let (announce, address) = oneshot::channel();
    let server = thread::spawn(move || run_task(server(announce)));
    let figure = run_task(client(address.blocking_recv().unwrap(), time));
    server.join().unwrap();
    figure
}

fn run_task<T: Send + 'static>(task: impl Future<Output = Result<T>> + Send + 'static) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(runtime.spawn(task)).unwrap().unwrap()
}

/// The median half round trip, in microseconds.
async fn latency<F: Future<Output = Result>>(time: Duration, round: impl Fn() -> F) -> Result<f64> {
    let (start, mut halves) = (Instant::now(), Vec::new());
    while start.elapsed() < time {
        let began = Instant::now();
        round().await?;
        halves.push(began.elapsed().as_secs_f64() * 1e6 / 2.0);
    }
    Ok(median(halves))
}

fn gigabits_per_second(mebibytes: usize, start: Instant) -> f64 {
    (mebibytes * MIB) as f64 * 8e-9 / start.elapsed().as_secs_f64()
}

async fn accept(announce: Announce) -> Result<Connection> {
    let listener = Listener::bind(ANY_PORT).await?;
    announce.send(listener.local_addr()).unwrap();
    Ok(listener.accept().await?)
}

async fn echo(announce: Announce) -> Result {
    let connection = accept(announce).await?;
    while let Some(message) = connection.recv().await? {
        connection.send(message).await?;
    }
    Ok(connection.closed().await?)
}

async fn ping(address: SocketAddr, time: Duration) -> Result<f64> {
    let connection = Connection::connect(address).await?;
    let round = || async {
        connection.send([7; 64]).await?;
        connection.recv().await?.ok_or("closed")?;
        Ok(())
    };
    let figure = latency(time, round).await?;
    connection.shutdown().await?;
    Ok(figure)
}

async fn lend(announce: Announce) -> Result {
    let connection = accept(announce).await?;
    let loan = connection.lend(vec![1; MIB], Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    connection.send(loan.remote().to_bytes()).await?;
    Ok(connection.closed().await?)
}

async fn write(address: SocketAddr, time: Duration) -> Result<f64> {
    let connection = Connection::connect(address).await?;
    let to = RemoteAddress::from_bytes(&connection.recv().await?.ok_or("closed")?).ok_or("no address")?;
    let (data, start, mut count) = (Bytes::from(vec![7; MIB]), Instant::now(), 0);
    while start.elapsed() < time {
        connection.write(data.clone(), to).await?;
        count += 1;
    }
    connection.read(to, 1).await?;
    let figure = gigabits_per_second(count, start);
    connection.shutdown().await?;
    Ok(figure)
}

fn queue_pair() -> Result<(QueuePair, CompletionQueue)> {
    let device = Device::new()?;
    let cq = device.create_cq(64)?;
    let qp = device.create_pd().create_qp(&cq)?;
    qp.post_recv_list([0, 1].map(|id| RecvRequest::new(id, vec![0; 64])))?;
    Ok((qp, cq))
}

async fn queue_accept(qp: &QueuePair, options: ConnectionOptions, announce: Announce) -> Result {
    let listener = qp.pd().device().listen(ANY_PORT, &options)?;
    announce.send(listener.local_addr()).unwrap();
    Ok(listener.next().await?.accept(qp)?)
}

async fn queue_echo(announce: Announce) -> Result {
    let (qp, cq) = queue_pair()?;
    queue_accept(&qp, ConnectionOptions::new(), announce).await?;
    while let Ok(received) = cq.next().await.ok() {
        qp.post_send(SendRequest::send(0, Buffer::inline(received.data().ok_or("no data")?)).unsignaled())?;
        qp.post_recv(RecvRequest::new(0, received.buffer))?;
    }
    Ok(qp.closed().await?)
}

async fn queue_ping(address: SocketAddr, time: Duration) -> Result<f64> {
    let (qp, cq) = queue_pair()?;
    qp.connect(address, &ConnectionOptions::new()).await?;
    let round = || async {
        qp.post_send(SendRequest::send(0, Buffer::inline(&[7; 64])).unsignaled())?;
        let received = cq.next().await.ok()?;
        Ok(qp.post_recv(RecvRequest::new(0, received.buffer))?)
    };
    let figure = latency(time, round).await?;
    qp.disconnect();
    qp.closed().await?;
    Ok(figure)
}

async fn queue_lend(announce: Announce) -> Result {
    let (qp, _cq) = queue_pair()?;
    let region = qp.pd().register(vec![1; MIB], Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    queue_accept(&qp, ConnectionOptions::new().private_data(region.remote().to_bytes()), announce).await?;
    Ok(qp.closed().await?)
}

async fn queue_write(address: SocketAddr, time: Duration) -> Result<f64> {
    let (qp, cq) = queue_pair()?;
    let reply = qp.connect(address, &ConnectionOptions::new()).await?;
    let to = RemoteAddress::from_bytes(&reply.private_data).ok_or("no address")?;
    let (data, start, mut count) = (Bytes::from(vec![7; MIB]), Instant::now(), 0);
    while start.elapsed() < time {
        if count >= POSTED_WRITES {
            cq.next().await.result?;
        }
        qp.post_send(SendRequest::write(0, data.clone(), to))?;
        count += 1;
    }
    qp.post_send(SendRequest::read(0, vec![0], to))?;
    while cq.next().await.ok()?.kind != CompletionKind::Read {}
    let figure = gigabits_per_second(count, start);
    qp.disconnect();
    qp.closed().await?;
    Ok(figure)
}

async fn sink(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result {
    let mut buffer = vec![1; MIB];
    while stream.read(&mut buffer).await? > 0 {}
    Ok(stream.shutdown().await?)
}

/// The clock stops once the sink has read everything.
async fn source(mut stream: impl AsyncRead + AsyncWrite + Unpin, time: Duration) -> Result<f64> {
    let (data, start, mut count) = (vec![7; MIB], Instant::now(), 0);
    while start.elapsed() < time {
        stream.write_all(&data).await?;
        count += 1;
    }
    stream.shutdown().await?;
    stream.read_to_end(&mut Vec::new()).await?;
    Ok(gigabits_per_second(count, start))
}

async fn stream_sink(announce: Announce) -> Result {
    let listener = StreamListener::bind(ANY_PORT).await?;
    announce.send(listener.local_addr()).unwrap();
    sink(listener.accept().await?).await
}

async fn stream_source(address: SocketAddr, time: Duration) -> Result<f64> {
    source(Stream::connect(address).await?, time).await
}

async fn tcp_sink(announce: Announce) -> Result {
    let listener = TcpListener::bind(ANY_PORT).await?;
    announce.send(listener.local_addr()?).unwrap();
    sink(listener.accept().await?.0).await
}

async fn tcp_source(address: SocketAddr, time: Duration) -> Result<f64> {
    source(TcpStream::connect(address).await?, time).await
}
