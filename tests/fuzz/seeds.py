"""Usage: seeds.py FUZZER FOLDER

Writes the inputs that a fuzzer starts from. They are the same every time.
"""

import random
import struct
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.messages import ALLOC, FREE, GOODBYE, JOIN, READY, REGION, TIMING, VERSION, message  # noqa: E402

MASK, SHARDS, BUFFER = 10, 13, 13
HEAR, ENTER, ATTEND, DEPART, TICK, TIME_OUT, REPORT, ASK_MASK = range(8)
MASKS, READMITS, RESUMES = 32, 64, 128
REGIONS_AT, POOL_AT = 16532, 18216  # In a join, from the end of its timeouts.


def flags():
    for line in (
        "--switch --switch=off --number 4k --choice OR_other --list 1,2,64",
        "--size 1.5MiB --size=512k --time 1m30.5s --time=200ms --time 2",
        "--text [::1]:7410",
        "--text é日本:1,10.0.0.2,[fe80::1%lo]:9,a-b.c",
        "--socket /s --listen 127.0.0.1:0 --node n --metrics-listen :9 --records-dir none",
        "--peers a,b:1 --grace-period 3s --in-flight 4MiB --gpu-path direct --gpu-windows host",
        "--cpu-kernels portable --log-format json --require-rdma --gid-index 3",
        "-h",
    ):
        yield line.replace(" ", "\n").encode()
    yield b"--text\nname=a socket=/a users=0,7 memory=1G groups=2 priority=low; name=default"
    yield b"--text\nname=b socket=/b connections=9 gpus=GPU-01234567-0123-0123-0123-0123456789ab"


def socket():
    def join(ranks=1, device=0, rest=b"", policy=0):
        shape = struct.pack("<13I28x", ranks, 4, 2, 8, 4, 0, device, 0, policy, 2, 0, 0, 64)
        body = b"moe".ljust(128, b"\0") + shape + struct.pack("<4I", 0, 0, 1000, 1000)
        return message(JOIN, body + rest)

    def region(kind, index=0, size=0, role=0):
        return message(kind, struct.pack("<6IQ", role, 0, index, 0, 0, 0, size))

    running = region(ALLOC, size=100) + message(READY) + message(TIMING) + region(FREE, 1)
    yield b"\0\0\0" + join() + running + region(ALLOC, size=1 << 60) + message(GOODBYE, bytes(4))
    yield b"\3\0\0" + join() + running + message(GOODBYE, b"\x0c\0\0\0a fault\x1b")
    yield b"\1\0\0" + join(ranks=2) + message(READY)
    yield b"\0\0\0" + join(device=1)
    masking = join(policy=1) + message(READY)
    yield b"\0\0\0" + masking + masking + join(policy=1) + region(FREE, 1) + message(1, bytes(4))
    yield b"\0\0\0" + masking + join() + region(MASK)
    yield b"\0\0\0" + join(rest=bytes(15_872) + b"label\n" * 700) + message(READY)
    label = b"label\n" * 22  # It has no end, but stops short of the ticket.
    yield b"\0\0\0" + join(rest=bytes(REGIONS_AT - len(label)) + label) + message(READY)
    for role in (1, 2):  # A pool's client, and its server.
        pool = struct.pack("<5I128s10I", role, 0, 100, 0, 10, b"m", 1, 4, 2, 8, *[0] * 6)
        joined = join(ranks=2, rest=bytes(POOL_AT) + pool) + message(READY)
        yield b"\0\0\0" + message(SHARDS, b"moe") + joined + message(GOODBYE, bytes(4))
    for role in (0, 3, BUFFER):
        resume = join(rest=bytes(REGIONS_AT) + struct.pack("<5I3Q", 1, 1, 1, 0, 0, 5, 1, 7))
        yield struct.pack("<BH", 1, len(resume)) + resume + region(REGION, 1, 4096, role)


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def protobuf(fields):
    """Takes values by field number. A list repeats the field, and a tuple holds a fixed64."""
    packed = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                packed += varint(number << 3) + varint(value)
            elif isinstance(value, tuple):
                packed += varint(number << 3 | 1) + struct.pack("<Q", *value)
            else:
                packed += varint(number << 3 | 2) + varint(len(value)) + value
    return packed


