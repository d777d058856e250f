"""The package on torch tensors, on the CPU and under both executors on a GPU."""

import gc
import multiprocessing
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_layer import (
    HIDDEN,
    RANKS,
    TOKENS,
    TOP_K,
    expected,
    identity,
    in_daemon_memory,
    inputs,
    join,
    on_each_rank,
    results_of,
    run_experts,
)

import expertd
from harness.build import ROOT
from harness.rank import refused_by

torch = pytest.importorskip("torch")

AREA = {"in_place_bytes": 1 << 20}


def tensors(group, seed):
    x, ids, weights = (torch.from_numpy(array).to(group.device) for array in inputs(seed))
    return x.bfloat16(), ids, weights


def host(tensor):
    return tensor.float().cpu().numpy()


def layer(group):
    x, ids, weights = tensors(group, group.rank)
    wanted = expected(*inputs(group.rank))
    batch = group.dispatch(x.T.contiguous().T, ids.int(), weights)
    assert len(batch.rows) == batch.counts.sum()
    out = group.combine(run_experts(group, batch), batch)
    assert (out.dtype, str(out.device)) == (torch.bfloat16, group.device)

    batch = group.dispatch(x, ids, alignment=8, wait=False).wait()
    y = group.empty(batch.rows.shape, torch.bfloat16).copy_(run_experts(group, batch))
    unfolded = group.combine(y, batch, weights, bias=x, wait=False).wait()
    group.close()
    gc.collect()
    assert_array_equal(host(out), wanted)
    assert_array_equal(host(unfolded), wanted + host(x))


def in_place(group):
    x, ids, weights = tensors(group, group.rank)
    batch = group.dispatch(x, ids, weights)
    y = group.in_place(batch.rows.shape, offset=32, kind="torch").copy_(run_experts(group, batch))
    out = group.combine(y, batch, in_place=True)
    kept = y.clone()
    group.close()
    gc.collect()
    assert_array_equal(host(out), expected(*inputs(group.rank)))
    assert torch.equal(y, kept)


def fp8(group):
    x, ids, _ = tensors(group, 0)  # The same on each rank.
    options = dict(layout="by_expert_padded", capacity=RANKS * TOKENS, scale_order="column_major")
    batch = group.dispatch(x, ids, quantise="fp8", **options)
    assert batch.rows.dtype == torch.float8_e4m3fn
    assert batch.scales.stride() == (5 * RANKS * TOKENS, 1, RANKS * TOKENS)
    for local, n in enumerate(batch.counts.tolist()):
        restored = host(batch.rows[local, :n]) * host(batch.scales[local, :n]).repeat(128, axis=1)
        tokens = batch.sources[local, :n].cpu().numpy() % TOKENS
        assert_allclose(restored, host(x)[tokens], rtol=1 / 16)

    scales = torch.arange(5.0 * TOKENS, device=group.device).view(5, TOKENS).T
    batch = group.dispatch(x.to(torch.float8_e4m3fn), ids, scales=scales, layout="by_token")
    tokens = batch.sources.cpu().numpy() % TOKENS
    assert_array_equal(host(batch.rows), host(x)[tokens])
    assert_array_equal(host(batch.scales), host(scales)[tokens])


def bad_tensors(group):
    x, ids, weights = tensors(group, 0)
    elsewhere = "meta" if group.device == "cpu" else "cpu"
    with refused_by(group, f"ids is on {elsewhere}"):
        group.dispatch(x, ids.to(elsewhere))
    with refused_by(group, "x has dtype float16, but must be bfloat16"):
        group.dispatch(x.half(), ids)
    with refused_by(group, "weights has dtype bfloat16"):
        group.dispatch(x, ids, weights.bfloat16())
    batch = group.dispatch(x[:0], ids[:0], weights[:0])
    assert group.combine(batch.rows, batch).shape == (0, HIDDEN)


