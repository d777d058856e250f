"""What the ranks of test_python_transformers.py run. Each compares with its own unsplit model."""

import gc
import sys
from collections import Counter

import pytest
import torch
import transformers
from torch import distributed
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

import expertd
import expertd.transformers
from harness.build import ROOT

sys.path.append(str(ROOT / "client" / "examples"))
from seeded_moe import SIZES, seeded_model  # noqa: E402

SIZES["num_hidden_layers"] = 2

RANKS, MAX_TOKENS = 4, 8
LENGTHS = 3, 29, 1, 9  # From one token to four pieces.
LAYOUTS = {
    "fsdp": dict(fsdp_size=4, ep_size=4),
    "tp": dict(tp_size=4, ep_size=4),
    "fsdp+tp": dict(fsdp_size=2, tp_size=2, ep_size=4),
    "two copies": dict(fsdp_size=4, ep_size=2),
}


class Rank:
    def __init__(self, rank, device, folder, socket):
        self.rank, self.device, self.folder, self.socket = rank, device, folder, socket
        self.model = None  # Held, so that the test can look at its group.
        gc.freeze()  # Walking what the imports left would cost seconds.
        torch.set_num_threads(1)
        transformers.logging.disable_progress_bar()
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)

    def unsplit(self, family, dtype=torch.float32):
        return seeded_model(family).to(self.device, dtype)

    def split(self, family, layout="fsdp", dtype=torch.float32, **settings):
        path = self.folder / family
        if self.rank == 0 and not path.exists():
            seeded_model(family).save_pretrained(path)
        distributed.barrier()
        defaults = dict(socket=self.socket, max_tokens=MAX_TOKENS)
        expertd.transformers.configure(**defaults | settings)
        config = DistributedConfig(**LAYOUTS[layout], ep_implementation="expertd")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            path, dtype=dtype, distributed_config=config
        )
        return self.model

    def prompt(self, batch):
        random = torch.Generator().manual_seed(batch)
        return torch.randint(3, 512, (1, LENGTHS[batch]), generator=random).to(self.device)

    def batch(self, layout):
        return self.rank // LAYOUTS[layout].get("tp_size", 1)

    def choices(self, tokens, dtype=torch.float32):
        """The inputs of an experts module."""
        random = torch.Generator().manual_seed(self.rank)
        x = torch.randn(tokens, 64, generator=random)
        weights, ids = torch.rand(tokens, 12, generator=random).topk(3)
        return x.to(self.device, dtype), ids.to(self.device), weights.to(self.device, dtype)


def experts_of(model):
    return [part for name, part in model.named_modules() if name.endswith(".experts")]


def generates(me, family, layout):
    """Returns how often this rank's router chose each expert."""
    batch = me.batch(layout)

    def generate(model):
        # Each batch ends at another step.
        options = dict(max_new_tokens=5 - batch, eos_token_id=None, do_sample=False)
        options |= dict(return_dict_in_generate=True, output_logits=True)
        return model.generate(me.prompt(batch), **options)

    model, whole, chosen = me.split(family, layout), me.unsplit(family), Counter()
    for layer in experts_of(model):
        layer.register_forward_pre_hook(lambda _, args: chosen.update(args[1].flatten().tolist()))
    with torch.inference_mode(layout == "tp"):  # FSDP does not run in that mode.
        got = generate(model)
    wanted = generate(whole)
    assert got.sequences.tolist() == wanted.sequences.tolist()
    assert_close(got.logits, wanted.logits, atol=2e-4, rtol=0)
    for ours, theirs in zip(experts_of(model), experts_of(whole), strict=True):
        assert len(ours.down_proj.to_local()) == len(theirs.down_proj) // RANKS

    for layer in experts_of(whole):
        layer.down_proj.data = layer.down_proj.data.roll(1, 0)
    return chosen, generate(whole).sequences.tolist() != wanted.sequences.tolist()


