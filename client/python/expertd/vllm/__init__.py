"""A plug-in that runs vLLM's expert parallelism on expertd.

    vllm serve MODEL -dp 2 --enable-expert-parallel --additional-config '{"expertd": {}}'
    python -m expertd.vllm serve MODEL -dp 2
    vllm serve MODEL --additional-config '{"expertd": {"pool": "NAME"}}'

vLLM finds it through the wheel's entry point. It does nothing without that key.
"""

import functools
from typing import Any

from .._errors import UnsupportedError
from ._options import options_of

VLLM_VERSION = "0.36"


@functools.cache
def register() -> None:
    """Called by vLLM in each of its processes, whatever its version and before it has options."""
    import vllm
    from vllm.engine.arg_utils import EngineArgs

    stock = EngineArgs.create_engine_config

    @functools.wraps(stock)
    def create_engine_config(arguments: Any, *rest: Any, **keywords: Any) -> Any:
        options = options_of(getattr(arguments, "additional_config", None))
        if options is None:
            return stock(arguments, *rest, **keywords)
        if vllm.__version__.split(".")[:2] != VLLM_VERSION.split("."):
            raise UnsupportedError(
                f"expertd's plug-in is for vLLM {VLLM_VERSION}, but this is {vllm.__version__}"
            )
        from ._config import configure

        return configure(arguments, options, lambda: stock(arguments, *rest, **keywords))

    EngineArgs.create_engine_config = create_engine_config
