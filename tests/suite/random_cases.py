"""Shapes, routings and outputs that are drawn from a seeded generator."""

from dataclasses import replace

from harness.reference import (
    DTYPES,
    FORMATS,
    LAYOUTS,
    SCALE_ORDERS,
    Output,
    Shape,
    Traffic,
    ceil_div,
)

ELEMENTS = 1_500_000  # In all the rows of one dispatch, which bounds the reference's time.


def pick(rng, *values):
    return values[rng.integers(len(values))]


def random_shape(rng):
    ranks = pick(rng, 1, 2, 2, 2, 3, 3, 4, 5)
    experts = pick(rng, 1, 3, 16, 64, int(rng.integers(1, 300)), int(rng.integers(300, 4097)), 4096)
    top_k = pick(rng, 1, 2, 8, 32, int(rng.integers(1, 9)), int(rng.integers(1, 33)))
    step, most = pick(rng, (1, 40), (1, 1500), (8, 16), (8, 896), (128, 8), (128, 56), (512, 14))
    hidden = step * int(rng.integers(1, most + 1))
    tokens = min(pick(rng, 1, 9, 130, 700, 3000, 3000), ELEMENTS // (ranks * top_k * hidden) + 2)
    hosts = rng.choice(ranks, rng.integers(1, ranks + 1), replace=False)
    placement = pick(rng, None, tuple(rng.choice(hosts, experts).tolist()))
    dtype, depth, folded_only = pick(rng, *DTYPES), int(rng.integers(1, 9)), pick(rng, 0, 0, 0, 1)
    return Shape(ranks, experts, top_k, hidden, tokens, dtype, placement, depth, folded_only)


def small_shape(rng):
    """One that can have lines, up to a few tokens past their limit."""
    shape = random_shape(rng)
    experts, tokens = min(shape.experts, 1024), pick(rng, 1, 4, 9, 20, 70)
    hidden = pick(rng, 16, 48, 256, 528, 1040, 2048, 7168 if tokens < 10 else 128)
    placement = shape.placement and shape.placement[:experts]
    return replace(shape, experts=experts, hidden=hidden, max_tokens=tokens, placement=placement)


def with_random_rows_and_outputs(rng, traffic):
    shape = traffic.shape
    outputs = []
    for rank in range(shape.ranks):
        layout = pick(rng, *LAYOUTS[: 3 if traffic.weighted else 2])
        alignment = pick(rng, 0, 1, 3, 8, 128) if layout == "by_expert" else 0
        spare, order = pick(rng, 0, 0, 1, 5), pick(rng, *SCALE_ORDERS)
        output = Output(layout, None, spare, alignment, order, pick(rng, "int32", "int64"))
        if traffic.but(outputs=(output,)).arrivals(rank).rows * shape.hidden > 2 * ELEMENTS:
            output = Output()
        outputs.append(output)
    return traffic.but(
        seed=int(rng.integers(2**31)),
        format=pick(rng, "plain", "plain", *FORMATS),
        given_words=int(rng.integers(1, min(ceil_div(shape.hidden, 4), 100) + 1)),
        outputs=tuple(outputs),
    )


def random_traffic(rng, shape):
    most = shape.max_tokens
    traffic = Traffic.random(
        shape,
        int(rng.integers(2**31)),
        tokens=[
            pick(rng, 0, most, most, *rng.integers(most + 1, size=3)) for _ in range(shape.ranks)
        ],
        empty=pick(rng, 0, 0, 0.1, 0.7),
        pool=pick(rng, None, None, rng.choice(shape.experts, 3)),
        weighted=bool(shape.folded_only and not shape.folded_nodes) or pick(rng, True, False),
    )
    return with_random_rows_and_outputs(rng, traffic)


def random_options(rng, shape, nodes):
    """Gives the shape of the calls, and fields of xpd_config_t. `nodes` has each rank's."""
    fields = {"on_failure": pick(rng, 0, 0, 1), "in_place_bytes": pick(rng, 0, 0, 64 << 20)}
    if pick(rng, True, False, False):
        shape = replace(shape, folded_only=1, folded_nodes=nodes)
    if pick(rng, True, False):  # The rings hold a few of its tokens, on any device.
        tokens = ceil_div(shape.max_tokens, pick(rng, 1, 2, 3, 7))
        fields |= {"memory_budget": 1 << 40, "max_tokens": tokens + 3}
    if shape.placement is None and pick(rng, True, False, False):
        fields |= {"experts": min(shape.experts + 5, 4096), "top_k": min(shape.top_k + 1, 32)}
        fields |= {"dtype": 2}
    # Room for side data.
    return shape, fields | pick(rng, {}, {"hidden": 2 * shape.hidden + 256})
