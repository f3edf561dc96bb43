//! `iwarp proxy`: sits between two endpoints, shows what passes, and makes faults.

use std::collections::HashSet;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use iwarp_harness::Field;
use iwarp_harness::proxy::{Event, Fault, Proxy, Report, Side};
use serde_json::{Value, json};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::decode::side_name;
use crate::interrupt::Interrupt;
use crate::wire::{self, Capture};
use crate::{advice, say};

const FAULTS: &str = "\
Kinds of fault:
  bad-crc                      Flip a bit of the CRC
  FIELD[=VALUE]                Change a field, such as msn=9 or stag; the CRC covers the change
  drop, double                 Leave the FPDU out, or send it twice
  reorder                      Send it after the next one
  delay[=TIME]                 Hold it, and those behind it [default: 0.2 s]
  split[=BYTE[:TIME]]          Pause after that many of its bytes [default: 20ms]
  stall[=TIME]                 Pass nothing either way [default: for good]
  terminate[=LAYER/TYPE/CODE]  Send a Terminate in its place, and close
  reset                        Reset both ends

N counts the client's FPDUs from 1 on each connection, and server:N the server's. N+ is that FPDU and all \
later ones; P% is each with that chance. The seed picks a VALUE or BYTE that is left out.

Faults can crash an endpoint: put the proxy only between your own.";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Ends {
    Client,
    Server,
    Both,
}

#[derive(clap::Args)]
#[command(after_help = FAULTS)]
pub(crate) struct Args {
    /// Where clients connect; a port alone is on 127.0.0.1, and port 0 picks one
    #[arg(long, value_name = "[HOST:]PORT", default_value = "7175")]
    listen: String,
    /// The server
    #[arg(long, value_name = "[HOST:]PORT")]
    to: String,
    /// A fault, such as bad-crc@3 or drop@server:2; may be repeated
    #[arg(short = 'f', long, value_name = "KIND@N")]
    fault: Vec<Fault>,
    /// The same seed gives the same faults
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Ask this end to send markers, though its peer does not
    #[arg(long, value_name = "END", num_args = 0..=1, default_missing_value = "both")]
    add_markers: Option<Ends>,
    /// Hide the peer's wish for markers from this end; the proxy makes them
    #[arg(long, value_name = "END", num_args = 0..=1, default_missing_value = "both")]
    remove_markers: Option<Ends>,
    /// Use CRCs with this end, though nobody asks for them
    #[arg(long, value_name = "END", num_args = 0..=1, default_missing_value = "both")]
    add_crc: Option<Ends>,
    /// Hide the peer's wish for CRCs from this end; the proxy makes them
    #[arg(long, value_name = "END", num_args = 0..=1, default_missing_value = "both")]
    remove_crc: Option<Ends>,
    /// Exit when this many connections have ended [default: serve until Ctrl-C]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    connections: Option<u64>,
    /// Record the connections with both ends in a file that Wireshark opens
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Print only faults, damaged FPDUs, failures and the summary
    #[arg(short = 'q', long)]
    quiet: bool,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    /// How long connecting to the server may take
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = wire::seconds)]
    timeout: Duration,
    /// Neither ask nor answer the iWARP port mapper (UDP 3935)
    #[arg(long)]
    no_port_mapper: bool,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    wire::raise_descriptor_limit();
    let mut proxy = configure(args)?;
    let capture = Capture::create(args.pcap.as_ref())?;
    if let Some(writer) = capture.writer() {
        proxy = proxy.capture(writer);
    }
    let interrupt = Interrupt::catch(&[SIGINT, SIGTERM])?;
    let address = proxy.local_addr();
    if args.json {
        say!("{}", json!({"type": "listening", "address": address, "seed": args.seed}))?;
    } else {
        let cure = format!("--listen 0.0.0.0:{}", address.port());
        wire::announce(address, bare_port(&args.listen).is_some(), &cure)?;
    }
    let (start, totals, failure) = (Instant::now(), Mutex::new(Totals::default()), OnceLock::new());
    proxy.run(
        || interrupt.has_come() || failure.get().is_some(),
        |report| {
            totals.lock().unwrap_or_else(PoisonError::into_inner).count(report);
            if let Err(error) = print(report, start.elapsed(), args) {
                let _ = failure.set(error);
            }
        },
    )?;
    failure.into_inner().map_or(Ok(()), Err)?;
    let totals = totals.into_inner().unwrap_or_else(PoisonError::into_inner);
    totals.print(args)?;
    capture.check()?;
    interrupt.pass_on()?;
    Ok(if totals.failures > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn configure(args: &Args) -> Result<Proxy> {
    let server = resolve(&args.to).context("--to")?;
    let listener = TcpListener::bind(&resolve(&args.listen).context("--listen")?[..])
        .with_context(|| format!("cannot listen on {}", args.listen))?;
    let mut proxy = Proxy::new(listener, server)?
        .seed(args.seed)
        .timeout(args.timeout)
        .port_mapper(!args.no_port_mapper)
        .connections(args.connections.unwrap_or(u64::MAX));
    for (side, end) in [(Side::Client, Ends::Client), (Side::Server, Ends::Server)] {
        let wanted = |add: Option<Ends>, remove: Option<Ends>, what| {
            let [add, remove] =
                [add, remove].map(|ends| ends.is_some_and(|ends| ends == end || ends == Ends::Both));
            ensure!(!(add && remove), "--add-{what} and --remove-{what} both name the {}", side_name(side));
            Ok((add || remove).then_some(add))
        };
        if let Some(wanted) = wanted(args.add_markers, args.remove_markers, "markers")? {
            proxy = proxy.markers(side, wanted);
        }
        if let Some(wanted) = wanted(args.add_crc, args.remove_crc, "crc")? {
            proxy = proxy.crc(side, wanted);
        }
    }
    Ok(args.fault.iter().cloned().fold(proxy, Proxy::fault))
}

fn bare_port(text: &str) -> Option<u16> {
    text.strip_prefix(':').unwrap_or(text).parse().ok()
}

fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    bare_port(text)
        .map_or_else(|| wire::resolve_with_port(text), |port| wire::resolve(wire::DEFAULT_HOST, None, port))
}

