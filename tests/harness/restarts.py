"""Keeping a group busy while its daemons are replaced."""

import itertools
import random
import signal
import time

from harness.pool import until

PATIENT = ("--grace-period", "60s")


def epoch(ranks):
    running = [status["epoch"] for status in ranks.statuses() if status["state"] == "running"]
    return min(running) if len(running) == len(set(ranks.sockets)) else 0


def until_it_advances(ranks, operations=3):
    def why():
        ranks.pending().result(0)  # It raises what the ranks have, or shows where they wait.
        return f"the group goes on:\n{ranks.daemon.log()}"

    first = until(lambda: epoch(ranks), why)
    until(lambda: epoch(ranks) >= first + operations, why)


def run_through_a_kill(ranks, step):
    """The first daemon is killed and replaced while the others wait for rank 2 to take `step`."""
    waiting = ranks.without(2).start(step)
    ranks.until_waiting_for(2)
    ranks.daemon[0].replace(signal.SIGKILL)
    ranks.only(2).run(step)
    waiting.result()


def steps(me, folder):
    """Counts until the test asks for an end. Rank 0 then names a last step that none has begun."""
    for step in itertools.count():
        last = folder / "last"
        if me.rank == 0 and (folder / "stop").exists() and not last.is_symlink():
            last.symlink_to(str(step + 2))
        if last.is_symlink() and step > int(str(last.readlink())):
            return
        yield step


def loop_through_kills(ranks, body, folder, kills):
    """Runs `body`, which loops over `steps`, while daemons are killed and replaced at random."""
    looping, dice = ranks.start(body), random.Random(0)
    for _ in range(kills):
        until_it_advances(ranks)
        time.sleep(dice.uniform(0, 0.05))
        dice.choice(ranks.daemon.daemons).replace(signal.SIGKILL)
    (folder / "stop").touch()
    looping.result(90)
