"""Real certificates from the openssl program, in folders laid out like a Kubernetes secret's."""

import itertools
import os
import shutil
import subprocess
import time
from pathlib import Path

import grpc
import pytest

DAY = 86400
FILES = ("cert", "key", "ca")
EC = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256")
CONFIG = """
[ca]
default_ca = own
[own]
database = index
new_certs_dir = .
rand_serial = yes
unique_subject = no
default_md = sha256
policy = any
copy_extensions = copy
[any]
commonName = supplied
[req]
distinguished_name = any
"""


def openssl(folder, *args):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    done = subprocess.run(["openssl", *args], cwd=folder, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr


class Identity:
    """`cert`, `key` and `ca` are paths that lead through one link, which `mount` swaps."""

    def __init__(self, folder, **texts):
        self.folder, self._versions, self.texts = folder, itertools.count(), {}
        self.cert, self.key, self.ca = (folder / f"{name}.pem" for name in FILES)
        for name in FILES:
            (folder / f"{name}.pem").symlink_to(f"..data/{name}")
        self.mount(**texts)

    def mount(self, **changes):
        self.texts |= changes
        version = self.folder / f"..{next(self._versions)}"
        version.mkdir()
        for name, text in self.texts.items():
            (version / name).write_bytes(text)
        (self.folder / "..new").symlink_to(version.name)
        os.replace(self.folder / "..new", self.folder / "..data")
        return self

    @property
    def flags(self):
        return ["--tls-cert", self.cert, "--tls-key", self.key, "--tls-ca", self.ca]

    @property
    def env(self):
        return {f"EXPERTD_TLS_{name.upper()}": str(getattr(self, name)) for name in FILES}

    def channel(self, address, options=()):
        texts = self.texts
        credentials = grpc.ssl_channel_credentials(texts["ca"], texts["key"], texts["cert"])
        own = {"grpc.ssl_target_name_override": "expertd", "grpc.enable_http_proxy": 0}
        return grpc.secure_channel(address, credentials, list((own | dict(options)).items()))


class Authority:
    """A root, or with a `parent` an intermediate."""

    def __init__(self, folder, parent=None):
        self.folder, self._count = Path(folder), itertools.count()
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config").write_text(CONFIG)
        (self.folder / "index").touch()
        signer = ["-CA", parent.folder / "ca", "-CAkey", parent.folder / "key"] if parent else []
        self._request(
            *("-x509", *EC, "-keyout", "key", "-out", "ca", "-subj", f"/CN={self.folder.name}"),
            *("-addext", "basicConstraints=critical,CA:true", *signer),
        )
        own = (self.folder / "ca").read_bytes()
        self.root, self._chain = (parent.root, own) if parent else (own, b"")

    def _request(self, *args):
        openssl(self.folder, "req", "-config", "config", "-nodes", *args)

    def issue(self, *names, common="unnamed", valid=(-DAY, DAY), usage=None, key=EC):
        """`names` are such as "DNS:expertd". `valid` is in seconds from now."""
        folder = self.folder / str(next(self._count))
        folder.mkdir()
        extensions = ["-addext", "basicConstraints=CA:false"]
        extensions += ["-addext", f"subjectAltName={','.join(names)}"] if names else []
        extensions += ["-addext", f"extendedKeyUsage={usage}"] if usage else []
        self._request(
            *(*key, "-keyout", folder / "key", "-out", folder / "request"),
            *("-subj", f"/CN={common}", *extensions),
        )
        start, end = (time.strftime("%Y%m%d%H%M%SZ", time.gmtime(time.time() + s)) for s in valid)
        openssl(
            *(self.folder, "ca", "-config", "config", "-batch", "-notext", "-cert", "ca"),
            *("-keyfile", "key", "-in", folder / "request", "-out", folder / "cert"),
            *("-startdate", start, "-enddate", end),
        )
        cert, key = ((folder / name).read_bytes() for name in ("cert", "key"))
        return Identity(folder, cert=cert + self._chain, key=key, ca=self.root)

    def daemon(self, **fields):
        return self.issue("DNS:expertd", **fields)
