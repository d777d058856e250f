"""expertctl top, in plain frames and on a pty that a terminal emulator reads."""

import contextlib
import fcntl
import itertools
import os
import pty
import select
import signal
import subprocess
import termios
import threading

import pytest
from ctl_tools import TIMEOUT, mock_control
from report_tools import MS, SECOND, TAMED, hostile, operation, output, rows, together
from report_tools import with_late_rank as late

from harness.build import BIN
from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape

pyte = pytest.importorskip("pyte")
ENTER, LEAVE = b"\x1b[?1049h", b"\x1b[?7h\x1b[?25h\x1b[?1049l"


@pytest.fixture
def serve(pack):
    """Starts a server whose nth reply to Stats is reply(n), and gives its address."""
    with contextlib.ExitStack() as stack:

        def start(reply):
            calls = itertools.count()
            return stack.enter_context(mock_control(Stats=lambda: pack(reply(next(calls)))))

        yield start


def growing(ranks, culprit, **fields):
    return lambda n: late(ranks, culprit, 100 * (n + 1), age_ns=(n + 1) * SECOND, **fields)


class Terminal(contextlib.AbstractContextManager):
    def __init__(self, address, size=(24, 80), **variables):
        self.master, self.slave = pty.openpty()
        self.screen = pyte.Screen(size[1], size[0])
        self._stream, self.raw = pyte.ByteStream(self.screen), b""
        self.resize(*size)
        self.modes = termios.tcgetattr(self.slave)
        # setsid makes it the controlling terminal, so that keys and resizes become signals.
        self.process = subprocess.Popen(
            ["setsid", "--ctty", BIN / "expertctl", "top", "--addr", address]
            + ["--interval", "100ms", "--timeout", "10m"],
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            env={**os.environ, "TERM": "xterm-256color", "NO_COLOR": "", **variables},
        )

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, height, width):
        self.screen.resize(height, width)
        self.screen.reset()
        size = b"".join(n.to_bytes(2, "little") for n in (height, width, 0, 0))
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)

    def read(self):
        if select.select([self.master], [], [], 0)[0]:
            data = os.read(self.master, 1 << 16)
            self.raw += data
            self._stream.feed(data)
        return "\n".join(self.screen.display)

    def shows(self, *texts):
        def found():
            screen = self.read()
            return all(text in screen for text in texts) and screen

        return until(found, lambda: f"it shows {texts}:\n{self.read()}", TIMEOUT)

    def press(self, keys):
        os.write(self.master, keys)

    def is_restored(self):
        self.read()
        return self.raw.endswith(LEAVE) and termios.tcgetattr(self.slave) == self.modes

    def end(self):
        until(self.is_restored, "the terminal is restored", TIMEOUT)
        return self.process.wait(TIMEOUT)


def test_plain_frames_show_only_the_last_interval(serve):
    def reply(n):
        """Rank 1 was late for 100 s. In the next 2 s rank 2's parcels were slow."""
        made = late(4, 1, 10_000, age_ns=(100 + 2 * n) * SECOND)
        made["nodes"][0]["network"] = {"devices": [{"name": "eth0", "bytes_sent": n << 21}]}
        for member in made["nodes"][0]["groups"][0]["members"] if n else []:
            before, more = member["operations"][0], operation(50, 0, 20 * MS, MS)
            for part in ("total", "peer", "network", "moving"):
                for field in ("count", "sum_ns"):
                    more[part][field] += before[part][field]
            member["operations"] = [more]
            member["waits"] = [*member.get("waits", []), {"rank": 2, "network_ns": SECOND}]
        return made

    text = output(f"top --addr {serve(reply)} --interval 50ms --count 2 --timeout 60")
    assert "\x1b" not in text
    first, second = text.split("over the last 2.0 s")
    assert ["rank 0", ".", "50", ".", "."] in rows(first)
    assert ["rank 0", ".", ".", "50n", "."] in rows(second)
    assert ["dispatch", "25.0", "21.0 ms", "0", "20.0 ms", "1.0 ms", "42.0 ms"] in rows(second)
    assert ["node-0", "eth0", "1.0 MiB", "0 B", "-"] in rows(second)


