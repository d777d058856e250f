"""A group that must stay correct, whatever happens to the others on its daemons."""

from harness.nodes import CPU
from harness.pool import until
from harness.reference import Shape


def checked_rounds(me):
    """New contents in the same arrays, so that the daemon holds no more than before."""
    dispatch, combine = me.operations
    for _ in range(3):
        dispatch.load(dispatch.traffic.but(seed=dispatch.traffic.seed + 1))
        combine.load()
        dispatch.run().verify()
        combine.run().verify()
        dispatch.release()


class Bystanders:
    """Two ranks, one on each node if there are two."""

    def __init__(self, pool, cluster, target=CPU):
        self.team = pool.team(target, 2, cluster).join(Shape(2))
        self.team.run(lambda me: setattr(me, "operations", me.group.prepare()))
        self.check()

    def check(self):
        self.team.run(checked_rounds)

    def check_during(self, pending):
        while not pending.done():
            self.check()
        self.check()
        return pending.result()

    def allocate(self):
        self.team.run(lambda me: me.group.free(me.group.alloc(4096)))

    def group_names(self):
        return {group["name"] for groups in self.team.daemon.groups() for group in groups}

    def until_alone(self):
        names = self.group_names
        until(lambda: names() == {self.team.name}, lambda: f"only one of {names()} is left")
