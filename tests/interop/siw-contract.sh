#!/usr/bin/env bash
# What verbs and the RDMA CM promise: the same cases on our device, and on Linux siw as the oracle.
exec "$(dirname "$0")/contract/run" ours,strict,siw
