#!/usr/bin/env bash
# Usage, in the guest of rxe-vm.sh: crossings.sh PROGRAMS
#
# Prints a line with a capture of each of two running groups, of small parcels and of larger ones.
# Then it runs checked groups while packets are lost, and while a put is lost with its endpoint.
set -euo pipefail
programs=$1 daemons=() benches=() counters=/sys/class/infiniband/rxe0/ports/1/hw_counters
trap 'cat /run/log*' ERR

# start_daemon NODE GRACE
start_daemon() {
    UCX_RC_TIMEOUT=300ms "$programs/expertd" --socket "/run/socket$1" --insecure \
        --listen "192.0.2.$(($1 + 1)):7410" --peers 192.0.2.1,192.0.2.2 --node "node-$1" \
        --net-devices "rxe$1" --require-rdma --grace-period "$2" --records-dir none \
        >"/run/log$1" 2>&1 &
    daemons[$1]=$!
    until grep -qs 'ready:' "/run/log$1"; do
        kill -0 "${daemons[$1]}"
        sleep 0.2
    done
}

stop_daemon() {
    kill "${daemons[$1]}"
    wait "${daemons[$1]}"
    cat "/run/log$1"
    rm "/run/log$1"
}

# start_group HIDDEN TOKENS PAIRS REPLAYS. Three sets in two slots show rows that are stale.
start_group() {
    for node in 0 1; do
        "$programs/expertctl" bench --socket /run/socket$node --nodes 2 --node-rank $node --ranks 2 \
            --experts 4 --top-k 4 --dtype float32 --format plain --sets 3 --hidden "$1" \
            --tokens "$2" --pairs "$3" --replays "$4" >/run/log-bench$node 2>&1 &
        benches[node]=$!
    done
}

run_group() {
    start_group "$@"
    for bench in "${benches[@]}"; do
        wait "$bench"
    done
}

# await_packets COUNT
await_packets() {
    local enough=$(($(<$counters/sent_pkts) + $1))
    until (($(<$counters/sent_pkts) > enough)); do
        kill -0 "${benches[@]}"
        sleep 0.1
    done
}

# capture NAME HIDDEN TOKENS. The group is then killed in mid-flight.
capture() {
    start_group "$2" "$3" 1000 1000
    await_packets 300
    tcpdump -i veth0 -Z root -s 64 -c 400 -w /run/capture udp port 4791 2>/run/log-tcpdump
    echo "$1: $(base64 -w 0 /run/capture)"
    kill -KILL "${benches[@]}"
    wait "${benches[@]}" 2>/dev/null || true
}

start_daemon 0 120
start_daemon 1 120
capture small 256 1
capture larger 2688 4
for node in 0 1; do
    tc qdisc add dev veth$node root netem loss 2%
done
run_group 2688 4 6 2
echo "lost: $(tc -s qdisc show dev veth0 | grep -oP 'dropped \K\d+')"
for node in 0 1; do
    tc qdisc del dev veth$node root
done
echo "status: $("$programs/expertctl" --addr 192.0.2.1:7410 status --json --timeout 60 | tr -d '\n\t')"
stop_daemon 0
stop_daemon 1
# The other end notices after a third of the grace period.
start_daemon 0 24
LD_PRELOAD=$programs/../lib/libpreload_late_puts.so LOSE_PUT=1 start_daemon 1 24
run_group 2688 26 2 1
echo "breaks: $(grep -c 'lost its link.*a send failed' /run/log1)"
stop_daemon 0
stop_daemon 1
