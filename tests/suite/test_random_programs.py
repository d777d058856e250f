"""Seeded random shapes, options, routings and ways of calling, against the reference."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from random_cases import (
    pick,
    random_options,
    random_shape,
    random_traffic,
    small_shape,
    with_random_rows_and_outputs,
)

from harness.cluster import Topology
from harness.operations import Combine, Dispatch

pytestmark = pytest.mark.three_gpu_nodes

SEEDS = int(os.environ.get("EXPERTD_TEST_SEEDS", 48))


def run_in_order(me, rng, operations):
    """Each rank chooses for itself which operations to split, and how many to have in flight."""
    halves = []

    def collect():
        while halves:
            if isinstance(halves[0], Dispatch) and pick(rng, True, False):
                halves[0].verify_counts()
            halves.pop(0).collect(pick(rng, None, None, me.device.other_stream))

    for operation in operations:
        if is_in_place(operation) or pick(rng, True, False):
            collect()
            operation.run()
        else:
            if halves and sends_weights(halves[-1]):
                collect()
            halves.append(operation.publish())
    collect()
    me.group.wait(me.device.other_stream)
    for operation in operations:
        operation.verify()


def sends_weights(operation):
    return (
        isinstance(operation, Combine)
        and operation.unfolded
        and operation.traffic.shape.folded_nodes
    )


def is_in_place(operation):
    return (operation.input if isinstance(operation, Combine) else operation.output).in_place


def run_in_any_order(me, rng, operations):
    """Each rank chooses for itself which operations to split, and how to collect those."""
    halves = []
    for operation in operations:
        if is_in_place(operation) or pick(rng, True, False):
            operation.run()
        else:
            halves.append(operation.publish())
    rng.shuffle(halves)
    with ThreadPoolExecutor(8) as threads:
        collects = []
        for operation in halves:
            if isinstance(operation, Dispatch) and pick(rng, True, False):
                operation.verify_counts()
            stream = pick(rng, None, None, me.device.other_stream)
            if pick(rng, True, False, False):
                collects.append(threads.submit(operation.collect, stream))
            else:
                operation.collect(stream)
        for collect in collects:
            collect.result()
    me.group.wait(me.device.other_stream)
    for operation in operations:
        operation.verify()


def run_program(team, topology, seed, draw_shape):
    def program(me):
        shared, own = np.random.default_rng(seed), np.random.default_rng([seed, 1 + me.rank])
        shape, fields = draw_shape(shared), {}
        if seed % 3:
            shape, fields = random_options(np.random.default_rng([seed, 99]), shape, nodes)
        if "--gpu-path" in topology.flags:  # Masks need the host path.
            fields.pop("on_failure", None)
        group = me.join(shape, sms=pick(shared, 0, 0, 1, 2, 7) if me.on_gpu else 0, **fields)
        in_order = shape.folded_nodes or "memory_budget" in fields
        run_in_flight = run_in_order if in_order else run_in_any_order
        side, places = np.random.default_rng([seed, 98]), np.random.default_rng([seed, 97])

        def dispatch(traffic, repeat=None):
            if "hidden" in fields:
                traffic = traffic.but(extra_bytes=pick(side, 0, 1, 4, 30, 64))
            in_place = bool(fields.get("in_place_bytes")) and pick(places, traffic.weighted, False)
            if in_place:
                outputs = (
                    replace(each, layout="by_token", alignment=0) for each in traffic.outputs
                )
                traffic = traffic.but(outputs=tuple(outputs))
            tokens, words = traffic.tokens(me.rank), traffic.scale_words
            strides = pick(own, None, (1, tokens + 3), (2 * words + 1, 2))
            id_type, optional = pick(own, "int32", "int64"), pick(own, True, True, True, False)
            barred, all_counts = own.random(2) < 0.2
            options = id_type, strides, repeat, optional, barred, all_counts, in_place
            return Dispatch(group, traffic, None, *options)

        def combine(of):
            unfolded = not of.traffic.weighted and pick(shared, True, True, True, False)
            if shape.folded_nodes:  # All of a dispatch's combines must agree.
                unfolded = not of.traffic.weighted
            in_place = bool(fields.get("in_place_bytes")) and pick(side, True, True, False)
            extra = min(pick(side, 0, 1, 8, 9), shape.hidden) if "hidden" in fields else 0
            return Combine(
                of, unfolded, pick(own, 0, 0, 1, 2), None, in_place, extra, fp8=side.random() < 0.3
            )

        count = shape.depth if shape.max_tokens < 10 and shape.hidden < 1500 else 2
        dispatches = [
            dispatch(random_traffic(shared, shape)) for _ in range(min(count, shape.depth))
        ]
        run_in_flight(me, own, dispatches)
        shared.shuffle(dispatches)
        run_in_flight(me, own, [combine(each) for each in dispatches])

        first = dispatches[0]
        repeat = dispatch(with_random_rows_and_outputs(shared, first.traffic), repeat=first)
        run_in_flight(me, own, [repeat] + [combine(each) for each in dispatches[1:2]])
        assert repeat.handle.value == first.handle.value
        run_in_flight(me, own, [combine(repeat)])

    ranks = team(draw_shape(np.random.default_rng(seed)).ranks)
    nodes = tuple(map(ranks.sockets.index, ranks.sockets))
    ranks.run(program)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_program(team, topology, seed):
    run_program(team, topology, seed, random_shape)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda-inline"])
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize(
    "topology",
    [Topology(1, ("--line-bytes", size)) for size in ("1GiB", "16KiB")],
    ids=["1node_lines", "1node_mixed"],
)
def test_random_small_program(team, topology, seed):
    """With the lower crossover, ranks mostly differ in whether they send lines."""
    run_program(team, topology, seed, small_shape)
