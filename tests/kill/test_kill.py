"""`kill` on hard trees. Death is checked through the test's own pidfds."""

import errno
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from debugger import debug
from intercept import Intercepted, once
from lab import SYSTEMD, eventually, remove_cgroup, state, threads_in
from wrappers import kill_slowly

FORKER = """
def grow(depth):
    for _ in range(150 if depth == 0 else 2):
        if os.fork() == 0:
            return grow(depth + 1) if depth < 2 else None
        time.sleep(0.002)
ready(); grow(0); idle()
"""
TREES = {
    "new session that ignores SIGTERM": """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid(); ready()
        idle()""",
    "child of another thread": """
        def fork():
            if os.fork() == 0:
                ready()
            idle()
        threading.Thread(target=fork).start(); idle()""",
    "unreaped zombies": """
        for _ in range(3):
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        if os.fork() == 0:
            ready()
        idle()""",
    "hostile name": r"""
        ctypes.CDLL(None).prctl(15, b"a) Z 1 (b\n\xff\xfe")
        if os.fork() == 0:
            ready()
        idle()""",
}
HEADLESS = """
threading.Thread(target=idle).start()
ready()
ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.fixture(params=["--pid", "--cgroup"])
def kill(request, lab):
    def kill(process, *flags, **options):
        target = process.pid if request.param == "--pid" else lab.work
        return lab.tool("kill", request.param, target, *flags, **options)

    return kill


@pytest.mark.parametrize("tree", TREES)
def test_the_whole_tree_dies(lab, kill, tree):
    process = lab.workload(TREES[tree])
    held = lab.hold_all()
    receipt = kill(process).proven()
    assert len(held) == receipt["target_processes"] == 2
    assert all(each.dead() for each in held)
    assert (receipt["mode"], receipt["trigger"]) == ("kill", "operator")
    assert receipt["authority"] == "outside"
    assert lab.tidy() and lab.work.is_dir()


def test_a_tree_that_keeps_forking(lab, kill):
    process = lab.workload("sys.stdin.close()\n" + FORKER)
    kill(process).proven()
    assert not threads_in(lab.work)
    assert process.stdout.read() == b""  # every descendant held this pipe


@pytest.mark.old_kernel
def test_a_process_whose_main_thread_has_exited(lab, kill):
    process = lab.workload(HEADLESS, cgroup=lab.home)
    eventually(lambda: state(process.pid) == "Z")
    (lab.work / "cgroup.procs").write_text(str(process.pid))
    assert kill(process).proven()["target_processes"] == 1
    assert process.held.dead()


def test_a_frozen_target(lab, kill):
    process = lab.workload(TREES["hostile name"])
    held = lab.hold_all()
    (lab.work / "cgroup.freeze").write_text("1")
    eventually(lambda: "frozen 1" in (lab.work / "cgroup.events").read_text())
    kill(process).proven()
    assert all(each.dead() for each in held)


def test_more_processes_than_the_soft_descriptor_limit(lab, kill):
    process = lab.start(["sh", "-c", "for i in $(seq 100); do sleep 120 & done; wait"])
    eventually(lambda: len(threads_in(lab.work)) == 101)
    held = lab.hold_all()
    receipt = kill(process, prefix=["prlimit", "--nofile=32:1024"]).proven()
    assert (receipt["target_processes"], receipt["authority"]) == (101, "shared")
    assert all(each.dead() for each in held)


@pytest.mark.parametrize("limit", [5, 8, 12, 16, 32, 74, 78, 82, 128])
def test_with_few_descriptors_a_tree_dies_whole_or_is_refused_untouched(lab, limit):
    process = lab.start(["sh", "-c", "for i in $(seq 60); do sleep 120 & done; wait"])
    eventually(lambda: len(threads_in(lab.work)) == 61)
    held = lab.hold_all()
    result = lab.tool("kill", "--pid", process.pid, prefix=["prlimit", f"--nofile={limit}"])
    if limit > 100 or result.status == 0:
        assert result.proven() and all(each.dead() for each in held)
    else:
        assert "too many open files" in result.failed(3, "system_error")["reason"]
        assert all(each.running() for each in held)


@pytest.mark.parametrize("spelling", [" {} ", "+{}", "0{}", "{}\n"])
def test_a_pid_as_ps_prints_it_and_kill_takes_it(lab, spelling):
    process = lab.workload("ready(); idle()")
    lab.tool("kill", "--pid", spelling.format(process.pid)).proven()
    assert process.held.dead()


def test_what_only_a_debugger_keeps_as_a_zombie_is_no_survivor(lab, kill):
    process = lab.workload("threading.Thread(target=idle).start(); ready(); idle()")
    debug(lab, process.pid)
    kill(process).proven()
    assert {state(thread) for thread in os.listdir(f"/proc/{process.pid}/task")} == {"Z"}


@pytest.mark.parametrize("how", ["--pid", "--cgroup", "unit"])
def test_with_no_room_to_fork_a_keeper_the_target_dies_unproven(lab, how):
    if not lab.pids:
        pytest.skip("needs the pids controller in cgroup v1")
    (cgroup := lab.work / ("job.service" if how == "unit" else "job")).mkdir()
    process = lab.workload(TREES["hostile name"], cgroup=cgroup)
    held, target = (
        lab.hold_all(),
        ["--pid", process.pid] if how == "--pid" else ["--cgroup", cgroup],
    )
    (lab.pids / "pids.max").write_text("1")  # The tool moves in, which no limit prevents.
    receipt = lab.tool("kill", *target).failed(1, "canary_lost")
    assert receipt["result"] == "UNPROVEN" and "no room" in receipt["reason"]
    assert len(held) == 2 and all(each.dead(10) for each in held)


@pytest.mark.intercepts
@pytest.mark.parametrize("how", ["--pid", "--cgroup"])
def test_a_target_that_root_may_not_signal(lab, how):
    """AppArmor answers so for a process whose profile takes signals only from `unconfined`."""

    def deny(call):
        if call.name != "pidfd_send_signal":
            return None
        info = Path(f"/proc/{call.pid}/fdinfo/{call.args[0]}").read_text()
        return any(f"Pid:\t{each.pid}\n" in info for each in held) and errno.EACCES

    (unit := lab.work / "job.service").mkdir()
    process, held = lab.workload(TREES["hostile name"], cgroup=unit), lab.hold_all()
    result = Intercepted(lab, deny, "kill", how, process.pid if how == "--pid" else unit).result()
    assert result.proven()["target_processes"] == 2 and all(each.dead() for each in held)


def test_only_descendants_die(lab):
    parent = lab.workload("""
        if os.fork() == 0:
            idle()
        if (child := os.fork()) == 0:
            idle()
        ready(); print(child, flush=True); idle()""")
    child, held = int(parent.stdout.readline()), lab.hold_all()
    lab.tool("kill", "--pid", child).proven()
    assert [each.pid for each in held if not each.running()] == [child]


@pytest.mark.intercepts
@pytest.mark.needs("runuser")
@pytest.mark.parametrize("outer", ["runuser", pytest.param("sudo", marks=pytest.mark.systemd)])
def test_wrappers_that_would_stop_with_their_child_go_on(lab, outer):
    nested = [outer, "-u", "root", "--", "runuser", "-u", "root", "--"]
    wrapper = lab.start([*nested, "sh", "-c", "echo $$; exec sleep 120"], stdout=subprocess.PIPE)
    child = lab.hold(int(wrapper.stdout.readline()))
    kill_slowly(lab, wrapper, "--pid", child.pid)
    assert child.dead() and wrapper.wait(30) == 137


@pytest.mark.intercepts
def test_a_shell_sees_its_job_killed_and_never_stopped(lab):
    script = "sh -c 'sleep 120 & echo $$; wait'; echo $?"
    shell = lab.start(["bash", "-mc", script], uid=lab.uid, stdout=subprocess.PIPE)
    kill_slowly(lab, shell, "--pid", int(shell.stdout.readline()))
    assert shell.stdout.readline() == b"137\n"


def test_no_ancestor_is_signalled(lab):
    grandparent = lab.workload("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
        if os.fork() == 0:
            if os.fork() == 0:
                ready(); print(os.getppid(), os.getpid(), flush=True)
            idle()
        input(); print(len(signal.sigpending()), flush=True); idle()""")
    parent, child = (lab.hold(int(pid)) for pid in grandparent.stdout.readline().split())
    parent.signal(signal.SIGSTOP)
    eventually(lambda: state(parent.pid) == "T")
    lab.tool("kill", "--pid", child.pid).proven()
    grandparent.stdin.write(b"\n")
    assert grandparent.stdout.readline() == b"0\n" and state(parent.pid) == "T"


