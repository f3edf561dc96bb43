//! The far end of `iwarp check` and `iwarp fuzz`.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use iwarp_harness::Target;
use iwarp_harness::check::Untestable;

use crate::wire::{self, Capture, Startup};

const RETRY_AFTER: Duration = Duration::from_millis(100);
const REFUSED: ErrorKind = ErrorKind::ConnectionRefused;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// A server that runs `rping -s -P`, or the agent
    #[arg(value_name = "HOST:PORT", group = "far-end")]
    server: Option<String>,
    /// Test a client instead, which runs `rping -c` in a loop towards this address
    #[arg(long, value_name = "ADDR:PORT", group = "far-end")]
    pub(crate) listen: Option<String>,
    /// How long to wait for each answer
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = wire::seconds)]
    timeout: Duration,
    /// How long to wait for a peer that is starting, or that has died and may come back
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = wire::seconds)]
    recovery: Duration,
    #[command(flatten)]
    pub(crate) startup: Startup,
}

impl Args {
    pub(crate) fn name(&self) -> &str {
        self.server.as_ref().or(self.listen.as_ref()).map_or("", String::as_str)
    }

    /// Makes something of the target with `start`, trying each address of a server's name. A server that
    /// refuses the connection may be starting, and is waited for.
    pub(crate) fn open<T, E>(&self, capture: &Capture, start: impl Fn(Target) -> Result<T, E>) -> Result<T>
    where
        anyhow::Error: From<E>,
    {
        let addresses = wire::resolve_with_port(self.name())?;
        let start = |target| Ok(start(self.configure(target, capture))?);
        if self.listen.is_some() {
            let listener = TcpListener::bind(&addresses[..])?;
            // Standard output may be JSON.
            eprintln!("listening on {}", listener.local_addr()?);
            return start(Target::client(listener));
        }
        let (began, mut has_waited) = (Instant::now(), false);
        loop {
            let mut errors = Vec::new();
            for address in &addresses {
                match start(Target::server(*address)) {
                    Ok(started) => return Ok(started),
                    Err(error) => errors.push(error),
                }
            }
            // An address that answered has the most to say, and then one that refused.
            let error =
                errors.into_iter().min_by_key(|error| connect_error(error).map(|kind| kind != REFUSED));
            let error = error.context("the host has no address")?;
            if connect_error(&error) != Some(REFUSED) || began.elapsed() >= self.recovery {
                return Err(error);
            }
            if !has_waited && began.elapsed() >= Duration::from_secs(1) {
                has_waited = true;
                eprintln!("waiting up to {:?} for a server at {}", self.recovery, self.name());
            }
            std::thread::sleep(RETRY_AFTER);
        }
    }

    fn configure(&self, mut target: Target, capture: &Capture) -> Target {
        // `--speak-first` changes nothing here, as for `ping`: rping's client always speaks first.
        let Startup {
            mpa_rev, no_crc, markers, no_port_mapper, rev1_read_rtr, align_fpdus, fpdu_size, ..
        } = self.startup;
        let config = &mut target.config;
        (config.revision, config.crc, config.markers) = (mpa_rev, !no_crc, markers);
        (config.rtr, config.rev1_read_rtr) = (self.startup.rtr().into_iter().collect(), rev1_read_rtr);
        (target.timeout, target.recovery) = (self.timeout, self.recovery);
        (target.align_fpdus, target.fpdu_size) = (align_fpdus, fpdu_size);
        (target.port_mapper, target.capture) = (!no_port_mapper, capture.writer());
        target
    }
}

fn connect_error(error: &anyhow::Error) -> Option<ErrorKind> {
    error.chain().find_map(|cause| match cause.downcast_ref() {
        Some(Untestable::Connect(error)) => Some(error.kind()),
        _ => None,
    })
}
