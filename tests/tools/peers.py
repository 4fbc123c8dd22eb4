"""The benchmark's comparison with other ways to end the same hard trees: survivors and time.

Every process of a tree holds one pipe open, so its end of file is the moment the last one died.
"""

import contextlib
import secrets
import select
import shutil
import signal
import statistics
import subprocess
import time

from lab import GUEST, Lab, mount_point, python, threads_in

try:
    import psutil
except ImportError:
    psutil = None

TREES = {
    "20 children": "[os.fork() or idle() for _ in range(20)]; ready(); idle()",
    "new sessions": """
        for _ in range(20):
            os.fork() or (os.setsid(), idle())
        time.sleep(0.1); ready(); idle()""",
    "daemon": """
        os.fork() or (os.setsid(), os.fork() and os._exit(0), idle())
        os.wait(); ready(); idle()""",
    "forking": """
        for number in range(300):
            os.fork() or (os.setsid(), number == 50 and ready(), idle())
        idle()""",
}


def start(lab, *argv):
    process = lab.start(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0)
    assert process.stdout.readline() == b"ready\n"
    return process


# Each way starts a tree, and returns its process and the action that ends it.
def eggcracker_run(lab, tree):
    process = start(lab, *lab.public_tool(), "run", "--user", lab.uid, "--", *tree)
    return process, process.terminate


def eggcracker_kill(lab, tree):
    process = start(lab, *tree)
    return process, lambda: lab.launch("kill", "--pid", process.pid)


def timeout(lab, tree):
    process = start(lab, "timeout", "-s", "KILL", "100", *tree)
    return process, lambda: process.send_signal(signal.SIGALRM)  # as its own timer would


def psutil_recursive(lab, tree):
    def end():
        root = psutil.Process(process.pid)
        for each in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()

    process = start(lab, *tree)
    return process, end


def bwrap(lab, tree, *flags):
    process = start(lab, "bwrap", "--bind", "/", "/", "--die-with-parent", *flags, *tree)
    return process, process.kill


def systemctl(lab, tree):
    unit = f"eggtest-{secrets.token_hex(4)}.scope"
    process = start(lab, "systemd-run", "-qG", "--scope", "--unit", unit, *tree)
    return process, lambda: lab.start(["systemctl", "kill", "-sKILL", unit], lab.home)


def measure(way, code):
    with Lab() as lab:
        process, end = way(lab, python(code))
        cgroups = [lab.work, *(each / "target" for each in lab.leftovers())]
        cgroups += mount_point().glob("system.slice/eggtest-*.scope")
        begun = time.monotonic()
        end()
        gone = select.select([process.stdout], [], [], 20 if GUEST else 2)[0]
        elapsed = (time.monotonic() - begun) * 1000
        time.sleep(2 if GUEST else 0.3)
        survivors = set().union(*map(threads_in, cgroups))
        assert bool(gone) != bool(survivors), survivors
        return len(survivors), elapsed


def compare(_):
    ways = {"eggcracker run": eggcracker_run, "eggcracker kill --pid": eggcracker_kill}
    ways["timeout -s KILL"] = timeout
    if psutil:
        ways["psutil, recursive"] = psutil_recursive
    if shutil.which("bwrap"):
        ways["bwrap --die-with-parent"] = bwrap
        ways["  with --unshare-pid"] = lambda lab, tree: bwrap(lab, tree, "--unshare-pid")
    if GUEST:
        ways["systemctl kill"] = systemctl
    print(f"{'':<25}" + "".join(f"{name:>16}" for name in TREES))
    for name, way in ways.items():
        cells = []
        for code in TREES.values():
            survivors, times = zip(*(measure(way, code) for _ in range(1 if GUEST else 3)))
            cells.append(
                f"{max(survivors)} survive"
                if any(survivors)
                else f"{statistics.median(times):.0f} ms"
            )
        print(f"{name:<25}" + "".join(f"{cell:>16}" for cell in cells), flush=True)
