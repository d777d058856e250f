"""expertctl bench and demo: their output, their flags, and what they leave behind."""

import os
import signal
from pathlib import Path

import pytest
from ctl_tools import DEVICES, ENDLESS, SMALL, TIMES, Ctl, results, run, wait_until


def test_demo_prints_a_line_for_each_round():
    done = run("demo")
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert "4 rank processes" in done.stdout
    assert done.stdout.count("  correct\n") == 5


@pytest.mark.parametrize("device", DEVICES)
def test_demo_covers_every_layout(device):
    rounds = results(f"demo --device {device} --ranks 2")
    assert {r["layout"] for r in rounds} == {"by_expert", "by_expert_padded", "by_token"}
    assert {(r["ranks"], r["processes"]) for r in rounds} == {(2, True)}


@pytest.mark.parametrize("device", DEVICES)
def test_bench_has_a_cell_for_each_ranks_and_tokens(device):
    cells = results(f"bench --device {device} --ranks 1,3 --tokens 1,130 {SMALL}")
    assert [(c["ranks"], c["tokens"], c["max_tokens"]) for c in cells] == [
        (1, 1, 128),
        (1, 130, 130),
        (3, 1, 128),
        (3, 130, 130),
    ]
    executor = "daemon" if device == "cpu" else "inline"
    assert {(c["executor"], c["eager"]) for c in cells} == {(executor, device == "cpu")}


def test_bench_defaults_to_the_decode_shape():
    (cell,) = results("bench --ranks 2 --tokens 1")
    expected = {
        "hidden": 7168,
        "experts": 256,
        "top_k": 8,
        "capacity": 2 * 128,
        "dtype": "bfloat16",
        "format": "fp8",
        "layout": "by_expert_padded",
        "combine": "folded",
    }
    assert {name: cell[name] for name in expected} == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "choices",
    [
        "float32 plain by_expert unfolded",
        "float16 fp8_pow2 by_token folded",
        "bfloat16 fp8_ue8m0 by_expert_padded unfolded",
        "bfloat16 prequantised by_token folded",
        "float32 fp8_per_token by_expert folded",
        "bfloat16 nvfp4 by_expert_padded folded",
        "float16 mxfp8 by_token folded",
        "bfloat16 mxfp4 by_expert unfolded",
    ],
)
def test_bench_checks_each_variant(device, choices):
    chosen = dict(zip(("dtype", "format", "layout", "combine"), choices.split(), strict=True))
    flags = " ".join(f"--{name} {value}" for name, value in chosen.items())
    (cell,) = results(f"bench --device {device} --ranks 2 --tokens 9 {SMALL} {flags}")
    assert {name: cell[name] for name in chosen} == chosen


@pytest.mark.parametrize("device", DEVICES)
def test_bench_takes_masks_and_a_budget(device):
    line = f"bench --device {device} --ranks 2 --tokens 600 --experts 8 --top-k 2 --replays 1"
    assert results(f"{line} --on-failure mask")[0]["on_failure"] == "mask"
    assert results(f"{line} --memory-budget 16MiB")[0]["memory_budget"] == 16 << 20
    (both,) = results(f"{line} --on-failure mask --memory-budget 16MiB")
    assert (both["on_failure"], both["memory_budget"]) == ("mask", 16 << 20)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("option", ["node_folding", "in_place", "fp8_combine"])
def test_bench_combines_by_node_or_in_place(device, option):
    line = f"bench --device {device} --nodes 2 --ranks 5 --tokens 9 {SMALL}"
    (cell,) = results(f"{line} --{option.replace('_', '-')}")
    assert cell[option]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("more", ["", "--in-place"])
def test_bench_dispatches_in_place(device, more):
    line = f"bench --device {device} --ranks 3 --tokens 9 {SMALL} --layout by_token --format plain"
    (cell,) = results(f"{line} --dispatch-in-place {more}")
    assert cell["dispatch_in_place"]


def test_skewed_routing_gives_one_rank_more_rows():
    def rows(routing):
        line = f"bench --ranks 4 --tokens 500 {SMALL} --experts 16 --layout by_expert"
        (cell,) = results(f"{line} --routing {routing}")
        assert cell["routing"] == routing
        return cell["capacity"]

    every = 4 * 500 * 3
    assert rows("uniform") < 0.28 * every < rows("zipf") < rows("one_rank") == every


@pytest.mark.parametrize("layout", ["by_expert", "by_expert_padded", "by_token"])
def test_bench_with_ranks_that_have_no_expert(layout):
    (cell,) = results(f"bench --ranks 3 --tokens 2 {SMALL} --experts 2 --top-k 1 --layout {layout}")
    assert cell["experts"] < cell["ranks"]


@pytest.mark.gpu
def test_bench_with_eager_processes():
    (cell,) = results(
        f"bench --device cuda --ranks 2 --tokens 9 {SMALL} --eager --processes --sms 4"
    )
    assert (cell["eager"], cell["processes"], cell["sms"]) == (True, True, 4)


