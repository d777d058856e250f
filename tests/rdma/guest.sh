# shellcheck shell=bash
# Sourced by scripts in the guest. Starting a program is so slow there that a loop which polls with
# one would take much of the only core.

exec {never}<> <(:)

# sleep SECONDS
sleep() {
    read -r -t "$1" -u "$never" || true
}

# is_ready LOG
is_ready() {
    [[ -e $1 && $(<"$1") == *ready:* ]]
}
