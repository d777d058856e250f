"""DeepEP's Python interface, on expertd. It needs torch, but no daemon or GPU until a buffer does.

`python -m expertd.deep_ep COMMAND...`, or `install()`, makes `import deep_ep` give this module.
"""

import torch

from .. import __version__ as _expertd_version
from ._buffer import Buffer
from ._elastic_buffer import ElasticBuffer
from ._ep_handle import EPHandle
from ._opt_in import install
from ._sizes import Config
from .utils import EventHandle, EventOverlap

__version__ = f"2.1.0+expertd.{_expertd_version}"
topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "install",
    "topk_idx_t",
]
