"""Each way to install gives a command that runs the probe in isolated mode, from anywhere."""

import hashlib
import os
import shutil
import subprocess
import sys

import pytest
from lab import PROBE, PYTHON, ROOT, SCRIPT


def check(lab, command):
    receipt = lab.tool(PROBE, tool=[command], cwd="/").proven()
    assert receipt["source_sha256"] == hashlib.sha256(SCRIPT.read_bytes()).hexdigest()
    assert receipt["source_commit"] is None
    show = "tr '\\0' ' ' </proc/$PPID/cmdline"  # of the keeper, which is a fork of the tool
    flags = lab.run("--", "sh", "-c", show, tool=[command]).out.split()[1:3]
    assert flags[0] == "-IS" or flags == ["-I", "-S"]


@pytest.mark.needs("make")
def test_make_install(lab):
    subprocess.run(
        ["make", "-sC", ROOT, "install", f"DESTDIR={lab.dir}", "PREFIX=/opt"], check=True
    )
    check(lab, lab.dir / "opt/bin/eggcracker")


@pytest.mark.packaging
@pytest.mark.needs("git")
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_pip_install(lab, way):
    source, venv = lab.dir / "source", lab.dir / "venv"
    source.mkdir()
    for name in ("eggcracker.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "-q"]
    if way == "wheel":
        subprocess.run([*pip, "wheel", "-w", lab.dir, source], check=True)
        (package,) = lab.dir.glob("*.whl")
    else:
        commit = "git -c user.name=test -c user.email=test@example.org commit -qm Test"
        subprocess.run(f"git init -q && git add . && {commit}", shell=True, cwd=source, check=True)
        package = f"git+file://{source}"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/python", *pip[1:], "install", package], check=True)
    check(lab, venv / "bin/eggcracker")


def test_pips_command_runs_the_source_that_its_receipt_names(lab):
    """Python trusts cached bytecode for as long as the source keeps its size and time."""
    (module := lab.dir / SCRIPT.name).write_text(
        SCRIPT.read_text().replace("test tree", "stale one")
    )
    subprocess.run([PYTHON, "-m", "compileall", "-q", module], check=True)
    compiled = module.stat()
    shutil.copy(SCRIPT, module)
    os.utime(module, ns=(compiled.st_atime_ns, compiled.st_mtime_ns))
    command = [PYTHON, "-c", "import eggcracker; eggcracker._installed_main()"]
    assert lab.tool(PROBE, tool=command).proven()["conclusion"].startswith("The test tree")
