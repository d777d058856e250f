#!/usr/bin/env python3
"""The peak memory of `vllm serve` on the CPU, stock and with a pool, in MiB.

A peak is the sum of each of its processes' own. It includes mapped files, such as the checkpoint,
so the anonymous memory after a request is given too. Both have the same KV cache, and must give
the same float32 greedy tokens.
"""

import argparse
import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = map(str, (TESTS, TESTS / "engines"))

import vllm_tools as tools  # noqa: E402

from harness.build import LIB  # noqa: E402
from harness.daemon import Daemon  # noqa: E402

FLAGS = *tools.SMALL, "--enforce-eager", "--kv-cache-memory-bytes", 64 << 20
FIELDS = {"peak": "VmHWM", "anonymous": "RssAnon"}
PROMPT = "The capital of France is"


def mib(session: int, field: str) -> float:
    total = 0
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if os.getsid(int(folder.name)) == session:
                total += int((folder / "status").read_text().split(f"{field}:")[1].split()[0])
    return total / 1024


def serve(model: str, env: dict[str, str], *flags: Any) -> tuple[dict[str, float], list[int]]:
    with (
        tools.own_loopback() as inside,
        tools.Server(model, *FLAGS, *flags, env=env, inside=inside) as engine,
    ):
        tokens, _ = engine.until_ready().complete(PROMPT, 16)
        return {name: mib(engine.process.pid, field) for name, field in FIELDS.items()}, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", nargs="?", default=tools.GRANITE, help="default: %(default)s")
    model = parser.parse_args().model
    os.environ.setdefault("EXPERTD_LIBRARY", str(LIB / "libexpertd.so"))
    with tempfile.TemporaryDirectory() as folder, Daemon() as daemon:
        env = tools.environment(Path(folder))
        model = tools.folder_of(model, env)
        stock, wanted = serve(model, env)
        with tools.Experts(model, "0/1", daemon, "--dtype", "float32", env=env) as server:
            (size,) = re.findall(r"([0-9,.]+) MiB on", server.until_ready().log())
            pooled, tokens = serve(model, env, *tools.in_pool(daemon))
    assert tokens == wanted, "the tokens differ"
    experts = float(size.replace(",", ""))
    figures = {"stock": stock, "pooled": pooled, "experts": experts}
    saved = {name: (stock[name] - pooled[name]) / experts for name in FIELDS}
    print(json.dumps({**figures, "share_saved": saved}))


if __name__ == "__main__":
    main()
