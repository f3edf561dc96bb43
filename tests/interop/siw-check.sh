#!/usr/bin/env bash
# iwarp check against Linux siw: the cases that fail must be exactly those of siw-expected.txt.
# Set KEEP to a folder to keep the results and the captures. With IWARP_LONG set it shows instead that
# siw outlives 20 runs with no flags.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

# listed FAR-END MARK: the ids with that mark.
listed() { awk -v end="$1" -v mark="$2" '$1 == mark && $3 ~ end { print $2 }' "$HERE/siw-expected.txt" | sort; }

# as_expected FAR-END ARGUMENTS...: if the run is cut short, it only says why in the file `incomplete`.
as_expected() {
  local far_end=$1 results=${KEEP:-.}/$1.json id result
  shift
  run() { iwarp check --json --timeout 3 "$@" || [ $? = 1 ]; }
  run "$@" --pcap "${results%json}pcap" --html "${results%json}html" >"$results"
  jq -r '.error // empty' "$results" | tee incomplete
  [ ! -s incomplete ] || return 0
  jq -e '.passed > 70' "$results"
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

# server FAR-END 'COMMAND': the command lacks its last argument, the port.
# In a slow guest a listener can stop answering, so a second one gets a try.
server() {
  for port in $port $((port + 100)); do
    guest "$2 $port" >/dev/null &
    listening siw
    as_expected "$1" "$SIW_GUEST:$port"
    [ -s incomplete ] || return 0
  done
  return 1
}
# With iwpmd running, each connection would take 10 s if we did not answer its queries.
client() {
  guest 'iwpmd && until ss -Huln sport = :3935 | grep -q .; do sleep 0.1; done'
  guest "until [ -e /run/stop ]; do timeout 5 rping -c -a $SIW_HOST -p $port; done" >/dev/null &
  as_expected client --listen "$SIW_HOST:$port"
  [ ! -s incomplete ]
}

# One rping, which nothing restarts, must serve every run to its end.
outlives() {
  guest "rping -s -P -a $SIW_GUEST -p $port" >/dev/null &
  listening siw
  for _ in $(seq 20); do
    iwarp check "$SIW_GUEST:$port" >report || [ $? = 1 ]
    tail -n 1 report
    fails grep -E 'INCOMPLETE|peer that died' report
  done
}

if [ -n "${IWARP_LONG:-}" ]; then
  # `run` boots the lab again after a crash, which here is the very failure.
  mkdir "$BIN/siw-check-has-begun" || { echo "FAIL  siw did not outlive iwarp check"; exit 1; }
  check "siw outlives 20 runs" outlives
  exit
fi
check "rping -s -P" server rping "rping -s -P -a $SIW_GUEST -p"
check "the agent" server agent "$BIN/agent $SIW_GUEST"
check "rping -c" client
guest "touch /run/stop"