def learns(me, layout, only_experts=False, checkpoints=False):
    model, whole = me.split("gpt_oss", layout), me.unsplit("gpt_oss")
    for each in (model, whole):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_(not only_experts or ".experts." in name)
    if checkpoints:
        model.train().gradient_checkpointing_enable()

    def loss(model, batch):
        return model(me.prompt(batch), use_cache=False).logits.square().mean()

    loss(model, me.batch(layout)).backward()
    batches = LAYOUTS[layout].get("fsdp_size", 1)
    (sum(loss(whole, batch) for batch in range(batches)) / batches).backward()
    for name, parameter in whole.named_parameters():
        if parameter.requires_grad:
            got, wanted = model.get_parameter(name).grad, parameter.grad
            got = got.full_tensor() if hasattr(got, "full_tensor") else got
            assert wanted.abs().max() > 0, name
            assert_close(got, wanted, atol=1e-4 * wanted.abs().max().item() + 1e-7, rtol=0)


def layers(me, family, **options):
    """The first experts module, split and unsplit."""
    model = me.split(family, **options)
    with torch.no_grad():
        model(me.prompt(0))  # FSDP wants its root to run first.
    return experts_of(model)[0], experts_of(me.unsplit(family))[0]


def idles(me):
    """Ranks 0 and 2 have no tokens, and only rank 0's experts are chosen. Then nobody has any."""
    ours, theirs = layers(me, "gpt_oss")
    x, ids, weights = me.choices((0, 20, 0, 1)[me.rank])
    inputs = x.requires_grad_(), ids % 3, weights.requires_grad_()
    wanted = theirs(*inputs) if len(x) else x * weights.sum()
    with torch.no_grad():
        assert_close(ours(*inputs), wanted, atol=1e-4, rtol=1e-4)
        assert ours(*me.choices(0)).shape == (0, 64)
    got = ours(*inputs)
    gradients = (torch.autograd.grad(out.square().sum(), (x, weights)) for out in (got, wanted))
    assert_close(*gradients, atol=1e-2, rtol=1e-4)


@torch.no_grad()
def rounds_in_bfloat16(me):
    ours, theirs = layers(me, "mixtral", dtype=torch.bfloat16)
    x, ids, weights = me.choices(LENGTHS[me.rank], torch.bfloat16)
    got, wanted = ours(x, ids, weights), theirs(x.float(), ids, weights.float())
    assert got.dtype == torch.bfloat16
    assert (got - wanted).norm() < 0.02 * wanted.norm()


@torch.no_grad()
def compiles(me):
    ours, theirs = layers(me, "mixtral")
    inputs = me.choices(LENGTHS[me.rank])
    compiled = torch.compile(lambda *inputs: ours.forward(*inputs) + 1, backend="eager")
    assert_close(compiled(*inputs), theirs(*inputs) + 1, atol=1e-4, rtol=1e-4)


def falls_out_of_step(me):
    first, second, *_ = experts_of(me.split("mixtral", "tp"))
    x, ids, weights = inputs = me.choices(4)
    with pytest.raises(expertd.MismatchError, match="at MoE layer 0, but rank 2 at 1"):
        (second if me.rank == 2 else first)(*inputs)
    with pytest.raises(expertd.MismatchError, match="for experts, but rank 1 for nothing"):
        with torch.set_grad_enabled(me.rank != 1):
            first(*inputs)
    with pytest.raises(expertd.MismatchError, match="4 tokens, but rank 3 has 5.*share a batch"):
        first(*me.choices(5 if me.rank == 3 else 4))
    assert first(*inputs).shape == x.shape


def lacks_a_daemon(me):
    socket = me.folder / "absent.sock" if me.rank == 2 else me.socket
    with pytest.raises(expertd.NoDaemonError, match="rank 2 cannot use expertd.*absent.sock"):
        me.split("mixtral", socket=socket)
    with pytest.raises(expertd.InvalidError, match="max_tokens"):
        me.split("mixtral", max_tokens=0)


def drops_its_model(me):
    me.model = None
    gc.collect()


@torch.no_grad()
def loses_a_rank(me):
    ours, _ = layers(me, "mixtral")
    distributed.barrier()
    if me.rank == 3:
        del ours
        drops_its_model(me)
    else:
        with pytest.raises(expertd.RankLostError, match="rank 3"):
            ours(*me.choices(4))


@torch.no_grad()
def refuses_a_capture(me):
    layer, inputs = experts_of(me.split("mixtral", "tp"))[0], me.choices(4)
    wanted = layer(*inputs)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(expertd.UnsupportedError, match="cannot be captured"):
            layer(inputs[0].clone(), *inputs[1:])
    assert_close(layer(*inputs), wanted)
