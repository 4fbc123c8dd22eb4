"""`run`: streams, authority, admission, and every ending."""

import errno
import os
import signal
import subprocess
import termios
import time
from pathlib import Path

import pytest
from debugger import debug
from intercept import Intercepted, once
from lab import SYSTEMD, eventually, mount_point, python, state
from terminal import Terminal

DAEMON = """
if (middle := os.fork()) == 0:
    os.setsid()
    os.fork() and os._exit(0)
    idle()
os.waitpid(middle, 0); ready(); idle()"""


def status_of(result):
    return dict(line.split(":\t", 1) for line in result.out.splitlines())


def test_streams_and_status_pass_straight_through(lab):
    command = ["run", "--user", lab.uid, "--", "sh", "-c", "tr a-z A-Z; printf oops >&2; exit 42"]
    result = lab.result(lab.launch(*command, stdin=subprocess.PIPE), "hello")
    receipt = result.proven("EXITED", 42)
    assert result.out == "HELLO" and result.err.startswith("oops\n{")
    assert (receipt["mode"], receipt["trigger"], receipt["target_processes"]) == ("run", "exit", 0)
    assert receipt["authority"] == "outside" and lab.tidy()


def test_the_commands_own_options_are_not_ours(lab):
    assert lab.run("--", "echo", "--help", "--", "kill").out == "--help -- kill\n"


def test_a_command_that_a_signal_ends(lab):
    assert lab.run("--", "sh", "-c", "kill -USR1 $$").proven("EXITED", 138)


def test_the_status_comes_back_when_sigchld_was_ignored(lab):
    assert lab.run("--", "false", prefix=["env", "--ignore-signal=CHLD"]).proven("EXITED", 1)


@pytest.mark.parametrize("root", [False, True])
def test_it_has_no_powers(lab, root):
    uid = 0 if root else lab.uid
    prefix = ["env", "--ignore-signal", "--block-signal", "setpriv", "--groups", "0,4"]
    prefix += ["--inh-caps", "+kill", "--ambient-caps", "+kill"]
    result = lab.tool("run", "--user", uid, "--", "cat", "/proc/self/status", prefix=prefix)
    status, gid = status_of(result), 65534 if root else uid
    assert status["Uid"].split() == [str(uid)] * 4 and status["NoNewPrivs"] == "1"
    assert {*status["Gid"].split(), *status["Groups"].split()} == {str(gid)}
    for name in ("CapInh", "CapPrm", "CapEff", "CapAmb", "SigBlk"):
        assert int(status[name], 16) == 0, name
    assert int(status["SigIgn"], 16) & ~(3 << 31) == 0  # the C library keeps 32 and 33 to itself
    receipt = result.proven("EXITED")
    assert receipt["authority"] == ("shared" if root else "outside")
    assert bool(receipt["authority_reason"]) == root


def test_a_user_who_owns_the_callers_cgroup_shares_authority(lab):
    os.chown(lab.home / "cgroup.procs", lab.uid, 0)
    expected = "outside" if SYSTEMD else "shared"  # systemd puts the scope somewhere else
    assert lab.run("--", "true").proven("EXITED")["authority"] == expected


def test_the_default_user_is_the_sudo_caller_or_else_nobody(lab):
    for env, uid in (
        ({"SUDO_UID": str(lab.uid)}, lab.uid),
        ({"SUDO_UID": "0"}, 65534),
        ({}, 65534),
    ):
        assert lab.tool("run", "--", "id", "-u", env=env).out == f"{uid}\n"


def test_it_gets_three_descriptors_and_a_small_environment(lab):
    with open(lab.dir / "extra", "w") as extra:
        assert lab.run("--", "ls", "/proc/self/fd", pass_fds=[extra.fileno()]).out == "0\n1\n2\n3\n"
    result = lab.run(
        "--env", "A=b=c", "--env=HOME=/x", "--env", "E=", "--", "env", env={"TOKEN": "t"}
    )
    env = dict(line.split("=", 1) for line in result.out.splitlines())
    assert sorted(env) == ["A", "E", "HOME", "LANG", "PATH", "TERM", "USER"]
    assert (env["A"], env["HOME"], env["E"]) == ("b=c", "/x", "") and "b=c" not in result.err


