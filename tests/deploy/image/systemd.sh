#!/usr/bin/env bash
# Runs the unit under systemd, as the first process of a PID namespace, and prints what happens.
set -euo pipefail
# shellcheck source=tests/deploy/image/guest.sh
source "$(dirname "$0")/guest.sh"
trap 'tail -n 20 /run/*.log' ERR

mkdir -p /run/units/expertd.service.d /etc/expertd
cp "$here/../../../deploy/systemd/expertd.service" /run/units
systemd-sysusers "$(readlink -f "$here/../../../deploy/systemd/expertd.sysusers")"
install "$programs/expertd" "$programs/example_cpu" /usr/local/bin
cp "$programs"/../lib/libexpertd.so.* /usr/lib
# Nothing else is to start, not even the journal.
for target in sysinit basic default network-online; do
    printf '[Unit]\nDefaultDependencies=no\n' >/run/units/$target.target
done
printf '[Service]\nStandardOutput=append:/run/expertd.log\n' >/run/units/expertd.service.d/log.conf
mount --make-rshared /
SYSTEMD_UNIT_PATH=/run/units container=other unshare --pid --fork --mount-proc \
    /lib/systemd/systemd --system --log-target=console >/run/systemd.log 2>&1 &
await "systemd runs" test -S /run/systemd/private
manager=$(tr -d ' ' </proc/$!/task/$!/children)
control() {
    nsenter --target "$manager" --pid --mount systemctl "$@" expertd
}

echo EXPERTD_GRACE_PERIOD=soon >/etc/expertd/environment
control start || echo "a bad flag leaves it $(control is-active)"

printf '%s\n' EXPERTD_{PEERS=127.0.0.1,NET_DEVICES=rxe0,REQUIRE_RDMA=1,GRACE_PERIOD=5m} \
    >/etc/expertd/environment
control start
client() {
    setpriv --reuid 1000 --regid 1000 "$@" example_cpu 0 1
}
echo "a member: $(client --groups expertd)"
client --clear-groups || echo "anyone else is refused"

hold_group /run/expertd/expertd.sock
run_round
directory=$(stat -c %i /run/expertd)
control restart
run_round
control kill --signal KILL
run_round
[[ $(stat -c %i /run/expertd) == "$directory" ]] && echo "the directory is the same"
"$programs/expertctl" doctor --timeout 60 --no-self-test
cat /run/expertd.log
