"""The worked examples of SPEC.md, taken from its text."""

import os
import re
import signal
import subprocess

import pytest
from embedder import vendor
from lab import PRELUDE, PYTHON, ROOT, TOOL, assert_proven, eventually
from puppets import scan
from watcher import Watcher

EXAMPLES = (ROOT / "SPEC.md").read_text().partition("\n## Worked examples")[2]


def runner(lab, script, **options):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", EXAMPLES)
    (lab.dir / "runner.py").write_text(code)
    vendor(lab)
    return lab.launch("sh", "-c", script, tool=[PYTHON, "-B", "runner.py"], **options)


def test_the_job_runner_shows_both_streams_and_the_status(lab):
    result = lab.result(runner(lab, "echo out; printf err >&2; exit 3"))
    assert (result.status, result.out) == (3, "job: out\njob: err\nexit EXITED 3\n")


def test_the_job_runner_gives_its_job_none_of_the_sudo_callers_files(lab):
    os.chown(lab.dir, lab.uid, lab.uid)
    process = runner(lab, "test -w .", env={"SUDO_UID": str(lab.uid)})
    assert lab.result(process).out == "exit EXITED 1\n"


def test_the_job_runner_does_not_hold_a_long_line(lab):
    process = runner(lab, "head -c 200000000 /dev/zero", stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and usage.ru_maxrss < 150_000  # This is in KiB.


def test_the_job_runner_shows_output_live_and_cancels_on_ctrl_c(lab):
    process = runner(lab, "trap 'echo tidy; exit' TERM; echo begun; sleep 60 & wait")
    assert process.stdout.readline() == "job: begun\n"
    process.send_signal(signal.SIGINT)
    result = lab.result(process)
    assert (result.status, result.out) == (137, "job: tidy\noperator TERMINATED 137\n")


@pytest.mark.usefixtures("files", "ends_its_runs")
def test_rolling_out_watch(lab):
    """The example's user and paths become the lab's, and so does the folder of approvals."""
    server = lab.dir / "llama-server"
    code = "load('llama'); model = open(sys.argv[2]); ready(); idle()"
    server.write_text(f"#!{PYTHON} -IS\n{PRELUDE}{code}")
    server.chmod(0o755)
    changes = {
        "svc": str(lab.uid),
        "/opt/llama/llama-server": str(server),
        "/srv/m.gguf": "gguf",
        "/srv/m2.gguf": "gguf2",
        "python3": PYTHON,
    }
    text = re.sub(r"sudo eggcracker (\w+)", rf"{' '.join(TOOL)} \1 --state-dir state", EXAMPLES)
    lines = "".join(re.findall(r"(?s)```sh\n(.*?) *```", text)).splitlines()
    steps = (" ".join(changes.get(word, word) for word in line.split()) for line in lines)

    def step(*_):
        return lab.launch(f"exec {next(steps)}", tool=["sh", "-c"])

    def start_directly():
        return lab.start([server, "-m", "gguf"], uid=lab.uid)

    dry_run, old, log = step(), start_directly(), lab.dir / "watch.log"
    eventually(lambda: log.exists() and "DRY_RUN" in log.read_text())
    assert old.poll() is None
    assert f'"model_path": "{lab.dir}/gguf"' in lab.result(step()).out

    assert lab.result(step()).receipt["result"] == "APPROVED"
    old.kill(), old.wait()
    first = step()
    assert first.stdout.readline() == "ready\n"
    assert scan(lab).receipt["result"] == "CLEAR"
    dry_run.send_signal(signal.SIGINT)
    assert lab.result(dry_run).status == 0 and log.read_text().count("DRY_RUN") == 1

    watcher = Watcher(lab, start=step)
    assert start_directly().wait(30) == -signal.SIGKILL and first.poll() is None
    assert_proven(watcher.receipt())

    assert lab.result(step()).receipt["result"] == "APPROVED"
    assert lab.result(step()).receipt["result"] == "REVOKED" and first.wait(30) == 137
    second = step()
    assert second.stdout.readline() == "ready\n" and next(steps, None) is None
    assert [match["approval"] for match in scan(lab).receipt["matches"]] == ["chat-2"]
    assert start_directly().wait(30) == -signal.SIGKILL and second.poll() is None
