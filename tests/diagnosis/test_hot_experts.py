"""hot_expert, from crafted reports."""

import numpy as np
import pytest


def test_a_hot_expert_is_named_with_its_rank(craft):
    group = craft().load([20] * 9 + [200] + [20] * 6)
    group.expect({"kind": "hot_expert", "expert": 9, "rank": 2, "label": "pod-2", "rows": 200})
    assert "Expert 9, on rank 2 (node n0, process pod-2), gets 40% of all rows" in group.text()


@pytest.mark.parametrize(
    "rows", [[0] * 16, [1000] * 15 + [1900], [0.5] * 15 + [4], [0] * 15 + [2], [50]]
)
def test_a_mild_skew_or_a_few_rows_make_no_expert_hot(craft, rows):
    craft().load(rows).expect()


@pytest.mark.parametrize("mean", [0.1, 1, 8, 60])
def test_one_fair_batch_makes_no_expert_hot_however_often_it_is_repeated(craft, mean):
    craft().load(np.random.default_rng(0).poisson(mean, 256), dispatches=250).expect()


def test_only_the_hottest_few_are_listed(craft):
    group = craft().load([500 + n for n in range(8)] + [1] * 56)
    group.expect(*({"expert": expert} for expert in (7, 6, 5, 4)))