@pytest.mark.parametrize("name", ["a/b", "a/job.service"])
def test_owning_a_cgroup_above_is_shared_authority(lab, name):
    (cgroup := lab.work / name).mkdir(parents=True)
    os.chown(lab.work / "cgroup.procs", lab.uid, 0)
    lab.workload("ready(); idle()", cgroup=cgroup)
    receipt = lab.tool("kill", "--cgroup", cgroup).proven()
    assert receipt["authority"] == "shared" and "cgroup above" in receipt["authority_reason"]


def test_nested_and_threaded_cgroups(lab):
    deep, threaded = lab.work / "a" / "b", lab.work / "c" / "d"
    deep.mkdir(parents=True), threaded.mkdir(parents=True)
    (threaded / "cgroup.type").write_text("threaded")
    processes = [
        lab.workload("ready(); idle()", cgroup=each) for each in (lab.work, deep, threaded)
    ]
    receipt = lab.tool("kill", "--cgroup", lab.work).proven()
    assert (receipt["target_processes"], receipt["descendant_cgroups_checked"]) == (3, 4)
    assert receipt["primitive"] == "cgroup.kill"
    assert all(each.held.dead() for each in processes) and deep.is_dir()


@pytest.mark.parametrize(
    "spelling", ["/{0}/work", "0::/{0}/work", "/{0}/work/", "//{0}/./work", "work"]
)
def test_a_cgroup_as_people_name_it(lab, spelling):
    process = lab.workload("ready(); idle()")
    lab.tool("kill", "--cgroup", spelling.format(lab.cgroup.name), cwd=lab.cgroup).proven()
    assert process.held.dead()


