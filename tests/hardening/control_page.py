"""Where a rank's process has what it shares with the daemon."""

from pathlib import Path

# The parts of proto/control.h's page, as (start, end).
PAGE = {
    "flags": (0, 128),
    "status": (128, 1024),
    "ring": (1024, 37888),
    "labels": (37888, 38400),
    "marks": (46080, 47104),
}


def mapped(name):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if f"memfd:{name}" in line]
    return [(int(start, 16), int(end, 16)) for start, end in spans]


def page_address():
    ((start, _),) = mapped("control page")
    return start
