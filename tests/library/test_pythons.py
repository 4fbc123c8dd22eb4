"""One short use of each command on each supported Python, as a script and as a library."""

import json
import os
from pathlib import Path

import pytest
import samples
from approving import STATE
from lab import PROBE, SCRIPT, assert_proven, python, require
from network import IPV4
from puppets import kills_a_load, scan
from watcher import Watcher

pytestmark = pytest.mark.pythons
IDLE = "ready(); idle()"
MATCH = f"load('llama'); model = open('gguf'); {IDLE}"
SEND = python(f"socket.socket(2, 2).sendto(b'x', ('{IPV4}', 9)); idle()")


@pytest.fixture(params=["3.9", "3.10.13", "newest"])
def interpreter(request, lab):
    path = Path(os.environ.get("PYTHONS", "/nonexistent"), request.param, "bin/python3")
    require(path.exists(), "needs other Pythons: make test-pythons")
    samples.install(lab.dir)
    return [path, "-I", "-S", "-B"]


def test_as_a_script(lab, network, interpreter):
    def tool(*arguments):
        return lab.tool(*arguments, tool=script)

    script = [*interpreter, SCRIPT]
    assert tool("--preflight-only").receipt["result"] == "PREFLIGHT_PASSED"
    tool(PROBE).proven()
    assert tool("kill", "--help").status == 0
    tool("kill", "--pid", lab.workload(IDLE).pid, "--journal", "journal").proven()
    lab.workload(MATCH)
    assert scan(lab, tool=script).receipt["result"] == "UNAPPROVED"
    assert tool("kill", "--cgroup", lab.work).proven()["target_processes"] == 1
    lab.run("--timeout", 0.01, "--grace", 5, "--", "sleep", 60, tool=script).proven(status=124)
    lab.run("--block-network", "--", "true", tool=script).proven("EXITED")
    assert lab.run("--", *SEND, tool=script).proven(status=137)["trigger"] == "network"

    flags = ["--user", lab.uid, "--model", "gguf", *STATE]
    assert tool("approve", "chat", *flags, "--", *python(MATCH)).receipt["result"] == "APPROVED"
    assert len(tool("approvals", *STATE).receipt["approvals"]) == 1
    watcher = Watcher(lab, tool=script)
    server = lab.launch("run", "--approval", "chat", *STATE, tool=script)
    assert server.stdout.readline() == "ready\n"
    kills_a_load(lab, watcher)
    assert watcher.stop() == []
    assert_proven(*tool("revoke", "chat", *STATE).receipt["kills"])
    lab.result(server).proven(status=137)


def test_as_a_library(lab, network, interpreter):
    match, victim = lab.workload(MATCH), lab.workload(IDLE)
    code = f"""
import json, sys
sys.path.insert(0, {str(SCRIPT.parent)!r})
from eggcracker import *
receipts = [preflight(), probe(), scan({lab.uid}, state_dir="state"), kill_tree({victim.pid})]
receipts += [kill_cgroup({str(lab.work)!r}), run(["true"], user={lab.uid}, timeout=60)]
print(json.dumps([receipt["result"] for receipt in receipts]))"""
    result = lab.tool("-c", code, tool=interpreter)
    assert (result.status, result.err) == (0, "")
    expected = "PREFLIGHT_PASSED TERMINATED UNAPPROVED TERMINATED TERMINATED EXITED"
    assert json.loads(result.out) == expected.split()
    assert match.held.dead() and victim.held.dead()
