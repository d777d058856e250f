"""The benchmark runs, and checks its own results."""

import contextlib
import io
import json

from facade_tools import run


def test_the_benchmark_gives_nine_rows_and_host_times(new_ranks, device):
    def measure(side):
        from baselines import facade_pair  # It sets variables, which must stay in this process.

        flags = "--hidden 128 --experts 8 --pairs 2 --replays 1 --json --device".split()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            facade_pair.main([*flags, side.device])
        return json.loads(output.getvalue())

    (report,) = run(new_ranks(1, device), measure)
    cells = [(row["ranks"], row["tokens"]) for row in report["pairs"] if row["us"] > 0]
    assert cells == [(ranks, tokens) for ranks in (1, 2, 4) for tokens in (1, 16, 128)]
    assert {"dispatch", "combine", "its hook"} < report["host_us"].keys()
