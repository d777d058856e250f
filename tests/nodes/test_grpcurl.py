"""grpcurl needs nothing but reflection."""

import json
import subprocess

from harness.daemon import TIMEOUT
from harness.happenings import HOSTILE, program
from harness.nodes import CPU
from harness.reference import Shape


def test_grpcurl_lists_describes_and_calls(pool):
    command = [program("grpcurl"), "-plaintext"]
    cluster = pool.daemon(nodes=2)
    pool.team(CPU, 2, cluster).join(Shape(2), name=HOSTILE).round()

    def grpcurl(*words, **request):
        arguments = [
            *command,
            *(["-d", json.dumps(request)] if request else []),
            cluster[0].address,
        ]
        result = subprocess.run(
            [*arguments, *words], capture_output=True, encoding="utf-8", timeout=TIMEOUT
        )
        return result.stdout + result.stderr

    control = "expertd.v1.Control"
    assert control in grpcurl("list").split()
    assert "returns ( stream .expertd.v1.Event )" in grpcurl("describe", control)
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    report = json.loads(grpcurl(f"{control}/Records", group=HOSTILE, timeout_ms=25_000))
    groups = [node["groups"][0] for node in report["nodes"]]
    assert [group["name"] for group in groups] == [HOSTILE] * 2
    assert [r["kind"] for r in groups[1]["members"][0]["records"]] == ["dispatch", "combine"]
    event = json.loads(grpcurl(f"{control}/Events", group=HOSTILE, once=True))
    assert (event["kind"], event["group"]) == ("group_started", HOSTILE)
    assert "Code: NotFound" in grpcurl(f"{control}/Stats", group="other")
