"""Servers, clients and daemons come and go, and no answer changes."""

import signal

import numpy as np
import pytest

from harness.cluster import Cluster, Topology
from harness.experts import (
    POISON,
    Process,
    answer_next,
    check,
    connect,
    expected,
    make,
    multiply,
    next_batch,
    only_for,
    run_for_ever,
    serve,
    server_process,
    servers,
    serving,
    shards,
    until_queued,
    until_serving,
)
from harness.happenings import past_events, until_logged
from harness.network import private_network
from harness.pool import until, until_met
from harness.rank import fails


def sent(client, call):
    pending = client.run(*call, wait=False)
    return lambda: np.testing.assert_array_equal(pending.wait(), expected(*call))


def test_a_request_waits_for_its_shard_and_is_named(nodes, keep):
    keep(serving(nodes[-1], 0))
    is_answered = sent(keep(connect(nodes[0])), make(0, 9))
    until_logged(nodes[0], 'shard 1 of pool "p" has no server')
    until(lambda: [s["waiting_requests"] for s in shards(nodes[0])] == [0, 1], "one waits")
    assert "shard_unserved" in [event["kind"] for event in past_events(nodes[0])]
    keep(serving(nodes[-1], 1))
    is_answered()


def test_a_timeout_names_the_shard(daemon, keep):
    keep(serving(daemon, 0))
    with fails("timeout", 'pool "p"', "shard 1"):
        keep(connect(daemon, timeout=0.5)).run(*only_for(7))


def test_what_a_killed_server_had_taken_or_queued_goes_to_another(nodes, keep):
    doomed = keep(server_process(nodes[-1], 0, delay=100))
    client = keep(connect(nodes[0], patience=100))
    taken = sent(client, only_for(0, 3))
    until(lambda: doomed.count, "it has taken one")
    queued = sent(client, only_for(1, 4))
    until_queued(nodes[-1], 2)
    heir = keep(serving(nodes[-1], 0))
    doomed.kill()
    taken(), queued()
    assert sorted(heir.sizes) == [3, 4]  # The first is tried again alone.


def test_a_server_that_is_told_to_leave_answers_what_it_has_taken(nodes, keep):
    leaving = keep(server_process(nodes[-1], 0, delay=0.3))
    is_answered = sent(keep(connect(nodes[0])), only_for(0))
    until(lambda: leaving.count, "it has taken one")
    leaving.signal(signal.SIGTERM)
    assert leaving.wait() == 0
    is_answered()


def test_a_stuck_server_is_passed_over_and_its_late_answer_is_dropped(nodes, keep):
    stuck = keep(serve(nodes[-1], 0))
    client = keep(connect(nodes[0], patience=0.2, depth=1))
    is_answered = sent(client, only_for(0, 2))
    batch = next_batch(stuck)
    with serving(nodes[-1], 0):
        is_answered()
        assert "stuck" in [server["state"] for server in servers(nodes[0])]
        client.run(*only_for(1, 2))
    is_answered = sent(client, only_for(0, 2, value=2))
    stuck.answer(multiply(stuck, batch) + 1, batch)
    answer_next(stuck)
    is_answered()
    until_serving(nodes[0], 1)


def test_a_shards_only_server_may_be_as_slow_as_it_likes(nodes, keep):
    slow = keep(serve(nodes[-1], 0))
    is_answered = sent(keep(connect(nodes[0], patience=0.05)), only_for(0))
    batch = next_batch(slow)
    until_logged(nodes[0], "has answered nothing for 50 ms")
    slow.answer(multiply(slow, batch), batch)
    is_answered()
    assert slow.take().tokens == 0


def test_a_request_that_crashes_servers_fails_alone(nodes, keep):
    clients = [keep(connect(nodes[0], patience=100)) for _ in range(2)]
    first = keep(server_process(nodes[-1], 0, linger=1, max_tokens=3))
    x, ids, weights = (
        np.concatenate(a) for a in zip(only_for(0, 1, POISON), only_for(7), strict=True)
    )
    keep(serving(nodes[-1], 1))
    until_serving(nodes[0], 2)
    innocent = sent(clients[0], only_for(0, 2))
    poisoned = clients[1].run(x, ids, weights, wait=False)
    assert first.wait() == -signal.SIGKILL
    for _ in range(2):
        assert keep(server_process(nodes[-1], 0)).wait() == -signal.SIGKILL
    with pytest.raises(Exception, match='two servers of shard 0 of pool "p" crashed') as failed:
        poisoned.wait()
    assert failed.value.status == "unanswered" and np.isnan(failed.value.out[0]).all()
    np.testing.assert_array_equal(failed.value.out[1], expected(x, ids, weights)[1])
    keep(serving(nodes[-1], 0))
    innocent()
    check(clients[1])


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=lambda n: n.name)
def test_a_client_that_stops_or_dies_holds_nobody_up(nodes, keep, number):
    for shard in range(2):
        keep(serving(nodes[-1], shard))
    other = keep(Process(run_for_ever, nodes[0].socket))
    until(lambda: other.count > 5, "it runs")
    other.signal(number)
    client = keep(connect(nodes[0]))
    for seed in range(20):
        check(client, seed)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
@pytest.mark.parametrize("node", [0, -1], ids=["clients", "servers"])
def test_a_daemons_successor_goes_on_with_what_was_in_flight(nodes, keep, node, number):
    slow = keep(serve(nodes[-1], 0))
    quick = keep(serving(nodes[-1], 1))
    client = keep(connect(nodes[0], patience=100))
    half_answered = sent(client, make(0, 9))
    batch = next_batch(slow)
    until(lambda: quick.sizes, "the other shard has answered")
    queued = sent(client, only_for(0))
    nodes[node].replace(number)
    slow.answer(multiply(slow, batch), batch)
    slow.close()
    keep(serving(nodes[-1], 0))
    half_answered(), queued()
    check(client)


def test_a_frozen_daemons_servers_are_passed_over(two_nodes, keep):
    keep(server_process(two_nodes[1], 0))
    client = keep(connect(two_nodes[0], patience=0.2))
    sent(client, only_for(0))()
    two_nodes[1].signal(signal.SIGSTOP)
    is_answered = sent(client, only_for(0))
    with serving(two_nodes[0], 0):
        is_answered()
    two_nodes[1].signal(signal.SIGCONT)
    sent(client, only_for(1))()


@pytest.mark.parametrize("outlasts_grace", [False, True])
def test_a_request_outlasts_a_partition(keep, outlasts_grace):
    network = keep(private_network(2))
    cluster = until_met(keep(Cluster(Topology(2), "--grace-period", "2s", network=network)))
    server = keep(serve(cluster[1], 0))
    is_answered = sent(keep(connect(cluster[0])), only_for(0))
    batch = next_batch(server)
    (network.cut if outlasts_grace else network.cut_all_but_grpc)(1)
    server.answer(multiply(server, batch), batch)
    server.close()
    keep(serving(cluster[1], 0))
    until_logged(cluster[0], "has been silent" if outlasts_grace else "lost its link")
    network.heal(1)
    is_answered()
