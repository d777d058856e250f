"""SGLang's own dispatchers run on expertd.deep_ep, and give a dense layer's results."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from vllm_tools import PYTHON

from harness.happenings import past_events
from harness.pool import TIMEOUT, until, until_met

pytestmark = pytest.mark.xdist_group("sglang")  # One worker, so one import.

HERE = Path(__file__).parent
CLIENT = HERE.parents[1] / "client" / "python"
SHIM = CLIENT / "expertd" / "deep_ep" / "shim"  # What `python -m expertd.deep_ep --path` prints.
PACKAGES = HERE.parents[1] / "build" / "sglang"


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    """Runs a case's ranks to their end."""
    if not PACKAGES.exists():
        pytest.skip("SGLang is not installed: run scripts/test-engines")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(SHIM), str(PACKAGES), str(CLIENT), str(HERE)]),
        "HOME": str(tmp_path_factory.mktemp("home")),  # For the caches that its imports make.
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_PLUGINS": "",
    }
    reader, writer = os.pipe()
    with tempfile.TemporaryFile() as output, open(reader) as replies:
        process = subprocess.Popen(
            [PYTHON, HERE / "sglang_ranks.py", str(writer)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[writer],
            env=environment,
            text=True,
        )
        os.close(writer)

        def run(**case):
            start = os.fstat(output.fileno()).st_size
            print(json.dumps(case), file=process.stdin, flush=True)
            statuses = json.loads(replies.readline() or "null")
            log = os.pread(output.fileno(), 1 << 20, start).decode(errors="replace")
            assert statuses == [0] * len(case["sockets"]), log

        with process:
            yield run
            process.kill()


@pytest.mark.parametrize(
    "mode, rows, overlap, nodes",
    [
        ("normal", "bf16", False, (0, 0)),
        ("normal", "fp8", True, (0, 0, 1)),
        ("low_latency", "bf16", False, (0, 0, 0)),
        ("low_latency", "fp8", True, (0, 1)),
        ("low_latency", "nvfp4", True, (0, 1)),
        ("auto", "fp8", False, (0, 0)),
        ("auto", "ue8m0", True, (0, 0, 1, 1)),
        ("v2", "bf16", False, (0, 0)),
        ("v2", "fp8", False, (0, 1, 1)),
        ("v2", "ue8m0", False, (0, 0)),
    ],
    ids=lambda value: "".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_a_dispatcher_matches_a_dense_layer(sglang, pool, folder, mode, rows, overlap, nodes):
    cluster = until_met(pool.daemon(nodes=max(nodes) + 1))
    sglang(
        mode=mode,
        rows=rows,
        overlap=overlap,
        model="Qwen/Qwen3-30B-A3B",
        sockets=[cluster[node].socket for node in nodes],
        store=str(folder / "store"),
        seconds=int(4 * TIMEOUT),
    )
    until(lambda: not any(cluster.groups()), "the groups have gone")
    for daemon in cluster.daemons:
        events = [event for event in past_events(daemon) if event["group"]]
        assert not {"group_failed", "rank_masked"} & {event["kind"] for event in events}
        (name,) = {event["group"] for event in events}
        assert re.fullmatch(r"Qwen3-30B-A3B-[0-9a-f]{8}", name)
