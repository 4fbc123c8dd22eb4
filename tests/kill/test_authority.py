"""`authority` is "outside" only for a workload that had no way to leave its cgroup."""

import errno
import os

import pytest
from intercept import Intercepted
from lab import SYSTEMD

IDLE = "ready(); idle()"
CAP_DAC_OVERRIDE, CAP_SETUID = 1 << 1, 1 << 7
# It starts as root. become() sets the four uids, and keeps only the given permitted capabilities.
BECOME = f"""
import struct
libc, USER = ctypes.CDLL(None), int(sys.argv[1])
def capabilities(effective, permitted):
    header = struct.pack("Ii", 0x20080522, 0)
    assert libc.capset(header, struct.pack("6I", effective, permitted, 0, 0, 0, 0)) == 0
def become(real=USER, effective=USER, saved=USER, filesystem=USER, groups=(), permitted=0):
    os.setgroups(groups); os.setresgid(USER, USER, USER)
    libc.prctl(8, 1)  # PR_SET_KEEPCAPS
    os.setresuid(real, effective, saved)
    capabilities({CAP_SETUID}, {CAP_SETUID} | permitted)
    libc.setfsuid(filesystem)
    capabilities(0, permitted)
"""


@pytest.fixture
def job(lab):
    (cgroup := lab.work / "a" / "b" / "job").mkdir(parents=True)
    return cgroup


def start(lab, job, code):
    return lab.workload(f"{BECOME}{code}\n{IDLE}", lab.uid, cgroup=job, uid=0)


def open_door(cgroup, uid=0, gid=0, mode=0o644):
    os.chown(cgroup / "cgroup.procs", uid, gid)
    os.chmod(cgroup / "cgroup.procs", mode)


def way_out(receipt):
    assert receipt["authority"] == "shared", receipt
    return receipt["authority_reason"]


def killed(lab, job):
    return lab.tool("kill", "--cgroup", job).proven()


def test_doors_that_lead_nowhere_or_are_shut_leave_it_outside(lab, job):
    open_door(job, uid=lab.uid)
    open_door(job.parent, gid=lab.uid)
    open_door(lab.work, uid=lab.uid + 1, gid=lab.uid + 1, mode=0o664)
    open_door(lab.home, uid=lab.uid)
    start(lab, job, "become()")
    receipt = killed(lab, job)
    assert (receipt["authority"], receipt["authority_reason"]) == ("outside", None)


@pytest.mark.parametrize("which", ["real", "effective", "saved", "filesystem"])
def test_each_of_the_four_uids_counts(lab, job, which):
    open_door(job.parent, uid=lab.uid + 1)
    start(lab, job, f"become({which}=USER + 1)")
    assert "cgroup above" in way_out(killed(lab, job))


def test_a_saved_uid_of_root(lab, job):
    start(lab, job, "become(saved=0)")
    assert "root" in way_out(killed(lab, job))


def test_a_capability_that_is_only_permitted(lab, job):
    start(lab, job, f"become(permitted={CAP_DAC_OVERRIDE})")
    assert "capabilities" in way_out(killed(lab, job))


def test_a_capability_that_only_one_thread_has_kept(lab, job):
    code = f"become(permitted={CAP_DAC_OVERRIDE}); threading.Thread(target=idle).start()"
    start(lab, job, f"{code}; capabilities(0, 0)")
    assert "capabilities" in way_out(killed(lab, job))


def test_one_child_that_is_still_root(lab, job):
    top = start(lab, job, "os.fork() or idle(); become()")
    assert "root" in way_out(lab.tool("kill", "--pid", top.pid, "--dry-run").receipt)
    assert "root" in way_out(lab.tool("kill", "--pid", top.pid).proven())


@pytest.mark.parametrize("by", ["owner", "group", "supplementary group", "everyone"])
def test_a_distant_ancestor_that_it_can_write_to(lab, job, by):
    doors = {
        "owner": {"uid": lab.uid, "mode": 0o444},  # an owner can change the mode
        "group": {"gid": lab.uid, "mode": 0o664},
        "supplementary group": {"gid": lab.uid + 1, "mode": 0o664},
        "everyone": {"mode": 0o646},
    }
    open_door(lab.cgroup, **doors[by])
    start(lab, job, "become(groups=[USER + 1])")
    assert "cgroup above" in way_out(killed(lab, job))


@pytest.mark.skipif(SYSTEMD, reason="systemd puts the scope somewhere else")
def test_an_ancestor_of_the_cgroup_that_a_tree_is_moved_to(lab):
    open_door(lab.cgroup, uid=lab.uid)
    process = lab.workload(IDLE)
    assert "cgroup above" in way_out(lab.tool("kill", "--pid", process.pid, "--dry-run").receipt)
    assert "cgroup above" in way_out(lab.tool("kill", "--pid", process.pid).proven())


@pytest.mark.skipif(SYSTEMD, reason="systemd puts the scope somewhere else")
@pytest.mark.parametrize("first, last", [(0o646, 0o644), (0o644, 0o646)], ids=["start", "end"])
def test_a_door_that_was_open_at_one_end_of_a_run(lab, first, last):
    open_door(lab.cgroup, mode=first)
    process = lab.running(IDLE)
    open_door(lab.cgroup, mode=last)
    process.terminate()
    assert "cgroup above" in way_out(lab.result(process).proven(status=143))


@pytest.mark.intercepts
@pytest.mark.parametrize("hidden", ["credentials", "door"])
def test_what_cannot_be_read_is_not_outside_and_does_not_stop_the_kill(lab, job, hidden):
    process = lab.workload(IDLE, cgroup=job)
    path = f"/proc/{process.pid}/status" if hidden == "credentials" else f"{lab.work}/cgroup.procs"
    tool = Intercepted(lab, lambda call: call.path == path and errno.EIO, "kill", "--cgroup", job)
    assert "could not be read" in way_out(tool.result().proven())
    assert process.held.dead()
