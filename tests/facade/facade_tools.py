"""What the facade's tests use inside a rank: its buffers, and the harness's reference in torch."""

import contextlib
import dataclasses
import datetime
import os
import warnings

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist

from expertd import deep_ep
from harness.arrays import assert_same_bits
from harness.reference import Output, Shape, Traffic

LOCAL, TOP_K, HIDDEN, MAX_TOKENS = 3, 4, 640, 10  # DeepEP would take neither of the last two.
NVL_BYTES = 64 << 20
TWINS = [
    (ml_dtypes.bfloat16, torch.bfloat16, np.int16, torch.int16),
    (ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn, np.uint8, torch.uint8),
]


def enter(count, store, me):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", EXPERTD_SOCKET=me.socket)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", category=RuntimeWarning, module="expertd")
    timeout = datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", f"file://{store}", timeout, count, me.rank)
    me.closing.append(dist.destroy_process_group)
    me.groups = {size: dist.new_group(list(range(size))) for size in (2, 4) if size < count}
    me.groups[count], me.sides = dist.group.WORLD, {}


def use(count, device, me):
    if (count, device) not in me.sides:
        me.sides[count, device] = Side(me.groups[count], device)
        me.closing.append(me.sides[count, device].close)
    me.side = me.sides[count, device]


def run(team, function):
    """Runs function(side) on each rank."""
    return team.run(lambda me: function(me.side))


def nodes_of(team):
    return tuple(map(team.sockets.index, team.sockets))


def host(tensor):
    tensor = tensor.detach().cpu()
    for numpy_type, torch_type, _, bits in TWINS:
        if tensor.dtype == torch_type:
            return tensor.view(bits).numpy().view(numpy_type)
    return tensor.numpy()


def same(name, tensor, expected):
    assert_same_bits(name, np.ascontiguousarray(host(tensor)), expected)


