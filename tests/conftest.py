import os
import shutil
import sys

import pytest

pytest.register_assert_rewrite("lab", "puppets")

from lab import GUEST, ROOT, Lab, eventually, mount_point, require  # noqa: E402
from network import private_network  # noqa: E402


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
    lab = pyfuncitem.funcargs["lab"]
    inner = lab.launch("-s", pyfuncitem.nodeid, tool=[*unshare, *init], cwd=ROOT, env=env)
    print(*inner.communicate(timeout=3600))
    assert inner.returncode == 0
    return True


@pytest.fixture
def lab():
    """Every test also shows that a bystander lives and that the product leaves no cgroup."""
    with Lab() as lab:
        yield lab
        assert lab.bystander.running()
        eventually(lambda: not lab.leftovers(), 10)


@pytest.fixture
def network(lab):
    require(shutil.which("ip"), "needs iproute2")
    with private_network():
        yield
