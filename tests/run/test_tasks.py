"""`run --tasks`."""

import resource
from pathlib import Path

import pytest
from intercept import Intercepted, once
from lab import SYSTEMD, in_mounts, python

THREADS = """
count = 1
try:
    while count < 20:
        threading.Thread(target=idle, daemon=True).start()
        count += 1
except RuntimeError:
    pass
print(count)"""


@pytest.mark.parametrize("limit, count, hit", [(5, 5, True), (1, 1, True), (50, 20, False)])
def test_the_limit_counts_threads(lab, limit, count, hit):
    result = lab.run("--tasks", limit, "--", *python(THREADS))
    receipt = result.proven("EXITED")
    assert (int(result.out), receipt["tasks_limit"], receipt["tasks_limit_hit"]) == (
        count,
        limit,
        hit,
    )


def test_an_ancestor_with_too_little_room(lab):
    if lab.pids:
        (lab.pids / "pids.max").write_text("20")
        assert lab.run("--tasks", 10, "--", "true").proven("EXITED")
        assert (
            str(lab.pids)
            in lab.run("--tasks", 19, "--", "true").failed(125, "task_limit")["reason"]
        )
    elif not SYSTEMD:  # the lab has not enabled the controller; test_systemd.py has the other case
        lab.run("--tasks", 10, "--", "true").failed(125, "task_limit")


def test_no_controller_means_no_run(lab):
    script = f"umount {lab.pids.parent}" if lab.pids else "mount -t tmpfs none /run"
    result = lab.run("--tasks", 5, "--", "echo", "ran", prefix=in_mounts(script))
    assert result.failed(125, "task_limit") and result.out == ""


def test_rlimit_nproc_is_inherited_and_must_have_room(lab):
    total = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    limit = total + 5000  # other tests run meanwhile
    prefix = ["prlimit", f"--nproc={limit}:"]
    assert lab.run("--tasks", 5, "--", "bash", "-c", "ulimit -u", prefix=prefix).out == f"{limit}\n"
    result = lab.run("--tasks", limit - 10, "--journal", "journal", "--", "true", prefix=prefix)
    assert "RLIMIT_NPROC" in result.failed(125, "task_limit")["reason"]
    assert not (lab.dir / "journal").exists()


@pytest.mark.intercepts
def test_rlimit_nproc_is_checked_again_before_release(lab):
    def lower(call):
        resource.prlimit(call.pid, resource.RLIMIT_NPROC, (6, 6))

    hook = once(lambda call: call.is_write("pids.max"), lower)
    result = Intercepted(lab, hook, "run", "--tasks", 5, "--", "echo", "ran").result()
    assert result.failed(125, "task_limit") and result.out == ""


@pytest.mark.intercepts
def test_a_limit_that_does_not_read_back(lab):
    hook = once(
        lambda call: (
            call.name == "openat" and call.path.endswith("pids.max") and not call.args[2] & 1
        ),
        lambda call: Path(call.path).write_text("max") and None,
    )
    result = Intercepted(lab, hook, "run", "--tasks", 5, "--", "echo", "ran").result()
    assert result.failed(125, "task_limit") and result.out == ""


@pytest.mark.parametrize("source", ["fake", "/proc/uptime"])
def test_a_sample_that_is_malformed_or_not_from_procfs(lab, source):
    (lab.dir / "fake").write_text("0.00 0.00 0.00 1/1 1\n")
    prefix = in_mounts(f"mount --bind {source} /proc/loadavg")
    receipt = lab.run("--tasks", 5, "--", "true", prefix=prefix).failed(125, "task_limit")
    assert "loadavg" in receipt["reason"]


@pytest.mark.intercepts
def test_a_child_that_has_left_the_limits_cgroup_is_never_released(lab):
    def take(_):
        (limited,) = lab.pids.glob("eggcracker-*")
        (lab.pids / "cgroup.procs").write_text((limited / "cgroup.procs").read_text())

    if not lab.pids:
        pytest.skip("needs the pids controller in cgroup v1")
    hook = once(lambda call: call.path.endswith("/pids.current"), take)
    result = Intercepted(lab, hook, "run", "--tasks", 9, "--", "echo", "ran").result()
    assert result.failed(125, "task_limit") and result.out == ""
