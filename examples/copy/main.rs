//! Copies a file with a pipeline of RDMA Writes.
#![forbid(unsafe_code)]

mod file;
mod protocol;
mod receive;
mod send;
mod tcp;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};

use crate::file::Source;
use crate::protocol::{MAX_LANES, Offer};

/// Copy a file over iWARP
#[derive(Parser)]
struct Cli {
    /// Use plain TCP, for comparison; give it at both ends
    #[arg(long, global = true)]
    tcp: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Store the files that senders bring in a folder
    Receive {
        folder: PathBuf,
        /// Where to listen
        #[arg(long, default_value = "127.0.0.1:7471")]
        listen: String,
    },
    /// Send a file
    Send {
        file: PathBuf,
        /// The receiver's HOST:PORT
        to: String,
        /// The name to store it under [default: its own]
        #[arg(long)]
        name: Option<OsString>,
        /// How many connections share the work
        #[arg(short, long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=MAX_LANES as i64))]
        queue_pairs: u8,
    },
}

fn main() -> ExitCode {
    run(Cli::parse()).map_or_else(
        |error| {
            eprintln!("rdma-copy: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(cli: Cli) -> Result<()> {
    match cli.command {
        Command::Receive { folder, listen } => {
            ensure!(folder.is_dir(), "{} is not a folder", folder.display());
            let serve = if cli.tcp { tcp::serve } else { receive::serve };
            serve(&folder, &listen).with_context(|| format!("cannot listen on {listen}"))
        }
        Command::Send { file, to, name, queue_pairs } => {
            let mut source =
                Source::open(&file).with_context(|| format!("cannot read {}", file.display()))?;
            let name = name.or_else(|| file.file_name().map(Into::into)).context("give a --name")?;
            let offer =
                Offer { id: fastrand::u64(..), size: source.size(), lane: 0, lanes: queue_pairs, name };
            let start = Instant::now();
            let send = if cli.tcp { tcp::send } else { send::send };
            let digest = send(&mut source, &offer, &to).with_context(|| format!("cannot copy to {to}"))?;
            let rate = offer.size as f64 * 8e-9 / start.elapsed().as_secs_f64();
            Ok(writeln!(io::stdout(), "{} bytes at {rate:.2} Gb/s, BLAKE3 {digest}", offer.size)?)
        }
    }
}