@pytest.mark.intercepts
def test_a_unit_that_its_manager_removes_at_once(lab):
    (unit := lab.work / "job.service").mkdir()
    lab.workload(TREES["hostile name"], cgroup=unit)
    held = lab.hold_all()
    hook = once(
        lambda call: call.path.endswith("cgroup.events") and not threads_in(unit),
        lambda _: eventually(lambda: remove_cgroup(unit)) and None,
    )
    receipt = Intercepted(lab, hook, "kill", "--cgroup", unit).result().proven()
    assert "manager may restart it" in receipt["conclusion"]
    assert all(each.dead() for each in held) and not unit.exists()


@pytest.mark.intercepts
def test_a_process_that_hides_by_moving_within_its_unit(lab):
    unit = lab.work / "job.service"
    left, right = unit / "left", unit / "right"
    left.mkdir(parents=True), right.mkdir()
    process = lab.workload("ready(); idle()", cgroup=left)
    other, hops = {str(left): right, str(right): left}, []

    def hook(call):  # for a while, it is always in the cgroup that is not being listed
        refuge = other.get(os.path.dirname(call.path))
        if refuge and call.name == "read" and len(hops) < 40:
            (refuge / "cgroup.procs").write_text(str(process.pid))
            hops.append(refuge)

    receipt = Intercepted(lab, hook, "kill", "--cgroup", unit).result().proven()
    assert process.held.dead()
    assert (receipt["target_processes"], len(hops)) == (1, 40)


def test_an_empty_cgroup(lab):
    assert lab.tool("kill", "--cgroup", lab.work).proven()["target_processes"] == 0


