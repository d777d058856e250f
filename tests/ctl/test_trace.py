"""expertctl trace: valid nesting, and clocks aligned against a timeline that the test knows."""

import json
import random
from collections import defaultdict
from decimal import Decimal
from itertools import pairwise

import pytest
from ctl_tools import run
from report_tools import MS, SECOND, US, output, report, together

from harness.nodes import CPU
from harness.reference import Shape

SINCE_1970 = 1_798_000_000_123_456_789
# Each rank's clock: its offset, and its drift.
CLOCKS = [(0, 0), (37 * SECOND + 11, 80e-6), (-5000 * SECOND, -120e-6), (900 * US, 3e-6)]


def tracks_of(text):
    """Slices in nanoseconds by (process, thread), once they are seen to nest."""
    events = json.loads(text, parse_float=Decimal)["traceEvents"]
    names = {(e["name"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    tracks, stacks = defaultdict(list), defaultdict(list)
    for event in (event for event in events if event["ph"] != "M"):
        assert event["ph"] == "X" and event["ts"] >= 0 and event["dur"] >= 0
        begin, end = int(event["ts"] * 1000), int((event["ts"] + event["dur"]) * 1000)
        key = names["process_name", event["pid"]], names["thread_name", event["tid"]]
        stack = stacks[key]
        assert not tracks[key] or tracks[key][-1]["begin"] <= begin
        while stack and stack[-1] <= begin:
            stack.pop()
        assert not stack or end <= stack[-1], event
        tracks[key].append(event | {"begin": begin, "end": end, "depth": len(stack)})
        stack.append(end)
    return tracks


def named(tracks, rank, name, suffix=""):
    (slices,) = (s for (_, thread), s in tracks.items() if thread == f"moe rank {rank}{suffix}")
    return [each for each in slices if each["name"] == name]


def stamp(rank, ns, wander=0):
    offset, drift = CLOCKS[rank]
    return SINCE_1970 + offset + ns + round(ns * drift + rank * wander * (ns / SECOND) ** 2)


def simulate(late, transit, period, wander):
    """Ranks with a clock and a node each. Gives their records, and their true publishes."""
    dice, ranks = random.Random(1), range(len(CLOCKS))
    members, truth = [{"gpu": f"GPU-{r}", "records": []} for r in ranks], [[] for _ in ranks]
    for epoch in range(1, 201):
        sent = [epoch * period + dice.randrange(30 * US) + late.get(r, 0) for r in ranks]
        for rank in ranks:
            last = max((r for r in ranks if r != rank), key=sent.__getitem__)
            own, noise = sent[rank], dice.randrange(2 * US)
            arrived = max(own, sent[last] + transit + noise)
            network = min(transit, arrived - own)
            times = {"entered": own - 9 * US, "freed": own - 9 * US, "published": own}
            times |= {"collecting": own, "arrived": arrived, "resumed": arrived}
            times |= {"done": arrived + 7 * US}
            record = {f"{name}_ns": stamp(rank, ns, wander) for name, ns in times.items()}
            record |= {"epoch": epoch, "kind": "dispatch", "network_ns": network}
            record["waits"] = [{"rank": last, "peer_ns": arrived - own - network}]
            members[rank]["records"].append(record)
            truth[rank].append(own)
    return members, truth


def assert_aligned(found, truth, within):
    """Each rank is as far from rank 0 as it truly was, but for the drift of one call."""
    for times, true_times in zip(found, truth, strict=True):
        for ns, first, true_ns, true_first in zip(
            times, found[0], true_times, truth[0], strict=True
        ):
            assert abs((ns - first) - (true_ns - true_first)) <= within


@pytest.mark.parametrize("nodes", [1, 4])
@pytest.mark.parametrize(
    ("late", "transit", "period", "wander", "within"),
    [
        ({}, 0, 100 * US, 0, 4 * US),
        ({2: 80 * MS}, 0, 100 * MS, 0, 4 * US),
        ({0: 80 * MS}, 10 * MS, 100 * MS, 0, 30 * US),
        ({1: 5 * MS}, 0, SECOND, 20, 15 * US),
    ],
    ids=["even", "late-rank", "slow-link", "changing-drift"],
)
def test_offset_and_drifting_clocks_are_aligned(dump, nodes, late, transit, period, wander, within):
    members, truth = simulate(late, transit, period, wander)
    made = report(members, nodes, device="cuda" if nodes == 1 else "cpu")
    tracks = tracks_of(output(f"trace --file {dump(made)}"))
    published = [[s["end"] for s in named(tracks, rank, "publish")] for rank in range(4)]
    arrived = [[s["begin"] for s in named(tracks, rank, "collect")] for rank in range(4)]
    assert_aligned(published, truth, within)
    for epoch in range(200):
        assert max(p[epoch] for p in published) <= min(a[epoch] for a in arrived)
    for rank in range(4):
        lengths = [s["end"] - s["begin"] for s in named(tracks, rank, "collect")]
        assert abs(sorted(lengths)[100] - 7 * US) < 50
    for culprit in late:
        assert len(named(tracks, 3, f"wait for rank {culprit}")) == 200


def test_a_group_with_only_marks_is_aligned_by_their_ends(dump):
    truth = [[n * 50 * MS + (rank == 1) * 20 * MS for n in range(100)] for rank in range(4)]
    members = [{"gpu": f"GPU-{rank}", "spans": []} for rank in range(4)]
    for rank, member in enumerate(members):
        for n, began in enumerate(truth[rank]):
            span = {"label": "nccl", "number": n + 1, "began_ns": stamp(rank, began)}
            member["spans"].append(span | {"ended_ns": stamp(rank, n * 50 * MS + 21 * MS)})
    tracks = tracks_of(output(f"trace --file {dump(report(members, device='cuda'))}"))
    began = [[s["begin"] for s in named(tracks, rank, "nccl", " marks")] for rank in range(4)]
    assert_aligned(began, truth, US)


def record(epoch, *stamps, **fields):
    names = ("entered", "freed", "published", "collecting", "arrived", "resumed", "done")
    times = {f"{name}_ns": us * US for name, us in zip(names, stamps, strict=True)}
    return {"epoch": epoch, "kind": "dispatch"} | times | fields


def test_overlapping_halves_take_lanes_and_a_parcel_is_shown_once(dump):
    shipment = {
        "rank": 2,
        "queued_ns": US,
        "flight_ns": 4 * US,
        "from_device": "a",
        "to_device": "b",
    }
    waits = [{"rank": 2, "peer_ns": 5 * US}]
    first = record(1, 1, 2, 3, 10, 20, 21, 22, network_ns=5 * US, waits=waits, shipments=[shipment])
    reader = {
        "records": [first, record(2, 4, 4, 5, 23, 23, 23, 30), record(3, 9, 8, 7, 6, 5, 4, 3)]
    }
    source = {"records": [record(1, 1012, 1012, 1015, 1015, 1015, 1015, 1016)]}
    tracks = tracks_of(output(f"trace --file {dump(report([reader, reader, source], 2))}"))

    def slices(thread, node="node-0"):
        return [(s["name"], s["begin"] / US, s["end"] / US) for s in tracks[node, thread]]

    assert slices("moe rank 0") == [
        *[("dispatch", 0, 21), ("wait for slot", 0, 1), ("publish", 1, 2)],
        *[("wait for rank 2", 9, 14), ("wait for network", 14, 19), ("collect", 20, 21)],
    ]
    assert slices("moe rank 0 (2)") == [("dispatch", 3, 29), ("publish", 3, 4), ("collect", 22, 29)]
    assert slices("moe rank 2", "node-1")[1] == ("publish", 11, 14)
    parcel = [("from rank 2 (a to b)", 14, 19), ("queued", 14, 15), ("in flight", 15, 19)]
    assert slices("moe shipments") == parcel
    assert len(tracks) == 6


def test_groups_that_share_nothing_end_together_and_that_is_said(dump):
    on_gpu = {"gpu": "GPU-0", "records": [record(1, *[SINCE_1970 // US] * 7)]}
    on_cpu = {"records": [record(1, 1, 1, 1, 1, 1, 1, 9)]}
    made = together(report([on_cpu]), report([on_gpu], name="other", device="cuda"))
    done = run(f"trace --file {dump(made)}")
    assert "2 sets of ranks share no clock" in done.stderr
    assert [slices[0]["end"] for slices in tracks_of(done.stdout).values()] == [8 * US] * 2


def test_stamps_that_contradict_each_other_still_nest(dump):
    dice = random.Random(2)

    def damaged(epoch):
        stamps = sorted(dice.randrange(1, 2 ** dice.choice([8, 30, 54])) for _ in range(7))
        shipments = [{"rank": dice.randrange(6), "flight_ns": dice.randrange(2**64)}]
        return record(epoch, *stamps, network_ns=dice.randrange(2**20), shipments=shipments)

    members = [{"records": [damaged(epoch) for epoch in range(1, 300)]} for _ in range(4)]
    tracks = tracks_of(output(f"trace --file {dump(report(members, 4))}"))
    assert sum(s["name"] == "dispatch" for slices in tracks.values() for s in slices) == 4 * 299


def test_failures_are_named(dump, tmp_path):
    done = run(f"trace --output {tmp_path}/trace --file {dump(report([{}]))}")
    assert done.returncode == 1 and "no records to trace" in done.stderr
    assert not (tmp_path / "trace").exists()
    path = dump(report([{"records": [record(1, *range(1, 8))]}]))
    for target in ("/dev/full", tmp_path):
        done = run(f"trace --output {target} --file {path}")
        assert done.returncode == 1 and f"cannot write {target}" in done.stderr


def test_a_real_group_on_two_nodes(pool, tmp_path):
    cluster = pool.daemon(nodes=2)
    team = pool.team(CPU, 4, cluster).join(Shape(4))
    for seed in range(4):
        team.round(seed)
    path = tmp_path / "trace.json"
    assert not output(f"trace --addr {cluster[0].address} --timeout 60 --records 6 --output {path}")
    tracks = tracks_of(path.read_text())
    for rank in range(4):
        outer = [
            s
            for s in tracks[f"node-{rank // 2}", f"{team.name} (job test) rank {rank}"]
            if "args" in s
        ]
        assert [s["args"]["epoch"] for s in outer] == [3, 4, 5, 6, 7, 8]
        assert [s["name"] for s in outer] == ["dispatch", "combine"] * 3
        assert all(a["end"] <= b["begin"] for a, b in pairwise(outer))
    assert all(tracks[node, f"{team.name} (job test) shipments"] for node in ("node-0", "node-1"))
