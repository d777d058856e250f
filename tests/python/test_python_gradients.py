"""expertd.torch on three processes: eager, compiled and captured, against an unsplit layer."""

import pytest
from small_layer import results_of
from torch_processes import on_one_worker, torch_processes

from harness.targets import long

pytest.importorskip("torch")

import torch_ranks as ranks  # noqa: E402

pytestmark = [on_one_worker, pytest.mark.timeout(600)]

GPU = pytest.mark.gpu
INLINE = pytest.param({"device": "cuda", "executor": "inline"}, id="cuda-inline", marks=GPU)
DAEMON = pytest.param({"device": "cuda", "executor": "daemon"}, id="cuda-daemon", marks=GPU)
CPU = pytest.param({"device": "cpu"}, id="cpu")
devices = pytest.mark.parametrize("where", [CPU, INLINE])
executors = pytest.mark.parametrize("where", [CPU, INLINE, DAEMON])
CHANGING = ranks.TOKENS, (5, 12, 3), (1, 0, 9)


@pytest.fixture(scope="module")
def processes():
    with torch_processes(ranks.RANKS) as pool:
        yield pool


@pytest.fixture
def on_ranks(daemon, processes):
    def run(work, *arguments, **options):
        calls = ((work, daemon.socket, rank, arguments, options) for rank in range(ranks.RANKS))
        results_of([processes.submit(ranks.run, *call) for call in calls])

    return run


@executors
def test_large_results_can_be_changed_in_place(on_ranks, where):
    on_ranks(ranks.in_place, hidden=2048, **where)


@devices
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_gradients_match_in_every_layout(on_ranks, where, dtype):
    on_ranks(ranks.every_layout, dtype=dtype, **where)


@devices
def test_weight_gradients_fit_any_exchange_bytes(on_ranks, where):
    on_ranks(ranks.every_layout, exchange_bytes=50, **where)


@devices
@pytest.mark.parametrize(
    "work", ["odd_graphs", "recomputed", "handles_go_back", "bad_input", "refusals_after_sending"]
)
def test_eager_calls(on_ranks, where, work):
    on_ranks(getattr(ranks, work), **where)


def test_a_group_under_the_mask_policy_refuses_only_the_backward_pass(on_ranks):
    on_ranks(ranks.masked_group, on_failure="mask")


@executors
@pytest.mark.parametrize("options", [{}, {"capacity": 36, "normalise": False}], ids=str)
def test_the_layer_matches_an_unsplit_one(on_ranks, where, options):
    on_ranks(ranks.moe, options, None, CHANGING, **where)


@devices
@pytest.mark.parametrize("capacity", [None, 36])
def test_the_layer_compiles_to_one_graph(on_ranks, where, capacity):
    on_ranks(ranks.moe, {"capacity": capacity}, {"backend": "aot_eager"}, **where)


@devices
def test_a_checkpoint_recomputes_a_compiled_layer(on_ranks, where):
    on_ranks(ranks.compiled_checkpoint, **where)


@devices
def test_inductor_keeps_every_operation_and_their_order(on_ranks, where):
    on_ranks(ranks.kept_in_order, **where)


@long
@devices
def test_inductor_compiles_every_layout(on_ranks, where):
    on_ranks(ranks.compiled, "inductor", ranks.OUTPUTS, **where)


@long
@devices
@pytest.mark.parametrize("capacity", [None, 36])
def test_inductor_compiles_the_layer_for_changing_batches(on_ranks, where, capacity):
    on_ranks(ranks.moe, {"capacity": capacity}, {"backend": "inductor"}, CHANGING, **where)


@pytest.mark.parametrize("where", [INLINE, DAEMON])
@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=long)])
def test_a_cuda_graph_replays_both_passes(on_ranks, where, backend):
    on_ranks(ranks.captured, backend, **where)


@long
@pytest.mark.parametrize("where", [INLINE])
def test_the_layer_runs_between_the_compilers_own_cuda_graphs(on_ranks, where):
    # The first step warms up, the second records and the others replay.
    on_ranks(ranks.moe, {"capacity": 36}, {"mode": "reduce-overhead"}, [(12, 7, 3)] * 4, **where)
