"""The quantised formats and the orders of their scales."""

import numpy as np
import pytest

from harness.formats import awkward_values, dequantise
from harness.operations import Dispatch
from harness.rank import refused_by
from harness.reference import DTYPES, LAYOUTS, QUANTISED, SCALE_ORDERS, Output, Shape

ONE_NODE = pytest.mark.parametrize("topology", ["1node"], indirect=True)


@ONE_NODE
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [1, 31, 544, 1063, 4640, 12800])  # Lines take multiples of 32.
def test_special_values_and_short_blocks_have_the_bits_of_the_definition(team, dtype, hidden):
    def body(me):
        group = me.join(Shape(2, 4, 2, hidden, 12, dtype))
        for seed, format in enumerate(QUANTISED):
            traffic = group.traffic(seed, tokens=(12, 3), format=format, values=awkward_values)
            Dispatch(group, traffic).run().verify()

    team(2).run(body)


@ONE_NODE
def test_a_value_that_is_not_finite_is_still_seen_after_dequantising(team):
    def values(rng, size):
        rows = rng.standard_normal(size)
        rows[:3, 70] = np.nan, np.inf, -np.inf
        return rows

    def body(me):
        group = me.join(Shape(1, 1, 1, 256, 4))
        for format in QUANTISED:
            traffic = group.traffic(tokens=4, empty=0, format=format, values=values)
            got = Dispatch(group, traffic).run().verify()
            rows = dequantise(got["rows"], got["scales"], format, 256, traffic.global_scale)
            assert np.isnan(rows[:3, 70]).all(), format
            given, most = traffic.rows(0)[3].astype(float), 0.25 if "fp4" in format else 1 / 16
            assert (abs(rows[3] - given) <= most * abs(given).max()).all(), format

    team(1).run(body)


@pytest.mark.parametrize("order", SCALE_ORDERS)
def test_scales_keep_their_order_past_a_tile_of_rows(team, order):
    def body(me):
        group = me.join(Shape(2, 4, 3, 160, 150))
        for seed, format in enumerate((*QUANTISED, "prequantised")):
            outputs = [Output(LAYOUTS[(seed + r) % 3], spare=r, scale_order=order) for r in (0, 1)]
            tokens = 150, 5 if seed % 2 else 140
            traffic = group.traffic(
                seed, tokens=tokens, format=format, given_words=3, outputs=outputs
            )
            memory = ("daemon", "ordinary")[seed // 3 % 2]
            Dispatch(group, traffic, memory).run().verify()

    team(2).run(body)


@ONE_NODE
def test_a_global_scale_goes_with_nvfp4_and_a_bad_one_gives_nan(team):
    def body(me):
        group = me.join(Shape(1, 1, 1, 64, 2))
        dispatch = Dispatch(group, group.traffic(tokens=2, empty=0, format="nvfp4"))
        for bad in (0, -1, np.inf, np.nan):
            dispatch.inputs["global_scale"].write([bad])
            assert (dispatch.run().result()["scales"] == 0x7F7F7F7F).all(), bad
        address, dispatch.input.global_scale = dispatch.input.global_scale, None
        with refused_by(group, "global_scale is NULL"):
            dispatch.run()
        dispatch = Dispatch(group, dispatch.traffic.but(format="fp8"))
        dispatch.input.global_scale = address
        with refused_by(group, "global_scale goes with the nvfp4 format"):
            dispatch.run()

    team(1).run(body)
