"""Checks the models with spin: each holds, and without any one of its rules it does not."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.targets import long

STEPS, LINES, POOL = (Path(__file__).with_name(f"{n}.pml") for n in ("steps", "lines", "pool"))
pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="spin is not installed")

ONE = "EPOCHS=1 DEPTH=1"
SOUND = [
    "EPOCHS=2 DEPTH=1",
    "EPOCHS=3 DEPTH=2 LATER=0 RELAY=1",
    f"{ONE} RELAY=1 VICTIM=0 RESTART=1",
    f"{ONE} VICTIM=1 READMIT=1",
    "EPOCHS=2 DEPTH=1 LATER=1 RELAY=1 VICTIM=1",
    pytest.param("EPOCHS=2 DEPTH=2 LATER=1", marks=long),
    pytest.param(f"{ONE} RELAY=1 VICTIM=1 RESTART=1 READMIT=1", marks=long),
    # With later chunks too, these have more states than 12 GB holds.
    pytest.param("EPOCHS=2 DEPTH=2 LATER=0 RELAY=1 VICTIM=1 RESTART=1 READMIT=1", marks=long),
    pytest.param("EPOCHS=2 DEPTH=2 LATER=0 RELAY=1 VICTIM=0 RESTART=1", marks=long),
    pytest.param("EPOCHS=3 DEPTH=2 LATER=0 VICTIM=1", marks=long),
]
# Each rule, and options under which it matters.
RULES = {
    "SLOT": "EPOCHS=2 DEPTH=1",
    "ROOM": ONE,
    "INTERLEAVE": ONE,
    "IN_ORDER": "EPOCHS=2 DEPTH=2",
    "RELAY_WAITS": f"{ONE} RELAY=1",
    "RELAY_TELLS": f"{ONE} RELAY=1 VICTIM=1",
    "MASK_FREES": f"{ONE} VICTIM=1",
    "OWED": f"{ONE} VICTIM=1",
    "RECHECK": f"{ONE} VICTIM=1",
    "QUIET": f"{ONE} VICTIM=1 READMIT=1",
    "FRESH": f"{ONE} VICTIM=1 READMIT=1",
    "RESUME": f"{ONE} RESTART=1",
    "RESHIP": f"{ONE} RESTART=1",
}
LINE_RULES = {"TAG": "", "TWO_REGIONS": "", "AFTER_READ": "", "FLAG_LAST": "MASKS=1"}
POOL_RULES = {
    "ONE_WRITER": "PASSES=1",
    "ID": "PASSES=1",
    "NEW_IDS": "PASSES=1 RESTART=1",
    "REVIEW": "LOSSES=1",
    "KEEP_REPLIES": "LOSSES=1",
    "RELEASE_LAST": "RESTART=1",
    "ALONE": "DEATHS=2",
}
MODELS = {STEPS: RULES, LINES: LINE_RULES, POOL: POOL_RULES}


def check(model, options, folder, optimise):
    """The verifier's report."""
    defines = [f"-D{option}" for option in options.split()]
    subprocess.run(["spin", *defines, "-a", model], cwd=folder, check=True, capture_output=True)
    compiler = ["cc", "-w", optimise, "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=12000", "-o", "pan"]
    subprocess.run([*compiler, "pan.c"], cwd=folder, check=True)
    verifier = [
        "./pan",
        "-n",
        "-w24",
        *["-E"] * (model is not STEPS),
    ]  # They assert their own ends.
    return subprocess.run(verifier, cwd=folder, check=False, capture_output=True, text=True).stdout


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("options", SOUND)
def test_no_rank_hangs_or_reads_a_wrong_row(tmp_path, options):
    report = check(STEPS, options, tmp_path, "-O1")
    assert "errors: 0" in report and not re.search("not completed|too small", report), report


@pytest.mark.parametrize("options", ["EPOCHS=4", "EPOCHS=5 DEPTH=2", "EPOCHS=5 DEPTH=2 MASKS=1"])
def test_no_line_is_lost_or_misread(tmp_path, options):
    report = check(LINES, options, tmp_path, "-O0")
    assert "errors: 0" in report and not re.search("not completed|too small", report), report


def test_no_request_is_lost_or_answered_wrongly(tmp_path):
    report = check(POOL, "CALLS=2 DEATHS=2 LOSSES=1 PASSES=1 RESTART=1", tmp_path, "-O1")
    assert "errors: 0" in report and not re.search("not completed|too small", report), report


@pytest.mark.parametrize("rule", RULES | LINE_RULES | POOL_RULES)
def test_each_rule_is_needed(tmp_path, rule):
    (model,) = (model for model, rules in MODELS.items() if rule in rules)
    report = check(model, f"{MODELS[model][rule]} RULE_{rule}=0", tmp_path, "-O0")
    assert re.search(r"assertion violated (?!- invalid array)", report), report


def test_every_rule_is_tried():
    for model, rules in MODELS.items():
        assert set(re.findall(r"#define RULE_(\w+) 1", model.read_text())) == set(rules)
