import platform
import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def _needs_a_guest():
    if (
        platform.machine() != "x86_64"
        or not shutil.which("qemu-system-x86_64")
        or platform.freedesktop_os_release()["ID"] != "debian"
    ):
        pytest.skip("the guest needs QEMU, and Debian on x86-64")
