"""The unit, as systemd-analyze reads it."""

import re

import pytest
from deploy_tools import DEPLOY, attempt, run

from harness.build import DAEMON


@pytest.fixture
def unit(tmp_path):
    """With a program that exists."""
    text = (DEPLOY / "systemd/expertd.service").read_text()
    (tmp_path / "expertd.service").write_text(text.replace("/usr/local/bin/expertd", str(DAEMON)))
    return tmp_path / "expertd.service"


def test_systemd_finds_nothing_wrong(unit):
    result = attempt("systemd-analyze", "verify", "--recursive-errors=no", unit)
    assert result.returncode == 0 and "expertd" not in result.stderr, result.stderr


def test_it_is_hardened(unit):
    report = run("systemd-analyze", "security", "--offline=yes", unit)
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) < 2.5
