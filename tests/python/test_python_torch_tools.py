"""expertd.torch under torch's tools for saving, sharding, copying, casting and saving memory."""

import pytest
from small_layer import results_of
from torch_processes import on_one_worker, torch_processes

pytest.importorskip("torch")

import tool_ranks as ranks  # noqa: E402

pytestmark = [on_one_worker, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def processes():
    with torch_processes(ranks.RANKS) as pool:
        yield pool


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_ranks(request, daemon, processes, tmp_path):
    def run(work, *arguments):
        where = tmp_path, request.param, arguments
        calls = ((work, daemon.socket, rank, *where) for rank in range(ranks.RANKS))
        results_of([processes.submit(ranks.run, *call) for call in calls])

    return run


def test_ranks_agree_on_a_job_through_the_store(on_ranks):
    on_ranks(ranks.agreed_job)


@pytest.mark.parametrize("experts", [4, 5])
def test_a_distributed_checkpoint_restores_the_model_and_its_optimiser(on_ranks, experts):
    on_ranks(ranks.distributed_checkpoint, experts)


def test_a_full_state_dict_loads_into_any_split(on_ranks):
    on_ranks(ranks.whole_state)


@pytest.mark.parametrize("placement", [None, [0, 1, 0, 1]], ids=["runs", "interleaved"])
def test_a_rank_s_own_file_loads_only_for_the_same_experts(on_ranks, placement):
    on_ranks(ranks.saved_by_rank, placement)


def test_fully_shard_leaves_the_experts_alone_or_is_refused(on_ranks):
    on_ranks(ranks.sharded)


def test_the_first_fsdp_leaves_the_experts_alone_or_is_refused(on_ranks):
    on_ranks(ranks.flattened)


def test_ddp_leaves_the_experts_alone_or_is_refused(on_ranks):
    on_ranks(ranks.data_parallel)


def test_a_copy_of_a_model_shares_only_its_group(on_ranks):
    on_ranks(ranks.copied)


def test_a_layer_comes_back_from_the_meta_device(on_ranks):
    on_ranks(ranks.made_on_meta)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_autocast_casts_the_input_and_changes_no_route(on_ranks, dtype):
    on_ranks(ranks.autocast, dtype)


def test_a_layer_runs_in_the_dtype_that_it_is_cast_to(on_ranks):
    on_ranks(ranks.cast)


@pytest.mark.parametrize(("dtype", "capacity"), [("bfloat16", None), ("float32", 24)])
def test_inference_gives_the_results_of_training(on_ranks, dtype, capacity):
    on_ranks(ranks.inference, dtype, capacity)


def test_a_top_1_router_learns(on_ranks):
    on_ranks(ranks.top_1_router)


@pytest.mark.parametrize("way", ["hooks", "offload", "checkpoint", "compiled checkpoint"])
def test_saving_memory_gives_the_plain_gradients(on_ranks, way):
    on_ranks(ranks.saving_memory, way)


def test_a_backward_pass_never_pairs_with_a_forward_one(on_ranks):
    on_ranks(ranks.skipped_backward)


def test_backward_passes_of_different_steps_never_pair(on_ranks):
    on_ranks(ranks.crossed_backward)


def test_the_layer_multiplies_only_by_the_experts_that_have_rows(on_ranks):
    on_ranks(ranks.unread_experts)
