"""The fixtures that more than one file of tests uses. conftest.py makes them known to pytest."""

import shutil

import pytest
import samples
from lab import Lab, eventually, require
from network import private_network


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


@pytest.fixture
def files(lab):
    """The sample models and runtimes are in the lab's folder."""
    samples.install(lab.dir)


@pytest.fixture
def ends_its_runs(lab):
    """A test may leave runs going. They get SIGTERM afterwards, and so remove their cgroups."""
    yield
    for process in lab.children[1:]:  # The first child is the bystander.
        process.terminate()
