import os
import shutil
import sys

import pytest

pytest.register_assert_rewrite("lab", "puppets", "approving", "fixtures")

from fixtures import ends_its_runs, files, lab, network  # noqa: E402, F401
from lab import GUEST, ROOT, mount_point, require  # noqa: E402


def pytest_runtest_setup(item):
    if "lab" in item.fixturenames:
        require(os.geteuid() == 0, "needs root: sudo make test")
        require(mount_point() and os.access(mount_point(), os.W_OK), "needs a writable cgroup2")
    if item.get_closest_marker("systemd"):
        require(GUEST, "runs only in the guest: make test-guest")
    if item.get_closest_marker("intercepts"):
        require(os.uname().machine == "x86_64", "knows the system call numbers of x86-64 only")
    for marker in item.iter_markers("needs"):
        for program in marker.args:
            require(shutil.which(program), f"needs {program}")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a `private` test again in its own PID namespace, where a broken guard hits only it."""
    if not pyfuncitem.get_closest_marker("private") or os.environ.get("IN_PRIVATE_NAMESPACE"):
        return None
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    init = ["bash", "-c", '"$@"; exit $?', "init", sys.executable, "-m", "pytest", "-q"]
    env = {**os.environ, "IN_PRIVATE_NAMESPACE": "1", "CI": "true"}
    launch = pyfuncitem.funcargs["lab"].launch
    inner = launch("-s", pyfuncitem.nodeid, tool=[*unshare, *init], cwd=ROOT, env=env)
    print(*inner.communicate(timeout=3600))
    assert inner.returncode == 0
    return True
