"""run(), as a job runner calls it: with its own folders, streams and cancellations.

Each host here has only the text above `# ==== 4`.
"""

import json
import os

import pytest
from embedder import embed, embedder
from intercept import Intercepted
from lab import SCRIPT, assert_proven


def test_streams_are_numbers_or_files_and_stay_the_callers(lab):
    (lab.dir / "in").write_text("hello\n")
    receipts = embed(
        lab,
        """
        receipts, argv = [], ["sh", "-c", "tr a-z A-Z; echo oops >&2; ls /proc/self/fd >&2"]
        with open("out", "w") as out, open("err", "w") as err:
            for form in (lambda file: file, lambda file: file.fileno()):
                with open("in") as source:
                    streams = dict(stdin=form(source), stdout=form(out), stderr=form(err))
                    receipts.append(run(argv, **streams))
            print("still open", file=out)
        answer(receipts)""",
    )
    assert [(each["result"], each["exit_status"]) for each in receipts] == [("EXITED", 0)] * 2
    assert (lab.dir / "out").read_text() == "HELLO\nHELLO\nstill open\n"
    assert (lab.dir / "err").read_text().split() == ["oops", "0", "1", "2", "3"] * 2


def test_the_hosts_own_streams_can_be_crossed(lab):
    code = 'run(["sh", "-c", "echo out; echo err >&2"], stdout=2, stderr=sys.stdout)'
    assert lab.tool(tool=embedder(lab, code)) == (0, "err\n", "out\n")


def test_what_is_no_open_descriptor_is_refused(lab):
    codes = embed(
        lab,
        """
        import io
        (closed := open(os.devnull)).close()
        names = ["stdin", "stdout", "stderr", "cancel"]
        values = [-1, 999, "log", closed, io.StringIO()]
        answer([run(["echo"], **{n: v}).get("reason_code") for n in names for v in values])""",
    )
    assert codes == ["bad_value"] * 20


def test_a_closed_number_is_refused_though_it_is_the_next_to_be_reused(lab):
    codes = embed(
        lab,
        """
        os.close(closed := os.open(os.devnull, os.O_RDONLY))
        names = ["stdin", "stdout", "stderr", "cancel"]
        answer([run(["true"], **{name: closed}).get("reason_code") for name in names])""",
    )
    assert codes == ["bad_value"] * 4


def test_paths_may_be_pathlike_and_cwd_is_the_commands_alone(lab):
    (folder := lab.dir / "job").mkdir()
    (folder / "script").write_text('#!/bin/sh\npwd; cat "$1"\n')
    (folder / "script").chmod(0o755)
    (folder / "data").write_text("payload\n")
    receipts, cwd = embed(
        lab,
        """
        P = pathlib.Path
        with open("log", "w") as log:
            options = dict(cwd=P("job"), stdout=log, state_dir=P("state"))
            first = run([P("job/script").resolve(), P("data")], journal=P("journal"), **options)
            second = run(["./script", "data"], **options)
        answer([[first, second], os.getcwd()])""",
    )
    assert [each["exit_status"] for each in receipts] == [0, 0] and cwd == str(lab.dir)
    assert (lab.dir / "log").read_text() == f"{folder}\npayload\n" * 2
    assert json.loads((lab.dir / "journal").read_text().splitlines()[-1]) == receipts[0]


def test_cwd_is_entered_with_the_workloads_rights(lab):
    (lab.dir / "roots").mkdir(0o700), (lab.dir / "roots" / "open").mkdir(0o755)
    (lab.dir / "own").mkdir(0o700), os.chown(lab.dir / "own", lab.uid, 0)
    found = embed(
        lab,
        """
        folders = ["own", "roots", "roots/open", "missing", "eggcracker.py"]
        receipts = [run(["true"], cwd=folder) for folder in folders]
        answer([each.get("reason_code") or each["result"] for each in receipts])""",
    )
    assert found == ["EXITED", *["bad_value"] * 4] and lab.tidy()


@pytest.mark.parametrize(
    "trap, grace, said, within",
    [
        ("echo warned; exit", None, "", None),
        ("echo warned; exit", 3600, "warned\n", True),
        ("", 0.05, "", False),
    ],
    ids=["no grace", "obeyed", "ignored"],
)
def test_cancel_ends_a_run(lab, trap, grace, said, within):
    """The command's own standard error is what turns `cancel` readable."""
    receipt, unread = embed(
        lab,
        f"""
        cancel, wire = socket.socketpair()
        script = "trap '{trap}' TERM; (echo go >&2; exec sleep 120 2>&-) & wait"
        with open("log", "w") as log:
            options = dict(stdout=log, stderr=wire, cancel=cancel, grace={grace})
            receipt = run(["sh", "-c", script], **options)
        answer([receipt, cancel.recv(3).decode()])""",
    )
    assert_proven(receipt)
    assert (receipt["trigger"], receipt["ended_within_grace"]) == ("operator", within)
    assert (lab.dir / "log").read_text() == said and unread == "go\n"