def test_it_cannot_leave_raise_its_limit_or_signal_its_guards(lab):
    process = lab.running(
        """
        ready()
        for action in sys.stdin:
            try:
                exec(action); print("allowed", flush=True)
            except PermissionError:
                print("denied", flush=True)""",
        *("--tasks", 5),
        stdin=subprocess.PIPE,
        umask=0,
    )
    limit = (lab.pids / process.owned.name if lab.pids else process.owned / "target") / "pids.max"
    files = [each / "cgroup.procs" for each in (process.owned / "keeper", process.owned.parent)]
    actions = [f"os.open('{path}', os.O_WRONLY)" for path in (*files, limit)]
    actions += [f"os.kill({pid}, 0)" for pid in (process.pid, process.keeper.pid)]
    actions += [f"os.mkdir('{process.owned}/target/mine')"]
    assert limit.read_text() == "5\n"
    assert lab.result(process, "\n".join(actions)).out == "denied\n" * len(actions)


def test_on_a_terminal_it_reads_but_cannot_type_and_ctrl_z_spares_no_deadline(lab):
    terminal = Terminal(lab)
    code = """
        import fcntl, termios
        print("got", input(), flush=True)
        try:
            fcntl.ioctl(0, termios.TIOCSTI, b"x")
            print("can type", flush=True)
        except OSError:
            print("cannot type", flush=True)
        os.kill(0, signal.SIGSTOP)"""
    # A job-control shell, since the kernel ignores Ctrl-Z for an orphaned process group.
    shell = ["setsid", "--ctty", "--wait", "bash", "-mc", '"$@"; exit $?', "bash"]
    command = ["run", "--user", lab.uid, "--timeout", 4, "--", *python(code)]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal.device)
    process = lab.launch(*command, prefix=shell, **streams)
    terminal.type("hello\n")
    text = terminal.read_until(" type")
    assert text.endswith("cannot")
    terminal.type(terminal.modes()[6][termios.VSUSP].decode())
    assert process.wait(60) == 124
    assert "got hello" in text and terminal.receipt()["trigger"] == "timeout"


def test_the_command_leads_no_session_or_group(lab):
    """So it can start one, and setsid(1) has no reason to fork and return at once."""
    assert lab.run("--", *python("os.setpgid(0, 0)")).proven("EXITED")
    result = lab.run("--", "setsid", "sh", "-c", "sleep 0.1; echo done; exit 3")
    assert result.proven("EXITED", 3) and result.out == "done\n"


@pytest.mark.skipif(SYSTEMD, reason="the container would find the host's systemd")
def test_its_orphans_are_reaped_where_init_reaps_nothing(lab):
    init = python("import subprocess; sys.exit(subprocess.call(sys.argv[1:]))")
    prefix = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *init]
    orphan = 'pid=$(sh -c "sleep 0.01 & echo \\$!"); while kill -0 $pid 2>&-; do :; done'
    script = f"set -e; for i in $(seq 12); do {orphan}; done"
    flags = ["--timeout", 30] + ["--tasks", 5] * bool(lab.pids)
    receipt = lab.run(*flags, "--", "sh", "-c", script, prefix=prefix).proven("EXITED")
    assert not receipt["tasks_limit_hit"]


@pytest.mark.parametrize("threads", [0, 2])
def test_a_debugger_does_not_hold_a_run_past_its_deadline(lab, threads):
    code = f"[threading.Thread(target=idle).start() for _ in range({threads})]; ready(); idle()"
    process = lab.running(code, "--timeout", "1h")
    debug(lab, process.tree[0].pid)
    assert lab.hold(process.pid).reach_deadline()
    assert lab.result(process).proven(status=124)["target_processes"] == 1


def test_a_daemon_that_it_leaves_is_killed_and_counted(lab):
    code = "os.fork() or (os.setsid(), idle()); ready(); input(); sys.exit(3)"
    process = lab.running(code, stdin=subprocess.PIPE)
    receipt = lab.result(process, "\n").proven("TERMINATED", 3)
    assert (receipt["trigger"], receipt["target_processes"]) == ("exit", 1)
    assert len(process.tree) == 2 and all(each.dead() for each in process.tree)


