#!/usr/bin/env bash
# The decoder on other stacks' traffic. The captures are under other licences, and so not in this repository.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

captures=${IWARP_CAPTURES:-$ROOT/../shared/captures}
if [ ! -d "$captures" ]; then
  echo "SKIP  there is no folder $captures"
  exit
fi

# has FILE 'CRC' 'FPDUs with opcodes 0 to 6' 'RULES BROKEN'
has() {
  iwarp decode --json "$captures/$1.pcap" >lines
  diff <(printf '%s\n' "$2" "$3" "$4") <(jq -rs 'map(select(.type == "fpdu")) as $fpdus
    | ($fpdus | map(.crc) | unique | join(" ")),
      ([range(7) as $opcode | $fpdus | map(select(.opcode == $opcode)) | length] | join(" ")),
      ([.[].violations[]?.id] | unique | join(" "))' lines)
}

# siw does not always clear its pad bytes.
while IFS='|' read -r file crc counts rules; do check "$file" has "$file" "$crc" "$counts" "$rules"; done <<'TABLE'
siw/rping-rev2|off|6 2 6 8 0 0 0|
siw/rping-rev2-crc-p2p|good|7 2 6 8 0 0 0|
siw/perftest-write-bw|good|15 0 0 32 0 0 0|pad
siw/perftest-send-lat|good|0 0 0 32 0 0 0|pad
wireshark-wiki/snd_recv|off|0 0 0 2 0 0 0|responder-first
wireshark-wiki/snd_recv_crc|good|0 0 0 2 0 0 0|responder-first
wireshark-wiki/snd_recv_mrkr|off|0 0 0 2 0 0 0|responder-first
wireshark-wiki/snd_recv_crc_mrkr|good|0 0 0 2 0 0 0|responder-first
wireshark-wiki/snd_recv_inv|off|0 0 0 1 1 0 0|responder-first
wireshark-wiki/snd_recv_se|off|0 0 0 1 0 1 0|responder-first
wireshark-wiki/snd_recv_se_inv|off|0 0 0 1 0 0 1|responder-first
wireshark-wiki/write|off|1 0 0 3 0 0 0|responder-first
wireshark-wiki/write_crc|good|1 0 0 3 0 0 0|responder-first
wireshark-wiki/read|off|1 1 1 3 0 0 0|msn-shared read-byte-order responder-first
wireshark-wiki/read_write_long_run|off|20 20 20 3 0 0 0|msn-shared read-byte-order responder-first
wireshark-wiki/read_write_long_run_mrkr|off|20 20 20 3 0 0 0|marker marker-byte-order msn-shared read-byte-order responder-first
TABLE

# starts FILE 'each frame's C, M and R'
starts() {
  has "wireshark-wiki/$1" "" "0 0 0 0 0 0 0" ""
  [ "$(jq -r 'select(.type == "startup") | [.wants_crc, .wants_markers, .reject] | map(if . then 1 else 0 end) | join("")' lines | xargs)" = "$2" ]
}
check C00_M00 starts C00_M00 "000 000"
check C00_M00_reject starts C00_M00_reject "000 001"
check C00_M11 starts C00_M11 "010 010"
check C11_M00 starts C11_M00 "100 100"
check C11_M11 starts C11_M11 "110 110"