def unusual_tensors(group):
    x, ids, weights = tensors(group, 0)
    wanted = identity(*inputs(0))
    for same in (torch.nn.Parameter(x), torch._neg_view(-x)):
        batch = group.dispatch(same, ids, weights)
        assert_array_equal(host(group.combine(batch.rows, batch)), wanted)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch calls these prototypes.
        refused = x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor(list(x))
    for tensor in refused:
        with refused_by(group, "x is a sparse or nested tensor"):
            group.dispatch(tensor, ids, weights)
        with refused_by(group, "out is a sparse or nested tensor"):
            group.combine(batch.rows, batch, out=tensor)
    with refused_by(group, "out overlaps y"):
        group.combine(batch.rows, batch, out=batch.rows[1 : 1 + TOKENS])
    assert group.all_reduce(x[0, 0]) == RANKS * x[0, 0]


def inference_mode(group):
    x, ids, weights = tensors(group, 0)
    outside = group.dispatch(x, ids, weights, layout="by_token")
    with torch.inference_mode():
        inside = group.dispatch(x, ids, weights, layout="by_token")
        out = group.combine(inside.rows * inside.weights.sum(1, True).bfloat16(), inside)
        first_read_here = outside.weights
    assert_array_equal(host(out), identity(*inputs(0)))
    assert torch.equal(inside.ids, outside.ids) and inside.ids.dtype == torch.int64
    assert torch.equal(first_read_here.mul_(2), 2 * inside.weights)


def collectives(group):
    x, mine, theirs = (
        tensors(group, group.rank)[0],
        inputs(group.rank)[0],
        inputs(1 - group.rank)[0],
    )
    received = torch.zeros(x.T.shape, dtype=x.dtype, device=x.device)
    group.barrier()
    total, largest = group.all_reduce(x), x.half()
    group.all_reduce(largest, "max", out=largest)
    group.exchange([(1 - group.rank, x.T)], [(1 - group.rank, received)])
    group.wait()
    assert (total.dtype, str(total.device)) == (torch.bfloat16, group.device)
    assert_array_equal(host(total), mine + theirs)
    assert_array_equal(host(largest), np.maximum(mine, theirs))
    assert_array_equal(host(received), theirs.T)


def graph_replay(group):
    x, ids, weights = tensors(group, 0)

    def step():
        batch = group.dispatch(x, ids, weights, capacity=RANKS * TOKENS * TOP_K)
        return group.combine(batch.rows * 2, batch)

    step()
    group.wait()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with refused_by(group, "capacity is needed"):
            group.dispatch(x, ids, weights)
        out = step()
    for seed in range(1 + group.rank, 9, RANKS):
        for static, new in zip((x, ids, weights), tensors(group, seed), strict=True):
            static.copy_(new)
        graph.replay()
        eager = step()
        group.wait()
        assert_array_equal(host(out), 2 * identity(*inputs(seed)), "replayed")
        assert_array_equal(host(eager), 2 * identity(*inputs(seed)), "eager")


def captured_layers(group):
    x, ids, weights = tensors(group, 0)
    weights = torch.ones_like(weights) / (ids >= 0).sum(1, True).clamp(min=1)

    def layers(x):
        for _ in range(10):
            batch = group.dispatch(x, ids, weights, capacity=RANKS * TOKENS * TOP_K)
            x = group.combine(-batch.rows, batch)
        return x

    layers(x)
    group.wait()
    graphs, outs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            outs.append(layers(x))
        assert len(group._context.handles) == 1
    for graph in (*graphs, *graphs):
        graph.replay()
        outs.append(layers(x))
    group.wait()
    for out in outs:
        assert torch.equal(out, x * (ids >= 0).any(1, True))


def other_streams(group):
    data = tensors(group, group.rank)
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    first.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(first):
        pending = group.dispatch(*data, capacity=RANKS * TOKENS * TOP_K, wait=False)
    with torch.cuda.stream(second):
        batch = pending.wait()
        out = group.combine(batch.rows, batch)
    group.close()  # Nothing else waits for `second`.
    assert_array_equal(host(out), identity(*inputs(group.rank)))


