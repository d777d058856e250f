#!/usr/bin/env bash
# Usage: exports.sh LIBRARY HEADER
#
# Checks that the library exports the header's functions and nothing else, and needs only libc.
set -euo pipefail
export LC_ALL=C

declared=$(grep -E '^[a-z]' "$2" | grep -oE '\bxpd_[a-z0-9_]+\(' | tr -d '(' | sort)
# Type A marks the names of symbol versions.
exported=$(nm -D --defined-only "$1" | awk '$2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort)
diff -u --label declared --label exported <(echo "$declared") <(echo "$exported")

# Before glibc 2.34, threads and dlopen() had files of their own.
needed=$(readelf -d "$1" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
if grep -vE '^(libc\.so|libpthread\.so|libdl\.so|ld-linux)' <<<"$needed"; then
    echo "$1 needs more than libc" >&2
    exit 1
fi
