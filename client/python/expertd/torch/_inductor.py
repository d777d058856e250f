"""Lowers our operations for Inductor, which in torch 2.11 mishandles those that have effects.

- It loses their order, and then moves them to save memory, each rank in its own way.
- It sees only the node that wraps an operation with its effect. So it misses the operation's tags,
  and cannot find a size that depends on data among several results.
- It would recompute them within a checkpoint, and then fails.
"""

import functools
import weakref
from typing import Any

import torch
from torch.utils._pytree import SequenceKey

_latest: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # By graph.


def _unwrapped(node: Any, operation: Any) -> Any:
    """The node that the operation would have with no effect, whose token is the first result."""
    if node.target is operation:
        return node
    bare = torch.fx.Graph().call_function(operation, name=node.name)
    results = node.meta["val"][1:]
    bare.meta = {**node.meta, "val": results if len(results) > 1 else results[0]}
    bare.meta["unbacked_bindings"] = {
        size: (SequenceKey(path[0].idx - 1), *path[1:])
        for size, path in node.meta.get("unbacked_bindings", {}).items()
    }
    return bare


@functools.cache
def register(operation: Any) -> None:
    """Call this only when compiling, because its imports take seconds."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    call = lowering.fallback_handler(operation, add_to_fallback_set=False)

    def lower(*arguments: Any, **keywords: Any) -> Any:
        graph = V.graph
        first, node = len(graph.operations), _unwrapped(graph.current_node, operation)
        with graph.set_current_node(node), V.set_current_node(node):
            results = call(*arguments, **keywords)
        for kernel in graph.operations[first:]:
            if isinstance(kernel, ir.FallbackKernel):
                if graph in _latest:
                    graph.additional_buffer_deps[kernel.get_operation_name()].add(_latest[graph])
                _latest[graph] = kernel.get_name()
        return results

    lowering.register_lowering(operation, type_promotion_kind=None)(lower)


@functools.cache
def forbid_recomputing() -> None:
    """Torch saves the results of operations that have effects, except within a checkpoint.

    There it would repeat them in the backward pass, which it cannot do. So ours leave that region.
    """
    from torch._functorch import partitioners

    stock = partitioners.force_save_effectful_ops

    def force_save(joint: Any) -> None:
        for node in joint.graph.nodes:
            wraps = node.target is torch.ops.higher_order.with_effects
            if wraps and getattr(node.args[1], "namespace", None) == "expertd":
                node.meta.pop("recompute", None)
        stock(joint)

    partitioners.force_save_effectful_ops = force_save
