"""Serves one shard of a transformers MoE checkpoint to a pool, and reads only its own weights.

On SIGTERM it answers the batch that it has taken, and leaves.
"""

import argparse
import re
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from .. import Error, PoolServer, _dtypes, serve
from .._arguments import choice
from .._checkpoint import files_of, fingerprint

if TYPE_CHECKING:
    from ._shard import Shard


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]+)\s*(?:/|of)\s*([0-9]+)\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not such as 0/2 or 1/2: shards count from 0")
    return int(match[1]), int(match[2])


def _seconds(text: str) -> float:
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(us|µs|ms|s)?\s*", text)
    if not match or (not match[2] and float(match[1])):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time with a unit, such as 500us or 2ms"
        )
    return float(match[1]) / {"us": 1e6, "µs": 1e6, "ms": 1e3}.get(match[2], 1)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m expertd.experts", description=__doc__)
    add = parser.add_argument
    add("model", help="a folder, or a name on the Hugging Face Hub")
    add("--pool", required=True, metavar="NAME")
    add("--shard", required=True, type=_shard, metavar="I/N", help="such as 0/2 and 1/2")
    add("--dtype", default="auto", help="as the engines have it. Default: the checkpoint's")
    add("--device", default="auto", help="cpu, cuda or cuda:N. Default: a GPU if there is one")
    add("--revision", help="of a model on the Hub")
    add("--model-id", metavar="TEXT", help="names the weights. Default: a hash of the checkpoint")
    add("--socket", metavar="PATH", help="Default: $EXPERTD_SOCKET, or /run/expertd/expertd.sock")
    add("--max-tokens", type=int, default=1024, metavar="N", help="in one batch. Default: 1024")
    add("--linger", type=_seconds, default=0, metavar="TIME", help="to wait for more requests")
    add("--batch-invariant", action="store_true", help="the same bits in any batch, more slowly")
    add("--ready-file", type=Path, metavar="PATH", help="exists while it serves, for a probe")
    return parser.parse_args(arguments)


def _say(text: str) -> None:
    print(f"expertd.experts: {text}", file=sys.stderr, flush=True)


def _answer(server: PoolServer, shard: "Shard", invariant: bool) -> None:
    for batch in server:
        if (layer := batch.tag) in shard.layers:
            server.answer(shard.run(layer, batch.rows, batch.counts, invariant), batch)
        else:  # Were it to fail here, any client could end every server.
            _say(f"a request has tag {layer}, which is no layer of experts, so it gets NaN")
            server.answer(batch.rows.fill_(float("nan")), batch)


def _serve(flags: argparse.Namespace) -> None:
    import torch
    from transformers import AutoConfig

    from ._shard import Shard

    config = AutoConfig.from_pretrained(flags.model, revision=flags.revision)
    dtype = _dtypes.parse((config.dtype or "float32") if flags.dtype == "auto" else flags.dtype)
    choice("--dtype", dtype, _dtypes.FLOATS)
    device = flags.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    shard, files = Shard(config, getattr(torch, dtype)), files_of(flags.model, flags.revision)
    # It joins first, so that a refusal costs no loading. Requests come only once it takes them.
    with (
        torch.inference_mode(),
        serve(
            flags.pool,
            shard=flags.shard[0],
            shards=flags.shard[1],
            model=flags.model_id or fingerprint(config.model_type, files),
            experts=shard.shape["experts"],
            top_k=shard.shape["top_k"],
            hidden=shard.shape["hidden"],
            max_tokens=flags.max_tokens,
            dtype=dtype,
            device=device,
            socket=flags.socket,
            linger=flags.linger,
            kind="torch",
        ) as server,
    ):
        own, began = server.local_experts, time.monotonic()
        _say(f"loading experts {own[0]} to {own[-1]} of {len(shard.layers)} layers, as {dtype}")
        size = shard.load(files, own, server.device)
        # A first run is slow, and one that fails must not look ready.
        row = torch.zeros(1, server.hidden, dtype=getattr(torch, dtype), device=server.device)
        shard.run(min(shard.layers), row, row.new_ones(1, dtype=torch.int32), flags.batch_invariant)
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: server.stop())
        if flags.ready_file:
            flags.ready_file.touch()
        _say(
            f"ready: shard {server.shard}/{server.shards} of {server.model} in pool {server.name}, "
            f"{size / 2**20:,.1f} MiB on {server.device} after {time.monotonic() - began:.1f} s"
        )
        _answer(server, shard, flags.batch_invariant)
    _say("left the pool")


def main(arguments: list[str]) -> int:
    flags = _parse(arguments)
    try:
        try:
            if flags.ready_file:  # One that was killed has left it.
                flags.ready_file.unlink(missing_ok=True)
            _serve(flags)
        finally:
            if flags.ready_file:
                flags.ready_file.unlink(missing_ok=True)
    except ImportError as error:
        _say(f"{error}: install expertd with its extra, as `pip install '.[transformers]'` does")
    except (Error, OSError, ValueError) as error:
        _say(str(error))
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