fn print(&Report { connection, side, event, .. }: &Report<'_>, time: Duration, args: &Args) -> Result<()> {
    match event {
        Event::Failed(error) if !args.json => {
            let error = std::io::Error::new(error.kind(), error.to_string());
            advice::report(&anyhow::Error::new(error).context(format!("connection {connection}")));
            return Ok(());
        }
        Event::Failed(_) | Event::Fault { .. } | Event::Fpdu { damage: Some(_), .. } => {}
        _ if args.quiet => return Ok(()),
        _ => {}
    }
    if !args.json {
        return say!("{:>11.6} #{connection} {} {event}", time.as_secs_f64(), side_name(side));
    }
    let mut line = match event {
        Event::Connected(address) => json!({"address": address}),
        Event::Framing { sends, receives, .. } => {
            json!({"crc": sends.crc, "sends_markers": sends.markers, "receives_markers": receives.markers})
        }
        Event::Fpdu { number, frame, damage, .. } => {
            json!({"number": number, "opcode": frame.get(Field::Opcode),
            "ulpdu_length": frame.ulpdu().len(), "damaged": damage.is_some()})
        }
        Event::Fault { number, fault, outcome, .. } => {
            json!({"number": number, "fault": fault.to_string(), "acted": outcome.is_ok()})
        }
        _ => json!({}),
    };
    let common: [(_, Value); 5] = [
        ("type", event.id().into()),
        ("time", time.as_secs_f64().into()),
        ("connection", connection.into()),
        ("side", side_name(side).into()),
        ("text", event.to_string().into()),
    ];
    common.into_iter().for_each(|(key, value)| line[key] = value);
    say!("{line}")
}

#[derive(Default)]
struct Totals {
    connections: u64,
    /// By sender.
    fpdus: [u64; 2],
    faults: u64,
    failures: u64,
    /// The faults that have acted, as they were written.
    acted: HashSet<String>,
}

impl Totals {
    fn count(&mut self, report: &Report<'_>) {
        self.connections = self.connections.max(report.connection);
        match report.event {
            Event::Fpdu { .. } => self.fpdus[report.side as usize] += 1,
            Event::Fault { fault, outcome: Ok(_), .. } => {
                self.faults += 1;
                self.acted.insert(fault.to_string());
            }
            Event::Failed(_) => self.failures += 1,
            _ => {}
        }
    }

    fn print(&self, args: &Args) -> Result<()> {
        let Self { connections, fpdus: [client, server], faults, failures, .. } = self;
        let unused = args.fault.iter().map(Fault::to_string).filter(|fault| !self.acted.contains(fault));
        if args.json {
            let summary = json!({"type": "summary", "connections": connections, "client_fpdus": client,
                "server_fpdus": server, "faults": faults, "failures": failures, "seed": args.seed,
                "never_acted": unused.collect::<Value>()});
            return say!("{summary}");
        }
        say!(
            "connections: {connections}, FPDUs: {client} from clients and {server} from the server, faults: {faults}, seed: {}",
            args.seed
        )?;
        unused.into_iter().try_for_each(|fault| say!("never acted: {fault}"))
    }
}