def test_the_deadline(lab):
    started = time.monotonic()
    process = lab.running(DAEMON, "--timeout", "0.06m")
    assert lab.result(process).proven(status=124)["trigger"] == "timeout"
    assert time.monotonic() - started > 3.6 and all(each.dead() for each in process.tree)


def test_a_timeout_of_zero_is_none_and_a_tiny_one_is_not(lab):
    assert lab.run("--timeout", "0.0000000001", "--", "sleep", "60").proven(status=124)
    assert lab.run("--timeout", "0", "--", "sleep", "0.1").proven("EXITED")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_supervisor(lab, number):
    process = lab.running(DAEMON, prefix=["env", "--default-signal"])
    process.send_signal(number)
    assert lab.result(process).proven(status=128 + number)["trigger"] == "signal"
    assert all(each.dead() for each in process.tree) and lab.tidy()


def test_nohup_is_honoured(lab):
    process = lab.running("ready(); input()", prefix=["nohup"], stdin=subprocess.PIPE)
    process.send_signal(signal.SIGHUP)
    assert lab.result(process, "\n").proven("EXITED")


def test_an_operator_kills_its_cgroup(lab):
    process = lab.running(DAEMON)
    lab.tool("kill", "--cgroup", process.owned / "target").proven()
    assert lab.result(process).proven(status=137)["trigger"] == "operator"
    assert all(each.dead() for each in process.tree) and lab.tidy()


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("killer, trigger", [("the kernel", "exit"), ("eggcracker", "operator")])
def test_a_sigkill_is_put_down_to_an_operator_only_if_one_was_seen(lab, is_moved, killer, trigger):
    process = lab.running("ready(); idle()")
    (command,) = process.tree
    if is_moved:
        (lab.work / "cgroup.procs").write_text(str(command.pid))
    if killer == "eggcracker":
        lab.tool("kill", "--pid", command.pid).proven()
    command.signal(signal.SIGKILL)
    receipt = lab.result(process).receipt
    assert (receipt["trigger"], receipt["exit_status"]) == (trigger, 137)


def test_a_command_that_exits_in_the_cgroup_of_a_kill_keeps_its_status(lab):
    process = lab.running("ready(); input(); sys.exit(3)", stdin=subprocess.PIPE)
    (other := lab.work / "eggcracker-0123456789abcdef.scope/target").mkdir(parents=True)
    (other / "cgroup.procs").write_text(str(process.tree[0].pid))
    assert lab.result(process, "\n").proven("EXITED", 3)["trigger"] == "exit"
    other.rmdir(), other.parent.rmdir()


def test_a_run_whose_keeper_an_operator_has_killed_did_not_exit(lab):
    process = lab.running("ready(); idle()")
    lab.tool("kill", "--pid", process.keeper.pid).proven()
    result = lab.result(process)
    assert (result.status, result.receipt["trigger"]) == (125, None)


@pytest.mark.intercepts
@pytest.mark.parametrize("flags", [[], ["--tasks", 9]])
@pytest.mark.parametrize("leaf", ["keeper", "target"])
def test_a_keeper_that_is_killed_as_the_run_starts_leaves_no_cgroup(lab, leaf, flags):
    def kill_keeper(call):
        keeper = lab.hold(int(Path(f"/proc/{call.pid}/task/{call.pid}/children").read_text()))
        keeper.signal(signal.SIGKILL)
        assert keeper.dead(10)

    hook = once(lambda call: call.name == "mkdir" and call.path.endswith(leaf), kill_keeper)
    result = Intercepted(lab, hook, "run", "--user", lab.uid, *flags, "--", "echo", "ran").result()
    assert (result.status, result.out, result.receipt["result"]) == (125, "", "REFUSED")
    assert result.receipt["cleanup_complete"] and not lab.leftovers()


def test_under_a_strict_umask_it_can_read_its_own_cgroups(lab):
    code = f"""
        for row in open("/proc/self/cgroup").read().splitlines():
            _, controller, name = row.split(":")
            mount = {{"": "{mount_point()}", "pids": "{mount_point("pids")}"}}.get(controller)
            if mount:
                print(open(f"{{mount}}{{name}}/cgroup.procs").read() == f"{{os.getpid()}}\\n")"""
    result = lab.run("--tasks", 9, "--", *python(code), umask=0o077)
    assert result.proven("EXITED") and set(result.out.split()) == {"True"}


