//! The flags of every subcommand that connects or listens.

use std::fs::File;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use iwarp_capture::Writer;
use rnic_sim::{ConnectionOptions, Device, DeviceBuilder, Rtr};

use crate::say;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum RtrFlag {
    Read,
    Write,
    Send,
    None,
}

/// How MPA starts, and where to record it.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Wire")]
pub(crate) struct Startup {
    /// The MPA revision to request, or the highest to accept
    #[arg(long, value_name = "1|2", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=2))]
    pub(crate) mpa_rev: u8,
    /// Do not ask for CRCs; they are off only if the peer does not ask either
    #[arg(long)]
    pub(crate) no_crc: bool,
    /// Ask the peer to send markers
    #[arg(long)]
    pub(crate) markers: bool,
    /// The ready-to-receive message to offer, or to prefer when accepting
    #[arg(long, value_enum, default_value = "read")]
    pub(crate) rtr: RtrFlag,
    /// Record the connections in a file that Wireshark opens
    #[arg(long, value_name = "FILE")]
    pub(crate) pcap: Option<PathBuf>,
    /// Neither ask nor answer the iWARP port mapper (UDP 3935)
    #[arg(long)]
    pub(crate) no_port_mapper: bool,
}

impl Startup {
    pub(crate) fn rtr(&self) -> Option<Rtr> {
        [Some(Rtr::Read), Some(Rtr::Write), Some(Rtr::Send), None][self.rtr as usize]
    }

    pub(crate) fn capture(&self) -> Result<Capture> {
        let create = |path: &PathBuf| {
            let writer = File::create(path).and_then(Writer::new);
            writer
                .map(|writer| (writer, path.clone()))
                .with_context(|| format!("cannot write {}", path.display()))
        };
        Ok(Capture(self.pcap.as_ref().map(create).transpose()?))
    }
}

/// [`Startup`], and what only a full RNIC has.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Wire")]
pub(crate) struct Wire {
    #[command(flatten)]
    pub(crate) startup: Startup,
    /// Open with a Read RTR in revision 1 too, as Windows on a Chelsio T4 needs
    #[arg(long)]
    rev1_read_rtr: bool,
    /// Start a TCP segment with each FPDU
    #[arg(long)]
    align_fpdus: bool,
    /// When accepting a peer that offers no RTR, send without waiting for it, as Linux siw does
    #[arg(long)]
    speak_first: bool,
    /// Size FPDUs to this instead of the MSS; Intel and Marvell adapters fail on larger ones
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u32).range(128..=65536))]
    fpdu_size: Option<u32>,
    /// How long each step of connection setup may take
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub(crate) timeout: Duration,
}

impl Wire {
    pub(crate) fn options(&self) -> ConnectionOptions {
        ConnectionOptions::new()
            .revision(self.startup.mpa_rev)
            .crc(!self.startup.no_crc)
            .markers(self.startup.markers)
            .rtr(self.startup.rtr())
            .query_port_mapper(!self.startup.no_port_mapper)
            .answer_port_mapper(!self.startup.no_port_mapper)
            .rev1_read_rtr(self.rev1_read_rtr)
            .align_fpdus(self.align_fpdus)
            .speak_first(self.speak_first)
            .fpdu_size(self.fpdu_size.map(|bytes| bytes as usize))
            .timeout(self.timeout)
    }

    /// The flags that are set, but for `--pcap`, to pass to another process. A switch has no value.
    pub(crate) fn settings(&self) -> Vec<(&'static str, Option<String>)> {
        let Startup { mpa_rev, no_crc, markers, rtr, no_port_mapper, .. } = self.startup;
        let switches = [
            ("no-crc", no_crc),
            ("markers", markers),
            ("no-port-mapper", no_port_mapper),
            ("rev1-read-rtr", self.rev1_read_rtr),
            ("align-fpdus", self.align_fpdus),
            ("speak-first", self.speak_first),
        ];
        let values = [
            ("mpa-rev", Some(mpa_rev.to_string())),
            ("rtr", rtr.to_possible_value().map(|value| value.get_name().into())),
            ("fpdu-size", self.fpdu_size.map(|bytes| bytes.to_string())),
            ("timeout", Some(self.timeout.as_secs_f64().to_string())),
        ];
        let switches = switches.into_iter().filter(|(_, set)| *set).map(|(name, _)| (name, None));
        switches.chain(values.into_iter().filter(|(_, value)| value.is_some())).collect()
    }
}

/// The file of `--pcap`, if there is one.
#[derive(Clone)]
pub(crate) struct Capture(Option<(Writer, PathBuf)>);

impl Capture {
    pub(crate) fn writer(&self) -> Option<Writer> {
        self.0.as_ref().map(|(writer, _)| writer.clone())
    }

    /// A device whose connections are recorded.
    pub(crate) fn device(&self) -> DeviceBuilder {
        let Some(writer) = self.writer() else { return Device::builder() };
        Device::builder().tap(move |initiator, responder| {
            let mut recording = writer.connection(initiator, responder);
            move |sender, bytes: &[u8]| recording.record(sender, bytes)
        })
    }

    /// Fails if the file is incomplete.
    pub(crate) fn check(&self) -> Result<()> {
        let Some((writer, path)) = &self.0 else { return Ok(()) };
        writer.check().with_context(|| format!("cannot write {}", path.display()))
    }
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let usable = |duration: &Duration| !duration.is_zero() && duration.as_secs() <= u32::MAX.into();
    duration.filter(usable).ok_or_else(|| "give a number of seconds above 0, such as 2 or 0.5".into())
}

/// Looks up a host name or address; an IPv6 address may be in brackets.
pub(crate) fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    let found = (bare, port).to_socket_addrs();
    Ok(found
        .with_context(|| {
            format!("cannot look up \"{}\" (give a host alone, and the port with -p)", host.escape_debug())
        })?
        .collect())
}

/// iWARP has no authentication, so a server stays on loopback unless it is given an address.
pub(crate) const DEFAULT_HOST: &str = "127.0.0.1";

pub(crate) fn announce(address: SocketAddr, by_default: bool, flag: &str) -> Result<()> {
    say!("listening on {address}")?;
    if by_default {
        eprintln!(
            "iwarp: only this machine can connect, since iWARP has no authentication; {flag} 0.0.0.0 lets others in"
        );
    }
    Ok(())
}

/// A connection takes a descriptor, and the usual soft limit is 1,024.
pub(crate) fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    // If it cannot be raised, running out is reported when it happens.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