def membership():
    def hear(daemon, serial, ranks, stage=0, hidden=8, share=(), state=(), policy=0, tail=b""):
        shape = [4, 4, 2, hidden, 2, 0, 0, 1, policy, 2] + [0] * 10
        fields = {1: (daemon,), 2: b"fuzzed", 3: stage, 4: shape, 5: [0, 1, 2, 3], 6: 1, 7: ranks}
        fields |= {8: [(1,)] * len(ranks), 9: [0] * len(ranks), 11: (1,), 12: 1, 21: bytes(32)}
        fields |= {26: [0] * 3, **dict(share)}
        rail = protobuf({1: b"lo", 3: b"address"})
        whole = {1: (daemon,), 2: b"there", 3: b"0.2", 4: VERSION, 6: b"segments", 7: rail}
        whole |= {9: serial, 13: protobuf(fields), 14: b"::1", 15: 7410, **dict(state)}
        packed = protobuf(whole) + tail
        return struct.pack("<BBH", HEAR, 7 if stage or share else 9, len(packed)) + packed

    here, attend, report = bytes([ENTER, ENTER + 8]), bytes([ATTEND]), bytes([REPORT])
    running = here + hear(1, 1, [2, 3]) + attend + hear(1, 2, [2, 3], 2) + attend + report
    ended = {14: 9, 15: b"rank 2 died", 16: 3, 18: 1, 19: 1}
    yield running + hear(1, 3, [2, 3], 3, share=ended) + report
    yield running + hear(1, 3, [2, 3], 3, state={8: 1}) + bytes([DEPART, ENTER]) + report
    yield running + bytes([TICK + 24] * 4) + report
    yield here + hear(1, 1, [2]) + hear(2, 1, [3]) + attend + hear(2, 2, [3], 3) + report
    successor = hear(2, 1, [2, 3], 2, share={1: (1,)})
    yield running + successor + attend + bytes([TICK] * 2) + report
    yield bytes([ENTER + 128, ENTER + 136]) + hear(1, 1, [2, 3], 3) + attend + successor + report
    yield here + hear(1, 1, [1, 2]) + report + attend + bytes([DEPART + 8, TIME_OUT])
    yield here + hear(1, 1, [2], hidden=9) + bytes([DEPART, ENTER, ENTER + 24]) + report
    yield hear(1, 1, [2], share={14: 7, 15: b"they disagree", 17: [2]}) + here + report
    yield here + hear(1, 1, [0, 1, 2, 3], 3, share={11: [], 12: []}) + attend + report
    yield hear(1, 1, [2], state={4: VERSION + 1}) + hear(2, 1, [2], state={6: b"other"}) + report
    for since in (1, 2, 9):  # It sends only what has changed, perhaps since what was never heard.
        news = {1: (5,), 19: 1}
        yield running + hear(1, 3, [2, 3], 3, share=news, state={16: since}) + attend + report
    yield hear(1, 1, [2], tail=b"\x80\x00\x01") + report  # Field 0, with a padded tag.

    def masks(serial, stage, *epochs):
        return hear(1, serial, [2, 3], stage, share={22: list(epochs)} if epochs else (), policy=1)

    first, second = ENTER + MASKS, ENTER + MASKS + 8
    running = bytes([first, second]) + masks(1, 0) + attend + masks(2, 2) + attend
    for epochs in ([0, 0, 1, 0], [1, 0, 0, 0], [3, 3, 0, 0], [1, 1, 1, 0]):
        yield running + masks(3, 3, *epochs) + report + bytes([TICK + 24] * 4) + report
    yield running + bytes([ASK_MASK + 64, DEPART + 8 + 128, second]) + report
    yield bytes([first + READMITS, 1]) + masks(1, 0) + attend + masks(2, 2) + attend + report
    yield bytes([first + RESUMES, 0, 8, 1, 1]) + attend + masks(1, 3, 0, 1, 0, 2) + attend + report


def programs():
    """To the fuzzers on the stage, any bytes are a shape and some calls. Zeros meddle least."""
    rng = random.Random(0)
    for number in range(96):
        noise = rng.randbytes(rng.choice((40, 150, 400)))
        yield bytes(
            0 if i > 16 and rng.random() < number % 3 / 4 else b for i, b in enumerate(noise)
        )


if __name__ == "__main__":
    fuzzer, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    seeds = {"flags": flags, "socket": socket, "membership": membership}.get(fuzzer, programs)
    for number, seed in enumerate(seeds()):
        (folder / f"seed-{number}").write_bytes(seed)
