"""The client libraries of earlier commits, each with its own Python package, on today's daemon."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.build import LIB, ROOT
from harness.cluster import Cluster, Topology
from harness.daemon import PATIENTLY

# Add a line for each release: `git rev-parse COMMIT:client/lib COMMIT:proto`. These name contents
# and not a commit, so they outlast a rebase, and a squash that ends there.
RELEASES = {
    "0.1.0-dev": (
        "ad69d6459a6131b6ddb533e5f1c545e332366753",
        "2507b898235f66f56fe7883e2fd4ee06e415f52c",
    ),
}
FOLDERS = ("client/lib", "proto")
OLD_RANK = Path(__file__).with_name("old_rank.py")
RANKS = 3

pytestmark = pytest.mark.xdist_group("old libraries")  # So that each is built once.


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def first_commit_with(trees):
    for commit in run("git", "rev-list", "--reverse", "HEAD", "--", *FOLDERS, cwd=ROOT).split():
        listing = run("git", "ls-tree", commit, *FOLDERS, cwd=ROOT).decode()
        if all(tree in listing for tree in trees):
            return commit
    return None


@pytest.fixture(scope="module", params=RELEASES)
def old(request, tmp_path_factory):
    """The folder of its Python package, and its library."""
    if not ((ROOT / ".git").exists() and shutil.which("git") and shutil.which("cmake")):
        pytest.skip("building an earlier library needs git's history, and CMake")
    commit = first_commit_with(RELEASES[request.param])
    if not commit:
        pytest.skip(f"git's history here does not reach the library {request.param}")
    source = tmp_path_factory.mktemp("old")
    run("tar", "-x", "-C", source, input=run("git", "archive", commit, cwd=ROOT))
    options = ["-DXPD_CUDA=OFF", "-DXPD_TESTS=OFF", "-DCMAKE_BUILD_TYPE=None"]
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    run("cmake", "-S", source, "-B", source / "build", *options, env=plain)
    run("cmake", "--build", source / "build", "--target", "xpd_library", "-j", "2", env=plain)
    return source / "client" / "python", source / "build" / "lib" / "libexpertd.so"


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("old_ranks", [(0, 1, 2), (1,)], ids=["alone", "mixed"])
def test_an_old_library_runs_every_call(old, old_ranks, nodes):
    new = ROOT / "client" / "python", LIB / "libexpertd.so"
    with Cluster(Topology(nodes)) as cluster, contextlib.ExitStack() as stack:
        processes = []
        for rank in range(RANKS):
            package, library = map(str, old if rank in old_ranks else new)
            process = subprocess.Popen(
                [sys.executable, OLD_RANK, str(rank), cluster.socket_for(rank, RANKS), library],
                env={**os.environ, "PYTHONPATH": package, "EXPERTD_LIBRARY": library},
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait(120) for process in processes] == [0] * RANKS, cluster.log()

        stats = cluster[0].ctl("stats", "--json", "--group", "mixed", *PATIENTLY)
        report = json.loads(stats.stdout)
        members = [m for node in report["nodes"] for g in node["groups"] for m in g["members"]]
        assert len(members) == RANKS
        for member in members:
            counts = {o["label"] or o["kind"]: o["total"]["count"] for o in member["operations"]}
            assert counts["layer"] == counts["dispatch"] == counts["combine"] == 4
            assert (counts["barrier"], counts["exchange"]) == (2, 1)
