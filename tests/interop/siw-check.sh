#!/usr/bin/env bash
# iwarp check against Linux siw: the cases that do not pass must be exactly those of siw-expected.txt.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

# as_expected FAR-END ARGUMENTS...
as_expected() {
  local far_end=$1 status=0
  shift
  iwarp check --json --timeout 3 --pcap "${KEEP:-.}/$far_end.pcap" "$@" >"${KEEP:-.}/$far_end.json" || status=$?
  [ $status = 1 ]
  jq -r '.cases[] | select(.result == "fail") | .id' "${KEEP:-.}/$far_end.json" | sort >failed
  # A line with ? is a case that siw fails only sometimes.
  awk -v end="$far_end" '$2 ~ end && $1 !~ /^[#?]/ { print $1 }' "$HERE/siw-expected.txt" | sort >expected
  awk '/^\?/ { print substr($1, 2) }' "$HERE/siw-expected.txt" >sometimes
  diff expected <(grep -vxFf sometimes failed)
  jq -e '.passed > 90' "${KEEP:-.}/$far_end.json"
}

server() {
  guest "while [ ! -e /run/stop-$port ]; do $2; done" >/dev/null &
  listening siw
  as_expected "$1" "$SIW_GUEST:$port"
  guest "touch /run/stop-$port; pkill -x 'rping|agent'"
}
server_rping() { server rping "rping -s -P -a $SIW_GUEST -p $port"; }
server_agent() { server agent "$BIN/agent $SIW_GUEST $port"; }
client() {
  guest "while [ ! -e /run/stop-$port ]; do timeout 5 rping -c -a $SIW_HOST -p $port; done" >/dev/null &
  as_expected client --listen "$SIW_HOST:$port"
  guest "touch /run/stop-$port"
}
check "rping -s -P" server_rping
check "the agent" server_agent
check "rping -c" client
