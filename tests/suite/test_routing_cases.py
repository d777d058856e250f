"""Routings and shapes that have broken similar libraries."""

import time

import numpy as np
import pytest

from harness.arrays import assert_same_bits
from harness.operations import Combine, Dispatch
from harness.rank import fails, refused_by
from harness.reference import LAYOUTS, Output, Shape


def assert_same_results(got, expected):
    assert got.keys() == expected.keys()
    for name in got:
        assert_same_bits(name, got[name], expected[name])


@pytest.mark.sanitize
def test_empty_ranks_pass_null_and_still_serve_their_experts(team):
    def body(me):
        group = me.join()
        traffic = group.traffic(tokens=(1, 0, 0, 0), empty=0)
        traffic.ids[0][0] = 1, 5, 9, 13
        assert group.round(traffic)["counts"].tolist() == [0, 1, 0, 0]
        assert not group.round(group.traffic(tokens=0))["counts"].any()
        group.round(group.traffic(tokens=0, weighted=False, format="fp8"), unfolded=True)

    team().run(body)


@pytest.mark.parametrize("unfolded", [False, True], ids=["folded", "unfolded"])
def test_every_choice_of_every_token_names_one_expert(team, unfolded):
    def body(me):
        group = me.join()
        traffic = group.traffic(tokens=128, empty=0, pool=[0], weighted=not unfolded)
        for weights in traffic.weights:
            weights[:] = 0.1, 0.2, 0.3, 0.4
        return group.round(traffic, unfolded=unfolded)["counts"].tolist()

    assert team().run(body) == [[2048, 0, 0, 0]] + [[0] * 4] * 3


def test_weights_and_rows_of_empty_choices_are_never_used(team):
    def body(me):
        group = me.join()
        for unfolded, layout in [(False, "by_expert"), (True, "by_expert"), (False, "by_token")]:
            traffic = group.traffic(weighted=not unfolded, outputs=[Output(layout)])
            traffic.ids[0][0], traffic.weights[0][0] = (3, -1, 9, -1), (0.5, np.nan, 0.25, np.inf)
            traffic.ids[1][:], traffic.weights[1][:], traffic.rows(1)[:] = -1, np.nan, np.nan
            got = group.round(traffic, unfolded=unfolded)
            assert np.isfinite(got["combined rows"].astype(np.float32)).all()
            assert got["source_counts"][1] == 0
            assert got["combined rows"].view(np.uint16).any() == (me.rank != 1)

    team().run(body)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_round_shows_nothing_of_the_large_one_before(team, layout):
    def body(me):
        group = me.join()
        outputs = [Output(layout, 2048 if layout == "by_expert" else 512)]
        for seed, tokens in enumerate([128, 3]):
            got = group.round(group.traffic(seed, tokens=tokens, outputs=outputs))
        assert got["counts"].sum() <= 4 * 3 * 4
        if layout == "by_token":
            assert (got["ids"][got["source_counts"].sum() :] == -1).all()

    team().run(body)


@pytest.mark.sanitize
def test_an_id_out_of_range_is_reported_and_never_wrapped(team):
    def body(me):
        group = me.join()
        for bad, id_type in [
            (16, "int32"),
            (-2, "int32"),
            (2**31 - 1, "int32"),
            (2**32 + 3, "int64"),
        ]:
            traffic = group.traffic()
            traffic.ids[1][5, 2] = bad if me.on_gpu else -1
            dispatch, combine = group.prepare(traffic, id_type=id_type)
            if me.rank == 1:
                ids = traffic.ids[1].copy()
                ids[5, 2] = bad
                dispatch.inputs["ids"].write(ids)
                with refused_by(group, bad):
                    dispatch.run()
                    group.wait()
            # The host refuses the call, and it is tried again. On a GPU the token is NaN.
            if me.rank != 1 or not me.on_gpu:
                dispatch.load(traffic)
                dispatch.run()
            combine.run()
            dispatch.verify()
            combine.verify()

    team().run(body)


