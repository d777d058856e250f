"""What each rank does in test_python_gradients.py, and the references that it is held to.

Every rank makes all ranks' inputs, and works out the whole layer alone in float64.
"""

import contextlib
import gc

import pytest
import torch
from small_layer import join
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import expertd
from expertd.torch import MoE, combine, dispatch

EXPERTS, TOP_K, HIDDEN, MAX_TOKENS, WIDTH = 5, 3, 24, 12, 8
# Rank 1 has no experts and rank 2 no tokens. Rank 0's experts are not one run.
RANKS, PLACEMENT, TOKENS = 3, (0, 0, 2, 0, 2), (12, 7, 0)
ROOM = RANKS * MAX_TOKENS * TOP_K
TOLERANCES = {"float32": 2e-5, "bfloat16": 4e-2, "float16": 5e-3}  # Of the largest value.


def run(work, socket, rank, arguments, options):
    torch.set_num_threads(1)
    shape = dict(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=MAX_TOKENS)
    # A rank may compile for a long time while the others wait.
    defaults = dict(placement=PLACEMENT, folded_only=True, join_timeout=240, timeout=240)
    try:
        with join(socket, rank, RANKS, **shape | defaults | options) as group:
            work(group, *arguments)
    except (pytest.fail.Exception, RuntimeError) as failure:  # Not all of these can be pickled.
        raise AssertionError(str(failure)) from failure
    finally:
        torch.compiler.reset()


def draw(group, seed, *shape):
    """Values that the group's dtype holds exactly."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(getattr(torch, group.dtype)).double()


def own(group, whole, tokens=TOKENS):
    return whole.detach().split(tokens)[group.rank]


def leaf(group, values, dtype=None):
    dtype = dtype or getattr(torch, group.dtype)
    return values.detach().to(group.device, dtype, copy=True).requires_grad_()


def check(group, name, found, wanted):
    scale = float(wanted.detach().abs().max()) if wanted.numel() else 0
    assert_close(
        found.detach().double().cpu(),
        wanted.detach(),
        rtol=0,
        atol=TOLERANCES[group.dtype] * scale,
        msg=lambda text: f"{name} on rank {group.rank}: {text}",
    )


class Case:
    """One layer's inputs on this rank, and the output and gradients that it must get."""

    def __init__(self, group, seed, tokens=TOKENS):
        n, local = sum(tokens), list(group.local_experts)
        # There are empty choices, whose weights are never read, and experts chosen twice.
        ids = torch.randint(-1, EXPERTS, (n, TOP_K), generator=torch.Generator().manual_seed(seed))
        x = draw(group, seed + 1, n, HIDDEN).requires_grad_()
        weights = draw(group, seed + 2, n, TOP_K)
        weights[0, 0] = 0
        weights.requires_grad_()
        ffn = (draw(group, seed + 3, EXPERTS, HIDDEN, HIDDEN) / 4).requires_grad_()
        grad = draw(group, seed + 4, n, HIDDEN)
        y = torch.einsum("th,tkhg->tkg", x, ffn[ids]).tanh()
        out = (y * (weights * (ids >= 0)).unsqueeze(-1)).sum(dim=1)
        out.backward(grad)

        self.group = group
        self.wanted = [own(group, t, tokens) for t in (out, x.grad, weights.grad)]
        self.wanted.append(ffn.grad[local])
        self.inputs = (
            leaf(group, own(group, x, tokens)),
            own(group, ids, tokens).to(group.device),
            leaf(group, own(group, weights.where(ids >= 0, torch.nan), tokens), torch.float32),
            leaf(group, ffn[local]),
        )
        self.grad = leaf(group, own(group, grad, tokens)).detach()

    def run(self, layer):
        x, _, weights, ffn = self.inputs
        out = layer(*self.inputs)
        return out, *torch.autograd.grad(out, (x, weights, ffn), self.grad, materialize_grads=True)

    def check(self, results):
        names = "the output", "x's gradient", "the weights' gradient", "the experts' gradient"
        for name, found, wanted in zip(names, results, self.wanted, strict=True):
            check(self.group, name, found, wanted)


