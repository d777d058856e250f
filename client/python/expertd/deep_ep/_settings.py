"""What expertd adds to a buffer's arguments. An engine's user gives these in the environment."""

import contextlib
import math
import numbers
import os
import sys

from .._arguments import choice, switch
from .._errors import InvalidError
from .._formats import COMBINE_FORMATS
from .._names import stem

NAME_VARIABLE = "EXPERTD_DEEP_EP_NAME"
MASK_AFTER_VARIABLE = "EXPERTD_DEEP_EP_MASK_AFTER"
NODE_FOLDING_VARIABLE = "EXPERTD_DEEP_EP_NODE_FOLDING"
QUANTISE_COMBINE_VARIABLE = "EXPERTD_DEEP_EP_QUANTISE_COMBINE"
_MASK_AFTER = 100.0  # As in DeepEP.


def _variable() -> object:
    return os.environ.get(NAME_VARIABLE)


def _vllm_model() -> object:
    return sys.modules["vllm.config"].get_current_vllm_config().model_config.served_model_name


def _sglang_model() -> object:
    context = sys.modules["sglang.srt.runtime_context"]
    return context.get_serving().served_model_name or context.get_model().model_path


def _program() -> object:
    main = sys.modules["__main__"]
    if main.__spec__ is not None:
        return main.__spec__.name.removesuffix(".__main__")
    return os.path.basename(main.__file__ or "").removesuffix(".py")


def name_stem(name: object) -> str:
    """How the names of a buffer's groups begin."""
    if name is not None:
        if not isinstance(name, str) or not name:
            raise InvalidError(f"name is {name!r}, but must be text that is not empty")
        return stem(name)
    for source in (_variable, _vllm_model, _sglang_model, _program):
        # An engine may be absent, not configured or of another version. None must stop a server.
        with contextlib.suppress(Exception):
            if isinstance(found := source(), str) and found:
                return stem(found)
    return "deep-ep"


def mask_after(given: object, enable_shrink: bool) -> float | None:
    """Seconds until a silent rank is masked, which may be infinite. None without masks."""
    if not enable_shrink:
        if given is not None:
            raise InvalidError("mask_after needs a buffer with enable_shrink=True")
        return None
    name, seconds = "mask_after", given
    if given is None:
        name, given = f"${MASK_AFTER_VARIABLE}", os.environ.get(MASK_AFTER_VARIABLE)
        try:
            seconds = float(given) if given else _MASK_AFTER
        except ValueError:
            seconds = math.nan
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InvalidError(f"{name} is {given!r}, but must be a positive number of seconds, or inf")
    return float(seconds)


def _setting(name: str, given: object, variable: str) -> tuple[str, object]:
    return (f"${variable}", os.environ.get(variable) or None) if given is None else (name, given)


def node_folding(given: object, barred_by: str | None) -> bool | None:
    """None leaves it to the model. `barred_by` names an argument that rules it out."""
    name, value = _setting("node_folding", given, NODE_FOLDING_VARIABLE)
    folds = None if value is None else switch(name, value)
    if folds and barred_by:
        raise InvalidError(f"{name} and {barred_by} exclude each other")
    return False if barred_by else folds


def combine_format(given: object) -> int:
    name, value = _setting("quantise_combine", given, QUANTISE_COMBINE_VARIABLE)
    return 0 if value is None else choice(name, str(value).strip().lower(), COMBINE_FORMATS)
