"""The tool in a shell: its terminal, its streams, and Ctrl-C."""

import hashlib
import json
import os
import platform
import re
import signal
import socket
import subprocess
import termios
import tty

import pytest
from intercept import Intercepted, once
from lab import PYTHON, SCRIPT, SLOW, TOOL, assert_proven, eventually, python, state
from puppets import fields
from terminal import Terminal

IDLE = "ready(); idle()"
CTRL_C = "\x03"
MEDDLE = "import tty; tty.setcbreak(0); os.set_blocking(0, False)"
FLOOD = """
os.set_blocking(2, False)
try:
    while True:
        os.write(2, b"x" * 4096)
except BlockingIOError:
    ready(); idle()"""


@pytest.fixture
def terminal(lab):
    return Terminal(lab)


def run(lab, code, *flags):
    return ["run", "--user", lab.uid, *flags, "--", *python(code)]


def bash(script, jobs=False):
    return ["bash", "-mc" if jobs else "-c", script, "bash"]


def held_in(lab, leaf):
    (owned,) = lab.leftovers()
    return lab.hold_all(owned / leaf)[0]


# ---- All is given back as it was found ----


@pytest.mark.parametrize("ending", ["exit", "Ctrl-C", "lost keeper"])
def test_the_terminal_is_given_back_as_it_was(lab, terminal, ending):
    found = terminal.modes()
    process = terminal.launch(*run(lab, f"{MEDDLE}; {IDLE}"))
    terminal.read_until("ready")
    assert terminal.modes() != found and not os.get_blocking(terminal.device)
    end, status = {
        "exit": (lambda: held_in(lab, "target").signal(signal.SIGUSR1), 138),
        "Ctrl-C": (lambda: terminal.type(CTRL_C), -signal.SIGINT),
        "lost keeper": (lambda: held_in(lab, "keeper").signal(signal.SIGKILL), 125),
    }[ending]
    end()
    assert process.wait(30 * SLOW) == status
    assert terminal.modes() == found and os.get_blocking(terminal.device)


def test_a_terminal_that_was_found_raw_is_left_to_its_owner(lab, terminal):
    """In `run job | less`, the pager has it raw when the run begins, and may quit first."""
    cooked = terminal.modes()
    tty.setcbreak(terminal.device)
    process = terminal.launch(*run(lab, IDLE))
    terminal.read_until("ready")
    termios.tcsetattr(terminal.device, termios.TCSANOW, cooked)
    process.terminate()
    assert process.wait(30 * SLOW) == 143 and terminal.modes() == cooked


def test_a_pipe_is_made_blocking_again_and_never_non_blocking(lab):
    """The flag that a run finds may be another job's, which clears it as it ends."""
    reader, writer = os.pipe()
    lab.undo.callback(os.close, reader), lab.undo.callback(os.close, writer)
    os.set_blocking(reader, False)
    code = "assert not os.get_blocking(0); os.set_blocking(0, True); os.set_blocking(1, False)"
    lab.tool(*run(lab, code), stdin=reader, stdout=writer).proven("EXITED")
    assert (os.get_blocking(reader), os.get_blocking(writer)) == (True, True)


# ---- The background ----


def test_a_run_in_the_background_takes_no_keystrokes_from_any_stream(lab, terminal):
    code = """
        for fd in range(3):
            try:
                print("took", os.read(fd, 99), flush=True)
            except OSError:
                pass"""
    terminal.type("mine\n" * 3)
    shell = bash('"$@" & wait $!; echo "status $?"; echo shell got $(head -3) end', jobs=True)
    terminal.launch(*run(lab, code), shell=shell)
    assert re.findall(r"took (\S+)", terminal.read_until("status 0")) == ["b''"]
    assert terminal.read_until("end").split() == ["shell", "got", "mine", "mine", "mine"]


@pytest.mark.parametrize("start", ["background", "foreground"])
def test_a_run_that_ends_in_the_background_leaves_the_modes_alone(lab, terminal, start):
    job = '"$@" &' if start == "background" else '"$@"; bg;'
    shell = bash(f'{job} read; stty -echo; kill %1; wait %1; echo "status $?."; read', jobs=True)
    terminal.launch(*run(lab, IDLE), shell=shell)
    terminal.read_until("ready")
    if start == "foreground":
        lab.hold(os.tcgetpgrp(terminal.keyboard)).signal(signal.SIGSTOP)
    terminal.type("\n")
    assert_proven(terminal.receipt())
    terminal.read_until("status ")
    assert terminal.read_until(".") == "143" and not terminal.modes()[3] & termios.ECHO


# ---- Ctrl-C ----


@pytest.mark.parametrize("sender, status", [("keyboard", -signal.SIGINT), ("program", 130)])
def test_it_dies_of_sigint_only_after_a_ctrl_c(lab, terminal, sender, status):
    process = terminal.launch(*run(lab, IDLE))
    terminal.read_until("ready")
    command = held_in(lab, "target")
    terminal.type(CTRL_C) if sender == "keyboard" else process.send_signal(signal.SIGINT)
    receipt = terminal.receipt()
    assert_proven(receipt)
    assert (receipt["trigger"], receipt["exit_status"]) == ("signal", 130)
    assert process.wait(30 * SLOW) == status and command.dead() and lab.tidy()


