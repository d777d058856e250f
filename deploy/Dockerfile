# From the repository's root: docker build -f deploy/Dockerfile -t expertd:VERSION .

# Debian 12, whose packages are named below.
ARG BASE=debian:bookworm-slim
# Any image that has /bin/micromamba.
ARG MICROMAMBA=mambaorg/micromamba:2

FROM ${MICROMAMBA} AS micromamba

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
        build-essential ca-certificates cmake ninja-build pkg-config libgrpc-dev grpc-proto \
        libprotobuf-c-dev protobuf-c-compiler libprotobuf-dev protobuf-compiler libcjson-dev \
        libibverbs-dev libucx-dev libmicrohttpd-dev libssl-dev
COPY --from=micromamba /bin/micromamba /usr/local/bin/
# The nodes' driver must be at least as new.
ARG CUDA=13.0
# Debian's UCX has no CUDA. conda-forge's has, and needs conda-forge's libibverbs and providers.
RUN micromamba create --yes --quiet --prefix /opt/ucx --channel conda-forge \
        ucx=1.22 "cuda-version=${CUDA}" && \
    micromamba create --yes --quiet --prefix /opt/cuda --channel conda-forge \
        cuda-nvcc-impl "cuda-version=${CUDA}" && \
    micromamba clean --all --force-pkgs-dirs --yes --quiet
# Their paths are compiled in, so they stay under /opt/ucx. UCX's modules are those of a bundle.
RUN mkdir -p /out/opt/ucx && cd /opt/ucx && \
    vendors=$(readlink lib/libibverbs/*.so | sed 's|^\.\./\(.*\.so\).*|lib/\1*|') && \
    cp -a --parents lib/libuc[mpst].so.* etc/ucx \
        lib/ucx/libuct_ib.so.* lib/ucx/libuct_ib_mlx5.so.* lib/ucx/libuct_ib_efa.so.* \
        lib/ucx/libuct_cuda.so.* \
        lib/libibverbs* etc/libibverbs.d $vendors lib/libnl-3.so.* lib/libnl-route-3.so.* \
        /out/opt/ucx && \
    find /out -type f -name '*.so*' -exec strip --strip-debug {} +

COPY CMakeLists.txt /src/
COPY include /src/include
COPY base /src/base
COPY proto /src/proto
COPY rpc /src/rpc
COPY kernels /src/kernels
COPY server /src/server
COPY client /src/client
ARG CUDA_ARCHITECTURES="80;89;90;100;120"
RUN cmake -S /src -B /build -GNinja -DXPD_TESTS=OFF -DXPD_NVCC=/opt/cuda/bin/nvcc \
        "-DXPD_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}" && \
    cmake --build /build --parallel "$(nproc)" && \
    DESTDIR=/out cmake --install /build --strip

FROM ${BASE}
# A capability that Kubernetes adds is lost when a user other than root starts a program, unless
# the program's file has it too. So this copy of setpriv has IPC_LOCK, and can hand it on. On the
# daemon's own file it would make libraries, CUDA's among them, distrust their variables.
RUN apt-get update && apt-get install -y --no-install-recommends \
        libgrpc29 libprotobuf-c1 libcjson1 libmicrohttpd12 libssl3 libcap2-bin && \
    install -D /usr/bin/setpriv /usr/local/libexec/setpriv && \
    setcap cap_ipc_lock=p /usr/local/libexec/setpriv && \
    apt-get purge -y libcap2-bin && rm -rf /var/lib/apt/lists/* /var/cache/apt/* && \
    groupadd --gid 7410 expertd && \
    useradd --uid 7410 --gid 7410 --home-dir /tmp --shell /usr/sbin/nologin expertd && \
    install -d -o expertd -g expertd /run/expertd
COPY --from=build /out /
RUN echo /opt/ucx/lib >/etc/ld.so.conf.d/ucx.conf && ldconfig && \
    expertd --version && expertctl --help >/dev/null

# The NVIDIA runtime brings libcuda. Which GPUs a container sees is left to whoever starts it.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 7410:7410
ENTRYPOINT ["/usr/local/bin/expertd"]
