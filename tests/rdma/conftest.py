import os
import platform
import shutil

import pytest

from harness.build import BUILD

NEWEST = BUILD / "newest" / "lib"  # scripts/test-newest fills it.


@pytest.fixture(scope="session", autouse=True)
def _needs_a_guest():
    if (
        platform.machine() != "x86_64"
        or not shutil.which("qemu-system-x86_64")
        or platform.freedesktop_os_release()["ID"] != "debian"
    ):
        pytest.skip("the guest needs QEMU, and Debian on x86-64")


@pytest.fixture(scope="module", params=["system", "newest"])
def guest_env(request):
    """The environment for rxe-vm.sh, with each UCX."""
    env = {**os.environ, "RXE_VM_MEM": "4G"}
    if request.param == "newest":
        if not NEWEST.exists():
            pytest.skip("scripts/test-newest has not installed the newest UCX")
        env["LD_LIBRARY_PATH"] = str(NEWEST)
    return env
