//! A key-value service by remote fetching, and the same service on Send and Receive.
#![forbid(unsafe_code)]

mod client;
mod envelope;
mod server;
mod store;

use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};

use crate::client::Client;
use crate::store::{MAX_VALUE, Request};

/// A key-value service over iWARP
#[derive(Parser)]
struct Cli {
    /// The server's HOST:PORT
    #[arg(short, long, global = true, default_value = "127.0.0.1:7472")]
    address: String,
    /// How a client talks to the server
    #[arg(long, global = true, value_enum, default_value_t = Transport::Fetch)]
    by: Transport,
    #[command(subcommand)]
    command: Command,
}

/// The client's choice, as its one byte of private data.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[repr(u8)]
enum Transport {
    /// Write the request, and Read the answer
    Fetch = b'F',
    /// Send the request, and receive the answer
    Send = b'S',
}

#[derive(Subcommand)]
enum Command {
    /// Keep values in memory, for clients of either kind
    Serve,
    /// Print a value
    Get { key: String },
    /// Store a value, or standard input
    Put { key: String, value: Option<String> },
    /// Time one get after another
    Bench {
        /// The size of the value
        #[arg(short, long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(..=MAX_VALUE as i64))]
        size: u32,
        /// How many gets
        #[arg(short = 'n', long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
        count: u32,
    },
}

fn main() -> ExitCode {
    run(Cli::parse()).map_or_else(
        |error| {
            eprintln!("rdma-kv: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(cli: Cli) -> Result<()> {
    let connect =
        || Client::connect(&cli.address, cli.by).with_context(|| format!("cannot reach {}", cli.address));
    match cli.command {
        Command::Serve => {
            server::serve(&cli.address).with_context(|| format!("cannot serve on {}", cli.address))
        }
        Command::Get { key } => {
            io::stdout().write_all(&connect()?.call(Request::Get(key.as_bytes()))?)?;
            Ok(io::stdout().flush()?)
        }
        Command::Put { key, value } => {
            let mut bytes = Vec::new();
            match value {
                Some(value) => bytes = value.into(),
                None => drop(io::stdin().take(MAX_VALUE as u64 + 1).read_to_end(&mut bytes)?),
            }
            connect()?.call(Request::Put(key.as_bytes(), &bytes)).map(drop)
        }
        Command::Bench { size, count } => bench(&mut connect()?, size as usize, count as usize),
    }
}

fn bench(client: &mut Client, size: usize, count: usize) -> Result<()> {
    let (key, value) = (b"rdma-kv bench", vec![0x5a; size]);
    client.call(Request::Put(key, &value))?;
    let mut times = Vec::with_capacity(count);
    for _ in 0..count {
        let start = Instant::now();
        let answer = client.call(Request::Get(key))?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
        ensure!(answer == value, "the value changed");
    }
    times.sort_by(f64::total_cmp);
    let (p50, p99, reads) =
        (times[count / 2], times[count * 99 / 100], client.reads as f64 / (count + 1) as f64);
    Ok(writeln!(
        io::stdout(),
        "{p50:.2} us median, {p99:.2} us p99, {reads:.2} Reads a request, {} torn",
        client.torn
    )?)
}
