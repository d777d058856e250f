"""What each rank does in test_python_torch_tools.py."""

import copy
import datetime
import faulthandler
import functools
import io
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from small_layer import join
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import expertd
import expertd.torch
from expertd.torch import MoE, combine, dispatch

RANKS, HIDDEN, WIDTH, TOKENS = 2, 16, 8, 12


class Side:
    def __init__(self, socket, rank, folder, device):
        self.socket, self.rank, self.folder, self.device = socket, rank, folder, device
        self.groups = []

    def join(self, name="layer", ranks=RANKS, **options):
        shape = dict(experts=4, top_k=2, hidden=HIDDEN, max_tokens=TOKENS, device=self.device)
        waits = dict(join_timeout=240, timeout=240)
        self.groups.append(
            join(self.socket, self.rank % ranks, ranks, name, **shape | waits | options)
        )
        return self.groups[-1]

    def tokens(self, seed=0, shape=(TOKENS, HIDDEN)):
        generator = torch.Generator().manual_seed(10 * seed + self.rank)
        return torch.randn(shape, generator=generator).to(self.device)


@functools.cache
def gather_on_the_host():
    """NCCL refuses ranks that share a GPU, and gloo's functional all-gather crashes on one."""
    operations = torch.ops._c10d_functional

    def gather(tensor, *group):
        gathered = operations.all_gather_into_tensor(tensor.cpu(), *group)
        return operations.wait_tensor(gathered).to(tensor.device)

    torch.library.impl("_c10d_functional::all_gather_into_tensor", "CUDA", gather)


def run(work, socket, rank, folder, device, arguments):
    faulthandler.enable()
    gather_on_the_host()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.pop("EXPERTD_JOB", None)  # They agree on one.
    limit = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", limit, RANKS, rank)
    side = Side(socket, rank, folder, device)
    try:
        work(side, *arguments)
    except (pytest.fail.Exception, RuntimeError, dcp.CheckpointException) as failure:
        raise AssertionError(str(failure)) from failure  # Not all of these can be pickled.
    finally:
        for group in side.groups:
            group._close(wait=False)
        torch.compiler.reset()
        dist.destroy_process_group()


def model_of(group, seed=0, **options):
    torch.manual_seed(seed)
    linear = torch.nn.Linear(HIDDEN, HIDDEN, device=group.device)
    return torch.nn.Sequential(linear, MoE(group, WIDTH, **options))


def gradients(model, x, run=None):
    x = x.detach().requires_grad_()
    out = (run or model)(x)
    return out, *torch.autograd.grad(out.float().square().sum(), (x, *model.parameters()))


def train(side, model, optimiser, seed):
    optimiser.zero_grad()
    model(side.tokens(seed)).square().sum().backward()
    for name, parameter in model.named_parameters():
        if not name.endswith(("gate_up", "down")):
            dist.all_reduce(parameter.grad)
    optimiser.step()


def agreed_job(side):
    jobs = [None] * RANKS
    dist.all_gather_object(jobs, side.join().job)
    assert jobs[0] and jobs[0] == jobs[1] == side.join("second").job


def distributed_checkpoint(side, experts):
    group, x = side.join(experts=experts), side.tokens()
    models = [model_of(group, seed) for seed in range(3)]
    pairs = [(model, torch.optim.Adam(model.parameters(), 0.05)) for model in models[:2]]
    train(side, *pairs[0], 1)
    dcp.save(dict(enumerate(get_state_dict(*pairs[0]))), checkpoint_id=side.folder / "all")
    state = dict(enumerate(get_state_dict(*pairs[1])))
    dcp.load(state, checkpoint_id=side.folder / "all")
    set_state_dict(*pairs[1], model_state_dict=state[0], optim_state_dict=state[1])
    for pair in pairs:
        train(side, *pair, 2)
    assert_close(models[1](x), models[0](x), rtol=0, atol=0)

    dcp.async_save(models[0].state_dict(), checkpoint_id=side.folder / "model").result()
    dcp.load(state := models[2].state_dict(), checkpoint_id=side.folder / "model")
    models[2].load_state_dict(state)
    assert_close(models[2](x), models[0](x), rtol=0, atol=0)


def whole_state(side):
    """It loads into any split."""
    model, x = model_of(side.join()), side.tokens()
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    alone = side.join(f"alone-{side.rank}", 1)
    for group in (alone, side.join("odd", placement=[1, 0, 1, 1])):
        other = model_of(group, 1)
        other.load_state_dict(whole)
        assert_close(other(x), model(x))