def test_results_do_not_depend_on_timing(team):
    def values(rng, size):
        return rng.choice([-1, 1], size) * 10 ** rng.uniform(-3, 3, size)

    def body(me):
        group, rng = me.join(), np.random.default_rng(me.rank)
        traffic = group.traffic(tokens=64, values=values)
        first = group.round(traffic)
        operations = dispatch, combine = group.prepare(traffic)
        for _ in range(50):
            dispatch.load(traffic)
            combine.load()
            for operation in operations:
                time.sleep(rng.choice([0, 0.0002, 0.003]))
                operation.run()
            group.wait()
            assert_same_results(dispatch.result() | combine.result(), first)
            dispatch.release()

    team().run(body, timeout=60)


def test_each_handle_keeps_its_own_routing(team):
    def body(me):
        group = me.join()
        a, b = (Dispatch(group, group.traffic(seed, tokens=8 + seed)).run() for seed in (1, 2))
        first, second, again = (Combine(dispatch).run() for dispatch in (a, b, a))
        for operation in (a, b, second):
            operation.verify()
        assert_same_results(again.verify(), first.verify())

    team().run(body)


def test_a_released_or_foreign_handle_is_refused_and_sends_nothing(team):
    def body(me):
        other, group = me.join(name=me.name + "-other"), me.join()
        foreign, released = (Dispatch(each, each.traffic()).run() for each in (other, group))
        other.wait()
        released.verify()
        released.release()
        live, combine = group.prepare(1)  # It may well get the released handle's memory.
        live.run()
        for handle in [released.handle.value, foreign.handle.value, 0, 2**64 - 1] * (me.rank == 1):
            released.handle.value = handle
            with refused_by(group, "handle"):
                Combine(released).run()
            if handle:
                with refused_by(group, "handle"):
                    Dispatch(group, released.traffic, repeat=released).run()
                with fails("invalid", "handle"):
                    released.release()
        combine.run().verify()

    team().run(body)


def test_releasing_a_handle_leaves_its_published_combine_alone(team):
    def body(me):
        group = me.join(Shape(2, depth=3))
        (dispatch, combine), (later, _) = group.prepare(1), group.prepare(2)
        dispatch.run()
        combine.publish()
        dispatch.release()
        later.run().verify()
        combine.collect().verify()

    team(2).run(body)


@pytest.mark.parametrize("hidden", [2880, 72])
def test_any_hidden_size_needs_no_padding(team, hidden):
    def body(me):
        group = me.join(Shape(hidden=hidden))
        group.round(memory="daemon")
        group.round(group.traffic(1, format="fp8_ue8m0"), memory="ordinary")

    team().run(body)


def test_eight_ranks_with_896_experts_and_top_16(team):
    def body(me):
        group = me.join(Shape(8, 896, 16, 3584, 4))
        traffic = group.traffic(tokens=4, empty=0)
        for ids in traffic.ids:
            ids[0, :3] = 255, 256, 895
        group.round(traffic)

    team(8).run(body)


def test_int32_and_int64_ids_agree_and_no_other_type_is_taken(team):
    def body(me):
        group = me.join()
        traffic = group.traffic(empty=0.3)
        narrow, wide = (group.round(traffic, id_type=each) for each in ("int32", "int64"))
        assert_same_results(narrow, wide)
        dispatch = Dispatch(group, traffic)
        dispatch.input.id_type = 2
        with fails("invalid", "id_type", 2):
            dispatch.run()

    team().run(body)


def test_float16_keeps_bits_that_bfloat16_cannot_hold(team):
    def body(me):
        group = me.join(Shape(hidden=3072, dtype="float16"))
        traffic = group.traffic(values=lambda _, size: np.full(size, 1 + 2**-10), identity=True)
        for ids, weights in zip(traffic.ids, traffic.weights, strict=True):
            ids[0], weights[0] = (15, -1, -1, -1), 1
        got = group.round(traffic)
        assert (got["rows"].view(np.uint16) == 0x3C01).all()
        assert (got["combined rows"][0].view(np.uint16) == 0x3C01).all()

    team().run(body)


def test_too_many_tokens_are_refused_and_the_retry_completes_the_round(team):
    def body(me):
        group = me.join()
        if me.rank == 1:
            dispatch = Dispatch(group, group.traffic(tokens=(128, 129, 128, 128)))
            dispatch.handle.value = 7
            with refused_by(group, 129, 128):
                dispatch.run()
            assert dispatch.handle.value == 0
        group.round(group.traffic(tokens=128))

    team().run(body)
