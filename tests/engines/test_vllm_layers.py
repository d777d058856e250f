"""vLLM's own MoE layer on the plug-in, against a dense reference."""

import json

import pytest
from vllm_tools import HERE, PYTHON, WITH_VLLM, Program

CPU_CASES = {"plain", "shared experts", "weights on the input", "round robin"}
FP8_CASES = {f"FP8 by {way}" for way in ("block", "token", "tensor", "constant")} | {"CUTLASS"}
STANDIN_CASES = {"unreduced", "host windows", "several nodes"}


def run_layers(models, daemon, env, inside, *formats):
    script = PYTHON, HERE / "vllm_layers.py", models["qwen3_moe"][0], daemon.socket
    with Program(*script, *formats, env=env, inside=inside, forks=WITH_VLLM) as program:
        status = program.wait()
        print(program.log())
        assert status == 0
        lines = [json.loads(line) for line in program.log().splitlines() if line.startswith('{"f')]
    assert not [line["raised"] for line in lines if "raised" in line]
    return lines


def check_what_was_in_place(line: dict) -> None:
    """Whole steps of 32 tokens or more. In that of 38, one rank has a single token."""
    wanted = {way: {} for way in line["errors"]}
    if line["format"] == "standard" and line["case"] not in ("host windows", "several nodes"):
        how = "reduced" if line["case"] == "unreduced" else "lent"
        wanted["eager"] = {"128": how, "38": how}
        if "graph" in wanted:
            wanted["graph"] = {"128": how, "32": how}
    assert line["in place"] == wanted, line


def test_quantised_rows_are_those_of_vllms_references(daemon, env, inside):
    script = PYTHON, "-m", "expertd.deep_ep", PYTHON, HERE / "vllm_formats.py", daemon.socket
    with Program(*inside, *script, env=env) as program:
        assert program.wait() == 0, program.log()


def test_every_format_is_right_on_the_cpu(models, daemon, env, inside):
    formats = "cpu", "standard", "batched"
    lines = run_layers(models, daemon, env, inside, *formats)
    ran = sorted((line["format"], line["case"]) for line in lines)
    cases = [(format, case) for format in formats for case in CPU_CASES]
    assert ran == sorted([*cases, *(("standard", case) for case in STANDIN_CASES)] * 2)
    for line in lines:
        assert line["classes"][0] == f"Expertd{line['format'].title()}PrepareAndFinalize"
        assert len(line["errors"]) == 2 and max(line["errors"].values()) < 1e-5, line
        check_what_was_in_place(line)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["standard", "batched"])
def test_triton_experts_are_right_eagerly_and_in_graphs(models, daemon, env, inside, format):
    lines = run_layers(models, daemon, env | {"STANDIN": "gpu"}, inside, format)
    assert sorted(line["case"] for line in lines) == sorted([*CPU_CASES, *FP8_CASES] * 2)
    for line in lines:
        exchange, experts = line["classes"]
        assert exchange == f"Expertd{format.title()}PrepareAndFinalize"
        assert ("Cutlass" if line["case"] == "CUTLASS" else "Triton") in experts
        assert ("Batched" in experts) == (format == "batched")
        # E4M3 is off by 2.7% on average, and is applied twice.
        most = 0.09 if line["case"] in FP8_CASES else 0.02
        assert len(line["errors"]) == 4 and max(line["errors"].values()) < most, line
        check_what_was_in_place(line)