def layer_of(group, **options):
    """Expert e gives tanh(row @ ffn[e]), in any layout and with no wait for the host."""

    def layer(x, ids, weights, ffn):
        batch = dispatch(group, x, ids, weights, **options)
        if batch.rows.dim() == 3:
            return combine(torch.bmm(batch.rows, ffn).tanh(), batch)
        if batch.ids is None:
            row = torch.arange(batch.rows.shape[0], device=x.device) - batch.offsets.unsqueeze(1)
            share = (row >= 0) & (row < batch.counts.unsqueeze(1))
        else:
            local = torch.arange(len(ffn), device=x.device).view(-1, 1, 1)
            share = (batch.weights * (batch.ids == local)).sum(dim=-1)
        y = torch.zeros_like(batch.rows, dtype=torch.float32)
        for expert in range(len(ffn)):
            y = y + (batch.rows @ ffn[expert]).tanh() * share[expert].unsqueeze(1)
        return combine(y.to(x.dtype), batch)

    return layer


OUTPUTS = [
    dict(),
    dict(alignment=8),
    dict(capacity=ROOM, alignment=4),
    dict(layout="by_expert_padded"),
    dict(layout="by_expert_padded", capacity=ROOM),
    dict(layout="by_token"),
    dict(layout="by_token", capacity=RANKS * MAX_TOKENS),
]


def every_layout(group):
    for seed, options in enumerate(OUTPUTS):
        case = Case(group, 10 * seed)
        case.check(case.run(layer_of(group, **options)))


def compiled(group, backend, outputs):
    for options in outputs:
        torch.compiler.reset()
        layer = torch.compile(layer_of(group, **options), backend=backend, fullgraph=True)
        for seed in (0, 10):
            case = Case(group, seed)
            case.check(case.run(layer))


def recomputed(group):
    case, layer = Case(group, 0), layer_of(group)
    for reentrant in (False, True):
        x, _, weights, ffn = case.inputs
        x.grad = weights.grad = ffn.grad = None
        out = checkpoint(layer, *case.inputs, use_reentrant=reentrant)
        out.backward(case.grad)
        case.check((out, x.grad, weights.grad, ffn.grad if len(ffn) else ffn))


def compiled_checkpoint(group):
    case, layer = Case(group, 0), layer_of(group, layout="by_expert_padded", capacity=ROOM)
    layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    case.check(case.run(lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False)))


def in_place(group):
    x = leaf(group, draw(group, group.rank, MAX_TOKENS, group.hidden))
    ids = torch.arange(MAX_TOKENS * TOP_K, device=x.device).view(-1, TOP_K) % EXPERTS
    weights = leaf(group, torch.full(ids.shape, 0.5))
    batch = dispatch(group, x, ids, weights, layout="by_token", capacity=6000)
    out = combine(batch.rows.mul_(2) * batch.weights.sum(dim=1, keepdim=True), batch)
    out += x
    out.sum().backward()
    x64 = x.detach().double().cpu()
    check(group, "the output", out, (TOP_K + 1) * x64)
    check(group, "x's gradient", x.grad, torch.full_like(x64, TOP_K + 1))
    check(group, "the weights' gradient", weights.grad, 2 * x64.sum(1, True).expand(ids.shape))


def odd_graphs(group):
    x, ids, weights, _ = Case(group, 0).inputs
    chosen = (ids >= 0).double().cpu()
    total = weights.detach().nan_to_num().double().cpu().sum(dim=1, keepdim=True)

    # No combine at all.
    batch = dispatch(group, x, ids, weights, capacity=ROOM)
    (batch.rows.sum() + 3 * batch.weights.sum()).backward()
    check(group, "x's gradient", x.grad, chosen.sum(dim=1, keepdim=True).expand(x.shape))
    check(group, "the weights' gradient", weights.grad, 3 * chosen)

    # Two combines, two backward passes, NaN in unused rows, and a rank that ignores its rows.
    x.grad = None
    batch = dispatch(group, x, ids, weights, capacity=ROOM)
    y = batch.rows.masked_fill(batch.sources.unsqueeze(1) < 0, torch.nan)
    y = y if group.local_experts else torch.empty_like(y)
    loss = combine(y, batch).sum() + combine(2 * y, batch).sum()
    loss.backward(retain_graph=True)
    weights.grad = None
    loss.backward()
    check(group, "x's gradient", x.grad, 6 * total.expand(x.shape))
    sums = x.detach().double().cpu().sum(dim=1, keepdim=True)
    check(group, "the weights' gradient", weights.grad, 3 * sums * chosen)


