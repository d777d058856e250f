"""What crosses Soft-RoCE for a parcel, by a capture of the packets."""

import base64
import json
import re
import struct
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from harness.build import BIN
from harness.targets import long

HERE = Path(__file__).parent
# The opcodes of a reliable connection.
SEND_ONLY, WRITE_LAST, WRITE_ONLY, READ_REQUEST, ACKNOWLEDGE = 4, 8, 10, 12, 17
SOURCE, OPCODE, QUEUE, SEQUENCE = slice(26, 30), 42, slice(47, 50), slice(51, 54)  # In a frame.
FLAG_FRAME = 82  # Bytes, for a write of 8.

pytestmark = [
    pytest.mark.timeout(400),
    pytest.mark.xdist_group("guest"),
    pytest.mark.parametrize(
        "guest_env", [pytest.param("system", marks=long), "newest"], indirect=True
    ),
]


@pytest.fixture(scope="module")
def printed(guest_env):
    command = HERE / "rxe-vm.sh", HERE / "crossings.sh", BIN
    result = subprocess.run(command, env=guest_env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return dict(re.findall(r"^(\w+): (.*)$", result.stdout, re.M))


def requests_by_node(capture):
    """Each node's (opcode, frame's bytes) in order, without acknowledgements or retransmissions."""
    rest, sent = base64.b64decode(capture)[24:], defaultdict(dict)
    while rest:
        kept, length = struct.unpack_from("<II", rest, 8)
        frame, rest = rest[16 : 16 + kept], rest[16 + kept :]
        if frame[OPCODE] != ACKNOWLEDGE:
            sent[frame[SOURCE]].setdefault(frame[QUEUE] + frame[SEQUENCE], (frame[OPCODE], length))
    assert len(sent) == 2
    return [list(requests.values()) for requests in sent.values()]


def test_a_small_parcel_is_one_packet_that_nothing_answers(printed):
    for requests in requests_by_node(printed["small"]):
        assert {opcode for opcode, _ in requests} == {SEND_ONLY}
        parcels = sum(length > 1024 for _, length in requests)
        assert parcels >= 50 and parcels >= 0.9 * len(requests)  # The rest are pings.


def test_larger_rows_are_put_with_their_flag_behind_them_and_never_read(printed):
    for requests in requests_by_node(printed["larger"]):
        assert READ_REQUEST not in {opcode for opcode, _ in requests}
        ends = [i for i, (opcode, _) in enumerate(requests[:-2]) if opcode == WRITE_LAST]
        assert len(ends) >= 5
        for end in ends:
            assert requests[end + 1] == (WRITE_ONLY, FLAG_FRAME)
            assert requests[end + 2][0] == SEND_ONLY


def test_rounds_are_right_under_loss_and_no_group_s_end_breaks_the_link(printed):
    assert int(printed["lost"]) >= 5
    status = json.loads(printed["status"])
    assert status["peers"][0]["resets"] == 0
    assert not any(rail["dropped"]["malformed"] for rail in status["rails"])


def test_a_put_that_is_lost_with_its_endpoint_is_shipped_again(printed):
    assert printed["breaks"] == "1"
