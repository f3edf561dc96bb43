#!/usr/bin/env bash
# Wireshark reads what we write, and we read what its tools write.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

shark() { tshark -o tcp.try_heuristic_first:TRUE --disable-protocol rpcordma -r "$@"; }

demo() {
  iwarp demo --pcap demo.pcap "$@"
  [ "$(shark demo.pcap -T fields -e iwarp_rdma.opcode | grep . | xargs -n1 printf '%d\n' | sort -u | xargs)" = "0 1 2 3 4 5 6 7" ]
  shark demo.pcap -V >verbose
  [ "$(grep -c 'Good CRC32' verbose)" = "$(iwarp decode --json demo.pcap | jq -s 'map(select(.crc == "good")) | length')" ]
  fails grep -i 'Bad CRC' verbose
}
check "opcodes 0 to 7 and no bad CRC" demo
check "the same in revision 1" demo --mpa-rev 1

converted() {
  iwarp demo --pcap demo.pcap
  editcap -F "$1" demo.pcap other
  diff <(iwarp decode demo.pcap) <(iwarp decode other)
  diff <(iwarp decode demo.pcap) <(gzip <other | iwarp decode -)
}
for format in pcapng nsecpcap modpcap; do check "decodes $format" converted $format; done

# Real segments, with offload, as the kernel shows them on every interface.
live() {
  dumpcap -q -i any -y "$1" -B 64 -f "tcp port $port" -w live.pcapng 2>log &
  local capture=$!
  timeout 30 sh -c 'until grep -q File: log; do sleep 0.05; done'
  iwarp ping -s -a "$2" -p $port --markers &
  listening ours
  iwarp ping -c -a "$2" -p $port -C 5 -S 65000 --markers
  timeout 30 sh -c 'until iwarp decode live.pcapng | grep -c FIN | grep -qx 2; do sleep 0.1; done'
  kill $capture
  iwarp decode --json live.pcapng | jq -es 'last.violation_count == 0 and (map(select(.message_length == 65000)) | length) == 10'
}
check "decodes a live capture, cooked v1, IPv4" live LINUX_SLL 127.0.0.1
check "decodes a live capture, cooked v2, IPv6" live LINUX_SLL2 ::1

junit() {
  iwarp ping -s -P -p $port &
  listening ours
  iwarp check 127.0.0.1:$port -f 5044/4.4 -f 5041/8.2 --junit junit.xml --pcap check.pcap
  [ "$(xmllint --xpath 'count(//testcase)' junit.xml)" = "$(xmllint --xpath 'string(//testsuite/@tests)' junit.xml)" ]
  shark check.pcap -V >verbose
  grep -q 'Bad CRC32' verbose
}
check "iwarp check writes JUnit XML, and a capture that shows its bad CRCs" junit
