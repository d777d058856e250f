"""Operations captured in CUDA graphs."""

import numpy as np
import pytest

from harness.arrays import Array, assert_same_bits, read
from harness.rank import refused_by
from harness.reference import Output, Shape
from harness.targets import gpu_only

pytestmark = gpu_only


class CapturedRound:
    """Traffic that it replays must have the same outputs and as many tokens on this rank."""

    def __init__(self, me, traffic, halves=False, release=False, **fields):
        self.dispatch, self.combine = me.group.prepare(traffic, **fields)
        me.group.wait()
        with me.device.capture() as self.launch:
            for operation in (self.dispatch, self.combine):
                if halves:
                    operation.publish().collect()
                else:
                    operation.run()
            if release:
                self.dispatch.release()

    def replay(self, traffic):
        self.dispatch.load(traffic)
        self.combine.load()
        self.launch()
        return self.dispatch.verify() | self.combine.verify()


def fixed_size(group, seed, **fields):
    outputs = Output("by_expert_padded", 64), Output("by_expert", 128)
    return group.traffic(seed, outputs=outputs, **fields)


def test_replays_match_eager_calls_as_rows_and_routing_change(team):
    def body(me):
        group = me.join()
        inputs = [
            fixed_size(group, seed, empty=1 if seed % 4 == 3 else 0.1, identity=True)
            for seed in range(13)
        ]
        eager = [group.round(traffic) for traffic in inputs]
        graph = CapturedRound(me, inputs[0])
        for i in range(100):
            for name, got in graph.replay(inputs[i % 13]).items():
                assert_same_bits(name, got, eager[i % 13][name])

    team().run(body, timeout=180)  # On the direct path, six processes have the GPU by turns.


@pytest.mark.sanitize
@pytest.mark.parametrize("depth", [1, 3])
def test_halves_replay_back_to_back(team, depth):
    def body(me):
        group = me.join(Shape(2, depth=depth))
        fields = {"format": "fp8", "weighted": False}
        memory = ("daemon", "ordinary")[me.rank]
        graph = CapturedRound(
            me, fixed_size(group, 0, **fields), halves=True, unfolded=True, biases=1, memory=memory
        )
        for seed in range(2):
            graph.launch()
            graph.replay(fixed_size(group, seed, **fields))

    team(2).run(body)


def test_graphs_of_several_sizes_mix_with_eager_rounds(team):
    def body(me):
        group, rng, sizes = me.join(), np.random.default_rng(0), (1, 2, 4, 8)
        graphs = {size: CapturedRound(me, fixed_size(group, 0, tokens=size)) for size in sizes}
        for seed in range(20):
            tokens, eager = rng.choice(sizes, 4), rng.random(4) < 0.3
            traffic = fixed_size(group, seed, tokens=tokens)
            if eager[me.rank] or seed % 5 == 4:
                group.round(traffic)
            else:
                graphs[tokens[me.rank]].replay(traffic)

    team().run(body)


@pytest.mark.sanitize
def test_a_handle_released_inside_the_capture_keeps_its_memory(team):
    def body(me):
        group = me.join(Shape(2))
        graph = CapturedRound(me, fixed_size(group, 0), release=True)
        for size in (4096, 4 << 20):
            me.device.free(me.device.allocate(size))
            group.free(group.alloc(size))
        bystanders = {
            f"{size} bytes of {memory} memory": Array(group, 0, np.uint8, memory, guard=size // 2)
            for memory in ("daemon", "ordinary")
            for size in (4096, 4 << 20)
        }
        for array in bystanders.values():
            array.poison()
        # The replay would overwrite this routing if it had been given the released memory.
        dispatch, combine = group.prepare(1)
        dispatch.run()
        graph.replay(fixed_size(group, 2))
        combine.run().verify()
        read(me.device, bystanders)

    team(2).run(body)


def test_self_contained_graphs_share_their_handles_and_stay_right(team):
    def body(me):
        group = me.join(Shape(2), self_contained_graphs=1)
        graphs, places = [], set()
        for seed in range(24):
            group.round(seed)  # As an engine warms up before each capture.
            graphs.append(CapturedRound(me, fixed_size(group, 0), halves=seed % 2, release=True))
            places.add(graphs[-1].dispatch.handle.value % 65536)  # XPD_MAX_HANDLES
        assert len(places) <= 8
        dispatch, combine = group.prepare(1)
        dispatch.run()
        for seed, graph in enumerate(reversed(graphs)):
            graph.replay(fixed_size(group, seed))
        combine.run().verify()

    team(2).run(body, timeout=120)


def test_a_self_contained_graph_lends_its_dispatch_to_no_other_call(team):
    def body(me):
        group = me.join(Shape(1), self_contained_graphs=1)
        dispatch, combine = group.prepare(fixed_size(group, 0))
        group.wait()
        with me.device.capture():
            dispatch.run()
        with refused_by(combine.group, "self_contained_graphs"):
            combine.run()
        with me.device.capture(), refused_by(combine.group, "self_contained_graphs"):
            combine.run()

    team(1).run(body)