@pytest.mark.parametrize("press", ["os.close(button)", "os.write(button, b'x')"])
def test_a_job_that_is_cancelled_already_never_starts(lab, press):
    receipts = embed(
        lab,
        f"""
        cancel, button = os.pipe()
        {press}
        answer([run(["echo", "ran"], cancel=cancel, stdout=2) for _ in range(20)])""",
    )
    for receipt in receipts:
        assert_proven(receipt)
        assert (receipt["trigger"], receipt["exit_status"]) == ("operator", 137)


def test_devnull_and_stdout_mean_what_they_do_in_subprocess(lab):
    embed(
        lab,
        """
        from subprocess import DEVNULL, STDOUT
        argv = ["sh", "-c", "cat; echo out; echo err >&2"]
        with open("log", "w") as log:
            run(argv, stdin=DEVNULL, stdout=log, stderr=STDOUT)
            run(argv, stdin=DEVNULL, stdout=DEVNULL, stderr=log)
        answer(run(argv, stdin=DEVNULL, stdout=DEVNULL, stderr=STDOUT))""",
    )
    assert (lab.dir / "log").read_text().split() == ["out", "err", "err"]


def test_an_approval_is_refused_without_the_lower_half(lab):
    receipt = embed(lab, 'answer(run(["echo", "ran"], approval="chat"))')
    assert (receipt["result"], receipt["reason_code"]) == ("REFUSED", "approval")


@pytest.mark.intercepts
def test_a_long_run_executes_nothing_but_its_command(lab):
    """A keeper that is starting another program cannot answer as the canary."""
    code = "signal.signal(signal.SIGCHLD, signal.SIG_DFL); answer(run(['sleep', '1.5']))"
    calls = []  # The interception begins at that handler, in a process that names the script.
    Intercepted(lab, calls.append, tool=embedder(lab, code, SCRIPT)).result().proven("EXITED")
    assert {os.path.basename(call.path) for call in calls if call.name == "execve"} == {"sleep"}


def test_eight_runs_at_once_with_one_cancelled(lab):
    """Each job waits for the end of its input, which comes only after the cancelled one is over."""
    receipts = embed(
        lab,
        """
        import concurrent.futures
        def job(number):
            script = f"echo begun {number}; cat; echo done {number} >&2; exit {number}"
            with open(f"log{number}", "w") as log:
                options = dict(stdin=inputs[number][0], stdout=log, stderr=log)
                return run(["sh", "-c", script], cancel=cancels[number][0], timeout=100, **options)
        inputs, cancels = ([os.pipe() for _ in range(8)] for _ in range(2))
        logs = [pathlib.Path(f"log{number}") for number in range(8)]
        before = os.listdir("/proc/self/fd")
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            jobs = [pool.submit(job, number) for number in range(8)]
            while not all(log.exists() and log.read_text() for log in logs):
                assert not any(each.done() for each in jobs)
                time.sleep(0.005)
            os.write(cancels[3][1], b"x")
            jobs[3].result()
            assert sum(each.done() for each in jobs) == 1
            for _, writer in inputs:
                os.close(writer)
                before.remove(str(writer))
        assert len(os.listdir("/proc/self/fd")) == len(before)
        answer([each.result() for each in jobs])""",
    )
    for number, receipt in enumerate(receipts):
        found = receipt["trigger"], receipt["exit_status"], (lab.dir / f"log{number}").read_text()
        if number == 3:
            assert_proven(receipt)
            assert found == ("operator", 137, "begun 3\n")
        else:
            assert_proven(receipt, "EXITED")
            assert found == ("exit", number, f"begun {number}\ndone {number}\n")
    assert len(receipts) == 8 and lab.tidy()


def test_a_host_that_ignores_sigchld_gets_the_status(lab):
    code = "signal.signal(signal.SIGCHLD, signal.SIG_IGN); answer(run(['sh', '-c', 'exit 3']))"
    assert embed(lab, code)["exit_status"] == 3


def test_a_host_that_starts_a_thread_after_each_fork(lab):
    """OpenTelemetry and debugpy do. Such a thread must not take the keeper's SIGCHLD."""
    code = f"""
        start = lambda: threading.Thread(target=idle, daemon=True).start()
        os.register_at_fork(after_in_child=start)
        tasks = {5 if lab.pids else None}
        answer([run(["sh", "-c", "sleep 0.05; exit 3"], tasks=tasks) for _ in range(10)])"""
    assert {(each["result"], each.get("exit_status")) for each in embed(lab, code)} == {
        ("EXITED", 3)
    }


def test_an_empty_path_is_not_the_current_folder(lab):
    victim = lab.workload("ready(); idle()")
    code = f"""
        os.chdir("{lab.work}")
        try:
            eggcracker.kill_cgroup("")
        except eggcracker.Refused as refusal:
            answer(refusal.receipt["reason_code"])"""
    assert embed(lab, code) == "bad_cgroup" and victim.held.running()


def test_a_failure_after_the_start_is_raised_as_unproven(lab):
    code = """
        try:
            eggcracker.run(["sh", "-c", "kill -9 $PPID; sleep 60"], user=0)
        except eggcracker.Unproven as failure:
            answer(failure.receipt["result"])"""
    assert embed(lab, code) == "UNPROVEN"
