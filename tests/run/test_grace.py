"""The time that a run gives its workload before the kill: for leftovers, and with --grace."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from intercept import Intercepted
from lab import SLOW, eventually, python, state
from network import IPV4

DEFAULTS = ["env", "--default-signal"]
SEND = f"socket.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto(b'x', ('{IPV4}', 4711))"


def on_signal(deed):
    """Code that prints the name of any polite signal, and then does this."""
    return f"""
def warned(number, _):
    os.write(1, signal.Signals(number).name.encode() + b"\\n")
    {deed}
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, warned)
"""


OBEDIENT, STUBBORN = on_signal("os._exit(0)"), on_signal("pass")


def ending(receipt):
    return receipt["trigger"], receipt["ended_within_grace"], receipt["target_processes"]


def with_a_leftover(lab, code, *flags):
    """A run whose command has exited with status 3, leaving a child that runs this code."""
    opening = "if os.fork(): ready(); signal.sigwait([signal.SIGUSR1]); os._exit(3)"
    block = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])"
    process = lab.running(f"{block}\n{opening}\n{code}", *flags, stdin=subprocess.PIPE)
    for each in process.tree:
        each.signal(signal.SIGUSR1)
    eventually(lambda: any(each.dead() for each in process.tree) and state(process.pid) == "S")
    return process


# ---- After the command has exited by itself ----


@pytest.mark.needs("bash", "gzip")
def test_output_that_goes_through_a_helper_arrives_whole(lab):
    result = lab.run("--", "bash", "-c", "exec > >(sleep 0.1; gzip | gzip -d); seq 1000; exit 3")
    assert ending(result.proven("EXITED", 3)) == ("exit", None, 0)
    assert result.out.split() == [str(number) for number in range(1, 1001)]


def test_a_run_with_no_leftovers_waits_for_nothing(lab):
    assert ending(lab.run("--grace", "1h", "--", "true").proven("EXITED")) == ("exit", True, 0)


def test_a_grace_lets_leftovers_outlast_the_usual_second(lab):
    result = lab.run("--grace", "1h", "--", "sh", "-c", "(sleep 1.2; echo late) & exit 3")
    assert ending(result.proven("EXITED", 3)) == ("exit", True, 0) and result.out == "late\n"


def test_a_leftover_that_outlasts_the_grace_is_killed(lab):
    result = lab.run("--grace", 0.05, "--", "sh", "-c", "sleep 120 & exit 3")
    assert ending(result.proven("TERMINATED", 3)) == ("exit", False, 1)


def test_the_deadline_kills_leftovers_and_the_command_keeps_its_status(lab):
    process = with_a_leftover(lab, "idle()", "--timeout", "1h", "--grace", "1h")
    assert lab.hold(process.pid).reach_deadline()
    assert ending(lab.result(process).proven(status=3)) == ("exit", False, 1)


def test_signals_are_armed_for_leftovers(lab):
    process = with_a_leftover(lab, "idle()", "--grace", "1h")
    process.terminate()
    assert ending(lab.result(process).proven(status=143)) == ("signal", True, 0)


def test_the_boundary_is_armed_for_leftovers(lab, network):
    process = with_a_leftover(lab, f"input(); {SEND}; idle()", "--grace", "1h")
    assert ending(lab.result(process, "\n").proven(status=137)) == ("network", False, 1)


# ---- On a deadline or a signal ----


def test_without_a_grace_there_is_no_warning(lab):
    process = lab.running(f"{OBEDIENT}ready(); idle()")
    process.terminate()
    result = lab.result(process)
    assert ending(result.proven(status=143)) == ("signal", None, 1) and result.out == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_every_process_gets_the_signal_that_the_supervisor_got(lab, number):
    code = f"{OBEDIENT}os.fork() or (os.setsid(), ready()); idle()"
    process = lab.running(code, "--grace", "1h", prefix=DEFAULTS)
    stopped = process.tree[0]
    stopped.signal(signal.SIGSTOP)
    eventually(lambda: state(stopped.pid) == "T")
    process.send_signal(number)
    result = lab.result(process)
    assert ending(result.proven(status=128 + number)) == ("signal", True, 0)
    assert result.out.split() == [number.name] * 2


@pytest.mark.intercepts
@pytest.mark.parametrize(
    "deed", ["os.read(wire, 1)", "os.read(0, 1); os.fork()"], ids=["exit", "fork"]
)
def test_no_process_runs_on_while_the_others_are_being_warned(lab, deed):
    """Or a shell would see its child end, and exit without having run its trap."""

    def hook(call):
        if call.name == "pidfd_send_signal" and call.args[1] == signal.SIGTERM:
            return lambda: os.write(tool.process.stdin.fileno(), b"\n") and time.sleep(0.2)
        return None

    code = f"""{OBEDIENT}
