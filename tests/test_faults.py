"""Try to make it lie: fail each system call of the acting paths in turn, in every process of it.

`make test-faults` fails every one. `make test` fails every eleventh.
"""

import collections
import concurrent.futures
import errno
import json
import os
import re
import select
import subprocess
import time

import pytest
import samples
from intercept import Intercepted
from lab import PROBE, Lab, Result, assert_proven, eventually

pytestmark = [pytest.mark.faults, pytest.mark.intercepts]
PAIR = "os.fork() or ready(); idle()"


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
    flags = ["--user", lab.uid, "--tasks", 9, "--timeout", 20, "--journal", "j"]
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
        assert '"uninspected"' in result.out and all(each.running() for each in tree)
        return None, tree
    status = (
        {"TERMINATED": 0, "UNPROVEN": 1, "REFUSED": 3}[json.loads(lines[0])["result"]]
        if lines
        else result.status
    )
    return Result(status, "".join(lines[:1]), result.err), tree if len(lines) < 2 else []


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


def inject(scenario, fault):
    hit = []
    with Lab() as lab:
        try:
            result, tree = scenario(
                lab, numbered(lambda key: key == fault and (hit.append(key) or errno.EIO))
            )
            outcome = judge(lab, result, tree) if result else "uninspected"
            assert lab.bystander.running()
        except (AssertionError, subprocess.TimeoutExpired) as error:
            return f"WRONG at {fault}: {error}"
    return outcome if hit else "not reached"


@pytest.mark.private  # so that /proc is short, and a wild signal can hit only the test
@pytest.mark.parametrize("scenario", [probe, kill_pid, kill_cgroup, kill_unit, run, watch])
def test_no_fault_makes_it_lie(lab, scenario):
    faults = []
    assert judge(lab, *scenario(lab, numbered(faults.append))) == "TERMINATED"
    faults = faults[:: 1 if os.environ.get("FAULTS") == "all" else 11]
    with concurrent.futures.ProcessPoolExecutor(4) as pool:
        outcomes = collections.Counter(pool.map(inject, [scenario] * len(faults), faults))
    print(f"{scenario.__name__}: {dict(outcomes)}")
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")], "\n".join(outcomes)
    assert outcomes["REFUSED"] and outcomes["UNPROVEN"]
