//! The far end of `iwarp check` and `iwarp fuzz`.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use iwarp_harness::Target;
use signal_hook::consts::SIGINT;

use crate::wire::{self, Capture, Startup};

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
    /// How long to wait for a client to connect, or for a peer that has died to come back
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = wire::seconds)]
    recovery: Duration,
    #[command(flatten)]
    pub(crate) startup: Startup,
}

/// From now on Ctrl-C makes the result true, so that a run can stop and report. A second one kills.
pub(crate) fn catch_interrupt() -> Result<impl Fn() -> bool> {
    let interrupted = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register_conditional_default(SIGINT, interrupted.clone())?;
    signal_hook::flag::register(SIGINT, interrupted.clone())?;
    Ok(move || interrupted.load(Relaxed))
}

impl Args {
    pub(crate) fn name(&self) -> &str {
        self.server.as_ref().or(self.listen.as_ref()).map_or("", String::as_str)
    }

    /// Makes something of the target with `start`, trying each address of a server's name.
    pub(crate) fn open<T, E>(&self, capture: &Capture, start: impl Fn(Target) -> Result<T, E>) -> Result<T>
    where
        anyhow::Error: From<E>,
    {
        let addresses: Vec<SocketAddr> =
            self.name().to_socket_addrs().context("give a host and a port, such as 10.0.0.2:7174")?.collect();
        let start = |mut target: Target| {
            let Startup { mpa_rev, no_crc, markers, no_port_mapper, .. } = self.startup;
            let config = &mut target.config;
            (config.revision, config.crc, config.markers) = (mpa_rev, !no_crc, markers);
            config.rtr = self.startup.rtr().into_iter().collect();
            (target.timeout, target.recovery) = (self.timeout, self.recovery);
            (target.port_mapper, target.capture) = (!no_port_mapper, capture.writer());
            Ok(start(target)?)
        };
        if self.listen.is_some() {
            let listener = TcpListener::bind(&addresses[..])?;
            // Standard output may be JSON.
            eprintln!("listening on {}", listener.local_addr()?);
            return start(Target::client(listener));
        }
        let mut attempts = addresses.into_iter().map(|address| start(Target::server(address)));
        let first = attempts.next().context("the host has no address")?;
        first.or_else(|error| attempts.find(Result::is_ok).unwrap_or(Err(error)))
    }
}
