#!/usr/bin/env bash
# Runs the static pods that test_in_a_guest.py has made from the chart, and prints what happens.
set -euo pipefail
# shellcheck source=tests/deploy/image/guest.sh
source "$(dirname "$0")/guest.sh"
trap 'tail -n 12 /run/*.log /var/log/pods/*/*/*.log' ERR

mkdir -p /dev/pts /run/manifests
mount -t devpts devpts /dev/pts
for state in /var/lib/containerd /var/lib/kubelet /var/lib/cni /var/log; do
    mkdir -p $state && mount -t tmpfs state $state
done
mount --make-rshared /

# In place of a device plugin, every container gets the RDMA devices. Like most, it may lock little.
ctr oci spec | "$python" -c '
import glob, json, os, sys
spec = json.load(sys.stdin)
spec["process"]["rlimits"].append({"type": "RLIMIT_MEMLOCK", "soft": 65536, "hard": 65536})
for path in glob.glob("/dev/infiniband/uverbs*"):
    number = os.stat(path).st_rdev
    device = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
    spec["linux"].setdefault("devices", []).append({**device, "path": path, "fileMode": 0o666})
    spec["linux"]["resources"]["devices"].append({**device, "allow": True, "access": "rw"})
json.dump(spec, sys.stdout)' >/run/base.json

cat >/run/containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/sandbox:test"
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "/run/cni.d"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/run/base.json"
END
mkdir /run/cni.d
echo '{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
    "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}]}' >/run/cni.d/pods.conflist
cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: /run/manifests
address: 127.0.0.1
readOnlyPort: 10255
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 1Mi}
resolvConf: ""
END

containerd --config /run/containerd.toml >/run/containerd.log 2>&1 &
await "containerd runs" test -S /run/containerd/containerd.sock
for archive in "$work"/*.tar; do
    ctr --namespace k8s.io images import "$archive" >>/run/import.log
done
kubelet --config /run/kubelet.yaml --hostname-override guest --node-ip 192.0.2.1 --v 1 \
    >/run/kubelet.log 2>&1 &

# has POD EXPRESSION, of its status.
has() {
    "$python" -I -S -c '
import http.client, json, sys
try:
    kubelet = http.client.HTTPConnection("127.0.0.1", 10255)
    kubelet.request("GET", "/pods")
    pods = json.load(kubelet.getresponse())["items"] or []
    (status,) = (p["status"] for p in pods if p["metadata"]["name"] == sys.argv[1] + "-guest")
    ready = {c["type"]: c["status"] for c in status["conditions"]}["Ready"] == "True"
except (OSError, ValueError, KeyError):
    sys.exit(1)
sys.exit(not eval(sys.argv[2]))' "$@"
}

cp "$work/plain.json" /run/manifests
await "plain is Ready" has plain 'ready and status["podIP"] == "198.51.100.2"'
stat -c '%n belongs to %u' /run/plain/chat
hold_group /run/plain/chat/expertd.sock
run_round
cp "$work/plain.next" /run/manifests/plain.json
await "its successor is Ready" has plain 'ready and status["podIP"] == "198.51.100.3"'
run_round
rm /run/manifests/plain.json

cp "$work/gpu.json" /run/manifests
await "gpu is not Ready, and its status says why" has gpu \
    'not ready and "--require-gpu is set, but no CUDA driver" in str(status)'
rm /run/manifests/gpu.json

cp "$work"/rdma?.json /run/manifests
benches=()
for node in 0 1; do
    await "rdma$node is Ready" has rdma$node ready
done
for node in 0 1; do
    "$programs/expertctl" bench --socket /run/rdma$node/default/expertd.sock --nodes 2 \
        --node-rank $node --ranks 2 --tokens 2,48 --experts 16 --top-k 4 --pairs 2 --replays 1 \
        --sets 1 >/run/bench$node.log 2>&1 &
    benches+=($!)
done
for bench in "${benches[@]}"; do
    wait "$bench"
done
echo "the benchmark passed, and rxe0 sent $(cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts) packets"
ip link set veth1 down
await "rdma1 is not Ready" has rdma1 'not ready'
grep -m 1 -o 'error: health rpc probe failed.*not ready: RDMA port rxe1[^"]*' /run/kubelet.log
ip link set veth1 up
await "rdma1 is Ready again" has rdma1 'ready and not status["containerStatuses"][0]["restartCount"]'
cat /var/log/pods/*rdma0*/expertd/*.log
