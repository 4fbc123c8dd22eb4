"""Real units, and a real user manager. These run only in the guest."""

import errno
import fcntl
import json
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
from intercept import Intercepted
from lab import (
    PROBE,
    ROOT,
    SCRIPT,
    SLOW,
    assert_proven,
    eventually,
    in_mounts,
    mount_point,
    python,
    remove_cgroup,
    state,
)
from network import IPV4
from slow_exit import LARGE, has_begun_to_exit
from units import TESTER, pair_in, systemctl
from watcher import Watcher

pytestmark = pytest.mark.systemd
USER = ["--user", "--machine", "tester@"]


def service(lab, *options, manager=()):
    name = f"eggtest-{secrets.token_hex(4)}.service"
    command = ["sh", "-c", "setsid sleep 120 & exec sleep 120"]
    subprocess.run(["systemd-run", *manager, "-qGu", name, *options, *command], check=True)
    lab.undo.callback(systemctl, *manager, "stop", name)
    return systemctl(*manager, "show", "--value", "-pControlGroup", name)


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
    for _ in range(3):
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


def test_a_slice_that_would_hold_the_kills_own_scope_is_refused(lab, login):
    held = pair_in(lab, cgroup := service(lab, manager=USER))
    for flags in (["--dry-run"], []):
        result = lab.tool("kill", "--cgroup", os.path.dirname(cgroup), *flags, **login)
        result.failed(3, "contains_self")
    assert all(each.running() for each in held)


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


def test_the_backstop_does_not_cut_short_a_slow_exit_at_the_deadline(lab):
    """A quota slows the exit on any CPU. The guests' kernels hold an exiting task to it too."""
    process = lab.running(LARGE, "--timeout", 25)
    (held,), scope = process.tree, process.owned.name
    systemctl("set-property", "--runtime", scope, "CPUQuota=1%")
    try:
        assert held.running(), "the deadline came before the quota"
        eventually(lambda: has_begun_to_exit(held))
        assert not held.dead(8 / SLOW)
    finally:
        # With no quota the controller would go, and an exiting task cannot leave its old limit.
        systemctl("set-property", "--runtime", scope, "CPUQuota=100%")
    lab.result(process).proven(status=124)


@pytest.mark.intercepts
def test_a_slow_kill_at_a_deadline_is_proven_with_no_room_to_fork(lab):
    """The first writes to cgroup.kill are swallowed, so that the kill takes several rounds."""

    def hook(call):
        if call.is_write("cgroup.kill") and len(kills) < 2:
            return kills.append(call) or "skip"
        if kills and call.name in ("clone", "clone3", "execve"):
            return denied.append(call) or errno.EAGAIN
        return None

    kills, denied = [], []
    command = ["run", "--user", lab.uid, "--timeout", 2, "--", "sh", "-c", "sleep 99 & sleep 99"]
    assert Intercepted(lab, hook, *command).result().proven(status=124) and denied


