"""One shard's experts of every layer: reading only their weights, and running them."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from .._errors import InvalidError, UnsupportedError
from ._layers import experts_of, shape_of

TILE_ROWS = 16
_ONE_EXPERT = re.compile(r"experts\.(\d+)\.")


class _Run:
    """Some experts of a tensor that has them all. transformers reads it with `[...]`."""

    def __init__(self, whole: Any, run: range) -> None:
        self._whole, self._run = whole, run

    def __getitem__(self, _: object) -> Tensor:
        return self._whole[self._run.start : self._run.stop]


class Shard:
    """It has no weights until `load()`."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        if getattr(config, "quantization_config", None):
            raise UnsupportedError("the checkpoint is quantised, which this server cannot run")
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        if kind is None:
            raise UnsupportedError(f"transformers has no architecture {config.architectures}")
        with torch.device("meta"):
            self._model = kind._from_config(config, dtype=dtype).eval()
        self._dtype, self.layers = dtype, experts_of(self._model)
        self.shape = shape_of(self.layers)

    def _shrink(self, count: int) -> dict[str, bool]:
        """Gives the names of the experts' parameters, and whether each has an entry per expert."""
        stacked = {}
        for path, module in self.layers.values():
            for name, whole in list(module.named_parameters()):
                is_stacked = "." not in name and whole.shape[:1] == (self.shape["experts"],)
                stacked[f"{path}.{name}"] = is_stacked
                if is_stacked:
                    setattr(
                        module, name, torch.nn.Parameter(whole.new_empty(count, *whole.shape[1:]))
                    )
            module.num_experts = count
        return stacked

    def load(self, files: Sequence[str], experts: Sequence[int], device: str) -> int:
        """The experts are a run. Returns their bytes."""
        model, run = self._model, range(experts[0], experts[-1] + 1)
        stacked, names = self._shrink(len(run)), self._model.state_dict()
        mapping = get_model_conversion_mapping(model)
        kinds = loading.WeightRenaming, loading.WeightConverter
        steps = [[step for step in mapping if isinstance(step, kind)] for kind in kinds]
        with contextlib.ExitStack() as stack:
            own = {}
            for file in (stack.enter_context(safe_open(path, "pt")) for path in files):
                for key in file.keys():  # noqa: SIM118
                    name, _ = loading.rename_source_key(key, *steps, model.base_model_prefix, names)
                    one = _ONE_EXPERT.search(key)
                    if name in stacked and (not one or int(one[1]) in run):
                        whole = file.get_slice(key)
                        own[key] = _Run(whole, run) if stacked[name] and not one else whole
            how = LoadStateDictConfig(
                device_map={"": device}, dtype=self._dtype, weight_mapping=mapping
            )
            loading.convert_and_load_state_dict_in_model(model, own, how)
        weights = [model.get_parameter(name) for name in stacked]
        for name, weight in zip(stacked, weights, strict=True):
            if weight.is_meta:
                raise InvalidError(f"the checkpoint has no weights that fit {name}")
        return sum(weight.nbytes for weight in weights)

    def run(self, layer: int, rows: Tensor, counts: Tensor, invariant: bool) -> Tensor:
        """Each row is one choice. Its weight here is 1, since the answer applies the real one."""
        _, module = self.layers[layer]
        ids = torch.repeat_interleave(counts.long(), output_size=len(rows))[:, None]
        if not invariant:
            return module(rows, ids, rows.new_ones(len(rows), 1)).to(rows.dtype)
        # Libraries choose a kernel, and so an order of sums, by the shape. So that never varies.
        out, ones, first = torch.empty_like(rows), rows.new_ones(TILE_ROWS, 1), 0
        for count in counts.tolist():
            for at in range(first, first + count, TILE_ROWS):
                used = min(TILE_ROWS, first + count - at)
                tile = torch.nn.functional.pad(rows[at : at + used], (0, 0, 0, TILE_ROWS - used))
                out[at : at + used] = module(tile, ids[at].repeat(TILE_ROWS, 1), ones)[:used]
            first += count
        return out
