"""Messages between daemons that are damaged, repeated or lost, and the cap on bytes in flight."""

import time

import pytest
from link_tools import CAP, CHUNK, collect, damaged, publish_everything, sent

from harness.control import ask
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape

# A round with every token in use has parcels of several chunks; one with two has enclosed ones.
SHAPE = Shape(4, hidden=7168, max_tokens=48)


def rounds(me):
    for seed in range(6):
        me.group.round(me.group.traffic(seed, tokens=(2, 48)[seed % 2], empty=0))


def drops(daemon):
    (rail,) = daemon.status()["rails"]
    return {kind: count for kind, count in rail["dropped"].items() if count}


@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        ("repeat", "repeated"),
        ("truncate", "truncated"),
        ("cut_header", "truncated"),
        ("lengthen", "too_long"),
        ("overrun", "too_long"),
        ("rekey", "unknown_group"),
        ("resource", "malformed"),
        ("garble", "malformed"),
    ],
)
def test_a_bad_message_is_dropped_and_counted(pool, damage, kind):
    cluster = damaged(pool, f"{damage} 3")
    pool.team(CPU, 4, cluster).join(SHAPE).run(rounds)
    counted = drops(cluster[1])
    # Damage makes the receiver ask for all that is unacknowledged again.
    assert kind in counted and set(counted) <= {kind, "repeated"}


@pytest.mark.parametrize("damage", ["repeat 1000000", "garble 23"], ids=["sound", "damaged"])
@pytest.mark.usefixtures("each_transport")
def test_parcels_that_are_shipped_while_they_are_written_arrive_whole(pool, damage):
    def body(me):
        for seed in range(4):
            unfolded = seed == 3
            traffic = me.group.traffic(seed, tokens=192, weighted=not unfolded)
            me.group.round(traffic, unfolded=unfolded, memory="ordinary")

    ranks = pool.team(CPU, 3, damaged(pool, damage, "--pollers", "hot"))
    ranks.join(Shape(3, top_k=2, hidden=7168, max_tokens=192)).run(body, timeout=90)


@pytest.mark.usefixtures("each_transport")
def test_a_sound_group_has_nothing_dropped_or_reset(pool):
    cluster = pool.daemon(nodes=2)
    pool.team(CPU, 4, cluster).join(SHAPE).run(rounds)
    for daemon in cluster.daemons:
        assert not drops(daemon)
        assert [peer["resets"] for peer in daemon.status()["peers"]] == [0]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("damage", ["replace", "fail", "disconnect"])
@pytest.mark.usefixtures("each_transport")
def test_what_is_lost_is_shipped_again(pool, damage, depth):
    cluster = damaged(pool, f"{damage} 29", nodes=(0, 1))
    ranks = pool.team(CPU, 4, cluster).join(SHAPE, depth=depth)
    ranks.run(rounds, timeout=90)
    assert all(daemon.status()["peers"][0]["resets"] > 0 for daemon in cluster.daemons)


@pytest.fixture
def hold(tmp_path):
    return tmp_path / "hold"


@pytest.fixture
def large(pool, hold):
    """Rank 0 has published 7 MB, but its daemon is at the cap, and gets no receipts."""
    flags = "--in-flight", "512K", "--grace-period", "60s"
    cluster = damaged(pool, "hold 1", *flags, nodes=(1,), DAMAGE_FILE=str(hold))
    ranks = pool.team(CPU, 2, cluster).join(Shape(2, hidden=7168, max_tokens=512))
    ranks.run(lambda me: me.group.round(me.group.traffic(tokens=0)))  # Proves the link.
    hold.touch()
    ranks.only(0).run(publish_everything)
    until(lambda: sent(cluster[0]) >= CAP, "the cap is reached")
    return ranks


@pytest.mark.usefixtures("each_transport")
def test_no_more_than_the_cap_is_sent_without_a_receipt(large, hold):
    time.sleep(0.5)
    assert sent(large.daemon[0]) < CAP + CHUNK + (64 << 10)
    hold.unlink()
    large.only(1).run(publish_everything)
    large.run(collect)
    assert sent(large.daemon[0]) > 6 << 20


def test_a_parcel_behind_the_cap_is_queued_from_when_it_was_published(pool, large, hold):
    small = pool.team(CPU, 2, large.daemon).join(Shape(2))
    small.run(publish_everything)
    until(lambda: small.statuses()[0]["epoch"] == 1, "rank 0 has published")
    time.sleep(0.5)
    hold.unlink()
    large.only(1).run(publish_everything)
    for team in (small, large):
        team.run(collect)
    groups = ask(large.daemon[1], "Records", local_only=True).nodes[0].groups
    behind, held = sorted(
        (group.members[0].records[-1].shipments[0] for group in groups), key=lambda s: s.bytes
    )
    assert behind.waking_ns + behind.queued_ns > 0.4e9 and behind.queued_ns > behind.waking_ns
    assert behind.sending_ns == 0
    assert held.sending_ns > 0.4e9 and held.bytes > 6 << 20


def test_a_small_parcel_overtakes_another_group_s_large_one(pool, large, hold):
    small = pool.team(CPU, 2, large.daemon).join(Shape(2))
    small.run(publish_everything)
    hold.write_text("1")  # One receipt, which makes room for two or three chunks.
    small.run(collect)
    assert sent(large.daemon[0]) < 2 << 20


@pytest.mark.usefixtures("each_transport")
def test_a_daemon_ships_what_its_last_rank_published_before_leaving(large, hold):
    large.only(1).run(publish_everything)
    large.only(0).run(lambda me: me.group.leave())
    until(lambda: [each["state"] for each in large.statuses()] == ["ended"], "rank 0 has gone")
    assert sent(large.daemon[0]) < 1 << 20
    hold.unlink()
    large.only(1).run(collect)
