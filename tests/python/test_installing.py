"""The sdist, the wheel and `cmake --install`, used from outside the checkout as a user would."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from test_python_examples import EXAMPLES, run

import expertd
from harness.build import BUILD, ROOT
from harness.targets import long

pytestmark = [
    pytest.mark.install,
    pytest.mark.timeout(900),
    pytest.mark.xdist_group("install"),  # One worker, so one wheel.
    pytest.mark.skipif(not (ROOT / "CMakeLists.txt").exists(), reason="no source tree"),
    pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler"),
]

CLEAN = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "EXPERTD_"))}
CLEAN["CMAKE_ARGS"] = "-DXPD_CUDA=OFF"
# The C library, and what must match the host's RDMA drivers if it has any.
HOSTS_OWN = re.compile(r"lib(c|m|mvec|dl|pthread|rt|resolv|util|ibverbs|nl-3|nl-route-3)\.so")

CONSUMER = f"""
cmake_minimum_required(VERSION 3.20)
project(consumer C)
find_package(expertd {expertd.__version__} REQUIRED)
add_executable(example cpu.c)
target_link_libraries(example PRIVATE expertd::expertd)
"""


def install(folder, source):
    """Fills a new virtual environment, and returns the package's folder there."""
    venv.create(folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin" / "python"
    run(*pip, "install", "--no-compile", source, env=CLEAN, cwd=folder)
    (package,) = folder.glob("lib/*/site-packages/expertd")
    return package


def check_that_it_runs(folder, package):
    programs = folder / "bin"
    env = {**CLEAN, "PATH": str(programs)}
    assert expertd.__version__ in run(programs / "expertd", "--version", env=env)
    run(programs / "expertctl", "demo", env=env, cwd=folder)
    run(programs / "expertctl", "demo", "--nodes", "2", env=env, cwd=folder)  # This takes UCX.
    example = shutil.copy(EXAMPLES / "numpy_layer.py", folder)
    assert run(programs / "python", example, env=env, cwd=folder).count("is right") == 2

    for program in (package / "bin").iterdir():
        libraries = dict(re.findall(r"(\S+) => (\S+)", run("ldd", program, env=CLEAN)))
        assert any(name.startswith("libgrpc") for name in libraries)
        outside = {n for n, path in libraries.items() if not Path(path).is_relative_to(package)}
        assert {name for name in outside if not HOSTS_OWN.match(name)} == set()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The environment and the package of a wheel that was built from the sdist."""
    dist, folder = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "build", "--outdir", dist, ROOT, env=CLEAN)
    assert (dist / f"expertd-{expertd.__version__}.tar.gz").exists()
    (built,) = dist.glob("*.whl")
    return folder, install(folder, built)


def test_the_wheel_runs_the_demo_and_the_example_on_its_own_libraries(wheel):
    check_that_it_runs(*wheel)


def test_the_wheel_has_every_module(wheel):
    def modules(package):
        return {path.relative_to(package) for path in package.rglob("*.py")}

    _, package = wheel
    assert modules(package) == modules(ROOT / "client" / "python" / "expertd")
    assert (package / "py.typed").exists()


@long
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_pip_installs_the_last_commit_from_git(tmp_path):
    commit = run("git", "rev-parse", "HEAD", env=CLEAN, cwd=ROOT).strip()
    check_that_it_runs(tmp_path, install(tmp_path, f"git+{ROOT.as_uri()}@{commit}"))


@pytest.fixture(params=["cmake --install", "wheel"])
def prefix(request, tmp_path):
    if request.param == "wheel":
        return request.getfixturevalue("wheel")[1]
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first", env=CLEAN)
    return (tmp_path / "first").rename(tmp_path / "moved")


def build_with_cmake(prefix, folder):
    (folder / "CMakeLists.txt").write_text(CONSUMER)
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", env=CLEAN, cwd=folder)
    run("cmake", "--build", "build", env=CLEAN, cwd=folder)
    return folder / "build" / "example"


def build_with_pkg_config(prefix, folder):
    (found,) = prefix.rglob("pkgconfig")

    def ask(*flags):
        env = {**CLEAN, "PKG_CONFIG_PATH": str(found)}
        return shlex.split(run("pkg-config", *flags, "expertd", env=env))

    assert ask("--modversion") == [expertd.__version__]
    flags = *ask("--cflags", "--libs"), f"-Wl,-rpath,{ask('--variable=libdir')[0]}"
    run("cc", "cpu.c", *flags, "-o", "example", env=CLEAN, cwd=folder)
    return folder / "example"


@pytest.mark.parametrize("build", [build_with_cmake, build_with_pkg_config])
def test_a_c_program_builds_against_the_installed_package(prefix, build, daemon, tmp_path):
    shutil.copy(EXAMPLES / "cpu.c", tmp_path)
    program = build(prefix, tmp_path)
    assert f"=> {prefix}/" in subprocess.check_output(["ldd", program], env=CLEAN, text=True)
    output = run(program, "0", "1", env={**CLEAN, "EXPERTD_SOCKET": daemon.socket})
    assert output == "rank 0: 16 tokens, 0 wrong values\n"
    assert expertd.__version__ in run(prefix / "bin" / "expertd", "--version", env=CLEAN)
