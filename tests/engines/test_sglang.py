"""SGLang's own dispatchers run on expertd.deep_ep, and give a dense layer's results."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.happenings import past_events
from harness.pool import TIMEOUT, until, until_met

pytestmark = pytest.mark.xdist_group("sglang")  # One worker, so one import.

HERE = Path(__file__).parent
CLIENT = HERE.parents[1] / "client" / "python"
SHIM = CLIENT / "expertd" / "deep_ep" / "shim"  # What `python -m expertd.deep_ep --path` prints.


def installed(variable):
    path = os.environ.get(variable)
    if not path or not os.path.exists(path):
        pytest.skip(f"${variable} is not set, or names nothing; scripts/test installs SGLang")
    return path


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    """Runs a case's ranks to their end."""
    python, packages = installed("EXPERTD_ENGINES_PYTHON"), installed("EXPERTD_SGLANG_PATH")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(SHIM), packages, str(CLIENT)]),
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
            [python, HERE / "sglang_ranks.py", str(writer)],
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
        stems = {re.match(r"Qwen3-30B-A3B-[0-9a-f]{8}-", event["group"])[0] for event in events}
        assert len(stems) == 1
