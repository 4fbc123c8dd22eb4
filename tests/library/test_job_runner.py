"""run(), as a job runner calls it: with its own folders, streams and cancellations.

Each host here has only the text above `# ==== 4`.
"""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from embedder import embed, embedder
from lab import PYTHON, assert_proven, eventually
from puppets import fields

LIBRARY = re.search(r"/\S+/(libc[.-]|ld-musl)\S*", Path("/proc/self/maps").read_text())[0]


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


def waiting_host(lab, opening="", python=None):
    """A host whose job waits for a line, and that job's keeper."""
    argv = embedder(lab, f'{opening}\nanswer(run(["sh", "-c", "echo; read line; exit 3"]))')
    process = lab.launch(tool=[python or argv[0], *argv[1:]], stdin=subprocess.PIPE)
    assert process.stdout.readline() == "\n"
    (owned,) = lab.leftovers()
    return process, lab.hold_all(owned / "keeper")[0]


@pytest.mark.parametrize("ending", ["exit", "the host dies"])
def test_a_waiting_run_keeps_no_copy_of_its_hosts_heap(lab, ending):
    def kilobytes():
        return int(fields(f"/proc/{keeper.pid}/status")["RssAnon"].split()[0])

    process, keeper = waiting_host(lab, 'heap = b"x" * (100 << 20); sys.executable = "/bin/false"')
    eventually(lambda: kilobytes() < 50_000)
    if ending == "exit":
        assert lab.result(process, "\n").proven("EXITED")["exit_status"] == 3
    else:
        process.kill()
    eventually(lab.tidy)


@pytest.mark.parametrize("name", ["uwsgi", "python3"])
def test_a_host_that_cannot_be_started_again_as_a_python_keeps_working(lab, name):
    """One embeds Python under another name. The other's interpreter is broken meanwhile."""
    python = shutil.copy(os.path.realpath(PYTHON), lab.dir / name)
    opening = "os.environ['LD_PRELOAD'] = os.path.abspath('cut-short')"
    (lab.dir / "cut-short").write_bytes(Path(LIBRARY).read_bytes()[:4096])
    process, keeper = waiting_host(lab, opening, python)
    time.sleep(1.5)
    assert keeper.running()
    assert lab.result(process, "\n").proven("EXITED")["exit_status"] == 3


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


def test_root_does_not_start_again_a_python_that_the_jobs_user_owns(lab):
    python = shutil.copy(os.path.realpath(PYTHON), lab.dir / "python3")
    os.chown(python, lab.uid, 0)
    process, keeper = waiting_host(lab, python=python)
    before = Path(f"/proc/{keeper.pid}/cmdline").read_bytes()
    time.sleep(1.5)
    assert Path(f"/proc/{keeper.pid}/cmdline").read_bytes() == before
    assert lab.result(process, "\n").proven("EXITED")["exit_status"] == 3


def test_a_host_that_ignores_sigchld_gets_the_status(lab):
    code = "signal.signal(signal.SIGCHLD, signal.SIG_IGN); answer(run(['sh', '-c', 'exit 3']))"
    assert embed(lab, code)["exit_status"] == 3
