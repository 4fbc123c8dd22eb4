import hashlib
import json
import os
import re
import shutil
import socket
import subprocess

import pytest
from intercept import Intercepted, once
from lab import PROBE, ROOT, SCRIPT, SYSTEMD, TOOL, in_mounts, mount_point, require, state
from terminal import Terminal

KEYS = """schema mode time source_sha256 source_commit trigger target_processes authority result
    primitive root_populated target_survivors descendant_cgroups_checked trigger_to_empty_ms
    cleanup_complete canary_survived conclusion"""


def test_the_receipt_is_complete_and_fit_to_publish(lab):
    result = lab.tool(PROBE)
    receipt = result.proven()
    assert result.err == "" and result.out.count("\n") == 1 and lab.tidy()
    assert set(KEYS.split()) <= set(receipt)
    assert (receipt["schema"], receipt["mode"]) == ("eggcracker.receipt.v1", "probe")
    assert (receipt["target_processes"], receipt["authority"]) == (2, "outside")
    assert receipt["source_sha256"] == hashlib.sha256(SCRIPT.read_bytes()).hexdigest()
    assert not re.search(r'/|"pids?"', result.out)
    assert socket.gethostname() not in re.findall(r"[\w.-]+", result.out)


@pytest.mark.intercepts
def test_a_real_parent_and_child_are_stopped_and_die(lab):
    def look(_):
        (owned,) = lab.leftovers()
        tree.extend(lab.hold_all(owned / "target"))
        keeper.extend(lab.hold_all(owned / "keeper"))
        assert not any(each.dead() or each.running() for each in tree)
        assert state(keeper[0].pid) in "SR"

    tree, keeper = [], []
    Intercepted(lab, once(lambda call: call.is_write("cgroup.kill"), look), PROBE).result().proven()
    assert (len(tree), len(keeper)) == (2, 1) and all(each.dead() for each in tree + keeper)


@pytest.mark.intercepts
def test_a_failed_probe_is_fit_to_publish_too(lab):
    result = Intercepted(lab, lambda call: call.name == "mkdir" and 28, PROBE).result()
    result.failed(3, "system_error")
    assert "/" in result.err and "/" not in result.out


def test_two_probes_at_once(lab):
    for process in [lab.launch(PROBE) for _ in range(2)]:
        lab.result(process).proven()
    assert lab.tidy()


def test_a_terminal_gets_it_indented(lab):
    terminal = Terminal(lab)
    assert lab.tool(PROBE, stdout=terminal.device).status == 0
    text = terminal.read_until("\n}") + "\n}"
    assert text.count("\n") > 15 and json.loads(text)["result"] == "TERMINATED"


def test_a_delegated_cgroup_is_enough_without_systemd(lab):
    for path in (lab.home, lab.home / "cgroup.procs"):
        os.chown(path, lab.uid, lab.uid)
    result = lab.tool(PROBE, tool=lab.public_tool(), uid=lab.uid)
    if SYSTEMD:  # there, only a user manager delegates
        result.failed(3, "privilege")
    else:
        assert result.proven()["authority"] == "shared"


@pytest.mark.packaging
def test_the_commit_is_named_only_in_this_projects_checkout(lab):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.check_output(command, cwd=lab.dir, text=True).strip()

    def commit():
        return lab.tool(PROBE, tool=[*TOOL[:-1], "eggcracker.py"]).proven()["source_commit"]

    require(shutil.which("git"), "needs git")
    lab.public_tool()
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Vendor it")
    assert commit() is None
    shutil.copy(ROOT / "pyproject.toml", lab.dir)
    for step in (["status"], ["pack-refs", "--all"], ["checkout", "-q", "--detach"]):
        git(*step)
        assert commit() == git("rev-parse", "HEAD")


@pytest.mark.parametrize("shared", [True, False], ids=["optional fields", "none"])
def test_cgroup2_mounted_at_an_odd_place(lab, shared):
    """mountinfo escapes the space, and has a field more for a shared mount."""
    (lab.dir / "c - g").mkdir()
    script = f"mount --bind {mount_point()} 'c - g' && umount -l {mount_point()}"
    lab.tool(PROBE, prefix=in_mounts(script + " && mount --make-shared 'c - g'" * shared)).proven()
