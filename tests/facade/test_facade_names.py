"""A buffer's group says whose it is."""

import json
import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from facade_tools import NVL_BYTES, run

from expertd.deep_ep._settings import name_stem
from harness.rank import fails

VARIABLE = "EXPERTD_DEEP_EP_NAME"


def test_a_buffer_is_one_group_with_rank_0s_name_for_it(new_ranks, folder):
    tenant, socket = "t" * 63, str(folder / "s")
    team = new_ranks(2, "cpu", flags=("--tenants", f"name={tenant} socket={socket}"))

    def start(side):
        os.environ["EXPERTD_SOCKET"] = socket
        name = f"/models/granite-{side.rank}-" + "x" * 100
        side.own = side.new_buffer(NVL_BYTES, side.hint(), True, name=name)
        side.normal_round(side.traffic(0, "by_token"), side.own)
        side.low_latency_round(side.padded(0), side.own)

    run(team, start)
    (group,) = team.daemon.groups()[0]
    assert re.fullmatch(rf"{tenant}/granite-0-x+-[0-9a-f]{{8}}", group["name"])
    report = json.loads(team.daemon[0].ctl("stats", "--json").stdout)["nodes"][0]["groups"][0]
    experts = [[each["expert"] for each in member["experts"]] for member in report["members"]]
    assert report["experts"] == 6 and experts == [[0, 1, 2], [3, 4, 5]]


def vllm_with(config):
    return {"vllm.config": SimpleNamespace(get_current_vllm_config=config)}


def test_the_keyword_comes_before_the_variable_and_that_before_the_engine():
    model = SimpleNamespace(served_model_name="Qwen/Qwen3-30B-A3B")
    with mock.patch.dict(sys.modules, vllm_with(lambda: SimpleNamespace(model_config=model))):
        assert name_stem(None) == "Qwen3-30B-A3B"
        with mock.patch.dict(os.environ, {VARIABLE: "canary"}):
            assert (name_stem(None), name_stem("mine")) == ("canary", "mine")


@pytest.mark.parametrize(
    "main, expected",
    [
        ({"__spec__": None, "__file__": "/jobs/train_moe.py"}, "train_moe"),
        ({"__spec__": SimpleNamespace(name="serving.__main__")}, "serving"),
        ({"__spec__": None}, "deep-ep"),
    ],
)
def test_without_a_configured_engine_the_program_gives_the_name(main, expected):
    modules = vllm_with(mock.Mock(side_effect=AssertionError("not set")))
    with mock.patch.dict(sys.modules, modules, __main__=SimpleNamespace(**main)):
        assert name_stem(None) == expected


@pytest.mark.parametrize("name", ["", 7, b"moe"])
def test_a_name_must_be_text(name):
    with fails("invalid", "name"):
        name_stem(name)
