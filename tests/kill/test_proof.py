"""Success needs every observation. Each test takes one away, at the moment that it matters."""

import errno
import os
import signal
import time

import pytest
from freezer import unkillable
from intercept import Intercepted, moves, once
from lab import PROBE, SYSTEMD, eventually, remove_cgroup, threads_in

pytestmark = pytest.mark.intercepts
IDLE = "ready(); idle()"
PAIR = "os.fork() or ready(); idle()"


def at_the_kill(call):
    return call.role == 0 and call.is_write("cgroup.kill")


def test_a_run_whose_survivor_another_kill_has_taken(lab):
    process = lab.running("os.fork() or print('ready', os.getpid(), sep='\\n', flush=True); idle()")
    with unkillable(lab, lab.hold(int(process.stdout.readline()))):
        lab.tool("kill", "--cgroup", process.owned / "target").failed(1, "survivors")
        process.wait(60)
    receipt = lab.result(process).failed(125, "survivors")
    assert (receipt["result"], receipt["trigger"]) == ("UNPROVEN", "operator")
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())))


@pytest.mark.parametrize("how", ["--pid", "--cgroup"])
def test_a_task_that_will_not_die(lab, how):
    process = lab.workload(PAIR)
    with unkillable(lab, process.held):
        receipt = lab.tool("kill", how, process.pid if how == "--pid" else lab.work).failed(
            1, "survivors"
        )
    assert (receipt["result"], receipt["pids"]) == ("UNPROVEN", [process.pid])
    assert (receipt["root_populated"], receipt["target_survivors"]) == (1, 1)
    assert receipt["trigger_to_empty_ms"] is None
    assert receipt["cleanup_complete"] is (how == "--cgroup")
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())))


def test_a_second_kill_of_a_unit_is_no_success_while_the_first_has_a_survivor(lab):
    (unit := lab.work / "job.service").mkdir()
    with unkillable(lab, lab.workload(IDLE, cgroup=unit).held):
        lab.tool("kill", "--cgroup", unit).failed(1, "survivors")
        lab.tool("kill", "--cgroup", unit).failed(3, "no_such_process")
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())))


def test_a_unit_that_is_emptied_as_the_kill_begins_is_no_success(lab):
    def take(_):
        (lab.work / "cgroup.procs").write_text(str(process.pid))

    (unit := lab.work / "job.service").mkdir()
    process = lab.workload(IDLE, cgroup=unit)
    hook = once(lambda call: call.name == "mkdir", take)
    Intercepted(lab, hook, "kill", "--cgroup", unit).result().failed(1, "no_such_process")
    assert process.held.running()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_canary_that_is_killed_or_stopped(lab, number):
    def hit_the_keeper(_):
        (keeper,) = lab.hold_all(lab.leftovers().pop() / "keeper")
        keeper.signal(number)

    def at_the_last_ping(call):
        """Any earlier, and systemd might remove the keeperless scope before the proof."""
        if at_the_kill(call):
            kills.append(call)
        return kills and (call.role, call.name) == (0, "sendto")

    kills = []
    result = Intercepted(lab, once(at_the_last_ping, hit_the_keeper), PROBE).result()
    receipt = result.failed(1, "canary_lost")
    assert (receipt["result"], receipt["canary_survived"]) == ("UNPROVEN", False)
    assert receipt["cleanup_complete"] and lab.tidy()


def test_a_cgroup_that_vanishes_before_the_proof(lab):
    def replace(_):
        eventually(lambda: remove_cgroup(lab.work))
        lab.work.mkdir()  # an empty one at the same path proves nothing

    lab.workload(IDLE)
    hook = once(lambda call: call.name == "pread" and call.path.endswith("cgroup.events"), replace)
    result = Intercepted(lab, hook, "kill", "--cgroup", lab.work).result()
    assert result.failed(1, "cgroup_vanished")["root_populated"] is None


def test_a_process_that_arrives_after_the_first_kill(lab):
    """As a fork that outruns cgroup.kill would."""
    late = []
    hook = once(lambda c: c.name == "pread", lambda _: late.append(lab.workload(IDLE)))
    lab.workload(IDLE)
    Intercepted(lab, hook, "kill", "--cgroup", lab.work).result().proven()
    assert late[0].held.dead()


def test_a_held_process_that_has_left_the_cgroup_still_dies(lab):
    process = lab.workload(IDLE)
    hook = once(
        at_the_kill, lambda _: (lab.work / "cgroup.procs").write_text(str(process.pid)) and 0
    )
    Intercepted(lab, hook, "kill", "--pid", process.pid).result().proven()
    assert hook.fired and process.held.dead()


def test_a_held_process_that_lives_on_outside_the_cgroup_is_a_survivor(lab):
    process = lab.workload(IDLE)
    hook = once(
        at_the_kill, lambda _: (lab.work / "cgroup.procs").write_text(str(process.pid)) and 0
    )
    with unkillable(lab, process.held):
        result = Intercepted(lab, hook, "kill", "--pid", process.pid).result()
    receipt = result.failed(1, "survivors")
    assert (receipt["root_populated"], receipt["pids"]) == (0, [process.pid])


def test_a_child_that_appears_after_its_parent_was_listed(lab):
    def fork_now(_):
        process.stdin.write(b"\n")
        late.append(lab.hold(int(process.stdout.readline())))

    late, process = (
        [],
        lab.workload("ready(); input(); os.fork() or print(os.getpid(), flush=True); idle()"),
    )
    hook = once(moves, fork_now)
    Intercepted(lab, hook, "kill", "--pid", process.pid).result().proven()
    assert late[0].dead()


