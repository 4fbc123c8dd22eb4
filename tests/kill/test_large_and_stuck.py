"""Targets that are slow to die, and targets that it would harm the host to move."""

import os
import time

import pytest
import samples
from freezer import unkillable
from intercept import Intercepted, once
from lab import SLOW, SYSTEMD, TOOL, eventually, in_mounts, mount_point, remove_cgroup, threads_in
from slow_exit import LARGE, has_begun_to_exit, starved
from watcher import Watcher


def outlasts_five_seconds(held):
    eventually(lambda: has_begun_to_exit(held))
    return not held.dead(6 / SLOW)


def test_a_slow_exit_is_waited_for_by_the_kill_and_by_the_run_that_it_ends(lab):
    """The command dies at once, and its large worker dies in the kill's cgroup."""
    process = lab.running(f"os.fork() and idle(){LARGE}")
    (worker,) = (each for each in process.tree if os.getsid(each.pid) == each.pid)
    with starved(lab, worker):
        kill = lab.launch("kill", "--cgroup", process.owned / "target")
        assert outlasts_five_seconds(worker)
    assert lab.result(kill).proven()["trigger_to_empty_ms"] > 5000
    assert lab.result(process).proven(status=137)["trigger"] == "operator"


def test_a_busy_process_that_has_left_a_run_is_not_taken_for_an_exiting_one(lab):
    code = """
        if os.fork() == 0:
            ready(); print(os.getpid(), flush=True); os.closerange(0, 3); os.nice(19)
            signal.alarm(30)
            while True:
                os.urandom(1 << 20)
        idle()"""
    process = lab.running(code)
    child = lab.hold(int(process.stdout.readline()))
    (lab.work / "cgroup.procs").write_text(str(child.pid))
    process.terminate()
    assert lab.result(process).failed(125, "survivors")["pids"] == [child.pid] and child.running()


def test_watch_does_not_wait_for_a_slow_exit(lab):
    samples.install(lab.dir)
    process = lab.workload(f"load('llama'); model = open('gguf'){LARGE}")
    with starved(lab, process.held):
        receipt = Watcher(lab).receipt(30)
        assert receipt["reason_code"] == "survivors" and not process.held.dead()
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())), 90)


@pytest.fixture
def with_cpusets(lab):
    """The tool, on a host whose root cgroup reads as having cpusets. The guest has real ones."""
    (lab.dir / "controllers").write_text("cpuset cpu pids\n")
    mount = f"mount --bind controllers {mount_point()}/cgroup.subtree_control"
    return ["/usr/bin/env", *in_mounts(mount), *TOOL]


@pytest.mark.intercepts
@pytest.mark.parametrize("how", ["--pid", "--cgroup"])
def test_a_stuck_target_is_killed_whole_where_it_is(lab, with_cpusets, how):
    def fork_now(_):
        time.sleep(0.05)
        process.stdin.write(b"\n")
        late.append(lab.hold(int(process.stdout.readline())))

    (unit := lab.work / "job.service").mkdir()
    code = """
        stuck = os.fork() or idle(); ready(); print(stuck, flush=True)
        input(); os.fork() or print(os.getpid(), flush=True); idle()"""
    process, late = lab.workload(code, cgroup=unit), []
    stuck = lab.hold(int(process.stdout.readline()))
    hook = once(lambda call: call.path.endswith("/wchan"), fork_now)
    with unkillable(lab, stuck):
        target = process.pid if how == "--pid" else unit
        result = Intercepted(lab, hook, "kill", how, target, tool=with_cpusets).result()
        receipt = result.failed(1, "capture_incomplete")
        assert receipt["result"] == "UNPROVEN" and stuck.pid in receipt["target_pids"]
        assert process.held.dead(10) and late[0].dead(10)
        assert threads_in(unit) == {stuck.pid} and not stuck.running()


NOT_STUCK = {
    "it waits in vfork": """
        os.mkfifo("out/fifo"); ready()
        action = os.POSIX_SPAWN_OPEN, 0, "out/fifo", os.O_RDONLY, 0
        os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=[action])""",
    "it is busy with the disk": """
        def write(name, end=time.time() + 20):
            fd = os.open(f"out/{name}", os.O_WRONLY | os.O_CREAT | os.O_SYNC)
            while time.time() < end:
                os.pwrite(fd, bytes(4096), 0)
        for name in range(4):
            threading.Thread(target=write, args=[name]).start()
        os.fork() or idle(); ready(); idle()""",
}


@pytest.mark.parametrize("name", NOT_STUCK)
def test_a_target_that_only_looks_stuck_is_proven(lab, with_cpusets, name):
    (lab.dir / "out").mkdir(), os.chown(lab.dir / "out", lab.uid, 0)
    process = lab.workload(NOT_STUCK[name])
    eventually(lambda: len(lab.hold_all()) == 2)
    receipt = lab.tool("kill", "--pid", process.pid, tool=with_cpusets).proven()
    assert receipt["target_processes"] == 2 and not threads_in(lab.work)
