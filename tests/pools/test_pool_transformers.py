"""`python -m expertd.experts`, and transformers models that leave their experts to it."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import expertd
from harness.experts import Process
from harness.forked import ForkServer
from harness.rank import fails

pytest.importorskip("transformers", "5.27")
pytestmark = pytest.mark.xdist_group("transformers_pool")  # So that one worker imports it.
FORKS = ForkServer("expertd.experts._shard", "transformers.models.auto.modeling_auto")
SIZES = {"vocab_size": 64, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 5},  # Its checkpoint has a tensor for each expert.
    "granitemoe": {"num_local_experts": 6},  # One for them all.
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},  # Transposed, and with biases.
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
}


def save(family, folder, seed=0):
    import torch
    import transformers

    torch.manual_seed(seed)
    options = {**SIZES, **FAMILIES[family], "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("proj_bias"):
                weight.normal_()
    model.save_pretrained(folder, max_shard_size="60KB")
    return model


def run_experts(arguments, _):
    import torch

    from expertd.experts.__main__ import main

    torch.set_num_threads(1)
    sys.exit(main(arguments))


def experts(folder, daemon, shard, *flags):
    arguments = folder, "--pool", "p", "--shard", shard, "--socket", daemon.socket, *flags
    return Process(run_experts, list(map(str, arguments)), forks=FORKS)


@pytest.fixture
def load(daemon):
    from transformers import AutoModelForCausalLM

    from expertd.transformers import configure

    configure(pool="p", socket=daemon.socket, max_tokens=8, timeout=100)
    yield lambda folder: AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, use_kernels=False
    )
    configure()


@pytest.mark.parametrize("served_on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_has_no_experts_and_gives_the_same_logits(
    daemon, keep, load, tmp_path, family, served_on
):
    import torch

    whole = save(family, tmp_path)
    for shard in ("0/2", "1/2"):
        keep(experts(tmp_path, daemon, shard, "--device", served_on))
    model, info = load(tmp_path)
    assert not info["unexpected_keys"] and not info["missing_keys"]
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]
    prompt = torch.arange(22).view(2, 11)
    logits = model(prompt).logits
    torch.testing.assert_close(logits, whole(prompt).logits, atol=1e-4, rtol=1e-4)
    with fails("unsupported", "gradients"):
        logits.sum().backward()


def test_other_weights_of_the_same_shape_are_refused(daemon, keep, load, tmp_path):
    for seed in range(2):
        save("mixtral", tmp_path / str(seed), seed)
    keep(experts(tmp_path / "0", daemon, "0/1"))
    with fails("mismatch", "model", "mixtral"):
        load(tmp_path / "1")
    assert keep(experts(tmp_path / "1", daemon, "0/1")).wait() == 1


def test_invariant_experts_give_the_same_bits_in_any_batch(daemon, keep, tmp_path):
    save("granitemoe", tmp_path)
    ready, flags = tmp_path / "ready", ("--model-id", "m", "--batch-invariant", "--linger", "1ms")
    server = keep(experts(tmp_path, daemon, "0/1", "--ready-file", ready, *flags))
    shape = {"experts": 6, "top_k": 2, "hidden": 48, "max_tokens": 100, "dtype": "float32"}
    client = keep(expertd.connect("p", model="m", socket=daemon.socket, **shape))
    rng = np.random.default_rng(0)
    x, ids = rng.normal(size=(100, 48)).astype("f"), rng.integers(0, 6, (100, 2))
    together = client.run(x, ids, tag=1)
    for first, end in (0, 1), (1, 4), (37, 99), (99, 100):
        assert (
            client.run(x[first:end], ids[first:end], tag=1).tobytes()
            == together[first:end].tobytes()
        )
    assert np.isnan(client.run(x, ids, tag=2)).all() and ready.exists()
    server.signal(signal.SIGTERM)
    assert server.wait() == 0 and not ready.exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--shard", "2/2"), "count from 0"), (("--shard", "0/1", "--linger", "5"), "unit")],
)
def test_a_flag_that_is_ambiguous_is_named(flags, words):
    command = [sys.executable, "-m", "expertd.experts", "model", "--pool", "p", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and words in result.stderr
