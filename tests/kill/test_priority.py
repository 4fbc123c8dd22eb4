"""Root's command kills at a real-time priority, and nothing else runs at it."""

import contextlib
import os
import subprocess
import time

import pytest
import samples
from embedder import embedder
from intercept import Intercepted
from lab import SCRIPT, TOOL, assert_proven, eventually, require, state, threads_in
from watcher import Watcher

IDLE = "ready(); idle()"
# The kernel ends a tool that spins.
BOUNDED = ["/usr/bin/env", "prlimit", "--cpu=30"]


@pytest.fixture(autouse=True)
def real_time_is_allowed(lab):
    require(subprocess.run(["chrt", "--rr", "1", "true"]).returncode == 0, "needs SCHED_RR")


def policy(pid):
    return os.sched_getscheduler(pid) & ~os.SCHED_RESET_ON_FORK


def traced(lab, *arguments, tool=TOOL):
    """The result, and each system call with the policy that it was made under."""
    calls = []

    def note(call):
        with contextlib.suppress(ProcessLookupError):
            calls.append((call, policy(call.pid)))

    return Intercepted(lab, note, *arguments, tool=[*BOUNDED, *tool]).result(), calls


def of_kills(calls):
    return {used for call, used in calls if call.role == 0 and call.is_write("cgroup.kill")}


def of_children(calls):
    return {used for call, used in calls if call.role != 0}


@pytest.mark.intercepts
@pytest.mark.parametrize("how", ["--pid", "--cgroup"])
def test_a_kill_is_raised_from_its_first_look_and_its_keeper_is_not(lab, how):
    process = lab.workload(IDLE)
    result, calls = traced(lab, "kill", how, process.pid if how == "--pid" else lab.work)
    result.proven()
    first_look = next(used for call, used in calls if call.path == "/proc/1/stat")
    assert of_kills(calls) == {first_look} == {os.SCHED_RR}
    assert of_children(calls) == {os.SCHED_OTHER}


@pytest.mark.intercepts
def test_the_kill_that_ends_a_run_is_raised(lab):
    result, calls = traced(lab, "run", "--user", lab.uid, "--timeout", 0.01, "--", "sleep", 120)
    result.proven(status=124)
    assert (of_kills(calls), of_children(calls)) == ({os.SCHED_RR}, {os.SCHED_OTHER})


def test_a_command_its_keeper_and_its_waiting_supervisor_are_not(lab):
    def policies():
        eventually(lambda: state(process.pid) == "S")
        return {policy(each.pid) for each in (process, process.keeper, *process.tree)}

    code = f"signal.signal(signal.SIGTERM, lambda *_: os.write(1, bytes([10]))); {IDLE}"
    process = lab.running(code, "--grace", "1h", prefix=BOUNDED)
    assert policies() == {os.SCHED_OTHER}
    process.terminate()
    assert process.stdout.readline() == "\n"
    assert policies() == {os.SCHED_OTHER}  # in the grace too
    time.sleep(0.5)  # or a second signal is the same request
    process.terminate()
    lab.result(process).proven(status=143)


@pytest.mark.intercepts
@pytest.mark.parametrize("verb", ["kill", "scan"])
def test_a_dry_run_and_a_scan_are_not(lab, verb):
    process = lab.workload(IDLE)
    options = ["--pid", process.pid, "--dry-run"] if verb == "kill" else ["--user", lab.uid]
    result, calls = traced(lab, verb, *options)
    assert result.status == 0 and {used for _, used in calls} == {os.SCHED_OTHER}


def test_a_watch_is_ordinary_again_after_a_kill(lab):
    samples.install(lab.dir)
    lab.workload(f"load('llama'); model = open('gguf'); {IDLE}")
    watcher, policies = Watcher(lab, prefix=BOUNDED), []
    assert_proven(watcher.receipt())
    for thread in threads_in(lab.home):
        with contextlib.suppress(ProcessLookupError):
            policies.append(policy(thread))
    assert len(policies) > 1 and set(policies) == {os.SCHED_OTHER}
    watcher.stop()


@pytest.mark.intercepts
def test_the_library_leaves_its_hosts_priority_alone(lab):
    code = f"""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where the interception begins
        eggcracker.kill_tree({lab.workload(IDLE).pid})
        run(["sleep", "120"], timeout=0.01)"""
    # The host's own arguments look like the command's. The second marks it for interception.
    result, calls = traced(lab, tool=embedder(lab, code, "kill", SCRIPT))
    assert result.status == 0
    assert of_kills(calls) == {used for _, used in calls} == {os.SCHED_OTHER}


@pytest.mark.intercepts
def test_a_kill_that_may_not_be_raised_goes_ahead(lab):
    process = lab.workload(IDLE)
    denied = ["prlimit", "--rtprio=0", "setpriv", "--bounding-set", "-sys_nice", *TOOL]
    result, calls = traced(lab, "kill", "--pid", process.pid, tool=denied)
    assert result.proven() and result.err == "" and process.held.dead()
    assert of_kills(calls) == {os.SCHED_OTHER}


@pytest.mark.intercepts
def test_a_raised_wait_sleeps_between_its_looks(lab):
    def hook(call):
        """Swallow the kills until the tool has been seen in a sleep that it chose."""
        return not slept and call.is_write("cgroup.kill") and (struck.append(call) or "skip")

    def sleeping():
        with open(f"/proc/{tool.process.pid}/syscall") as file:
            return struck and file.read().split()[0] in sleeps

    sleeps = {"23", "35", "230", "270"}  # select, nanosleep, clock_nanosleep and pselect6
    struck, slept, process = [], False, lab.workload(IDLE)
    tool = Intercepted(lab, hook, "kill", "--cgroup", lab.work, tool=[*BOUNDED, *TOOL])
    eventually(sleeping)
    assert policy(tool.process.pid) == os.SCHED_RR and process.held.running()
    slept = True
    tool.result().proven()


@pytest.mark.intercepts
def test_under_a_limit_on_real_time_it_is_not_raised(lab):
    """The kernel would kill it for a long capture."""
    process = lab.workload(IDLE)
    limited = ["prlimit", "--rttime=20000", *TOOL]
    result, calls = traced(lab, "kill", "--pid", process.pid, tool=limited)
    assert result.proven() and {used for _, used in calls} == {os.SCHED_OTHER}