@pytest.mark.parametrize(
    ("way", "status"),
    [(b"q", 0), (b"\x03", 0), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGHUP, -signal.SIGHUP)],
)
def test_every_way_out_restores_the_terminal(serve, way, status):
    with Terminal(serve(growing(4, 2))) as terminal:
        terminal.shows("over the last 1.0 s", "Awaited longest: rank 2")
        assert ENTER in terminal.raw
        assert termios.tcgetattr(terminal.slave) != terminal.modes
        (terminal.press if isinstance(way, bytes) else terminal.process.send_signal)(way)
        assert terminal.end() == status


def test_ctrl_z_gives_the_terminal_back_until_it_goes_on(serve):
    with Terminal(serve(growing(4, 2))) as terminal:
        terminal.shows("Group moe")
        terminal.press(b"\x1a")  # With no shell above it, it is not really stopped.
        until(lambda: terminal.read() and LEAVE + ENTER in terminal.raw, "it left and came back")
        terminal.press(b"q")
        assert terminal.end() == 0


def test_q_does_not_wait_for_a_daemon_that_is_silent(serve):
    asked, released = threading.Event(), threading.Event()

    def hang(_):
        asked.set()
        released.wait()
        return {}

    try:
        with Terminal(serve(hang)) as terminal:
            assert asked.wait(TIMEOUT)
            terminal.press(b"q")
            assert terminal.end() == 0
    finally:
        released.set()


def test_ranks_are_binned_to_fit_and_follow_a_resize(serve):
    with Terminal(serve(growing(256, 201, nodes=8))) as terminal:
        terminal.shows("most of 16x16", "240-255", "Awaited longest: rank 201 on node-6")
        terminal.resize(45, 150)
        terminal.shows("most of 8x8", "248-255", "Awaited longest: rank 201")
        terminal.resize(3, 10)
        terminal.shows("expertd no", "Group moe:")
        terminal.press(b"q")
        assert terminal.end() == 0


@pytest.mark.parametrize("refusal", ["", "1"])
def test_colour_unless_refused(serve, refusal):
    with Terminal(serve(growing(4, 2)), NO_COLOR=refusal) as terminal:
        terminal.shows("50", "Awaited longest")
        colours = {cell.bg for line in terminal.screen.buffer.values() for cell in line.values()}
        assert len(colours) == (1 if refusal else 3)


def test_tab_pages_through_groups_and_stalls_show_on_every_page(serve):
    made = together(*(late(4, 1, name=name) for name in ("one", "two", "three")))
    waiting = {"epoch": 7, "kind": "combine", "ranks": [1], "for_ns": 6 * SECOND, "stalled": True}
    made["nodes"][0]["groups"][2]["members"][0]["waiting"] = waiting
    stall = "STALLED three, rank 0: waiting 6.0 s for rank 1 at epoch 7 (combine)"
    with Terminal(serve(lambda _: made)) as terminal:
        for name in ("one", "two", "three", "one"):
            terminal.shows(f"Group {name}:", stall)
            terminal.press(b"\t")
        terminal.resize(60, 80)
        terminal.shows("Group one:", "Group two:", "Group three:")


def test_names_send_no_escape_to_the_terminal(serve):
    with Terminal(serve(lambda _: hostile())) as terminal:
        terminal.shows(f"Group {TAMED}:", f"mark {TAMED}", f"STALLED {TAMED}")
        assert not any(text in terminal.raw for text in (b"\x1b[2J", b"\x07", b"\xc2\x9b"))


def test_it_outlives_a_real_daemon(pool):
    cluster = pool.daemon()
    team = pool.team(CPU, 2, cluster).join(Shape(2))
    team.round()
    with Terminal(cluster[0].address) as terminal:
        terminal.shows(f"Group {team.name} (job test): 2 ranks", "dispatch", "combine")
        cluster[0].stop()
        terminal.shows("no daemon answers")
        cluster.restart(0)
        terminal.shows("No groups.")
        terminal.press(b"q")
        assert terminal.end() == 0
