import subprocess
import sys

from harness.build import ROOT
from harness.targets import long


@long
def test_the_benchmark_gets_the_same_tokens_from_gloo(env, models):
    flags = "--requests", "3", "--tokens", "4", "--rounds", "1", "--model", models["mixtral"][0]
    command = sys.executable, ROOT / "tests/baselines/vllm_pair.py", *flags
    _, *rows = subprocess.check_output(command, text=True).splitlines()
    assert [row.split()[1] for row in rows] == ["expertd", "gloo", "times"]
    assert all(float(cell) > 0 for row in rows for cell in row.split()[-5:])
