#!/usr/bin/env bash
# iwarp check against Linux siw: the cases that fail must be exactly those of siw-expected.txt.
# Set KEEP to a folder to keep the results and the captures.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

# listed FAR-END MARK: the ids with that mark.
listed() { awk -v end="$1" -v mark="$2" '$1 == mark && $3 ~ end { print $2 }' "$HERE/siw-expected.txt" | sort; }

# as_expected FAR-END ARGUMENTS...
as_expected() {
  local far_end=$1 results=${KEEP:-.}/$1.json crashes id result
  shift
  # With an RTR, any error in a connection's first moment can crash the guest.
  run() { iwarp check --json --timeout 3 --rtr none "$@" || [ $? = 1 ]; }
  mapfile -t crashes < <(listed "$far_end" crashes)
  run "$@" --pcap "${results%json}pcap" "${crashes[@]/#/--exclude=}" >"$results"
  jq -e '[.cases[].reason // "" | select(contains("died"))] == [] and .passed > 70' "$results"
  jq -r '.cases[] | select(.result == "fail") | .id' "$results" | sort | comm -23 - <(listed "$far_end" sometimes) >failed
  # siw has races, so a surprise counts only if it recurs.
  for id in $(listed "$far_end" fails | comm -3 - failed); do
    for _ in 1 2 3 4 5; do
      result=$(run "$@" -f "$id" | jq -r --arg id "$id" '.cases[] | select(.id == $id) | .result')
      if grep -qxF "$id" failed; then [ "$result" != pass ]; else [ "$result" != fail ]; fi || continue 2
    done
    echo "$id does not go as expected"
    return 1
  done
}

# server FAR-END 'COMMAND'. Some cases close siw's listener under a program that lives on.
server() {
  guest "until [ -e /run/stop-$port ]; do
           ss -Hltn sport = :$port | grep -q . || { pkill -x $1; $2 & sleep 1; }; sleep 1
         done; pkill -x $1" >/dev/null &
  listening siw
  as_expected "$1" "$SIW_GUEST:$port"
}
client() {
  guest "until [ -e /run/stop-$port ]; do timeout 5 rping -c -a $SIW_HOST -p $port; done" >/dev/null &
  as_expected client --listen "$SIW_HOST:$port"
}

check "rping -s -P" server rping "rping -s -P -a $SIW_GUEST -p $((port + 1))"
guest "touch /run/stop-$port"
check "the agent" server agent "$BIN/agent $SIW_GUEST $((port + 1))"
guest "touch /run/stop-$port"
check "rping -c" client
