"""What the daemon and expertctl say of flags, files and each other when TLS cannot work."""

import json
import os

import pytest
from security_tools import complaint, ctl, health_address, run, succeeds

from harness.certificates import DAY, Authority, openssl
from harness.daemon import Daemon
from harness.happenings import until_logged


def start_fails(*flags, **options):
    with pytest.raises(RuntimeError) as error:
        Daemon(*flags, **options).stop()
    return str(error.value)


def cut_short(name):
    def spoil(ca):
        identity = ca.daemon()
        return identity.mount(**{name: identity.texts[name][:150]})

    return spoil


def replaced(name, make):
    def spoil(ca):
        identity = ca.daemon()
        getattr(identity, name).unlink()
        make(getattr(identity, name))
        return identity

    return spoil


def with_password(ca):
    identity = ca.daemon()
    openssl(identity.folder, "pkey", "-in", "key", "-out", "locked", "-aes128", "-passout=pass:x")
    return identity.mount(key=(identity.folder / "locked").read_bytes())


BAD_FILES = {
    "missing": (replaced("key", lambda path: None), "key.pem: No such file"),
    "loop": (replaced("ca", lambda path: path.symlink_to(path)), "cannot read --tls-ca"),
    "fifo": (replaced("cert", os.mkfifo), "cert.pem is not a regular file"),
    "empty": (lambda ca: ca.daemon().mount(ca=b""), "ca.pem holds no certificate"),
    "cut cert": (cut_short("cert"), "cert.pem is cut short"),
    "cut ca": (cut_short("ca"), "ca.pem is cut short"),
    "cut key": (cut_short("key"), "key.pem holds no whole private key"),
    "password": (with_password, "key.pem has a password"),
    "mismatch": (lambda ca: ca.daemon().mount(key=ca.daemon().texts["key"]), "is not the key of"),
    "expired": (lambda ca: ca.daemon(valid=(-2 * DAY, -DAY)), "cert.pem expired at 2"),
    "early": (lambda ca: ca.daemon(valid=(DAY, 2 * DAY)), "cert.pem is not valid until 2"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_by_both_programs(ca, secured, case):
    spoil, words = BAD_FILES[case]
    identity = spoil(ca)
    assert words in start_fails(*identity.flags)
    assert words in complaint(ctl(secured, "status", by=identity))


def test_a_daemon_refuses_a_certificate_that_others_would(ca, other_ca, reader):
    assert 'lacks the DNS name "expertd"' in start_fails(*reader.flags)
    assert "does not accept --tls-cert" in start_fails(*ca.daemon().mount(ca=other_ca.root).flags)
    only_serves = ca.daemon(usage="serverAuth")
    assert "must allow clientAuth" in start_fails(*only_serves.flags, "--peers", "127.0.0.1")


def test_flags_that_do_not_go_together_are_bad_usage(secured, reader):
    assert "--tls-ca is missing" in start_fails(*reader.flags[:4])
    assert "exclude each other" in start_fails(*reader.flags, "--insecure")
    assert "--admins names certificates" in start_fails("--admins", "alice")
    assert "takes a DNS name" in start_fails(*reader.flags, "--tls-name", "*.example")
    for command in ("status", "stats", "events"):
        assert "--tls-key is missing" in complaint(ctl(secured, command, *reader.flags[:2]), 2)


def test_expertctl_says_which_side_refused_and_why(ca, other_ca, secured, reader, daemon):
    for command in ("status", "stats", "events"):
        assert "needs TLS: give --tls-cert" in complaint(ctl(secured, command))
    until_logged(secured, "it speaks plaintext, but this daemon needs TLS")
    assert "speaks plaintext, not TLS" in complaint(ctl(daemon, "status", by=reader))
    to_health = run("expertctl", "health", "--addr", health_address(secured), *reader.flags)
    assert "speaks plaintext, not TLS" in complaint(to_health)
    stranger = other_ca.issue("DNS:alice")
    assert "does not accept the certificate of" in complaint(ctl(secured, "status", by=stranger))
    stranger.mount(ca=ca.root)
    assert "refused --tls-cert" in complaint(ctl(secured, "status", by=stranger))
    until_logged(secured, "its certificate is not accepted")
    wrong_name = ctl(secured, "status", "--tls-name", "other", by=reader)
    assert 'lacks the daemons\' name "other"' in complaint(wrong_name)


def test_a_chain_with_rsa_and_another_name_works(ca, tmp_path):
    middle, name = Authority(tmp_path / "middle", ca), ("--tls-name", "moe.example")
    own = middle.issue("DNS:x", "DNS:moe.example", key=("-newkey", "rsa:2048"))
    with Daemon(*own.flags, *name) as daemon:
        assert succeeds(ctl(daemon, "health", *name, by=middle.issue("DNS:bob"))) == "SERVING\n"


def test_a_server_with_a_wildcard_is_not_taken_for_a_daemon(ca, reader):
    wild = ca.issue("DNS:expertd", "DNS:*.moe.example")
    with Daemon(*wild.flags) as daemon:
        result = ctl(daemon, "health", "--tls-name", "a.moe.example", by=reader)
        assert "lacks the daemons' name" in complaint(result)


def test_private_daemons_ignore_the_variables(ca, secured):
    env = ca.daemon().env | {"EXPERTD_ADMINS": "alice", "EXPERTD_TLS_NAME": "expertd"}
    env["EXPERTD_HEALTH_LISTEN"] = health_address(secured)  # Which is taken.
    succeeds(run("expertctl", "demo", "--nodes", 2, env=env))
    succeeds(run("expertctl", "demo", "--scenario", "idle", env=env))


def test_doctor_skips_the_probe_for_one_who_is_no_admin(pool, ca, reader, admin):
    cluster = pool.daemon("--admins", "alice", nodes=2, env=ca.daemon().env)

    def verdicts(identity):
        result = run(
            "expertctl", "doctor", "--json", "--addr", cluster[0].address, env=identity.env
        )
        checks = json.loads(succeeds(result))["checks"]
        return {
            c["verdict"] for c in checks if c["name"] == "self_test" and "node-1" in c["subject"]
        }

    until_logged(cluster[0], "peer node-1")
    assert verdicts(admin) == {"ok"}
    assert verdicts(reader) == {"skipped"}
