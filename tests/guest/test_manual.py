"""Type each example of the manual as it stands, in the guest, where its names can be made real."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import samples
from lab import ROOT, SCRIPT
from units import TESTER, pair_in, systemctl

pytestmark = pytest.mark.systemd
HERE = Path("/srv/project")  # not in /tmp, which an example hides


def examples(document):
    """The worked examples have tests of their own, in tests/library."""
    text = (ROOT / document).read_text().partition("\n## Worked examples")[0]
    blocks = re.findall(r"(?s)```sh\n(.*?)```", text)
    return [line for block in blocks for line in block.splitlines() if "eggcracker" in line]


def program(path):
    path.write_text("#!/bin/sh\necho ran\n")
    path.chmod(0o755)


@pytest.fixture
def host(lab):
    """All that the examples take for granted."""
    subprocess.run(["make", "-s", "install"], cwd=ROOT, check=True)
    lab.undo.callback(subprocess.run, ["make", "-s", "uninstall"], cwd=ROOT, check=True)
    lab.undo.callback(Path("/usr/bin/eggcracker").unlink, missing_ok=True)  # as the README installs
    for user in ("alice", "svc", "build"):
        subprocess.run(["useradd", user], check=True)
        lab.undo.callback(subprocess.run, ["userdel", user], check=True)
    for folder in ("/opt/llama", "/etc/eggcracker", HERE):
        Path(folder).mkdir(0o755)
        lab.undo.callback(shutil.rmtree, folder)
    program(Path("/opt/llama/llama-server"))
    Path("/srv/m.gguf").write_bytes(samples.gguf())
    lab.undo.callback(Path("/srv/m.gguf").unlink)
    shutil.copy(SCRIPT, HERE)
    program(HERE / "job")
    (HERE / "Makefile").write_text("all:\n\t@echo ran\n")


def victims_of(lab, line):
    if "--pid 4242" in line:
        return [lab.inherit_pid(4242, "ready(); idle()").held]
    if "model.service" in line:
        command = ["sh", "-c", "sleep 120 & exec sleep 120"]
        subprocess.run(["systemd-run", "-qGu", "model", *command], check=True)
        lab.undo.callback(systemctl, "stop", "model")
        return pair_in(lab, "/system.slice/model.service")
    return []


@pytest.mark.parametrize("document", ["README.md", "SPEC.md"])
def test_every_example_works_as_it_is_typed(lab, host, document):
    lines = examples(document)
    assert len(lines) > 5
    for line in lines:
        victims = victims_of(lab, line)
        env = {"PATH": "/usr/local/bin:/usr/bin"}
        process = lab.launch(f"exec {line}", tool=["sh", "-c"], uid=TESTER, env=env, cwd=HERE)
        if " watch " in line:
            assert json.loads(process.stdout.readline())["event"] == "start"
            process.terminate()
        result = lab.result(process)
        assert result.status == 0, (line, result)
        if " run " in line:
            assert result.out == "ran\n" and result.proven("EXITED")
        assert all(each.running() if "--dry-run" in line else each.dead() for each in victims)
