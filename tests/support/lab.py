"""A fenced-off place for one test: its own cgroups, folder and uid, and a bystander that must live.

Nothing here uses the product, so deaths are checked and leftovers are removed without it.
"""

import contextlib
import ctypes
import json
import os
import secrets
import select
import shutil
import signal
import struct
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "eggcracker.py"
PYTHON = "/usr/bin/python3"  # unlike a venv's or pyenv's, any user can execute it
TOOL = [PYTHON, "-I", "-S", str(SCRIPT)]
PROBE = "--i-understand-this-kills-a-test-tree"
LIBC = ctypes.CDLL(None, use_errno=True)
SYSTEMD = Path("/run/systemd/system").is_dir() and Path("/proc/1/comm").read_text() == "systemd\n"
GUEST = SYSTEMD and os.uname().nodename == "guest"
SLOW = 4 if GUEST else 1  # waits are longer under emulation

# Every Python workload starts with this, and so ends by itself, as do its forks.
PRELUDE = """
import ctypes, mmap, os, signal, socket, sys, threading, time
signal.alarm(120)
os.register_at_fork(after_in_child=lambda: signal.alarm(120))
def ready(): print("ready", flush=True)
def idle(): time.sleep(120); os._exit(0)
def load(path, prot=mmap.PROT_READ | mmap.PROT_EXEC, kept=[]):
    fd = os.open(path, os.O_RDONLY)
    libc = ctypes.CDLL(None)
    libc.mmap(None, ctypes.c_size_t(os.fstat(fd).st_size), prot, mmap.MAP_PRIVATE, fd, None)
    os.close(fd)
"""


def require(condition, reason):
    """Skip where a test cannot run, except in CI, where that would hide it."""
    if not condition:
        import pytest  # the benchmark uses this module without it

        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def mount_point(controller=None):
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, options, *_ = line.split()
        if kind == "cgroup2" if controller is None else controller in options.split(","):
            return Path(point)
    return None


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds * SLOW
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def python(code, *arguments):
    return [PYTHON, "-I", "-S", "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]


def in_mounts(script):
    """A prefix that runs a command in a mount namespace of its own, after this script."""
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]


def state(pid):
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1].decode()


def threads_in(cgroup):
    found = set()
    for folder, _, _ in os.walk(cgroup):
        with contextlib.suppress(OSError):
            found.update(map(int, Path(folder, "cgroup.threads").read_text().split()))
    return found


def remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not cgroup.exists()


class Held:
    """A process behind the test's own pidfd."""

    def __init__(self, pid):
        self.pid, self.fd = pid, LIBC.syscall(434, pid, 0)
        if self.fd < 0:
            raise ProcessLookupError(pid)

    def dead(self, seconds=0):
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        return bool(poller.poll(seconds * SLOW * 1000))

    def running(self):
        """Alive and not frozen, with no SIGSTOP or SIGKILL delivered or on its way."""
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{self.pid}/status").read_bytes().split(b"\n")
            pending = [int(x.split()[1], 16) for x in lines if x.startswith((b"ShdPnd", b"SigPnd"))]
            doomed = any(mask & (1 << 8 | 1 << 18) for mask in pending)
            frozen = Path(f"/proc/{self.pid}/wchan").read_text() == "do_freezer_trap"
            return not (doomed or frozen) and state(self.pid) != "T" and not self.dead()
        return False

    def signal(self, number):
        LIBC.syscall(424, self.fd, number, None, 0)

    def reach_deadline(self):
        """Make a supervisor's timer fire now, as a short --timeout can beat the command's start.
        False if it has no timer, as when its run is over."""
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{self.pid}/fd"):
                if (copy := LIBC.syscall(438, self.fd, int(number), 0)) >= 0:  # pidfd_getfd
                    error = LIBC.timerfd_settime(copy, 0, struct.pack("4l", 0, 0, 0, 1), None)
                    os.close(copy)
                    if not error:
                        return True
        return False


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def receipt(self):
        """`run` prints it last on standard error, and the others on standard output."""
        last = self.err.rstrip("\n").rpartition("\n")[2]
        return json.loads(last if last.startswith('{"schema"') else self.out)

    def failed(self, status, code):
        """Check a refusal or failure: its status, its code, and one line of cause and fix."""
        assert (self.status, self.receipt["reason_code"]) == (status, code), self
        (line,) = (line for line in self.err.splitlines() if line.startswith("eggcracker: "))
        assert "; " in line
        return self.receipt

    def proven(self, result="TERMINATED", status=0):
        assert self.status == status, self
        assert_proven(self.receipt, result)
        return self.receipt


def assert_proven(receipt, result="TERMINATED"):
    assert receipt["result"] == result, receipt
    assert (receipt["root_populated"], receipt["target_survivors"]) == (0, 0)
    assert receipt["canary_survived"] is True and receipt["cleanup_complete"] is True
    assert receipt["trigger_to_empty_ms"] > 0
    assert len(json.dumps(receipt, indent=2)) < 4096


