# shellcheck shell=bash
# Sourced after common.sh: runs commands beside the script, and shows each one's output in one piece.

declare -A running=()
logs=$(mktemp -d)

end_background() {
    local leader
    for leader in "${running[@]}"; do
        kill -- "-$leader" 2>/dev/null || true
    done
    rm -rf "$logs"
}
trap end_background EXIT

# start NAME COMMAND... It gives way to the script, but is not starved on a busy machine.
start() {
    set -m # A process group of its own, so that all of it can be ended.
    (
        set +m
        renice -n 10 "$BASHPID" >/dev/null || true # It may be lower already.
        "${@:2}"
    ) </dev/null >"$logs/$1" 2>&1 &
    running[$1]=$!
    set +m
}

# finish NAME. Waits for it, shows its output and returns its status.
finish() {
    local status=0
    wait "${running[$1]}" || status=$?
    unset "running[$1]"
    cat "$logs/$1" >&2
    return "$status"
}