def kept_in_order(group):
    """Only rank 0 compiles, so the others fail if Inductor drops, merges or moves an operation.

    The graphs hold no arithmetic, which spares the time of a C++ compiler.
    """

    def layers(x, ids, weights, other_x, other_weights):
        dispatch(group, x, ids, weights, capacity=ROOM)
        first = dispatch(group, x, ids, weights, capacity=ROOM)
        second = dispatch(group, other_x, ids, other_weights, capacity=ROOM)
        combine(first.rows, first)
        late = combine(second.rows, second)
        return combine(first.rows, first), late

    x, ids, weights, _ = Case(group, 0).inputs
    others = [(t.detach() * 2).requires_grad_() for t in (x, weights)]
    results, kernels, compiled_layers = [], [], layers
    if group.rank == 0:
        from torch._inductor.utils import is_cudagraph_unsafe_op

        def note(nodes):
            calls = (n.node for n in nodes if "expertd" in str(getattr(n.node, "op_overload", "")))
            kernels.extend(map(is_cudagraph_unsafe_op, calls))
            return nodes

        options = {"_post_fusion_custom_pass": note, "fx_graph_cache": False}
        compiled_layers = torch.compile(layers, fullgraph=True, options=options)
    for run in (layers, compiled_layers):
        outs = run(x, ids, weights, *others)
        grads = torch.autograd.grad(outs, (x, weights, *others), (x.detach(), -x.detach()))
        with torch.no_grad():
            results.append((*outs, *grads, *run(x, ids, weights, *others)))
    assert_close(results[1], results[0], rtol=0, atol=0)
    # Six operations forward, four backward and six without gradients stay out of its CUDA graphs.
    assert kernels == [True] * (16 if group.rank == 0 else 0)


def handles_go_back(group):
    case = Case(group, 0)
    layer = layer_of(group, layout="by_expert_padded", capacity=ROOM)
    # A process's first operation imports torch's compiler, which leaves the callers in a cycle.
    case.run(layer)
    gc.collect()
    gc.disable()  # They must not wait for the collector.
    try:
        kept = [case.run(layer) for _ in range(5)]
        with torch.no_grad():
            kept.append(layer(*case.inputs))
        group.barrier()
        assert len(group._context.handles) == 0
    finally:
        gc.enable()


def whole_moe(group, layer):
    """The parameters of every rank's part of the layer, in float64."""
    parameters = [layer.router.detach().double().cpu()]
    for part in (layer.gate_up, layer.down):
        whole = part.new_zeros(EXPERTS, *part.shape[1:])
        whole[list(group.local_experts)] = part.detach()
        parameters.append(group.all_reduce(whole).double().cpu())
    return [parameter.requires_grad_() for parameter in parameters]


def moe(group, options, compiler, batches=(TOKENS,)):
    torch.manual_seed(0)
    layer = MoE(group, WIDTH, **options)
    run = torch.compile(layer, fullgraph=True, **compiler) if compiler else layer
    router, gate_up, down = parameters = whole_moe(group, layer)
    assert len(gate_up[:, 0, 0].unique()) == EXPERTS
    for seed, tokens in enumerate(batches):
        x = draw(group, seed, sum(tokens), HIDDEN).requires_grad_()
        grad = draw(group, 100 + seed, *x.shape)
        # A rank's router learns only from its own tokens.
        routers = [router if rank == group.rank else router.detach() for rank in range(RANKS)]
        scores = torch.cat([t @ r.T for t, r in zip(x.split(tokens), routers, strict=True)])
        weights, ids = scores.softmax(dim=1).topk(TOP_K)
        if options.get("normalise", True):
            weights = weights / weights.sum(dim=1, keepdim=True)
        gate, up = torch.einsum("th,tkhi->tki", x, gate_up[ids]).chunk(2, dim=-1)
        out = torch.einsum("tki,tkih,tk->th", gate * gate.sigmoid() * up, down[ids], weights)
        wanted = torch.autograd.grad(out, (x, *parameters), grad)

        mine = leaf(group, own(group, x, tokens).unsqueeze(0))
        layer.zero_grad()
        found = run(mine)
        found.backward(own(group, grad, tokens).unsqueeze(0).to(found))
        local = list(group.local_experts)
        check(group, "the output", found[0], own(group, out, tokens))
        check(group, "x's gradient", mine.grad[0], own(group, wanted[0], tokens))
        check(group, "the router's gradient", layer.router.grad, wanted[1])
        check(group, "gate_up's gradient", layer.gate_up.grad, wanted[2][local])
        check(group, "down's gradient", layer.down.grad, wanted[3][local])


