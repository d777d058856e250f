import fcntl
import re
from types import SimpleNamespace

from daemon_tools import address_once_ready, is_healthy, launched

from harness.happenings import lone_rank


def test_a_log_that_nobody_reads_holds_up_nothing_and_tells_of_its_loss(folder, own):
    with launched(*own) as process:
        address = address_once_ready(process)
        room = fcntl.fcntl(process.stderr, fcntl.F_GETPIPE_SZ)
        groups = room // 300 + 10  # Each has two lines of over 150 bytes.
        for number in range(groups):
            with lone_rank(SimpleNamespace(socket=str(folder / "s")), f"{number:0127}") as group:
                group.barrier()
        assert is_healthy(address)
        kept = process.stderr.buffer.read1(room).decode()
        process.terminate()
        rest = process.stderr.read()
    lost = sum(map(int, re.findall(r"has lost (\d+) lines", kept + rest)))
    assert lost > 0
    assert (kept + rest).count('group "') + lost == 2 * groups
