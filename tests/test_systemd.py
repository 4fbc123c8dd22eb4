"""Real units, and a real user manager. These run only in the guest."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import samples
from lab import PROBE, ROOT, SCRIPT, eventually, mount_point, python
from network import IPV4

pytestmark = pytest.mark.systemd
TESTER = 1000
USER = ["--user", "--machine", "tester@"]


def systemctl(*words):
    return subprocess.run(["systemctl", *words], capture_output=True, text=True).stdout.strip()


def service(lab, *options, manager=()):
    name = f"eggtest-{secrets.token_hex(4)}.service"
    command = ["sh", "-c", "setsid sleep 120 & exec sleep 120"]
    subprocess.run(["systemd-run", *manager, "-qGu", name, *options, *command], check=True)
    lab.undo.callback(systemctl, *manager, "stop", name)
    return systemctl(*manager, "show", "--value", "-pControlGroup", name)


def pair_in(lab, cgroup):
    return eventually(lambda: len(held := lab.hold_all(mount_point() / cgroup[1:])) == 2 and held)


@pytest.fixture
def login(lab):
    """Options that start the tool as from ssh: as the user, but outside the user's manager."""
    yield {"tool": lab.public_tool(), "uid": TESTER}
    for manager in ([], USER):
        eventually(
            lambda manager=manager: not systemctl(*manager, "-qa", "list-units", "eggcracker-*")
        )


def test_the_readme_command_through_sudo(lab, login):
    lab.tool(PROBE, prefix=["sudo"], **login).proven()
    result = lab.tool("run", "--", "id", "-un", prefix=["sudo"], **login)
    assert result.out == "tester\n" and result.receipt["authority"] == "shared"
    assert "systemd manager" in result.receipt["authority_reason"]


def test_the_probe_without_root(lab, login):
    assert lab.tool("--preflight-only", **login).status == 0
    assert lab.tool(PROBE, **login).proven()["authority"] == "shared"


def test_an_ordinary_service_is_provable_every_time(lab):
    for _ in range(10):
        held = pair_in(lab, cgroup := service(lab))
        assert lab.tool("kill", "--cgroup", cgroup).proven()["target_processes"] == 2
        assert all(each.dead() for each in held)


def test_a_service_that_restarts(lab):
    held = pair_in(lab, cgroup := service(lab, "-pRestart=always", "-pRestartSec=0"))
    assert "manager may restart it" in lab.tool("kill", "--cgroup", cgroup).proven()["conclusion"]
    assert all(each.dead() for each in held)
    assert all(each.running() for each in pair_in(lab, cgroup))


def test_kill_without_root_reaches_only_what_is_delegated(lab, login):
    held = pair_in(lab, cgroup := service(lab, manager=USER))
    lab.tool("kill", "--cgroup", cgroup, **login).proven()
    assert all(each.dead() for each in held)
    for uid in (TESTER, lab.uid):
        outside = lab.workload("ready(); idle()", uid=uid)
        lab.tool("kill", "--pid", outside.pid, **login).failed(3, "privilege")
        assert outside.held.running()


def test_run_without_root(lab, login, network):
    result = lab.tool("run", "--tasks", 1, "--", "sh", "-c", "id -u; true & wait", **login)
    receipt = result.proven("EXITED", 2)
    assert (receipt["authority"], receipt["tasks_limit_hit"]) == ("shared", True)
    send = python(f"socket.socket(2, 2).sendto(b'x', ('{IPV4}', 9)); idle()")
    assert lab.tool("run", "--", *send, **login).proven(status=137)["trigger"] == "network"
    lab.tool("run", "--user", "nobody", "--", "true", **login).failed(125, "privilege")


def test_a_slice_with_too_little_room(lab):
    systemctl("set-property", "--runtime", "system.slice", "TasksMax=500")
    lab.undo.callback(systemctl, "set-property", "--runtime", "system.slice", "TasksMax=infinity")
    assert (
        "system.slice" in lab.run("--tasks", 499, "--", "true").failed(125, "task_limit")["reason"]
    )


def test_the_deadline_holds_when_supervisor_and_keeper_both_die(lab):
    process = lab.running("signal.signal(15, signal.SIG_IGN); ready(); idle()", "--timeout", 8)
    process.send_signal(signal.SIGSTOP), process.keeper.signal(signal.SIGKILL), process.kill()
    time.sleep(1)
    assert process.tree[0].running() and process.tree[0].dead(30)


def test_the_unit_file_in_the_manual(lab):
    (unit,) = re.findall(r"(?s)```ini\n(.*?)```", (ROOT / "SPEC.md").read_text())
    unit = unit.replace("alice", str(lab.uid)).replace("WatchdogSec=30", "WatchdogSec=6")
    lab.undo.callback(os.unlink, shutil.copy(SCRIPT, "/usr/local/bin/eggcracker"))
    Path("/run/systemd/system/eggtest-watch.service").write_text(unit)
    lab.undo.callback(systemctl, "stop", "eggtest-watch")
    subprocess.run(["systemctl", "start", "eggtest-watch"], check=True)
    samples.install(lab.dir)
    assert lab.workload("load('llama'); ready(); open('gguf').close(); idle()").held.dead(30)
    eventually(lambda: '"TERMINATED"' in subprocess.getoutput("journalctl -u eggtest-watch -o cat"))
    time.sleep(8)
    assert systemctl("show", "-pNRestarts", "eggtest-watch") == "NRestarts=0"
    main = int(systemctl("show", "--value", "-pMainPID", "eggtest-watch"))
    held = lab.hold_all(mount_point() / "system.slice/eggtest-watch.service")
    (observer,) = (each for each in held if each.pid != main)
    observer.signal(signal.SIGSTOP)
    eventually(lambda: systemctl("show", "-pNRestarts", "eggtest-watch") == "NRestarts=1", 90)
