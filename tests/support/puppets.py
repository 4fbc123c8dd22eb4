"""Workloads that take orders line by line, and ways to tell what `watch` has made of them."""

import contextlib
import os
import secrets
import select
import signal
from pathlib import Path

import samples
from lab import LIBC, assert_proven, eventually, state

OBEY = "ready()\nfor line in sys.stdin: exec(line); ready()"


IN_ACCESS = 0x1


# `watch` reads the opens of a process only once it has a runtime. This one matches no model that
# is merely opened.
IDLE_RUNTIME = "load('ollama')"


def puppet(lab, code, *arguments, **options):
    """A workload that runs this code, and then each line that it is sent."""
    return lab.workload(f"{code}\n{OBEY}", *arguments, **options)


def start_workers(lab, count):
    """Each maps 200 libraries, as Python with pandas does, and opens ten files a second."""
    for number in range(200):
        if not (library := lab.dir / f"lib{number}").exists():
            library.write_bytes(samples.elf(["hello"]))
    code = """
        for number in range(200): load(f"lib{number}")
        ready(); signal.alarm(600)
        while True: open("empty").close(); time.sleep(0.1)"""
    return [lab.workload(code) for _ in range(count)]


def send(process, line):
    os.write(process.stdin.fileno(), f"{line}\n".encode())


def do(process, line):
    send(process, line)
    assert os.fsdecode(process.stdout.readline()) == "ready\n", f"it died at: {line}"


def seen_opening(process, folder):
    """Have a puppet with a runtime open a new file, until the observer has read that file."""
    (path := folder / secrets.token_hex(4)).write_bytes(bytes(64))
    path.chmod(0o644)
    with open(LIBC.inotify_init1(os.O_CLOEXEC), "rb") as reads:
        assert LIBC.inotify_add_watch(reads.fileno(), os.fsencode(path), IN_ACCESS) > 0
        line = f"open({str(path)!r}).close()"
        eventually(lambda: do(process, line) or select.select([reads], [], [], 0.1)[0], 10)


def caught_up(lab, process):
    """Wait until the observer has followed the last few opens of a puppet, and has had as long
    again for a look that they call for."""
    for _ in range(3):
        seen_opening(process, lab.dir)


def killed(watcher, process):
    assert_proven(receipt := watcher.receipt())
    assert process.held.dead() and receipt["evidence"]["pid"] == process.pid
    return receipt["evidence"]


def kills_a_load(lab, watcher, model="gguf"):
    """The model is open for an instant, so that no sweep can be what finds it."""
    process = lab.workload(f"load('llama'); ready(); open({str(model)!r}).close(); idle()")
    return killed(watcher, process)


def spared(lab, watcher, *puppets):
    """The supervisor takes reports in order, so none of these is due once a later one has died."""
    for process in puppets:
        caught_up(lab, process)
    kills_a_load(lab, watcher)
    return all(process.held.running() for process in puppets)


def scan(lab, **options):
    return lab.tool("scan", "--user", lab.uid, "--state-dir", "state", **options)


def no_match(result):
    """A scan has seen a runtime, and no model."""
    assert (result.status, result.receipt["result"]) == (5, "INCONCLUSIVE"), result
    return not result.receipt["matches"]


def pause(held):
    held.signal(signal.SIGSTOP)
    eventually(lambda: state(held.pid) == "T")


@contextlib.contextmanager
def paused(held):
    pause(held)
    yield
    held.signal(signal.SIGCONT)


def observer_of(lab, watcher):
    """The supervisor's one child, but during a kill."""
    children = Path(f"/proc/{watcher.process.pid}/task/{watcher.process.pid}/children")
    return lab.hold(int(children.read_text().split()[0]))


def fields(path):
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {key: value.strip() for key, _, value in pairs}


def bytes_read(process):
    return int(fields(f"/proc/{process.pid}/io")["rchar"])
