"""The approval `chat`, in the lab's own state folder."""

from lab import PYTHON

STATE = ["--state-dir", "state"]


SERVER = [PYTHON, "-I", "-S", "server.py"]


def approve(lab, *flags, model="gguf", command=SERVER, user=None):
    words = ["approve", "chat", "--user", user or lab.uid, "--model", model, *STATE, *flags]
    return lab.tool(*words, "--", *command)
