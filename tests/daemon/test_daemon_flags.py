import json
import re
import socket

import pytest
from daemon_tools import address_once_ready, is_healthy, launched, run, skip_without_ipv6


def status_with(*args, env=None):
    with launched(*args, env=env) as process:
        address = address_once_ready(process)
        assert address
        return json.loads(run("expertctl", "status", "--json", "--addr", address).stdout)


@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_help_names_every_flag_and_variable(flag):
    result = run("expertd", flag, env={"EXPERTD_GPU_WINDOWS": "bad"})
    assert result.returncode == 0
    lines = {m[1]: m[0] for m in re.finditer(r"^  --(\S+).*", result.stdout, re.M)}
    assert {"socket", "listen", "node", "gpu-windows", "cpu-kernels"} <= lines.keys()
    for name in lines.keys() - {"help", "version"}:
        assert f"($EXPERTD_{name.upper().replace('-', '_')})" in lines[name]


def test_the_version_is_the_same_everywhere(daemon):
    version = daemon.status()["version"]
    for program in ["expertd", "expertctl"]:
        assert run(program, "--version").stdout == f"{program} {version}\n"


def test_the_node_is_named_after_the_host(own):
    assert status_with(*own, env={"EXPERTD_NODE": ""})["node"] == socket.gethostname()


def test_variables_stand_in_for_flags(folder):
    status = status_with(
        env={
            "EXPERTD_SOCKET": str(folder / "s"),
            "EXPERTD_LISTEN": "127.0.0.1:0\n",
            "EXPERTD_NODE": " nœud 7 ",
            "EXPERTD_CPU_KERNELS": "Portable",
            "EXPERTD_GPU_WINDOWS": "HOST",
        }
    )
    assert status["socket"] == str(folder / "s")
    assert (status["node"], status["cpu_kernels"]) == ("nœud 7", "portable")


def test_flags_override_variables(own):
    env = {"EXPERTD_NODE": "variable", "EXPERTD_CPU_KERNELS": "bad"}
    status = status_with(*own, "--node=flag", "--cpu_kernels", "portable", env=env)
    assert (status["node"], status["cpu_kernels"]) == ("flag", "portable")


def test_a_socket_path_need_not_be_utf8(folder):
    status = status_with("--socket", folder / "s\udcff", "--listen", "127.0.0.1:0")
    assert status["socket"] == str(folder / "s?")


@pytest.mark.parametrize("address", ["0", ":0", "localhost:0", "[::1]:0"])
def test_addresses_as_people_type_them(folder, address):
    if "::1" in address:
        skip_without_ipv6()
    with launched("--socket", folder / "s", "--listen", address) as process:
        assert is_healthy(address_once_ready(process))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--sockets", "x"], "unknown flag --sockets"),
        (["serve"], 'unexpected argument "serve"'),
        (["--node"], "--node needs a value"),
        (["--node", "a\tb"], "byte 1 is 0x09"),
        (["--node", "n" * 1000], "--node has 1000 bytes"),
        (["--listen", "localhost"], "--listen takes HOST:PORT"),
        (["--listen", "127.0.0.1:65536"], "is 65536"),
        (["--cpu-kernels", "sse"], "auto|portable|avx2|avx512"),
    ],
)
def test_bad_flags_are_named(folder, own, args, cause):
    result = run("expertd", *own, *args)
    assert result.returncode == 2
    assert cause in result.stderr
    assert not list(folder.iterdir())


def test_a_bad_variable_is_named(own):
    result = run("expertd", *own, env={"EXPERTD_GPU_WINDOWS": "yes"})
    assert result.returncode == 2
    assert 'EXPERTD_GPU_WINDOWS takes auto|host, not "yes"' in result.stderr