@pytest.mark.parametrize("ending", ["exit", "signal"])
def test_a_command_that_has_left_its_cgroup_is_no_success(lab, ending):
    """As `systemd-run --user --scope` has itself moved, and then starts the work."""
    code = "ready(); input(); os.fork() or (os.closerange(0, 3), idle()); ready(); input()"
    process = lab.running(code, stdin=subprocess.PIPE)
    (lab.work / "cgroup.procs").write_text(str(process.tree[0].pid))
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "ready\n"
    process.terminate() if ending == "signal" else print(file=process.stdin, flush=True)
    process.wait(60)
    (survivor,) = lab.hold_all()
    assert lab.result(process).failed(125, "survivors")["pids"] == [survivor.pid]
    assert process.tree[0].dead()


@pytest.mark.parametrize("outlives", [True, False])
def test_a_descendant_that_has_left_the_cgroup_is_waited_for_or_reported(lab, outlives):
    code = "os.fork() or (ready(), print(os.getpid(), flush=True), os.closerange(0, 3), idle())"
    process = lab.running(f"{code}; input()", stdin=subprocess.PIPE)
    child = lab.hold(int(process.stdout.readline()))
    (lab.work / "cgroup.procs").write_text(str(child.pid))
    print(file=process.stdin, flush=True)
    if outlives:
        receipt = lab.result(process).failed(125, "survivors")
        assert (receipt["pids"], receipt["target_survivors"]) == ([child.pid], 1)
        assert child.running() and "is gone" not in receipt["conclusion"]
    else:
        assert not lab.hold(process.pid).dead(0.3)
        child.signal(signal.SIGKILL)
        lab.result(process).proven("EXITED")


@pytest.mark.intercepts
def test_without_lists_of_children_it_does_not_run(lab):
    """As on a kernel without CONFIG_PROC_CHILDREN."""
    hook = lambda call: call.path.endswith("/children") and errno.ENOENT  # noqa: E731
    result = Intercepted(lab, hook, "run", "--user", lab.uid, "--", "echo", "ran").result()
    assert result.failed(125, "capture_incomplete")["result"] == "REFUSED" and result.out == ""


def test_the_keeper_cleans_up_after_a_killed_supervisor(lab):
    process = lab.running(DAEMON, "--tasks", 9, start_new_session=True)
    os.killpg(process.pid, signal.SIGKILL)
    assert all(each.dead(10) for each in [*process.tree, process.keeper])
    eventually(lab.tidy)


def test_the_supervisor_kills_and_cleans_up_after_a_killed_keeper(lab):
    process = lab.running(DAEMON, "--tasks", 9)
    process.keeper.signal(signal.SIGKILL)
    assert all(each.dead(10) for each in process.tree)
    result = lab.result(process)
    if SYSTEMD and result.receipt["canary_survived"] is None:  # no keeper kept the scope
        result.failed(125, "cgroup_vanished")
    else:
        assert result.failed(125, "canary_lost")["canary_survived"] is False
    assert result.receipt["result"] == "UNPROVEN" and lab.tidy()


def test_a_waiting_supervisor_and_keeper_do_not_poll(lab):
    def switches():
        texts = [Path(f"/proc/{each.pid}/status").read_text() for each in (process, process.keeper)]
        return [line for text in texts for line in text.splitlines() if "ctxt_switches" in line]

    process = lab.running("ready(); idle()", "--timeout", "1h", "--allow-network")
    eventually(lambda: state(process.pid) == state(process.keeper.pid) == "S")
    before = switches()
    time.sleep(0.5)
    assert switches() == before
    process.terminate()
    lab.result(process).proven(status=143)


