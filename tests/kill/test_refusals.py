"""What `kill` must refuse before any signal."""

import errno
import os

import pytest
from intercept import Intercepted, once
from lab import PROBE, SCRIPT, TOOL, in_mounts, mount_point, threads_in

IDLE = "ready(); idle()"


@pytest.mark.private
def test_init_and_the_tools_own_ancestors(lab):
    for flags in (["--dry-run"], []):
        lab.tool("kill", *flags, "--pid", 1).failed(3, "protected")
        lab.tool("kill", *flags, "--pid", os.getpid()).failed(3, "contains_self")
        itself = ["sh", "-c", 'exec "$@" --pid $$', "sh"]
        lab.tool("kill", *flags, prefix=itself).failed(3, "contains_self")


@pytest.mark.private
def test_numbers_that_are_no_process(lab):
    victim = lab.workload(IDLE)
    for pid in (0, -1, -victim.pid, 2**32 + victim.pid):
        lab.tool("kill", "--pid", pid).failed(3, "bad_pid")
    lab.tool("kill", "--pid", 30000).failed(3, "no_such_process")
    assert victim.held.running()


@pytest.mark.systemd
def test_a_kernel_thread_and_the_cgroups_of_the_host(lab):
    lab.tool("kill", "--pid", 2).failed(3, "protected")
    for path in ("/", mount_point(), "/init.scope"):
        lab.tool("kill", "--cgroup", path).failed(3, "protected")


def test_a_thread_id(lab):
    process = lab.workload("threading.Thread(target=idle).start(); ready(); idle()")
    (thread,) = {*os.listdir(f"/proc/{process.pid}/task")} - {str(process.pid)}
    assert str(process.pid) in lab.tool("kill", "--pid", thread).failed(3, "bad_pid")["reason"]
    assert process.held.running()


def test_a_zombie(lab):
    process = lab.start(["true"])
    assert lab.hold(process.pid).dead(30)
    lab.tool("kill", "--pid", process.pid).failed(3, "no_such_process")


def test_a_zombie_does_not_stand_for_its_session(lab):
    leader = lab.workload("os.setsid(); os.fork() or idle(); ready()")
    assert leader.held.dead(30)
    lab.tool("kill", "--pid", leader.pid).failed(3, "no_such_process")
    assert [each.running() for each in lab.hold_all()] == [True]


@pytest.mark.intercepts
@pytest.mark.parametrize("what", ["probe", "cgroup", "supervisor", "run"])
def test_a_signal_before_anything_is_done(lab, what):
    run, process = lab.running(IDLE), lab.workload(IDLE)
    words = {
        "probe": [PROBE],
        "cgroup": ["kill", "--cgroup", lab.work],
        "supervisor": ["kill", "--pid", run.pid],
        "run": ["run", "--user", lab.uid, "--", "echo", "ran"],
    }[what]
    hook = once(lambda call: call.name == "socketpair", lambda call: os.kill(call.pid, 15))
    receipt = (
        Intercepted(lab, hook, *words).result().failed(143 if what == "run" else 3, "interrupted")
    )
    assert receipt["cleanup_complete"] and process.held.running() and run.tree[0].running()
    run.terminate()
    lab.result(run).proven(status=143)


def test_a_script_that_is_piped_into_python(lab):
    victim = lab.workload(IDLE)
    with SCRIPT.open() as source:
        result = lab.tool("kill", "--pid", victim.pid, tool=[*TOOL[:-1], "-"], stdin=source)
    assert "from a file" in result.failed(3, "system_error")["reason"] and victim.held.running()


def test_the_root_cgroup(lab):
    """In a cgroup namespace whose root holds only the test's own processes."""
    victim, top = lab.workload(IDLE, cgroup=lab.home), mount_point()
    prefix = ["unshare", "--cgroup", *in_mounts(f"umount {top} && mount -t cgroup2 none {top}")]
    for path in ("/", top, f"{top}/x/.."):
        lab.tool("kill", "--cgroup", path, prefix=prefix).failed(3, "protected")
    assert victim.held.running()