@pytest.mark.parametrize("how", ["--pid", "--cgroup"])
def test_a_target_that_is_stuck_with_its_mmap_lock_stops_no_fork(lab, how):
    """It writes to a mapped file on a filesystem that is frozen for a snapshot."""
    assert os.path.ismount(ROOT)  # This is the guest's own scratch disk.
    (mapped := ROOT / "mapped").write_bytes(bytes(4096))
    lab.undo.callback(mapped.unlink), os.sync()
    code = f"""
        memory = mmap.mmap(os.open("{mapped}", os.O_RDWR), 4096); memory[0]
        print(os.getpid(), flush=True); input(); memory[0] = 1; idle()"""
    unit = ["systemd-run", "-q", "--scope", "-u", "eggtest-pinned", "-pAllowedCPUs=0"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = lab.start([*unit, *python(code)], **pipes)
    held, tool = lab.hold(int(process.stdout.readline())), lab.public_tool()
    disk = os.open(ROOT, os.O_RDONLY)
    lab.undo.callback(os.close, disk)
    fcntl.ioctl(disk, 0xC0045877)  # FIFREEZE
    try:
        process.stdin.write(b"\n")
        eventually(lambda: state(held.pid) == "D")
        target = held.pid if how == "--pid" else "/system.slice/eggtest-pinned.scope"
        kill = lab.launch("kill", how, target, tool=tool)
        assert lab.hold(kill.pid).dead(15) and not held.dead()
        subprocess.run(["true"], check=True)
    finally:
        fcntl.ioctl(disk, 0xC0045878)  # FITHAW
    assert lab.result(kill).failed(1, "capture_incomplete")["target_pids"] == [held.pid]
    assert held.dead(10)


def start_from_manual(lab, name, command, changes):
    units = re.findall(r"(?s)```ini\n(.*?)```", (ROOT / "SPEC.md").read_text())
    (unit,) = (unit for unit in units if command in unit)
    for old, new in changes.items():
        assert old in unit
        unit = unit.replace(old, new)
    lab.undo.callback(os.unlink, shutil.copy(SCRIPT, "/usr/local/bin/eggcracker"))
    Path(f"/run/systemd/system/{name}.service").write_text(unit)
    lab.undo.callback(systemctl, "stop", name)
    subprocess.run(["systemctl", "start", name], check=True)


def test_the_unit_file_in_the_manual(lab):
    changes = {"alice": str(lab.uid), "WatchdogSec=30": "WatchdogSec=6"}
    start_from_manual(lab, "eggtest-watch", "eggcracker watch", changes)
    samples.install(lab.dir)
    assert lab.workload("load('llama'); ready(); open('gguf').close(); idle()").held.dead(30)
    eventually(lambda: '"TERMINATED"' in subprocess.getoutput("journalctl -u eggtest-watch -o cat"))
    time.sleep(8)
    assert systemctl("show", "-pNRestarts", "eggtest-watch") == "NRestarts=0"
    main = int(systemctl("show", "--value", "-pMainPID", "eggtest-watch"))
    observer = lab.hold(int(Path(f"/proc/{main}/task/{main}/children").read_text()))
    observer.signal(signal.SIGSTOP)
    eventually(lambda: systemctl("show", "-pNRestarts", "eggtest-watch") == "NRestarts=1", 90)


def test_the_unit_in_the_manual_stops_and_restarts_cleanly(lab):
    start_from_manual(lab, "eggtest-cycle", "eggcracker watch", {"alice": str(lab.uid)})
    samples.install(lab.dir)
    subprocess.run(["systemctl", "restart", "eggtest-cycle"], check=True)
    assert lab.workload("load('llama'); ready(); open('gguf').close(); idle()").held.dead(30)
    subprocess.run(["systemctl", "stop", "eggtest-cycle"], check=True)
    shown = systemctl("show", "-pActiveState,Result,NRestarts", "eggtest-cycle").split()
    assert sorted(shown) == ["ActiveState=inactive", "NRestarts=0", "Result=success"]
    assert not (mount_point() / "system.slice/eggtest-cycle.service").exists()


def test_the_unit_in_the_manual_waits_for_its_user_to_be_known(lab):
    def show(name):
        return systemctl("show", "--value", f"-p{name}", "eggtest-late")

    with pytest.raises(subprocess.CalledProcessError):
        start_from_manual(lab, "eggtest-late", "eggcracker watch", {"alice": "latecomer"})
    eventually(lambda: int(show("NRestarts")) > 6, 60)  # By default it gives up after five.
    subprocess.run(["useradd", "latecomer"], check=True)
    lab.undo.callback(subprocess.run, ["userdel", "latecomer"], check=True)
    eventually(lambda: show("SubState") == "running")
    assert "nss-user-lookup.target" in show("After")


def test_the_watchdog_ends_a_supervisor_that_is_stuck(lab):
    changes = {"alice": str(lab.uid), "WatchdogSec=30": "WatchdogSec=4"}
    start_from_manual(lab, "eggtest-stuck", "eggcracker watch", changes)
    main = lab.hold(int(systemctl("show", "--value", "-pMainPID", "eggtest-stuck")))
    main.signal(signal.SIGSTOP)
    assert main.dead(10)


def test_the_model_server_in_the_manual(lab):
    """It starts, a child that passes the limit dies there, and a stop is no failure."""
    samples.install(lab.dir)
    code = """
        if os.fork() == 0:
            memory = b"x" * (300 << 20); os._exit(0)
        print("the hog ended with", os.wait()[1], flush=True); idle()"""
    flags = ["--user", lab.uid, "--model", "gguf"]
    assert lab.tool("approve", "chat", *flags, "--", *python(code)).status == 0
    lab.undo.callback(shutil.rmtree, "/etc/eggcracker")
    start_from_manual(lab, "eggtest-chat", "eggcracker run", {"MemoryMax=16G": "MemoryMax=150M"})

    def log():
        return subprocess.getoutput("journalctl -o cat -t eggcracker")

    eventually(lambda: "the hog ended with 9" in log())
    systemctl("stop", "eggtest-chat")
    shown = systemctl("show", "-pActiveState,Result", "eggtest-chat").split()
    assert sorted(shown) == ["ActiveState=inactive", "Result=success"]
    line = eventually(lambda: re.search(r'(?m)^.*"mode": "run".*', log()))
    assert_proven(receipt := json.loads(line[0]))
    assert (receipt["placement"], receipt["ended_within_grace"]) == ("nested", True)


@pytest.mark.parametrize(
    "options, flags, home, placement",
    [
        (["--slice=lab-a.slice"], [], "/lab.slice/lab-a.slice", "scope"),
        (["-pDelegate=pids"], [], "/system.slice/eggtest-caller.service", "nested"),
        (["-pDelegate=pids", "--slice=lab.slice"], ["--tasks", 9], "/lab.slice", "scope"),
        (["-pDelegate=pids", "--uid=nobody"], [], "/system.slice/eggtest-caller.service", "nested"),
        ([*USER, "--slice=lab.slice"], [], "/user@1000.service/lab.slice", "scope"),
    ],
)
def test_a_run_stays_within_its_callers_limits(lab, options, flags, home, placement):
    prefix = ["systemd-run", "-qGP", "--wait", "-u", "eggtest-caller", *options]
    command = ["run", *flags, "--allow-network", "--", "cat", "/proc/self/cgroup"]
    result = lab.tool(*command, prefix=prefix, tool=lab.public_tool())
    assert result.proven("EXITED")["placement"] == placement
    assert re.search(rf"{home}/eggcracker-\w+\.scope/target$", result.out)


def test_a_scope_directly_below_a_user_manager_is_not_delegated_to_us(lab):
    """tmux puts its panes there. Only the manager's own cgroup carries the mark."""
    prefix = ["systemd-run", "-q", "--user", "--scope", "--slice=-.slice"]
    options = {"uid": TESTER, "env": {"XDG_RUNTIME_DIR": f"/run/user/{TESTER}"}}
    (inside := mount_point() / "user.slice/user-1000.slice/user@1000.service/eggtest").mkdir()
    lab.undo.callback(eventually, lambda: remove_cgroup(inside))
    command = ["run", "--allow-network", "--", "true"]
    result = lab.tool(*command, prefix=prefix, tool=lab.public_tool(), cgroup=inside, **options)
    assert result.proven("EXITED")["placement"] == "scope"


def test_a_scope_has_no_limit_on_tasks_of_its_own(lab):
    process = lab.running("ready(); idle()")
    assert (process.owned / "pids.max").read_text() == "max\n"
    process.terminate()
    lab.result(process).proven(status=143)


def test_a_delegated_unit_that_can_get_no_scope_is_told_of_tasks_max(lab):
    unit = ["systemd-run", "-qGP", "--wait", "-pDelegate=pids", "--uid=nobody"]
    result = lab.tool("run", "--tasks", 9, "--", "true", prefix=unit, tool=lab.public_tool())
    assert "TasksMax=" in result.failed(125, "service_manager")["reason"]


def test_the_backstop_allows_for_the_grace(lab):
    process = lab.running("ready(); idle()", "--timeout", "10m", "--grace", "5m")
    assert systemctl("show", "--value", "-pRuntimeMaxUSec", process.owned.name) == "15min 3s"
    assert lab.tool("kill", "--pid", process.pid).proven() and not lab.leftovers()
    lab.run("--timeout", "inf", "--grace", "inf", "--", "true").proven("EXITED")


def test_a_real_time_priority_is_given_up_without_cap_sys_nice(lab):
    unit = [
        "systemd-run",
        "-qGP",
        "--wait",
        "-pLimitRTPRIO=10",
        "-pCapabilityBoundingSet=~CAP_SYS_NICE",
    ]
    lab.run("--", "true", prefix=unit, tool=lab.public_tool()).proven("EXITED")


def test_other_processes_keep_their_cpus(lab):
    pinned = lab.workload("os.sched_setaffinity(0, {1}); ready(); idle()")
    controllers = (mount_point() / "cgroup.subtree_control").read_text()
    process = lab.running("ready(); idle()")
    assert (mount_point() / "cgroup.subtree_control").read_text() == controllers
    process.terminate()
    lab.result(process).proven(status=143)
    assert os.sched_getaffinity(pinned.pid) == {1}


def test_a_session_leader_that_has_ended_is_no_process(lab):
    leader = lab.workload("os.setsid(); os.fork() or idle(); ready()")
    leader.wait()
    lab.tool("kill", "--pid", leader.pid).failed(3, "no_such_process")


def test_busctl_is_found_where_nixos_keeps_it(lab):
    (lab.dir / "bin").mkdir()
    shutil.copy("/usr/bin/busctl", lab.dir / "bin")
    lab.undo.callback(os.unlink, "/run/current-system")
    os.symlink(lab.dir, "/run/current-system")
    hidden = in_mounts("mount --bind /etc/passwd /usr/bin/busctl")
    lab.tool(PROBE, prefix=hidden).failed(3, "service_manager")
    (lab.dir / "sw").symlink_to(".")
    lab.tool(PROBE, prefix=hidden).proven()


def test_on_every_host(lab, network):
    """What `make test-hosts` runs: the probe, a unit's kill, --tasks, a trip and a watch kill."""
    print(lab.tool("--preflight-only").out, systemctl("--version").split("\n")[0])
    lab.tool(PROBE).proven()
    held = pair_in(lab, cgroup := service(lab))
    lab.tool("kill", "--cgroup", cgroup).proven()
    assert all(each.dead() for each in held)
    receipt = lab.run("--tasks", 1, "--", "sh", "-c", "true & wait").proven("EXITED", 2)
    assert receipt["tasks_limit_hit"] is True
    send = python(f"socket.socket(2, 2).sendto(b'x', ('{IPV4}', 9)); idle()")
    assert lab.run("--", *send).proven(status=137)["trigger"] == "network"
    samples.install(lab.dir)
    watcher = Watcher(lab)
    process = lab.workload("load('llama'); ready(); open('gguf').close(); idle()")
    assert_proven(watcher.receipt())
    assert process.held.dead() and watcher.stop() == []
