#!/usr/bin/env python3
"""Time expertd's CPU dispatch and combine against the same job on MPI_Alltoallv.

The two programs take turns, so that both meet the same noise. Each figure is the median of the
rounds. Other flags (--hidden, --experts, --top-k, --pairs, --replays, --sets) go to both.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

FIELDS = ("dispatch_us", "combine_us", "pair_us")
Times = dict[str, float]


def mpirun(ranks: int) -> list[str]:
    """Open MPI's launcher, on shared memory alone, with each rank bound to a core of its own."""
    cpus = os.sched_getaffinity(0)
    lists = (Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") for n in cpus)
    cores = {path.read_text() if path.exists() else str(path) for path in lists}
    if ranks <= len(cores):
        binding = ["--bind-to", "core"]
    elif ranks <= len(cpus):
        binding = ["--use-hwthread-cpus", "--bind-to", "hwthread"]
    else:
        binding = ["--bind-to", "none"]
    return [
        *("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(ranks), *binding),
        *("--mca", "pml", "ob1", "--mca", "btl", "self,vader"),
        *("--mca", "oob_tcp_if_include", "lo"),
    ]


def measure(command: Sequence[str]) -> Times:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare_mpi: {error}")
    result = json.loads(done.stdout)["results"][0]
    return {field: float(result[field]) for field in FIELDS}


def compare(
    programs: Path, ranks: int, tokens: int, rounds: int, flags: Sequence[str]
) -> dict[str, Times]:
    commands = {
        "expertd": [str(programs / "expertctl"), "bench", "--json", "--ranks", str(ranks)],
        "mpi": [*mpirun(ranks), str(programs / "mpi_pair")],
    }
    runs: dict[str, list[Times]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            runs[name].append(measure([*command, "--tokens", str(tokens), *flags]))
    times = {
        name: {field: statistics.median(run[field] for run in runs[name]) for field in FIELDS}
        for name in commands
    }
    return {**times, "ratio": {f: times["mpi"][f] / times["expertd"][f] for f in FIELDS}}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def numbers(text: str) -> list[int]:
    return [positive(word) for word in text.split(",")]


def main() -> None:
    build = os.environ.get("EXPERTD_BUILD") or Path(__file__).resolve().parents[2] / "build"
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--build", type=Path, default=build, help="default: %(default)s")
    parser.add_argument("--ranks", type=positive, default=2, help="default: 2")
    parser.add_argument("--tokens", type=numbers, default=[128, 4096], help="default: 128,4096")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--json", action="store_true")
    args, flags = parser.parse_known_args()
    programs = args.build / "bin"
    if not (programs / "mpi_pair").exists():
        sys.exit(f"compare_mpi: no mpi_pair in {programs}; it is built only if CMake finds MPI")

    cells = [(n, compare(programs, args.ranks, n, args.rounds, flags)) for n in args.tokens]
    if args.json:
        results = [{"ranks": args.ranks, "tokens": tokens, **cell} for tokens, cell in cells]
        print(json.dumps({"results": results}, indent=2))
        return
    print("ranks  tokens  step       expertd_us      mpi_us  mpi/expertd")
    for tokens, cell in cells:
        for field in FIELDS:
            print(
                f"{args.ranks:5} {tokens:7}  {field.removesuffix('_us'):9}"
                f" {cell['expertd'][field]:11.1f} {cell['mpi'][field]:11.1f}"
                f" {cell['ratio'][field]:12.2f}"
            )


if __name__ == "__main__":
    main()
