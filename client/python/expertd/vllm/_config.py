"""Turns vLLM's arguments into a configuration whose workers use expertd, or refuses them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from vllm.config import ParallelConfig
from vllm.platforms import current_platform

from .._errors import InvalidError, UnsupportedError
from ._options import Options

# vLLM's list of back ends is closed, and what it allows goes by the name. So the engine is given
# the name of one that has the same needs as ours, and the workers put ours in its place.
PLAIN_BACKEND = "allgather_reducescatter"
_MICROBATCH_BACKEND = "deepep_low_latency"

# Arguments that are not served unless they have this value.
_UNSUPPORTED = {
    "enable_elastic_ep": False,
    "enable_fault_tolerance": False,
    "enable_lora": False,
    "prefill_context_parallel_size": 1,
    "all2all_timeout_seconds": None,
}
_UNSUPPORTED_IN_POOL = {"enable_eplb": False, "enable_dbo": False, "ubatch_size": 0}


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


def configure(arguments: Any, options: Options, create: Callable[[], Any]) -> Any:
    """`create` makes vLLM's configuration from `arguments`."""
    _check_platform()
    config = (
        _for_pool(arguments, create) if options.pool else _for_group(arguments, options, create)
    )
    # A worker that lacks the plug-in then fails to start, and cannot go on without it.
    parallel = config.parallel_config
    parallel.worker_cls = f"{__package__}._worker.{parallel.worker_cls.replace('.', ':')}"
    return config


def _for_pool(arguments: Any, create: Callable[[], Any]) -> Any:
    if arguments.enable_expert_parallel or arguments.data_parallel_size > 1:
        raise InvalidError(
            "with expertd.pool, leave out --enable-expert-parallel and --data-parallel-size: "
            "start more engines instead, which then share the pool"
        )
    _refuse(arguments, _UNSUPPORTED | _UNSUPPORTED_IN_POOL)
    config = create()
    _check_model(config)
    speculation = config.speculative_config
    if speculation and speculation.draft_model_config is not config.model_config:
        if speculation.draft_model_config.is_moe or speculation.method == "mtp":
            raise UnsupportedError("a pool has no experts for a draft model or its layers")
    return config


def _for_group(arguments: Any, options: Options, create: Callable[[], Any]) -> Any:
    _check_arguments(arguments, options)
    backend = _MICROBATCH_BACKEND if _has_microbatches(arguments) else PLAIN_BACKEND
    with (
        replaced(arguments, "all2all_backend", backend),
        # Batched experts have room for the worst routing, so vLLM's default batch is then small.
        replaced(ParallelConfig, "use_batched_dp_moe", options.format == "batched"),
    ):
        config = create()
    _check_config(config)
    return config


def _has_microbatches(arguments: Any) -> bool:
    return bool(arguments.enable_dbo or arguments.ubatch_size > 1)


def _check_platform() -> None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise UnsupportedError(
            "expertd runs on CUDA GPUs and on the CPU, but vLLM's platform is "
            f"{type(current_platform).__name__}"
        )


def _refuse(arguments: Any, unsupported: dict[str, Any]) -> None:
    for name, served in unsupported.items():
        if (getattr(arguments, name) or served) != served:
            raise UnsupportedError(f"expertd's plug-in cannot serve --{name.replace('_', '-')}")


def _check_arguments(arguments: Any, options: Options) -> None:
    if not arguments.enable_expert_parallel:
        raise InvalidError("expertd needs --enable-expert-parallel")
    if arguments.all2all_backend != "auto":
        raise InvalidError(
            f"expertd takes the place of --all2all-backend {arguments.all2all_backend}, so leave "
            'that out. For the experts of a low-latency back end, give it "format": "batched"'
        )
    _refuse(arguments, _UNSUPPORTED)
    if current_platform.is_cpu():
        if options.format == "batched":
            raise UnsupportedError("expertd.format is batched, but vLLM has no such CPU experts")
        if _has_microbatches(arguments):
            raise UnsupportedError("vLLM has no microbatches on the CPU: leave out --enable-dbo")


def _check_model(config: Any) -> None:
    if not config.model_config.is_moe:
        raise InvalidError(f"expertd needs experts, but {config.model_config.model} has none")


def _check_config(config: Any) -> None:
    _check_model(config)
    if config.parallel_config.data_parallel_size < 2:
        raise InvalidError(
            "expertd needs --data-parallel-size 2 or more: with 1, vLLM sends no token anywhere"
        )
    if config.parallel_config.all2all_backend not in (PLAIN_BACKEND, _MICROBATCH_BACKEND):
        raise UnsupportedError(
            f"--moe-backend {config.kernel_config.moe_backend} moves its own tokens, so it cannot "
            "use expertd"
        )