@contextlib.contextmanager
def side_stream():
    """Where torch wants a backward pass warmed up before its capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield stream
    torch.cuda.current_stream().wait_stream(stream)


def captured(group, backend):
    for options in (options for options in OUTPUTS if "capacity" in options):
        layer = eager = layer_of(group, **options)
        if backend:
            if options.get("layout") != "by_expert_padded":
                continue
            layer = torch.compile(eager, backend=backend, fullgraph=True)
        static = Case(group, 0)
        with side_stream() as stream:
            static.check(static.run(layer))
        group.wait()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            results = static.run(layer)
        for seed in (10, 20):
            case = Case(group, seed)
            for to, new in zip(
                (*static.inputs, static.grad), (*case.inputs, case.grad), strict=True
            ):
                to.detach().copy_(new.detach())
            graph.replay()
            case.check(case.run(eager))
            group.wait()
            case.check(results)


def bad_input(group):
    case = Case(group, 0)
    x, ids, weights, _ = case.inputs
    refusals = {
        "group is a str": lambda: dispatch("moe", x, ids, weights),
        "x is a ndarray": lambda: dispatch(group, x.detach().cpu().numpy(), ids, weights),
        "x has dtype float64": lambda: dispatch(group, x.double(), ids, weights),
        "x has 1 dimensions": lambda: dispatch(group, x.flatten(), ids, weights),
        "x has shape": lambda: dispatch(group, x[:, 1:], ids, weights),
        "ids has dtype float32": lambda: dispatch(group, x, ids.float(), weights),
        "ids is on meta": lambda: dispatch(group, x, ids.to("meta"), weights),
        "weights is a NoneType": lambda: dispatch(group, x, ids, None),
        "weights has dtype float64": lambda: dispatch(group, x, ids, weights.double()),
        "layout is 'rows'": lambda: dispatch(group, x, ids, weights, layout="rows"),
        "capacity is a float": lambda: dispatch(group, x, ids, weights, capacity=8.0),
        "capacity is -1": lambda: dispatch(group, x, ids, weights, capacity=-1),
        "batch is a Tensor": lambda: combine(x, x),
        "y has shape": lambda: combine(batch.rows[1:], batch),
        "y is on meta": lambda: combine(batch.rows.to("meta"), batch),
        "intermediate is 0": lambda: MoE(group, 0),
        r"must be \[\.\.\., 24\]": lambda: MoE(group, WIDTH)(x[:, 1:]),
    }
    batch = dispatch(group, x, ids, weights, capacity=ROOM)
    for message, call in refusals.items():
        with pytest.raises(expertd.InvalidError, match=message):
            call()
        group.retry()

    # None of those sent anything, and what is exact is converted.
    narrow = x.half(), ids.to(torch.int8), weights.bfloat16()
    wide = narrow[0].float().T.contiguous().T, ids, narrow[2].float()
    outs = []
    for inputs in (narrow, wide):
        batch = dispatch(group, *inputs)
        outs.append(combine(batch.rows.half(), batch))
    assert_close(*outs, rtol=0, atol=0)


def refusals_after_sending(group):
    case = Case(group, 0)
    x, ids, weights, _ = case.inputs
    (grad,) = torch.autograd.grad(layer_of(group)(*case.inputs), x, case.grad, create_graph=True)
    with pytest.raises(RuntimeError, match="dispatch_backward.* no autograd formula"):
        grad.sum().backward()

    overflow = pytest.raises(expertd.CapacityError)
    with overflow if group.local_experts else contextlib.nullcontext():
        dispatch(group, x, ids, weights, capacity=1)
        group.wait()
    case.check(case.run(layer_of(group)))


def masked_group(group):
    case = Case(group, 0)
    out = layer_of(group)(*case.inputs)
    check(group, "the output", out, case.wanted[0])
    with pytest.raises(expertd.UnsupportedError, match='gradients need on_failure="fail"'):
        out.backward(case.grad)
    group.barrier()
