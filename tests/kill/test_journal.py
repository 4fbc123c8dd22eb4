import errno
import json
import os
import signal

import pytest
from intercept import Intercepted, moves

IDLE = "ready(); idle()"


def phases(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [line.get("phase") or line for line in lines]


def test_a_kill_records_each_phase_and_the_receipt_last(lab):
    journal = lab.dir / "journal"
    receipt = lab.tool("kill", "--pid", lab.workload(IDLE).pid, "--journal", "journal").proven()
    assert phases(journal) == ["reserved", "armed", "empty", receipt]
    assert journal.stat().st_mode & 0o777 == 0o600


def test_an_interrupted_run_records_them_too(lab):
    process = lab.running(IDLE, "--journal", "journal")
    process.send_signal(signal.SIGTERM)
    receipt = lab.result(process).proven(status=143)
    assert phases(lab.dir / "journal") == ["reserved", "admitted", "released", "empty", receipt]


def test_an_existing_file_or_a_symlink_refuses(lab):
    process = lab.workload(IDLE)
    (lab.dir / "old").write_text("earlier")
    (lab.dir / "link").symlink_to("nowhere")
    for name in ("old", "link", "no/folder"):
        lab.tool("kill", "--pid", process.pid, "--journal", name).failed(3, "journal")
    assert process.held.running() and (lab.dir / "old").read_text() == "earlier"
    assert not (lab.dir / "nowhere").exists()


def test_a_failed_attempt_stays_consumed(lab):
    receipt = lab.run("--journal", "journal", "--", "/etc/passwd").failed(126, "not_executable")
    assert phases(lab.dir / "journal")[-1] == receipt
    assert lab.run("--journal", "journal", "--", "echo", "ran").failed(125, "journal")


@pytest.mark.intercepts
def test_it_is_synced_before_anything_else_changes(lab):
    calls, process = [], lab.workload(IDLE)
    Intercepted(lab, calls.append, "kill", "--pid", process.pid, "--journal", "j").result().proven()
    changes = [call.path for call in calls if call.name in ("fsync", "mkdir", "clone", "clone3")]
    assert changes[:2] == [str(lab.dir / "j"), str(lab.dir)]


@pytest.mark.intercepts
def test_a_disk_that_fills_after_the_first_move_stops_nothing(lab):
    def hook(call):
        moved.append(moves(call))
        return call.is_write("journal") and any(moved) and errno.ENOSPC

    moved, process = [], lab.workload(IDLE)
    result = Intercepted(lab, hook, "kill", "--pid", process.pid, "--journal", "journal").result()
    assert result.failed(1, "journal")["cleanup_complete"]
    assert process.held.dead() and lab.tidy()


@pytest.mark.parametrize("output", ["full", "broken pipe", "closed"])
def test_a_lost_receipt_stops_nothing_and_is_no_success(lab, output):
    process, (gone, pipe) = lab.workload(IDLE), os.pipe()
    os.close(gone)
    redirect = {"full": ">/dev/full", "broken pipe": "", "closed": ">&-"}[output]
    prefix = ["sh", "-c", f'exec "$@" {redirect}', "sh"]
    result = lab.tool("kill", "--pid", process.pid, prefix=prefix, stdout=pipe)
    os.close(pipe)
    assert result.status == 1 and "could not be written" in result.err
    assert process.held.dead() and lab.tidy()


@pytest.mark.intercepts
def test_a_receipt_that_the_journal_cannot_take_is_no_success(lab):
    def hook(call):
        return call.is_write("/last") and call.args[2] > 200 and errno.ENOSPC

    result = Intercepted(lab, hook, "kill", "--cgroup", lab.work, "--journal", "last").result()
    assert result.failed(1, "journal")["result"] == "UNPROVEN"
