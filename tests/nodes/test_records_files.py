"""A stalled or failed group's records are written out, and outlive it."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness.build import BIN
from harness.control import Control
from harness.happenings import HOSTILE, lone_rank, past_events, stalled, until_logged
from harness.network import private_network
from harness.nodes import CPU, round_fails
from harness.records import HEADER
from harness.reference import Shape

SAMPLE = Path(__file__).with_name("version-1.records")
WRITTEN, NOT_WRITTEN = '" are in /', '" are not written: '


def report_in(path, daemon):
    content = path.read_bytes()
    assert content.startswith(HEADER)
    with Control(daemon) as control:
        return control.type("Report").FromString(content[len(HEADER) :])


def stall_alone(daemon, name="g", times=1):
    """Stays between two marks until the daemon has said what became of the records."""
    with lone_rank(daemon, name) as group, group.mark("long"):
        until_logged(daemon, 'the records of group "', times)


def test_a_stall_and_a_death_each_leave_a_file_with_every_node(pool):
    cluster = pool.daemon("--stall-after", "2s", nodes=2)
    daemon, folder = cluster[0], Path(cluster[0].socket + ".records")
    ranks = pool.team(CPU, 2, cluster).join(Shape(2), name=HOSTILE)
    ranks.run(None)
    until_logged(daemon, "left")
    ranks.join(Shape(2), name=HOSTILE).round()
    assert not folder.exists()
    with stalled(ranks, 1):
        until_logged(daemon, WRITTEN)
    ranks.workers[1].kill()
    ranks.only(0).run(round_fails("rank 1"))
    until_logged(daemon, WRITTEN, 2)

    assert folder.stat().st_mode & 0o777 == 0o700
    files = sorted(folder.iterdir())
    written = [event for event in past_events(daemon) if event["kind"] == "records_written"]
    assert [event["text"].split(" are in ")[1] for event in written] == list(map(str, files))
    stall, death = ([node.groups for node in report_in(file, daemon).nodes] for file in files)
    assert [[group.name for group in groups] for groups in stall + death] == [[HOSTILE]] * 4
    assert stall[0][0].members[0].waiting.ranks == [1]
    assert death[0][0].status == "rank_lost"
    assert [len(groups[0].members[0].records) for groups in death] == [4, 4]


def test_a_daemon_that_stops_still_writes_what_is_pending(pool, tmp_path):
    cluster = pool.daemon(
        "--grace-period", "10m", nodes=2, each={0: {"flags": ["--records-dir", tmp_path / "new"]}}
    )
    ranks = pool.team(CPU, 4, cluster).join()
    ranks.round()
    cluster[1].signal(signal.SIGSTOP)
    ranks.workers[0].kill()
    ranks.only(1).run(round_fails("rank 0"))
    until_logged(cluster[0], "died")
    cluster[0].stop()
    cluster[1].signal(signal.SIGCONT)
    (file,) = (tmp_path / "new").iterdir()
    report = report_in(file, cluster[1])
    assert [node.node for node in (*report.nodes, *report.missing)] == ["node-0", "node-1"]
    assert (len(report.nodes), report.nodes[0].groups[0].status) == (1, "rank_lost")


@pytest.mark.parametrize("trap", ["link", "open folder", "file"])
def test_the_default_folder_must_be_the_daemons_own(pool, tmp_path, trap):
    daemon = pool.daemon("--stall-after", "50ms", nodes=1)[0]
    folder = Path(daemon.socket + ".records")
    tmp_path.chmod(0o700)
    if trap == "link":
        folder.symlink_to(tmp_path)
    elif trap == "file":
        folder.touch(0o600)
    else:
        folder.mkdir()
        folder.chmod(0o777)
    stall_alone(daemon)
    assert f"{NOT_WRITTEN}{folder} is not a private folder" in daemon.log()
    assert trap == "file" or not os.listdir(folder)


def test_files_are_bounded_in_rate_and_number_and_no_other_is_removed(pool, tmp_path):
    old = [f"expertd-20200101T0000{n:02}.000Z-stall-g-00000000.records" for n in range(31)]
    old[0] += ".part"
    for name in [*old, "a.records"]:
        (tmp_path / name).touch()
    daemon = pool.daemon("--stall-after", "50ms", "--records-dir", tmp_path, nodes=1)[0]
    stalls = 0
    while NOT_WRITTEN not in daemon.log():
        stalls += 1
        assert stalls < 12
        stall_alone(daemon, f"g{stalls}", stalls)
    assert "after 8 stalls, a file is written only every 30 s" in daemon.log()
    assert stalls > 8
    names = sorted(os.listdir(tmp_path))
    assert len(names) == 33
    assert names[: 1 - stalls] == ["a.records", *old[stalls - 2 :]]


def test_files_are_bounded_in_size(pool, tmp_path):
    old = [f"expertd-2020010{n}T000000.000Z-stall-g-00000000.records" for n in (1, 2)]
    for name in old:
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 200 << 20)
    stall_alone(pool.daemon("--stall-after", "50ms", "--records-dir", tmp_path, nodes=1)[0])
    assert sorted(os.listdir(tmp_path))[:-1] == old[1:]


def test_files_can_be_turned_off(pool):
    daemon = pool.daemon("--stall-after", "50ms", "--records-dir", "none", nodes=1)[0]
    with lone_rank(daemon, "g") as group, group.mark("long"):
        until_logged(daemon, "is stalled")
    daemon.stop()
    assert "records" not in daemon.log()


def test_a_full_disk_is_logged_and_leaves_nothing_behind(pool, tmp_path):
    with private_network(1) as network:
        host = network.hosts[0]
        host.run(f"cd {tmp_path}; mount -t tmpfs -o size=4k none .; echo >{tmp_path}/filler")
        flags = "--stall-after", "50ms", "--records-dir", tmp_path
        daemon = pool.daemon(*flags, nodes=1, network=network)[0]
        stall_alone(daemon)
        assert f"cannot write in {tmp_path}: No space left on device" in daemon.log()
        assert host.run(f"ls -A {tmp_path}; rm {tmp_path}/filler") == "filler\n"
        stall_alone(daemon, "h", 2)
        assert WRITTEN in daemon.log()
        daemon.stop()


def test_a_file_of_version_1_still_opens():
    command = [BIN / "expertctl", "diagnose", "--json", "--file", SAMPLE]
    diagnosis = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    (stall,) = [finding for finding in diagnosis["findings"] if finding["kind"] == "stall"]
    assert [stall[key] for key in ("group", "rank", "label", "epoch")] == ["moe", 1, "pod-1", 3]