class Side:
    """One rank's side of a process group, on one device."""

    def __init__(self, group, device):
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        self.device, self.on_gpu = device, device == "cuda"
        self.experts = LOCAL * self.ranks
        self.shape = Shape(self.ranks, self.experts, TOP_K, HIDDEN, MAX_TOKENS)
        # Callers of DeepEP name no device, so neither do the tests where the default is right.
        self.where = {} if self.on_gpu == torch.cuda.is_available() else {"device": device}
        self._kept = {}

    def hint(self):
        hint = deep_ep.Buffer.get_low_latency_rdma_size_hint
        return hint(MAX_TOKENS, HIDDEN, self.ranks, self.experts)

    def new_buffer(self, *arguments, kind=deep_ep.Buffer, **options):
        return kind(self.group, *arguments, **{"explicitly_destroy": True} | self.where | options)

    def new_elastic(self, **options):
        shape = {"num_max_tokens_per_rank": MAX_TOKENS, "hidden": HIDDEN, "num_topk": TOP_K}
        return self.new_buffer(kind=deep_ep.ElasticBuffer, **shape | options)

    def _keep(self, name, make):
        if name not in self._kept:
            self._kept[name] = make()
        return self._kept[name]

    @property
    def buffer(self):
        return self._keep("V1", lambda: self.new_buffer(NVL_BYTES, self.hint(), True))

    @property
    def elastic(self):
        return self._keep("V2", self.new_elastic)

    def close(self):
        while self._kept:
            self._kept.popitem()[1].destroy()

    def barrier(self):
        self.finish()
        dist.barrier(self.group)

    def finish(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def tensor(self, array):
        array = np.array(array)
        for numpy_type, torch_type, bits, _ in TWINS:
            if array.dtype == numpy_type:
                return torch.from_numpy(array.view(bits)).view(torch_type).to(self.device)
        return torch.from_numpy(array).to(self.device)

    def zeros(self, *shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def traffic(self, seed, layout, tokens=None, shape=None, output=None, **fields):
        """Ranks differ in their tokens, and one has none. A token's experts are distinct."""
        shape = shape or self.shape
        if tokens is None:
            tokens = np.roll(np.resize([MAX_TOKENS, 0, 7, 1], self.ranks), seed)
        outputs = (Output(layout, **output or {}),)
        traffic = Traffic.random(shape, seed, tokens, outputs=outputs, **fields)
        rng = np.random.default_rng(seed)
        for ids in traffic.ids:
            distinct = rng.random((len(ids), shape.experts)).argsort()[:, : shape.top_k]
            np.copyto(ids, distinct, where=ids >= 0)
        return traffic

    def padded(self, seed, **fields):
        output = {"capacity": self.ranks * fields.get("shape", self.shape).max_tokens}
        return self.traffic(seed, "by_expert_padded", output=output, weighted=False, **fields)

    def inputs(self, traffic):
        """x, topk_idx and topk_weights. Prequantised rows come with column-major scales."""
        x = self.tensor(traffic.rows(self.rank))
        if traffic.format == "prequantised":
            rows, words = traffic.sent(self.rank)
            scales = self.tensor(np.ascontiguousarray(words.view(np.int32).T)).T
            x = self.tensor(rows.view(ml_dtypes.float8_e4m3fn)), scales
        return x, self.tensor(traffic.ids[self.rank]), self.tensor(traffic.weights[self.rank])

    def expert_rows(self, traffic):
        rows = self.tensor(traffic.expert_rows(self.rank))
        padded = traffic.output(self.rank).layout == "by_expert_padded"
        return rows.unflatten(0, (traffic.shape.experts // self.ranks, -1)) if padded else rows

    def check_rows(self, traffic, received):
        """Every row and scale that must have arrived, bit for bit."""
        at, sent = traffic.arrivals(self.rank), [traffic.sent(s) for s in range(self.ranks)]
        parts = received if isinstance(received, tuple) else (received,)
        assert len(parts) == (1 if traffic.format == "plain" else 2)
        plain = getattr(torch, traffic.shape.dtype)
        assert parts[0].dtype == (plain if len(parts) == 1 else torch.float8_e4m3fn)
        for index, part in enumerate(parts):
            found = host(part).reshape(-1, part.shape[-1])
            assert len(found) == at.rows
            wanted = traffic.gather([each[index] for each in sent], at)
            assert_same_bits("recv_x", found[at.row].view(wanted.dtype), wanted)

    def check_choices(self, traffic, ids, weights):
        """The top-k tensors of a dispatch with one row per token."""
        at = traffic.arrivals(self.rank)
        wanted = np.full((at.rows, traffic.shape.top_k), -1)
        wanted[at.row, at.choice] = at.local
        assert (ids.dtype, weights.dtype) == (torch.int64, torch.float32)
        same("recv_topk_idx", ids, wanted)
        wanted = np.zeros(wanted.shape, np.float32)
        wanted[at.row, at.choice] = at.weight
        same("recv_topk_weights", weights[: at.tokens], wanted[: at.tokens])

    def check_sums(self, traffic, combined, nodes=None, **how):
        """`nodes` has each rank's, if the buffer folds them."""
        if nodes:
            traffic = traffic.but(shape=dataclasses.replace(traffic.shape, folded_nodes=nodes))
        total, bound = traffic.combined(self.rank, **how)
        assert (combined.dtype, combined.shape) == (
            getattr(torch, traffic.shape.dtype),
            total.shape,
        )
        assert (np.abs(host(combined).astype(np.float64) - total) <= bound).all()

    def dispatch(self, x, ids, weights, buffer=None, experts=None, **options):
        """The layout, then a fresh dispatch of the normal mode."""
        buffer = buffer or self.buffer
        by_rank, by_node, by_expert, flags, _ = buffer.get_dispatch_layout(
            ids, experts or self.experts
        )
        options = {"is_token_in_rank": flags, "topk_idx": ids, "topk_weights": weights} | options
        return buffer.dispatch(
            x, None, by_rank, by_node, num_tokens_per_expert=by_expert, **options
        )

    def normal_round(self, traffic, buffer=None, nodes=None):
        buffer = buffer or self.buffer
        rows, ids, weights, _, handle, _ = self.dispatch(
            *self.inputs(traffic), buffer, traffic.shape.experts
        )
        self.check_rows(traffic, rows)
        self.check_choices(traffic, ids, weights)
        self.check_sums(traffic, buffer.combine(self.expert_rows(traffic), handle)[0], nodes)
        return handle

    def low_latency_round(self, traffic, buffer=None, nodes=None):
        buffer, shape = buffer or self.buffer, traffic.shape
        x, ids, weights = self.inputs(traffic)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(
            x, ids, shape.max_tokens, shape.experts, use_fp8=False
        )
        self.check_rows(traffic, rows)
        combined = buffer.low_latency_combine(self.expert_rows(traffic), ids, weights, handle)[0]
        self.check_sums(traffic, combined, nodes, unfolded=True)

    def replays(self, step):
        """Captures step() after one eager call. On the CPU each replay is a call of its own."""
        if not self.on_gpu:
            return step
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step()

        def replay(_inputs=step):  # The graph reads tensors that only `step` may hold.
            graph.replay()
            return results

        return replay

    def stream(self, stream):
        return torch.cuda.stream(stream) if self.on_gpu else contextlib.nullcontext()


def aligned(counts, alignment):
    return [int(-(-count // alignment) * alignment) for count in counts]


def expanded(side, seed, alignment, blocks=True, **fields):
    """The caller applies the weights, so the reference's combine has none."""
    worst = side.ranks * MAX_TOKENS * min(TOP_K, LOCAL) + (alignment - 1) * LOCAL
    traffic = side.traffic(seed, "by_expert", output={"alignment": alignment}, **fields)
    outputs = []
    for rank in range(side.ranks):
        sizes = traffic.arrivals(rank).counts if blocks else [worst]
        capacity = sum(aligned(sizes, alignment))
        outputs.append(dataclasses.replace(traffic.output(rank), capacity=capacity))
    return traffic.but(outputs=tuple(outputs))
