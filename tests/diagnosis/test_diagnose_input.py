"""Bad flags, and hostile text and numbers in a report."""

import json
import random

import pytest

from diagnosis.crafted import MS

HOSTILE = '"}],\\ %s%n \x1b[2J\n\u009b é'
SAFE = '"}],\\ %s%n ?[2J??? é'


def troubled(craft):
    """A report with a finding of every family."""
    group = craft((0, 0, 1, 1), rdma=True)
    for round in range(12):
        pause = 60 * MS * (round % 3 == 0)
        group.rounds(
            1,
            work=lambda rank, pause=pause: pause + MS + 20 * MS * (rank == 3),
            moving=pause + MS,
            transit=4 * MS,
        )
        group.marked("nccl", MS, MS)
    group.load([900] + [10] * 7).wait([0, 1], [2, 3]).hang([2], "nccl")
    group.networks[0].devices[0].counters.add(name="pause", per_second=5)
    group.networks[0].devices.add(name="mlx5_1:1", transport="rdma", state="down")
    group.networks[0].peers[0].fell_back = True
    group.report.missing.add(node="gone", address="there", reason="why")
    return group


def fields_of(message):
    """Every single field that is set, in it and below."""
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from fields_of(inner)
        elif isinstance(value, int | float | str):
            yield message, field


@pytest.mark.parametrize("tail", [HOSTILE, "é" * 3000], ids=["escapes", "long"])
def test_text_stays_text(craft, tail):
    group = troubled(craft)
    kinds = [finding["kind"] for finding in group.findings()]
    assert len(set(kinds)) == 8
    for message, field in list(fields_of(group.report)):
        value = getattr(message, field.name)
        if isinstance(value, str) and field.name not in ("kind", "state", "transport", "device"):
            setattr(message, field.name, value + tail)
    findings = group.findings()
    assert [finding["kind"] for finding in findings] == kinds
    assert findings[0]["group"] == "moe" + (SAFE if tail == HOSTILE else tail)
    assert all(line.isprintable() for line in group.output().split("\n"))


def test_bytes_that_are_not_utf8_are_replaced(craft):
    text = troubled(craft).output(
        "--json", change=lambda raw: raw.replace(b"pod-3", b"pod\xff\xc3")
    )
    assert "pod??" in [finding.get("label") for finding in json.loads(text)["findings"]]


@pytest.mark.parametrize("seed", range(20))
def test_any_numbers_give_valid_output(craft, seed):
    group, rng = troubled(craft), random.Random(seed)
    for message, field in list(fields_of(group.report)):
        if field.type == field.TYPE_DOUBLE:
            setattr(message, field.name, rng.choice([float("nan"), float("inf"), -1, 1e308]))
        elif field.type in (field.TYPE_UINT32, field.TYPE_UINT64) and rng.random() < seed / 40:
            top = 2 ** (32 if field.type == field.TYPE_UINT32 else 64) - 1
            setattr(message, field.name, rng.choice([0, 1, 5, 1024, top // 2 + 1, top]))
    group.members[0].waiting.ranks.extend([0, 4, 2**32 - 1])
    assert all(None not in finding.values() for finding in group.findings())
    assert not {"nan", "-nan", "inf"} & set(group.text().split())


def test_a_report_with_empty_parts_gives_no_finding(craft):
    group = craft()
    group.report.nodes[0].groups.add()
    for member in group.members:
        member.records.add()
        member.spans.add()
        member.waiting.stalled = True
    group.expect()


def test_group_chooses_one_and_must_exist(craft):
    group = craft().end("rank_lost", "it died")
    group.report.nodes[0].groups.add(name="other", id="2", state="running", ranks=1)
    group.expect(flags=("--group", "other"))
    result = group.run("--group", "mo")
    assert result.returncode == 1 and b'has no group "mo"' in result.stderr


def test_a_cut_file_is_refused(craft):
    result = craft().rounds(2).run(change=lambda raw: raw[:-3])
    assert result.returncode == 1 and b"is not a whole file of records" in result.stderr


@pytest.mark.parametrize("threshold", ["soon", "-1ms", "2h"])
def test_a_bad_threshold_is_refused(craft, threshold):
    result = craft().run(f"--threshold={threshold}")
    assert result.returncode == 2 and b"--threshold takes a time" in result.stderr
