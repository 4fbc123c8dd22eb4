"""Trees, paths and names that once led a kill to the wrong processes, or to a false success."""

import os
import shutil

import pytest
from lab import SYSTEMD, eventually, state, threads_in

UNIT = "eggcracker-0123456789abcdef.scope"


@pytest.mark.parametrize("sigchld", ["SIG_DFL", "SIG_IGN"])
def test_a_chain_of_forks_that_outruns_each_listing(lab, sigchld):
    """The top adopts each link of the chain, so the chain never leaves the tree."""
    top = lab.workload(f"""
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
        signal.signal(signal.SIGCHLD, signal.{sigchld})
        os.fork() and idle()
        ready()
        for _ in range(400):
            os.fork() and os._exit(0)
            time.sleep(0.0005)
        idle()""")
    result = lab.tool("kill", "--pid", top.pid)
    assert top.held.dead() and result.status in (0, 1)
    assert result.status == 1 or "populated 0" in (lab.work / "cgroup.events").read_text()


def test_a_name_that_leaves_the_cgroup_namespace(lab):
    """There, /proc names an outside cgroup `/../job`, which is not the namespace's own `/job`."""
    (lab.home / "job").mkdir(), (lab.dir / "cgroups").mkdir()
    namesake = lab.workload("ready(); idle()", cgroup=lab.home / "job")
    inside = ["unshare", "-Cm", "sh", "-c", 'mount -t cgroup2 none cgroups && exec "$@"', "sh"]
    lab.tool("kill", "--cgroup", "0::/../job", prefix=inside).failed(3, "bad_cgroup")
    assert namesake.held.running()


@pytest.mark.needs("su")
def test_su_above_a_unit_is_woken(lab):
    (unit := lab.work / "job.scope").mkdir()
    script = f"echo $$ >{unit}/cgroup.procs; exec sleep 60"
    wrapper = lab.start([shutil.which("su"), "root", "-s", "/bin/sh", "-c", script])
    if SYSTEMD:  # logind moves su, but leaves it in charge of its child
        lab.hold(wrapper.pid)
    eventually(lambda: threads_in(unit))
    lab.tool("kill", "--cgroup", unit).proven()
    eventually(lambda: state(wrapper.pid) == "Z", 5)


def test_a_cgroup_named_like_a_keepers_neither_blocks_nor_widens_a_kill(lab):
    owned = lab.work / f"{UNIT}x" / UNIT
    (owned / "keeper").mkdir(parents=True), (owned / "other").mkdir()
    neighbour = lab.workload("ready(); idle()", cgroup=owned / "other")
    target = lab.workload("os.setsid(); ready(); idle()", cgroup=owned / "keeper")
    tool = lab.launch("kill", "--pid", target.pid)
    assert target.held.dead(10) and neighbour.held.running()
    neighbour.kill()
    lab.result(tool).proven()
    os.rmdir(owned.parent)
