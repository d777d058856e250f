#!/usr/bin/env bash
# Usage, in the guest of rxe-vm.sh: two_nodes.sh PROGRAMS DEVICES_0 DEVICES_1 [BENCH_FLAG...]
#
# Starts two daemons with those --net-devices, runs a benchmark across them, and prints one line of
# JSON: the benchmark's and the daemons' reports, the packets that each Soft-RoCE device counted, and
# then node 0's probe and doctor.
set -euo pipefail
# shellcheck source=tests/rdma/guest.sh
source "${BASH_SOURCE[0]%/*}/guest.sh"
programs=$1 devices=("$2" "$3") daemons=() benches=()
trap 'cat /run/log*' ERR

# packets COUNTER [BEFORE]. Each device's count, less what this gave before.
packets() {
    local before=${2:-0,0} folder=/sys/class/infiniband file=ports/1/hw_counters/$1
    echo "$(($(<"$folder/rxe0/$file") - ${before%,*})),$(($(<"$folder/rxe1/$file") - ${before#*,}))"
}

# The guest may have run this before.
sent=$(packets sent_pkts) received=$(packets rcvd_pkts)
for node in 0 1; do
    : >/run/log$node
    "$programs/expertd" --socket /run/socket$node --listen 192.0.2.$((node + 1)):7410 \
        --insecure --peers 192.0.2.1,192.0.2.2 --node node-$node --net-devices "${devices[node]}" \
        --traffic-class 106 --service-level 3 --grace-period 120s >/run/log$node 2>&1 &
    daemons+=($!)
done
for node in 0 1; do
    until is_ready /run/log$node; do
        kill -0 "${daemons[node]}"
        sleep 0.2
    done
    "$programs/expertctl" bench --socket /run/socket$node --nodes 2 --node-rank $node --json \
        "${@:4}" >/run/bench$node 2>/run/log-bench$node &
    benches+=($!)
done
for bench in "${benches[@]}"; do
    wait "$bench"
done
for node in 0 1; do
    "$programs/expertctl" --addr 192.0.2.$((node + 1)):7410 status --json --timeout 60 >/run/status$node
    "$programs/expertctl" --addr 192.0.2.$((node + 1)):7410 stats --json --timeout 60 >/run/stats$node
done
sent=$(packets sent_pkts "$sent") received=$(packets rcvd_pkts "$received")
"$programs/expertctl" --addr 192.0.2.1:7410 probe --json --timeout 30 --messages 4 --all-pairs \
    --bytes 65536 >/run/probe 2>/run/log-probe
"$programs/expertctl" --addr 192.0.2.1:7410 doctor --json --timeout 60 --no-self-test >/run/doctor
kill "${daemons[@]}"
for daemon in "${daemons[@]}"; do
    wait "$daemon"
done
cat /run/log[01]
echo "{\"bench\": $(</run/bench0), \"status\": [$(</run/status0), $(</run/status1)],
    \"stats\": [$(</run/stats0), $(</run/stats1)], \"probe\": $(</run/probe),
    \"doctor\": $(</run/doctor), \"sent\": [$sent], \"received\": [$received]}" | tr -d '\n\t'
echo
