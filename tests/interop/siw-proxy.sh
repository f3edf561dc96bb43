#!/usr/bin/env bash
# The stock rping between two siw endpoints, through iwarp proxy and its faults. Both ends are in the guest.
# The faults that end a connection come after the first ping, and are of kinds that siw survives (docs/siw.md).
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

# In each ping the client sends Send, Read Response, Send; the server sends Read Request, Send, Write, Send.
start() {
  : >log
  : >client
  trap 'jobs -p | xargs -r kill 2>/dev/null || true; cat server client log' EXIT
  on siw "rping -s -a $SIW_GUEST -p $port -S 1000" >server &
  listening siw
  # siw can overlook a first FPDU that comes right after its Reply.
  timeout 100 iwarp proxy --listen "$SIW_HOST:$port" --to "$SIW_GUEST:$port" -n 1 --no-port-mapper --pcap proxy.pcap \
    --fault delay=100ms@1 "$@" >log &
  proxy=$!
  listening ours
}

# logged PATTERN: waits until the proxy has printed it.
logged() { timeout 60 sh -c "until grep -Eq '$1' log; do sleep 0.05; done"; }

# pings COUNT: that many came back whole, and every fault acted.
pings() {
  wait "$proxy"
  [ "$(grep -c '^ping data: rdma-ping-' client)" = "$1" ]
  fails grep 'never acted' log
}

client() { on siw "stdbuf -oL rping -c -a $SIW_HOST -p $port -S 1000 -C 3 -V -v" >client; }

survives() {
  start "$@"
  client
  pings 3
}
check "delays both ways" survives --fault delay=50ms@4+ --fault delay=50ms@server:5+
check "splits in the length, the header and the payload" survives -f split=1@4+ -f split=9@server:5+ -f split=500@5
check "a stall" survives --fault stall=1@5

# framed 'CLIENT' 'SERVER' FLAGS...: each end's connection has CRCs on or off, as the recording shows.
framed() {
  survives "${@:3}"
  [ "$(iwarp decode --json proxy.pcap | jq -rs 'map(select(.type == "fpdu"))
    | group_by(.connection) | map(map(.crc) | unique | join(",")) | join(" ")')" = "$1 $2" ]
}
check "CRCs added for the client" framed good off --add-crc client
check "CRCs added for the server" framed off good --add-crc server

# ends 'PATTERN' FLAGS...: the second ping fails, and the proxy sees this reaction.
ends() {
  start "${@:2}"
  client &
  logged "$1"
  # After an error, rping may wait for ever.
  guest 'pkill -x rping' || true
  wait $! || true
  pings 1
}
check "a bad CRC gets a Terminate" ends "server FPDU .*Terminate.*CRC is wrong" --add-crc --fault bad-crc@4
check "a wrong MSN gets a Terminate" ends "server FPDU .*Terminate" --fault msn=9@4
check "a wrong STag gets a Terminate" ends "client FPDU .*Terminate" --fault stag=0x7fffff00@server:7
check "a doubled Read Response gets a Terminate" ends "server FPDU .*Terminate" --fault double@5
check "a Terminate ends the connection" ends "server TCP (FIN|reset)" --fault terminate@4
check "a reset ends the connection" ends "reset both ends" --fault reset@4

dropped() {
  ends "dropped it" --fault drop@4
  fails grep 'server FPDU 5' log
}
check "a dropped Send goes unanswered" dropped

markers() {
  start --remove-markers
  iwarp ping -c -a "$SIW_HOST:$port" -S 1000 -C 3 -V -v --markers --rtr none --no-port-mapper >client
  pings 3
  grep 'client framing.*markers to it' log
}
check "a client that wants markers reaches siw, which has none" markers
check "siw is still alive" survives
