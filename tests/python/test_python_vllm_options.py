"""The value of "expertd" in vLLM's --additional-config, which is read without vLLM."""

import subprocess
import sys

import pytest

import expertd
from expertd.vllm._options import Options, options_of


@pytest.mark.parametrize("config", [{}, {"other": {}}, {"expertd": False}, None, object()])
def test_the_plug_in_is_off_unless_asked_for(config):
    assert options_of(config) is None


@pytest.mark.parametrize("value", [{}, True, None, {"socket": None}])
def test_a_bare_key_gives_the_defaults(value):
    assert options_of({"expertd": value}) == Options(None, "normal", None, "standard")


def test_words_are_taken_in_any_case():
    given = {"socket": "/a b", "priority": "High", "format": " BATCHED"}
    assert options_of({"expertd": given}) == Options("/a b", "high", None, "batched")
    for typed, meant in (True, True), ("Off", False), (0, False), ("auto", None):
        options = options_of({"expertd": {"node_folding": typed, "quantise_combine": "FP8"}})
        assert options == Options(node_folding=meant, quantise_combine="fp8")


@pytest.mark.parametrize(
    "typed", [1 << 30, float(1 << 30), "1073741824", "1G", "1gb", "1Gi", " 1 GiB ", "1024.0MiB"]
)
def test_a_budget_is_taken_as_people_type_it(typed):
    assert options_of({"expertd": {"memory_budget": typed}}).memory_budget == 1 << 30


@pytest.mark.parametrize(
    "value, cause",
    [
        ("yes", "expertd is 'yes', but must be an object"),
        ({"node_folding": "often"}, "expertd.node_folding is 'often', but must be true, false or"),
        ({"quantise_combine": "fp4"}, "expertd.quantise_combine is 'fp4', but must be one of fp8"),
        ({"sokcet": "/a"}, "no option 'sokcet'"),
        ({"pool": 5}, "expertd.pool is 5"),
        ({"model_id": "m"}, "expertd.model_id goes only with expertd.pool"),
        ({"pool": "p", "format": "batched"}, "expertd.format goes only without expertd.pool"),
        ({"socket": 5}, "expertd.socket is 5"),
        ({"priority": 1}, "expertd.priority is 1, but must be one of low, normal, high"),
        ({"format": "padded"}, "must be one of standard, batched"),
        ({"memory_budget": "1,5G"}, "expertd.memory_budget is '1,5G', but must be a size"),
        ({"memory_budget": 0}, "expertd.memory_budget is 0"),
        ({"memory_budget": 0.5}, "expertd.memory_budget is 0.5"),
        ({"memory_budget": True}, "expertd.memory_budget is True"),
    ],
)
def test_a_bad_value_is_named(value, cause):
    with pytest.raises(expertd.InvalidError, match=cause):
        options_of({"expertd": value})


@pytest.mark.parametrize("arguments, status", [(["--help"], 0), ([], 2), (["bench"], 2)])
def test_the_launcher_gives_its_usage(arguments, status):
    command = sys.executable, "-m", "expertd.vllm", *arguments
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status
    assert "python -m expertd.vllm serve MODEL -dp N" in result.stdout + result.stderr