@pytest.mark.parametrize("name", ["job.service", "job.scope/below"])
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_an_empty_unit_is_refused(lab, name, flags):
    (cgroup := lab.work / name).mkdir(parents=True)
    receipt = lab.tool("kill", "--cgroup", cgroup, *flags).failed(3, "no_such_process")
    assert receipt["result"] == "REFUSED"


@pytest.mark.skipif(SYSTEMD, reason="there, systemd makes the cgroup")
@pytest.mark.parametrize("limit, value", [("depth", 0), ("depth", 1), ("descendants", 2)])
def test_a_limit_on_cgroups_is_named_and_spares_no_target(lab, limit, value):
    (lab.home / f"cgroup.max.{limit}").write_text(str(value))
    process = lab.workload("ready(); idle()")
    killed = lab.tool("kill", "--pid", process.pid).failed(1, "canary_lost")
    refused = lab.run("--", "true").failed(125, "system_error")
    assert all(f"cgroup.max.{limit}" in receipt["reason"] for receipt in (killed, refused))
    assert process.held.dead(10) and refused["result"] == "REFUSED"


def test_a_dry_run_lists_and_signals_nothing(lab, kill):
    process = lab.workload(TREES["child of another thread"])
    held = lab.hold_all()
    result = kill(process, "--dry-run")
    assert (result.status, result.receipt["result"]) == (0, "DRY_RUN")
    assert result.receipt["pids"] == sorted(each.pid for each in held)
    assert result.receipt["root_populated"] is result.receipt["canary_survived"] is None
    time.sleep(0.05)
    assert all(each.running() for each in held) and len(threads_in(lab.work)) == 3


def test_a_receipt_is_small_and_keeps_secrets(lab, kill):
    script = "for i in $(seq 600); do sleep 120 & done; wait"
    process = lab.start(["sh", "-c", script, "secret-word"], env={"TOKEN": "secret-value"})
    eventually(lambda: len(threads_in(lab.work)) == 601, 120)
    for result in (kill(process, "--dry-run"), kill(process)):
        assert result.receipt["target_processes"] == 601
        assert len(result.out) < 2048 and "secret" not in result.out


@pytest.mark.parametrize("flag", ["--pid", "--cgroup"])
@pytest.mark.parametrize("children", [2, 120])
def test_the_receipt_lists_at_most_100_of_the_processes_that_it_took(lab, flag, children):
    top = lab.workload(f"[os.fork() or idle() for _ in range({children})]; ready(); idle()")
    pids, target = (
        sorted(each.pid for each in lab.hold_all()),
        top.pid if flag == "--pid" else lab.work,
    )
    assert lab.tool("kill", flag, target, "--dry-run").receipt["target_pids"] is None
    assert lab.tool("kill", flag, target).proven()["target_pids"] == pids[:100]


def test_a_units_descendant_in_another_cgroup_lives(lab):
    (unit := lab.work / "job.service").mkdir()
    top = lab.workload(TREES["hostile name"], cgroup=unit)
    (child,) = (each for each in lab.hold_all() if each.pid != top.pid)
    (lab.work / "cgroup.procs").write_text(str(child.pid))
    assert lab.tool("kill", "--cgroup", unit).proven()["target_pids"] == [top.pid]
    assert child.running()


def test_the_cgroup_of_a_keeper_does_not_stand_for_its_run(lab):
    process = lab.running("ready(); idle()")
    receipt = lab.tool("kill", "--cgroup", process.owned / "keeper", "--dry-run").receipt
    assert receipt["pids"] == [process.keeper.pid]
    process.terminate()
    lab.result(process).proven(status=143)


@pytest.mark.private
def test_a_unit_may_hold_an_ancestor_of_the_tool(lab):
    """As ssh.service does, when the tool is started from a login."""
    (unit := lab.work / "ssh.service").mkdir()
    script = f'echo $$; (echo 0 >{lab.home}/cgroup.procs; exec "$@"); exit'
    words = ["kill", "--cgroup", unit, "--dry-run"]
    parent, receipt = lab.tool(*words, prefix=["sh", "-c", script, "sh"], cgroup=unit).out.split(
        "\n", 1
    )
    assert json.loads(receipt)["pids"] == [int(parent)]
