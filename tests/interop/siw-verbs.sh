#!/usr/bin/env bash
# Verbs programs with one end on our stack and the other on Linux siw, each way round.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

# The emulated guest is slow enough for our close to overtake it: siw then fails a Send that has arrived,
# or drops a reject that it has not read yet. So our FINs are lost for 300 ms. Losing only the first is not
# enough, since the next ACK to arrive makes TCP try again.
nft 'table inet slow_close {
  set seen { type inet_service . inet_service; flags dynamic; }
  set held { type inet_service . inet_service; flags dynamic, timeout; timeout 300ms; }
  chain output {
    type filter hook output priority 0
    tcp flags & fin == fin tcp sport . tcp dport != @seen add @seen { tcp sport . tcp dport } add @held { tcp sport . tcp dport }
    tcp flags & fin == fin tcp sport . tcp dport @held drop
  }
}'

# Each of these takes the server's side.
operations() { pair "$1" "operations server $2 $port $3" "$(other "$1")" "operations client $2 $port $3" passed; }
rping_() { pair "$1" "rping -s -a $(address "$1") -p $port -C 5 -V" "$(other "$1")" "rping -c -a $(address "$1") -p $port -C 5 -V -v" rdma-ping-4; }
ucmatose_() { pair "$1" "ucmatose -b $(address "$1") -p $port -c 3" "$(other "$1")" "ucmatose -s $(address "$1") -p $port -c 3" 'return status 0'; }
perftest() {
  local flags="-R -F -n 100 -s 4096 -p $port"
  pair "$1" "$2 $flags --source_ip $(address "$1")" "$(other "$1")" "$2 $flags $(address "$1")" '^ 4096 +100 '
}

# The client Writes to an STag that does not exist; both ends must learn of it.
terminate() {
  WIRE="--pcap $work/terminate-$1.pcap" operations "$1" "$(address "$1")" terminate
  iwarp decode --json "terminate-$1.pcap" | jq -es 'map(select(.opcode == 7) | [.from, .terminate.layer, .terminate.error_type, .terminate.code]) == [["server", 1, 1, 0]]'
}

revision_1() {
  siw_set mpa_version=1
  WIRE="--mpa-rev 1 --pcap $work/old-$1.pcap" operations "$1" "$(address "$1")" all
  iwarp decode "old-$1.pcap" >decoded
  grep 'negotiated revision 1' decoded
}

for server in ours siw; do
  siw_set
  check "every operation both ways, $server listening" operations $server "$(address $server)" all
  check "the same over IPv6" operations $server "$([ $server = siw ] && echo "$SIW_GUEST6" || echo "$SIW_HOST6")" all
  check "a reject with private data from $server" operations $server "$(address $server)" reject
  check "a Terminate from $server" terminate $server
  check "rping, $server listening" rping_ $server
  for test in ib_{write,read,send}_bw ib_{read,send}_lat; do check "$test, $server listening" perftest $server "$test"; done
  # The servers of these speak first, which takes an RTR or a breach of the RFC.
  WIRE=--speak-first check "ib_write_lat without an RTR, $server listening" perftest $server ib_write_lat
  siw_set peer_to_peer=1
  check "ib_write_lat, $server listening" perftest $server ib_write_lat
  check "ucmatose, $server listening" ucmatose_ $server
  check "every operation in revision 1, $server listening" revision_1 $server
done