def bad_ids(group):
    x, ids, weights = tensors(group, 0)
    given = ids.clone()

    def step():
        batch = group.dispatch(x, given, weights, capacity=RANKS * TOKENS * TOP_K)
        return group.combine(batch.rows, batch)

    step()
    group.wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    given[3, 0] = 77
    graph.replay()
    wanted = identity(*inputs(0))
    assert_array_equal(host(out), np.where(np.arange(TOKENS)[:, None] == 3, np.nan, wanted))
    given.copy_(ids)
    with refused_by(group, "earlier operation", 77):
        step()
    assert_array_equal(host(step()), wanted)
    given[3, 0] = 77
    graph.replay()
    with pytest.raises(expertd.InvalidError):
        group.close()


def collects_behind_other_work(group):
    """Each publish would otherwise take every SM, and wait for a collect that can get none."""
    data, busy = tensors(group, group.rank), torch.cuda.Stream()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(10**8)
    for _ in range(3):
        pending = group.dispatch(*data, capacity=RANKS * TOKENS * TOP_K, wait=False)
        with torch.cuda.stream(busy):
            batch = pending.wait()
    with torch.cuda.stream(busy):
        out = group.combine(batch.rows, batch)
        group.wait()
        assert_array_equal(host(out), identity(*inputs(group.rank)))


@pytest.mark.gpu
def test_no_order_of_streams_deadlocks_a_rank_that_has_every_sm(daemon):
    with join(daemon.socket, dtype="bfloat16", device="cuda", timeout=20) as group:
        collects_behind_other_work(group)


ANYWHERE = [layer, in_place, fp8, bad_tensors, unusual_tensors, inference_mode, collectives]


@pytest.mark.parametrize("work", ANYWHERE)
def test_tensors_on_the_cpu(daemon, work):
    on_each_rank(daemon.socket, work, dtype=torch.bfloat16, device=torch.device("cpu"), **AREA)


def test_empty_gives_daemon_owned_tensors_on_the_cpu(daemon):
    with join(daemon.socket, dtype="bfloat16") as group:
        assert in_daemon_memory(group.empty(8, kind="torch").data_ptr())
        assert isinstance(group.empty(8, "float32"), np.ndarray)


@pytest.mark.parametrize("work", [layer, in_place, fp8, inference_mode])
def test_a_torch_without_the_private_allocators_will_do(daemon, monkeypatch, work):
    for name in ("_empty_strided_cpu", "_reinterpret_tensor"):
        monkeypatch.delattr(torch._C._dynamo.guards, name)
    on_each_rank(daemon.socket, work, dtype=torch.bfloat16, **AREA)


def test_tensors_and_numpy_arrays_may_share_a_call(daemon):
    x, ids, weights = inputs(0)
    with join(daemon.socket) as group:
        batch = group.dispatch(torch.from_numpy(x), ids, weights)
        assert torch.is_tensor(batch.counts)
        out = group.combine(batch.rows.numpy(), batch, bias=torch.from_numpy(x))
    assert_array_equal(out, identity(x, ids, weights) + x)
    assert isinstance(out, np.ndarray)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_host_time_benchmark_reports_every_layout(device):
    flags = f"--device {device} --hidden 256 --experts 8 --pairs 2 --profile".split()
    command = [sys.executable, ROOT / "tests/baselines/host_time.py", *flags]
    lines = subprocess.check_output(command, text=True).splitlines()
    for layout in ("by_expert", "by_expert_padded", "by_token"):
        labels = {line.split()[1] for line in lines if line.startswith(f"{layout} ")}
        assert labels >= {"plain", "fp8", "prequantised", "dispatch", "combine"}


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        yield pool


def gpu_rank(work, socket, rank, executor):
    try:
        with join(
            socket, rank, RANKS, dtype="bfloat16", device="cuda", executor=executor, **AREA
        ) as group:
            assert group.executor == executor
            work(group)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from failure


@pytest.mark.gpu
@pytest.mark.parametrize("executor", ["inline", "daemon"])
@pytest.mark.parametrize(
    "work",
    [*ANYWHERE, graph_replay, captured_layers, other_streams, bad_ids],
)
def test_tensors_on_a_gpu(daemon, processes, work, executor):
    jobs = [processes.submit(gpu_rank, work, daemon.socket, r, executor) for r in range(RANKS)]
    try:
        results_of(jobs)
    finally:
        print(daemon.log())
