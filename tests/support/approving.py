"""The approval `chat`, in the lab's own state folder, and its runs."""

import subprocess

from lab import PYTHON

STATE = ["--state-dir", "state"]
SERVER = [PYTHON, "-I", "-S", "server.py"]


def approve(lab, *flags, name="chat", model="gguf", command=SERVER, user=None, **options):
    words = ["approve", name, "--user", user or lab.uid, "--model", model, *STATE, *flags]
    return lab.tool(*words, "--", *command, **options)


def start_run(lab, *flags):
    """Start a run whose command prints "ready". `held` is the command, and `pid` the supervisor."""
    before = lab.leftovers()
    process = lab.launch("run", *STATE, *flags, stdin=subprocess.PIPE, cgroup=lab.work)
    assert process.stdout.readline() == "ready\n", lab.result(process)
    (owned,) = lab.leftovers() - before
    (process.held,) = lab.hold_all(owned / "target")
    return process


def serve(lab, **approval):
    """Approve a command, and start it as approved."""
    assert approve(lab, **approval).status == 0
    return start_run(lab, "--approval", "chat")