@pytest.mark.parametrize("flags", [["--dry-run"], []])
def test_a_target_outside_the_cgroup_namespace(lab, flags):
    """As in a container that shares the host's pids. Its /run is its own, with no systemd."""
    victim, top = lab.workload(IDLE), mount_point()
    mounts = f"umount {top} && mount -t cgroup2 none {top} && mount -t tmpfs none /run"
    prefix = ["unshare", "--cgroup", *in_mounts(mounts)]
    for target, code in (
        (["--pid", victim.pid], "protected"),
        (["--cgroup", "/../work"], "bad_cgroup"),
    ):
        receipt = lab.tool("kill", *target, *flags, prefix=prefix).failed(3, code)
        assert "--cgroupns=host" in receipt["reason"]
    assert victim.held.running() and threads_in(lab.work) == {victim.pid}


def test_a_cgroup_that_holds_the_tool(lab):
    for path in (lab.home, lab.cgroup):
        receipt = lab.tool("kill", "--cgroup", path).failed(3, "contains_self")
        assert receipt["reason"].startswith("this tool is in that cgroup")  # and not its keeper


def test_a_cgroup_with_processes_out_of_sight(lab):
    victim = lab.workload(IDLE)
    prefix = ["unshare", "--pid", "--fork", "--mount-proc"]
    lab.tool("kill", "--cgroup", lab.work, prefix=prefix).failed(3, "protected")
    assert victim.held.running()


def test_paths_that_are_no_whole_cgroup(lab):
    victim, threaded = lab.workload(IDLE), lab.work / "threaded"
    threaded.mkdir()
    (threaded / "cgroup.type").write_text("threaded")
    (lab.dir / "link").symlink_to(lab.work)
    (lab.dir / "cgroup.kill").touch()
    paths = [
        threaded,
        lab.dir / "link",
        "link",
        ".",
        lab.dir,
        lab.work / "no",
        lab.work / "cgroup.kill",
    ]
    for path in [*paths, "\udcff\n" * 3000, *([lab.pids] if lab.pids else [])]:
        assert len(str(lab.tool("kill", "--cgroup", path).failed(3, "bad_cgroup"))) < 4096
    assert victim.held.running() and (lab.dir / "cgroup.kill").read_text() == ""


def test_paths_that_only_lead_to_a_cgroup(lab):
    victim, other = lab.workload(IDLE), lab.cgroup / "other"
    other.mkdir()
    for path, options in (
        (f"{lab.cgroup.name}/work", {"cwd": "/"}),
        (other, {"prefix": in_mounts(f"mount -t tmpfs x {other}")}),
        (
            other / "up/work",
            {"prefix": in_mounts(f"mount -t tmpfs x {other}; ln -s .. {other}/up")},
        ),
    ):
        lab.tool("kill", "--cgroup", path, **options).failed(3, "bad_cgroup")
    assert victim.held.running()


@pytest.mark.parametrize("script", ["umount {}", "mount -o remount,bind,ro {}"])
def test_cgroup2_missing_or_read_only(lab, script):
    victim, prefix = lab.workload(IDLE), in_mounts(script.format(mount_point()))
    for arguments in (["kill", "--pid", victim.pid], ["kill", "--cgroup", lab.work], [PROBE]):
        lab.tool(*arguments, prefix=prefix).failed(3, "cgroup2")
    assert victim.held.running()


def test_too_little_privilege(lab):
    victim = lab.workload(IDLE)
    lab.tool("kill", "--pid", victim.pid, tool=lab.public_tool(), uid=lab.uid).failed(
        3, "privilege"
    )
    assert victim.held.running()


def test_a_proc_from_another_pid_namespace(lab):
    lab.tool(PROBE, prefix=["unshare", "--pid", "--fork"]).failed(3, "proc")


@pytest.mark.intercepts
@pytest.mark.parametrize("error", [errno.EPERM, errno.EACCES])
@pytest.mark.parametrize("denied", ["pidfd_open", "pidfd_send_signal"])
def test_pidfds_denied_by_seccomp(lab, denied, error):
    victim = lab.workload(IDLE)
    tool = Intercepted(lab, lambda c: c.name == denied and error, "kill", "--pid", victim.pid)
    tool.result().failed(3, "pidfd")
    assert victim.held.running()
