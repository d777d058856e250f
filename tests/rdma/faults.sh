#!/usr/bin/env bash
# Usage, in the guest of rxe-vm.sh: faults.sh PROGRAMS GRACE_SECONDS SEED FAULT...
#
# Runs a checked group across two daemons, and strikes it with each fault in turn, at a seeded node
# and moment: kill, stop, freeze, partition or port. Each lasts for up to twice the grace period, or
# with a "+" after its name for longer than that period. It fails if a daemon ends by itself, if a
# result is wrong, or if a new group does not work at the end.
set -uo pipefail
# shellcheck source=tests/rdma/guest.sh
source "${BASH_SOURCE[0]%/*}/guest.sh"
programs=$1 grace=$2 daemons=() benches=()
RANDOM=$3

fail() {
    tail -n 40 /run/log[01] /run/bench[01]
    echo "FAILED: $*"
    exit 1
}

check_daemons() {
    for node in 0 1; do
        kill -0 "${daemons[node]}" 2>/dev/null || fail "node $node's daemon has ended"
    done
}

start_daemon() {
    "$programs/expertd" --socket "/run/socket$1" --listen "192.0.2.$(($1 + 1)):7410" --insecure \
        --peers 192.0.2.1,192.0.2.2 --node "node-$1" --net-devices "rxe$1" --require-rdma \
        --grace-period "$grace" --records-dir none >"/run/log$1" 2>&1 &
    daemons[$1]=$!
    until is_ready "/run/log$1"; do
        kill -0 "${daemons[$1]}" 2>/dev/null || fail "node $1's daemon did not start"
        sleep 0.2
    done
}

# start_group REPLAYS. Its parcels are large enough to be put.
start_group() {
    for node in 0 1; do
        "$programs/expertctl" bench --socket /run/socket$node --nodes 2 --node-rank $node --ranks 2 \
            --experts 4 --top-k 2 --dtype float32 --format plain --hidden 2688 --tokens 8 --sets 1 \
            --pairs "$1" --replays "$1" >/run/bench$node 2>&1 &
        benches[node]=$!
    done
}

end_group() {
    kill "${benches[@]}" 2>/dev/null
    wait "${benches[@]}"
    ! grep -qi 'wrong' /run/bench[01] || fail "a result was wrong"
}

# A link may still be on its way back from the last fault, and cost a group its grace period.
await_traffic() {
    local enough deadline=$((SECONDS + 240))
    local packets=/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts
    start_group 1000
    for ((enough = $(<$packets) + 300; $(<$packets) < enough; )); do
        check_daemons
        ((SECONDS < deadline)) || fail "no group works after the last fault"
        sleep 0.1
        kill -0 "${benches[0]}" 2>/dev/null && continue
        cat /run/bench0
        end_group
        start_group 1000
    done
}

# strike FAULT NODE SECONDS
strike() {
    local accept=/proc/sys/net/ipv4/conf/all/accept_local
    case $1 in
    kill | stop)
        kill "-$([[ $1 == kill ]] && echo KILL || echo TERM)" "${daemons[$2]}"
        wait "${daemons[$2]}" 2>/dev/null || [[ $1 == kill ]] || fail "it did not stop cleanly"
        sleep "$3"
        start_daemon "$2"
        ;;
    freeze) kill -STOP "${daemons[$2]}" && sleep "$3" && kill -CONT "${daemons[$2]}" ;;
    partition) echo 0 >$accept && sleep "$3" && echo 1 >$accept ;;
    port) ip link set "veth$2" down && sleep "$3" && ip link set "veth$2" up ;;
    *) fail "there is no fault named $1" ;;
    esac
}

start_daemon 0
start_daemon 1
for fault in "${@:4}"; do
    victim=$((RANDOM % 2)) tenths=$((RANDOM % (20 * grace))) moment=0.$((RANDOM % 10))
    [[ $fault != *+ ]] || tenths=$((15 * grace))
    await_traffic
    sleep $moment
    echo "$SECONDS s: $fault on node $victim for $((tenths / 10)).$((tenths % 10)) s"
    strike "${fault%+}" $victim "$((tenths / 10)).$((tenths % 10))"
    sleep 1
    check_daemons
    end_group
done
await_traffic
end_group
start_group 2
for bench in "${benches[@]}"; do
    wait "$bench" || fail "a new group does not work"
done
kill "${daemons[@]}"
for daemon in "${daemons[@]}"; do
    wait "$daemon" || fail "a daemon did not stop cleanly"
done
echo "survived, on $(grep -o 'UCX [0-9][0-9.]*' /run/log0 | head -n 1)"