class Lab:
    def __init__(self):
        name = f"eggtest-{secrets.token_hex(6)}"
        self.uid = 200_000 + secrets.randbelow(10**9)  # has no account, and nothing else running
        self.dir = Path(tempfile.mkdtemp(prefix=name, dir="/tmp"))
        self.dir.chmod(0o755)
        self.cgroup = mount_point() / name
        self.work, self.home = self.cgroup / "work", self.cgroup / "home"
        for cgroup in (self.cgroup, self.work, self.home, self.cgroup / "aside"):
            cgroup.mkdir()
        self.pids = mount_point("pids") and mount_point("pids") / name  # on a hybrid host
        if self.pids:
            self.pids.mkdir()
        self.undo = contextlib.ExitStack()
        self.children, self.held = [], []
        self.earlier = self.scopes()
        aside = self.start(["sleep", "3600"], self.cgroup / "aside", self.uid)
        self.bystander = self.hold(aside.pid)

    def start(self, argv, cgroup=None, uid=None, **options):
        def enter():
            for each in (cgroup or self.work, self.pids):
                if each:
                    (each / "cgroup.procs").write_text("0")
            if uid is not None:
                os.setgroups([])
                os.setgid(uid)
                os.setuid(uid)

        options = {"stdin": subprocess.DEVNULL, "cwd": self.dir, **options}
        options.setdefault("env", {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})
        self.children.append(subprocess.Popen(list(map(str, argv)), preexec_fn=enter, **options))
        return self.children[-1]

    def workload(self, code, *arguments, cgroup=None, uid=None, **options):
        """Start Python code as the lab's user, and wait until it has called ready()."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        uid = self.uid if uid is None else uid
        process = self.start(python(code, *arguments), cgroup, uid, **{**pipes, **options})
        process.held = self.hold(process.pid)
        assert process.stdout.readline() == b"ready\n"
        return process

    def inherit_pid(self, pid, code):
        """Start a workload under a pid that is about to be free. For a private PID namespace."""

        def attempt():
            Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
            if (process := self.workload(code)).pid == pid:
                return process
            process.kill(), process.wait()  # or a kill in progress would take it for an orphan
            return None

        eventually(lambda: not Path(f"/proc/{pid}").exists())
        return eventually(attempt, 5)  # the number is freed a moment after its /proc entry

    def hold(self, pid):
        self.held.append(Held(pid))
        return self.held[-1]

    def hold_all(self, cgroup=None):
        held = []
        for pid in threads_in(cgroup or self.work):
            with contextlib.suppress(ProcessLookupError):  # a thread, or just gone
                held.append(self.hold(pid))
        return held

    def launch(self, *arguments, prefix=(), tool=TOOL, cgroup=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        return self.start([*prefix, *tool, *arguments], cgroup or self.home, **options)

    def result(self, process, text=None):
        out, err = process.communicate(text, timeout=180)
        assert "Traceback" not in (err or ""), err
        return Result(process.returncode, out or "", err or "")

    def tool(self, *arguments, **options):
        return self.result(self.launch(*arguments, **options))

    def run(self, *arguments, **options):
        return self.tool("run", "--user", self.uid, *arguments, **options)

    def running(self, code, *flags, **options):
        """Start Python code under `run`; once it is ready, hold the keeper and the workload."""
        process = self.launch("run", "--user", self.uid, *flags, "--", *python(code), **options)
        assert process.stdout.readline() == "ready\n", self.result(process)
        (process.owned,) = (path for path in self.leftovers() if (path / "target").exists())
        process.tree = self.hold_all(process.owned / "target")
        (process.keeper,) = self.hold_all(process.owned / "keeper")
        assert process.tree and not any(each.dead() for each in process.tree)
        return process

    def public_tool(self):
        """A lone copy that any user can read."""
        return [*TOOL[:-1], shutil.copy(SCRIPT, self.dir)]

    def scopes(self):
        folders = (Path(folder) for folder, _, _ in (os.walk(mount_point()) if SYSTEMD else ()))
        return {folder for folder in folders if folder.name.startswith("eggcracker-")}

    def leftovers(self):
        """Cgroups that the product has made for this lab and not removed."""
        tops = [top for top in (self.cgroup, self.pids) if top]
        folders = (Path(folder) for top in tops for folder, _, _ in os.walk(top))
        made = {folder for folder in folders if folder.name.startswith("eggcracker-")}
        return made | (self.scopes() - self.earlier)

    def tidy(self):
        return not self.leftovers() and not threads_in(self.home)

    def close(self):
        self.undo.close()
        for each in self.held:
            each.signal(signal.SIGKILL)
            os.close(each.fd)
        (self.cgroup / "cgroup.kill").write_text("1")
        for child in self.children:
            child.kill()
            child.wait()
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                pipe.close()
        eventually(lambda: all(remove_cgroup(top) for top in (self.cgroup, self.pids) if top))
        shutil.rmtree(self.dir)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
