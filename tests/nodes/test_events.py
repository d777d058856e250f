"""The stream of events, and the log."""

import json
import subprocess
import time

import grpc
import pytest

from harness.build import BIN
from harness.cluster import UCX
from harness.control import SMALL_WINDOW, Control
from harness.daemon import TIMEOUT
from harness.happenings import HOSTILE, lone_rank, past_events, stalled, until_logged
from harness.nodes import CPU, round_fails
from harness.reference import Shape

KEPT = 1024


def watch(control, **fields):
    stream = control.start("Events", **fields)
    stream.initial_metadata()
    return stream


def test_a_watcher_hears_of_a_stall_a_death_and_a_lost_peer(pool):
    cluster = pool.daemon("--stall-after", "2s", "--records-dir", "none", nodes=2)
    ranks = pool.team(CPU, 2, cluster).join(Shape(2))
    with Control(cluster[0]) as control:
        stream = watch(control, past=True)
        heard = [next(stream), next(stream)]
        with stalled(ranks, 1):
            heard.append(next(stream))
        heard.append(next(stream))
        ranks.workers[1].kill()
        heard.append(next(stream))
        ranks.only(0).run(round_fails("rank 1"))
        heard.append(next(stream))
        cluster[1].stop()
        heard.append(next(stream))
    kinds = ["peer_found", "group_started", "stall", "stall_over"]
    kinds += ["group_ended", "group_failed", "peer_lost"]
    assert [event.kind for event in heard] == kinds
    assert [event.group for event in heard] == ["", *[ranks.name] * 5, ""]
    assert [event.sequence for event in heard] == [1, 2, 3, 4, 5, 6, 7]
    assert "for rank 1" in heard[2].text
    assert all(event.node == "node-0" and event.text in cluster[0].log() for event in heard)
    assert all(abs(event.unix_ns / 1e9 - time.time()) < 300 for event in heard)


def test_a_watcher_gets_only_what_it_asks_for_and_the_last_words_of_a_daemon(daemon):
    lone_rank(daemon, "a").close()
    until_logged(daemon, "left")
    with Control(daemon) as control:
        fresh, one = watch(control), watch(control, group="b", past=True)
        with lone_rank(daemon, "a"), lone_rank(daemon, "b"):
            daemon.stop()
        assert [(e.sequence, e.group) for e in (next(fresh), next(fresh))] == [(3, "a"), (4, "b")]
        assert [next(one).kind, next(one).kind] == ["group_started", "group_ended"]
        with pytest.raises(grpc.RpcError, match="the daemon is stopping"):
            next(one)


def test_a_slow_watcher_loses_old_events_and_is_told_how_many(daemon):
    count = KEPT + 400
    with Control(daemon, SMALL_WINDOW) as control:
        stream = watch(control)
        for number in range(count // 2):
            lone_rank(daemon, f"{number:0127}").close()
        heard = [next(stream)]
        while heard[-1].sequence < count:
            heard.append(next(stream))
    losses = [event for event in heard if event.kind == "events_lost"]
    assert losses
    assert len(heard) - len(losses) + sum(event.lost for event in losses) == count
    assert [event["sequence"] for event in past_events(daemon)] == list(range(401, count + 1))


def test_expertctl_prints_events_as_they_come(daemon):
    command = [BIN / "expertctl", "events", "--past", "--addr", daemon.address]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes) as watcher, lone_rank(daemon, HOSTILE):
        try:
            assert f'Z group_started   group "{HOSTILE}" runs' in watcher.stdout.readline()
            (event,) = past_events(daemon, "--group", HOSTILE)
            assert (event["kind"], event["group"]) == ("group_started", HOSTILE)
            with Control(daemon) as control:
                assert list(event) == [
                    field.name for field in control.type("Event").DESCRIPTOR.fields
                ]
            assert past_events(daemon, "--group", "other") == []
            assert daemon.ctl("events", "--group", "a\tb").returncode == 2
        finally:
            daemon.stop()
        assert "the daemon is stopping" in watcher.communicate(timeout=TIMEOUT)[1]
    assert watcher.returncode == 1
    assert "no daemon answers" in daemon.ctl("events").stderr


def test_a_json_log_holds_only_json_even_from_libraries(pool):
    chatty = {"GRPC_VERBOSITY": "debug", "UCX_LOG_LEVEL": "info"}
    cluster = pool.daemon(*UCX, "--log-format", "json", nodes=2, env=chatty)
    pool.team(CPU, 2, cluster).join(Shape(2), name=HOSTILE).round()
    refused = subprocess.run(cluster[0].process.args, capture_output=True, timeout=TIMEOUT)
    assert "in use by another daemon" in json.loads(refused.stderr)["message"]
    cluster[0].stop()
    # UCX prints its first lines before main().
    log = cluster[0].log()
    lines = [json.loads(line) for line in log[log.index('{"time"') :].splitlines()]
    (started,) = [line for line in lines if line.get("event") == "group_started"]
    assert list(started) == ["time", "event", "group", "job", "message"]
    assert started["group"] == HOSTILE
    assert HOSTILE in started["message"]
    assert {"gRPC", "UCX", "ready:", "stopped"} <= {line["message"].split()[0] for line in lines}
