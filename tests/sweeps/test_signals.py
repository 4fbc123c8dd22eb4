"""A signal reaches the tool just before each call with which it changes something."""

import itertools
import os
import select
import signal

import pytest
from intercept import Intercepted, moves, once
from lab import PROBE, SLOW, eventually, threads_in

pytestmark = pytest.mark.intercepts
PAIR = "sleep 120 & exec sleep 120"


def is_stage(call):
    changes = call.name in ("clone", "mkdir", "sendto", "shutdown", "timerfd_settime")
    stops = call.name == "pidfd_send_signal" and call.args[1] == signal.SIGSTOP
    return call.role == 0 and (changes or stops or (call.name == "write" and call.args[0] > 2))


def at_each_stage(lab, number, command, meanwhile=lambda tool: None):
    """Yield the result of one attempt for each stage."""
    for stage in itertools.count():
        stages = itertools.count()
        hook = once(
            lambda call, stages=stages, stage=stage: is_stage(call) and next(stages) == stage,
            lambda call: os.kill(call.pid, number),
        )
        tool = Intercepted(lab, hook, *command())
        meanwhile(tool)
        result = tool.result()
        eventually(lab.tidy, 10)
        tool.stop()
        if not hook.fired:
            assert stage > 8
            return
        yield result


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_probe_leaves_nothing(lab, number):
    for result in at_each_stage(lab, number, lambda: [PROBE]):
        if number == signal.SIGKILL:
            assert (result.status, result.out) == (-9, "")
        else:
            result.failed(3, "interrupted") if result.status else result.proven()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_kill_is_refused_or_finished(lab, number):
    def command():
        process = lab.start(["sh", "-c", PAIR], uid=lab.uid)
        eventually(lambda: len(threads_in(lab.work)) == 2)
        tree[:] = lab.hold_all()
        return ["kill", "--pid", process.pid]

    tree = []
    for result in at_each_stage(lab, number, command):
        if number == signal.SIGKILL:  # what was moved dies, and the rest runs on
            left = [each for each in tree if each.pid in threads_in(lab.work)]
            assert all(each.running() if each in left else each.dead(10) for each in tree)
        elif result.status:
            result.failed(3, "interrupted")
            assert all(each.running() for each in tree)
        else:
            assert result.proven() and all(each.dead() for each in tree)
        for each in tree:
            each.signal(signal.SIGKILL)
        eventually(lambda: not threads_in(lab.work))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_never_outlives_its_supervisor(lab, number):
    """Reading its output to the end shows that no process of the workload is left to hold it."""

    def end_once_it_has_run(tool):
        assert select.select([tool.process.stdout], [], [], 60 * SLOW)[0]
        tool.held.reach_deadline()  # unless the signal has ended the run

    command = ["run", "--user", lab.uid, "--tasks", 9, "--timeout", "1h", "--"]
    command += ["sh", "-c", f"echo ran; {PAIR}"]
    results = list(at_each_stage(lab, number, lambda: command, end_once_it_has_run))
    assert (results[0].out, results[-1].out) == ("", "ran\n")
    for result in results:
        assert result.status in ((-9,) if number == signal.SIGKILL else (143, 124))
        if number == signal.SIGTERM and result.receipt["result"] == "REFUSED":
            assert result.failed(143, "interrupted") and not result.out


def test_no_other_signal_cuts_a_kill_short(lab):
    def bombard(call):
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT}:
            os.kill(call.pid, number)

    process = lab.workload("ready(); idle()")
    hook = once(moves, bombard)
    Intercepted(lab, hook, "kill", "--pid", process.pid).result().proven()
    assert hook.fired and process.held.dead()
