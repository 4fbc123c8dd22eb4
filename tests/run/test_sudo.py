"""`run` as the README says to start it: through real sudo, with a terminal of sudo's own."""

import json
import os
import shlex
import signal
import subprocess

import pytest
from freezer import unkillable
from lab import SLOW, SYSTEMD, eventually, in_mounts, python, remove_cgroup, threads_in
from terminal import Terminal

REOPEN = "echo out >/dev/stdout && echo err >/dev/stderr && head -1 /dev/stdin"


@pytest.fixture
def login(lab):
    """Start a script on a terminal as a user who may sudo. In it, `job` is `sudo ... run --`.
    The account and its rights exist only in a mount namespace of the script's own."""
    accounts = f"root:x:0:0::/:/bin/sh\ncaller:x:{lab.uid}:{lab.uid}::/:/bin/sh\n"
    (lab.dir / "passwd").write_text(accounts)
    (lab.dir / "shadow").write_text("root:*:19000::::::\ncaller:*:19000::::::\n")
    rules = "Defaults use_pty, !fqdn, !syslog, !pam_session\ncaller ALL=(ALL) NOPASSWD: ALL\n"
    (lab.dir / "sudoers").write_text(rules)
    (lab.dir / "sudoers").chmod(0o440)
    private = in_mounts("for f in passwd shadow sudoers; do mount --bind $f /etc/$f; done")
    user = ["setpriv", "--reuid", lab.uid, "--regid", lab.uid, "--clear-groups"]

    def login(script, *command):
        terminal = Terminal(lab)
        os.fchown(terminal.device, lab.uid, -1)
        job = shlex.join(["sudo", *map(str, lab.public_tool()), "run", "--quiet", "--", *command])
        shell = [*private, *user, "bash", "-mc", script.replace("job", job), "bash"]
        terminal.process = terminal.launch(shell=shell)
        return terminal

    return login


@pytest.mark.needs("sudo")
def test_the_command_can_reopen_the_terminal(lab, login):
    terminal = login('job; echo "status $?."', "sh", "-c", REOPEN)
    assert terminal.read_until("err").split()[-1] == "out"
    terminal.type("typed\n")
    terminal.read_until("status 0.")


@pytest.mark.needs("sudo")
def test_in_a_pipeline_it_reads_the_keyboard(lab, login):
    code = "print('asking', file=sys.stderr, flush=True); print('got', input())"
    terminal = login('job | tr a-z A-Z; echo "status $?."', *python(code))
    terminal.read_until("asking")
    terminal.type("typed\n")
    assert "GOT TYPED" in terminal.read_until("status 0.")


@pytest.mark.needs("sudo")
@pytest.mark.parametrize("job", ["job", "job | cat"])
def test_in_the_background_it_takes_no_keystrokes(lab, login, job):
    code = "print('took', os.read(0, 99), flush=True)"
    terminal = login(f'{job} & wait $!; read line; echo "shell got $line."', *python(code))
    terminal.type("mine\n")
    assert "took b''" in terminal.read_until("shell got mine.")
    assert terminal.process.wait(30 * SLOW) == 0


@pytest.mark.needs("sudo")
@pytest.mark.parametrize("feed", ["cat script | sudo bash", "sudo bash <script | cat"])
def test_it_never_gets_roots_script_in_place_of_the_terminal(lab, login, feed):
    job = [*lab.public_tool(), "run", "--quiet", "--", "readlink", "/proc/self/fd/0"]
    (lab.dir / "script").write_text(f"{shlex.join(map(str, job))} </dev/tty\necho rest.\n")
    assert login(feed).read_until("rest.").strip() in ("/dev/null", "/dev/tty")


@pytest.mark.needs("sudo")
def test_ctrl_c_stops_a_loop_of_kills(lab, login):
    """The first kill is slow and unproven, which is when people press it."""
    first, second = (lab.workload("ready(); idle()") for _ in range(2))
    kill = shlex.join(["sudo", *map(str, lab.public_tool()), "kill"])
    script = f"(echo {first.pid}; echo {second.pid}) | while read p; do {kill} --pid $p; done"
    with unkillable(lab, first.held):
        terminal = login(f"exec bash -c {shlex.quote(script)}")
        eventually(lambda: first.pid not in threads_in(lab.work))
        terminal.type("\x03")
        assert terminal.receipt()["result"] == "UNPROVEN"
        assert terminal.process.wait(30 * SLOW) == -signal.SIGINT and second.held.running()
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())))


def test_each_pipe_can_be_reopened(lab):
    process = lab.launch("run", "--user", lab.uid, "--", "sh", "-c", REOPEN, stdin=subprocess.PIPE)
    result = lab.result(process, "typed\n")
    assert result.out == "out\ntyped\n" and result.err.startswith("err\n")


def test_a_run_that_ends_does_not_take_a_shared_pipe_from_another(lab):
    reader, writer = os.pipe()
    lab.undo.callback(os.close, reader), lab.undo.callback(os.close, writer)

    def start():
        script = "echo >&2; read line; echo fine >/dev/stderr"
        command = ["run", "--user", lab.uid, "--quiet", "--", "sh", "-c", script]
        process = lab.launch(*command, stdin=subprocess.PIPE, stderr=writer)
        assert os.read(reader, 99) == b"\n"
        return process

    for process in (start(), start()):
        assert lab.result(process, "\n").status == 0 and os.read(reader, 99) == b"fine\n"


@pytest.mark.parametrize("is_the_caller", [True, False])
def test_a_terminal_is_lent_only_to_the_sudo_caller_and_given_back(lab, is_the_caller):
    terminal = Terminal(lab)
    before = os.fstat(terminal.device)
    env = {"SUDO_UID": str(lab.uid + (not is_the_caller))}
    show = ["stat", "-Lc%u", "/dev/stdin"]
    assert (
        lab.run("--", *show, stdin=terminal.device, env=env).out == f"{lab.uid * is_the_caller}\n"
    )
    assert os.fstat(terminal.device)[:6] == before[:6]


@pytest.mark.parametrize("kind", ["file", "fifo", "device"])
def test_no_other_stream_is_ever_changed(lab, kind):
    modes = {"file": 0o100600, "fifo": 0o010600, "device": 0o020600}
    os.mknod(path := lab.dir / "stream", modes[kind], os.stat(os.devnull).st_rdev)
    with open(path, "rb+", buffering=0) as stream:
        code = python("print(list(os.fstat(0)[:6]))")
        seen = lab.run("--", *code, stdin=stream, env={"SUDO_UID": str(lab.uid)}).out
    assert json.loads(seen) == list(path.stat()[:6]) and path.stat().st_mode == modes[kind]
