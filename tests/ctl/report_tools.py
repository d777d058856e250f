"""Crafted reports, as dictionaries, for the tests of stats, top and trace."""

import re

from ctl_tools import run

US, MS, SECOND = 10**3, 10**6, 10**9
HOSTILE = 'a\x1b[2J\x07\n\x9b"\\%s'
TAMED = 'a?[2J????"\\%s'


def distribution(count, mean):
    return {"count": count, "sum_ns": count * mean, "p50_ns": mean, "p99_ns": 2 * mean}


def operation(count, peer, network, moving, kind="dispatch"):
    parts = {"peer": peer, "network": network, "moving": moving, "total": peer + network + moving}
    return {"kind": kind} | {name: distribution(count, mean) for name, mean in parts.items()}


def report(members, nodes=1, **fields):
    """One group, with a run of the members on each node."""
    group = {"name": "moe", "state": "running", "device": "cpu", "executor": "daemon"}
    group |= {"id": fields.get("name", "moe"), "ranks": len(members), "age_ns": SECOND} | fields
    runs = [
        [rank for rank in range(len(members)) if rank * nodes // len(members) == node]
        for node in range(nodes)
    ]

    def part(node):
        others = [{"node": f"node-{n}", "ranks": runs[n]} for n in range(nodes) if n != node]
        own = [{"rank": rank} | members[rank] for rank in runs[node]]
        groups = [group | {"members": own, "traffic": others}]
        return {"node": f"node-{node}", "unix_ns": group["age_ns"], "groups": groups}

    return {"nodes": [part(node) for node in range(nodes)]}


def together(first, *others):
    for other in others:
        for node, more in zip(first["nodes"], other["nodes"], strict=True):
            node["groups"] += more["groups"]
    return first


def with_late_rank(ranks, late, count=100, nodes=1, **fields):
    """In each of `count` dispatches, the others wait 5 ms for it."""
    waiter = {"operations": [operation(count, 5 * MS, 0, MS)]}
    waiter["waits"] = [{"rank": late, "peer_ns": count * 5 * MS}]
    culprit = {"operations": [operation(count, 0, 0, MS)]}
    return report([culprit if rank == late else waiter for rank in range(ranks)], nodes, **fields)


def hostile():
    stats = [{"kind": "mark", "label": HOSTILE, "total": distribution(1, MS)}]
    member = {"label": HOSTILE, "nic": HOSTILE, "operations": stats}
    member["open_span"] = {"label": HOSTILE, "stalled": True}
    member["spans"] = [{"label": HOSTILE, "number": 1, "began_ns": 1, "ended_ns": 2}]
    made = report([member | {"waits": [{"rank": 1, "peer_ns": MS}]}, member], name=HOSTILE)
    devices = [{"name": HOSTILE, "counters": [{"name": HOSTILE, "per_second": 1}]}]
    made["nodes"][0] |= {"node": HOSTILE, "network": {"devices": devices}}
    return made | {"missing": [{"node": HOSTILE, "address": HOSTILE, "reason": HOSTILE}]}


def output(line):
    done = run(line)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def rows(text):
    """Each line's cells."""
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]
