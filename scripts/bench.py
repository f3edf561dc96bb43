#!/usr/bin/env python3
"""Runs iwarp and its rivals in turns, and prints medians and ratios as a Markdown table.

Usage: scripts/bench.py [--rounds N] [--seconds S] [NAME ...]

It installs the rivals from Debian and makes network namespaces, so it needs root.
Keep the machine otherwise idle.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IWARP = str(ROOT / "target/release/iwarp")
PACKAGES = "ucx-utils libfabric-bin perftest iproute2 procps tshark"
UCX = "env UCX_TLS=tcp UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k UCX_NET_DEVICES=lo ucx_perftest"
# BBR paces with timers, which at times halves plain TCP. A namespace may always choose Reno.
RENO = "sysctl -q net.ipv4.tcp_congestion_control=reno"
FAR_HOST = "198.18.1.2"
MIB = 1 << 20

Figures = dict[str, float]


@dataclass(frozen=True)
class Row:
    """One comparison: `ours` over `rival` should be at least, or for a latency at most, `target`."""

    name: str
    work: str
    unit: str
    ours: str
    rival: str
    target: float | None
    measure: Callable[[], Figures]

    def verdict(self, ratio: float) -> str:
        if self.target is None:
            return "none | "
        sign, met = (">=", ratio >= self.target) if self.unit.endswith("/s") else ("<=", ratio <= self.target)
        return f"{sign} {self.target} | {'yes' if met else '**no**'}"


def run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout


def pair(server: str, client: str, port: int, netns: str = "") -> str:
    """Runs a client once its server listens, and returns the client's output."""
    with subprocess.Popen(f"{netns} {server}".split(), stdout=subprocess.DEVNULL) as process:
        try:
            while not run(f"{netns} ss -Hltn sport = :{port}"):
                if process.poll() is not None:
                    sys.exit(f"{server} did not start")
                time.sleep(0.02)
            return run(client)
        finally:
            process.kill()


@contextmanager
def far_host() -> Iterator[str]:
    """A second namespace behind a veth pair with MTU 1500. Gives the prefix that runs a command there."""
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE) as holder:
        assert holder.stdout and holder.stdout.readline()
        there = f"nsenter -t {holder.pid} -n"
        run(f"{there} {RENO}")
        run(f"ip link add near type veth peer name far netns {holder.pid}")
        for prefix, name, address in (("", "near", "198.18.1.1"), (there, "far", FAR_HOST)):
            run(f"{prefix} ip addr add {address}/24 dev {name}")
            run(f"{prefix} ip link set {name} mtu 1500 up")
        try:
            yield there
        finally:
            run("ip link del near")
            holder.kill()


def file_copy(queue_pairs: int) -> Figures:
    """Copies 1 GiB within memory, so that no disk hides the network."""
    figures = {}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "source").write_bytes(os.urandom(MIB) * 1024)
        # The first copy only warms up the memory that the others use.
        for name, flag in (("", "--tcp"), ("iwarp", ""), ("TCP", "--tcp")):
            program = f"target/release/rdma-copy {flag}"
            client = f"{program} send {folder}/source 127.0.0.1:7471 --name copy -q {queue_pairs}"
            figures[name] = float(pair(f"{program} receive {folder}", client, 7471).split()[3])
            Path(folder, "copy").unlink()
    return figures


def key_value(size: int) -> Figures:
    def median(by: str) -> float:
        program = "target/release/rdma-kv"
        return float(pair(f"{program} serve", f"{program} bench --by {by} -s {size} -n 30000", 7472).split()[0])

    return {"fetch": median("fetch"), "Send and Receive": median("send")}