def test_an_unproven_run_keeps_its_status_after_ctrl_c(lab, terminal):
    process = terminal.launch(*run(lab, IDLE))
    terminal.read_until("ready")
    held_in(lab, "keeper").signal(signal.SIGSTOP)
    terminal.type(CTRL_C)
    assert terminal.receipt()["result"] == "UNPROVEN" and process.wait(30 * SLOW) == 125


@pytest.mark.parametrize("flags", [[], ["--grace", "1h", "--quiet"]], ids=["plain", "grace"])
def test_ctrl_c_stops_a_scripts_loop(lab, terminal, flags):
    shell = bash('for round in 1 2; do "$@"; touch went-on; done')
    code = f"signal.signal(signal.SIGINT, lambda *_: os._exit(0)); {IDLE}"
    script = terminal.launch(*run(lab, code, *flags), shell=shell)
    terminal.read_until("ready")
    eventually(lambda: state(script.pid) == "S")  # until bash waits, SIGINT ends it at once
    terminal.type(CTRL_C)
    assert script.wait(30 * SLOW) == -signal.SIGINT
    assert not (lab.dir / "went-on").exists() and lab.tidy()


@pytest.mark.intercepts
@pytest.mark.parametrize("moment, result", [("mkdir", "REFUSED"), ("write", "TERMINATED")])
def test_after_ctrl_c_a_kill_is_refused_or_finished_and_dies_of_it(lab, terminal, moment, result):
    def is_moment(call):
        return call.name == moment == "mkdir" or call.is_write("cgroup.kill")

    def press(call):
        terminal.type(CTRL_C)
        eventually(lambda: int(fields(f"/proc/{call.pid}/status")["ShdPnd"], 16) & 2)

    process, hook = lab.workload(IDLE), once(is_moment, press)
    tool = ["/usr/bin/setsid", "--ctty", *TOOL]
    ended = Intercepted(lab, hook, "kill", "--pid", process.pid, tool=tool, stdin=terminal.device)
    ended = ended.result()
    assert (ended.status, ended.receipt["result"]) == (-signal.SIGINT, result)
    assert process.held.running() if result == "REFUSED" else process.held.dead()


# ---- A standard error that the command has filled ----


def is_journalled(lab):
    return (lab.dir / "journal").exists() and "result" in (lab.dir / "journal").read_text()


def journalled(lab):
    return json.loads((lab.dir / "journal").read_text().splitlines()[-1])


def flooded(lab, **options):
    """A run that is told to end while its standard error is full."""
    process = lab.running(FLOOD, "--journal", "journal", **options)
    process.terminate()
    return process


def test_a_caller_that_reads_only_after_the_exit_gets_status_and_receipt(lab):
    process = flooded(lab)
    assert process.wait(30 * SLOW) == 143
    assert lab.result(process).proven(status=143) == journalled(lab)


def test_a_slow_reader_gets_the_receipt(lab):
    """A socket, which unlike a pipe cannot be made larger."""
    near, far = map(lab.undo.enter_context, socket.socketpair())
    process = flooded(lab, stderr=far)
    far.close()
    eventually(lambda: is_journalled(lab) and state(process.pid) == "S")
    text = b"".join(iter(lambda: near.recv(64), b""))
    assert process.wait(30 * SLOW) == 143 and json.loads(text.lstrip(b"x")) == journalled(lab)


@pytest.mark.intercepts
def test_a_reader_that_never_comes_leaves_the_receipt_to_the_journal(lab):
    def hasten(call):
        """Once the journal is complete, each poll that has a time limit reaches it at once."""
        if call.name == "poll" and 0 < call.args[2] < 2**31 and is_journalled(lab):
            milliseconds.append(call.args[2])
            return "skip"
        return None

    milliseconds, (_, far) = [], map(lab.undo.enter_context, socket.socketpair())
    process = Intercepted(lab, hasten, *run(lab, FLOOD, "--journal", "journal"), stderr=far).process
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert process.wait(30 * SLOW) == 125 and 0 < sum(milliseconds) < 10_000
    assert_proven(journalled(lab))
    assert journalled(lab)["exit_status"] == 143


@pytest.mark.parametrize(
    "error, command, status",
    [("gone", "false", 1), ("gone", "missing", 125), ("full", "false", 125)],
)
def test_only_a_reader_that_has_gone_leaves_a_proven_run_its_status(lab, error, command, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer if error == "gone" else "/dev/full", "w") as stderr:
        assert lab.run("--", command, stderr=stderr).status == status


# ---- Preflight, as people paste it ----


def test_preflight_shows_a_line_for_each_check_and_the_verdict_last(lab, terminal):
    process = terminal.launch("--preflight-only")
    text = terminal.read_until("\n}")
    report, lines = json.loads(text + "}"), text.strip().splitlines()
    assert process.wait(30 * SLOW) == 0 and lines[-1].strip() == '"result": "PREFLIGHT_PASSED"'
    assert [json.loads(line.rstrip(",")) for line in lines if '"seen"' in line] == report["checks"]

    seen = {check["name"]: check["seen"] for check in report["checks"]}
    assert seen["cgroup2"] in ("cgroup2, hybrid, read-write", "cgroup2, unified, read-write")
    assert "met" not in seen.values() and "source_commit" in report
    assert report["schema"] == "eggcracker.preflight.v1"
    assert report["source_sha256"] == hashlib.sha256(SCRIPT.read_bytes()).hexdigest()
    assert report["kernel"] == platform.release()
    assert f"Python {report['python']}\n" == subprocess.check_output([PYTHON, "-V"], text=True)
