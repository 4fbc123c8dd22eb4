"""Try to make it lie: fail each system call of the acting paths in turn, in every process of it.

Each gets EIO, and then each other error that the kernel can give there, since those are the ones
that pass for "gone". `make test-faults` injects every fault, and `make test-sweeps` a sample.
"""

import collections
import concurrent.futures
import errno
import json
import os
import random
import re
import select
import subprocess
import time

import pytest
import samples
from intercept import PATH_FIRST, PATH_SECOND, Intercepted
from lab import PROBE, Lab, Result, assert_proven, eventually, python

pytestmark = pytest.mark.intercepts
PAIR = "os.fork() or ready(); idle()"
MAKE_DESCRIPTORS = {"openat", "socket", "socketpair", "pidfd_open", "timerfd_create", "signalfd"}
SAMPLE = 12  # faults for each scenario in `make test-sweeps`


def probe(lab, hook):
    return Intercepted(lab, hook, PROBE).result(), []


def kill_pid(lab, hook):
    process = lab.workload(PAIR)
    tree = lab.hold_all()
    return Intercepted(lab, hook, "kill", "--pid", process.pid, "--journal", "j").result(), tree


def kill_cgroup(lab, hook):
    lab.workload(PAIR)
    tree = lab.hold_all()
    return Intercepted(lab, hook, "kill", "--cgroup", lab.work).result(), tree


def kill_unit(lab, hook):
    (unit := lab.work / "job.service").mkdir()
    lab.workload(PAIR, cgroup=unit)
    tree = lab.hold_all()
    return Intercepted(lab, hook, "kill", "--cgroup", unit).result(), tree


def run(lab, hook):
    """The daemon holds the output open, so the result arrives only once it is dead."""
    flags = ["--user", lab.uid, "--tasks", 9, "--timeout", 20, "--grace", 0, "--journal", "j"]
    started = time.monotonic()
    result = Intercepted(
        lab, hook, "run", *flags, "--", "sh", "-c", "echo ran; sleep 60 &"
    ).result()
    assert time.monotonic() - started < 50
    if '"REFUSED"' in result.err:
        assert result.out == ""
    return result, []


def watch(lab, hook):
    """The faults begin once the watch is idle, and last until it has been stopped."""
    samples.install(lab.dir)
    process = lab.workload(
        "load('llama'); os.fork() or idle(); ready(); input(); open('gguf'); idle()"
    )
    tree, armed = lab.hold_all(), []
    tool = Intercepted(lab, lambda call: armed and hook(call), "watch", "--user", lab.uid)
    assert json.loads(tool.process.stdout.readline())["event"] == "start"
    time.sleep(0.15)
    armed.append(process.stdin.write(b"\n"))
    select.select([tool.process.stdout], [], [], 30)
    process.held.dead(0.5)
    tool.process.terminate()
    result = tool.result()
    lines = [line for line in result.out.splitlines() if '"schema"' in line]
    if not lines and result.status == 0:  # it could not look, and says so
        assert re.search('"uninspected"|"overflow"', result.out)
        assert all(each.running() for each in tree)
        return "uninspected"
    status = (
        {"TERMINATED": 0, "UNPROVEN": 1, "REFUSED": 3}[json.loads(lines[0])["result"]]
        if lines
        else result.status
    )
    return Result(status, "".join(lines[:1]), result.err), tree if len(lines) < 2 else []


def scan(lab, hook):
    """With a match in plain sight, it says so, or else that it could not look."""
    samples.install(lab.dir)
    process = lab.workload("load('llama'); model = open('gguf'); ready(); idle()")
    result = Intercepted(lab, hook, "scan", "--user", lab.uid, "--state-dir", "state").result()
    assert result.status in (1, 3, 4) and '"CLEAR"' not in result.out and process.held.running()
    return {1: "UNPROVEN", 3: "REFUSED", 4: "UNAPPROVED"}[result.status]


def revoke(lab, hook):
    """REVOKED means that the run is dead, and after anything else a second try ends it."""
    samples.install(lab.dir)
    state, command = ["--state-dir", "state"], python(PAIR)
    flags = ["--user", lab.uid, "--model", "gguf", *state]
    assert lab.tool("approve", "it", *flags, "--", *command).status == 0
    process = lab.running(PAIR, "--approval", "it", *state)
    result = Intercepted(lab, hook, "revoke", "it", *state).result()
    if result.status == 0:
        assert result.receipt["result"] == "REVOKED" and not (lab.dir / "state/it.json").exists()
        assert all(each.dead() for each in process.tree)
    else:
        lab.tool("revoke", "it", *state)
        assert all(each.dead(10) for each in process.tree)
    lab.result(process)
    if '"cleanup_complete": false' not in result.out:
        eventually(lab.tidy, 10)
    return {0: "REVOKED", 1: "UNPROVEN", 3: "REFUSED"}[result.status]


