//! Checksums, framing, placement and registration, without a socket.
#![allow(missing_docs)]

use std::hint::black_box;
use std::io::{self, IoSlice, IoSliceMut, Read};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use iwarp_harness::Frame;
use iwarp_mpa::{Config, Encoder, Framing};
use iwarp_rdmap::{Scratch, Transport};
use iwarp_tests::endpoint::{Endpoint, all_rights, pattern};
use iwarp_tests::sim::{End, OPEN};

const FRAMINGS: [(&str, Framing); 3] = [
    ("plain", Framing { crc: false, markers: false }),
    ("crc", Framing { crc: true, markers: false }),
    ("markers", Framing { crc: true, markers: true }),
];
const SIZES: [usize; 3] = [64, 1400, 64_000];

/// Ours beside the two crates, alone and with the copy that a short FPDU needs.
fn crc(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("crc");
    for len in SIZES {
        let (bytes, mut copy) = (pattern(len), Vec::new());
        group.throughput(Throughput::Bytes(len as u64));
        let mut bench = |name: &str, sum: fn(&[u8], &mut Vec<u8>) -> u32| {
            group.bench_function(format!("{name}/{len}"), |bencher| {
                bencher.iter(|| {
                    copy.clear();
                    sum(black_box(&bytes), &mut copy)
                })
            });
        };
        bench("ours", |bytes, _| iwarp_crc::crc32c(bytes));
        bench("crc-fast", |bytes, _| crc_fast::crc32_iscsi(bytes));
        bench("crc32c", |bytes, _| crc32c::crc32c(bytes));
        bench("ours-copying", |bytes, copy| iwarp_crc::append_and_copy(0, bytes, copy));
        bench("crc-fast-copying", |bytes, copy| {
            copy.extend_from_slice(bytes);
            crc_fast::crc32_iscsi(copy)
        });
    }
}

fn framing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("framing");
    for len in SIZES {
        let (ulpdu, mut wire) = (pattern(len), Vec::new());
        group.throughput(Throughput::Bytes(len as u64));
        for (name, framing) in FRAMINGS {
            let mut encoder = Encoder::new(framing);
            group.bench_function(format!("{name}/{len}"), |bencher| {
                bencher.iter(|| {
                    wire.clear();
                    encoder.encode(black_box(&ulpdu), &mut wire);
                })
            });
        }
    }
}

/// Input that is already there.
struct Replay<'a>(&'a [u8]);

impl Transport for Replay<'_> {
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored(into)
    }

    fn write(&mut self, _: &[IoSlice<'_>]) -> io::Result<usize> {
        unreachable!("Writes need no answer")
    }

    fn shutdown(&mut self) {}

    fn mss(&mut self) -> usize {
        usize::MAX
    }
}

/// From the bytes of Writes to their place, with the one copy that a socket would make.
fn placement(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("placement");
    for (len, (name, framing)) in SIZES.into_iter().flat_map(|len| FRAMINGS.map(|framing| (len, framing))) {
        let (mut encoder, mut scratch) = (Encoder::new(framing), Scratch::default());
        let wire: Vec<u8> =
            (0..128).flat_map(|_| Frame::write(OPEN, pattern(len)).encode(&mut encoder)).collect();
        let mut settled = Config::default().accept(&Config::default().request(&[]).unwrap(), &[]).unwrap().1;
        settled.receive = framing;
        group.throughput(Throughput::Bytes(128 * len as u64));
        group.bench_function(format!("{name}/{len}"), |bencher| {
            bencher.iter(|| {
                let (mut end, mut input) =
                    (End::new(settled, Default::default(), vec![0; len]), Replay(&wire));
                while !input.0.is_empty() {
                    end.stream.receive(&mut end.host, &mut input, &mut scratch);
                }
                assert_eq!(end.stream.counters().1.writes, 128);
            })
        });
    }
}

fn register(criterion: &mut Criterion) {
    let (mut group, pd) = (criterion.benchmark_group("register"), Endpoint::default().pd);
    for (name, len) in [("4KiB", 1 << 12), ("1GiB", 1 << 30)] {
        let mut bytes = vec![1; len];
        group.bench_function(name, |bencher| {
            bencher
                .iter(|| bytes = pd.register(std::mem::take(&mut bytes), all_rights()).unwrap().deregister())
        });
    }
}

criterion_group!(benches, crc, framing, placement, register);
criterion_main!(benches);