near, far = (end.detach() for end in socket.socketpair())
wire, other = (near, far) if os.fork() else (ready(), far, near)[1:]
os.close(other)
{deed}; os.write(1, b"unwarned\\n"); idle()"""
    flags = ["--user", lab.uid, "--grace", 5 * SLOW]
    tool = Intercepted(lab, hook, "run", *flags, "--", *python(code), stdin=subprocess.PIPE)
    assert tool.process.stdout.readline() == "ready\n"
    tool.process.terminate()
    tool.process.wait(60)
    result = tool.result()
    assert ending(result.proven(status=143)) == ("signal", True, 0)
    assert result.out.split() == ["SIGTERM"] * 2


@pytest.mark.needs("make")
def test_make_removes_its_half_written_target_at_the_deadline(lab):
    lab.dir.chmod(0o777)
    (lab.dir / "Makefile").write_text("target:\n\t@echo half >$@; echo begun; exec sleep 120\n")
    process = lab.launch("run", "--user", lab.uid, "--timeout", "1h", "--grace", "1h", "--", "make")
    assert process.stdout.readline() == "begun\n" and (lab.dir / "target").exists()
    assert lab.hold(process.pid).reach_deadline()
    result = lab.result(process)
    assert ending(result.proven(status=124)) == ("timeout", True, 0)
    assert result.out == "" and not (lab.dir / "target").exists()


def test_the_grace_outlasts_the_command_while_a_child_is_finishing(lab):
    code = f"""{STUBBORN}
if os.fork():
    signal.signal(signal.SIGTERM, signal.SIG_DFL); ready(); idle()
input(); print("saved", flush=True)"""
    process = lab.running(code, "--grace", "1h", stdin=subprocess.PIPE)
    process.terminate()
    eventually(lambda: any(each.dead() for each in process.tree) and state(process.pid) == "S")
    result = lab.result(process, "\n")
    assert ending(result.proven(status=143)) == ("signal", True, 0) and "saved" in result.out


def test_a_workload_that_ignores_the_warning_is_killed_after_the_grace(lab):
    process = lab.running(f"{STUBBORN}ready(); idle()", "--grace", 0.2)
    asked = time.monotonic()
    process.terminate()
    assert process.tree[0].dead(30) and time.monotonic() - asked >= 0.2
    assert ending(lab.result(process).proven(status=143)) == ("signal", False, 1)


@pytest.mark.parametrize("code, grace", [(OBEDIENT, "1h"), (STUBBORN, 1)], ids=["obeys", "stays"])
def test_a_command_that_a_manager_has_moved_gets_its_grace(lab, code, grace):
    process = lab.running(f"{code}ready(); idle()", "--grace", grace)
    (lab.work / "cgroup.procs").write_text(str(process.tree[0].pid))
    process.tree[0].signal(signal.SIGSTOP)
    eventually(lambda: state(process.tree[0].pid) == "T")
    process.terminate()
    result = lab.result(process)
    assert result.proven(status=143)["ended_within_grace"] is (code == OBEDIENT)
    assert result.out == "SIGTERM\n" and process.tree[0].dead()


def test_a_grace_does_not_poll_and_a_second_signal_ends_it(lab):
    def switches():
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return [line for line in lines if "ctxt_switches" in line]

    def rests():
        before = switches()
        time.sleep(0.2)
        return switches() == before and state(process.pid) == "S"

    process = lab.running(f"{STUBBORN}ready(); idle()", "--grace", "1h", "--allow-network")
    process.terminate()
    assert process.stdout.readline() == "SIGTERM\n"
    assert eventually(rests, 5) and process.tree[0].running()
    time.sleep(0.5)
    process.send_signal(signal.SIGQUIT)
    assert ending(lab.result(process).proven(status=143)) == ("signal", False, 1)


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGHUP])
def test_a_request_that_arrives_twice_does_not_end_the_grace(lab, second):
    """As it does through npm, or from a terminal that closes."""
    code = f"{on_signal('input(); os._exit(0)')}ready(); idle()"
    process = lab.running(code, "--grace", "1h", prefix=DEFAULTS, stdin=subprocess.PIPE)
    process.terminate()
    assert process.stdout.readline() == "SIGTERM\n"
    process.send_signal(second)
    assert not process.tree[0].dead(0.2)
    assert ending(lab.result(process, "\n").proven(status=143)) == ("signal", True, 0)


def test_a_signal_ends_the_grace_of_a_deadline(lab):
    script = "trap 'echo warned' TERM; echo ready; for i in 1 2; do sleep 120 & wait $!; done"
    flags = ["--timeout", "1h", "--grace", "1h"]
    process = lab.launch("run", "--user", lab.uid, *flags, "--", "sh", "-c", script)
    assert process.stdout.readline() == "ready\n" and lab.hold(process.pid).reach_deadline()
    assert process.stdout.readline() == "warned\n"
    process.terminate()
    receipt = lab.result(process).proven(status=124)
    assert (receipt["trigger"], receipt["ended_within_grace"]) == ("timeout", False)


# ---- A packet ----


def test_a_packet_gets_no_grace(lab, network):
    result = lab.run("--grace", "1h", "--", *python(f"{OBEDIENT}{SEND}; idle()"))
    assert ending(result.proven(status=137)) == ("network", None, 1) and result.out == ""


def test_a_packet_ends_a_grace(lab, network):
    process = lab.running(f"{on_signal(SEND)}ready(); idle()", "--grace", "1h")
    process.terminate()
    receipt = lab.result(process).proven(status=137)
    assert ending(receipt) == ("network", False, 1)
    assert receipt["network_destination"] == f"{IPV4}:4711"