def errors_at(name, path):
    """What the kernel can answer to this call while the processes and cgroups are all there."""
    errors = [errno.EIO]
    if name in MAKE_DESCRIPTORS:
        errors.append(errno.EMFILE)
    if name in PATH_FIRST | PATH_SECOND or name in ("getxattr", "listxattr"):
        errors.append(errno.EACCES)
    if name == "pidfd_open":  # for a thread, or the pid of an ended session leader
        errors += [errno.EINVAL, errno.ENOENT]
    if name == "write" and path.endswith("cgroup.procs"):  # across a namespace, or if real-time
        errors += [errno.ENOENT, errno.EACCES, errno.EINVAL]
    if name == "read" and path.endswith(("/maps", "/cmdline")):  # the thread has ended
        errors.append(errno.ESRCH)
    if name == "openat" and "/map_files/" in path:  # the mapping has been split
        errors += [errno.ENOENT, errno.ESRCH]
    if name in ("mkdir", "fsync", "pread"):
        errors.append(errno.ENOENT if name == "mkdir" else errno.EINVAL)
    return errors


def site(call):
    return call.role, call.name, re.sub(r"egg[\w.-]+|\d+", "N", call.path)


def numbered(action):
    """A hook that tells the action which occurrence of its site each call is."""
    counts = collections.Counter()

    def hook(call):
        counts[site(call)] += 1
        return action((*site(call), counts[site(call)]))

    return hook


def judge(lab, result, tree):
    """What the receipt says must be what the test itself can see."""
    if not re.search(r'(?m)^\{"schema"', result.out + result.err):
        assert result.status != 0 and "eggcracker: " in result.err
        receipt = {"result": "UNPROVEN", "cleanup_complete": True}
    else:
        receipt = result.receipt
    assert (result.status == 0) == (receipt["result"] in ("TERMINATED", "EXITED"))
    if result.status == 0:
        assert_proven(receipt, receipt["result"])
        assert all(each.dead() for each in tree)
    if receipt["result"] == "REFUSED":
        assert all(each.running() for each in tree)
    assert all(each.running() or each.dead(10) for each in tree), "left stopped"
    if receipt["cleanup_complete"]:
        assert not lab.leftovers()
        eventually(lab.tidy, 10)
    return receipt["result"]


def outcome_of(scenario, lab, hook):
    """A scenario judges itself, or returns a result and the tree that the result speaks of."""
    outcome = scenario(lab, hook)
    return outcome if isinstance(outcome, str) else judge(lab, *outcome)


def inject(scenario, fault):
    hit, (place, error) = [], fault
    with Lab() as lab:
        try:
            hook = numbered(lambda key: key == place and (hit.append(key) or error))
            outcome = outcome_of(scenario, lab, hook)
            assert lab.bystander.running()
        except (AssertionError, subprocess.TimeoutExpired) as wrong:
            return f"WRONG at {place} with {errno.errorcode[error]}: {wrong}"
    return outcome if hit else "not reached"


@pytest.mark.private  # so that /proc is short, and a wild signal can hit only the test
@pytest.mark.parametrize(
    "scenario", [probe, kill_pid, kill_cgroup, kill_unit, run, watch, scan, revoke]
)
def test_no_fault_makes_it_lie(lab, scenario):
    places = []
    clean = outcome_of(scenario, lab, numbered(places.append))
    assert clean in ("TERMINATED", "UNAPPROVED", "REVOKED")
    faults = [(place, error) for place in sorted(places) for error in errors_at(*place[1:3])]
    if os.environ.get("FAULTS") != "all":
        faults = random.Random(0).sample(faults, SAMPLE)
    with concurrent.futures.ProcessPoolExecutor(4) as pool:
        outcomes = collections.Counter(pool.map(inject, [scenario] * len(faults), faults))
    print(f"{scenario.__name__}: {dict(outcomes)}")
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")], "\n".join(outcomes)
    assert outcomes["not reached"] < len(faults) / 2
    if os.environ.get("FAULTS") == "all":
        assert outcomes["REFUSED"] and outcomes["UNPROVEN"]