def test_bench_prints_a_table():
    done = run(f"bench --ranks 1,2 --tokens 4 {SMALL}")
    assert done.returncode == 0, done.stderr
    heading, *rows = (line.split() for line in done.stdout.splitlines()[-3:])
    assert heading == ["nodes", "ranks", "tokens", *TIMES]
    assert [row[:3] for row in rows] == [["1", "1", "4"], ["1", "2", "4"]]


def test_flags_as_people_type_them():
    cells = results(
        f"--device=CPU bench --ranks=1 --tokens '2, 1k' {SMALL} --top_k 2 --layout by-token"
    )
    assert [(c["tokens"], c["top_k"], c["layout"]) for c in cells] == [
        (2, 2, "by_token"),
        (1024, 2, "by_token"),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bench --ranks 0", "--ranks is 0"),
        ("bench --tokens many", '"many"'),
        ("bench --tokens 4,096", "4096"),
        ("bench --device tpu", "cpu|cuda"),
        ("bench --speed 9", "--speed"),
        ("bench --tokens 200 --max-tokens 100", "--tokens 200 is more than --max-tokens 100"),
        ("bench --experts 4", "--top-k 8 is more than --experts 4"),
        ("bench --layout by_token --combine unfolded", "by_token"),
        ("bench --routing one_rank --experts 16 --ranks 4", "with 4 ranks it has 4"),
        ("bench --executor inline", "needs device cuda"),
        ("bench --mps", "--mps needs --device cuda"),
        ("bench --nodes 3 --ranks 4,2", "--nodes 3 is more than --ranks 2"),
        ("demo --nodes 3 --ranks 2", "--nodes 3 is more than --ranks 2"),
        ("demo --nodes 2 --socket absent", "excludes --socket"),
        ("bench --nodes 2 --socket absent", "needs --node-rank"),
        ("bench --nodes 2 --node-rank 1", "needs the --socket"),
        ("bench --nodes 2 --node-rank 2 --socket absent", "counts from 0"),
        ("bench --group mine", "--group needs --node-rank"),
        ("demo --ranks", "--ranks needs a value"),
    ],
)
def test_bad_usage_names_its_cause(line, cause):
    done = run(line)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize("command", ["bench", "demo"])
def test_help_lists_the_flags(command):
    done = run(f"{command} --help")
    assert done.returncode == 0
    assert all(flag in done.stdout for flag in ("--ranks", "--device cpu|cuda", "--json"))


@pytest.mark.parametrize("command", ["bench", "demo"])
def test_cuda_without_a_gpu_says_so(command):
    done = run(f"{command} --device cuda --json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (1, "")
    assert "no CUDA driver" in done.stderr or "no usable GPU" in done.stderr


def test_mps_is_private_and_is_ended_after_a_failure(tmp_path):
    mock, calls = tmp_path / "nvidia-cuda-mps-control", tmp_path / "calls"
    mock.write_text(f'#!/bin/sh\necho "$CUDA_MPS_PIPE_DIRECTORY" "$@" $(cat) >> "{calls}"\n')
    mock.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    with Ctl("bench --device cuda --mps", env=env) as ctl:
        assert ctl.finish().returncode == 1
    started, ended = (line.split() for line in calls.read_text().splitlines())
    assert ctl.folder in Path(started[0]).parents
    assert (started[1:], ended) == (["-d"], [started[0], "quit"])


def test_bench_on_a_running_daemon(daemon):
    assert len(results(f"bench --socket {daemon.socket} --ranks 2 --tokens 3 {SMALL}")) == 1
    assert "bench-" in daemon.log()
    wait_until(lambda: daemon.status()["groups"] == [])


def test_a_missing_socket_is_named(daemon):
    done = run(f"bench --socket {daemon.directory}/absent.sock --ranks 2")
    assert done.returncode == 1
    assert "absent.sock" in done.stderr


def test_a_daemon_that_cannot_start_shows_its_log():
    done = run("demo", env={"EXPERTD_CPU_KERNELS": "abacus"})
    assert done.returncode == 1
    assert "expertd exited with status" in done.stderr
    assert "abacus" in done.stderr


def test_ctrl_c_leaves_nothing():
    with Ctl(ENDLESS) as ctl:
        ctl.await_two_ranks()
        os.killpg(ctl.process.pid, signal.SIGINT)
        done = ctl.finish()
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


def test_sigterm_leaves_nothing():
    with Ctl(ENDLESS) as ctl:
        ctl.await_two_ranks()
        ctl.process.terminate()
        assert ctl.finish().returncode == -signal.SIGTERM


def test_sigkill_leaves_no_process():
    with Ctl(ENDLESS) as ctl:
        ctl.await_two_ranks()
        ctl.process.kill()
        wait_until(lambda: ctl.children() == {})


@pytest.mark.parametrize("victim", ["rank", "expertd"])
def test_a_death_ends_the_run(victim):
    with Ctl(ENDLESS) as ctl:
        ranks, (daemon,) = ctl.await_two_ranks()
        os.kill(ranks[-1] if victim == "rank" else daemon, signal.SIGKILL)
        done = ctl.finish()
    assert (done.returncode, done.stdout) == (1, "")
    assert victim in done.stderr.partition("The end of")[0]
