"""A real etcd, API server and controllers on loopback. There is no scheduler and no kubelet."""

import contextlib
import json
import os
import secrets
import ssl
import subprocess
import urllib.request

from deploy_tools import PATIENCE, attempt, run

from harness.certificates import Authority, openssl
from harness.cluster import reserved_ports
from harness.happenings import program
from harness.pool import until

CONTROLLERS = "daemonset,deployment,replicaset,job,serviceaccount,endpointslice,garbagecollector"


class ControlPlane:
    def __init__(self, stack, folder):
        self._stack, self._folder, self._token = stack, folder, secrets.token_hex()
        client, peer, self._address = stack.enter_context(reserved_ports(3))
        identity = Authority(folder / "ca").issue("IP:127.0.0.1")
        openssl(folder, "genrsa", "-out", "accounts.key")
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        self._write_config(identity.ca)
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=self._trusting(identity.ca)),
        )
        self._start(
            *("etcd", "--data-dir=etcd", f"--listen-peer-urls=http://{peer}"),
            *(f"--listen-client-urls=http://{client}", f"--advertise-client-urls=http://{client}"),
        )
        self._start(
            *("kube-apiserver", f"--etcd-servers=http://{client}", "--bind-address=127.0.0.1"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            f"--secure-port={self._address.split(':')[1]}",
            *(f"--tls-cert-file={identity.cert}", f"--tls-private-key-file={identity.key}"),
            *("--token-auth-file=tokens", "--authorization-mode=RBAC"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=198.51.100.0/24"),
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=TaintNodesByCondition",  # No kubelet would lift those.
        )
        self.until(self._is_ready, "the API server is ready")

    @staticmethod
    def _trusting(ca):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(ca)
        return context

    def _write_config(self, ca):
        server = {"server": f"https://{self._address}", "certificate-authority": str(ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self._folder / "kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        # Nothing of the caller's, so that no test can reach a cluster of theirs.
        self._env = {"PATH": os.environ["PATH"], "HOME": str(self._folder), "KUBECONFIG": str(path)}

    def _start(self, name, *flags):
        command = [program(name), *flags]
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=self._folder, env=self._env, stdout=log, stderr=log
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            self._open("GET", "/readyz").close()
            return self.call("GET", "/api/v1/namespaces/kube-system")

    def start_controllers(self):
        self._start(
            *("kube-controller-manager", "--kubeconfig=kubeconfig", "--secure-port=0"),
            *("--leader-elect=false", f"--controllers={CONTROLLERS}", "--kube-api-qps=500"),
        )

    def until(self, condition, what):
        def with_logs():
            logs = [f"{log.name}: {log.read_text()[-1500:]}" for log in self._folder.glob("*.log")]
            return "\n".join([what, *logs])

        return until(condition, with_logs, PATIENCE)

    def _open(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = json.dumps(body).encode() if body else None
        url = f"https://{self._address}{path}"
        request = urllib.request.Request(url, data, headers, method=method)
        return self._opener.open(request, timeout=PATIENCE)

    def call(self, method, path, body=None):
        with self._open(method, path, body) as reply:
            return json.load(reply)

    def items(self, namespace, resource, group="api/v1"):
        return self.call("GET", f"/{group}/namespaces/{namespace}/{resource}")["items"]

    def run(self, *command, **options):
        return run(*command, env=self._env, **options)

    def attempt(self, *command, **options):
        return attempt(*command, env=self._env, **options)
