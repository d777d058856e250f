"""Adds expertd to any of vLLM's worker classes.

vLLM takes a worker class by name. In this module, `a:b:Worker` is `a.b.Worker` with expertd.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.distributed import get_ep_group
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.outputs import AsyncModelRunnerOutput

from .._arguments import DEFAULT_SOCKET, chosen_socket
from .._errors import NoDaemonError, UnsupportedError
from ._config import PLAIN_BACKEND, replaced
from ._daemon import why_unreachable
from ._manager import Manager
from ._options import options_of

if TYPE_CHECKING:
    from ._pooled import Pool


class _CheckedOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    """A GPU's step can fail after its calls have returned, or in a graph that makes none."""

    def __init__(self, output: Any, check: Callable[[], None]) -> None:
        self._output, self._check = output, check

    def get_output(self) -> Any:
        output = self._output.get_output()
        self._check()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def attach(config: Any, device: Any) -> "Manager | Pool":
    """Call it between making vLLM's process groups and its model."""
    from . import _layers, _pooled  # A CPU worker's module must patch torch before these load.

    options = options_of(config.additional_config)
    assert options is not None
    path = chosen_socket(options.socket) or DEFAULT_SOCKET
    if error := why_unreachable(path):
        raise NoDaemonError(
            f"no expertd answers on {path} ({error.strerror or error}): start one, or use "
            "`python -m expertd.vllm serve`"
        )
    if options.pool:
        return _pooled.Pool(config, device, options)
    model = config.model_config.served_model_name or config.model_config.model
    ranks = get_ep_group()
    manager = Manager(ranks.cpu_group, device, model, options)
    ranks.device_communicator.all2all_manager = manager
    _layers.install()
    return manager


@functools.cache
def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(name)
    base: Any = resolve_obj_by_qualname(name.replace(":", "."))

    class Worker(base):  # type: ignore[misc]
        _expertd: "Manager | Pool | None" = None

        def init_device(self) -> None:
            with replaced(self.parallel_config, "all2all_backend", PLAIN_BACKEND):
                super().init_device()
            self._expertd = attach(self.vllm_config, self.device)

        def load_model(self, **keywords: Any) -> None:
            from ._layers import adopt

            assert self._expertd is not None
            super().load_model(**keywords)
            models = filter(None, (self.get_model(), self.get_draft_model()))
            modules = [module for model in models for module in model.modules()]
            if isinstance(self._expertd, Manager):
                adopt(self._expertd, modules)
            else:
                self._expertd.adopt(modules)
            # A pipeline's stage may hold dense layers only.
            if not self._expertd.joined and self.parallel_config.pipeline_parallel_size == 1:
                raise UnsupportedError(
                    f"expertd cannot serve {self.model_config.model}, whose experts do not use "
                    "vLLM's MoE layer"
                )

        def execute_model(self, *arguments: Any, **keywords: Any) -> Any:
            return self._checked(super().execute_model(*arguments, **keywords))

        def sample_tokens(self, *arguments: Any, **keywords: Any) -> Any:
            return self._checked(super().sample_tokens(*arguments, **keywords))

        def _checked(self, output: Any) -> Any:
            assert self._expertd is not None
            if isinstance(output, AsyncModelRunnerOutput):
                return _CheckedOutput(output, self._expertd.check)
            self._expertd.check()
            return output

        def shutdown(self) -> None:
            try:
                super().shutdown()
            finally:
                if self._expertd is not None:  # On the CPU, vLLM never destroys a manager.
                    self._expertd.destroy()

    return Worker
