"""Where the bindings choose node folding."""

import os

import pytest

from baselines.scale_model import H100, NODE_RANKS, pair
from expertd._folding import node_of, pays


@pytest.mark.parametrize(
    "nodes, each, top_k, early, late",
    [
        (1, 8, 8, False, False),
        (2, 8, 8, True, True),
        (8, 8, 8, True, False),
        (16, 8, 8, False, False),
        (32, 8, 8, False, False),
        (2, 8, 2, False, False),
        (2, 1, 8, False, True),
    ],
)
def test_it_pays_where_it_saves_more_rows_than_its_steps_cost(nodes, each, top_k, early, late):
    seats = [rank // each for rank in range(nodes * each)]
    assert (pays(seats, top_k, False), pays(seats, top_k, True)) == (early, late)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("ranks", [16, 32, 64, 128, 256])
def test_it_pays_where_the_model_of_larger_groups_says(ranks, late):
    faster = pair(H100, ranks, True, late) < pair(H100, ranks, False, late)
    assert pays([rank // NODE_RANKS for rank in range(ranks)], 8, late) == faster


def test_a_daemon_is_known_by_its_socket_under_any_path(daemon, tmp_path, monkeypatch):
    os.symlink(daemon.socket, mounted := tmp_path / "mounted.sock")
    monkeypatch.setenv("EXPERTD_SOCKET", str(mounted))
    assert node_of(None) == node_of(str(daemon.socket)) != node_of(str(tmp_path / "absent.sock"))
