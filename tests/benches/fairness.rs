//! The latency of an 8-byte Read, alone and beside a queue pair that Writes as fast as it can. The two share
//! a device, a completion queue and a thread at each end, which is the worst case.

use std::process::Command;
use std::time::{Duration, Instant};

use iwarp_tests::endpoint::{Endpoint, defaults, reach};
use iwarp_tests::process::Server;
use rnic_sim::SendRequest;

fn main() {
    let (server, small) =
        (Server::start(&mut Command::new(env!("CARGO_BIN_EXE_test-server"))), Endpoint::default());
    let (bulk, source) = (small.pd.create_qp(&small.cq).unwrap(), small.region(1 << 20));
    let remote = [&small.qp, &bulk].map(|qp| reach(qp, server.address, &defaults()))[0];
    let write = || bulk.post_send(SendRequest::write(0, source.slice(..).unwrap(), remote)).unwrap();
    for (name, depth) in [("unloaded", 0), ("loaded", 16)] {
        (0..depth).for_each(|_| write());
        let (start, mut times, mut writes) = (Instant::now(), Vec::new(), 0);
        while start.elapsed() < Duration::from_secs(5) {
            let began = Instant::now();
            small.post(SendRequest::read(0, vec![0; 8], remote));
            while std::iter::repeat_with(|| small.cq.poll()).flatten().next().unwrap().ok().unwrap().qp
                == bulk.id()
            {
                writes += 1;
                write();
            }
            times.push(began.elapsed());
        }
        times.sort_unstable();
        let gigabits = f64::from(writes) * f64::from(8 << 20) / 1e9 / start.elapsed().as_secs_f64();
        println!(
            "{name}: p50 {:?}, p99 {:?}, beside {gigabits:.1} Gb/s",
            times[times.len() / 2],
            times[times.len() * 99 / 100]
        );
    }
}
