# shellcheck shell=bash
# Sourced by the other scripts: moves to the repository's root, installs things and builds.

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." || exit

step() {
    printf '\n== %s (at %d s)\n' "$*" "$SECONDS" >&2
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

failed=()

# check NAME COMMAND... A step whose failure does not keep the next from running. Bash ignores
# `set -e` within it, so a function must return its own status.
check() {
    step "$1"
    "${@:2}" || failed+=("$1")
}

die_if_any_failed() {
    ((${#failed[@]} == 0)) || die "failed:$(printf ' [%s]' "${failed[@]}")"
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian or Ubuntu, so install the equivalents of these yourself: $*" >&2
        return
    fi
    local package missing=() as_root=()
    for package in "$@"; do
        if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    step "Installing ${missing[*]}"
    # One broken third-party source fails the update, though the packages may well be there.
    "${as_root[@]}" apt-get update -qq >&2 || echo "apt-get update failed; installing anyway" >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

need_build_packages() {
    need_packages build-essential cmake ninja-build pkg-config libgrpc-dev grpc-proto \
        libprotobuf-c-dev protobuf-c-compiler libprotobuf-dev protobuf-compiler libcjson-dev \
        libibverbs-dev libucx-dev libmicrohttpd-dev libssl-dev "$@"
}

need_test_packages() {
    local guest=() # For tests/rdma/rxe-vm.sh, whose guest runs the host's programs.
    if [[ $(uname -m) == x86_64 ]]; then
        guest=(qemu-system-x86 kmod cpio ibverbs-providers tcpdump)
    fi
    need_build_packages libcmocka-dev libopenmpi-dev openmpi-bin ucx-utils iproute2 util-linux mount \
        spin libboost-context-dev "${guest[@]}" "$@"
}

# unpack_packages FOLDER PACKAGE... Takes those that the distribution has, and starts no service.
unpack_packages() (
    mkdir -p "$1/apt/lists/partial"
    cd "$1/apt" || exit
    # Lists of its own, because the system's may be stale and only root can update them.
    local package apt=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD"
        -o "APT::Sandbox::User=$(id -un)")
    apt-get "${apt[@]}" update >&2 || echo "apt-get update failed; going on" >&2
    for package in "${@:2}"; do
        if [[ $(apt-cache "${apt[@]}" search --names-only "^$package\$") == *"$package - "* ]]; then
            apt-get "${apt[@]}" download "$package" >&2
            dpkg-deb --extract "$package"_*.deb ..
        fi
    done
    rm -rf "$PWD"
)

# Puts prometheus, promtool and grpcurl on PATH, if they can be had. Their tests skip otherwise.
need_clients() {
    local clients=$PWD/build/clients program
    PATH=$PATH:$clients/usr/bin:$clients/conda/bin
    if ! { command -v prometheus && command -v promtool; } >/dev/null &&
        command -v apt-get >/dev/null; then
        step "Unpacking Prometheus into $clients"
        unpack_packages "$clients" prometheus promtool # Once these were one package.
    fi
    if ! command -v grpcurl >/dev/null && command -v micromamba >/dev/null; then
        step "Installing grpcurl into $clients"
        micromamba create --yes --quiet --prefix "$clients/conda" --channel conda-forge grpcurl >&2
    fi
    for program in prometheus promtool grpcurl; do
        command -v $program >/dev/null || echo "There is no $program, so its tests will skip." >&2
    done
}

# Brings $EXPERTD_VENV (default: .venv) up to tests/requirements.txt, and puts it first on PATH.
need_venv() {
    local venv
    venv=$(readlink -m "${EXPERTD_VENV:-.venv}")
    if ! cmp -s tests/requirements.txt "$venv/expertd-requirements.txt"; then
        step "Installing tests/requirements.txt into $venv"
        install_with_uv "$venv" -r tests/requirements.txt
        cp tests/requirements.txt "$venv/expertd-requirements.txt"
    fi
    PATH=$venv/bin:$PATH
}

# configure FOLDER [CMAKE_OPTION...]. A folder that exists keeps its generator.
configure() {
    CMAKE_GENERATOR=Ninja cmake --log-level=WARNING -S . -B "$@" >&2
}

# configure_instrumented FOLDER [CMAKE_OPTION...]. For the CPU only, and quick to compile.
configure_instrumented() {
    configure "$@" -DXPD_CUDA=OFF -DXPD_WERROR=ON \
        -DCMAKE_C_FLAGS_RELWITHDEBINFO="-O1 -g1 -DUNROLLED="
}

# build FOLDER [TARGET...]
build() {
    cmake --build "$1" --parallel "$(nproc)" --target "${2:-all}" "${@:3}" >&2
}

fuzz_folder=${EXPERTD_FUZZ_BUILD:-build/fuzz}
threads_folder=$(readlink -m "${EXPERTD_THREADS_BUILD:-build/threads}")

# build_fuzzers TARGET...
build_fuzzers() {
    configure_instrumented "$fuzz_folder" -DXPD_FUZZ=ON -DCMAKE_C_COMPILER=clang
    build "$fuzz_folder" "$@"
}

build_for_thread_sanitizer() {
    configure_instrumented "$threads_folder" -DXPD_SANITIZE_THREADS=ON -DXPD_TESTS=OFF
    build "$threads_folder" expertd
}

# install_with_uv ENVIRONMENT ARGUMENT... Makes that Python environment if need be, and installs
# into it. For vLLM, uv takes one minute where pip takes seven.
install_with_uv() {
    local uv=$PWD/build/uv/bin/uv python=python3
    # The distribution's is optimised, and takes a fifth less time than one built by hand.
    ! command -v apt-get >/dev/null || python=/usr/bin/python3
    if [[ ! -x $uv ]]; then
        need_packages python3 python3-venv python3-dev
        python3 -m venv build/uv
        build/uv/bin/pip install --quiet --disable-pip-version-check uv
    fi
    [[ -x $1/bin/python ]] || "$uv" venv --quiet --seed --python "$python" "$1"
    "$uv" pip install --quiet --python "$1/bin/python" "${@:2}"
}
