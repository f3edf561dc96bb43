//! Turns a failure into one line: what was tried, the cause, and the likely cure.

use std::io::{self, ErrorKind, Write};

use iwarp_harness::check::Untestable;
use rnic_sim::{Cause, Error, Stage};

pub(crate) fn report(error: &anyhow::Error) {
    let cure = error.chain().find_map(|cause| match cause.downcast_ref::<Error>() {
        Some(error) => cure(error),
        None => match cause.downcast_ref() {
            Some(Untestable::Connect(error)) => connect_cure(error),
            Some(Untestable::Ping(_)) => Some("iwarp check --any-service tests other programs, and an old adapter may need --mpa-rev 1 --rev1-read-rtr"),
            Some(Untestable::Service(_)) => Some("give the --private-data that the service wants, and let it serve a Read; an old adapter may need --mpa-rev 1 --rev1-read-rtr"),
            _ => io_cure(cause.downcast_ref()?),
        },
    });
    // An error of the device's has the same text as the I/O error that is its source.
    let mut causes = Vec::from_iter(error.chain().map(ToString::to_string));
    causes.dedup();
    let _ = writeln!(
        io::stderr(),
        "iwarp: {}{}",
        causes.join(": "),
        cure.map_or(String::new(), |cure| format!("; {cure}"))
    );
}

fn cure(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::ConnectionRefused => return io_cure(&ErrorKind::ConnectionRefused.into()),
        Error::Io(error) => return io_cure(error),
        Error::TimedOut(Stage::Connect | Stage::Transfer) => return io_cure(&ErrorKind::TimedOut.into()),
        Error::TimedOut(Stage::Startup) => "something listens there but does not answer MPA: check the port",
        Error::TimedOut(Stage::Rtr) => "try another --rtr type, or --rtr none",
        Error::Rejected(_) => "see the server's log, and leave out --markers if the peer is Linux siw",
        Error::NotMpa(_) => "check that the port is an iWARP service's",
        Error::HungUp => {
            "it may not speak MPA, or may need other settings: check the port, --rtr and --mpa-rev"
        }
        _ => match error.cause()?.canonical() {
            Cause::CRC => {
                "data is being damaged on the way: check the link, and any --fpdu-size above the MSS"
            }
            Cause::NO_MATCHING_RTR => "try --rtr read, which every known peer takes",
            Cause::INVALID_STARTUP => "check that both ends allow the same --mpa-rev",
            Cause::NO_BUFFER | Cause::TOO_LONG | Cause::BOUNDS | Cause::SOURCE_BOUNDS => {
                "check that both ends run the same test, with the same size"
            }
            Cause::UNEXPECTED_OPCODE => "the peer may lack atomics and immediate data (RFC 7306)",
            Cause::TCP_LOST => "see the peer's log",
            _ => "record it with --pcap FILE, and read that with iwarp decode",
        },
    })
}

fn connect_cure(error: &io::Error) -> Option<&'static str> {
    let server =
        "start a server that takes many connections, such as rping -s -P, and check its address and port";
    if error.kind() == ErrorKind::ConnectionRefused { Some(server) } else { io_cure(error) }
}

fn io_cure(error: &io::Error) -> Option<&'static str> {
    Some(match error.kind() {
        ErrorKind::ConnectionRefused => "start the server first, and check its address and port",
        ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
            "check the address, the route and any firewall"
        }
        ErrorKind::AddrInUse => "stop the other server, or choose another port",
        ErrorKind::AddrNotAvailable => "give an address of this machine",
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => "the peer went away: see its log",
        _ if error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) => {
            "raise the limit with ulimit -n"
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use rnic_sim::Terminate;

    use super::*;

    #[test]
    fn an_adapters_mpa_terminate_gets_the_name_and_the_cure_of_the_rfcs() {
        for code in 1..=7 {
            let [rfc, adapter] = [0, 3].map(|error_type| Cause::new(2, error_type, code));
            let cure = |cause| cure(&Error::Terminated(Terminate::new(cause).into()));
            assert!(adapter.description().is_some() && adapter.description() == rfc.description());
            assert_eq!(cure(adapter), cure(rfc));
        }
    }
}
