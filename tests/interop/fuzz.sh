#!/usr/bin/env bash
# The parts of `iwarp fuzz` that need more than a C compiler: the libFuzzer example, and the agent as a target.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

planted=$ROOT/tests/planted
build() {
  IWARP_ENTRY=$BIN/libiwarp_libfuzzer.a "$ROOT/examples/libfuzzer/build" fuzzer "$planted/server.c"
  cc -o planted "$planted"/*.c -lpthread
}
check "the libFuzzer example builds" build

check "libFuzzer finds nothing in a server without bugs" ./fuzzer -seed=1 -runs=2000

# finds BUG PATTERN: libFuzzer's output has the pattern, and its input becomes a script that shows the bug again.
finds() {
  PLANTED=$1 fails ./fuzzer -seed=1 -runs=100000 -exact_artifact_path="$1.crash" 2>log
  grep -E -A8 "$2" log
  IWARP_SHOW=1 ./fuzzer "$1.crash" >"$1.txt"
  fails iwarp fuzz 127.0.0.1:$port --replay "$1.txt" --json -- ./planted 127.0.0.1:$port "$1" >report
  jq -e '.findings == 1' report
  iwarp fuzz 127.0.0.1:$port --replay "$1.txt" -- ./planted 127.0.0.1:$port
}
check "libFuzzer finds corruption" finds odd-offset '^# corrupted-echo'
check "libFuzzer finds an overrun" finds response-off-by-one '^# overrun-response'
check "libFuzzer finds a crash" finds three-steps 'AddressSanitizer: SEGV'

agent_holds() {
  iwarp fuzz 127.0.0.1:$port --seed 1 --cases 2000 --jobs 2 --timeout 20 --corpus "corpus-$port" -- \
    iwarp run "$@" -- agent 127.0.0.1 $port
  grep -qr 'buffer=read-only' "corpus-$port"
}
check "iwarp fuzz finds nothing in the agent on our stack" agent_holds
check "the same with markers and no CRCs" agent_holds --markers --no-crc