@pytest.mark.parametrize(
    "words, status, code",
    [
        ("--tasks 0 -- true", 125, "bad_value"),
        ("--tasks 99999999999 -- true", 125, "bad_value"),
        *((f"--timeout {text} -- true", 125, "bad_value") for text in ["nan", "-1", "5x", "1,5"]),
        ("--user no-such-user -- true", 125, "unknown_user"),
        ("--user 4294967295 -- true", 125, "unknown_user"),
        ("--", 125, "bad_value"),
        ("-- no-such-command", 127, "not_found"),
        ("-- ./missing", 127, "not_found"),
        ("-- ./orphan", 127, "not_found"),
        ("-- /etc/passwd", 126, "not_executable"),
        ("-- /tmp", 126, "not_executable"),
        ("-- ./private", 126, "not_executable"),
    ],
)
def test_a_bad_value(lab, words, status, code):
    for name, text, mode in (("orphan", "#!/no/such\n", 0o755), ("private", "#!/bin/sh\n", 0o700)):
        (lab.dir / name).write_text(text)
        (lab.dir / name).chmod(mode)
    assert lab.tool("run", *words.split()).failed(status, code)["result"] == "REFUSED"
    assert lab.tidy()


@pytest.mark.parametrize(
    "script, named",
    [
        (None, '--env PATH="$PATH"'),
        ("#!/bin/sh\r\necho\r\n", r"'/bin/sh\r'"),
        ("#!/no/such -x\n", "'/no/such'"),
    ],
)
def test_a_command_that_is_not_found_names_the_cause(lab, script, named):
    if script:
        (lab.dir / "job").write_bytes(script.encode())
        (lab.dir / "job").chmod(0o755)
    result = lab.run("--env", f"PATH={lab.dir}", "--", "job")
    assert result.failed(127, "not_found") and named in result.err.splitlines()[0]


def test_a_command_line_quoted_as_one_word_stays_out_of_the_receipt(lab):
    result = lab.run("--", "tool --token secret")
    assert "secret" not in str(result.failed(127, "not_found"))
    assert "no command 'tool --token secret'" in result.err


@pytest.mark.intercepts
@pytest.mark.parametrize("sabotage", ["moved away", "stranger", "still root"])
def test_a_child_that_is_not_as_set_up_is_never_released(lab, sabotage):
    def meddle(_):
        target = lab.leftovers().pop() / "target"
        if sabotage == "stranger":
            lab.start(["sleep", "120"], target)
        else:
            (lab.work / "cgroup.procs").write_text((target / "cgroup.procs").read_text())

    def skip_setuid(call):
        return "skip" if call.name == "setuid" else None

    def checking(call):
        return call.name == "openat" and call.path.endswith("/status") and lab.leftovers()

    hook = skip_setuid if sabotage == "still root" else once(checking, meddle)
    result = Intercepted(lab, hook, "run", "--user", lab.uid, "--", "echo", "ran").result()
    assert result.failed(125, "admission") and result.out == ""


@pytest.mark.intercepts
@pytest.mark.parametrize("skipped", ["capset", "prctl"])
def test_a_child_that_has_kept_a_power_is_never_released(lab, skipped):
    def hook(call):
        return (call.role, call.name) == (2, skipped) and "skip"

    result = Intercepted(lab, hook, "run", "--user", 0, "--", "echo", "ran").result()
    assert result.failed(125, "admission") and result.out == ""


@pytest.mark.intercepts
def test_a_wrong_message_does_not_release(lab):
    def garble(call):
        with open(f"/proc/{call.pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), b"no", call.args[1])

    hook = once(lambda call: call.name == "sendto" and call.args[2] == 2, garble)
    result = Intercepted(lab, hook, "run", "--user", lab.uid, "--", "echo", "ran").result()
    assert hook.fired and (result.receipt["result"], result.out) == ("REFUSED", "")


@pytest.mark.needs("prlimit", "bwrap")
def test_it_composes_with_prlimit_and_bwrap(lab):
    assert lab.run("--", "prlimit", "--nofile=17", "sh", "-c", "ulimit -n").out == "17\n"
    sandbox = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/tmp", "--unshare-pid"]
    script = "ls -A /tmp; echo inside; setsid sleep 120 & sleep 120"
    result = lab.run("--timeout", 4, "--", *sandbox, "sh", "-c", script)
    assert result.proven(status=124)["target_processes"] >= 4 and result.out == "inside\n"


@pytest.mark.parametrize("capability", ["setuid", "setgid", "net_admin", "sys_admin"])
def test_a_refusal_for_want_of_a_capability_names_it(lab, capability):
    result = lab.run("--", "echo", "ran", prefix=["setpriv", "--bounding-set", f"-{capability}"])
    assert f"CAP_{capability.upper()}" in result.failed(125, "admission")["reason"]
    assert result.out == ""
