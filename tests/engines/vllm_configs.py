"""Reads lists of `vllm serve` flags as lines of JSON, and answers with what vLLM makes of each."""

import json
import os
import sys

import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser


def outcome(parser, flags, version):
    real, vllm.__version__ = vllm.__version__, version or vllm.__version__
    try:
        config = AsyncEngineArgs.from_cli_args(parser.parse_args(flags)).create_engine_config()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        vllm.__version__ = real
    ours = [name for name in sys.modules if name.startswith("expertd.vllm.")]
    return {"worker": config.parallel_config.worker_cls, "modules": ours}


if __name__ == "__main__":
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    with os.fdopen(int(sys.argv[1]), "w") as replies:
        for line in sys.stdin:
            print(json.dumps(outcome(parser, *json.loads(line))), file=replies, flush=True)
