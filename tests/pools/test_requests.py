"""What a pool answers, and how its servers batch."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import expertd
from harness.experts import (
    SHAPE,
    answer_next,
    check,
    connect,
    expected,
    make,
    multiply,
    next_batch,
    only_for,
    serve,
    serving,
    until_queued,
    until_serving,
)
from harness.rank import fails


def test_calls_of_any_size_are_answered_exactly(nodes, keep):
    keep(serving(nodes[-1], 0, max_tokens=3))
    keep(serving(nodes[0], 1, max_tokens=64))
    client = keep(connect(nodes[0]))
    for seed, tokens in enumerate((1, 0, 16, 17, 2, 100, 32, 33)):
        check(client, seed, tokens, tag=seed - 3)


def test_long_rows_cross_in_many_pieces(nodes, keep):
    wide = {"hidden": 4096, "max_tokens": 300}
    for shard in range(2):
        keep(serving(nodes[-1], shard, **wide))
    client = keep(connect(nodes[0], **wide))
    for seed, tokens in enumerate((300, 1, 700, 16)):
        check(client, seed, tokens)


def test_clients_go_at_their_own_pace(nodes, keep):
    for shard in (0, 1, 1):
        keep(serving(nodes[-shard], shard))

    def run(number):
        with connect(
            nodes[-(number % 2)], max_tokens=4 + 5 * number, depth=1 + number % 4
        ) as client:
            for step in range(10 * number):
                check(client, 100 * number + step, step % 30, tag=step % 2)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(run, range(6)))


def dequantised(batch):
    rows = batch.rows.view(np.uint8) if batch.scales is not None else batch.rows
    wide = np.resize(rows.astype("f").T, (256, len(rows))).T
    if batch.scales is not None:
        wide = wide + np.ascontiguousarray(batch.scales).view(np.uint8).sum(1, keepdims=True)
    return (wide / 7).astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("answers", [None, "fp8"])
@pytest.mark.parametrize(
    "quantise", [None, "fp8", "fp8_pow2", "fp8_ue8m0", "fp8_per_token", "mxfp8", "mxfp4", "nvfp4"]
)
def test_the_bits_are_those_of_a_group_with_a_rank_for_each_shard(daemon, keep, quantise, answers):
    placement = [0, 1, 2, 2, 1, 0, 0, 0]
    shape = {"experts": 8, "top_k": 3, "hidden": 256, "dtype": "bfloat16", "placement": placement}
    pool = {**shape, "shards": 3, "quantise": quantise, "quantise_answers": answers}
    rng = np.random.default_rng(1)
    x, bias = rng.normal(size=(2, 40, 256)).astype(ml_dtypes.bfloat16)
    call = x, rng.integers(-1, 8, (40, 3)), rng.random((40, 3), np.float32)
    scaled = {"global_scale": 3.0} if quantise == "nvfp4" else {}
    for shard in range(3):
        keep(serving(daemon, shard, lambda _, batch: dequantised(batch), **pool))
    got = keep(connect(daemon, **pool)).run(*call, bias=bias, **scaled)

    def rank(r):
        own = [array[: 0 if r else 40] for array in (*call, bias)]
        with expertd.join("g", rank=r, ranks=3, max_tokens=40, socket=daemon.socket, **shape) as g:
            batch = g.dispatch(*own[:3], quantise=quantise, **scaled)
            out = g.combine(dequantised(batch), batch, bias=own[3], quantise=answers)
            g.barrier()
            return out

    with ThreadPoolExecutor(3) as threads:
        assert got.tobytes() == list(threads.map(rank, range(3)))[0].tobytes()


def test_scales_and_side_data_arrive_with_their_rows(nodes, keep):
    options = {"scales": (2, "float32"), "extra": ((3,), "int16"), "shards": 1}

    def compute(_, batch):
        return batch.rows.astype("f") * batch.scales[:, 1:] + batch.extra[:, 2:]

    keep(serving(nodes[-1], 0, compute, **options))
    x, ids, weights = make(0, 50)
    scales, extra = (
        np.arange(100, dtype="f").reshape(50, 2),
        np.arange(150, dtype="h").reshape(50, 3),
    )
    client = keep(connect(nodes[0], **options))
    out = client.run(x.astype(ml_dtypes.float8_e4m3fn), ids, weights, scales=scales, extra=extra)
    wanted = (x * scales[:, 1:] + extra[:, 2:]) * (weights * (ids >= 0)).sum(1, keepdims=True)
    np.testing.assert_array_equal(out, wanted)
    with fails("invalid", "scales"):
        client.run(x.astype(ml_dtypes.float8_e4m3fn), ids, weights, extra=extra)


@pytest.mark.parametrize(
    ("layout", "alignment"), [("by_expert", 8), ("by_expert_padded", 1), ("by_token", 1)]
)
def test_tokens_that_repeat_an_expert_overflow_no_capacity(daemon, keep, layout, alignment):
    server = keep(serve(daemon, 0, layout=layout, alignment=alignment, max_tokens=5, shards=1))
    x, ids, weights = make(0, 16)
    ids[:] = 2
    pending = keep(connect(daemon, shards=1)).run(x, ids, weights, wait=False)
    with fails("invalid", "capacity"):
        server.take(capacity=server.capacity - 1)
    answered = 0
    while answered < 16:
        batch = server.take(capacity=server.capacity)
        answered += batch.tokens
        summed = batch.weights.sum(1, keepdims=True) if layout == "by_token" else 1
        with np.errstate(all="ignore"):  # Rows that no count covers hold anything.
            server.answer(batch.rows * summed, batch)
    np.testing.assert_array_equal(pending.wait(), x * weights.sum(1, keepdims=True))


def test_halves_are_collected_in_any_order_within_the_depth(nodes, keep):
    for shard in range(2):
        keep(serving(nodes[-1], shard))
    client = keep(connect(nodes[0], depth=3))
    calls = [make(seed, 7) for seed in range(3)]
    pendings = [client.run(*call, wait=False) for call in calls]
    with fails("busy", "depth is 3"):
        check(client)
    for call, pending in reversed(list(zip(calls, pendings, strict=True))):
        np.testing.assert_array_equal(pending.wait(), expected(*call))
    long = make(9, 100)
    pending = client.run(*long, wait=False)
    with fails("busy", "only one in flight"):
        check(client)
    np.testing.assert_array_equal(pending.wait(), expected(*long))
    with pytest.warns(RuntimeWarning, match="dropped"):
        client.run(*long, wait=False)
        check(client)


def test_a_budget_makes_requests_and_batches_smaller(daemon, keep):
    large = {"hidden": 2048, "max_tokens": 4096, "memory_budget": 12 << 20}
    with fails("no_memory", "memory_budget"):
        connect(daemon, **large | {"memory_budget": 1000})
    members = [keep(serving(daemon, shard, **large)) for shard in range(2)]
    members.append(keep(connect(daemon, **large)))
    assert all(8 < member.max_tokens < 400 for member in members)
    check(members[-1], tokens=1000)
    assert sum(members[0].sizes) > 500


def queue_up(daemon, keep, *requests):
    """Each is a client's priority, its tag and its tokens. Token 0 begins with its place."""
    server, pendings = keep(serve(daemon, 0)), []
    server.take()
    for place, (priority, tag, tokens) in enumerate(requests):
        call = only_for(0, tokens, place)
        client = keep(connect(daemon, priority=priority, max_tokens=64))
        pendings.append((client.run(*call, tag=tag, wait=False), expected(*call, tag)))
    until_queued(daemon, len(requests))
    return server, pendings


