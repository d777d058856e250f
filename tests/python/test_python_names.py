"""The stem that a model gives the names of its groups."""

import pytest

from expertd._names import stem


@pytest.mark.parametrize(
    "model, expected",
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "granite-3.1-1b-a400m-instruct"),
        ("/models/Qwen3-30B-A3B/", "Qwen3-30B-A3B"),
        ("/models/mixtral/.", "mixtral"),
        ("/cache/hub/models--Qwen--Qwen3-30B-A3B/snapshots/ad44e777/", "Qwen3-30B-A3B"),
        ("hub/models--gpt2/snapshots/607a30d7", "gpt2"),
        ("--my model\n(new)\x85\udcff", "my-model-new"),
        ("模" * 30, "模" * 13),
        ("x" * 200, "x" * 39),
        ("", "model"),
        ("../", "model"),
    ],
)
def test_a_stem_is_the_short_printable_end_of_a_name_or_path(model, expected):
    assert stem(model) == expected
