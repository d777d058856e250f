"""Running programs, and reading what the chart renders."""

import base64
import json
import re
import subprocess

import pytest

from harness.build import ROOT
from harness.happenings import program

yaml = pytest.importorskip("yaml")

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"
PATIENCE = 120  # Seconds, for a machine that is very busy.


def attempt(name, *args, text="", **options):
    command = [program(name), *map(str, args)]
    return subprocess.run(
        command,
        input=text,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
        **options,
    )


def run(name, *args, **options):
    result = attempt(name, *args, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def documents(text):
    return [document for document in yaml.safe_load_all(text) if document]


def example(name):
    return documents((DEPLOY / "examples" / name).read_text())


def render(values, *flags, release="expertd"):
    """The chart's objects, by kind."""
    command = ("template", release, CHART, "--namespace", "moe", "--values", "-", *flags)
    return {
        each["kind"]: each for each in documents(run("helm", *command, text=json.dumps(values)))
    }


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def write_secret(secret, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in secret["data"].items():
        (folder / name).write_bytes(base64.b64decode(data))


def as_started(container, fields=None, **variables):
    """Its command line and variables, after kubelet has filled in `fields` and each $(NAME)."""

    def expand(text):
        return re.sub(
            r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text
        )

    for each in container.get("env", []):
        source = each.get("valueFrom")
        value = fields[source["fieldRef"]["fieldPath"]] if source else expand(each["value"])
        variables[each["name"]] = value
    words = [*container.get("command", ["expertd"]), *container.get("args", [])]
    return [expand(word) for word in words], variables