def test_a_late_child_that_has_a_late_child_of_its_own(lab):
    """Each generation forks at the last moment, just as the tool moves or stops it."""

    def fork_now():
        process.stdin.write(b"\n")
        late.append(lab.hold(int(process.stdout.readline())))

    def hook(call):
        stops = call.name == "pidfd_send_signal" and call.args[1] == signal.SIGSTOP
        return fork_now if len(late) < 2 and (moves(call) or stops) else None

    late = []
    process = lab.workload("""
        ready()
        for _ in range(2):
            os.read(0, 1)
            if os.fork():
                break
            print(os.getpid(), flush=True)
        idle()""")
    Intercepted(lab, hook, "kill", "--pid", process.pid).result().proven()
    assert [each.dead() for each in late] == [True, True]


def test_a_unit_that_keeps_gaining_processes(lab):
    def feed(call):
        if moves(call) and len(fed) < 50:
            return lambda: fed.append(lab.workload(IDLE, cgroup=unit)) or time.sleep(0.2)
        return None

    (unit := lab.work / "job.service").mkdir()
    fed = [lab.workload(IDLE, cgroup=unit)]
    result = Intercepted(lab, feed, "kill", "--cgroup", unit).result()
    assert result.failed(1, "capture_incomplete")["result"] == "UNPROVEN"
    assert len(fed) > 2 and all(each.held.dead(10) for each in fed)


def test_a_root_that_ends_before_it_is_moved(lab):
    def end(_):
        process.kill()
        assert process.held.dead(30)

    process = lab.workload(PAIR)
    hook = once(lambda call: call.name == "mkdir", end)
    Intercepted(lab, hook, "kill", "--pid", process.pid).result().failed(3, "no_such_process")
    assert len(threads_in(lab.work)) == 1


def test_a_cgroup_that_cannot_be_removed(lab):
    if SYSTEMD:  # there, a stranger in the scope keeps it
        hook = once(at_the_kill, lambda _: lab.start(["sleep", "15"], lab.leftovers().pop()) and 0)
    else:
        hook = lambda call: call.name == "rmdir" and errno.EBUSY  # noqa: E731
    receipt = Intercepted(lab, hook, PROBE).result().failed(1, "cleanup_failed")
    assert receipt["cleanup_complete"] is False and lab.leftovers()
    eventually(lambda: not lab.leftovers() if SYSTEMD else all(map(remove_cgroup, lab.leftovers())))


@pytest.mark.private
@pytest.mark.parametrize("moment", ["open", "stop", "move"])
def test_a_recycled_pid_is_never_signalled(lab, moment):
    parent = lab.workload("""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps, even while we are frozen
        if (child := os.fork()) == 0:
            idle()
        ready(); print(child, flush=True); idle()""")
    child, newcomers, stops = lab.hold(int(parent.stdout.readline())), [], []

    def now(call):
        if call.name == "pidfd_send_signal" and call.args[1] == signal.SIGSTOP:
            stops.append(call)
        if moment == "open":
            return call.name == "pidfd_open" and call.args[0] == child.pid
        if moment == "stop":
            return len(stops) == 2
        with open(f"/proc/{call.pid}/mem", "rb") as memory:
            written = call.is_write("target/cgroup.procs") and os.pread(
                memory.fileno(), call.args[2], call.args[1]
            )
        return written == b"%d" % child.pid

    def recycle(_):
        child.signal(signal.SIGKILL)
        newcomers.append(lab.inherit_pid(child.pid, IDLE))

    result = Intercepted(lab, once(now, recycle), "kill", "--pid", parent.pid).result()
    result.failed(1, "pid_recycled") if moment == "move" else result.proven()
    assert newcomers[0].held.running() and parent.held.dead(30)


def test_a_cgroup_that_lists_nothing_but_is_populated(lab):
    """The kernel lists no task that is exiting, however long that takes."""
    with unkillable(lab, lab.workload(IDLE).held):
        hook = lambda call: call.path.endswith("/cgroup.threads") and errno.ENOENT  # noqa: E731
        receipt = (
            Intercepted(lab, hook, "kill", "--cgroup", lab.work).result().failed(1, "survivors")
        )
    assert (receipt["root_populated"], receipt["target_survivors"]) == (1, 0)


def test_a_canary_that_dies_with_the_question_read(lab):
    def die(call):
        lab.hold(call.pid).signal(signal.SIGKILL)
        return errno.EIO  # Or the answer could still be sent.

    hook = once(lambda call: call.name == "sendto" and call.args[2] == len("alive"), die)
    Intercepted(lab, hook, "kill", "--cgroup", lab.work).result().failed(1, "canary_lost")


def test_a_probe_whose_tree_has_left_its_cgroup_is_refused(lab):
    def take(_):
        (parent,) = threads_in(lab.leftovers().pop() / "target")
        (lab.work / "cgroup.procs").write_text(str(parent))

    hook = once(lambda call: call.name == "sendto" and call.args[2] == len("go"), take)
    Intercepted(lab, hook, PROBE).result().failed(3, "admission")


def test_a_member_that_is_reaped_as_it_is_moved_is_no_recycled_pid(lab):
    def end(_):
        child.signal(signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{child.pid}"))

    top = lab.workload(f"signal.signal(signal.SIGCHLD, signal.SIG_IGN); {PAIR}")
    (child,) = (each for each in lab.hold_all() if each.pid != top.pid)
    hook = once(lambda _: child.pid not in threads_in(lab.work), end)
    receipt = Intercepted(lab, hook, "kill", "--pid", top.pid).result().proven()
    assert hook.fired and receipt["primitive"] == "pidfd-stop+cgroup.kill"
