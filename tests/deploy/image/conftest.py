"""The image that scripts/build-image has saved."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))

from deploy_tools import run  # noqa: E402

from harness.build import ROOT  # noqa: E402


class Image:
    archive = ROOT / "build/image/expertd.tar"

    def __init__(self, folder):
        self._storage = ("--root", folder / "root", "--runroot", folder / "run")
        self.container = self.buildah("from", "--quiet", f"oci-archive:{self.archive}")
        self.root = Path(self.buildah("mount", self.container))

    def buildah(self, *args):
        return run("buildah", "--storage-driver", "vfs", *self._storage, *args).strip()


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    if not Image.archive.exists() or os.geteuid():
        pytest.skip("needs root, and the image of scripts/build-image")
    unpacked = Image(tmp_path_factory.mktemp("image"))
    yield unpacked
    unpacked.buildah("rm", "--all")
    unpacked.buildah("rmi", "--all")