def saved_by_rank(side, placement):
    def reloaded(value):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    group, x = side.join(placement=placement), side.tokens()
    models = model_of(group), model_of(group, 1)
    pairs = [(model, torch.optim.Adam(model.parameters(), 0.05)) for model in models]
    train(side, *pairs[0], 1)
    for source, target in zip(*pairs, strict=True):
        target.load_state_dict(reloaded(source.state_dict()))
    for pair in pairs:
        train(side, *pair, 2)
    assert_close(models[1](x), models[0](x), rtol=0, atol=0)
    with pytest.raises(expertd.InvalidError, match="holds experts .* but this rank has"):
        swapped = model_of(side.join("swapped", placement=[1, 1, 0, 0]))
        swapped.load_state_dict(reloaded(models[0].state_dict()))
    if placement:
        with pytest.raises(dcp.CheckpointException, match="cannot tell which experts"):
            dcp.save(models[0].state_dict(), checkpoint_id=side.folder / "model")


def sharded(side):
    group, x = side.join(), side.tokens()
    wanted = model_of(group)(x)
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, side.device)
    with pytest.raises(expertd.UnsupportedError, match="ignored_params"):
        fully_shard(model_of(group), mesh=mesh)
    model = model_of(group)
    fully_shard(model, mesh=mesh, ignored_params=expertd.torch.keep_experts_local(model))
    out = model(x)
    assert_close(out, wanted)
    out.sum().backward()
    dcp.save(model.state_dict(), checkpoint_id=side.folder / "model")
    other = model_of(group, 1)
    dcp.load(state := other.state_dict(), checkpoint_id=side.folder / "model")
    other.load_state_dict(state)
    assert_close(other(x), wanted)


def flattened(side):
    group, x = side.join(), side.tokens()
    wanted, device = model_of(group)(x), torch.device(group.device)
    for original in (False, True):
        with pytest.raises(expertd.UnsupportedError, match="ignored_states"):
            FullyShardedDataParallel(model_of(group), device_id=device, use_orig_params=original)
    model = model_of(group)
    ignored = expertd.torch.keep_experts_local(model)
    assert_close(
        FullyShardedDataParallel(model, device_id=device, ignored_states=ignored)(x), wanted
    )


def data_parallel(side):
    group, x = side.join(), side.tokens()
    with pytest.raises(expertd.UnsupportedError, match="keep_experts_local"):
        DistributedDataParallel(model_of(group))(x)
    for wrapped in (model_of(group), model_of(group)[1]):
        plain = copy.deepcopy(wrapped)
        expertd.torch.keep_experts_local(wrapped)
        for model in (plain, DistributedDataParallel(wrapped)):
            model(x).square().sum().backward()
        for (name, own), shared in zip(plain.named_parameters(), wrapped.parameters(), strict=True):
            if not name.endswith(("gate_up", "down")):
                dist.all_reduce(own.grad.div_(RANKS))
            assert_close(shared.grad, own.grad)
    # Among replicas, it needs no help.
    DistributedDataParallel(model_of(side.join(f"alone-{side.rank}", 1)))(x).sum().backward()


def copied(side):
    model, x = model_of(side.join()), side.tokens()
    wanted, twin = model(x), copy.deepcopy(model)
    average = torch.optim.swa_utils.AveragedModel(model)
    model[1].down.detach().zero_()
    for each in (twin, average):
        assert_close(each(x), wanted, rtol=0, atol=0)
    assert twin.state_dict()["1.down"].shape[0] == 4
    with pytest.raises(expertd.UnsupportedError, match="state_dict"):
        torch.save(model, io.BytesIO())


def made_on_meta(side):
    group, x = side.join(), side.tokens()
    torch.manual_seed(0)
    layer = MoE(group, WIDTH)
    wanted = layer(x)
    with pytest.raises(expertd.InvalidError, match="the layer is on meta"):
        layer.to("meta")(x)
    group.retry()
    torch.manual_seed(0)
    layer.to_empty(device=side.device).reset_parameters()
    assert_close(layer(x), wanted, rtol=0, atol=0)


