"""Calls that are large for their SMs, so that readers take rows while the rest are written."""

import pytest

from harness.operations import Combine, Dispatch
from harness.rank import fails
from harness.reference import Output, Shape

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("target", ["cuda-inline"]),
    pytest.mark.parametrize("topology", ["1node"], indirect=True),
]


@pytest.mark.parametrize(
    ("tokens", "sms"),
    [((700, 700, 700), (2, 2, 2)), ((700, 650, 31), (1, 5, 3)), ((2, 700, 0), (4, 1, 2))],
    ids=["even", "uneven", "beside_lines"],
)
@pytest.mark.parametrize("options", [{}, {"memory_budget": 1 << 40}], ids=["plain", "budget"])
def test_rows_and_sums_are_whole_however_the_ranks_keep_pace(team, tokens, sms, options):
    def body(me):
        group = me.join(Shape(3, 6, 3, 512, 700), sms=sms[me.rank], hidden=1024, **options)
        for seed, (layout, format, unfolded, extra) in enumerate(
            [
                ("by_token", "prequantised", False, 3),
                ("by_expert", "fp8", True, 0),
                ("by_expert", "plain", False, 0),
            ]
        ):
            traffic = group.traffic(seed, tokens=tokens, weighted=not unfolded, format=format)
            dispatch = Dispatch(group, traffic.but(outputs=(Output(layout),), extra_bytes=extra))
            combine = Combine(dispatch, unfolded, biases=seed, extra=extra)
            if seed == me.rank:
                dispatch.publish().verify_counts().collect()
                combine.publish().collect()
            else:
                dispatch.run()
                combine.run()
            dispatch.verify()
            combine.verify()

    team(3).run(body)


def test_a_reader_in_chunks_takes_the_waves_of_one_that_is_not(team):
    def body(me):
        options = {"memory_budget": 1 << 40, "max_tokens": 400, "sms": (1, 3)[me.rank]}
        group = me.join(Shape(2, 4, 2, 512, 900), **options)
        group.round(group.traffic(tokens=(390, 900), empty=0))

    team(2).run(body)


def test_sums_made_early_do_not_outlast_a_mismatch(team):
    def body(me):
        group = me.join(Shape(2, 4, 2, 512, 700), sms=1)
        traffics = [group.traffic(seed, tokens=700, empty=0) for seed in range(2)]
        dispatches = [Dispatch(group, traffic).run() for traffic in traffics]
        combine = Combine(dispatches[me.rank])
        with fails("mismatch"):
            combine.run()
            group.wait()
        assert (combine.result()["combined rows"].view("uint8") == 0xFF).all()

    team(2).run(body)
