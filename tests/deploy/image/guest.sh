# shellcheck shell=bash
# Sourced by the scripts that run in the guest of tests/rdma/rxe-vm.sh.
# Their arguments are a Python, the build's folder and a folder of their own.

# shellcheck disable=SC2034
python=$1 programs=$2/bin work=$3 here=$(dirname "${BASH_SOURCE[0]}")
export EXPERTD_LIBRARY=$2/lib/libexpertd.so PYTHONPATH=$here/../../../client/python
export PATH=$PATH:/usr/sbin:/sbin
mount -t cgroup2 cgroup2 /sys/fs/cgroup

# await WHAT COMMAND...
await() {
    local began=$SECONDS
    until "${@:2}"; do
        ((SECONDS - began < 400)) || { echo "no sign that $1" && return 1; }
        sleep 3
    done
    echo "$1, after $((SECONDS - began)) s"
}

# hold_group SOCKET. It lasts until the script ends.
hold_group() {
    mkfifo /run/ask /run/answer
    "$python" "$here/../two_ranks.py" "$1" </run/ask >/run/answer &
    exec 7>/run/ask 8</run/answer
}

run_round() {
    local answer
    echo >&7
    read -r answer <&8
    echo "$answer"
}