def places(batch):
    return [int(value) for value in batch.rows[:, 0]]


def test_a_batch_has_one_tag_and_the_oldest_requests_that_fit(daemon, keep):
    tags_and_tokens = (7, 2), (8, 1), (7, 10), (7, 6), (8, 2)
    server, pendings = queue_up(daemon, keep, *(("normal", *each) for each in tags_and_tokens))
    batches = [answer_next(server) for _ in range(3)]
    assert [batch.tag for batch in batches] == [7, 8, 7]
    assert [places(b) for b in batches] == [[0] * 2 + [2] * 10 + [3] * 4, [1, 4, 4], [3, 3]]
    assert all(np.array_equal(pending.wait(), wanted) for pending, wanted in pendings)


def test_a_long_request_takes_turns_with_the_others(daemon, keep):
    server, pendings = queue_up(daemon, keep, ("normal", 0, 40), ("normal", 1, 1))
    assert [answer_next(server).tokens for _ in range(4)] == [16, 1, 16, 8]
    assert all(np.array_equal(pending.wait(), wanted) for pending, wanted in pendings)


def test_a_higher_priority_goes_first(daemon, keep):
    clients = [keep(connect(daemon, priority=priority)) for priority in ("low", "high")]
    pendings = [client.run(*only_for(0), tag=n, wait=False) for n, client in enumerate(clients)]
    server = keep(serve(daemon, 0))  # Both are offered to it at once, the older first.
    assert [answer_next(server).tag for _ in range(2)] == [1, 0]
    assert all(pending.wait().shape == (1, 40) for pending in pendings)


def test_a_server_that_lingers_takes_its_batch_once_that_is_full(daemon, keep):
    server = keep(serve(daemon, 0, linger=1))
    client = keep(connect(daemon))
    first = client.run(*only_for(0, 10), wait=False)
    assert server.take().tokens == 0
    second = client.run(*only_for(0, 6), wait=False)
    assert answer_next(server).tokens == 16
    assert first.wait().any() and second.wait().any()
    lone = client.run(*only_for(0), wait=False)
    assert answer_next(server).tokens == 1 and lone.wait().any()


def test_requests_go_by_distance_and_load(two_nodes, keep):
    near, far = (keep(serve(daemon, 0)) for daemon in two_nodes.daemons)
    near.take(), far.take()
    client = keep(connect(two_nodes[0], patience=100))
    until_serving(two_nodes[0], 2)
    for _ in range(3):
        pending = client.run(*only_for(0), wait=False)
        answer_next(near), pending.wait()
    pendings = [client.run(*only_for(0, value=value), wait=False) for value in (1, 2)]
    assert [places(answer_next(server)) for server in (near, far)] == [[1], [2]]
    assert all(pending.wait().any() for pending in pendings)


def test_a_refused_call_sends_nothing_and_needs_no_retry(daemon, keep):
    server = keep(serving(daemon, 0, shards=1))
    client = keep(connect(daemon, shards=1))
    x, ids, weights = make(0, 40)
    ids[39, 1] = SHAPE["experts"]
    with fails("invalid", "ids[39][1]"):
        client.run(x, ids, weights)
    with fails("invalid", "shape"):
        client.run(x[:, :3], ids, weights)
    with fails("invalid", "overlaps"):
        client.run(x, ids, weights, out=x)
    with fails("invalid", "a pool's client"):
        client._group.barrier()
    assert server.sizes == []
    check(client)


def test_a_server_that_skips_an_answer_is_dropped_and_another_gives_it(daemon, keep):
    careless = keep(serve(daemon, 0))
    call = only_for(0)
    pending = keep(connect(daemon)).run(*call, wait=False)
    batch = next_batch(careless)
    with fails("mismatch", "without answering"):
        careless.take()
    with fails("mismatch"):
        careless.answer(multiply(careless, batch), batch)
    keep(serving(daemon, 0))
    np.testing.assert_array_equal(pending.wait(), expected(*call))