def autocast(side, dtype):
    """The layer's weights are float32, whatever the group's dtype."""
    shape = dict(experts=64, top_k=8, max_tokens=256)
    x = side.tokens(shape=(256, HIDDEN))
    torch.manual_seed(0)
    exact = MoE(side.join("exact", **shape), WIDTH)
    layer = MoE(side.join(dtype=dtype, **shape), WIDTH).float()
    layer.load_state_dict(exact.state_dict())
    wanted = gradients(exact, x)
    found = gradients(layer, x, torch.autocast(side.device, torch.bfloat16)(layer))
    # A token that went to another expert would be off by far more.
    assert ((found[0] - wanted[0]).norm(dim=1) / wanted[0].norm(dim=1)).max() < 0.04
    for own, right in zip(found[1:], wanted[1:], strict=True):
        assert own.dtype == torch.float32 and (own - right).norm() < 0.04 * right.norm()


def cast(side):
    layer, x = MoE(side.join(), WIDTH), side.tokens()
    wanted = layer(x)
    assert_close(layer.double()(x), wanted)
    assert_close(layer.half()(x.half()), wanted, rtol=0, atol=2e-3)
    with pytest.raises(expertd.InvalidError, match="x has dtype float64"):
        layer(x.double())


def inference(side, dtype, capacity):
    layer = MoE(side.join(dtype=dtype), WIDTH, capacity=capacity, tag=3)
    for tokens in (TOKENS, side.rank):
        x = side.tokens(shape=(tokens, HIDDEN)).to(layer.down.dtype)
        wanted = layer(x)
        with torch.no_grad() if side.rank else torch.inference_mode():
            assert_close(layer(x), wanted, rtol=0, atol=0)
            with torch.autocast(side.device, torch.bfloat16):
                assert_close(layer(x.float()), wanted, rtol=0, atol=0.02)
        with torch.set_grad_enabled(side.rank == 0):
            assert_close(layer(x), wanted, rtol=0, atol=0)


def top_1_router(side):
    layer = MoE(side.join(top_k=1), WIDTH)
    layer(side.tokens()).square().sum().backward()
    assert layer.router.grad.abs().max() > 1e-3


def saving_memory(side, way):
    def copying_hooks(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return model(x)

    def offloaded(x):
        with torch.autograd.graph.save_on_cpu(pin_memory=x.is_cuda):
            return model(x)

    def recomputed(x):
        return checkpoint(model, x, use_reentrant=False)

    group, x = side.join(), side.tokens()
    model = model_of(group)
    run = {
        "hooks": copying_hooks,
        "offload": offloaded,
        "checkpoint": recomputed,
        "compiled checkpoint": torch.compile(recomputed, backend="aot_eager", fullgraph=True),
    }[way]
    wanted = gradients(model, x)
    kept = [gradients(model, x, run) for _ in range(2)]
    assert_close(kept, [wanted] * 2)
    if way != "compiled checkpoint":
        group.barrier()
        group.wait()  # On a GPU, the rank would otherwise leave before its barrier has run.
        assert len(group._context.handles) == 0


def skipped_backward(side):
    """Only the experts train, and rank 1 gets no rows, so its result needs no gradient."""
    group = side.join(top_k=1)
    x, ids = side.tokens(), torch.zeros(TOKENS, 1, dtype=torch.long, device=side.device)
    factor = torch.ones((), device=side.device, requires_grad=True)
    with pytest.raises((expertd.MismatchError, expertd.RankLostError), match="tag -1"):
        for _ in range(2):
            batch = dispatch(group, x, ids, torch.ones_like(x[:, :1]))
            out = combine(batch.rows * factor if len(batch.rows) else batch.rows, batch)
            if out.requires_grad:
                out.sum().backward()
            group.wait()


def crossed_backward(side):
    model = model_of(side.join())
    losses = [model(side.tokens(seed)).sum() for seed in range(2)]
    with pytest.raises((expertd.MismatchError, expertd.RankLostError), match="tag -2"):
        losses[side.rank].backward()
        side.groups[0].wait()


def unread_experts(side):
    """An expert that has no row must cost nothing, so what it holds must not matter."""
    from torch.utils.flop_counter import FlopCounterMode

    layer = MoE(side.join(f"alone-{side.rank}", 1, experts=64, dtype="bfloat16"), WIDTH)
    x = side.tokens()[:1].bfloat16()
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * HIDDEN * (64 + 2 * 3 * WIDTH)
    grad = gradients(layer, x)[-1]
    assert grad.flatten(1).any(dim=1).sum() == 2
