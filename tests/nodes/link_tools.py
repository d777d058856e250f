"""Damaging, filling and measuring the link between two daemons."""

from harness.build import damaging

CHUNK, CAP = 255 << 10, 512 << 10


def damaged(pool, damage, *flags, nodes=(0,), **variables):
    """Two daemons, of which `nodes` run under tests/c/damage_messages.c."""
    return pool.daemon(*flags, nodes=2, each=dict.fromkeys(nodes, damaging(damage, **variables)))


def sent(daemon):
    return daemon.status()["peers"][0]["bytes_sent"]


def publish_everything(me):
    traffic = me.group.traffic(tokens=me.group.shape.max_tokens, empty=0, identity=True)
    me.dispatch, _ = me.group.prepare(traffic)
    me.dispatch.publish()


def collect(me):
    me.dispatch.collect().verify()
