#!/usr/bin/env bash
# The example NVMe over Fabrics target against the kernel's nvme-rdma driver on siw.
# shellcheck source=tests/interop/lib.sh
. "$(dirname "$0")/lib.sh"

guest "modprobe -d $SIW_KERNEL nvme-rdma"
truncate -s 128M disk

attach() {
  nvme-target disk --listen "$SIW_HOST:$port" 2>target.log &
  target=$!
  listening ours
  guest "echo transport=rdma,traddr=$SIW_HOST,trsvcid=$port,nqn=nqn.2026-12.invalid.iwarp:disk >/dev/nvme-fabrics &&
         timeout 30 sh -c 'until [ -b /dev/nvme0n1 ]; do sleep 0.1; done'"
}
detach() { guest "echo 1 >/sys/class/nvme/nvme0/delete_controller"; }
# fill MIB: writes that much random data and flushes it.
fill() { guest "head -c $1M /dev/urandom >/run/data && dd if=/run/data of=/dev/nvme0n1 bs=4M oflag=direct conv=fsync"; }
read_back() { guest "dd if=/dev/nvme0n1 bs=1M count=$1 iflag=direct | cmp - /run/data"; }

round_trip() {
  attach
  fill 64
  read_back 64
  detach
  # The admin queue and one I/O queue.
  timeout 10 sh -c 'until grep -c : target.log | grep -qx 2; do sleep 0.05; done'
  cat target.log
  [ "$(grep -c disconnected target.log)" = 2 ]
}

killed() {
  attach
  fill 8
  kill -KILL $target
  wait $target || true
  detach
  [ "$(head -c 8M disk | md5sum)" = "$(guest 'md5sum </run/data')" ]
  attach
  read_back 8
  detach
}

check "64 MiB written, read back, and a clean disconnect" round_trip
check "flushed data survives killing the target" killed
