#!/usr/bin/env bash
# iwarp ping against the stock rping on Linux siw, and the port mapper against the real iwpmd.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

# negotiated CRC RTR: the capture shows that the settings under test were in force, and that we broke no rule.
negotiated() {
  iwarp decode ping.pcap >decoded
  head -n 8 decoded
  grep -q "negotiated revision 2, CRC $1, .*$2" decoded
  iwarp decode --json ping.pcap | jq -es --arg us "$3" 'map(select(.from == $us) | .violations[]) == []'
}

as_client() {
  local size=$1 crc=$2 rtr=$3 flags=(--rtr "$3" --pcap ping.pcap)
  [ "$crc" = on ] || flags+=(--no-crc)
  on siw "rping -s -a $SIW_GUEST -p $port -S $size -v" >server &
  listening siw
  iwarp ping -c -a "$SIW_GUEST" -p $port -S "$size" -C 3 -V "${flags[@]}"
  wait $!
  [ "$(grep -c 'server ping data: rdma-ping-' server)" = 3 ]
  negotiated "$crc" "$([ "$rtr" = none ] && echo 'no RTR' || echo "RTR .${rtr^}")" client
}

as_server() {
  local size=$1 crc=$2 p2p=$3 flags=(--pcap ping.pcap)
  [ "$crc" = on ] || flags+=(--no-crc)
  iwarp ping -s -a "$SIW_HOST" -p $port "${flags[@]}" &
  listening ours
  on siw "rping -c -a $SIW_HOST -p $port -S $size -C 3 -V -v" | tee client
  wait $!
  [ "$(grep -c '^ping data: rdma-ping-' client)" = 3 ]
  negotiated "$crc" "$([ "$p2p" = 0 ] && echo 'no RTR' || echo 'RTR \[')" server
}

for crc in on off; do
  for size in 26 27 1449 4096 65000; do
    for rtr in read none; do check "client, $size bytes, CRC $crc, RTR $rtr" as_client $size $crc $rtr; done
  done
  check "client, CRC $crc, RTR write" as_client 3000 $crc write
done
for p2p in 0 1; do
  siw_set peer_to_peer=$p2p
  for crc in on off; do
    for size in 26 27 1449 4096 65000; do check "server, $size bytes, CRC $crc, peer-to-peer $p2p" as_server $size $crc $p2p; done
  done
done
siw_set

in_a_row() {
  on siw "rping -s -P -a $SIW_GUEST -p $port" >/dev/null &
  listening siw
  for _ in $(seq 200); do iwarp ping -c -a "$SIW_GUEST" -p $port -C 1 -V "$@" >/dev/null; done
  guest 'pkill rping'
}
check "200 connections in a row" in_a_row
check "200 connections in a row, without RTR" in_a_row --rtr none

markers() {
  on siw "rping -s -a $SIW_GUEST -p $port" &
  listening siw
  fails iwarp ping -c -a "$SIW_GUEST" -p $port -C 1 --markers 2>error
  grep 'rejected.*--markers' error
  guest 'pkill rping'
}
check "siw's refusal of markers is explained" markers

guest 'iwpmd && until ss -Huln sport = :3935 | grep -q .; do sleep 0.1; done'

we_ask() {
  on siw "rping -s -a $SIW_GUEST -p $port" &
  listening siw
  IWARP_LOG=iwarp::rnic=debug iwarp ping -c -a "$SIW_GUEST" -p $port -C 1 2>log
  grep "port mapper.*kind: Accept.*accepting: $SIW_GUEST:$port" log
  fails env IWARP_LOG=iwarp::rnic=debug iwarp ping -c -a "$SIW_GUEST" -p 9 -C 1 2>log
  grep "port mapper.*kind: Reject" log
}
check "iwpmd answers our queries" we_ask

we_answer() {
  tshark -l -i tap0 -f 'udp port 3935' -T fields -e ip.src -e udp.payload >datagrams 2>log &
  timeout 30 sh -c 'until grep -q "Capture started" log; do sleep 0.05; done'
  iwarp ping -s -a "$SIW_HOST" -p $port &
  listening ours
  on siw "rping -c -a $SIW_HOST -p $port -C 1 -V"
  # Its Ack, 0x24, shows that it took our Accept, 0x14.
  timeout 30 sh -c "until grep -q '^$SIW_GUEST.24' datagrams; do sleep 0.1; done"
  grep "^$SIW_HOST.14" datagrams
}
check "iwpmd takes our answers" we_answer

switched_off() {
  iwarp ping -s -a "$SIW_HOST" -p $port --no-port-mapper &
  listening ours
  [ -z "$(ss -Huln sport = :3935)" ]
  IWARP_LOG=iwarp::rnic=debug iwarp ping -c -a "$SIW_HOST" -p $port -C 1 --no-port-mapper 2>log
  fails grep "port mapper" log
}
check "the port mapper can be switched off" switched_off