def decode() -> Figures:
    """Both print a line for each FPDU of a capture of Writes, with one FPDU in each 1,500-byte packet."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        file = Path(folder, "writes.pcap")
        run(f"{IWARP} perf write-bw --local -n 14500 --fpdu-size 1448 --align-fpdus --pcap {file}")

        def megabytes_per_second(command: str) -> float:
            start = time.monotonic()
            subprocess.run([*command.split(), file], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            return file.stat().st_size / 1e6 / (time.monotonic() - start)

        assert file.stat().st_size >= 1e9 and "Write" in run(f"tshark -r {file} -c 100")
        return {"iwarp": megabytes_per_second(f"{IWARP} decode"), "tshark": megabytes_per_second("tshark -nr")}


def rows(seconds: float) -> tuple[list[Row], Callable[[], None]]:
    """The table, and a function that forgets the figures that its rows share within a round."""

    @cache
    def perf(arguments: str, key: str) -> Figures:
        result = json.loads(run(f"{IWARP} perf {arguments} --local --json --vs-tcp -D {seconds}"))
        idle = result.get("idle", {})
        return {"iwarp": result[key], "TCP": result["tcp"][key], **idle}

    def ucx(arguments: str, column: int, scale: float) -> Figures:
        output = pair(f"{UCX} -p 13337", f"{UCX} 127.0.0.1 -p 13337 -f {arguments}", 13337)
        return {"UCX": float(re.findall(r"[\d.]+", output.strip().splitlines()[-1])[column]) * scale}

    def libfabric() -> Figures:
        command = "fi_pingpong -p tcp -e msg -S 64 -I 100000"
        return {"libfabric": float(pair(command, f"{command} 127.0.0.1", 47592).split()[-2])}

    def veth() -> Figures:
        with far_host() as there:
            client = f"{IWARP} perf write-bw {FAR_HOST} -s 1m --json --vs-tcp -D {seconds}"
            result = json.loads(pair(f"{IWARP} perf write-bw --bind {FAR_HOST}", client, 18515, there))
        return {"iwarp": result["gbit_per_s"], "TCP": result["tcp"]["gbit_per_s"]}

    def perftest(arguments: str, column: int) -> Figures:
        command = f"{IWARP} run -- {arguments} -R -F"
        output = pair(command, f"{command} 127.0.0.1", 18515)
        return {"perftest": float([line for line in output.splitlines() if re.match(r" \d", line)][-1].split()[column])}

    @cache
    def registration() -> Figures:
        output = run("cargo bench -q -p iwarp-tests --bench data_path -- register --output-format bencher")
        found = re.findall(r"register/(\S+) \.\.\. bench: +([\d,]+) ns", output)
        return {size: float(nanos.replace(",", "")) for size, nanos in found}

    def endpoint(test: str) -> Figures:
        return dict(json.loads(run(f"cargo bench -q -p iwarp-endpoint --bench endpoint -- {test} {seconds}")))

    def bandwidth(arguments: str) -> Figures:
        return perf(arguments, "gbit_per_s")

    def latency(arguments: str = "") -> Figures:
        return perf(f"send-lat -s 64 {arguments}".strip(), "p50_us")

    def bulk(operation: str, test: str) -> list[Row]:
        ours, work = f"{operation.lower()}-bw -s 1m", f"{operation}, 1 MiB"

        def against_ucx() -> Figures:
            return bandwidth(ours) | ucx(f"-t {test} -s {MIB} -n {int(5000 * seconds)} -w 200", 5, MIB * 8e-9)

        return [
            Row("bulk", work, "Gb/s", "iwarp", "TCP", 0.85, lambda: bandwidth(ours)),
            Row("ucx", work, "Gb/s", "iwarp", "UCX", 1, against_ucx),
            Row("no-crc", f"{work}, no CRC", "Gb/s", "iwarp", "TCP", 0.95, lambda: bandwidth(f"{ours} --no-crc")),
            Row("markers", f"{work}, markers", "Gb/s", "iwarp", "TCP", 0.6, lambda: bandwidth(f"{ours} --markers")),
        ]

    def rate(operation: str, test: str) -> Row:
        def measure() -> Figures:
            ours = perf(f"{operation.lower()}-bw -s 64", "messages_per_s")["iwarp"] / 1e6
            return {"iwarp": ours} | ucx(f"-t {test} -s 64 -O 128 -n {int(300000 * seconds)}", 7, 1e-6)

        return Row("rate", f"{operation}, 64 B, 128 deep", "M/s", "iwarp", "UCX", 10, measure)

    def crowd() -> Figures:
        return latency("--idle 9999") | {"alone": latency("--idle 0")["iwarp"], "16 KiB": 16384, "1%": 1}

    def send_lat() -> Figures:
        # Not the figure from earlier in the round: the machine's speed drifts.
        return perf.__wrapped__("send-lat -s 64", "p50_us") | perftest("ib_send_lat -s 64 -n 100000", 4)

    ping, many, idle = "Send, 64 B, polling", "Write, 64 KiB, 1,000 queue pairs", "9,999 idle queue pairs"
    table = [
        *bulk("Write", "ucp_put_bw"),
        *bulk("Read", "ucp_get -O 16"),
        *bulk("Send", "tag_bw"),
        Row("veth", "Write, 1 MiB, veth with MTU 1500", "Gb/s", "iwarp", "TCP", 0.7, veth),
        Row("latency", ping, "us", "iwarp", "TCP", 1.15, latency),
        Row("latency", ping, "us", "iwarp", "UCX", 1, lambda: latency() | ucx("-t tag_lat -s 64 -n 100000", 1, 1)),
        Row("latency", ping, "us", "iwarp", "libfabric", 1, lambda: latency() | libfabric()),
        Row("await", "Send, 64 B, .await", "us", "iwarp", "TCP", 1.15, lambda: latency("--await")),
        Row("endpoint", "iwarp-endpoint, send of 64 B", "us", "endpoint", "rnic-sim", 1.1, lambda: endpoint("ping")),
        Row("endpoint", "iwarp-endpoint, write of 1 MiB", "Gb/s", "endpoint", "rnic-sim", 0.95,
            lambda: endpoint("write")),
        Row("endpoint", "iwarp-endpoint, Stream", "Gb/s", "endpoint", "TCP", 0.6, lambda: endpoint("stream")),
        rate("Write", "ucp_put_bw"),
        rate("Send", "tag_bw"),
        Row("many", many, "Gb/s", "iwarp", "TCP", 0.8, lambda: bandwidth("write-bw -s 64k -q 1000")),
        Row("idle", f"Send, 64 B, beside {idle}", "us", "iwarp", "alone", 1.1, crowd),
        Row("idle", f"Memory for each of {idle}", "bytes", "bytes_each", "16 KiB", 1, crowd),
        Row("idle", f"Processor for {idle}", "%", "cpu_percent", "1%", 0.1, crowd),
        Row("register", "Register and revoke 1 GiB", "ns", "1GiB", "4KiB", 1.1, registration),
        Row("verbs", "ib_write_bw, 64 KiB", "Gb/s", "perftest", "iwarp", 0.9,
            lambda: bandwidth("write-bw") | perftest(f"ib_write_bw --report_gbits -N -n {int(80000 * seconds)}", 3)),
        Row("verbs", "ib_send_lat, 64 B", "us", "perftest", "iwarp", 1.1, send_lat),
        Row("copy", "rdma-copy, 1 GiB", "Gb/s", "iwarp", "TCP", 0.85, lambda: file_copy(1)),
        Row("copy", "rdma-copy, 4 queue pairs", "Gb/s", "iwarp", "TCP", 0.85, lambda: file_copy(4)),
        Row("kv", "rdma-kv, get of 64 B by fetching", "us", "fetch", "Send and Receive", None, lambda: key_value(64)),
        Row("kv", "the same, 64 KiB", "us", "fetch", "Send and Receive", None, lambda: key_value(65536)),
        Row("decode", "iwarp decode, 1 GB", "MB/s", "iwarp", "tshark", 10, decode),
    ]  # fmt: skip
    return table, perf.cache_clear


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", help="only these kinds of row")
    args = parser.parse_args()
    os.chdir(ROOT)
    table, next_round = rows(args.seconds)
    if unknown := set(args.names) - {row.name for row in table}:
        parser.error(f"no row is named {unknown.pop()}; choose from {sorted({row.name for row in table})}")
    table = [row for row in table if row.name in args.names or not args.names]
    if not args.inside:
        run(f"scripts/install-packages {PACKAGES}")
        subprocess.run(["cargo", "build", "-q", "--release", "--workspace"], check=True)
        if any(row.name == "register" for row in table):
            subprocess.run(["cargo", "bench", "-q", "-p", "iwarp-tests", "--no-run"], check=True)
        if any(row.name == "endpoint" for row in table):
            run("cargo bench -q -p iwarp-endpoint --bench endpoint --no-run")
        # Some rivals listen on every address.
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--inside", *sys.argv[1:]])
    run("ip link set lo up")
    run(RENO)

    samples: list[list[Figures]] = [[] for _ in table]
    for number in range(args.rounds):
        print(f"round {number + 1} of {args.rounds}", file=sys.stderr)
        next_round()
        for row, figures in zip(table, samples, strict=True):
            figures.append(row.measure())

    print("| work | ours | against | ratio | range | target | met |\n|---|---|---|---|---|---|---|")
    for row, figures in zip(table, samples, strict=True):
        ours, rival = (statistics.median(sample[key] for sample in figures) for key in (row.ours, row.rival))
        ratios = sorted(sample[row.ours] / sample[row.rival] for sample in figures)
        ratio = statistics.median(ratios)
        against = row.rival if row.rival in ("16 KiB", "1%") else f"{row.rival} {rival:.3g}"
        spread = f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
        print(f"| {row.work} | {ours:.4g} {row.unit} | {against} | {ratio:.2f} | {spread} | {row.verdict(ratio)} |")


if __name__ == "__main__":
    main()
