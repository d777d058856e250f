# shellcheck shell=bash
# Sourced after common.sh: copies programs with their libraries, so that they run on another host.
# $EXPERTD_UCX names the prefix of a UCX to take in place of the system's, such as one with CUDA.

# vendor_into FOLDER. Libraries will go there. It must lie beside the programs' folder.
vendor_into() {
    vendor=$1
    local own=\$ORIGIN/../${vendor##*/}
    # libibverbs loads its providers from compiled-in paths, so the host's own comes before ours.
    search=$own:/usr/lib/$(uname -m)-linux-gnu:/usr/lib64:$own/spare
    ucx_libraries=${EXPERTD_UCX:+$EXPERTD_UCX/lib}
    ucx_libraries=${ucx_libraries:-$(pkg-config --variable=libdir ucx)}
    [[ -e $ucx_libraries/libucp.so.0 ]] || die "there is no UCX in $ucx_libraries"
    mkdir -p "$vendor"/{spare,ucx}
    add_ucx_modules
}

# Copies a program or library, then the libraries that it needs and the host does not supply.
add() {
    local from=$1 to=$2 name path
    [[ ! -e $to ]] || return 0
    install -m 755 "$from" "$to"
    strip --strip-debug "$to"
    # RUNPATH reaches only direct dependencies, so the host's MPI keeps the host's libraries.
    patchelf --set-rpath "$search:\$ORIGIN" "$to"
    for name in $(patchelf --print-needed "$from"); do
        case $name in
        ld-linux* | libc.so.* | libm.so.* | libmvec.so.* | libdl.so.* | libpthread.so.*) ;;
        librt.so.* | libresolv.so.* | libutil.so.* | libmpi*.so.* | libopen-*.so.*) ;;
        *)
            path=$(ldd "$from" | sed -n "s|^\t$name => \(/.*\) (0x.*|\1|p")
            [[ -n $path ]] || die "cannot find $name, which $from needs"
            case $name in
            libibverbs* | libnl-*) add "$path" "$vendor/spare/$name" ;;
            libuc[mpst].so.*) add "$ucx_libraries/$name" "$vendor/$name" ;;
            *) add "$path" "$vendor/$name" ;;
            esac
            ;;
        esac
    done
}

# UCX loads these if it can. What they need beside UCX, such as a driver, is the host's.
add_ucx_modules() {
    local module to
    for module in "$ucx_libraries"/ucx/libuct_{ib,ib_mlx5,ib_efa,cuda}.so.0; do
        [[ -e $module ]] || continue
        to=$vendor/ucx/${module##*/}
        install -m 755 "$module" "$to"
        strip --strip-debug "$to"
        patchelf --set-rpath "\$ORIGIN:\$ORIGIN/.." "$to"
    done
}
