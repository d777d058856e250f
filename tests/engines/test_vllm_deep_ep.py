"""`vllm serve` on its own three DeepEP back ends, which find expertd.deep_ep."""

import statistics

import pytest
from vllm_tools import PYTHON, SMALL, SMALL_CACHE, VLLM, Server


@pytest.mark.parametrize("backend", ["deepep_high_throughput", "deepep_low_latency", "deepep_v2"])
def test_a_back_end_gives_the_reference_odds(models, daemon, env, inside, backend):
    model, answers = models["qwen3_moe-even"]
    flags = "-dp", 2, "--enable-expert-parallel", "--all2all-backend", backend, "--enforce-eager"
    flags += "--dtype", "bfloat16"  # vLLM allows these back ends nothing wider.
    flags += SMALL_CACHE
    env = env | {"EXPERTD_SOCKET": daemon.socket, "STANDIN_ALSO": "vllm_standin.deep_ep"}
    command = "-m", "expertd.deep_ep", PYTHON, *VLLM
    with Server(model, *SMALL, *flags, env=env, inside=inside, command=command) as server:
        server.until_ready()
        # Rounding changes a token now and then, so each step starts from the reference's tokens.
        same, errors = [], []
        for answer in answers:
            for step in range(0, len(answer["tokens"]), 2):
                tokens, logprobs = server.complete(answer["prompt"] + answer["tokens"][:step], 1)
                same.append(tokens[0] == answer["tokens"][step])
                errors.append(abs(logprobs[0] - answer["logprobs"][step]))
        assert statistics.mean(same) > 0.75 and statistics.median(errors) < 0.1

        groups = daemon.status()["groups"]
        assert all(group["name"].startswith("qwen3_moe-even-") for group in groups)
        assert max(group["epoch"] for group in groups) >= 4 * len(errors)  # 2 layers.
