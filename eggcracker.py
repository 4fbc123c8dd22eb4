#!/usr/bin/python3 -IS
"""Eggcracker: a Linux kill switch that sits outside the workload. MIT licence; see SPEC.md.

The commands, and how widely each one kills:
  preflight      kills nothing. The probe kills a parent and a child that it has started itself.
  kill --pid     kills a process, its descendants, and all in any session that one of them leads.
  kill --cgroup  kills all in and below a cgroup.
  run            starts a command, by default as the sudo caller or else nobody. It kills what is
                 left of it at its exit, a deadline, a signal or its first packet for the outside.
  scan           kills nothing. It lists the processes that have an AI model and a runtime for it.
  watch          is a daemon that picks its own targets. It kills each such process of the given
                 users that is not approved, its ancestors of the same user that have its runtime
                 or are Ollama above llama.cpp, and all their descendants. If `run` started that
                 process, it kills the whole run.
  approve        kills nothing, nor does `approvals`. They write and list what `watch` is to spare.
  revoke         deletes an approval, and kills the runs that it covered.

The supervisor, which is the process that you start, holds its target by pidfds and gathers it in
one cgroup, unless it can kill a named cgroup where it is. It writes cgroup.kill, and the kernel
must say "populated 0" within five seconds. A target that is still exiting gets a minute, except
from `watch`. Then the keeper must answer. That is a child which stands beside the target as a
canary, and which kills what is in our cgroup if the supervisor dies.
Only the kernel's "no such" errors mean "gone".
A success does not prove that no process left the target earlier, that no manager will restart it,
that remote or GPU work has ended, or that a job asked nothing of a server through a Unix socket.

Each part uses only those above it, so you can stop reading at a banner. Every signal, move and
cgroup.kill is in parts 1 and 2. This is all that root does, part by part:

1 Prove
  Reads /proc, cgroups, /run, the accounts, this file, and the pyproject.toml and .git beside it.
  Makes and removes a cgroup, eggcracker-RANDOM.scope. Under systemd it executes busctl for that,
  and to set or lift a run's deadline. Moves its own children into that cgroup, and the keeper out.
  Writes cgroup.kill, and signals what it holds. Preflight opens an empty fanotify group.
2 Capture
  Moves the target into that cgroup, and moves out again a stranger that got a target's pid just
  then. Writes cgroup.freeze there, and copies the attributes of approved runs to it.
  Signals the target, and writes a named cgroup's own cgroup.kill. Signals a run for its grace.
  Removes the cgroups of a run whose keeper it kills. For --tasks, makes a second cgroup in v1,
  moves the job into it, and removes it. Creates the --journal file.
  Raises its own priority and descriptor limit. Sends itself SIGINT after a Ctrl-C.
3 Run
  Executes the job, with its user's groups and no capabilities. Writes pids.max for it, and the
  cgroup.subtree_control above that.
  Makes the job's namespaces, with their host name, addresses, routes, ping sysctl and TUN device.
  Reads /etc/hosts and the job's packets, and answers a reverse lookup of the job's own address.
  Opens /dev/null, /dev/tty or sudo's terminal for the job. Widens the mode of the job's pipes,
  permanently. Makes the sudo caller the owner of the job's terminal. Puts back that owner, the
  terminal's settings and the streams' blocking mode, unless it gets SIGKILL.
4 File formats
  Reads the files that parts 5 and 6 name.
5 Approvals
  Reads and hashes the program, its interpreter and the files that a command or --model names, and
  lists such folders. Creates, locks and deletes approvals, and makes their folder.
  Sets the attribute trusted.eggcracker on the cgroup of an approved run.
6 Observer, which is a child that keeps all of root's powers
  Reads, and may hash, the files that the watched users' processes map, open or name. Opens mount
  points, and lists the layers of overlays and the folders that vLLM names.
  Hears of all opens on each mounted filesystem that fanotify can mark. On FUSE, NFS and others with
  no file handles, the kernel opens every user's files again for that. btrfs is mounted once more
  for a moment, attached to nothing.
7 Scan and watch
  Opens the fanotify groups, and writes to systemd's notify socket.
8 Command line
  Opens its own terminal again, and enlarges a full pipe. As pip's command, executes Python.
"""

# ==== 1 Prove: the probe, the kill and its receipt, the keeper, and preflight =====================

import sys

if sys.hexversion < 0x03090000:  # The file keeps to the syntax of 3.6, so that this is reached.
    print("eggcracker: this Python is too old; use Python 3.9 or later", file=sys.stderr)
    sys.exit(3)

import atexit
import ctypes
import errno
import gc
import hashlib
import itertools
import json
import os
import pwd
import re
import select
import signal
import socket
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple, Optional, TypeVar, Union

__version__ = "1.4.0"
__all__ = ["Refused", "Unproven", "preflight", "probe"]
_Json = dict[str, Any]
_T = TypeVar("_T")


def probe() -> _Json:
    """Start a harmless parent and child, kill them as any target is killed, and prove it."""
    caveat = "this does not show that any real workload is contained"
    with _Attempt("probe", "probe", "The test tree", caveat) as attempt:
        host = attempt.check_host()
        parent, channel = _spawn(attempt.cleanup, _test_tree_main)
        keeper = _Keeper(attempt, host)
        cgroup = keeper.make_cgroup(parent)
        channel.send(b"go")
        child = _Process(attempt.cleanup, _receive_json(channel))
        if cgroup.members().pids != {parent.pid, child.pid}:
            raise Refused("the test tree is not in its cgroup; try again", "admission")
        _refuse_if_interrupted()
        _kill(attempt, keeper, cgroup, [parent, child])
    return attempt.receipt()


def _kill(
    attempt: "_Attempt",
    keeper: "_Keeper",
    cgroup: "_Cgroup",
    held: Collection["_Process"],
    began: Optional[float] = None,
    ended_by_itself: bool = False,
    list_escaped: Callable[[], set[int]] = lambda: set(),
) -> None:
    """Count, stop, kill and judge a cgroup and the held processes. Every kill ends here.
    A capture gives the time at which it `began`. A run says whether its command has ended and left
    nothing, and gives a function that lists its processes in other cgroups."""

    def kill() -> None:
        cgroup.kill()  # Before Linux 6.14 a fork can outrun this write, so it is repeated.
        for process in held:  # The write can also miss a process whose main thread has exited.
            process.signal(signal.SIGKILL)

    def list_living() -> set[int]:
        return {process.pid for process in held if not process.is_dead()} or list_escaped()

    attempt.begin_acting()
    try:
        members = cgroup.members()
        attempt.note_members(members)
        attempt.note_target_pids(members.pids)
    finally:  # If the count fails, so does the attempt, but the target is still killed.
        began = began or monotonic()
        for process in held:  # In a frozen cgroup this signal stays pending, so no parent sees it.
            process.signal(signal.SIGSTOP)
        kill()
        # `watch` does not wait for a slow exit, since other loads would go unkilled meanwhile.
        limit = monotonic() + (_STEP_SECONDS if attempt.mode == "watch" else _EXIT_SECONDS)
        empty = _wait_for_exit(keeper, limit, cgroup.is_empty, cgroup.cpu_time, kill)
    milliseconds = round((monotonic() - began) * 1000, 3)
    # A process may be dying in another cgroup, as when another eggcracker has moved it there.
    all_dead = empty and _wait_for_exit(
        keeper, limit, lambda: not list_living(), lambda: _cpu_time_of_exiting(list_living())
    )
    left = cgroup.members()
    survivors = left.pids if all_dead else left.pids | list_living()
    if survivors:
        attempt.note(pids=sorted(survivors)[:_MAX_PIDS])
    proof = _Proof(
        primitive="pidfd-stop+cgroup.kill" if held else "cgroup.kill",
        root_populated=int(not empty),
        target_survivors=len(survivors),
        descendant_cgroups_checked=left.cgroups_below,
        trigger_to_empty_ms=milliseconds if empty else None,
        canary_survived=keeper.answers(),
    )
    attempt.note(**proof._asdict())
    attempt.result = _judge(proof, ended_by_itself, attempt.caveat)


def _judge(proof: "_Proof", ended_by_itself: bool, caveat: str) -> "_Result":
    """The only place where a kill becomes a success. Anything less raises Unproven."""
    if proof.root_populated or proof.target_survivors:
        reason = "processes are stuck in the kernel, or have left the cgroup; look at `pids`"
        raise Unproven(reason, "survivors")
    if not proof.canary_survived:
        raise Unproven("the keeper did not answer; find out what hit it", "canary_lost")
    meaning = f"is gone: its cgroup read populated 0 and the canary answered; {caveat}"
    return _Result("EXITED" if ended_by_itself else "TERMINATED", meaning)


class _Proof(NamedTuple):
    """What was observed after a kill, under the receipt's keys."""

    primitive: str
    root_populated: int
    target_survivors: int
    descendant_cgroups_checked: int
    trigger_to_empty_ms: Optional[float]
    canary_survived: bool


def _wait_for_exit(
    keeper: "_Keeper",
    limit: float,
    is_over: Callable[[], bool],
    cpu_time: Callable[[], int],
    kill_again: Callable[[], None] = lambda: None,
) -> bool:
    """A killed process frees its memory before it is gone, and a large one takes many seconds over
    that. So we give up only once its CPU time has stood still for five seconds, or at the limit."""
    used, last_progress = None, monotonic()
    while not _wait_until(is_over, _ROUND_SECONDS):
        kill_again()
        keeper.cancel_deadline()
        before, used = used, cpu_time()
        if used != before:
            last_progress = monotonic()
        if monotonic() > min(last_progress + _STEP_SECONDS, limit):
            return False
    return True


def _test_tree_main(channel: socket.socket) -> None:
    """The probe's parent and child. Both end by themselves on a hang-up or after a minute."""
    if _is_root():
        _set_user(_NOBODY, [_NOBODY])
    channel.settimeout(60)
    if channel.recv(16) == b"go":
        if os.fork() == 0:
            _send_json(channel, os.getpid())
        channel.recv(16)


_IS_COMMAND = __name__ == "__main__"  # This is false when a program imports the file.
_STEP_SECONDS = 5.0  # The kernel, systemd or a child gets this long for any one step.
_EXIT_SECONDS = 60.0  # A killed target that is still exiting gets this long.
_ROUND_SECONDS = 0.25  # A kill is repeated this often.
_MAX_PIDS = 100  # A receipt lists no more than this many.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NOBODY = 65534
_UNLIMITED = 2**64 - 1  # systemd reads this as infinity.
# The command takes these signals itself. A library leaves them to the program that has imported it.
_INTERRUPTS: set[int] = set()
if _IS_COMMAND:
    _INTERRUPTS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_LIBC = ctypes.CDLL(None, use_errno=True)

# Some builds of Python lack these two calls, so we make them by number.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_CAPABILITIES = {
    "CAP_DAC_OVERRIDE": 1,
    "CAP_DAC_READ_SEARCH": 2,
    "CAP_FOWNER": 3,
    "CAP_SETGID": 6,
    "CAP_SETUID": 7,
    "CAP_NET_ADMIN": 12,
    "CAP_SYS_PTRACE": 19,
    "CAP_SYS_ADMIN": 21,
    "CAP_CHECKPOINT_RESTORE": 40,
}
_FAN_REPORT_PIDFD = 0x80
_PF_EXITING = 0x4
_O_PATH = 0o10000000  # Some builds of Python lack this constant.

# ---- An attempt, and its receipt ----


class _Failure(Exception):
    def __init__(self, reason: str, code: str = "system_error", **more: object) -> None:
        super().__init__(_short_text(reason, 750))
        self._code = code
        self.receipt: _Json = {**more, "reason_code": code, "reason": str(self)}
        self.receipt.setdefault("result", type(self).__name__.upper())


class Refused(_Failure):
    """No process of the target was signalled or moved, and no command was started."""


class Unproven(_Failure):
    """It acted, and something may be alive or left behind."""


class _Result(NamedTuple):
    """A receipt's `result`, and what it says of the target."""

    name: str
    meaning: str  # This follows the name of the target in the receipt's conclusion.


_DRY_RUN = _Result("DRY_RUN", "would be killed; nothing was touched")
_REFUSED = _Result("REFUSED", "was not touched; nothing is proven")
_UNPROVEN = _Result("UNPROVEN", "may be alive or have left something behind; nothing is proven")


class _Attempt:
    """One attempt, as a `with` block. Leaving the block cleans up, and then raises Refused or
    Unproven unless every step succeeded."""

    def __init__(self, mode: str, trigger: Optional[str], subject: str, caveat: str) -> None:
        self.cleanup = ExitStack()
        self.has_acted = False
        self.result = _REFUSED
        self.mode = mode
        self.subject = _short_text(subject)
        self.caveat = caveat  # This says what a success does not show.
        self.cgroups: list[str] = []  # The target is in these, or is to be moved to them.
        self.shared_authority: Optional[str] = None
        self.write_to_journal: Callable[[_Json], None] = lambda receipt: None
        self.notes: _Json = {"schema": "eggcracker.receipt.v1", "mode": mode, "time": _utc_now()}
        self.note(source_sha256=None, source_commit=None, trigger=trigger, target_processes=None)
        self.note(authority=None, authority_reason=None, **dict.fromkeys(_Proof._fields))
        self.note_target_pids(None)

    def note(self, **facts: object) -> None:
        """Notes go in the receipt, and decide nothing."""
        self.notes.update(facts)

    def note_target_pids(self, pids: Optional[Iterable[int]]) -> None:
        if self.mode in ("kill", "watch"):
            self.note(target_pids=None if pids is None else sorted(pids)[:_MAX_PIDS])

    def check_host(self) -> "_Host":
        """Every command that acts starts here, with preflight's required checks."""
        self.note(**_source_identity())
        if _source_identity()["source_sha256"] is None:
            raise Refused("a receipt must name its source; run the script from a file")
        _require_passed(map(_run_check, _REQUIRED_CHECKS))
        return _find_host()

    def begin_acting(self) -> None:
        """From here on a failure is no refusal, and only _judge can make it a success."""
        self.has_acted = True
        self.result = _UNPROVEN

    def note_members(self, members: "_Members") -> None:
        """Note the size of a target, and whether this or an earlier look has shown it a way out."""
        try:
            reason = self.shared_authority or _find_shared_authority(members.threads, self.cgroups)
        except OSError:
            reason = "the workload's powers could not be read"
        self.shared_authority = reason
        self.note(target_processes=len(members.pids), authority_reason=reason)
        self.note(authority="shared" if reason else "outside")

    def receipt(self) -> _Json:
        conclusion = f"{self.subject} {self.result.meaning}."
        return {**self.notes, "result": self.result.name, "conclusion": conclusion}

    def to_failure(self, error: BaseException) -> _Failure:
        """Whatever was raised, it becomes a refusal only if nothing had been done."""
        reason, code = _reason_and_code(error)
        kind = Unproven if self.has_acted else Refused
        self.result = _UNPROVEN if self.has_acted else _REFUSED
        failure = kind(reason, code, **self.receipt())
        # The probe's receipt may be published, and a mistyped command may be a secret.
        if self.mode == "probe" or code == "not_found":
            failure.receipt.update(reason=None, pids=None)
        return failure

    def __enter__(self) -> "_Attempt":
        return self

    def __exit__(self, _kind: object, error: Optional[BaseException], _trace: object) -> None:
        self.note(cleanup_complete=False)
        try:
            self.cleanup.close()
            self.note(cleanup_complete=True)
        except Exception as later:
            error = error or later
        try:
            self.write_to_journal(self.to_failure(error).receipt if error else self.receipt())
        except Exception as later:
            error = error or later
        if isinstance(error, Exception):  # A KeyboardInterrupt is passed on unchanged.
            raise self.to_failure(error) from error


def _utc_now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _reason_and_code(error: BaseException) -> tuple[str, str]:
    """The reason and the reason code for any error."""
    number = getattr(error, "errno", None)
    if isinstance(error, _Failure):
        return str(error), error._code
    if isinstance(error, (TypeError, ValueError)):
        return f"{error}; check the arguments", "bad_value"
    if isinstance(error, PermissionError):
        advice = _privilege_advice("use sudo, on a host that passes --preflight-only")
        return f"{error}; {advice}", "privilege"
    if number == errno.ENODEV:
        return "the cgroup was removed before the proof; check by hand", "cgroup_vanished"
    if number == errno.EAGAIN:  # fork and the mkdir of a cgroup give this at their limits.
        limits = "the limit on tasks, cgroup.max.depth or cgroup.max.descendants"
        return f"no room for a process or a cgroup: {error}; raise {limits}", "system_error"
    if number in _OUT_OF_DESCRIPTORS:
        return "too many open files; raise the limit on descriptors (ulimit -n)", "system_error"
    return f"{type(error).__name__}: {error}; see what --preflight-only says", "system_error"


def _privilege_advice(otherwise: str) -> str:
    """What to do about a denied call. Root is told which capabilities it lacks, if any."""
    with suppress(OSError):
        missing = _missing_capabilities(*_CAPABILITIES)
        if missing and _is_root():
            return f"root lacks {missing} here, so grant what is needed"
    return otherwise


def _missing_capabilities(*names: str) -> str:
    effective = int(_status_field(os.getpid(), "CapEff"), 16)
    return ", ".join(name for name in names if not effective & (1 << _CAPABILITIES[name]))


def _short_text(value: object, ends: int = 150) -> str:
    """One line of ASCII, whatever a workload has named its files. Of a long text, only this many
    characters at each end are kept."""
    text = re.sub(r"[^ -~]", "?", str(value))
    return re.sub(rf"^(.{{{ends}}}).+(.{{{ends}}})$", r"\1...\2", text)


def _refuse_if_interrupted() -> None:
    """The command blocks its signals, and calls this at the last moment at which it can refuse."""
    if signal.sigpending() & _INTERRUPTS:
        raise Refused("a signal arrived before anything was done; try again", "interrupted")


def _find_shared_authority(threads: Iterable[int], cgroups: Iterable[str]) -> Optional[str]:
    """Say how these threads could have left these cgroups, if they could. Each thread has
    credentials of its own."""
    # A move takes write access to cgroup.procs in a common ancestor of both ends.
    paths = [path for cgroup in cgroups for path in _files_above(cgroup, "cgroup.procs")]
    procs_files = list(map(os.stat, paths))
    credentials = set()
    for thread in _time_limited(1, threads):
        with suppress(ProcessLookupError):
            status = _read_proc(thread, "status")
            credentials.add(tuple(re.findall(r"\n(?:Uid|Gid|Groups|CapPrm):(.*)", status)))
    for users, group, groups, capabilities in credentials:
        uids = set(map(int, users.split()))
        gids = set(map(int, f"{group} {groups}".split()))
        if uids & {0, os.geteuid()}:
            return "the workload ran as root, or as the supervisor's user"
        if int(capabilities, 16):
            return "the workload had capabilities"
        for procs in procs_files:
            by_group = procs.st_gid in gids and procs.st_mode & stat.S_IWGRP
            if procs.st_uid in uids or by_group or procs.st_mode & stat.S_IWOTH:
                return "the workload's user could move processes to a cgroup above"
        if not all(_is_gone(f"/run/user/{uid}/systemd/private") for uid in uids):
            return "the workload's user has a systemd manager, which can move or start processes"
    return None


@cache  # A watch goes on running this code after its file is replaced.
def _source_identity() -> _Json:
    """The SHA-256 of this file, and the commit that it is from."""
    digest = None
    with suppress(FileNotFoundError):  # There is no file if the script was piped into Python.
        loader = __spec__ and __spec__.loader
        if loader and hasattr(loader, "get_data"):  # It was imported, perhaps from a zip archive.
            source = loader.get_data(__file__)
        else:
            source = os.fsencode(_read(__file__))
        digest = hashlib.sha256(source).hexdigest()
    return {"source_sha256": digest, "source_commit": _git_commit(os.path.dirname(__file__) or ".")}


def _git_commit(folder: str) -> Optional[str]:
    """HEAD, if this folder is a clone of this project. Root does not run git to find out."""

    def start_of(name: str) -> str:
        with suppress(OSError, ValueError):  # In /tmp, anyone may have made it a link to a device.
            return os.fsdecode(_examine(f"{folder}/{name}", lambda fd: os.read(fd, 1 << 20)) or b"")
        return ""

    if '\nname = "eggcracker"\n' not in start_of("pyproject.toml"):
        return None
    head = start_of(".git/HEAD").removeprefix("ref:").strip()
    text = "\n".join([head, start_of(f".git/{head}"), start_of(".git/packed-refs")])
    found = re.search(rf"(?m)^([0-9a-f]{{40,64}})(?: {re.escape(head)})?$", text)
    return found[1] if found else None


# ---- Small kernel calls ----


def _libc(function: str, *arguments: Any) -> int:
    result: int = getattr(_LIBC, function)(*arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), function)
    return result


@contextmanager
def _suppress_errno(*numbers: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in numbers:
            raise


def _is_root() -> bool:
    return os.geteuid() == 0


def _close_later(cleanup: ExitStack, fd: int) -> int:
    cleanup.callback(os.close, fd)
    return fd


def _open(cleanup: ExitStack, path: str, flags: int = os.O_RDONLY) -> int:
    return _close_later(cleanup, os.open(path, flags))


def _read(path: str) -> str:
    # Python's open() would double the system calls of a large capture.
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(fd, 1 << 16), b"")))
    finally:
        os.close(fd)


def _examine(path: str, parse: Callable[[int], _T], flags: int = 0) -> Optional[_T]:
    """Give `parse` a descriptor of the file, if it is a regular one. To open a FIFO or a device can
    have effects, so we first look at it through O_PATH, which does not."""
    with ExitStack() as cleanup:
        fd = _open(cleanup, path, _O_PATH)
        info = os.fstat(fd)
        # To read in /proc or /sys can consume something. Their files claim no size, or one page.
        is_virtual = (info.st_size, info.st_blocks) == (os.sysconf("SC_PAGE_SIZE"), 0)
        if is_virtual or not info.st_size or not stat.S_ISREG(info.st_mode):
            return None
        return parse(_open(cleanup, f"/proc/self/fd/{fd}", os.O_NONBLOCK | flags))


def _write(path: str, value: object) -> None:
    with ExitStack() as cleanup:
        os.write(_open(cleanup, path, os.O_WRONLY), str(value).encode())


def _is_gone(path: str) -> bool:
    """Only ENOENT shows that it is gone. Any other error is raised."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return True
    return False


def _poll(events: Mapping[int, int], seconds: float) -> set[int]:
    """The descriptors that have their event, or an error, within this time. A negative time means
    no limit."""
    poller = select.poll()
    for fd, event in events.items():
        poller.register(fd, event)
    return {fd for fd, _ in poller.poll(seconds * 1000)}


def _readable(fds: Iterable[int], seconds: float = 0) -> set[int]:
    return _poll(dict.fromkeys(fds, select.POLLIN), seconds)


def _wait_until(condition: Callable[[], object], seconds: float = _STEP_SECONDS) -> bool:
    """Say whether the condition came true in time. We poll, because the kernel's notifications of
    cgroup events come at least 10 ms apart."""
    start = monotonic()
    while not condition():
        elapsed = monotonic() - start
        if elapsed > seconds:
            return False
        time.sleep(min(0.0001 + elapsed / 20, 0.02))
    return True


def _time_limited(seconds: float, items: Iterable[_T]) -> Iterator[_T]:
    """Yield the items, but fail if that takes too long, since a kill may be waiting for them."""
    deadline = monotonic() + seconds
    for item in items:
        if monotonic() > deadline:
            raise TimeoutError("there is too much to list")
        yield item


# ---- Processes ----


class _Process:
    """A process held by a pidfd, which unlike a pid can never come to mean another."""

    def __init__(self, cleanup: ExitStack, pid: int) -> None:
        self.pid = pid
        self.fd = _close_later(cleanup, _libc("syscall", _SYS_PIDFD_OPEN, pid, 0))

    def signal(self, number: int) -> bool:
        """Send a signal, and say whether the process was still there, if only as a zombie."""
        try:
            _libc("syscall", _SYS_PIDFD_SEND_SIGNAL, self.fd, number, None, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            # AppArmor can deny root a signal, but neither a move nor cgroup.kill.
            if not _is_root():
                raise
        return True

    def owns_pid(self) -> bool:
        """Until it is reaped, its pid cannot go to another. Signal 0 asks, and sends nothing."""
        return self.signal(0)

    def exited(self) -> bool:
        return bool(_readable([self.fd]))

    def is_dead(self) -> bool:
        """Whether SIGKILL has done its work. Part 2 overrides this, to allow for a debugger."""
        return self.exited()


def _read_proc(pid: int, file: str) -> str:
    """A process's file in /proc. ProcessLookupError says that this very process is gone."""
    try:
        return _read(f"/proc/{pid}/{file}")
    except FileNotFoundError:
        raise ProcessLookupError(f"process {pid} has ended") from None


class _Stat(NamedTuple):
    """Some fields of /proc/PID/stat. Times are in clock ticks."""

    state: str
    parent: int
    group: int
    terminal: int  # This is the device number of its controlling terminal.
    foreground: int  # This process group is in the foreground of that terminal.
    flags: int
    system_time: int
    started: int  # This is counted from the boot.
    stack: int  # This is the address at which its stack begins.


def _stat(pid: int) -> _Stat:
    # The process's name, in brackets, may hold any byte.
    after_name = _read_proc(pid, "stat").rpartition(") ")[2]
    state, parent, group, _, terminal, foreground, flags, *rest = after_name.split()
    numbers = parent, group, terminal, foreground, flags, rest[5], rest[12], rest[18]
    return _Stat(state, *map(int, numbers))


def _cpu_time_of_exiting(pids: Iterable[int]) -> int:
    total = 0
    for pid in pids:
        with suppress(ProcessLookupError):
            entry = _stat(pid)
            if entry.flags & _PF_EXITING:
                total += entry.system_time
    return total


def _status_field(pid: int, key: str) -> str:
    return _read_proc(pid, "status").split(f"\n{key}:")[1].partition("\n")[0].strip()


def _process_of(thread: int) -> int:
    return int(_status_field(thread, "Tgid"))


def _cgroup_of(thread: int, controller: str = "") -> str:
    """A thread's cgroup, below its hierarchy's mount point. The root's name is empty."""
    # A row is id:controllers:name, and that of cgroup2 has no controllers.
    row = rf"(?m)^\d+:(?:\w+,)*{controller}(?:,\w+)*:(.*?)/?$"
    name: str = re.findall(row, _read_proc(thread, "cgroup"))[0]
    return name


def _set_user(uid: int, groups: list[int]) -> None:
    os.setgroups(groups)
    os.setgid(groups[0])
    os.setuid(uid)  # For root, these calls set the real, effective and saved ids.


_ChildMain = Callable[[socket.socket], None]


def _spawn(cleanup: ExitStack, child_main: _ChildMain, *fds: int) -> tuple[_Process, socket.socket]:
    """Fork a child that has its own session, every signal blocked, and only these descriptors and a
    channel to us. `cleanup` kills it, and then reaps it."""

    def detached(channel: socket.socket) -> None:
        gc.freeze()  # The finalizers of a host program must not run in its child too.
        os.setsid()
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {channel.fileno(), *fds}:
            # Errors are ignored, since the listing's own descriptor is closed already.
            _LIBC.close(fd)
        _send_json(channel, "ready")
        child_main(channel)

    channel, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    cleanup.enter_context(channel).settimeout(_STEP_SECONDS)
    with child_end, ExitStack() as unblock:
        # A host program's after-fork hook may start a thread, which must inherit this mask too.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        unblock.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        pid = _fork(detached, child_end)
    # waitpid gives 0 while the child lives, and -1 if a host program has reaped it.
    cleanup.callback(_wait_until, lambda: _LIBC.waitpid(pid, None, os.WNOHANG), 1)
    # The hang-up ends the child even if we then fail to get its pidfd.
    cleanup.callback(channel.close)
    process = _Process(cleanup, pid)
    cleanup.callback(process.signal, signal.SIGKILL)
    _receive_json(channel)
    return process, channel


def _fork(child_main: _ChildMain, channel: socket.socket) -> int:
    """The child never returns. If it fails, its last message says why."""
    pid = os.fork()
    if pid == 0:
        try:
            child_main(channel)
        except Exception as error:
            _send_json(channel, {"failure": _reason_and_code(error)})
        finally:
            os._exit(125)
    return pid


def _send_json(channel: socket.socket, message: object) -> None:
    channel.send(json.dumps(message).encode())


def _receive_json(channel: socket.socket, failure: type[_Failure] = Refused) -> Any:
    """The next message from a child. Its failure, or its end, is raised."""
    text = channel.recv(1 << 17)
    if not text:
        raise Unproven("a child of this tool has ended; find out what hit it")
    message = json.loads(text)
    if isinstance(message, dict):
        raise failure(*message["failure"])
    return message


# ---- Cgroups ----


class _Members(NamedTuple):
    pids: set[int]
    threads: set[int]
    cgroups_below: int = 0


class _Cgroup:
    """A cgroup held by descriptors, since a manager may put a new one at the same path."""

    def __init__(self, cleanup: ExitStack, directory: str) -> None:
        self.directory = directory
        self.path = f"/proc/self/fd/{_open(cleanup, directory, os.O_DIRECTORY | os.O_NOFOLLOW)}"
        self.kill_fd = _open(cleanup, f"{self.path}/cgroup.kill", os.O_WRONLY)
        self.events_fd = _open(cleanup, f"{self.path}/cgroup.events")

    def kill(self) -> None:
        os.write(self.kill_fd, b"1")

    def is_empty(self) -> bool:
        """Raises ENODEV if the cgroup has vanished, since that is not "populated 0"."""
        return b"populated 0" in os.pread(self.events_fd, 256, 0)

    def cpu_time(self) -> int:
        """cpu.stat begins with usage_usec, whether or not the cpu controller is on."""
        return int(_read(f"{self.path}/cpu.stat").split()[1])

    def members(self) -> _Members:
        """The processes here and below. Unlike "populated", lists can miss a task that moves."""
        folders = list(_time_limited(_STEP_SECONDS, _walk_cgroups(self.path)))
        threads = _read_ids(folders, "cgroup.threads")
        # cgroup.procs keeps a dead main thread where it died, though its process has been moved.
        # So trust it where the main thread is here too, and find the rest by their threads.
        pids = _read_ids(folders, "cgroup.procs") & threads
        for thread in _time_limited(_STEP_SECONDS, threads - pids):
            with suppress(ProcessLookupError):
                pids.add(_process_of(thread))
        return _Members(pids, threads, len(folders) - 1)


def _make_cgroup(directory: str) -> None:
    os.mkdir(directory, 0o755)
    os.chmod(directory, 0o755)  # Whatever our umask is, a job can read its own limits and usage.


def _move(pid: int, directory: str) -> None:
    """Move a process, or with 0 the caller. The kernel takes a bare pid, which is safe for a child
    that we have not reaped."""
    _write(f"{directory}/cgroup.procs", pid)


def _read_ids(folders: Iterable[str], file: str) -> set[int]:
    """The ids that these cgroups list in this file. A removed cgroup lists nothing, and a threaded
    one lists no processes."""
    found: set[int] = set()
    for folder in folders:
        with _suppress_errno(errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP):
            found.update(map(int, _read(f"{folder}/{file}").split()))
    return found


def _walk_cgroups(top: str, wanted: Callable[[str], bool] = lambda _: True) -> Iterator[str]:
    """A cgroup and those below it, shallowest first. A path longer than PATH_MAX is an error."""
    folders = [top]
    for folder in filter(wanted, folders):
        yield folder
        with suppress(FileNotFoundError), os.scandir(folder) as entries:
            folders += [entry.path for entry in entries if entry.is_dir()]


def _files_above(directory: str, file: str) -> list[str]:
    """The paths of this file in those cgroups above this one that have it."""
    paths = [f"{directory[: slash.start()]}/{file}" for slash in re.finditer("/", directory)]
    return [path for path in paths if not _is_gone(path)]


# ---- The keeper, and the cgroup that we own ----


class _Host(NamedTuple):
    """Where this host lets us make a cgroup."""

    mount: str  # This is where cgroup2 is mounted.
    bus: Optional[str]  # This leads to the systemd that is to make our cgroup, unless we do.
    parent: str  # Our cgroup goes below the cgroup of this name.


class _OwnedCgroup(NamedTuple):
    """A cgroup that was made for one attempt. It has the two leaves `keeper` and `target`."""

    directory: str
    is_scope: bool  # systemd must remove a scope itself, or it may keep the unit.


def _keeper_main(host: _Host, unit: str, supervisor: int, channel: socket.socket) -> None:
    """The keeper answers as the canary, and by staying in its leaf it stops systemd from deleting
    the scope. When the supervisor hangs up or dies, it empties and removes the owned cgroup."""
    with suppress(OSError):  # Any failure here counts as a hang-up.
        # `supervisor` is a pidfd, since a fork of a host program may hold the channel open.
        while supervisor not in _readable([channel.fileno(), supervisor], -1) and channel.recv(16):
            channel.send(b"alive")
    owned = _locate_owned(host, os.getpid(), unit)

    def kill_and_remove_target() -> bool:
        with suppress(OSError):
            _write(f"{owned.directory}/target/cgroup.kill", 1)
        return _remove_cgroup(f"{owned.directory}/target")

    _wait_until(kill_and_remove_target, inf)
    if not owned.is_scope and not _remove_cgroup(owned.directory):
        _move(0, os.path.dirname(owned.directory))  # It is still there because we are in it.
        _wait_until(lambda: _remove_cgroup(owned.directory))


_KeeperMain = Callable[[_Host, str, int, socket.socket], None]


class _Keeper:
    """Starts the keeper, and is the supervisor's side of it."""

    def __init__(
        self, attempt: _Attempt, host: _Host, main: _KeeperMain = _keeper_main, *fds: int
    ) -> None:
        self.attempt = attempt
        self.host = host
        self.unit = f"eggcracker-{os.urandom(8).hex()}.scope"
        self.has_deadline = False
        supervisor = _Process(attempt.cleanup, os.getpid()).fd
        child_main = partial(main, host, self.unit, supervisor)
        self.process, self.channel = _spawn(attempt.cleanup, child_main, supervisor, *fds)

    def answers(self) -> bool:
        try:
            self.channel.send(b"ping")
            return self.channel.recv(16) == b"alive"
        except OSError:
            return False

    def make_cgroup(self, *children: _Process, max_usec: int = _UNLIMITED) -> _Cgroup:
        """Make the owned cgroup, and return its leaf `target` with these children of ours in it. If
        it is a scope, systemd ends it after `max_usec`."""
        pids = [process.pid for process in (self.process, *children)]
        if self.host.bus:
            _start_scope(self.host, self.unit, pids, max_usec)
            self.has_deadline = max_usec != _UNLIMITED
        owned = _locate_owned(self.host, self.process.pid, self.unit)
        self.attempt.cleanup.callback(self.finish_cleanup, owned)
        for child in children:  # If the keeper is lost, nothing else would empty the cgroup.
            self.attempt.cleanup.callback(child.signal, signal.SIGKILL)
        if not self.host.bus:
            _make_cgroup(owned.directory)
        for leaf, members in (("keeper", pids[:1]), ("target", pids[1:])):
            _make_cgroup(f"{owned.directory}/{leaf}")
            for pid in members:
                _move(pid, f"{owned.directory}/{leaf}")
        self.attempt.cgroups.append(f"{owned.directory}/target")
        return _Cgroup(self.attempt.cleanup, f"{owned.directory}/target")

    def cancel_deadline(self) -> None:
        """The target has SIGKILL now, and the keeper must outlive its exit however slow that is.
        systemd keeps no timer for a scope that has been abandoned, and still removes it."""
        if self.has_deadline:
            with suppress(OSError):  # The target may still fill a limit on tasks that we share.
                _call_systemd(self.host, "AbandonScope", "s", self.unit)
                self.has_deadline = False

    def finish_cleanup(self, owned: _OwnedCgroup) -> None:
        """Let the keeper clean up, finish the job if it cannot, and see that nothing is left."""
        self.channel.shutdown(socket.SHUT_WR)
        _readable([self.process.fd], 1)
        self.process.signal(signal.SIGKILL)
        _remove_owned(owned)


def _start_scope(host: _Host, unit: str, pids: list[int], max_usec: int) -> None:
    """Ask systemd for a scope. It moves the processes itself, as from an ssh login we may not."""
    # Each property is a name, a D-Bus type and a value. An array's value begins with its length.
    properties: list[list[object]] = [
        ["PIDs", "au", len(pids), *pids],
        # Delegate=true would switch on cpuset too, which before Linux 6.2 unpins other processes.
        ["DelegateControllers", "as", 1, "pids"],
        ["CollectMode", "s", "inactive-or-failed"],
        ["TimeoutStopUSec", "t", 2_000_000],
        ["RuntimeMaxUSec", "t", max_usec],
        ["TasksMax", "t", _UNLIMITED],  # Without this, a scope gets DefaultTasksMax.
        ["Slice", "s", os.path.basename(host.parent)],
    ]
    # The last argument is an empty array of auxiliary units.
    arguments = itertools.chain([unit, "fail", len(properties)], *properties, [0])
    error = _call_systemd(host, "StartTransientUnit", "ssa(sv)a(sa(sv))", *arguments)
    if error is not None or not _wait_until(lambda: all(unit in _cgroup_of(pid) for pid in pids)):
        raise Refused(f"got no scope: {error!r}; see systemd's log", "service_manager")


def _call_systemd(host: _Host, method: str, signature: str, *arguments: object) -> Optional[bytes]:
    """Call a method of the manager. If that fails, return what busctl has said."""
    import subprocess

    service, path = "org.freedesktop.systemd1", "/org/freedesktop/systemd1"
    call = [_busctl(), f"--address=unix:path={host.bus}", "call", service, path]
    call += [f"{service}.Manager", method, signature, *map(str, arguments)]
    reply = subprocess.run(call, env={}, capture_output=True, timeout=30)
    return reply.stderr if reply.returncode else None


def _locate_owned(host: _Host, keeper: int, unit: str) -> _OwnedCgroup:
    """An owned cgroup is where systemd has put its keeper, or else below the keeper's cgroup."""
    above = _cgroup_of(keeper).removesuffix(f"/{unit}/keeper").removesuffix(f"/{unit}")
    is_scope = above.endswith(".slice") and _has_systemd()
    return _OwnedCgroup(f"{host.mount}{above}/{unit}", is_scope)


def _remove_cgroup(directory: str) -> bool:
    """Try to remove a cgroup of ours and those below it, and see whether it is gone."""
    for folder in reversed(list(_walk_cgroups(directory))):
        with suppress(OSError):  # It is busy or gone already, and the stat below tells which.
            os.rmdir(folder)
    return _is_gone(directory)


def _remove_owned(owned: _OwnedCgroup) -> None:
    """Remove it, or wait for systemd to. Raise Unproven unless it is then seen to be gone."""
    is_removed = _is_gone if owned.is_scope else _remove_cgroup
    if not _wait_until(lambda: is_removed(owned.directory)):
        raise Unproven(f"{owned.directory} is left; empty and rmdir it", "cleanup_failed")


# ---- The host, and preflight ----


def preflight(operator: Union[str, int, None] = None) -> _Json:
    """Report what this host offers, changing nothing."""
    wanted = _REQUIRED_CHECKS.copy()
    if operator is not None:
        look = partial(_check_operator, str(operator))
        wanted.append(_Check("operator", look, "name an account, not root"))
    checks = [_run_check(check) for check in wanted + _OPTIONAL_CHECKS]
    report = {
        "schema": "eggcracker.preflight.v1",
        **_source_identity(),
        "kernel": os.uname().release,
        "python": sys.version.split()[0],
        "changes_made": False,
        "checks": checks,
    }
    _require_passed(checks, **report, result="PREFLIGHT_BLOCKED")
    return {**report, "result": "PREFLIGHT_PASSED"}


# A check gives its answer, or None if that cannot be told without a change, and what it has seen.
_Answer = tuple[Optional[bool], str]


class _Check(NamedTuple):
    name: str
    look: Callable[[], _Answer]
    fix: str


def _run_check(check: _Check) -> _Json:
    try:
        ok, seen = check.look()
    except Exception as error:
        if getattr(error, "errno", None) in _OUT_OF_DESCRIPTORS:  # This says nothing of the host.
            raise Refused(*_reason_and_code(error)) from error
        ok, seen = False, _short_text(error)
    required = check not in _OPTIONAL_CHECKS
    fix = check.fix if ok is False else None
    return {"name": check.name, "required": required, "ok": ok, "seen": seen, "fix": fix}


def _require_passed(answers: Iterable[_Json], **report: object) -> None:
    for check in answers:
        if check["required"] and check["ok"] is False:
            raise Refused("{name}: {seen}; {fix}".format(**check), check["name"], **report)


def _check_proc() -> _Answer:
    _read("/proc/1/stat")  # This fails if /proc is mounted with hidepid.
    is_ours = os.readlink("/proc/self") == str(os.getpid())
    return is_ours, f"/proc of {'this' if is_ours else 'another'} PID namespace"


def _check_pidfd() -> _Answer:
    with ExitStack() as cleanup:
        _libc("syscall", _SYS_PIDFD_SEND_SIGNAL, _Process(cleanup, os.getpid()).fd, 0, None, 0)
    return True, "pidfd_open and pidfd_send_signal answer"


def _check_cgroup2() -> _Answer:
    layout = "hybrid" if _cgroup_mount("cgroup") else "unified"
    read_only = os.statvfs(_find_host().mount).f_flag & os.ST_RDONLY
    return not read_only, f"cgroup2, {layout}, read-{'only' if read_only else 'write'}"


def _check_cgroup_kill() -> _Answer:
    mount = _cgroup_mount("cgroup2")
    for folder in _walk_cgroups(mount) if mount else ():
        found = os.access(f"{folder}/cgroup.kill", os.F_OK)
        if os.access(f"{folder}/cgroup.type", os.F_OK):  # The root cgroup has neither file.
            return found, f"a cgroup {'has' if found else 'lacks'} cgroup.kill"
    return None, "no cgroup below the root to look in"


def _check_privilege() -> _Answer:
    if _is_root():
        return True, "root"
    host = _find_host()
    return os.access(host.bus or host.mount + host.parent, os.W_OK), "not root"


def _check_service_manager() -> _Answer:
    bus = _has_systemd() and _find_host().bus
    if bus:
        return bool(_busctl()) and not _is_gone(bus), "systemd, which takes its bus and busctl"
    return True, "no systemd, or it has delegated this cgroup"


def _check_operator(name: str) -> _Answer:
    account = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    return account.pw_uid != 0, "the operator has an account"


def _check_offline_boundary() -> _Answer:
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return False, "no access to /dev/net/tun"
    if not _missing_capabilities("CAP_SYS_ADMIN"):
        return True, "/dev/net/tun and CAP_SYS_ADMIN"
    return None, "/dev/net/tun; user namespaces were not tried"


def _check_task_limit() -> _Answer:
    if _cgroup_mount("cgroup", "pids"):
        return True, "the pids controller, in cgroup v1"
    host = _find_host()
    above = host.mount if _has_systemd() else host.mount + host.parent
    controllers = _read(f"{above}/cgroup.subtree_control").split()
    return "pids" in controllers, f"the controllers {controllers}"


def _check_fanotify() -> _Answer:
    os.close(_libc("fanotify_init", _FAN_REPORT_PIDFD, os.O_RDONLY))
    return True, "fanotify, with pidfds"


_REQUIRED_CHECKS = [
    _Check("proc", _check_proc, "mount this PID namespace's /proc, without hidepid"),
    _Check("pidfd", _check_pidfd, "allow system calls 424 and 434"),
    _Check("cgroup2", _check_cgroup2, "mount cgroup2 read-write"),
    _Check("cgroup_kill", _check_cgroup_kill, "use Linux 5.14 or later"),
    _Check("privilege", _check_privilege, "use sudo, a systemd user manager or a delegated cgroup"),
    _Check("service_manager", _check_service_manager, "install D-Bus and busctl"),
]
_OPTIONAL_CHECKS = [
    _Check("offline_boundary", _check_offline_boundary, "use --block-network or --allow-network"),
    _Check("task_limit", _check_task_limit, "enable pids, or omit --tasks"),
    _Check("fanotify", _check_fanotify, "use sudo, on Linux 5.15+"),
]


def _find_host(may_nest: bool = True) -> _Host:
    """See where a cgroup of our own can go without leaving the caller's limits behind. Under
    systemd that is a new scope, or with `may_nest` a unit that was delegated to us."""
    mount = _cgroup_mount("cgroup2")
    if mount is None:
        raise OSError("no cgroup2 is mounted from its root")
    caller = _cgroup_of(os.getpid())
    if not _has_systemd() or (may_nest and _is_delegated(mount, caller)):
        return _Host(mount, None, caller)
    uid = os.geteuid()
    bus, manager, default = "/run/dbus/system_bus_socket", "", "system"
    if uid != 0:
        bus, default = f"/run/user/{uid}/bus", "app"
        manager = f"/user.slice/user-{uid}.slice/user@{uid}.service"
    # We stay in the caller's slice. For a user who logged in by ssh, that is not the manager's.
    slices = re.match(rf"{manager}(/[^/]+\.slice(?=/))+", caller)
    return _Host(mount, bus, slices[0] if slices else f"{manager}/{default}.slice")


def _has_systemd() -> bool:
    """False in a PID namespace, where the host's systemd would misread our pids."""
    return not _is_gone("/run/systemd/system") and _read_proc(1, "comm") == "systemd\n"


def _is_delegated(mount: str, name: str) -> bool:
    """Whether systemd has delegated to us the unit that this cgroup is in. A user manager has the
    attribute too, but the units below it are that manager's."""
    unit = re.match(r"(.*(\.slice|/user@\d+\.service))?/[^/]+\.(service|scope)", name)
    if unit is None:
        return False
    xattrs = {"user.delegate", "trusted.delegate"} & set(os.listxattr(mount + unit[0]))
    return bool(xattrs) and os.access(mount + unit[0], os.W_OK)


def _busctl() -> str:
    """The path of busctl, or an empty string. The last folder is where NixOS has it."""
    import shutil

    return shutil.which("busctl", path=f"{_SYSTEM_PATH}:/run/current-system/sw/bin") or ""


def _unescape(field: str) -> str:
    """mountinfo writes a space, a tab, a newline or a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _cgroup_mount(kind: str, option: str = "") -> Optional[str]:
    """Where a cgroup hierarchy is mounted from its root, and not hidden by a later mount."""
    # A row is: id parent major:minor root point options... - type source options
    row = rf"(?m)^\d+ \d+ \S+ / (\S+) .* - {kind} .*{option}"
    for point in map(_unescape, re.findall(row, _read("/proc/self/mountinfo"))):
        if not _is_gone(f"{point}/cgroup.procs"):
            return point
    return None


# ---- The command line of preflight and the probe ----

_STDIN, _STDOUT, _STDERR = range(3)
_PREFLIGHT = "--preflight-only"
_PROBE = "--i-understand-this-kills-a-test-tree"
_RECEIPT_LOST = "eggcracker: the receipt could not be written; see to the output"
# Part 8 adds the results of the other commands.
_EXIT_STATUS = dict(PREFLIGHT_PASSED=0, TERMINATED=0, UNPROVEN=1, PREFLIGHT_BLOCKED=3, REFUSED=3)


def _catch_failure(call: Callable[[], Optional[_Json]]) -> tuple[_Json, Optional[_Failure]]:
    """The receipt of a call, and its failure if it had one."""
    try:
        return call() or {}, None
    except Exception as error:
        failure = error if isinstance(error, _Failure) else Unproven(*_reason_and_code(error))
        return failure.receipt, failure


def _render(report: _Json, fd: int) -> str:
    """One line of JSON. A terminal gets a line for each key, or for each check of a preflight."""
    text = json.dumps(report, indent=2 if os.isatty(fd) else None)
    return re.sub(r"\n {6}|\n {4}(?=})", " ", text) if "checks" in report else text


def _write_within(fd: int, data: bytes, seconds: float) -> bytes:
    """Write for as long as the reader makes room within this time, and return what is left."""
    with suppress(BlockingIOError):
        while data and _poll({fd: select.POLLOUT}, seconds):
            written = os.write(fd, data[: select.PIPE_BUF])  # A ready pipe has room for this much.
            data = data[written:]
    return data


def _print_line(fd: int, text: str, seconds: float = -1) -> bool:
    """Say whether the whole line was written."""
    with suppress(OSError):
        return not _write_within(fd, f"{text}\n".encode(), seconds)
    return False


def _report(call: Callable[[], _Json], seconds: float = -1, default_result: str = "") -> int:
    """Make a call, print what came of it, and return the exit status, which is 1 for an unknown
    result. A slow reader is given `seconds` to make room."""
    receipt, failure = _catch_failure(call)
    if failure:
        _print_line(_STDERR, f"eggcracker: {failure}", seconds)
    if not _print_line(_STDOUT, _render(receipt, _STDOUT), seconds):
        _print_line(_STDERR, _RECEIPT_LOST, seconds)
        return 1
    return _EXIT_STATUS.get(receipt.get("result", default_result), 1)


def _block_signals() -> None:
    """No signal may cut a kill short or suspend a deadline. Under nohup, SIGHUP stays ignored."""
    # If our caller has left SIGCHLD ignored, the kernel would reap our children.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    blocked = signal.valid_signals()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        blocked.remove(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _prove_main(words: list[str]) -> None:
    """Exit, if these words ask for preflight or the probe. Anything else is for the last part."""
    # Beside the flag there may be nothing, --operator=USER, or --operator USER, which the join
    # turns into the former. USER may not look like an option.
    others = "=".join(word for word in words if word != _PREFLIGHT)
    valid = re.fullmatch(r"(?:--operator=(?!--|-h$)([^=]+))?", others)
    if valid and words.count(_PREFLIGHT) == 1:
        _block_signals()
        os._exit(_report(lambda: preflight(operator=valid[1])))  # No output is buffered.
    if words == [_PROBE]:
        _block_signals()
        os._exit(_report(probe))


def _fail_as_a_cut() -> None:
    """Python's status at the end of a shortened copy would be 0, and that means "proven"."""
    fix = "for any other command, use the whole file"
    _print_line(_STDERR, f"eggcracker: this copy has only {_PREFLIGHT} and {_PROBE}; {fix}")
    os._exit(2)


if _IS_COMMAND:
    _prove_main(sys.argv[1:])
    # A Ctrl-C waits for the command to take it. Python's handler would give a traceback.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    atexit.register(_fail_as_a_cut)  # The last lines of the whole file cancel this.


# ==== 2 Capture: choose running processes, refuse the protected, and move them ====================

import resource
import threading
from collections import defaultdict

__all__ += ["kill_cgroup", "kill_tree"]
_Path = Union[str, os.PathLike[str]]


def kill_tree(pid: int, *, dry_run: bool = False, journal: Optional[_Path] = None) -> _Json:
    """Kill a running process, its descendants and the sessions that they lead, and prove it."""
    caveat = (
        "this covers each descendant that was seen and each session that one of them leads, "
        "but not what had left those, and a manager may restart it"
    )
    with _Attempt("kill", "operator", f"The tree of pid {pid}", caveat) as attempt:
        target = _Target(attempt, attempt.check_host(), takes_sessions=True)
        if not isinstance(pid, int) or not 0 < pid < 2**31:
            raise Refused(f"{pid!r} is not a pid; give one positive process id", "bad_pid")
        with suppress(ProcessLookupError):
            owner = _process_of(pid)
            if owner != pid:
                raise Refused(f"{pid} is a thread; name its process, {owner}", "bad_pid")
        target.add_tree(pid, lambda _: True)
        _kill_or_list(target, dry_run, journal)
    return attempt.receipt()


def kill_cgroup(path: _Path, *, dry_run: bool = False, journal: Optional[_Path] = None) -> _Json:
    """Kill all that is in a cgroup and below it, and prove it. The directory stays."""
    caveat = "this misses any process that left earlier, and a manager may restart it"
    with _Attempt("kill", "operator", f"All in the cgroup {path}", caveat) as attempt:
        target = _Target(attempt, attempt.check_host())
        directory = _resolve_cgroup_path(target.host, os.fspath(path))
        target.add_cgroup(directory)
        # systemd, like our own supervisor, removes a cgroup as it empties, often before the proof
        # is read. So the processes of a unit are moved out, and die in a cgroup of ours.
        is_under_systemd = re.search(r"\.(service|scope|slice|socket)(/|$)", directory)
        if is_under_systemd and _is_empty_or_removed(target.cgroups[0]):
            raise Refused(_EMPTY_UNIT, "no_such_process")
        _kill_or_list(target, dry_run, journal, in_place=not is_under_systemd)
    return attempt.receipt()


def _kill_or_list(
    target: "_Target", dry_run: bool, journal_path: Optional[_Path] = None, in_place: bool = False
) -> None:
    """Kill a target where it is, or after moving it. A dry run only lists it."""
    attempt = target.attempt
    journal = _Journal(attempt, journal_path)
    if not in_place:
        attempt.cgroups.append(target.destination)
    if dry_run:
        if in_place:
            members = target.cgroups[0].members()
        else:
            pids = _hold_all(target)
            members = _Members(pids, {thread for pid in pids for thread in _threads(pid)})
        attempt.note_members(members)
        attempt.note(pids=sorted(members.pids)[:_MAX_PIDS])
        attempt.result = _DRY_RUN
        return
    attempt.cleanup.callback(_remove_nested_runs, target)
    try:
        _kill_target(target, journal, in_place)
    except BaseException:
        if attempt.has_acted:
            _kill_all_after_failure(target)
        raise
    journal.phase("empty")


def _kill_target(target: "_Target", journal: "_Journal", in_place: bool) -> None:
    """Start the keeper, make our cgroup if it is needed, and kill."""
    try:
        keeper = _Keeper(target.attempt, target.host)
        owned = None if in_place else keeper.make_cgroup()
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.ENOMEM):
            raise
        # The target may have used up a limit that we share, and it must die all the same. So we
        # commit to the kill and then fail, which has _kill_all_after_failure send the SIGKILL.
        journal.phase("armed")
        _hold_and_commit(target)
        cause, _ = _reason_and_code(error)
        reason = f"it was killed with no keeper and no proof, so look for the rest: {cause}"
        raise Unproven(reason, "canary_lost") from error
    journal.phase("armed")
    if owned:
        _capture(target, keeper, owned)
    else:
        _kill_in_place(target, keeper)


def _kill_in_place(target: "_Target", keeper: _Keeper) -> None:
    """Kill a cgroup that no manager will remove before the proof is read."""
    (cgroup,) = target.cgroups
    _refuse_if_interrupted()
    target.attempt.begin_acting()
    members = cgroup.members()
    # cgroup.kill can miss a process whose main thread has exited, so those are held by pidfd too.
    without_main_thread = members.pids - members.threads
    target.add_members(without_main_thread, partial(_contains, target.host, cgroup))
    _kill(target.attempt, keeper, cgroup, target.held.values())


def _capture(target: "_Target", keeper: _Keeper, owned: _Cgroup) -> None:
    """Move running processes into a frozen cgroup of ours, and kill them there."""
    attempt = target.attempt
    # A process freezes as it arrives. Its parent is not told of that, as it would be of SIGSTOP.
    _write(f"{owned.path}/cgroup.freeze", 1)
    procs_fd = _open(attempt.cleanup, f"{owned.path}/cgroup.procs", os.O_WRONLY)
    has_cpusets = "cpuset" in _read(f"{target.host.mount}/cgroup.subtree_control").split()
    _hold_and_commit(target)
    began = monotonic()
    moved: set[_Process] = set()

    def move_and_survey() -> bool:
        """Move the members, and say whether that has left nothing outside. The kernel lets no fork
        be under way across a move, so a survey after the moves shows every child."""
        # With copies of these attributes, `revoke` can still find a survivor.
        for xattr in target.approval_xattrs:
            os.setxattr(owned.path, f"{_APPROVAL_XATTR}.{hashlib.sha256(xattr).hexdigest()}", xattr)
        unmoved = [process for process in target.held.values() if process not in moved]
        if has_cpusets:
            _require_none_stuck(target, unmoved)
        # If we die, the keeper kills what was moved. Parents go last, so a repeat finds the rest.
        for process in reversed(unmoved):
            _move_checked(process, procs_fd, owned, keeper)
            moved.add(process)
        newcomers = target.survey()
        return not newcomers and all(map(_is_empty_or_removed, target.cgroups))

    # The first round is not timed, since a tree can be huge.
    if not (move_and_survey() or _wait_until(move_and_survey)):
        raise Unproven("processes kept slipping away; look for the rest", "capture_incomplete")
    if not target.held:  # The unit has emptied since we first looked at it.
        raise Unproven(_EMPTY_UNIT, "no_such_process")
    _kill(attempt, keeper, owned, target.held.values(), began)


def _require_none_stuck(target: "_Target", processes: Iterable[_Process]) -> None:
    """A move to another cpuset waits for the process's mmap lock, and meanwhile nothing on the host
    can fork or exit. So if a thread stays in one uninterruptible sleep for a second, we fail, and
    _kill_all_after_failure kills the target where it is."""
    threads = [thread for process in processes for thread in _threads(process.pid)]
    sleeps = {thread: _uninterruptible_sleep(thread) for thread in threads}
    asleep = [thread for thread in threads if sleeps[thread]]

    def have_all_woken() -> bool:
        return all(_uninterruptible_sleep(thread) != sleeps[thread] for thread in asleep)

    if not _wait_until(have_all_woken, 1):
        target.survey()  # What it has forked during that second must die too.
        reason = "a process is stuck in the kernel, so all that was seen got SIGKILL where it is"
        raise Unproven(f"{reason}; check `target_pids`, and look for more", "capture_incomplete")


def _hold_and_commit(target: "_Target") -> None:
    """Hold the whole target first, so that what cannot be held is refused untouched. Root skips
    that for a cgroup, which it can kill whole even if a listing fails."""
    if target.is_tree or not _is_root():
        target.attempt.note(target_processes=len(_hold_all(target)))
    _refuse_if_interrupted()
    target.attempt.begin_acting()


def _hold_all(target: "_Target") -> set[int]:
    """Hold every member that can be found now, and return the pids of the living."""
    found = {*target.held, *target.survey()}
    living = {pid for pid in found if pid in target.held and not target.held[pid].exited()}
    if target.is_tree and not living:  # A cgroup may have new processes by now.
        raise Refused("the target has just ended; look for its orphans", "no_such_process")
    return living


def _kill_all_after_failure(target: "_Target") -> None:
    """Once a kill has begun, no failure spares the target. All that was found gets SIGKILL."""
    for cgroup in target.cgroups:
        with suppress(OSError):
            cgroup.kill()
    for process in target.held.values():
        with suppress(OSError):
            process.signal(signal.SIGKILL)
    if target.held:
        target.attempt.note_target_pids(target.held)


def _remove_nested_runs(target: "_Target") -> None:
    """A run whose keeper we have killed has no one else to remove its cgroups."""
    if target.attempt.has_acted:
        for owned in target.nested_runs:
            _remove_owned(owned)


def _move_checked(process: _Process, procs_fd: int, owned: _Cgroup, keeper: _Keeper) -> None:
    """The kernel moves a process by its bare pid. So we check by its pidfd, before the move and
    after it, that the pid is still its own."""
    with suppress(ProcessLookupError):
        if not process.owns_pid():
            return
        os.write(procs_fd, b"%d" % process.pid)
        if not process.owns_pid() and _contains(keeper.host, owned, process.pid):
            # The pid was reused, so we have moved an unrelated process. Kill the keeper, or it
            # would kill that process as it cleans up. Then move the process to its parent's cgroup.
            keeper.process.signal(signal.SIGKILL)
            with suppress(OSError):
                _move(process.pid, _cgroup_folder(keeper.host.mount, _parent(process.pid)))
            raise Unproven(f"a new pid {process.pid} was moved; check its cgroup", "pid_recycled")


_EMPTY_UNIT = "that unit is empty; if another kill has taken its processes, read that one's receipt"
_OUTSIDE_NAMESPACE = "outside this cgroup namespace; run on the host, or with --cgroupns=host"
# This extended attribute on a cgroup says that its run is approved. Only root can set it.
_APPROVAL_XATTR = "trusted.eggcracker"
_OWNED_NAME = r"eggcracker-[0-9a-f]{16}\.scope"
_PidTest = Callable[[int], bool]
_PF_KTHREAD = 0x00200000
_CLOCK_BOOTTIME = 7  # Some builds of Python lack this constant.
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # This is the kernel's PROC_PID_INIT_INO.
_CAPTURE_LOCK = threading.Lock()

# ---- The target: what may be killed ----


class _Target:
    """Finds and holds all that belongs to what was named. It moves and kills nothing."""

    def __init__(self, attempt: _Attempt, host: _Host, takes_sessions: bool = False) -> None:
        self.attempt = attempt
        self.host = host
        self.takes_sessions = takes_sessions
        # Our own cgroup would go in this directory.
        self.destination = f"{host.mount}{host.parent}/"
        self.own_ancestry = set(_ancestry(os.getpid()))
        # Parents come before their children, and zombies count.
        self.held: dict[int, _Process] = {}
        self.cgroups: list[_Cgroup] = []  # These are to be emptied.
        self.origins: set[str] = set()  # Members were found in these cgroups.
        self.approval_xattrs: set[bytes] = set()  # These are from the approved runs among those.
        self.nested_runs: list[_OwnedCgroup] = []  # The keepers of these runs are in the tree.
        self.is_tree = False
        # Each member takes a descriptor. The threads of a host program share that limit.
        attempt.cleanup.enter_context(_CAPTURE_LOCK)
        _raise_descriptor_limit(attempt.cleanup)

    def add_tree(self, pid: int, belongs: _PidTest) -> None:
        """Add a process as the top of a tree. `belongs` is asked once its pidfd is open."""
        self.is_tree = True
        with suppress(ProcessLookupError):
            if pid == 1 or _stat(pid).flags & _PF_KTHREAD:
                raise Refused(f"pid {pid} is init or a kernel thread; name a workload", "protected")
        self.add_members([pid], belongs)
        if pid not in self.held or self.held[pid].exited():
            raise Refused(f"no process {pid} is running; check the pid", "no_such_process")

    def add_cgroup(self, directory: str) -> None:
        """Add a cgroup, unless it is protected."""
        cgroup = _Cgroup(self.attempt.cleanup, directory)
        if _read(f"{cgroup.path}/cgroup.type") == "threaded\n":
            raise Refused("a threaded cgroup holds no whole process; name its parent", "bad_cgroup")
        if _contains(self.host, cgroup, os.getpid()):
            raise Refused("this tool is in that cgroup; use a shell outside it", "contains_self")
        if self.destination.startswith(f"{directory}/"):
            raise Refused("this tool's keeper would go there; name what is below", "contains_self")
        sees_all = os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE
        # A process that our PID namespace cannot see is listed as 0.
        if _contains(self.host, cgroup, 1) or (not sees_all and 0 in cgroup.members().pids):
            raise Refused("that cgroup holds init or unseen processes; name another", "protected")
        self.cgroups.append(cgroup)
        self.attempt.cgroups.append(directory)

    def add_run(self, directory: Optional[str]) -> None:
        """Add the cgroup of a run that the tree is part of. If that is gone, or is threaded and so
        only has a run's name, it is skipped, and the tree is killed without it."""
        with suppress(FileNotFoundError):
            if directory and _read(f"{directory}/cgroup.type") != "threaded\n":
                self.add_cgroup(directory)

    def is_member(self, pid: int) -> bool:
        """Until it is reaped a member keeps its pid, so no other process or session has that id."""
        return pid in self.held and self.held[pid].owns_pid()

    def add_members(self, pids: Iterable[int], belongs: _PidTest) -> list[int]:
        """Hold those of these processes that belong. Return each pid that was not held before,
        whether or not it is now. Nothing else adds a member."""
        not_held_before = [pid for pid in pids if not self.is_member(pid)]
        for pid in not_held_before:
            process = _hold_if(self.attempt.cleanup, pid, belongs)
            if process is None:
                continue
            if self.is_tree and pid in self.own_ancestry:
                reason = f"pid {pid} has this tool below it; use another shell"
                raise Refused(reason, "contains_self")
            self.held[pid] = process
            with suppress(ProcessLookupError):
                self.check_origin_and_add_its_run(pid)
        return not_held_before

    def check_origin_and_add_its_run(self, pid: int) -> None:
        """Look at the cgroup that a member is in, and refuse if we cannot move it from there. If
        the member is the keeper of a run, that whole run is added to the target."""
        origin = _cgroup_folder(self.host.mount, pid)
        if origin in self.origins:
            return
        _require_movable(origin, self.destination)
        self.origins.add(origin)
        self.approval_xattrs.update(_approval_xattrs(_run_containing(origin)))
        keeper = re.search(rf"/({_OWNED_NAME})/keeper$", origin)
        if keeper and self.is_tree:
            self.nested_runs.append(_locate_owned(self.host, pid, keeper[1]))
            self.nested_runs += _v1_pids_cgroups(pid, keeper[1])
            self.add_run(f"{os.path.dirname(origin)}/target")

    def survey(self) -> list[int]:
        """Hold all that can be found now, and return each listed pid that was not yet a member.
        One that ended before it could be held is returned too, since it may have left a child."""
        new = self.survey_tree() if self.is_tree else []
        for cgroup in self.cgroups:
            is_inside = partial(_contains, self.host, cgroup)
            new += self.add_members(sorted(cgroup.members().pids), is_inside)
        return new

    def survey_tree(self) -> list[int]:
        survey_began = _ticks_since_boot()
        sessions = cache(_sessions)  # This reads all of /proc, which few trees need.

        def is_listed_child(pid: int) -> bool:
            """If it began before the listing, the pid was not reused, whoever its parent is now."""
            entry = _stat(pid)
            return entry.started < survey_began or self.is_member(entry.parent)

        def is_in_members_session(pid: int) -> bool:
            """A session is only ever inherited, so all in it descend from its leader."""
            return self.is_member(os.getsid(pid))

        # Children come first, since one that exits hands its own to a subreaper above it.
        queue, new = list(reversed(self.held.values())), []
        for member in queue:
            children = _children(member.pid)
            if not member.owns_pid():  # It was reaped, so that list may have been another's.
                continue
            found = self.add_members(children, is_listed_child)
            with suppress(ProcessLookupError):
                if self.takes_sessions and os.getsid(member.pid) == member.pid:
                    found += self.add_members(sessions()[member.pid], is_in_members_session)
            queue += [self.held[pid] for pid in found if pid in self.held]
            new += found
        return new


def _require_movable(origin: str, destination: str) -> None:
    """A move takes write access to cgroup.procs in a common ancestor of both cgroups."""
    if ".." in origin.split("/"):  # This is how /proc names a cgroup outside our namespace.
        raise Refused(f"the target is {_OUTSIDE_NAMESPACE}", "protected")
    if not os.access(f"{os.path.commonpath([origin, destination])}/cgroup.procs", os.W_OK):
        reason = f"the target is outside your delegated cgroups; {_privilege_advice('use sudo')}"
        raise Refused(reason, "privilege")


def _resolve_cgroup_path(host: _Host, path: str) -> str:
    """The directory of a cgroup that was given as a directory, or as /proc/PID/cgroup prints it."""
    given = path.removeprefix("0::")
    # Without this check, the rest of the name would be taken for a cgroup in our namespace.
    if re.match(r"/+\.\.(/|$)", given):
        raise Refused(f"{path!r} is {_OUTSIDE_NAMESPACE}", "bad_cgroup")
    directory = os.path.abspath(given)
    if os.path.isabs(given) and not f"{directory}/".startswith(f"{host.mount}/"):
        directory = os.path.normpath(host.mount + directory)
    if directory == host.mount:
        raise Refused("that is the root cgroup; name one below it", "protected")
    below = given and directory.startswith(f"{host.mount}/") and not os.path.ismount(directory)
    if not (below and os.path.isdir(directory) and os.path.realpath(directory) == directory):
        raise Refused(f"{path!r} is no cgroup; give its real path in {host.mount}", "bad_cgroup")
    return directory


# ---- Who is where ----


class _ForeignProcess(_Process):
    """A process that we did not start."""

    def __init__(self, cleanup: ExitStack, pid: int) -> None:
        try:
            super().__init__(cleanup, pid)
        except OSError as error:
            # pidfd_open gives these errors for a thread, and for a reaped pid that still names a
            # session. For the latter, _process_of raises ProcessLookupError.
            if error.errno in (errno.EINVAL, errno.ENOENT) and _process_of(pid) != pid:
                raise ProcessLookupError(f"{pid} is a thread") from None
            raise

    def is_dead(self) -> bool:
        """While a debugger keeps dead threads as zombies, the pidfd does not turn readable."""
        return self.exited() or not any(_live_threads(self.pid))


def _hold_if(cleanup: ExitStack, pid: int, belongs: _PidTest) -> Optional[_Process]:
    """Open a pidfd, test the process by its pid, and then check that it is still unreaped. Only in
    that order is the process that we hold sure to be the one that was tested."""
    with suppress(ProcessLookupError):
        process = _ForeignProcess(cleanup, pid)
        if belongs(pid) and process.owns_pid():
            return process
    return None


def _ticks_since_boot(seconds_ago: float = 0) -> int:
    return int((time.clock_gettime(_CLOCK_BOOTTIME) - seconds_ago) * os.sysconf("SC_CLK_TCK"))


def _parent(pid: int) -> int:
    return _stat(pid).parent


def _ancestry(pid: int) -> Iterator[int]:
    """A process and its ancestors, as far as they can be seen."""
    with suppress(ProcessLookupError):
        while pid:
            yield pid
            pid = _parent(pid)


def _threads(pid: int) -> list[int]:
    with suppress(FileNotFoundError, ProcessLookupError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def _live_threads(pid: int) -> Iterator[int]:
    for thread in _threads(pid):
        with suppress(ProcessLookupError):
            if not _status_field(thread, "State").startswith("Z"):
                yield thread


def _uninterruptible_sleep(thread: int) -> Optional[str]:
    """If a thread is in state D, its count of voluntary switches, which tells this sleep from its
    next. A parent that waits in vfork has that state too, but holds no lock."""
    with suppress(ProcessLookupError):
        is_asleep = _status_field(thread, "State").startswith("D")  # stat would sum all threads.
        if is_asleep and not re.search("clone|fork", _read_proc(thread, "wchan")):
            return _status_field(thread, "voluntary_ctxt_switches")
    return None


def _children(pid: int) -> list[int]:
    """The kernel keeps a list of children for each thread."""
    found: list[int] = []
    for thread in _threads(pid):
        try:
            found += map(int, _read_proc(pid, f"task/{thread}/children").split())
        except ProcessLookupError:
            if thread in _threads(pid):
                reason = "this kernel lists no children in /proc; only `kill --cgroup` works here"
                raise Refused(reason, "capture_incomplete") from None
    return found


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _sessions() -> Mapping[int, list[int]]:
    found = defaultdict(list)
    for pid in _all_pids():
        with suppress(ProcessLookupError):
            found[os.getsid(pid)].append(pid)
    return found


def _live_thread(pid: int) -> int:
    """The thread under which /proc describes a process. Once the main thread has exited, that must
    be one of the others."""
    return next(_live_threads(pid), pid) if _stat(pid).state == "Z" else pid


def _cgroup_folder(mount: str, pid: int) -> str:
    """The directory of a process's cgroup, or of the root if the name is too long to read."""
    with _suppress_errno(errno.ENAMETOOLONG):
        return mount + _cgroup_of(_live_thread(pid))
    return mount


def _contains(host: _Host, cgroup: _Cgroup, pid: int) -> bool:
    """Whether a process is in or below a cgroup. Its path in /proc means the cgroup that we hold
    only for as long as that one has not been removed."""
    is_below = f"{_cgroup_folder(host.mount, pid)}/".startswith(f"{cgroup.directory}/")
    return is_below and not _is_gone(f"{cgroup.path}/cgroup.kill")


def _is_empty_or_removed(cgroup: _Cgroup) -> bool:
    """The kernel lets a cgroup be removed only once it is empty."""
    with _suppress_errno(errno.ENODEV):
        return cgroup.is_empty()
    return True


def _run_containing(directory: str) -> Optional[str]:
    """The leaf `target` of the run, or of the kill, that this cgroup is in."""
    found = re.match(rf".*?/{_OWNED_NAME}/target(?=/|$)", directory)
    return found[0] if found else None


def _v1_pids_cgroups(keeper: int, unit: str) -> list[_OwnedCgroup]:
    """On a hybrid host, --tasks gives a run a second cgroup, in the v1 pids hierarchy. The list
    holds that cgroup's place, or is empty on other hosts."""
    mount = _cgroup_mount("cgroup", "pids")
    return [_OwnedCgroup(f"{mount}{_cgroup_of(keeper, 'pids')}/{unit}", False)] if mount else []


def _approval_xattrs(run: Optional[str]) -> list[bytes]:
    """An approved run has one attribute. A kill's cgroup has those of all the runs that it took
    processes from. Without CAP_SYS_ADMIN the kernel says that there are none."""
    with suppress(FileNotFoundError):  # That run has ended.
        if run:
            names = os.listxattr(run)
            return [os.getxattr(run, name) for name in names if name.startswith(_APPROVAL_XATTR)]
    return []


# ---- The journal, and our own limits ----


class _Journal:
    """A new file of JSON lines, each on disk before the next step. No path means no file."""

    def __init__(self, attempt: _Attempt, path: Optional[_Path]) -> None:
        self.fd: Optional[int] = None
        if path is None:
            return
        try:
            self.fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise Refused(f"{error}; name a new file as the journal", "journal") from None
        attempt.write_to_journal = self.close
        self.phase("reserved")
        _sync_folder(path)

    def append(self, entry: _Json) -> None:
        line = json.dumps(entry).encode() + b"\n"
        try:
            while line and self.fd is not None:
                line = line[os.write(self.fd, line) :]
                os.fsync(self.fd)
        except OSError as error:  # If we have acted by now, the attempt turns this into Unproven.
            raise Refused(f"the journal is incomplete: {error}; free space", "journal") from None

    def phase(self, name: str) -> None:
        self.append({"schema": "eggcracker.journal.v1", "phase": name, "time": time.time()})

    def close(self, receipt: _Json) -> None:
        try:
            self.append(receipt)
        finally:
            _LIBC.close(self.fd)  # The file has been synced, so an error here would lose nothing.


def _sync_folder(path: _Path) -> None:
    with ExitStack() as cleanup:
        os.fsync(_open(cleanup, os.path.dirname(path) or "."))


def _raise_descriptor_limit(cleanup: ExitStack) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _use_realtime_priority(cleanup: ExitStack) -> None:
    """As root, run ahead of ordinary processes, if we may. No child inherits that. We do without it
    under an RLIMIT_RTTIME, since the kernel would kill us for a long capture."""
    with suppress(OSError):
        # Some builds of Python cannot ask getrlimit for this limit. Its hard value comes second.
        is_unlimited = re.search(r"realtime timeout +\w+ +unlimited", _read("/proc/self/limits"))
        is_ordinary = os.sched_getparam(0).sched_priority == 0
        if _is_root() and is_unlimited and is_ordinary:
            os.sched_setscheduler(0, os.SCHED_RR | os.SCHED_RESET_ON_FORK, os.sched_param(1))
            # Without CAP_SYS_NICE the reset-on-fork flag cannot be cleared, so it stays.
            ordinary = os.SCHED_OTHER | os.SCHED_RESET_ON_FORK
            cleanup.callback(os.sched_setscheduler, 0, ordinary, os.sched_param(0))


# ---- The other signals and moves, which `run` needs ----


def _signal_run(host: _Host, cgroup: _Cgroup, command: _Process, number: int) -> None:
    """Send a signal to a run's command and to all in its cgroup, and wake any that is stopped. The
    cgroup is frozen meanwhile, or one could fork, or see another end, before it had the signal."""
    # Unlike SIGSTOP, a freeze is not reported to a parent.
    _write(f"{cgroup.path}/cgroup.freeze", 1)
    # We go on after a time, since a task in uninterruptible sleep does not freeze.
    _wait_until(lambda: b"frozen 1" in os.pread(cgroup.events_fd, 256, 0), 0.25)
    pids = cgroup.members().pids
    if command.pid not in pids:  # A manager may have moved it to another cgroup.
        command.signal(number)
        command.signal(signal.SIGCONT)
    for pid in pids:
        with ExitStack() as cleanup:
            process = _hold_if(cleanup, pid, partial(_contains, host, cgroup))
            if process:
                process.signal(number)
                process.signal(signal.SIGCONT)
    # If we fail before this, the kill follows, and needs no thaw.
    _write(f"{cgroup.path}/cgroup.freeze", 0)


def _make_v1_pids_cgroup(cleanup: ExitStack, v1_cgroup: _OwnedCgroup, child: _Process) -> None:
    cleanup.callback(_remove_owned, v1_cgroup)
    _make_cgroup(v1_cgroup.directory)
    # If the run is refused, the child must die before its cgroup can be removed.
    cleanup.callback(child.signal, signal.SIGKILL)
    _move(child.pid, v1_cgroup.directory)


def _raise_sigint() -> None:
    """After a Ctrl-C, a shell stops its script only if the command itself died of SIGINT."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.raise_signal(signal.SIGINT)


# ==== 3 Run: confining a command, keeping it offline, and supervising it ==========================
#
# A run has three processes. The supervisor forks the keeper, and the keeper forks the command's
# process. That child gives up its capabilities and then waits. The supervisor moves it to the run's
# cgroup, checks it from outside, and only then releases it to execute the command.

import fcntl
import struct
import termios
from typing import NoReturn, Protocol

__all__ += ["run"]
_STATE_DIR = "/etc/eggcracker"


class _Argv(Protocol):
    """A list or a tuple of words. Type checkers reject a str here, since its `in` takes only a str,
    and not any object."""

    def __iter__(self) -> Iterator[_Path]: ...
    def __contains__(self, word: object) -> bool: ...


class _File(Protocol):
    def fileno(self) -> int: ...


_Stream = Union[int, _File, None]
_Duration = Union[str, float, None]
_User = Union[str, int, None]


def run(
    argv: _Argv = (),
    *,
    user: _User = None,
    tasks: Optional[int] = None,
    timeout: _Duration = None,
    grace: _Duration = None,
    env: Optional[Mapping[str, str]] = None,
    allow_network: bool = False,
    block_network: bool = False,
    approval: Optional[str] = None,
    journal: Optional[_Path] = None,
    state_dir: _Path = _STATE_DIR,
    cwd: Optional[_Path] = None,
    stdin: _Stream = None,
    stdout: _Stream = None,
    stderr: _Stream = None,
    cancel: _Stream = None,
) -> _Json:
    """Run a command, offline unless allowed, and prove that nothing outlived it."""
    caveat = "this does not show what it did, or had others do, while it ran"
    with _Attempt("run", None, "The command's tree", caveat) as attempt:
        _require_open(stdin=stdin, stdout=stdout, stderr=stderr, cancel=cancel)
        host = attempt.check_host()
        limits = _plan_limits(tasks, timeout, grace)
        attempt.note(tasks_limit=tasks, tasks_limit_hit=None)
        attempt.note(placement=None, ended_within_grace=None)
        request = _Request(argv, user, env, allow_network, block_network, cwd)
        grant = None
        if approval is None:
            launch = _plan_launch(request)
        elif _Part5.check_approval is None:
            raise Refused("this copy ends above the approvals; copy the whole file", "approval")
        else:
            grant = _Part5.check_approval(state_dir, approval, request)
            launch = grant.launch
        log = _Journal(attempt, journal)
        streams = _prepare_streams(attempt.cleanup, [stdin, stdout, stderr], launch.account.pw_uid)
        command = _Run(attempt, host, launch, limits, streams)
        log.phase("admitted")
        if grant:
            grant.label_cgroup(attempt.cleanup, command.cgroup)
        command.supervise(log, cancel)
        log.phase("empty")
    return attempt.receipt()


class _Request(NamedTuple):
    """The arguments of `run` that say what is to be launched, before they are checked."""

    argv: _Argv
    user: _User
    env: Optional[Mapping[str, str]]
    allow_network: bool
    block_network: bool = False
    cwd: Optional[_Path] = None


class _Grant(Protocol):
    """A launch that was found to be as its approval says."""

    launch: "_Launch"

    def label_cgroup(self, cleanup: ExitStack, cgroup: _Cgroup) -> None: ...


class _Part5:
    """The file's one forward reference. Part 5 fills it in, so it is None in a shorter copy."""

    check_approval: Optional[Callable[[_Path, str, _Request], _Grant]] = None


_LEFTOVER_SECONDS = 1.0  # What a command leaves running, such as a `tee`, gets this long to finish.
# A second signal within this time is the first again, as npm or a shell passes it on.
_REPEAT_SECONDS = 0.5
_MAX_SECONDS = 2**31 - 1  # This is 68 years, and the most that every time_t holds.
_SIGKILL_STATUS = 128 + signal.SIGKILL

# ---- Supervision ----


class _Ending(NamedTuple):
    """How a run has come to its kill, and the exit status that goes with that."""

    trigger: Optional[str]
    status: int
    grace_signal: Optional[int] = None  # If there is a grace, it begins with this signal.
    had_grace: bool = False
    left_nothing: bool = False  # The command was seen to have ended, and its cgroup to be empty.


_DEADLINE = _Ending("timeout", 124, signal.SIGTERM)
_CANCELLED = _Ending("operator", _SIGKILL_STATUS, signal.SIGTERM)
_KILLED_BY_EGGCRACKER = _Ending("operator", _SIGKILL_STATUS)
_USED_NETWORK = _Ending("network", _SIGKILL_STATUS)
_KEEPER_LOST = _Ending(None, 125)  # The kill will then find that the canary does not answer.


class _ExecFailed(_Failure):
    """The child has ended without executing the command, so there is nothing to kill."""


class _Run:
    """The constructor leaves a command confined and waiting. `supervise` does the rest."""

    def __init__(
        self,
        attempt: _Attempt,
        host: _Host,
        launch: "_Launch",
        limits: "_Limits",
        streams: Mapping[int, int],
    ) -> None:
        cleanup = attempt.cleanup
        if limits.tasks and not _cgroup_mount("cgroup", "pids"):
            # cgroup2 cannot count tasks below a cgroup that has processes, as ours has.
            host = _find_host(may_nest=False)
            if host.bus and not (_busctl() and os.access(host.bus, os.W_OK)):
                reason = "--tasks needs a scope, which this unit cannot get"
                raise Refused(f"{reason}; give it TasksMax= instead", "service_manager")
        self.attempt = attempt
        self.limits = limits
        # The waiting child uses this channel, and later the keeper tells on it how the child ended.
        self.run_channel, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        cleanup.enter_context(self.run_channel).settimeout(_STEP_SECONDS)
        with child_end:
            main = partial(_run_keeper_main, launch, streams, child_end)
            self.keeper = _Keeper(attempt, host, main, child_end.fileno(), *streams.values())
        self.child = _ForeignProcess(cleanup, _receive_json(self.run_channel))
        max_usec = _UNLIMITED
        if limits.timeout:  # systemd is to end the scope if we and the keeper both die.
            max_usec = int((limits.timeout + (limits.grace or 0) + 3) * 10**6)
        self.cgroup = self.keeper.make_cgroup(self.child, max_usec=max_usec)
        self.pids_cgroup = self.cgroup.directory
        if limits.tasks:
            # This comes after the scope, since systemd moves a scope's processes in v1 too.
            for v1_cgroup in _v1_pids_cgroups(self.keeper.process.pid, self.keeper.unit):
                _make_v1_pids_cgroup(cleanup, v1_cgroup, self.child)
                self.pids_cgroup = v1_cgroup.directory
            _limit_tasks(self.pids_cgroup, limits.tasks)
        self.run_channel.send(b"moved")
        self.verify(launch.account.pw_uid)
        has_tun = not (launch.allow_network or launch.block_network)
        self.tun = _receive_tun(cleanup, self.run_channel) if has_tun else None
        attempt.note(placement="scope" if host.bus else "nested")
        attempt.note(target_processes=None)  # The receipt is to count them at the kill, not now.
        self.interrupts = _signalfd(cleanup, _INTERRUPTS)
        # When one of these descriptors turns readable, it gives its ending and is taken out.
        self.endings_by_fd = {self.keeper.process.fd: _KEEPER_LOST}
        self.ignore_signals_until = 0.0

    def verify(self, uid: int) -> None:
        """Check from outside that the waiting child has its uid and cgroup, and no capability."""
        _receive_json(self.run_channel)  # It says that it is ready, or its failure is raised.
        pid = self.child.pid
        field = partial(_status_field, pid)
        has_uid = set(field("Uid").split()) == {str(uid)}
        is_confined = field("CapPrm") == "0" * 16 and field("NoNewPrivs") == "1"
        members = self.cgroup.members()
        if not (has_uid and is_confined and members.pids == {pid}):
            raise Refused("the waiting child is not as it was set up; try again", "admission")
        if _children(self.keeper.process.pid) != [pid]:  # The proof will depend on this list.
            raise Refused("the keeper has ended, or has other children; try again", "admission")
        self.attempt.note_members(members)

    def supervise(self, journal: _Journal, cancel: _Stream) -> None:
        """Release the command unless it is cancelled already, and see it through to the kill."""
        is_cancelled = False
        if cancel is not None:
            cancel_fd = _duplicate(self.attempt.cleanup, cancel)
            self.endings_by_fd[cancel_fd] = _CANCELLED
            is_cancelled = bool(_readable([cancel_fd]))
        if is_cancelled:
            ending = _CANCELLED
        else:
            if self.limits.tasks:
                _require_pids_room(self.pids_cgroup, self.limits.tasks)
            journal.phase("released")
            _refuse_if_interrupted()
            ending = self.release_and_wait()
        self.attempt.note(trigger=ending.trigger)
        self.kill(ended_by_itself=ending.trigger == "exit" and ending.left_nothing)
        if ending.had_grace:
            self.attempt.note(ended_within_grace=ending.left_nothing)
        # A packet may have been sent between our last look and the kill.
        if ending.trigger != "network" and self.used_network():
            ending = _USED_NETWORK
        if self.limits.tasks:
            denials = _read(f"{self.pids_cgroup}/pids.events").split()[1]
            self.attempt.note(tasks_limit_hit=denials != "0")
        self.attempt.note(trigger=ending.trigger, exit_status=ending.status)

    def kill(self, ended_by_itself: bool = False) -> None:
        if _IS_COMMAND:  # A library does not change the priority of the program that imported it.
            _use_realtime_priority(self.attempt.cleanup)
        _kill(
            self.attempt,
            self.keeper,
            self.cgroup,
            [self.child],
            ended_by_itself=ended_by_itself,
            # The keeper is a subreaper, so descendants stay below it in whichever cgroup they are.
            list_escaped=partial(_living_children, self.keeper.process.pid),
        )

    def release_and_wait(self) -> _Ending:
        """Let the child execute the command. Wait for that, then for what it has left running, and
        then through the grace. If the wait fails, the run is killed all the same."""
        timer = _timerfd(self.attempt.cleanup, self.limits.timeout or 0)
        self.endings_by_fd[timer] = _DEADLINE
        try:
            self.run_channel.send(b"go")
            ending = self.await_command(inf) or self.await_leftovers()
            if self.limits.grace and ending.grace_signal:
                self.endings_by_fd.pop(timer, None)  # The deadline does not cut a grace short.
                return self.await_grace(ending, ending.grace_signal, self.limits.grace)
            return ending
        except _ExecFailed:
            raise
        except BaseException:
            self.kill()
            raise

    def await_leftovers(self) -> _Ending:
        """The command has exited. Get its status, and give the rest of its tree time to end."""
        status, last_cgroup = _receive_json(self.run_channel, _ExecFailed)
        _wait_until(self.cgroup.is_empty, 0.002)  # The cgroup can lag behind the pidfd.
        grace = self.limits.grace
        cut_short = self.await_empty(monotonic() + (_LEFTOVER_SECONDS if grace is None else grace))
        if cut_short and cut_short is not _DEADLINE:  # If time merely runs out, the status stands.
            return cut_short._replace(had_grace=bool(grace))
        # Another eggcracker moves its target to a cgroup of its own, and kills it there. The
        # name of that may have " (deleted)" after it by now.
        owned = re.search(rf"/({_OWNED_NAME})/target[^/]*$", last_cgroup)
        if status == _SIGKILL_STATUS and owned and owned[1] != self.keeper.unit:
            return _KILLED_BY_EGGCRACKER
        return _Ending("exit", status, had_grace=bool(grace), left_nothing=not cut_short)

    def await_grace(self, ending: _Ending, number: int, seconds: float) -> _Ending:
        """Send this signal to the whole tree, and give it time to end. Only a packet changes the
        reason for the ending."""
        _signal_run(self.keeper.host, self.cgroup, self.child, number)
        if ending.trigger == "signal":
            self.ignore_signals_until = monotonic() + _REPEAT_SECONDS
        deadline = monotonic() + seconds
        cut_short = self.await_empty(deadline) or self.await_command(deadline)
        if cut_short is _USED_NETWORK:
            ending = _USED_NETWORK
        return ending._replace(had_grace=True, left_nothing=not cut_short)

    def await_command(self, deadline: float) -> Optional[_Ending]:
        return self.wait(self.child.exited, {self.child.fd: select.POLLIN}, deadline)

    def await_empty(self, deadline: float) -> Optional[_Ending]:
        return self.wait(self.cgroup.is_empty, {self.cgroup.events_fd: select.POLLPRI}, deadline)

    def wait(
        self, is_over: Callable[[], bool], wake: Mapping[int, int], deadline: float
    ) -> Optional[_Ending]:
        """Sleep until `is_over`, and return None. Or return the reason to kill that comes first.
        `wake` has the descriptor and poll event on which to ask `is_over` again."""
        fds = filter(None, [self.interrupts, self.tun, *self.endings_by_fd])
        events = {**dict.fromkeys(fds, select.POLLIN), **wake}
        while True:
            was_over = is_over()  # We ask this first, so that no last packet can be overlooked.
            if self.used_network():
                return _USED_NETWORK
            numbers = _take_interrupts()
            if numbers and monotonic() > self.ignore_signals_until:
                return _Ending("signal", 128 + numbers[0], numbers[0])
            if was_over:
                return None
            ready = _readable(self.endings_by_fd)
            if ready:
                return self.endings_by_fd.pop(ready.pop())
            left = deadline - monotonic()
            if left <= 0:
                return _DEADLINE
            _poll(events, min(left, 86400))  # The milliseconds of a poll must fit in an int.

    def used_network(self) -> bool:
        """Read the packets that the command has sent, and note the first that ends the run."""
        facts = {} if self.tun is None else _read_packets(self.tun)
        self.attempt.note(**facts)
        return bool(facts)


def _living_children(pid: int) -> set[int]:
    """The children of a subreaper, except those that were zombies both before and after a listing.
    One that dies during a listing may hand over children of its own, and one that is reaped during
    it can make the kernel skip the next, so both count as living."""
    zombies_before = set(filter(_is_zombie, _children(pid)))
    children = set(_children(pid))
    return children - {child for child in children & zombies_before if _is_zombie(child)}


def _is_zombie(pid: int) -> bool:
    return not any(_live_threads(pid)) and bool(_threads(pid))


# Each has its number and its si_code, by which part 8 can tell a Ctrl-C from a kill(1).
_interrupts_taken: list[tuple[int, int]] = []


def _take_interrupts() -> list[int]:
    """Take the signals that ask us to end. The command has blocked them, so they are pending."""
    numbers = sorted(_INTERRUPTS & signal.sigpending())
    for number in numbers:
        _interrupts_taken.append((number, signal.sigwaitinfo([number]).si_code))
    return numbers


def _signalfd(cleanup: ExitStack, numbers: Iterable[int]) -> int:
    mask = struct.pack("Q120x", sum(1 << (number - 1) for number in numbers))  # This is a sigset_t.
    return _close_later(cleanup, _libc("signalfd", -1, mask, os.O_CLOEXEC))


def _timerfd(cleanup: ExitStack, seconds: float) -> int:
    """A descriptor that turns readable after this time, or with 0 never. The timeout of a long poll
    would not do, since the kernel lets that run up to 100 ms late."""
    timer = _close_later(cleanup, _libc("timerfd_create", _CLOCK_BOOTTIME, os.O_CLOEXEC))
    itimerspec = struct.pack("4l", 0, 0, *divmod(round(seconds * 10**9), 10**9))
    _libc("timerfd_settime", timer, 0, itimerspec, None)
    return timer


# ---- The keeper of a run, which is also the command's parent and the reaper of its orphans ----

_PR_SET_CHILD_SUBREAPER = 36
_WITHOUT_REAPING = os.WEXITED | os.WNOHANG | os.WNOWAIT


def _run_keeper_main(
    launch: "_Launch",
    streams: Mapping[int, int],
    run_channel: socket.socket,
    host: _Host,
    unit: str,
    supervisor: int,
    channel: socket.socket,
) -> None:
    """Fork the waiting child, and then be its keeper. As under timeout(1), the command so leads no
    session or process group."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    command = _fork(partial(_confine_and_execute, launch, streams), run_channel)
    for fd in streams.values():
        os.close(fd)
    # Nothing comes on the keeper's own channel until after the kill, so until then we only reap.
    reap = partial(_reap_until, [channel.fileno(), supervisor], host, command, run_channel)
    with suppress(OSError):
        reap()
    _keeper_main(host, unit, supervisor, channel)
    for v1_cgroup in _v1_pids_cgroups(os.getpid(), unit):
        _remove_owned(v1_cgroup)
    reap()  # Reap the killed too, since a container may have no init to do it.


def _reap_until(fds: Iterable[int], host: _Host, command: int, run_channel: socket.socket) -> None:
    """Reap children until one of these descriptors is readable. Tell the supervisor the command's
    status, and the cgroup that it ended in, which can be read only before it is reaped."""
    with ExitStack() as cleanup:
        sigchld = _signalfd(cleanup, [signal.SIGCHLD])
        ready: set[int] = set()
        while not ready:
            ready = _readable([sigchld, *fds], -1) - {sigchld}
            signal.sigtimedwait([signal.SIGCHLD], 0)
            with suppress(ChildProcessError):
                for ended in iter(lambda: os.waitid(os.P_ALL, 0, _WITHOUT_REAPING), None):
                    if ended.si_pid == command:
                        status = ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)
                        _send_json(run_channel, [status, _cgroup_folder(host.mount, command)])
                    os.waitpid(ended.si_pid, 0)


# ---- The waiting child, until it becomes the command ----

_PR_SET_NO_NEW_PRIVS = 38
_LINUX_CAPABILITY_VERSION_3 = 0x20080522


def _confine_and_execute(
    launch: "_Launch", streams: Mapping[int, int], run_channel: socket.socket
) -> None:
    """Become the job's user, give up every capability, and execute the command only once the
    supervisor says "go". This never returns."""
    run_channel.settimeout(60)
    _send_json(run_channel, os.getpid())
    try:
        tun = None if launch.allow_network else _enter_offline_network(launch)
        if _is_root():
            _set_user(launch.account.pw_uid, launch.groups)
        _drop_capabilities()
    except OSError as error:
        reason = f"cannot confine it: {error}; {_privilege_advice('see --preflight-only')}"
        raise Refused(reason, "admission") from None
    finally:
        # The supervisor moves us by pid, so even after a failure we must stay until it has done so.
        run_channel.recv(16)
    try:
        if launch.cwd:
            os.chdir(launch.cwd)
    except OSError as error:
        raise Refused(f"its user cannot enter cwd: {error}; check it", "bad_value") from None
    programs = _find_programs(launch)  # We look as the user, since on NFS root may see less.
    _send_json(run_channel, "ready")
    if tun is not None:
        socket.send_fds(run_channel, [b"tun"], [tun])
    if run_channel.recv(16) != b"go":
        raise Refused("it was never released; try again", "admission")

    for number, fd in streams.items():
        os.dup2(fd, number)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _execute(launch, programs)


def _execute(launch: "_Launch", programs: list[str]) -> NoReturn:
    """As execvp does, pass over a file that cannot be executed, in favour of a later one."""
    env = {
        "PATH": _SYSTEM_PATH,
        "HOME": launch.account.pw_dir,
        "USER": launch.account.pw_name,
        "LANG": "C.UTF-8",
        "TERM": os.environ.get("TERM", "dumb"),
        **launch.env,
    }
    code = "not_found"
    for program in programs:
        try:
            os.execve(program, launch.argv, env)
        except FileNotFoundError:
            interpreter = _interpreter(program) or "its loader"
            cause = f"{program} needs {interpreter!r}; install that, or remove CRLF line ends"
        except OSError as error:
            cause, code = f"{error}; check it as the workload's user", "not_executable"
            if not isinstance(error, PermissionError):
                break
    raise Refused(f"cannot execute it: {cause}", code)


def _interpreter(program: str) -> str:
    """What a script's #! line names, as the kernel reads it."""
    if not (os.path.isfile(program) and os.access(program, os.R_OK)):
        return ""
    with open(program, "rb") as file:
        return "".join(re.findall(r"^#![ \t]*([^ \t\n]+)", os.fsdecode(file.read(256))))


def _drop_capabilities() -> None:
    no_capabilities = bytes(24)  # These are the effective, permitted and inheritable sets.
    _libc("capset", struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, 0), no_capabilities)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _prctl(option: int, value: int) -> None:
    _libc("prctl", option, ctypes.c_ulong(value), None, None, None)


# ---- What is to run, and within which limits ----


class _Launch(NamedTuple):
    """What is to be run, and how, once the arguments have been checked."""

    argv: list[str]
    programs: list[str]  # These are the paths that the command may have, in order.
    account: pwd.struct_passwd
    groups: list[int]
    env: dict[str, str]
    allow_network: bool  # The command keeps the caller's network.
    block_network: bool  # It gets loopback alone, and its packets do not end it.
    cwd: str


def _plan_launch(request: _Request) -> _Launch:
    argv, user, env, allow, block, cwd = request
    if allow and block:
        raise Refused("the network cannot be both allowed and blocked; choose one", "bad_value")
    if isinstance(argv, (str, bytes, os.PathLike)) or not argv:
        fix = "give its words after --" if _IS_COMMAND else "give argv as a list of its words"
        raise Refused(f"there is no command; {fix}", "bad_value")
    words = [_require_text("argv", word) for word in argv]
    env = {
        _require_text("env", name): _require_text("env", value)
        for name, value in dict(env or {}).items()
    }
    folder = "" if cwd is None else _require_text("cwd", cwd)
    if cwd is not None and not folder:
        raise Refused("cwd is empty; give a folder", "bad_value")
    if user is None:
        user = os.geteuid() or _sudo_uid() or _NOBODY
    account = _find_account(user)
    if os.geteuid() not in (0, account.pw_uid):
        raise Refused("only root can run a command as another user; use sudo", "privilege")
    groups = [gid for gid in os.getgrouplist(account.pw_name, account.pw_gid) if gid != 0]

    name = words[0]
    places = [""] if "/" in name else env.get("PATH", _SYSTEM_PATH).split(":")
    programs = [os.path.join(place, name) for place in places if name]
    return _Launch(words, programs, account, groups or [_NOBODY], env, bool(allow), block, folder)


def _require_text(argument: str, value: object) -> str:
    if isinstance(value, (str, bytes, os.PathLike)) and "\0" not in os.fsdecode(value):
        return os.fsdecode(value)
    reason = f"{argument} has a bad {type(value).__name__}; give text or a path, with no NUL"
    raise Refused(reason, "bad_value")


def _sudo_uid() -> int:
    return int(os.environ.get("SUDO_UID", 0))


def _find_account(user: Union[str, int]) -> pwd.struct_passwd:
    """Look up a name or a uid. A uid needs no account."""
    name = str(user)
    if re.fullmatch(r"[0-9]{1,10}", name) and int(name) < 2**32 - 1:
        with suppress(KeyError):
            return pwd.getpwuid(int(name))
        return pwd.struct_passwd((name, "", int(name), int(name), "", "/", ""))
    with suppress(KeyError, ValueError):
        return pwd.getpwnam(name)
    raise Refused(f"there is no user {name!r}; give a name or a numeric uid", "unknown_user")


def _find_programs(launch: _Launch, folder: str = "") -> list[str]:
    """The command's paths that exist, as seen from this folder with the caller's own rights."""
    name, found = launch.argv[0], []
    for path in launch.programs:
        try:
            if not _is_gone(os.path.join(folder, path)):
                found.append(path)
        except OSError:
            # A closed folder in PATH holds no command. A path that was named is left to exec.
            if path == name:
                found.append(path)
    if not found:
        fix = 'give its full path, or use your own folders with --env PATH="$PATH"'
        raise Refused(f"there is no command {name!r}; {fix}", "not_found")
    return found


class _Limits(NamedTuple):
    tasks: Optional[int]
    timeout: Optional[float]  # Both None and 0 mean that there is no deadline.
    grace: Optional[float]


def _plan_limits(tasks: Optional[int], timeout: _Duration, grace: _Duration) -> _Limits:
    if tasks is not None:
        # The upper bound is the kernel's PID_MAX_LIMIT.
        if not (isinstance(tasks, int) and 0 < tasks < 2**22):
            raise Refused(f"{tasks!r} is no limit on tasks; give a number like 200", "bad_value")
        # We check now, before a journal is used up, and again before the release.
        _require_nproc_room(tasks)
    return _Limits(tasks, _parse_duration(timeout or None), _parse_duration(grace))


def _parse_duration(duration: _Duration) -> Optional[float]:
    """Read a duration as timeout(1) does: a number as C spells it, and then perhaps a unit."""
    if duration is None:
        return None
    decimal = r"(?P<digits>\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf(?:inity)?"
    hexadecimal = r"0x(?P<hex>[\da-f]+\.?[\da-f]*|\.[\da-f]+)(?:p[+-]?\d+)?"
    form = rf"\s*\+?(?P<number>(?i:{hexadecimal}|{decimal}))(?P<unit>[smhd]?)"
    parts = re.fullmatch(form, str(duration), re.ASCII)
    if not parts:
        raise Refused(f"{duration!r} is no duration; write it like 90, 1.5s or 10m", "bad_value")
    if not (parts["hex"] or parts["digits"] or "inf").strip("0."):
        return 0
    with suppress(OverflowError):
        number = float.fromhex(parts["number"]) if parts["hex"] else float(parts["number"])
        seconds = number * {"m": 60, "h": 3600, "d": 86400}.get(parts["unit"], 1)
        # A duration that is too small for a float must not become 0, which means none.
        return min(max(seconds, 1e-9), _MAX_SECONDS)
    return _MAX_SECONDS


def _limit_tasks(directory: str, tasks: int) -> None:
    try:
        if _is_gone(f"{directory}/pids.max"):
            # This is safe, since the cgroup above holds no process of its own.
            _write(f"{directory}/../cgroup.subtree_control", "+pids")
    except FileNotFoundError:
        raise Refused("the pids controller is off; run without --tasks", "task_limit") from None
    _write(f"{directory}/pids.max", tasks)


def _require_pids_room(directory: str, tasks: int) -> None:
    """Refuse unless our limit applies to the waiting child, and no other limit is tighter."""
    waiting = int(_read(f"{directory}/pids.current"))  # The child may have threads until its exec.
    if _read(f"{directory}/pids.max") != f"{tasks}\n" or not waiting:
        raise Refused("the limit did not read back as set; try again", "task_limit")
    for above in map(os.path.dirname, _files_above(directory, "pids.max")):
        limit, used = _read(f"{above}/pids.max"), _read(f"{above}/pids.current")
        # The waiting child is counted both in `used` and in `tasks`.
        if limit != "max\n" and int(limit) - int(used) + waiting < tasks:
            raise Refused(f"{above} has too little room; lower --tasks", "task_limit")
    _require_nproc_room(tasks)


def _require_nproc_room(tasks: int) -> None:
    """The command inherits our RLIMIT_NPROC. Refuse unless that has room for its tasks beside all
    those of the host, which /proc/loadavg counts. A container may mount a false one."""
    is_in_proc = os.stat("/proc/loadavg").st_dev == os.stat("/proc/self").st_dev
    total = is_in_proc and re.fullmatch(r"(?:[\d.]+ ){3}\d+/(\d+) \d+\n", _read("/proc/loadavg"))
    if not total:
        raise Refused("/proc/loadavg is not the kernel's; run without --tasks", "task_limit")
    # The soft limit comes first, and is the lower.
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    if limit != resource.RLIM_INFINITY and limit <= int(total[1]) + tasks:
        raise Refused(f"RLIMIT_NPROC is only {limit}; raise it, or lower --tasks", "task_limit")


# ---- The streams, and the terminal ----

_TO_STDOUT, _DEVNULL = -2, -3  # These are subprocess.STDOUT and subprocess.DEVNULL.
_LOCAL_MODES = 3  # This is the index of c_lflag in what tcgetattr returns.
# These bits of a mode let a file's group and all others open it in each direction.
_MODE_TO_REOPEN = {os.O_RDONLY: 0o044, os.O_WRONLY: 0o022, os.O_RDWR: 0o066}


def _require_open(**given: _Stream) -> None:
    """Refuse a stream that is not open. This must come before we open anything, or one of our own
    descriptors could get the number of one that the caller has closed."""
    for name, stream in given.items():
        try:
            is_special = stream == _DEVNULL or (name, stream) == ("stderr", _TO_STDOUT)
            if stream is not None and not is_special:
                fcntl.fcntl(stream, fcntl.F_GETFD)
        except (OSError, TypeError, ValueError, OverflowError):
            reason = f"{name}={stream!r} is not open; give an open file, or its descriptor"
            raise Refused(reason, "bad_value") from None


def _prepare_streams(cleanup: ExitStack, given: Iterable[_Stream], uid: int) -> dict[int, int]:
    """The descriptors that are to be the command's 0 to 2. `cleanup` puts back a terminal's
    settings and owner, and makes a stream blocking again."""
    streams: dict[int, int] = {}
    for number, stream in enumerate(given):
        is_closed_or_cloexec = _LIBC.fcntl(number, fcntl.F_GETFD) != 0
        if stream is None and is_closed_or_cloexec:  # It is then closed for the command too.
            continue
        if stream == _DEVNULL:
            stream = _open(cleanup, os.devnull, os.O_RDWR)
        elif stream == _TO_STDOUT:
            stream = streams.get(_STDOUT)
        fd = _duplicate(cleanup, number if stream is None else stream)
        if _in_background(fd):
            fd = _duplicate(cleanup, _open_background_stream(cleanup, number, fd))
        if os.isatty(fd) and not _in_background(fd):
            cleanup.callback(_restore_modes, fd, termios.tcgetattr(fd))
        # We clear O_NONBLOCK afterwards but never set it, since it may have been another job's.
        if os.get_blocking(fd):
            cleanup.callback(os.set_blocking, fd, True)
        with suppress(PermissionError):
            _allow_reopening(cleanup, fd, uid)
        streams[number] = fd
    return streams


def _duplicate(cleanup: ExitStack, given: Union[int, _File]) -> int:
    """Our own copy of a descriptor, clear of the numbers 0 to 2."""
    return _close_later(cleanup, fcntl.fcntl(given, fcntl.F_DUPFD_CLOEXEC, _STDERR + 1))


def _in_background(fd: int) -> bool:
    with suppress(OSError):  # This fails unless it is our controlling terminal.
        return os.tcgetpgrp(fd) not in (0, os.getpgrp())
    return False


def _open_background_stream(cleanup: ExitStack, number: int, fd: int) -> int:
    """What the command gets in place of our terminal while we are in the background. Job control
    does not reach its session, so it must get a stream that cannot read the keyboard.

    The exception is a pipeline under sudo, where we only seem to be in the background. There the
    sudo on the user's terminal has a child, its monitor, which leads our session on a new terminal.
    It would bring us forward if we read that, but it cannot see the command read."""
    monitor = os.getsid(0)
    with suppress(OSError):
        if os.tcgetpgrp(fd) == monitor and _read_proc(monitor, "comm").startswith("sudo"):
            if number != _STDIN:
                return fd
            sudo = _parent(monitor)
            # We take sudo's standard input only if it is the real terminal, and sudo is in the
            # foreground there. A pipe or a file may be the script that root's shell is reading.
            entry, keyboard = _stat(sudo), f"/proc/{sudo}/fd/0"
            if os.stat(keyboard).st_rdev == entry.terminal and entry.group == entry.foreground:
                return _open(cleanup, keyboard, os.O_RDONLY | os.O_NOCTTY)
    if number == _STDIN:
        return _open(cleanup, os.devnull)
    return _open(cleanup, "/dev/tty", os.O_WRONLY)


def _allow_reopening(cleanup: ExitStack, fd: int, uid: int) -> None:
    """A command that writes to /dev/stderr opens that file again, so its user needs the right to.
    We add that right only in the direction that it has already. Otherwise it could open the other
    end of a pipe, and add lines to a script that root's shell is reading."""
    name, before = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
    direction = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    is_two_way_terminal = re.fullmatch(r"/dev/pts/\d+", name) and direction == os.O_RDWR
    if before.st_uid == uid:
        return
    if name.startswith("pipe:"):
        # Only those who hold a pipe can reach it. The mode stays, since other runs may need it.
        os.fchmod(fd, before.st_mode | _MODE_TO_REOPEN[direction])
    elif is_two_way_terminal and uid != 0 and uid == _sudo_uid():  # An owner has both directions.
        os.fchown(fd, uid, -1)
        cleanup.callback(os.fchmod, fd, before.st_mode)
        cleanup.callback(os.fchown, fd, before.st_uid, before.st_gid)


def _restore_modes(fd: int, modes: list[Any]) -> None:
    """Put a terminal's settings back. If we found it raw, another program has made it so and will
    restore it, as `less` does in our pipeline."""
    with suppress(termios.error):  # The terminal may have hung up.
        was_raw = not modes[_LOCAL_MODES] & termios.ICANON
        if not (was_raw or _in_background(fd)) and termios.tcgetattr(fd) != modes:
            termios.tcsetattr(fd, termios.TCSANOW, modes)


# ---- The offline boundary ----

_CLONE_NEWUTS = 0x04000000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
# An ioctl's number begins with its direction, which powerpc encodes differently.
_IOC_WRITE = 0x80000000 if os.uname().machine.startswith("ppc") else 0x40000000
_TUNSETIFF = _IOC_WRITE | 0x454CA
_TUNSETPERSIST = _IOC_WRITE | 0x454CB
_TUNSETLINK = _IOC_WRITE | 0x454CD
_ARPHRD_ETHER = 1
_IFF_UP = 0x1
_IFF_TUN_NO_PI = 0x1001
_NLM_F_REQUEST_ACK_CREATE = 0x405
_RTM_SETLINK = 19
_RTM_NEWADDR = 20
_RTM_NEWROUTE = 24
_IFA_LOCAL = 2
_IFA_F_NODAD = 0x2
_RTA_OIF = 4
_RT_TABLE_MAIN = 254
_RTPROT_STATIC = 4
_RTN_UNICAST = 1
_TUN_NAME = "offline"
_TUN_QUEUE = 500  # The device queues this many packets.
_DNS_PORT = 53
_DNS_NO_SUCH_NAME = 0x8083  # These flags turn a query into that answer.
# The fields are UDP's two ports, length and checksum, and then the id and flags of DNS.
_UDP_AND_DNS = struct.Struct("!6H")
# This matches a DNS query for the name of 127.*, 192.0.0.8, ::1, fd65:6767:* or fe80:*. Such a
# query spells the address backwards, with a byte for the length before each part.
_OWN_REVERSE_LOOKUP = re.compile(
    rb"(?is)(\x03127|.8.0.0.192)\x07in-addr\x04arpa\0"
    rb"|(\x011(.0){31}|.7.6.7.6.5.6.d.f|.0.8.e.f)\x03ip6\x04arpa\0"
)


def _enter_offline_network(launch: _Launch) -> Optional[int]:
    """Enter a new network that has loopback. Unless it is blocked, every other address is routed to
    a TUN device, whose descriptor is returned."""
    _unshare_network()
    if not _is_loopback_name(socket.gethostname()):
        socket.sethostname("localhost")  # A lookup of the host's own name must send no DNS query.
    _set_link_up("lo")
    with suppress(OSError):  # In a container, /proc/sys may be read-only.
        gid = launch.groups[0] if _is_root() else os.getegid()
        _write("/proc/sys/net/ipv4/ping_group_range", f"{gid} {gid}")
    tun = None if launch.block_network else _make_tun()
    device = "lo" if launch.block_network else _TUN_NAME
    # With 127.0.0.1 as its only address, glibc's AI_ADDRCONFIG would not even find localhost.
    addresses = {socket.AF_INET: "192.0.0.8"}
    disabled = f"/proc/sys/net/ipv6/conf/{device}/disable_ipv6"
    if not _is_gone(disabled) and _read(disabled) == "0\n":
        addresses[socket.AF_INET6] = "fd65:6767::1"
    for family, address in addresses.items():
        _add_address(device, family, address)
        if not launch.block_network:
            _add_default_route(device, family)
    return tun


def _is_loopback_name(name: str) -> bool:
    """Whether /etc/hosts gives a name a loopback address. The first line that has it decides."""
    with suppress(OSError):
        for line in _read("/etc/hosts").lower().splitlines():
            words = line.partition("#")[0].split()
            if name.lower() in words[1:]:
                return words[0].startswith("127.") or words[0] == "::1"
    return False


def _make_tun() -> int:
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", _TUN_NAME.encode(), _IFF_TUN_NO_PI))
    # A persistent device goes away with its namespace. To close any other would take us 30 ms.
    fcntl.ioctl(tun, _TUNSETPERSIST, 1)
    fcntl.ioctl(tun, _TUNSETLINK, _ARPHRD_ETHER)  # Otherwise getifaddrs gives it a null address.
    _set_link_up(_TUN_NAME)
    return tun


def _unshare_network() -> None:
    """Enter new network and UTS namespaces. Without root that takes a user namespace."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        if uid != 0:
            _libc("unshare", _CLONE_NEWUSER)
            _write("/proc/self/setgroups", "deny")
            _write("/proc/self/uid_map", f"{uid} {uid} 1")
            _write("/proc/self/gid_map", f"{gid} {gid} 1")
        _libc("unshare", _CLONE_NEWNET | _CLONE_NEWUTS)
    except OSError as error:
        if uid == 0 or error.errno not in (errno.EPERM, errno.EACCES, errno.ENOSPC):
            raise
        raise Refused(
            "AppArmor or a sysctl forbids unprivileged user namespaces; use sudo or "
            "--allow-network, or change kernel.apparmor_restrict_unprivileged_userns, "
            "kernel.unprivileged_userns_clone or user.max_user_namespaces",
            "admission",
        ) from error


def _set_link_up(device: str) -> None:
    ifinfomsg = struct.pack("4xIII", socket.if_nametoindex(device), _IFF_UP, _IFF_UP)
    _netlink(_RTM_SETLINK, ifinfomsg)


def _add_address(device: str, family: int, address: str) -> None:
    packed, index = socket.inet_pton(family, address), socket.if_nametoindex(device)
    ifaddrmsg = struct.pack("BBBxI", family, 8 * len(packed), _IFA_F_NODAD, index)
    _netlink(_RTM_NEWADDR, ifaddrmsg + _rtattr(_IFA_LOCAL, packed))


def _add_default_route(device: str, family: int) -> None:
    rtmsg = struct.pack("B3xBBxB4x", family, _RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST)
    index = struct.pack("I", socket.if_nametoindex(device))
    _netlink(_RTM_NEWROUTE, rtmsg + _rtattr(_RTA_OIF, index))


def _rtattr(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", struct.calcsize("HH") + len(value), kind) + value


def _netlink(kind: int, body: bytes) -> None:
    """Make one routing request, and raise the error that it gets."""
    header = struct.Struct("IHH8x")  # This is struct nlmsghdr: length, type and flags.
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header.pack(header.size + len(body), kind, _NLM_F_REQUEST_ACK_CREATE) + body)
        (error,) = struct.unpack_from("i", kernel.recv(4096), header.size)
    if error:
        raise OSError(-error, os.strerror(-error), "netlink")


def _receive_tun(cleanup: ExitStack, run_channel: socket.socket) -> int:
    """Receive the TUN device's descriptor from the child. socket.recv_fds ignores its flags, so
    with that call a host program's children would inherit the descriptor."""
    _, rights, _, _ = run_channel.recvmsg(16, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    if not rights:
        raise Refused("the boundary's descriptor did not arrive; check ulimit -n", "admission")
    _, _, data = rights[0]
    return _close_later(cleanup, *struct.unpack("i", data))


class _Packet(NamedTuple):
    header: bytes
    payload: bytes
    protocol: int
    source: bytes
    destination: bytes


def _read_packets(tun: int) -> _Json:
    """Read the waiting packets, which go nowhere. Return what the receipt is to say of the first
    that ends the run, or nothing if none does."""
    for _ in range(_TUN_QUEUE):
        if not _readable([tun]):
            break
        packet = _parse_packet(os.read(tun, 1 << 16))
        port = int.from_bytes(packet.payload[2:4], "big")  # TCP and UDP both have it here.
        is_lookup = (packet.protocol, port) == (socket.IPPROTO_UDP, _DNS_PORT)
        if is_lookup and _OWN_REVERSE_LOOKUP.search(packet.payload):
            os.write(tun, _answer_no_such_name(packet))
        elif not _is_sent_by_kernel(packet):
            return _describe_packet(packet, port)
    return {}


def _parse_packet(data: bytes) -> _Packet:
    """The first four bits are the IP version. In IPv4 the next four are the header's length."""
    version, words = divmod(data[0], 16)
    size, layout = (4 * words, "9xB2x4s4s") if version == 4 else (40, "6xBx16s16s")
    return _Packet(data[:size], data[size:], *struct.unpack_from(layout, data))


def _is_sent_by_kernel(packet: _Packet) -> bool:
    """Unasked, the kernel sends two kinds of packet to IPv6 multicast addresses. A listener report
    begins with hop-by-hop options, and a router solicitation has the ICMPv6 type 133."""
    is_multicast = len(packet.destination) == 16 and packet.destination.startswith(b"\xff")
    is_solicitation = packet.protocol == socket.IPPROTO_ICMPV6 and packet.payload[:1] == b"\x85"
    return is_multicast and (packet.protocol == socket.IPPROTO_HOPOPTS or is_solicitation)


def _answer_no_such_name(query: _Packet) -> bytes:
    """Turn a DNS query into its answer. To swap the addresses and the ports changes no checksum, so
    the UDP checksum needs to be corrected only for the new flags, none of which a query has."""
    header, payload, _, source, destination = query
    client, server, length, checksum, number, flags = _UDP_AND_DNS.unpack_from(payload)
    checksum = (checksum - _DNS_NO_SUCH_NAME) % 0xFFFF or 0xFFFF
    answer = _UDP_AND_DNS.pack(server, client, length, checksum, number, flags | _DNS_NO_SUCH_NAME)
    header = header.replace(source + destination, destination + source)
    return header + answer + payload[len(answer) :]


def _describe_packet(packet: _Packet, port: int) -> _Json:
    if len(packet.destination) == 4:
        address = socket.inet_ntoa(packet.destination)
    else:
        address = f"[{socket.inet_ntop(socket.AF_INET6, packet.destination)}]"
    name = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp"}.get(packet.protocol)
    what = "a name lookup (DNS)" if name and port == _DNS_PORT else "to use the network"
    options = "--allow-network permits that, --block-network makes it fail"
    return {
        "network_protocol": name or f"ip:{packet.protocol}",
        "network_destination": f"{address}:{port}" if name else address,
        "hint": f"the command tried {what}; {options}",
    }


# ==== 4 File formats: is this file a model, or a runtime? This part only reads ====================

import enum
from typing import cast


def _list_folder(path: str, flags: int = 0) -> list[str]:
    with ExitStack() as cleanup:
        return os.listdir(_open(cleanup, path, os.O_DIRECTORY | flags))


def _file_identity(info: os.stat_result) -> str:
    """A name that changes when the content does, since an owner cannot set ctime. The attribute of
    an approved run stores this form."""
    return f"{info.st_dev}:{info.st_ino}:{info.st_size}:{info.st_ctime_ns}"


_MIB = 1 << 20
_REMEMBERED_FILES = 4096
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_parsed: dict[tuple[object, str], object] = {}


def _cached(parse: Callable[..., _T], fd: int, *more: object) -> _T:
    """Parse each content once, however often it is opened."""
    info = os.fstat(fd)
    key = parse, _file_identity(info)
    with suppress(KeyError):
        return cast(_T, _parsed[key])
    # The clock of ctime is coarse, so a file that has just changed could change again unseen.
    is_settled = time.time() - info.st_ctime > 0.05
    answer = parse(fd, *more)
    if len(_parsed) >= _REMEMBERED_FILES:
        _parsed.clear()
    if is_settled:
        _parsed[key] = answer
    return answer


def _read_pieces(fd: int, start: int, size: int) -> Iterator[bytes]:
    """A stretch of a file, in pieces that overlap by more than any text that we look for."""
    for at in range(start, start + size, _MIB // 4 - 256):
        yield os.pread(fd, min(_MIB // 4, start + size - at), at)


# ---- Models ----

# This is the limit of safetensors itself, and is more than the metadata of any GGUF.
_MAX_HEADER_SIZE = 100_000_000


class _Content(enum.Enum):
    WEIGHTS = "the weights of a model"
    INDEX = "the first shard of a split GGUF, whose tensors are all in the other shards"
    DATA = "tensors that are no evidence of a model, as in a data set or a cache"


class _Model(NamedTuple):
    """A model file. `seen` says how a process was seen to use it."""

    format: str
    content: _Content
    identity: str
    info: os.stat_result
    path: str
    seen: str = "opened"


def _model(fd: int) -> Optional[_Model]:
    """A GGUF file begins with those four letters. A safetensors file has no magic number: it begins
    with the length of its header, in eight bytes of which the last is zero, and that header is a
    JSON object, perhaps after some spaces."""
    head = os.pread(fd, 24, 0)  # For nearly every file, this is the only read.
    if head.startswith(b"GGUF"):
        name, content = "gguf", _cached(_gguf_content, fd)
    elif head[7:8] == b"\0" and head[8:].lstrip()[:1] in (b"{", b""):
        name, content = "safetensors", _cached(_safetensors_content, fd)
    else:
        return None
    info = os.fstat(fd)
    path = _short_text(os.readlink(f"/proc/self/fd/{fd}"))
    return _Model(name, content, _file_identity(info), info, path) if content else None


def _gguf_content(fd: int) -> Optional[_Content]:
    """After the magic number come the version and the count of tensors, in either byte order."""
    size, head = os.fstat(fd).st_size, os.pread(fd, 24, 0)
    if len(head) < 24:
        return None
    for byte_order in "<>":
        version, tensors = struct.unpack_from(f"{byte_order}4xIQ", head)
        if version in (2, 3):
            if 0 < tensors < size:
                return _Content.WEIGHTS
            metadata = _read_pieces(fd, 0, min(size, _MAX_HEADER_SIZE))
            if any(b"split.tensors.count" in piece for piece in metadata):
                return _Content.INDEX
    return None


def _safetensors_content(fd: int) -> Optional[_Content]:
    """Search the header, which may be too large to parse. Each tensor in it has "data_offsets".
    Inside a JSON string a quote is escaped, so these patterns can match only a key."""
    size, length = os.fstat(fd).st_size, int.from_bytes(os.pread(fd, 8, 0), "little")
    if length > min(_MAX_HEADER_SIZE, size - 8):
        return None
    content = None
    for piece in _read_pieces(fd, 8, length):
        if re.search(rb'"data_offsets"\s*:\s*\[', piece):
            content = _Content.DATA
            if size >= _MIB and re.search(rb'[".]weight"\s*:\s*\{', piece):
                return _Content.WEIGHTS
    return content


# ---- Runtimes ----


class _Build(NamedTuple):
    """One way to know a runtime. An ELF file is such a build if it has all that is given here."""

    runtime: str
    defines: Iterable[bytes] = ()
    strings: Iterable[bytes] = ()  # These are near the start of a read-only segment.
    links: Iterable[bytes] = ()


_BUILDS = [
    _Build("llama", defines=[b"llama_decode", b"llama_model_load_from_file"]),
    # llama.cpp used this name in 2024.
    _Build("llama", defines=[b"llama_decode", b"llama_load_model_from_file"]),
    # A static build has no symbols.
    _Build("llama", strings=[b"%s.attention.head_count_kv", b"GGML_ASSERT"]),
    _Build("ggml", defines=[b"ggml_graph_compute"]),
    _Build("ollama", defines=[b"llamaLog"]),
    # From 0.30, Ollama leaves inference to llama-server. This is Go's record of the main package.
    _Build("ollama-server", strings=[b"path\tgithub.com/ollama/ollama\n"]),
    _Build("pytorch", defines=[b"_ZN2at4_ops6matmul4callERKNS_6TensorES4_"]),
    _Build(
        "vllm", strings=[b"silu_and_mul(Tensor", b"fused_add_rms_norm(Tensor"], links=[b"libtorch"]
    ),
]
_OLLAMA = ("ollama", "ollama-server")


def _runtimes_in(fd: int, on_progress: Callable[[], None] = lambda: None) -> set[str]:
    """The runtimes that a file is a build of. A damaged file is none."""
    if os.pread(fd, 5, 0) != b"\x7fELF\x02":  # The 2 after the magic number means 64 bits.
        return set()
    try:
        elf = _Elf(fd)
        builds = list(filter(elf.has_symbols_of, _BUILDS))
    except (ArithmeticError, LookupError, struct.error):  # The file points outside itself.
        return set()
    missing = {text for build in builds for text in build.strings}
    read_since_found = 0
    for piece in elf.constants():
        missing = {text for text in missing if text not in piece}
        on_progress()
        # We read on for a MiB after a find, since Ollama has llama.cpp's strings and its own.
        if any(build.strings and missing.isdisjoint(build.strings) for build in builds):
            read_since_found += len(piece)
            if read_since_found > _MIB:
                break
    found = {build.runtime for build in builds if missing.isdisjoint(build.strings)}
    for ollama in _OLLAMA:
        # Ollama must not count as llama.cpp, since it opens models while it is idle.
        if ollama in found:
            return {ollama} | (found & {"ggml"})
    return found


_PT_LOAD = 1
_PT_DYNAMIC = 2
_PF_X = 0x1
_PF_W = 0x2
_DT_STRTAB = 5
_DT_SYMTAB = 6
_DT_STRSZ = 10
_DT_SONAME = 14
_DT_GNU_HASH = 0x6FFFFEF5
_ELF_HEADER = struct.Struct("32xQ16xH")  # We read e_phoff and e_phnum.
_ELF_SEGMENT = struct.Struct("IIQQ8xQ16x")
_ELF_SYMBOL = struct.Struct("I2xH16x")  # We read st_name and st_shndx.
# This has the number of buckets, the first hashed symbol, and the words in the bloom filter.
_GNU_HASH_HEADER = struct.Struct("III4x")
_WORD = struct.Struct("I")


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    size: int


class _Elf:
    """A 64-bit ELF file, read as the loader reads it: without section headers."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        size = os.fstat(fd).st_size
        start, count = _ELF_HEADER.unpack(os.pread(fd, _ELF_HEADER.size, 0))
        table = os.pread(fd, min(count, 64) * _ELF_SEGMENT.size, min(start, size))
        segments = [_Segment(*row) for row in _ELF_SEGMENT.iter_unpack(table)]
        self.loaded = [segment for segment in segments if segment.kind == _PT_LOAD]
        if any(segment.offset + segment.size > size for segment in self.loaded):
            raise LookupError
        self.tags: dict[int, int] = {}  # A fully static file has none.
        for segment in segments:
            if segment.kind == _PT_DYNAMIC:  # This lists tags and their values, up to a zero entry.
                table = self.read_at(segment.address, min(segment.size, 1 << 16))
                self.tags = dict(itertools.takewhile(any, struct.iter_unpack("QQ", table)))
                break

    def read_at(self, address: int, size: int) -> bytes:
        for segment in self.loaded:
            if 0 <= address - segment.address < segment.size:
                return os.pread(self.fd, size, segment.offset + address - segment.address)
        raise LookupError

    def fields(self, layout: struct.Struct, table: int, index: int = 0) -> tuple[int, ...]:
        return layout.unpack(self.read_at(table + index * layout.size, layout.size))

    def has_symbols_of(self, build: _Build) -> bool:
        return all(map(self.links, build.links)) and all(map(self.defines, build.defines))

    def links(self, library: bytes) -> bool:
        size = min(self.tags.get(_DT_STRSZ, 0), 4 * _MIB)
        return size > 0 and library in self.read_at(self.tags[_DT_STRTAB], size)

    def defines(self, name: bytes) -> bool:
        """Look a symbol up in the GNU hash table. One that is only imported has no section."""
        if _DT_GNU_HASH not in self.tags:
            return False
        count, first, bloom = self.fields(_GNU_HASH_HEADER, self.tags[_DT_GNU_HASH])
        buckets = self.tags[_DT_GNU_HASH] + _GNU_HASH_HEADER.size + 8 * bloom
        chains = buckets + count * _WORD.size
        name_hash = 5381
        for byte in name:
            name_hash = (name_hash * 33 + byte) % 2**32
        (start,) = self.fields(_WORD, buckets, name_hash % count)
        for index in range(start, start + 128) if start else ():
            # The lowest bit is set in a chain's last entry, and is no part of the hash.
            (chain_hash,) = self.fields(_WORD, chains, index - first)
            if chain_hash | 1 == name_hash | 1:
                offset, section = self.fields(_ELF_SYMBOL, self.tags[_DT_SYMTAB], index)
                found = self.read_at(self.tags[_DT_STRTAB] + offset, len(name) + 1)
                if section and found == name + b"\0":
                    return True
            if chain_hash & 1:
                break
        return False

    def constants(self) -> Iterator[bytes]:
        """The start of each read-only segment, in pieces. One with code counts only if it comes
        last, for then the linker has put the constants after the code, as it does on arm64."""
        read_only = [segment for segment in self.loaded if not segment.flags & _PF_W][:4]
        for segment in [each for each in read_only[:-1] if not each.flags & _PF_X] + read_only[-1:]:
            # In llama-server, web pages come before the strings, and CUDA adds to the code.
            size = (64 if segment.flags & _PF_X else 32) * _MIB
            if _DT_SONAME in self.tags:  # A GPU job maps gigabytes of such libraries.
                size = 4 * _MIB
            yield from _read_pieces(self.fd, segment.offset, min(segment.size, size))


# ==== 5 Approvals: records, what they bind, and revoke ============================================
#
# An approval is a file of root's that describes one launch. `run --approval` compares its launch
# with that, and sets an extended attribute on the run's cgroup. By that attribute, `watch` knows to
# spare the run and `revoke` finds it.

from collections import Counter

_OUTPUT_WORDS = {"out", "output", "outfile", "save"}
_MAX_ENTRIES = 1024  # Only this many files are looked at in a folder that an argument names.
_OWN_OUTPUT = "/dev/stdout /dev/stderr /dev/fd/1 /dev/fd/2 /proc/self/fd/1 /proc/self/fd/2".split()
# With more models in one approval, their identities would not fit in an extended attribute.
_MAX_MODELS = 500
_MAX_RECORD_SIZE = 4 * _MIB
_PATH_MAX = 4096


class _Allowance(NamedTuple):
    """What the processes of one run may load."""

    why_not: str  # This says why any other model is not approved, and what to do.
    identities: Collection[str] = ()  # These very files were checked at the launch.
    digests: Collection[str] = ()
    arguments: Collection[str] = ()
    name: Optional[str] = None


_NOT_APPROVED = _Allowance(
    "it was not started by `run --approval`; approve it, and start it that way"
)


class _Approvals:
    """Root's folder of approvals. Each is one record, with a checksum that is called its seal."""

    def __init__(self, folder: _Path) -> None:
        if not _is_root():
            raise Refused("only root reads approvals and what others map; use sudo", "privilege")
        self.folder = os.path.realpath(folder)
        try:
            info = os.stat(self.folder)
            # An inode is the same under any name. It is not reused while a run has a record open.
            self.inode: Optional[list[int]] = [info.st_dev, info.st_ino]
        except (FileNotFoundError, NotADirectoryError):
            self.inode = None
        except OSError as error:
            raise Refused(f"{error}; check --state-dir") from error

    def approve(self, name: str, launch: _Launch, models: Collection[str]) -> _Json:
        path = self.path(name)
        if os.path.lexists(path):
            raise Refused(f"{name} is approved already; revoke it first", "approval")
        try:
            approved = _find_models(models)
            _require_named_models([*_input_paths(launch.argv), *models], approved)
            record = _make_record(name, _make_binding(_with_one_program(launch), approved))
            text = json.dumps(record, indent=2)
            if not record["binding"]["executable"]:
                raise Refused(f"{launch.argv[0]} is no program; check it", "not_executable")
            if len(text) >= _MAX_RECORD_SIZE:
                raise Refused("the record would pass 4 MiB; shorten the command", "bad_value")
            self.store(path, text)
        except OSError as error:
            raise Refused(f"{error}; check that path, and --state-dir") from error
        _sync_folder(path)
        return {"result": "APPROVED", **record}

    def store(self, path: str, text: str) -> None:
        """Write a record whole or not at all, and never over another. A failure leaves no temporary
        file and no new folder."""
        with ExitStack() as cleanup:
            for slash in re.finditer("(?<=.)/", path):  # Each slash but the first ends a folder.
                folder = path[: slash.start()]
                if _is_gone(folder):
                    os.mkdir(folder, 0o700 if folder == self.folder else 0o755)
                    # This rmdir fails, as it should, if the record has been stored.
                    cleanup.callback(_LIBC.rmdir, os.fsencode(folder))
            _require_unreplaceable(self.folder)
            draft = f"{path}.{os.getpid()}"
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                cleanup.callback(os.unlink, draft)
                print(text, file=file, flush=True)
                os.fsync(file)
            os.link(draft, path)

    def revoke(self, name: str) -> _Json:
        """Runs are found by their attributes alone, so this works once the record is gone too."""
        path = self.path(name)
        _require_passed(map(_run_check, _REQUIRED_CHECKS))
        mount = _find_host().mount
        sees_all = _require_visible_runs(mount)
        with ExitStack() as cleanup:
            record = None
            with suppress(FileNotFoundError, NotADirectoryError):
                record = _open(cleanup, path, _O_PATH | os.O_NOFOLLOW)
                os.unlink(path)
            runs, kills, doubts = self.end_runs(mount, name)
            if record is None and not runs and not doubts:
                raise Refused(f"{name} is not approved; see what `approvals` lists", "approval")
            # From a container we cannot see a run that is outside, but we can see its lock.
            if not (sees_all or _wait_until_unlocked(record)):
                doubts.append("a run may be alive outside this cgroup namespace")
        if record is not None:
            _sync_folder(path)
        if doubts:
            raise Unproven(f"revoked, but {doubts[0]}; revoke it again", "approval", kills=kills)
        return {"result": "REVOKED", "name": name, "kills": kills}

    def end_runs(self, mount: str, name: str) -> tuple[list[str], list[_Json], list[str]]:
        """Kill each run of this approval. Return their cgroups, the receipts, and any doubts."""

        def is_ours(text: bytes) -> bool:
            """The folder is known by its path or its inode. Release 1.0.0 stored only the path."""
            xattr = json.loads(text)
            has_path = os.path.dirname(xattr["path"]) == self.folder
            return name == xattr["name"] and bool(has_path or xattr.get("folder", []) == self.inode)

        def find_more() -> None:
            try:
                # We make cgroups by path, so none of ours has one that is too long to use.
                for folder in _walk_cgroups(mount, lambda path: len(os.fsencode(path)) < _PATH_MAX):
                    is_new = folder.endswith("/target") and folder not in runs
                    if is_new and any(map(is_ours, _approval_xattrs(folder))):
                        runs.append(folder)
            except OSError as error:
                doubts.append(f"not every cgroup could be read ({error})")

        runs: list[str] = []
        doubts: list[str] = []
        kills = []
        find_more()
        for directory in runs:
            receipt, failure = _catch_failure(partial(kill_cgroup, directory))
            was_empty = failure and failure._code == "no_such_process"
            if was_empty or (isinstance(failure, Refused) and _is_gone(directory)):
                find_more()  # The run has ended by itself, or another kill has just moved it.
                continue
            kills.append(receipt)
            if failure:
                doubts.append("a run may be alive")
        return runs, kills, doubts

    def listing(self) -> _Json:
        records, problems, files = [], [], []
        try:
            files = sorted(os.listdir(self.folder))
        except FileNotFoundError:
            pass
        except NotADirectoryError:
            problems.append(f"{_short_text(self.folder)} is not a folder; move it away")
        for file in files:
            try:
                if not file.endswith(".json"):
                    raise Refused(f"{self.folder}/{file} is no record; move it away")
                records.append(self.load(file.removesuffix(".json")))
            except (Refused, OSError) as problem:
                problems.append(_short_text(problem))
        return {"approvals": records, "problems": problems}

    def path(self, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise Refused(f"{name!r} is no name; use up to 100 letters, digits, _.-", "bad_value")
        return f"{self.folder}/{name}.json"

    def load(self, name: str) -> _Json:
        """Refused says that the record approves nothing. OSError says that we cannot tell."""
        path = self.path(name)
        missing = (FileNotFoundError, NotADirectoryError)
        with suppress(*missing, ValueError, LookupError, TypeError, RecursionError):
            _require_unreplaceable(self.folder)
            _require_unreplaceable(path)
            text = _examine(path, lambda fd: os.read(fd, _MAX_RECORD_SIZE))
            record: _Json = json.loads(text or "")
            if record == _make_record(name, record["binding"]):
                return record
        raise Refused(f"{path} is missing or damaged; approve it afresh", "approval")

    def allowance(self, run: str) -> _Allowance:
        """What a run may load. That is nothing, unless its attribute names a current approval."""
        if _missing_capabilities("CAP_SYS_ADMIN") and self.listing()["approvals"]:
            raise PermissionError("without CAP_SYS_ADMIN, a run's approval cannot be read")
        why_not, identities, digests, arguments, name = _NOT_APPROVED.why_not, [], [], [], None
        for xattr in map(json.loads, _approval_xattrs(run)):  # A kill's cgroup can have several.
            problem = f"is revoked or damaged, or is not in {self.folder}; check --state-dir"
            with suppress(Refused):
                record = self.load(xattr["name"])
                problem = f"was replaced, or is not the one in {self.folder}; start it again"
                if record["seal"] == xattr["seal"]:
                    problem = "does not cover this model's content; approve it afresh"
                    name = xattr["name"]
                    identities += xattr["models"]
                    digests += record["binding"]["models"].values()
                    arguments += _possible_paths(record["binding"]["arguments"])
            why_not = _short_text(f"its approval {xattr['name']} {problem}")
        os.stat(run)  # If the cgroup is gone or out of sight, we cannot tell, so this raises.
        return _Allowance(why_not, identities, digests, set(arguments), name)


class _ApprovedLaunch:
    """One approval, as `run` uses it. It is made only if the launch is as approved."""

    def __init__(self, folder: _Path, name: str, request: _Request) -> None:
        self.approvals = _Approvals(folder)
        self.record = self.approvals.load(name)
        binding = self.record["binding"]
        if not request.argv:  # With no command, all that is not given is as approved.
            is_online = binding["allow_network"] and not request.block_network
            request = request._replace(
                argv=binding["arguments"],
                user=binding["uid"] if request.user is None else request.user,
                env={**binding["env"], **(request.env or {})},
                allow_network=request.allow_network or is_online,
            )
        self.launch = _with_one_program(_plan_launch(request))
        # The identities are taken before the digests, so a model that is swapped in between fails
        # one check or the other.
        models = {path: _model_at(path) for path in binding["models"]}
        self.identities = [model.identity for model in models.values() if model]
        present = [os.path.realpath(path) for path in models if models[path]]
        _require_same(_make_binding(self.launch, present), binding)

    def label_cgroup(self, cleanup: ExitStack, cgroup: _Cgroup) -> None:
        """Set the attribute, and then read the record again. `revoke` deletes the record and then
        looks for attributes, so if the two race, at least one of them sees the other."""
        name, seal = self.record["name"], self.record["seal"]
        path = self.approvals.path(name)
        xattr = {"path": path, "name": name, "seal": seal, "models": self.identities}
        xattr["folder"] = self.approvals.inode
        os.setxattr(cgroup.path, _APPROVAL_XATTR, json.dumps(xattr).encode())
        with suppress(FileNotFoundError):  # If the record is gone, the load below refuses.
            # We hold this lock for as long as the run lasts. It shows the run to a `revoke` that is
            # in a container and cannot see our cgroup.
            fcntl.flock(_open(cleanup, path), fcntl.LOCK_SH)
        if self.approvals.load(name) != self.record:
            raise Refused(f"{name} has just been revoked; see `approvals`", "approval")


_Part5.check_approval = _ApprovedLaunch


def _make_record(name: str, binding: _Json) -> _Json:
    seal = hashlib.sha256(json.dumps(binding, sort_keys=True).encode()).hexdigest()
    return {"format": 1, "name": name, "binding": binding, "seal": seal}


def _make_binding(launch: _Launch, models: Iterable[str]) -> _Json:
    """All that an approval binds. Any named file that is not a model might be a script, so it is
    hashed, and the user must not be able to replace it."""
    uid = launch.account.pw_uid
    if uid == 0:
        reason = "root can replace any file, so its workloads cannot be approved; name another user"
        raise Refused(reason, "replaceable")
    digests = {path: _digest_at(path) for path in models}

    def hash_files(names: Iterable[str]) -> dict[str, str]:
        found = {}
        for name in names:
            path = os.path.join(os.getcwd(), launch.cwd, name)
            if os.path.isfile(path) and os.path.realpath(path) not in digests:
                _require_unreplaceable(path, uid)
                found[os.path.realpath(path)] = _digest_at(path)
        return found

    (program,) = launch.programs
    programs = [program, _interpreter(os.path.join(launch.cwd, program)) or program]
    files = [name for name in _possible_paths(launch.argv) if name not in programs + _OWN_OUTPUT]
    return {
        "uid": uid,
        "arguments": launch.argv,
        "env": launch.env,
        "allow_network": launch.allow_network,
        "executable": hash_files(programs),
        "files": hash_files(files),
        "models": digests,
    }


def _require_same(now: _Json, approved: _Json) -> None:
    differences = ", ".join(key for key in now if now[key] != approved[key])
    files = set()
    for key in ("executable", "files", "models"):  # Each of these maps real paths to digests.
        files |= {path for path, _ in now[key].items() ^ approved[key].items()}
    if differences:
        what = ", ".join(sorted(files)) or "the launch"
        reason = f"not as approved: {differences}; compare {what} with `approvals`"
        raise Refused(reason, "approval")


def _possible_paths(argv: list[str]) -> list[str]:
    """What could be a path: each argument, and the value in --option=value."""
    return [text for word in argv[1:] for text in (word, word.partition("=")[2]) if text]


def _input_paths(argv: list[str]) -> list[str]:
    """What could be a path, but for the values of -o, --output and the like."""
    words = Counter(_possible_paths(argv))
    for word, following in zip(argv, argv[1:]):
        option, equals, value = word.partition("=")
        is_long = option.startswith("--") and _OUTPUT_WORDS & set(re.split("[_-]", option))
        if option == "-o" or is_long:
            words[value if equals else following] -= 1
    return [word for word, count in words.items() if count > 0]


def _with_one_program(launch: _Launch) -> _Launch:
    """An approval binds one executable, so the child must not go on to another in PATH."""
    programs = _find_programs(launch, launch.cwd)
    for program in programs:
        path = os.path.join(launch.cwd, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return launch._replace(programs=[program])
    return launch._replace(programs=programs[:1])


def _require_unreplaceable(path: str, uid: Optional[int] = None, above: bool = False) -> None:
    """Refuse a path that this user, or with None anyone but root, could change or redirect."""
    info = os.lstat(path)
    parent = os.path.dirname(path)
    owned = info.st_uid != 0 if uid is None else info.st_uid == uid
    shared = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if stat.S_ISLNK(info.st_mode):
        _require_unreplaceable(os.path.join(parent, os.readlink(path)), uid, above)
        shared = False  # The mode of a symlink means nothing.
    # In a sticky folder, others can add names but cannot replace ours.
    if above and info.st_mode & stat.S_ISVTX:
        shared = False
    if owned or shared:
        raise Refused(f"the user could replace {path}; chown root, chmod go-w", "replaceable")
    if parent != path:
        _require_unreplaceable(parent, uid, above=True)


def _digest(fd: int, on_progress: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256()
    for piece in iter(lambda: os.read(fd, _MIB), b""):
        digest.update(piece)
        on_progress()
    return digest.hexdigest()


def _digest_at(path: str) -> str:
    with ExitStack() as cleanup:
        return _digest(_open(cleanup, path))


def _model_at(path: str) -> Optional[_Model]:
    with _suppress_errno(*_NO_FILE):
        return _examine(path, _model)
    return None


def _find_models(paths: Iterable[str]) -> set[str]:
    """The real paths of these models, and of the models in and below these folders."""
    found: set[str] = set()
    for given in paths:
        queue, seen = [given], set()
        for path in map(os.path.realpath, queue):  # A Hugging Face cache is made of symlinks.
            if path not in seen and os.path.isdir(path):
                queue += [f"{path}/{name}" for name in os.listdir(path)]
            seen.add(path)
        models = set(filter(_model_at, seen))
        if not models:
            reason = f"{given} is no GGUF or safetensors model, and holds none; check it"
            raise Refused(reason, "bad_value")
        found |= models
    if len(found) > _MAX_MODELS:
        raise Refused(f"that is more than {_MAX_MODELS} models; name fewer", "bad_value")
    return found


def _require_named_models(words: Iterable[str], approved: set[str]) -> None:
    """Refuse words that name a model which is not approved, since `watch` would kill the command
    for it. A folder counts if it holds models, and none of them is approved."""

    def is_missing(*paths: str) -> bool:
        models = {path: _model_at(path) for path in paths}
        weights = [path for path, one in models.items() if one and one.content is _Content.WEIGHTS]
        return bool(weights) and approved.isdisjoint(map(os.path.realpath, weights))

    missing: set[str] = set()
    for word in words:
        if not os.path.isdir(word):
            missing.update(filter(is_missing, _files_meant_by(word)))
        elif is_missing(*(f"{word}/{entry}" for entry in _list_folder(word)[:_MAX_ENTRIES])):
            missing.add(word)
    if missing:
        reason = f"the command would load {', '.join(sorted(missing))}; add that to --model"
        raise Refused(reason, "bad_value")


def _files_meant_by(word: str) -> Iterator[str]:
    """A word may list files, as in a.gguf,b.gguf:0.5. One shard of a model leads to the others."""
    for name in [word] if os.path.exists(word) else re.split(r"(?::[-+.\de]+)?(?:,|$)", word):
        yield name
        shard = re.fullmatch(r"(.*-)\d{5}(-of-(00\d{3})\.(?:gguf|safetensors))", name)
        if shard:
            yield from (f"{shard[1]}{number + 1:05}{shard[2]}" for number in range(int(shard[3])))


def _require_capabilities(purpose: str, *names: str) -> None:
    missing = _missing_capabilities(*names)
    # In a user namespace, capabilities reach neither trusted attributes nor others' processes.
    # Outside one, uid_map maps every uid to itself.
    if missing or _read("/proc/self/uid_map").split() != ["0", "0", str(2**32 - 1)]:
        reason = f"{purpose} takes {missing or ', '.join(names)}; use sudo, in no user namespace"
        raise Refused(reason, "privilege")


def _require_visible_runs(mount: str) -> bool:
    """Refuse unless we see all of our container's cgroups. Say whether we see the host's too."""
    _require_capabilities("seeing approved runs", "CAP_SYS_ADMIN")
    if _is_gone(f"{mount}/cgroup.type"):  # Only the host's root cgroup lacks this file.
        return True
    with suppress(PermissionError):
        if os.readlink("/proc/self/ns/cgroup") == os.readlink("/proc/1/ns/cgroup"):
            return False
    raise Refused("this cgroup namespace may hide approved runs; revoke outside it", "cgroup2")


def _wait_until_unlocked(record: Optional[int]) -> bool:
    """Whether every run has let go of its lock on a record. We cannot tell if the record was gone
    already, or was a symlink, since a run locks the file that a symlink leads to."""

    def is_unlocked() -> bool:
        with suppress(BlockingIOError), open(f"/proc/self/fd/{record}", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    is_regular = record is not None and stat.S_ISREG(os.fstat(record).st_mode)
    return is_regular and _wait_until(is_unlocked)


# ==== 6 Observer: the child process that learns of opens and looks at processes ===================
#
# The observer only reads, and sends what it finds to the supervisor in part 7. A listener thread
# for each fanotify group notes which files a process has opened, and puts that process in a queue.
# One worker thread gives each queued process a short turn. A sweep gives every process a turn.
# Any read of a workload's file can hang, so a thread that is stuck is replaced by a new one.

import queue
from collections import OrderedDict, deque

_SWEEP_SECONDS = 15
_TURN_SECONDS = 0.1  # After this long, a new worker takes over the queue.
_HANG_SECONDS = 1.0  # After this long without progress, a read counts as hung.
_SWEEP_SLICE_SECONDS = 0.01  # A sweep has the worker for this long at a time.
_PAUSE_SECONDS = 0.5  # An open after so long a pause may be the start of a load.
_NEW_SECONDS = 2.0  # For this long after such an open, its process may go ahead in the queue.
_MAX_REPORTS = 32  # A dry run reports this many models of one workload.
_Task = Callable[[], None]


class _Observer:
    """The observer of `scan` runs `sweep_once`, and that of `watch` runs `watch`."""

    def __init__(
        self, uids: set[int], approvals: _Approvals, groups: list[int], dry_run: bool = False
    ) -> None:
        self.uids = uids
        self.approvals = approvals
        self.groups = groups  # The first of these fanotify groups gives handles. There may be none.
        self.dry_run = dry_run  # A dry run reports every unapproved model, and not just the first.
        self.sends_every_runtime = True  # After its first sweep, `watch` wants only what to kill.
        self.outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.on_hang: dict[int, _Task] = {}  # If the turn of this pid hangs, this is done for it.
        self.queue = _Queue()
        self.mounts = _Mounts(self)
        self.histories: dict[int, dict[tuple[int, int], _History]] = {}
        self.digests: dict[str, str] = {}  # These are the SHA-256 of models, by their identity.
        self.hashing: dict[str, float] = {}  # An unfinished hash has the clock of its progress.
        self.sweep_cache = _Cache({}, {})
        self.sweep_began = 0  # This is in clock ticks since boot.
        self.sweep_wanted = threading.Event()

    def sweep_once(self) -> None:
        self.sweep()
        _wait_until(self.queue.is_idle, inf)
        self.send("end")

    def watch(self) -> None:
        _raise_descriptor_limit(ExitStack())  # Each event brings a pidfd.
        if self.groups:
            self.mounts.start()
        while True:
            self.sweep()
            _wait_until(self.queue.is_idle, 1)
            self.send("swept")
            self.sends_every_runtime = False
            time.sleep(1)
            self.sweep_wanted.wait(_SWEEP_SECONDS - 1 if self.groups else 0)

    def serve(self, task: _Task, channel: socket.socket) -> None:
        """The main thread starts the others and passes on their messages, so only it ever waits for
        the supervisor. It ends the observer once a message cannot be sent."""
        workers = [_Worker(self, self.wait_for_turn, _TURN_SECONDS)]
        for group in self.groups:
            workers.append(_Worker(self, _Listener(self, group).wait, _HANG_SECONDS))
        self.start_thread(task)
        next_check = 0.0
        while True:
            began = monotonic()
            with suppress(queue.Empty):
                _send_json(channel, self.outbox.get(timeout=_TURN_SECONDS))
            # If that took longer than it should, the other threads may have had no CPU either.
            self.queue.clock += min(monotonic() - began, _TURN_SECONDS)
            workers = [worker.replaced_if_stuck() for worker in workers]
            if monotonic() > next_check:
                next_check = monotonic() + _HANG_SECONDS / 2
                self.report_hung_turns()
                self.send("alive")

    def send(self, event: str, **facts: object) -> None:
        self.outbox.put([event, facts])

    def start_thread(self, task: _Task) -> threading.Thread:
        """If the task fails, the supervisor is told, and it ends the observer."""

        def run_task() -> None:
            try:
                task()
            except Exception as error:
                self.outbox.put({"failure": _reason_and_code(error)})

        thread = threading.Thread(target=run_task)
        thread.start()
        return thread

    def sweep(self) -> None:
        """Give each process a turn, and wait until the last of those has begun."""
        self.sweep_wanted.clear()
        self.sweep_cache, self.sweep_began = _Cache({}, {}), _ticks_since_boot()
        for pid in list(self.histories):
            if _is_gone(f"/proc/{pid}"):
                self.histories.pop(pid, None)
        with self.queue.lock:
            self.queue.unswept.extend(_all_pids())
            self.queue.lock.notify()
        _wait_until(lambda: not self.queue.unswept, inf)

    def wait_for_turn(self) -> _Task:
        return partial(self.take_turn, *self.queue.get())

    def take_turn(self, pid: int, is_sweep: bool) -> None:
        known = self.sweep_cache if is_sweep else _Cache({}, {})
        try:
            if self.in_scope(pid) and (not is_sweep or self.may_have_runtime(pid)):
                history = self.history_of(pid)
                self.queue.finish(pid, _Turn(self, history, known).take(is_sweep), history.woke)
                return
        except OSError as error:
            self.report_uninspected(pid, _short_text(error))
        self.queue.finish(pid)

    def may_have_runtime(self, pid: int) -> bool:
        """The quick test of a sweep. Most processes have no runtime, and need no more than this."""
        reader = _Reader(pid, self.sweep_cache, partial(self.queue.note_progress, pid))
        return bool(reader.runtimes() or reader.problems)

    def in_scope(self, pid: int) -> bool:
        return pid != os.getpid() and (not self.uids or _effective_uid(pid) in self.uids)

    def history_of(self, pid: int) -> "_History":
        """An exec moves the stack, so each program that a process runs has its own history."""
        entry = _stat(pid)
        new = _History(_ProcessId(pid, entry.started))
        return self.histories.setdefault(pid, {}).setdefault((entry.started, entry.stack), new)

    def report_uninspected(self, pid: int, reason: str) -> None:
        if _is_exiting(pid):
            self.histories.pop(pid, None)
        else:
            self.send("uninspected", pid=pid, reason=reason)

    def report_hung_turns(self) -> None:
        turns = self.queue.turns
        with self.queue.lock:
            for pid, progress in list(turns.items()):
                if _is_gone(f"/proc/{pid}"):  # The next process with this pid must get its turns.
                    self.queue.finish(pid)
                elif self.queue.clock - progress > _HANG_SECONDS:
                    turns[pid] = inf
                    with suppress(ProcessLookupError):
                        if self.in_scope(pid):
                            self.send("uninspected", pid=pid, reason="reading it hangs")
                            self.on_hang.pop(pid, lambda: None)()

    def report_lost_events(self, **whose: int) -> None:
        self.sweep_wanted.set()
        self.send("overflow", **whose)


class _Worker:
    """A thread that waits for a task and does it, again and again."""

    def __init__(self, observer: _Observer, wait: Callable[[], _Task], limit: float) -> None:
        self.observer = observer
        self.wait = wait
        self.limit = limit
        self.busy_since = inf
        self.is_replaced = False
        observer.start_thread(self.work)

    def work(self) -> None:
        while not self.is_replaced:
            task = self.wait()
            self.busy_since = monotonic()
            task()
            self.busy_since = inf

    def replaced_if_stuck(self) -> "_Worker":
        """Return the worker that is to take the next task. A stuck one ends after its own."""
        if monotonic() - self.busy_since > self.limit:
            with suppress(RuntimeError):  # There is no room for a thread, so we try again later.
                successor = _Worker(self.observer, self.wait, self.limit)
                self.is_replaced = True
                return successor
        return self


class _Queue:
    """The pids that want a turn. Each is here once, and has only one turn at a time."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.due: dict[int, float] = {}  # Each has the time at which it wants its turn.
        self.woke: dict[int, float] = {}  # Each has the time of its first open after a pause.
        self.is_newests_turn = itertools.cycle([True, False])
        self.unswept: deque[int] = deque()
        self.slice_end = 0.0  # When its slice ends, the sweep waits in line as of this time.
        self.clock = 0.0  # This counts only the seconds in which the observer could run.
        # An unfinished turn has the clock of its last progress, or `inf` once it is reported hung.
        self.turns: dict[int, float] = {}

    def put(self, pid: int, when: float, woke: float) -> None:
        with self.lock:
            if when < inf:
                self.due[pid] = min(when, self.due.get(pid, inf))
                self.woke[pid] = max(woke, self.woke.get(pid, woke))
            self.lock.notify()

    def get(self) -> tuple[int, bool]:
        """Wait for the next pid, and say whether it is the sweep's. Every other turn goes to the
        process that woke last, while it is new, so that a load waits behind no backlog. The rest go
        to the one that has waited longest, or to the sweep if that has waited longer."""
        with self.lock:
            while True:
                now = monotonic()
                if self.unswept and now < self.slice_end:
                    pid = self.unswept.popleft()
                    if pid not in self.turns:
                        self.note_progress(pid)
                        return pid, True
                    continue
                waiting = {pid: when for pid, when in self.due.items() if pid not in self.turns}
                earliest = min(waiting.values(), default=inf)
                if earliest <= now and next(self.is_newests_turn):
                    ready = (pid for pid in waiting if waiting[pid] <= now)
                    newest = max(ready, key=self.woke.__getitem__)
                    if now < self.woke[newest] + _NEW_SECONDS:
                        return self.begin(newest), False
                if self.unswept and self.slice_end < earliest:
                    self.slice_end = now + _SWEEP_SLICE_SECONDS
                elif earliest <= now:
                    return self.begin(min(waiting, key=self.due.__getitem__)), False
                else:
                    self.lock.wait(min(earliest - now, _SWEEP_SECONDS))

    def begin(self, pid: int) -> int:
        del self.due[pid], self.woke[pid]
        self.note_progress(pid)
        return pid

    def note_progress(self, pid: int) -> None:
        self.turns[pid] = self.clock

    def finish(self, pid: int, next_turn: float = inf, woke: float = -inf) -> None:
        with self.lock:
            self.turns.pop(pid, None)
            self.put(pid, next_turn, woke)

    def is_idle(self) -> bool:
        """Whether every turn is over, or has been reported as hung."""
        with self.lock:
            return not self.due and set(self.turns.values()) <= {inf}


# ---- Listeners: which process has opened which file? ----

_FAN_CLOSE_NOWRITE = 0x10
_FAN_OPEN = 0x20
_FAN_Q_OVERFLOW = 0x4000
_FAN_EPIDFD = -2
_EVENT = struct.Struct("I4xQii")  # fanotify_event_metadata: event_len, mask, fd, pid
_INFO_HEADER_SIZE = 4  # A fanotify_event_info_header comes before the file's handle.
_PIDFD_INFO = struct.Struct("4xi")  # fanotify_event_info_pidfd, which ends each event
_OPENS_WITHOUT_RUNTIME = 8192  # This many are kept for each process, in case it gets a runtime.
_OPENS_WITH_RUNTIME = 1 << 17
_REMEMBERED_MODELS = 256


class _ProcessId(NamedTuple):
    """The start time tells a process from any later one with its pid."""

    pid: int
    started: int


# An opened file is known by its filesystem's id and a file_handle, or else by its path and inode.
_OpenedFile = Union[bytes, tuple[str, int]]


class _History:
    """What one process has opened, and when to look at it. Most runtimes close a model once they
    have read it, so a look alone would miss it."""

    def __init__(self, process: _ProcessId) -> None:
        self.process = process
        self.unread: OrderedDict[_OpenedFile, int] = OrderedDict()  # The values are event masks.
        self.models_opened: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_MODELS)
        self.models_read: deque[_Model] = deque(maxlen=_REMEMBERED_MODELS)
        self.reported: set[str] = set()  # A dry run has sent these paths of unapproved models.
        self.has_runtime = False
        self.plain_code_size: Optional[list[str]] = None  # With this much code it had no runtime.
        self.woke = self.last_open = self.last_evidence = self.rest_until = -inf
        self.next_look = inf
        self.failed_looks = 0

    def note_model(self, mask: int, model: _Model) -> None:
        """An open does not say whether it was for reading, but the close does. A close alone is no
        evidence, since the kernel puts it down to the last holder, such as a child at its exec."""
        file = (model.info.st_dev, model.info.st_ino)
        if mask & _FAN_OPEN and file not in self.models_opened:
            self.models_opened.append(file)
        is_new = all(model.identity != other.identity for other in self.models_read)
        if mask & _FAN_CLOSE_NOWRITE and file in self.models_opened and is_new:
            self.models_read.append(model)


class _Listener:
    """Reads one fanotify group. The first group gives file handles, and the others descriptors."""

    def __init__(self, observer: _Observer, group: int) -> None:
        self.observer = observer
        self.group = group
        self.gives_handles = group == observer.groups[0]

    def wait(self) -> _Task:
        if self.gives_handles:
            time.sleep(0.003)  # Meanwhile the kernel merges the events of a busy job.
        _readable([self.group], -1)
        return self.read

    def read(self) -> None:
        # To give a descriptor the kernel opens the file, which can hang, so we ask for one event.
        size = 1 << 16 if self.gives_handles else _EVENT.size + _PIDFD_INFO.size
        try:
            self.note_events(os.read(self.group, size))
        except BlockingIOError:
            pass
        except OSError:  # The kernel drops an event whose file it cannot open, as on NFS.
            self.observer.report_lost_events()

    def note_events(self, data: bytes) -> None:
        openers: dict[int, Optional[_History]] = {}
        end = 0
        with ExitStack() as cleanup:
            while end < len(data):
                length, mask, fd, pid = _EVENT.unpack_from(data, end)
                start, end = end + _EVENT.size + _INFO_HEADER_SIZE, end + length
                (pidfd,) = _PIDFD_INFO.unpack_from(data, end - _PIDFD_INFO.size)
                if fd >= 0:
                    cleanup.callback(_LIBC.close, fd)  # This can hang on FUSE, so it comes last.
                if mask & _FAN_Q_OVERFLOW or pidfd == _FAN_EPIDFD:
                    self.observer.report_lost_events()
                elif pidfd >= 0:  # The opener was there at the read, so any of its pidfds will do.
                    if pid not in openers:
                        openers[pid] = self.find_opener(pid, pidfd)
                    os.close(pidfd)
                    history = openers[pid]
                    if history:
                        file = data[start : end - _PIDFD_INFO.size] if fd < 0 else _location_of(fd)
                        history.unread[file] = history.unread.pop(file, 0) | mask
            for history in filter(None, openers.values()):
                self.ask_for_turn(history)

    def find_opener(self, pid: int, pidfd: int) -> Optional[_History]:
        """The history of an event's process, if that is still running and in scope."""
        try:
            history = self.observer.history_of(pid) if self.observer.in_scope(pid) else None
            if not _readable([pidfd]):  # Once it has ended, its pid may be another's.
                return history
        except ProcessLookupError:
            pass
        except OSError:
            self.observer.report_lost_events()
        return None

    def ask_for_turn(self, history: _History) -> None:
        pid, limit = history.process.pid, _OPENS_WITHOUT_RUNTIME
        if history.has_runtime:
            limit = _OPENS_WITH_RUNTIME
            if len(history.unread) > limit:
                self.observer.report_lost_events(pid=pid)
        while len(history.unread) > limit:
            history.unread.popitem(last=False)
        now = monotonic()
        if now > history.last_open + _PAUSE_SECONDS:  # A data loader never pauses.
            history.woke = now
        history.last_open = now
        self.observer.queue.put(pid, max(now, history.rest_until), history.woke)


def _location_of(fd: int) -> tuple[str, int]:
    """We do not keep the descriptor itself, since that would keep its mount busy."""
    return os.readlink(f"/proc/self/fd/{fd}"), _fdinfo(os.getpid(), fd).inode


# ---- A turn: is this process a match, and is it approved? ----


class _Profile(NamedTuple):
    name: str
    model_format: str
    runtimes: set[str]
    seen: Collection[str] = ("opened", "mapped", "open", "argument")  # These ways count.
    servers: Collection[str] = ()  # A parent with one of these would only start it again.
    except_verbs: Collection[str] = ()  # It is no match if its first argument is one of these.


# Ollama's client, server and runner are one file. All handle models, but only the runner runs one.
_OLLAMA_VERBS = "serve start create show pull push run stop cp rm".split()
# A match is a model together with runtimes. The first profile that fits is the one.
_PROFILES = [
    _Profile("content.gguf-ollama", "gguf", {"ollama", "ggml"}),
    _Profile("content.gguf-llama", "gguf", {"llama"}, servers=_OLLAMA),
    _Profile("content.gguf-ollama", "gguf", {"ollama"}, ["mapped", "argument"], (), _OLLAMA_VERBS),
    _Profile("content.gguf-pytorch", "gguf", {"pytorch"}, ["mapped"]),
    _Profile("content.safetensors-vllm", "safetensors", {"vllm", "pytorch"}),
    _Profile("content.safetensors-pytorch", "safetensors", {"pytorch"}),
]
_FILES_PER_TURN = 32
_MAX_FAILED_LOOKS = 8


class _Cache(NamedTuple):
    """What the turns of one sweep share, so that it takes linear time. Others start afresh."""

    runtimes: dict[str, set[str]]  # These are the runtimes in each mapped file.
    tops: dict[tuple[_ProcessId, frozenset[str]], _ProcessId]


class _Turn:
    """One turn of one process: read a few files that it has opened, and look at it if need be."""

    def __init__(self, observer: _Observer, history: _History, known: _Cache) -> None:
        self.observer = observer
        self.history = history
        self.known = known
        self.pid = history.process.pid
        self.waits_for_hash = False
        self.note_progress = partial(observer.queue.note_progress, self.pid)

    def take(self, is_sweep: bool) -> float:
        """Return the time of its next turn. Until a look has shown a runtime, no file that the
        process has opened is read, because opening a file breaks a lease on it."""
        history = self.history
        if len(history.reported) > _MAX_REPORTS:
            history.unread.clear()
            return inf
        if is_sweep:
            history.plain_code_size = None
        if history.has_runtime and self.read_opens():
            history.next_look = history.last_evidence = monotonic()
        if is_sweep or not history.has_runtime or history.next_look <= monotonic():
            history.next_look = self.look()
        return monotonic() if history.has_runtime and history.unread else history.next_look

    def look(self) -> float:
        """Look at the process, and return the time of the next look."""
        history, began, reader = self.history, monotonic(), self.reader_of(self.pid)
        # A process gains a runtime only by mapping code, so most looks need read only this.
        code_size = re.findall(r"\nVm(?:Exe|Lib):.*", _read_proc(reader.task, "status"))
        runtimes = set() if code_size == history.plain_code_size else reader.runtimes()
        history.plain_code_size = None if runtimes or reader.problems else code_size
        history.has_runtime = bool(runtimes)
        # No open gets it another turn during this rest, so a busy process leaves time for others.
        rest = 0.001 if runtimes else min(10 * (monotonic() - began), 0.01)
        history.rest_until = began + rest
        try:
            if runtimes and self.judge_process(reader, runtimes):
                return inf
        except OSError as error:
            reader.problems.append(_short_text(error))
        history.failed_looks = history.failed_looks + 1 if reader.problems else 0
        if reader.problems:  # A process spoils a look by an exec or an munmap, so we try again.
            if history.failed_looks < _MAX_FAILED_LOOKS and not _is_exiting(self.pid):
                return began + 0.001 * (1 << history.failed_looks)
            self.observer.report_uninspected(self.pid, reader.problems[0])
        if self.waits_for_hash:
            return began + 0.5
        # A file is mapped some time after it is opened, so we look again at doubling intervals.
        since, span = (history.last_evidence, 7.5) if runtimes else (history.last_open, 0.2)
        return began + max(began - since, rest) if began < since + span else inf

    def reader_of(self, pid: int) -> "_Reader":
        return _Reader(_live_thread(pid), self.known, self.note_progress)

    def read_opens(self) -> bool:
        """Read a few of the files that the process has opened, the newest and the oldest in turn.
        Stop at one that calls for a look, and say whether there was one."""
        reader = self.reader_of(self.pid)
        with ExitStack() as cleanup, suppress(KeyError):  # popitem raises this when none is left.
            process = _Process(cleanup, self.pid)
            open_mounts = cache(partial(self.observer.mounts.open, cleanup))
            for count in range(_FILES_PER_TURN):
                if process.exited():  # We stop at once, so that its mounts can be unmounted.
                    break
                file, mask = self.history.unread.popitem(last=count % 2 == 0)
                with reader.noting_errors(), ExitStack() as close:
                    if isinstance(file, bytes):
                        path_fd = _open_handle(close, open_mounts, file)
                    else:
                        path_fd = _open_location(close, reader.task, *file)
                    note = partial(self.note_file, mask)
                    if path_fd and _examine(f"/proc/self/fd/{path_fd}", note, os.O_NOATIME):
                        return True
                if reader.problems:
                    self.observer.report_uninspected(self.pid, reader.problems[0])
                    return True
        return False

    def note_file(self, mask: int, fd: int) -> bool:
        model = self.read_model(fd)
        if model:
            self.history.note_model(mask, model)
            return model.path not in self.history.reported
        return bool(_cached(_runtimes_in, fd, self.note_progress))

    def read_model(self, fd: int) -> Optional[_Model]:
        """The model in a file. If an approval needs its hash, that is made while it is open."""
        model = _model(fd)
        if model is None or model.content is _Content.DATA:
            return None
        if _needs_hash(model, self.allowance()):
            self.hash_once(model.identity, fd)
        return model

    def hash_once(self, identity: str, fd: int) -> None:
        hashing, digests = self.observer.hashing, self.observer.digests

        def note_progress() -> None:
            hashing[identity] = self.observer.queue.clock
            self.note_progress()

        if identity not in hashing and identity not in digests:
            note_progress()
            try:
                digests[identity] = _digest(fd, note_progress)
            finally:
                hashing.pop(identity, None)

    def allowance(self) -> _Allowance:
        run = _run_containing(_cgroup_folder("", self.pid))
        if not run:
            return _NOT_APPROVED
        try:
            return self.observer.approvals.allowance(f"{_cgroup_mount('cgroup2')}{run}")
        except (OSError, ValueError, LookupError) as error:  # None of these means "no such model".
            raise OSError(f"its approval could not be read: {error}") from error

    def judge_process(self, reader: "_Reader", runtimes: set[str]) -> bool:
        """Report a process that has a runtime, unless the verdict is still open. Say whether that
        settles it: one unapproved model does, unless this is a dry run."""
        allowance, shared, reported = self.allowance(), runtimes, self.history.reported
        found: _Json = {
            "pid": self.pid,
            "uid": _effective_uid(self.pid),
            "approved": bool(allowance.identities),
            "approval": allowance.name,
            "executable": reader.executable(),
            "runtimes": sorted(runtimes),
        }
        in_sight = reader.models(runtimes, allowance, self.read_model)
        for model in itertools.chain(self.history.models_read, in_sight):
            profile = reader.profile(runtimes, model)
            if not profile or model.path in reported:
                continue
            found.update(_evidence(reader.task, profile, model))
            shared = {*profile.runtimes, *profile.servers}
            if self.is_unapproved(reader, model, allowance):
                verdict = {"approved": False, "why_unapproved": allowance.why_not}
                self.report(reader, runtimes, shared, {**found, **verdict})
                if self.observer.dry_run:
                    reported.add(model.path)
                if not self.observer.dry_run or len(reported) > _MAX_REPORTS:
                    return True  # We stop here, since a later file might hang.
        is_open = reader.problems or self.waits_for_hash
        if self.observer.sends_every_runtime and not (is_open or reported):
            self.report(reader, runtimes, shared, found)
        return False

    def report(self, reader: "_Reader", runtimes: set[str], shared: set[str], found: _Json) -> None:
        """Send a finding. Ancestors that have one of the `shared` runtimes are of its workload."""
        match, run = self.history.process, _run_containing(_cgroup_folder("", self.pid))
        # Any runtime may have loaded a model and closed it, except an Ollama that is no runner.
        is_idle = not runtimes.isdisjoint(_OLLAMA) and _argv(reader.task)[1:2] != ["runner"]
        # After an exec, the runtime may be the old program's and the model the new one's.
        if not (runtimes <= reader.runtimes() and _still_exists(match)):
            raise OSError("its mappings keep changing")

        def send(top: _ProcessId) -> None:
            whole = {**found, "top_pid": top.pid, "cgroup": run}
            self.observer.send("found", found=whole, match=match, top=top, is_idle=is_idle)

        self.observer.on_hang[self.pid] = partial(send, match)  # An ancestor's file is no shelter.
        try:
            send(self.find_top(frozenset(shared)))
        finally:
            self.observer.on_hang.pop(self.pid, None)

    def is_unapproved(self, reader: "_Reader", model: _Model, allowance: _Allowance) -> bool:
        # An index is as approved as the shards that it leads to. Older approvals do not list it.
        is_index = model.content is _Content.INDEX and allowance.identities
        if is_index or model.identity in allowance.identities:
            return False
        # A hash that ends gets its digest first and then leaves `hashing`, so we ask in this order.
        progress = self.observer.hashing.get(model.identity, -inf)
        digest = self.observer.digests.get(model.identity)
        if digest or not _needs_hash(model, allowance):
            return digest not in allowance.digests
        # Another turn is computing the hash, and we wait for as long as that makes progress.
        self.waits_for_hash = self.observer.queue.clock - progress < _STEP_SECONDS
        if not self.waits_for_hash:
            reader.problems.append(f"{model.path} could not be hashed")
        return False

    def find_top(self, runtimes: frozenset[str]) -> _ProcessId:
        """The last in the unbroken line of ancestors with this user and one of these runtimes.
        A parent that cannot be read is not known to be part of the workload, so it is spared."""
        line, uid, tops = [self.history.process], _effective_uid(self.pid), self.known.tops
        with suppress(OSError):
            while (line[-1], runtimes) not in tops:
                parent = _identify(_parent(line[-1].pid))
                is_hung = self.observer.queue.turns.get(parent.pid) == inf
                if is_hung or _effective_uid(parent.pid) != uid:
                    break
                # The library of a newer process may have been rebuilt since the sweep.
                is_swept = parent.started < self.observer.sweep_began
                swept = self.observer.sweep_cache if is_swept else None
                has_runtime = self.reader_of(parent.pid).runtimes(swept) & runtimes
                if not has_runtime or _parent(line[-1].pid) != parent.pid:
                    break
                line.append(parent)
        top = tops.get((line[-1], runtimes), line[-1])
        tops.update({(each, runtimes): top for each in line})
        return top


def _needs_hash(model: _Model, allowance: _Allowance) -> bool:
    """Whether it is no file that `run` checked, but has the size of one."""
    sizes = [int(identity.split(":")[2]) for identity in allowance.identities]
    return model.identity not in allowance.identities and model.info.st_size in sizes


def _evidence(task: int, profile: _Profile, model: _Model) -> _Json:
    origin = "unknown"
    with suppress(OSError):  # A name that is too long to read must not spare the process.
        origin = _short_text(_cgroup_of(task) or "/")
    return {
        "profile": profile.name,
        "why_unapproved": None,
        "origin_cgroup": origin,
        "model_format": model.format,
        "model_path": model.path,
        "model_seen": model.seen,
        "runtimes": sorted(profile.runtimes),
    }


def _open_handle(
    cleanup: ExitStack, open_mounts: Callable[[bytes], list[int]], file: bytes
) -> Optional[int]:
    """Open a file by its handle, with O_PATH. Each mount of its filesystem is tried, because a bind
    mount shows only a part of it, and a snapshot can have the same id."""
    path_fd = None
    # The event gave eight bytes of filesystem id, of which half are enough, and then the handle.
    for mount in open_mounts(file[:4]):
        # ESTALE says that the file is not there. ext4 gives ENOMEM for one that is being deleted.
        with _suppress_errno(errno.ESTALE, errno.ENOMEM):
            path_fd = _close_later(cleanup, _libc("open_by_handle_at", mount, file[8:], _O_PATH))
        # Through a mount that does not show it, a file is named "/".
        if path_fd and os.readlink(f"/proc/self/fd/{path_fd}") != "/":
            break
    return path_fd


def _open_location(cleanup: ExitStack, task: int, path: str, inode: int) -> Optional[int]:
    """Open a file again, with O_PATH. Its path is from the root of its container, or from ours."""
    for root in (f"/proc/{task}/root", ""):
        with suppress(FileNotFoundError):
            path_fd = _open(cleanup, root + path, _O_PATH)
            if _location_of(path_fd) == (path, inode):
                return path_fd
    return None


# ---- What /proc shows of one process ----

_ParseModel = Callable[[int], Optional[_Model]]
_VLLM_CLIENT = r"\bvllm(\.entrypoints\.cli\.main)? (bench serve|chat|complete)( |$)"


class _Reader:
    """Reads one process. A read that fails is noted in `problems`, and does not hide the rest."""

    def __init__(self, task: int, known: _Cache, on_progress: _Task) -> None:
        self.task = task  # This is any thread of the process that is still alive.
        self.known = known
        self.on_progress = on_progress
        self.problems: list[str] = []

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """End the block at an error, and note it unless it says that there is no such file."""
        self.on_progress()
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_FILE:
                self.problems.append(_short_text(error))

    def examine(self, path: str, parse: _ParseModel) -> Optional[_Model]:
        with self.noting_errors():
            return _examine(path, parse, os.O_NOATIME)
        return None

    def executable(self) -> str:
        with suppress(OSError):  # A name that is too long to read must not spare the process.
            return _short_text(os.readlink(f"/proc/{self.task}/exe"))
        return "unknown"

    def mappings(self, access: str) -> dict[str, str]:
        """An address range for each file that is mapped with this access. The key is the file's
        device, inode and path, as /proc/PID/maps gives them."""
        maps = _read_proc(self.task, "maps")
        if not maps:
            self.problems.append("it shows no memory")
        # A row is: start-end access offset device inode path. map_files has no leading zeros.
        row = rf"\n(?=[^ ]+ {access})0*(\w+)-0*(\w+) \S+ \S+ (\S+ [1-9].*)"
        return {file: f"{start}-{end}" for start, end, file in re.findall(row, f"\n{maps}")}

    def examine_mapping(
        self, file: str, addresses: str, parse: Callable[[int], _T]
    ) -> Optional[_T]:
        """map_files reaches a file that is deleted or in another mount namespace."""
        with self.noting_errors():
            with suppress(FileNotFoundError):
                return _examine(f"/proc/{self.task}/map_files/{addresses}", parse, os.O_NOATIME)
            maps = _read_proc(self.task, "maps")
            if file in maps or not maps:  # The file has not been unmapped, but its range is new.
                raise OSError("its mappings keep changing")
        return None

    def runtimes(self, swept: Optional[_Cache] = None) -> set[str]:
        """The runtimes that the process has mapped executable. Files in which `swept` has none are
        skipped, since they may have stalled. A stale entry there can only spare a process."""

        def parse(file: str, fd: int) -> set[str]:
            runtimes = _cached(_runtimes_in, fd, self.on_progress)
            # Another file may have been mapped at that range since we read the list.
            if str(os.fstat(fd).st_ino) == file.split()[1]:
                self.known.runtimes[file] = runtimes
            return runtimes

        found = set()
        for file, addresses in self.mappings("..x").items():
            if swept and swept.runtimes.get(file) == set():
                continue
            runtimes = self.known.runtimes.get(file)
            if runtimes is None:
                runtimes = self.examine_mapping(file, addresses, partial(parse, file))
            found |= runtimes or set()
        return found

    def models(
        self, runtimes: set[str], allowance: _Allowance, parse: _ParseModel
    ) -> Iterator[_Model]:
        """The models that the process has mapped, has open for reading, or names as arguments."""
        for file, addresses in self.mappings("").items():
            model = self.examine_mapping(file, addresses, parse)
            if model:
                yield model._replace(seen="mapped")
        for path, info in _descriptors(self.task):
            model = None if info.flags & (os.O_ACCMODE | _O_PATH) else self.examine(path, parse)
            # The descriptor may since have been closed, and opened again to save a model.
            if model and model.info.st_ino == info.inode:
                yield model._replace(seen="open")
        for word, path in self.named_paths(runtimes):
            # What an approved argument names was checked at the launch. If it names another file
            # now, that is for the next launch, and counts only once this process opens it.
            is_bound = word in allowance.arguments
            model = self.examine(path, _model if is_bound else parse)
            if not model or (is_bound and model.identity not in allowance.identities):
                continue
            if not self.is_output(word, model, runtimes):
                yield model._replace(seen="argument")

    def named_paths(self, runtimes: set[str]) -> Iterator[tuple[str, str]]:
        """Each argument that may name a model, with a path from here to that file."""
        argv = _argv(self.task)
        # vLLM's clients name a model's folder without loading it.
        is_client = re.search(_VLLM_CLIENT, " ".join(argv).partition(" --")[0])
        for word in _input_paths(argv):
            path = f"/proc/{self.task}/{'root' if word.startswith('/') else 'cwd'}/{word}"
            yield word, path
            if "vllm" in runtimes and not is_client:  # While it serves, only the folder is named.
                with self.noting_errors():
                    for name in _list_folder(path, os.O_NOATIME)[:_MAX_ENTRIES]:
                        yield word, f"{path}/{name}"

    def is_output(self, word: str, model: _Model, runtimes: set[str]) -> bool:
        """Whether a named model is newer than the command line, and is what that command made."""
        entry, uid = _stat(self.task), _effective_uid(self.task)
        with suppress(OSError):  # A trainer's workers and its launcher have the same arguments.
            while _effective_uid(entry.parent) == uid:
                if word not in _possible_paths(_argv(entry.parent)):
                    break
                entry = _stat(entry.parent)
        age = time.time() - min(model.info.st_mtime, model.info.st_ctime)
        if _ticks_since_boot(age) <= entry.started:
            return False
        writing = [info.inode for _, info in _descriptors(self.task) if info.flags & os.O_ACCMODE]
        if "pytorch" in runtimes or model.info.st_ino in writing:
            return True
        # An inference server's model has more likely just been touched, as by `ollama create`.
        written = re.findall(r"wchar: (\d+)", _read_proc(self.task, f"task/{self.task}/io"))
        return int(written[0]) >= model.info.st_size

    def profile(self, runtimes: set[str], model: _Model) -> Optional[_Profile]:
        for profile in _PROFILES:
            fits = profile.model_format == model.format and model.seen in profile.seen
            if fits and profile.runtimes <= runtimes:
                verb = _argv(self.task)[1:2] if profile.except_verbs else []
                if set(verb).isdisjoint(profile.except_verbs):
                    return profile
        return None


class _FdInfo(NamedTuple):
    flags: int
    mount: int
    inode: int


def _fdinfo(task: int, fd: Union[int, str]) -> _FdInfo:
    """Unlike stat, fdinfo does not ask the filesystem, so it cannot hang."""
    text = _read_proc(task, f"fdinfo/{fd}")
    flags, mount, inode = re.findall(r"\n(?:flags|mnt_id|ino):\t(\d+)", text)[:3]
    return _FdInfo(int(flags, 8), int(mount), int(inode))


def _descriptors(task: int) -> Iterator[tuple[str, _FdInfo]]:
    for fd in os.listdir(f"/proc/{task}/fd"):
        with suppress(ProcessLookupError):  # The descriptor has been closed.
            yield f"/proc/{task}/fd/{fd}", _fdinfo(task, fd)


def _argv(task: int) -> list[str]:
    return _read_proc(task, "cmdline").split("\0")


def _identify(pid: int) -> _ProcessId:
    return _ProcessId(pid, _stat(pid).started)


def _effective_uid(pid: int) -> int:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except FileNotFoundError:
        raise ProcessLookupError(f"process {pid} has ended") from None


def _still_exists(process: _ProcessId, uids: Collection[int] = ()) -> bool:
    """Whether that very process is still there, with one of these uids if any is given."""
    with suppress(ProcessLookupError):
        has_uid = not uids or _effective_uid(process.pid) in uids
        return has_uid and _identify(process.pid) == process
    return False


def _is_exiting(pid: int) -> bool:
    """A process that is ending cannot be read, and like a kernel thread it will load nothing."""
    try:
        return bool(_stat(_live_thread(pid)).flags & (_PF_EXITING | _PF_KTHREAD))
    except OSError:
        return _is_gone(f"/proc/{pid}")


# ---- Mounts: having each filesystem report its opens ----

_FAN_MARK_ADD_FILESYSTEM = 0x101
_AT_FDCWD = -100
_SYS_FSOPEN = 430
_SYS_FSCONFIG = 431
_SYS_FSMOUNT = 432
_FSCONFIG_SET_FLAG = 0
_FSCONFIG_SET_STRING = 1
_FSCONFIG_CMD_CREATE = 6
_PSEUDO_FILESYSTEMS = """autofs binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts efivarfs
    fusectl mqueue nfsd nsfs proc pstore rpc_pipefs securityfs selinuxfs sysfs tracefs""".split()


class _Mount(NamedTuple):
    number: str
    device: str  # All mounts of one filesystem have the same major:minor.
    root: str
    point: str
    kind: str
    source: str
    options: str


class _Mounts:
    """Puts a fanotify mark on each mounted filesystem."""

    def __init__(self, observer: _Observer) -> None:
        self.observer = observer
        self.groups = observer.groups
        self.visible: list[_Mount] = []
        self.fsids: dict[str, int] = {}  # These are the devices that report by file handle.
        self.unmarkable: set[_Mount] = set()  # These have been reported, and are not tried again.

    def start(self) -> None:
        changes = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self.mark_new()
        self.observer.start_thread(partial(self.follow, changes))

    def follow(self, changes: int) -> None:
        """Mark each filesystem as it is mounted. A sweep finds what was opened before the mark."""
        timeout = -1
        while True:
            _poll({changes: select.POLLPRI}, timeout)
            timeout = 1
            with suppress(RuntimeError):  # There is no room for a thread, so we try in a second.
                self.mark_new()
                timeout = -1
            self.observer.sweep_wanted.set()

    def mark_new(self) -> None:
        self.visible, marked = _visible_mounts(), _marked_devices(self.groups)
        self.unmarkable.intersection_update(self.visible)
        for mount in self.visible:
            if mount.device not in marked and mount not in self.unmarkable:
                thread = self.observer.start_thread(partial(self.mark, mount))
                limit = self.observer.queue.clock + _HANG_SECONDS
                while thread.is_alive() and self.observer.queue.clock < limit:
                    thread.join(_TURN_SECONDS)
                if thread.is_alive():
                    self.report(mount, "sweeps only: it does not answer")

    def mark(self, mount: _Mount) -> None:
        """The mount may have vanished, and its path would then lead to the parent filesystem.
        So we open the path, check that it is this mount, and mark through the descriptor."""
        try:
            with suppress(FileNotFoundError), ExitStack() as cleanup:
                point = _open(cleanup, mount.point, _O_PATH)
                if _fdinfo(os.getpid(), point).mount == int(mount.number):
                    self.mark_through(cleanup, mount, f"/proc/self/fd/{point}")
        except OSError as error:
            self.report(mount, f"sweeps only: {_short_text(error)}")

    def mark_through(self, cleanup: ExitStack, mount: _Mount, path: str) -> None:
        with suppress(OSError):
            # An event with a handle neither opens nor pins a file, so bystanders notice nothing.
            is_subvolume = mount.kind == "btrfs" and "subvolid=5" not in mount.options.split(",")
            top = _mount_btrfs_top(cleanup, mount) if is_subvolume else path
            self.fsids[mount.device] = os.statvfs(top).f_fsid % 2**32  # Subvolumes share this half.
            _mark_filesystem(self.groups[0], top)
            if is_subvolume:
                self.report(mount, "file handles, through its top subvolume", is_marked=True)
            return
        self.fsids.pop(mount.device, None)
        if mount.kind == "overlay" and _layers_report_opens(mount):
            self.report(mount, "the filesystems of its layers")
            return
        # Root may have only 128 groups. Overlays share one, in which no slow server delays them.
        minor = int(mount.device.partition(":")[2])
        _mark_filesystem(self.groups[1 if mount.kind == "overlay" else 2 + minor % 2], path)
        self.report(mount, "descriptors, which open every user's files again", is_marked=True)

    def report(self, mount: _Mount, how: str, is_marked: bool = False) -> None:
        if not is_marked:
            self.unmarkable.add(mount)
        point, kind = _short_text(mount.point), _short_text(mount.kind)
        self.observer.send("coverage", mount=point, type=kind, covered_by=how)

    def open(self, cleanup: ExitStack, fsid: bytes) -> list[int]:
        """A descriptor on each mount of a filesystem, as open_by_handle_at needs."""
        found, wanted = [], int.from_bytes(fsid, sys.byteorder)
        for mount in self.visible:
            if self.fsids.get(mount.device) == wanted:
                with suppress(FileNotFoundError):
                    if stat.S_IFMT(os.stat(mount.point).st_mode) in (stat.S_IFDIR, stat.S_IFREG):
                        found.append(_open(cleanup, mount.point, os.O_NONBLOCK))
        return found


def _visible_mounts() -> list[_Mount]:
    """The topmost mounts that hold files. Those of whole filesystems come first."""
    topmost = {}
    # A row is: id parent major:minor root point options... - type source options
    row = r"(?m)^(\d+) \d+ ([^ ]+) ([^ ]+) ([^ ]+) .*? - ([^ ]+) ([^ ]*) (.*)"
    for fields in re.findall(row, _read("/proc/self/mountinfo")):
        mount = _Mount(*map(_unescape, fields))
        topmost[mount.point] = mount
    real = [mount for mount in topmost.values() if mount.kind not in _PSEUDO_FILESYSTEMS]
    return sorted(real, key=lambda mount: mount.root != "/")


def _marked_devices(groups: Iterable[int]) -> set[str]:
    """We ask the kernel, since a new filesystem can have the number of an unmounted one."""
    text = "".join(_read(f"/proc/self/fdinfo/{group}") for group in groups)
    found = re.findall(r"\nfanotify sdev:(\w+)", text)  # The low 20 bits are the minor number.
    return {"{}:{}".format(*divmod(int(number, 16), 1 << 20)) for number in found}


def _mark_filesystem(group: int, path: str) -> None:
    mask = ctypes.c_uint64(_FAN_OPEN | _FAN_CLOSE_NOWRITE)
    _libc("fanotify_mark", group, _FAN_MARK_ADD_FILESYSTEM, mask, _AT_FDCWD, os.fsencode(path))


def _mount_btrfs_top(cleanup: ExitStack, mount: _Mount) -> str:
    """btrfs can be marked only through its top subvolume, so mount that, attached to nothing."""
    context = _close_later(cleanup, _libc("syscall", _SYS_FSOPEN, b"btrfs", 0))
    configure = partial(_libc, "syscall", _SYS_FSCONFIG, context)
    configure(_FSCONFIG_SET_STRING, b"source", os.fsencode(mount.source), 0)
    configure(_FSCONFIG_SET_STRING, b"subvolid", b"5", 0)
    if "ro" in mount.options.split(","):
        configure(_FSCONFIG_SET_FLAG, b"ro", None, 0)
    configure(_FSCONFIG_CMD_CREATE, None, None, 0)
    top = _close_later(cleanup, _libc("syscall", _SYS_FSMOUNT, context, 0, 0))
    return f"/proc/self/fd/{top}"


def _layers_report_opens(mount: _Mount) -> bool:
    """From Linux 6.5 the filesystems below an overlay report its opens, if we can see them.
    We take it that we can if the layers hold every name that the overlay shows."""
    release = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
    layers = ":".join(re.findall(r"(?:lower|upper)dir\+?=([^,]*)", mount.options)).split(":")
    beside = os.path.dirname(mount.point)  # This is a guess, for a layer with a relative path.
    with suppress(OSError):
        folders = [os.path.join(beside, layer) for layer in layers]
        names = {name for folder in folders for name in _list_folder(folder, os.O_NOATIME)}
        shown = set(_list_folder(mount.point, os.O_NOATIME))
        return release >= [6, 5] and mount.point != "/" and names >= shown
    return False


# ==== 7 Scan and watch: the supervisor. Findings come in, and kills and lines go out ==============

__all__ += ["scan"]
_Users = Union[str, int, Iterable[Union[str, int]]]


def scan(users: _Users = (), *, state_dir: _Path = _STATE_DIR) -> _Json:
    """List the AI workloads of these users, or of everyone. Changes nothing."""
    findings, unread, idle = {}, {}, {}
    try:
        approvals = _Approvals(state_dir)
        observer = _Observer(_uids_in_scope(users), approvals, [])
        problems = approvals.listing()["problems"]
        with ExitStack() as cleanup:
            _, channel = _spawn(cleanup, partial(observer.serve, observer.sweep_once))
            for event, facts in _observer_messages(channel):
                if event == "found":
                    pid = facts["found"]["pid"]
                    findings[pid], idle[pid] = facts["found"], facts["is_idle"]
                elif event == "uninspected":
                    unread[facts["pid"]] = facts
    except (OSError, TypeError) as error:
        raise Refused(*_reason_and_code(error)) from error
    matches = [found for found in findings.values() if "profile" in found]
    unmatched = [found for found in findings.values() if "profile" not in found]
    unapproved = sum(not found["approved"] for found in matches)
    runtimes = ", ".join(sorted({name for found in unmatched for name in found["runtimes"]}))
    conclusion = f"Unapproved matches: {unapproved or 'none'}"
    if unread:
        conclusion += f"; processes that could not be read: {len(unread)}"
    if runtimes:
        conclusion += f"; seen with no model in sight, and may have loaded one: {runtimes}"
    is_clear = all(found["approved"] or idle[found["pid"]] for found in unmatched)
    if is_clear and not (unapproved or unread):
        conclusion += "; this knows only llama.cpp, Ollama, PyTorch and vLLM, and no other AI"
    report: _Json = {"matches": matches, "partial": unmatched, "uninspected": list(unread.values())}
    report.update(problems=problems, conclusion=f"{conclusion}.")
    if unapproved:
        return {"result": "UNAPPROVED", **report}
    if unread:
        raise Unproven("some processes could not be read; see the list", "uninspected", **report)
    return {"result": "CLEAR" if is_clear else "INCONCLUSIVE", **report}


def _uids_in_scope(users: _Users) -> set[int]:
    """The uids to look at, if we can read their processes. None at all means everyone."""
    names = [users] if isinstance(users, (str, int)) else users
    uids = {_find_account(name).pw_uid for name in names}
    # The first two checks are those that are not about cgroups.
    _require_passed(map(_run_check, _REQUIRED_CHECKS[:2]))
    needed = "CAP_DAC_READ_SEARCH", "CAP_FOWNER", "CAP_SYS_PTRACE", "CAP_CHECKPOINT_RESTORE"
    _require_capabilities("reading other processes", *needed)
    return uids


def _observer_messages(channel: socket.socket, *stops: int) -> Iterator[tuple[str, _Json]]:
    """Yield what an observer sends, until it has finished or one of `stops` is readable."""
    while _readable([channel.fileno(), *stops], -1).isdisjoint(stops):
        try:
            event, facts = _receive_json(channel)
        except _Failure as failure:
            reason = str(failure).partition("; ")[0]
            raise Unproven(f"observation ended: {reason}; start again", "observer_lost") from None
        if event == "end":
            return
        yield event, facts


_FAN_CLOEXEC_NONBLOCK = 0x3
_FAN_REPORT_FID = 0x200


class _Watch:
    """Kills the unapproved matches that the observer reports, having checked their scope itself."""

    def __init__(self, users: _Users, dry_run: bool, state_dir: _Path) -> None:
        with _Attempt("watch", None, "Any workload", "") as start:
            self.host = start.check_host()
        self.approvals = _Approvals(state_dir)
        self.uids = _uids_in_scope(users)
        self.dry_run = dry_run
        self.log = _Log()
        self.start: _Json = {"time": _utc_now(), "uids": sorted(self.uids) or None}
        self.start.update(dry_run=dry_run, observes="fanotify and sweeps", coverage=[], partial=[])
        # An event is not logged again until this time has come.
        self.quiet_until: dict[tuple[str, Optional[int]], float] = {}
        # After a dry run or a failed kill, a workload is still there. This has the models that were
        # logged for it, under each of its processes and under its run's cgroup.
        self.logged: dict[Union[_ProcessId, str], set[str]] = {}

    def serve(self) -> None:
        """Returns once a signal has ended it, and every line is written."""
        with ExitStack() as cleanup:
            interrupts = _signalfd(cleanup, [*_INTERRUPTS, signal.SIGABRT])
            groups = self.open_groups(cleanup)
            observer = _Observer(self.uids, self.approvals, groups, self.dry_run)
            _, channel = _spawn(cleanup, partial(observer.serve, observer.watch), *groups)
            cleanup.callback(self.log.flush, 1)
            for event, facts in _observer_messages(channel, interrupts):
                self.on_message(event, facts)
                if self.log.started:
                    self.log.flush()
        if self.log.waiting or self.log.dropped:
            raise Unproven("some lines could not be written; see to the output")
        if signal.SIGABRT in signal.sigpending():  # systemd's watchdog sends SIGABRT.
            raise Unproven("the watchdog has ended it; start again", "observer_lost")

    def open_groups(self, cleanup: ExitStack) -> list[int]:
        """Open one fanotify group for file handles, and three for descriptors. They are only told
        of opens, and can neither delay nor deny one."""
        flags = _FAN_CLOEXEC_NONBLOCK | _FAN_REPORT_PIDFD
        try:
            return [
                _close_later(cleanup, _libc("fanotify_init", flags | kind, os.O_NONBLOCK))
                for kind in (_FAN_REPORT_FID, 0, 0, 0)
            ]
        except OSError as error:
            self.start["observes"] = f"sweeps only, so short loads are missed: {error}"
        return []

    def on_message(self, event: str, facts: _Json) -> None:
        started = self.log.started
        if event == "found":
            if facts["found"].get("why_unapproved"):
                match, top = _ProcessId(*facts["match"]), _ProcessId(*facts["top"])
                self.on_match(facts["found"], match, top)
            elif not started and "profile" not in facts["found"]:
                self.start["partial"].append(facts["found"])
        elif event == "coverage" and not started:
            self.start["coverage"].append(facts)
        elif event == "swept" and not started:
            self.start.update(problems=self.approvals.listing()["problems"][:50])
            self.log.begin({"event": "start", **self.start, **_source_identity()})
            _notify_systemd(b"READY=1")
        elif event not in ("swept", "alive"):
            self.log_once(event, facts)
        elif started:
            _notify_systemd(b"WATCHDOG=1")

    def log_once(self, event: str, facts: _Json) -> None:
        """Log an event again only if it comes back after two sweeps without it."""
        key, now = (event, facts.get("pid")), monotonic()
        self.quiet_until = {each: until for each, until in self.quiet_until.items() if until > now}
        if key not in self.quiet_until or event == "coverage":
            self.log.add({"event": event, **facts})
        self.quiet_until[key] = now + 2 * _SWEEP_SECONDS

    def on_match(self, found: _Json, match: _ProcessId, top: _ProcessId) -> None:
        """A kill that has acted is not repeated. A dry run logs each model of a workload once."""
        workload = (found["cgroup"] or top) if self.dry_run else match
        models, model = self.logged.setdefault(workload, set()), found["model_path"]
        if models and not self.dry_run:
            return
        if model in models or len(models) > _MAX_REPORTS:
            return
        if len(models) == _MAX_REPORTS:
            self.log.add({"event": "truncated", "pid": top.pid, "models": _MAX_REPORTS})
            models.add(model)
            return
        receipt, failure = _catch_failure(lambda: self.kill(found, match, top, models))
        if failure and failure._code == "no_such_process":  # The process has ended by itself.
            return
        if self.dry_run or isinstance(failure, Unproven):
            models.add(model)
        if failure:
            _print_line(_STDERR, f"eggcracker: {failure}", 0)
        if failure or receipt["target_processes"]:
            self.log.add(receipt)

    def kill(self, found: _Json, match: _ProcessId, top: _ProcessId, models: set[str]) -> _Json:
        """Kill the whole run if the match is in one, and otherwise the tree below `top`."""
        subject = f"The workload of pid {top.pid}"
        caveat = "this covers each descendant that was seen, and a manager may restart it"
        with _Attempt("watch", "unapproved", subject, caveat) as attempt:
            evidence = {key: found[key] for key in found if key not in ("profile", "cgroup")}
            attempt.note(**_source_identity(), profile=found["profile"], evidence=evidence)
            target = _Target(attempt, self.host)
            attempt.cleanup.callback(self.remember_logged, target, models)
            target.add_tree(match.pid, lambda _: _still_exists(match, self.uids))
            with suppress(ProcessLookupError):
                target.add_run(_run_containing(_cgroup_folder(self.host.mount, match.pid)))
            if not target.cgroups:
                # If the top has ended or is protected, the match must still die.
                with suppress(Refused):
                    target.add_tree(top.pid, lambda _: _still_exists(top, self.uids))
            if not self.dry_run:
                _use_realtime_priority(attempt.cleanup)
                attempt.begin_acting()  # A match must die even if we then get no keeper or cgroup.
            _kill_or_list(target, self.dry_run)
        return attempt.receipt()

    def remember_logged(self, target: _Target, models: set[str]) -> None:
        for key in list(self.logged):
            if _is_gone(self.host.mount + key) if isinstance(key, str) else not _still_exists(key):
                del self.logged[key]
        for pid in target.held:
            with suppress(ProcessLookupError):
                self.logged[_identify(pid)] = models


def _notify_systemd(state: bytes) -> None:
    address = re.sub("^@", "\0", os.environ.get("NOTIFY_SOCKET", ""))
    if address:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(state, socket.MSG_DONTWAIT, address)


class _Log:
    """The lines of `watch`. Up to 1 MiB of them wait for a slow reader, and no kill waits."""

    def __init__(self) -> None:
        self.waiting = b""
        self.dropped = 0
        self.started = False

    def begin(self, line: _Json) -> None:
        """The start line comes first, though a kill need not wait for it."""
        self.waiting = f"{json.dumps(line)}\n".encode() + self.waiting
        self.started = True

    def add(self, line: _Json) -> None:
        line.setdefault("time", _utc_now())
        if len(self.waiting) > _MIB:
            self.dropped += 1
        else:
            self.waiting += f"{json.dumps(line)}\n".encode()

    def flush(self, seconds: float = 0) -> None:
        if self.dropped and len(self.waiting) <= _MIB:
            self.add({"event": "dropped", "lines": self.dropped})
            self.dropped = 0
        try:
            self.waiting = _write_within(_STDOUT, self.waiting, seconds)
        except OSError as error:
            raise Unproven(f"the log could not be written: {error}; see to the output") from None


# ==== 8 Command line: arguments in, receipt out ===================================================

import argparse

_EXIT_STATUS.update(
    DRY_RUN=0, APPROVED=0, REVOKED=0, LISTED=0, CLEAR=0, UNAPPROVED=4, INCONCLUSIVE=5
)


def _main() -> int:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:  # The stream is closed, and no descriptor of ours may get its number.
            os.open(os.devnull, os.O_RDONLY)
    words, argv = sys.argv[1:], None
    if "--" in words:
        words, argv = words[: words.index("--")], words[words.index("--") + 1 :]
    verb = next((word for word in words if word in _COMMANDS), None)
    if verb is None:
        _exit_with_usage(sys.argv[1:])
    words.remove(verb)
    options = _parse_arguments(verb, words, argv)
    _block_signals()
    if verb == "run":
        return _run_main(options)
    if verb == "watch":
        return _watch_main(options)
    with ExitStack() as cleanup:
        if verb in ("kill", "revoke"):
            seconds = _STEP_SECONDS
            if "dry_run" not in options:
                _use_realtime_priority(cleanup)
        else:  # The other commands kill nothing, so they may be interrupted, or wait for a pager.
            seconds = -1
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
        default_result = "LISTED" if verb == "approvals" else ""
        status = _report(partial(_call_command, verb, options), seconds, default_result)
    # After a Ctrl-C, a loop must not go on to its next kill. sudo may pass it on as kill(1) would.
    interrupt = signal.sigtimedwait([signal.SIGINT], 0)
    if interrupt and (interrupt.si_code == _SI_KERNEL or "SUDO_UID" in os.environ):
        _raise_sigint()
    return status


def _installed_main() -> None:
    """pip's command has imported this file without -I -S. Start again, from the source."""
    os.execv(sys.executable, [sys.executable, "-I", "-S", __file__, *sys.argv[1:]])


def _call_command(verb: str, options: _Json) -> _Json:
    if verb == "kill" and "pid" in options:
        return kill_tree(**options)
    if verb == "kill":
        return kill_cgroup(options.pop("cgroup"), **options)
    if verb == "scan":
        return scan(options.pop("user", ()), **options)
    approvals = _Approvals(options.get("state_dir", _STATE_DIR))
    if verb == "approve":
        allow = "allow_network" in options
        launch = _plan_launch(_Request(options["argv"], options["user"], options["env"], allow))
        return approvals.approve(options["name"], launch, options["model"])
    if verb == "revoke":
        return approvals.revoke(options["name"])
    return approvals.listing()


def _watch_main(options: _Json) -> int:
    _reopen_nonblocking(_STDOUT)
    _reopen_nonblocking(_STDERR)
    arguments = options.get("user", ()), "dry_run" in options, options.get("state_dir", _STATE_DIR)
    receipt, failure = _catch_failure(lambda: _Watch(*arguments).serve())
    if failure is None:
        return 0
    _print_line(_STDERR, f"eggcracker: {failure}", 0)
    receipt.setdefault("time", _utc_now())
    _print_line(_STDOUT, json.dumps(receipt), 0)
    return _EXIT_STATUS[receipt["result"]]


_SI_KERNEL = 0x80  # A signal with this si_code is from the terminal, and not from a program.
_F_SETPIPE_SZ = 1031
_F_GETPIPE_SZ = 1032
_PTMX = os.makedev(5, 2)


def _run_main(options: _Json) -> int:
    quiet = options.pop("quiet", False)
    receipt, failure = _catch_failure(lambda: run(**options))
    pending = min(_take_interrupts(), default=0)  # A Ctrl-C that came late counts too.
    text = ""
    if failure:
        text = f"eggcracker: {failure}\n{_render(receipt, _STDERR)}\n"
    elif not quiet:
        text = f"\n{_render(receipt, _STDERR)}\n"  # The command may have left a line unfinished.
    elif "hint" in receipt:
        text = "eggcracker: {network_destination}: {hint}\n".format(**receipt)
    try:
        written = _write_last(text)
    except OSError as error:
        # A reader that has gone, as `grep -q` does, wants no receipt.
        written = isinstance(error, ConnectionError) and not failure
    ctrl_c = (signal.SIGINT, _SI_KERNEL) in _interrupts_taken
    if ctrl_c and not isinstance(failure, Unproven):
        _raise_sigint()
    if not written:
        _print_line(_STDERR, _RECEIPT_LOST, 0)
        return 125
    if not failure:
        return int(receipt["exit_status"])
    statuses = {"interrupted": 128 + pending, "not_executable": 126, "not_found": 127}
    return statuses.get(failure._code, 125)


def _write_last(text: str) -> bool:
    """Write to a standard error that the command may have filled, with no one reading."""
    _reopen_nonblocking(_STDERR)
    left = _write_within(_STDERR, text.encode(), 1)
    if left:
        with suppress(OSError):  # This fails if it is no pipe, or is as large as a pipe may be.
            fcntl.fcntl(_STDERR, _F_SETPIPE_SZ, 2 * fcntl.fcntl(_STDERR, _F_GETPIPE_SZ))
    return not _write_within(_STDERR, left, _STEP_SECONDS - 1)


def _reopen_nonblocking(fd: int) -> None:
    """A terminal that polls as ready may have room for only one byte, so a write could block. We
    open it again, since O_NONBLOCK on the shared descriptor would affect other programs."""
    with suppress(OSError), ExitStack() as cleanup:
        # To open the master side again would make a new terminal.
        if os.isatty(fd) and os.fstat(fd).st_rdev != _PTMX:
            flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
            os.dup2(_open(cleanup, f"/proc/self/fd/{fd}", flags), fd)


# ---- Arguments ----


class _Parser(argparse.ArgumentParser):
    """The parser of one command. An error is one line, which ends with the command's form."""

    def __init__(self, form: str, about: str, example: str) -> None:
        super().__init__(
            usage=f"eggcracker {form}",
            description=about,
            epilog=f"examples (SPEC.md is the manual):\n  sudo eggcracker {example}\n\n"
            f"To try it on a harmless tree of its own:\n  sudo eggcracker {_PROBE}",
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, width=100),
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.form = " ".join(form.split())
        self.add_argument("--version", action="version", version=f"eggcracker {__version__}")

    def error(self, message: str) -> NoReturn:
        advice = f"use eggcracker {self.form}, or see --help"
        _print_line(_STDERR, f"eggcracker: {_short_text(message)}; {advice}")
        sys.exit(125 if self.form.startswith("run") else 2)


class _StoreOnce(argparse.Action):
    """Store a value, or True for a flag. A second one is an error, and never wins silently."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        flag: Optional[str] = None,
    ) -> None:
        if self.dest in namespace:
            parser.error(f"did not expect {flag} twice")
        setattr(namespace, self.dest, True if self.nargs == 0 else values)


def _parse_word(word: str) -> str:
    if not word or word.startswith("--"):
        raise argparse.ArgumentTypeError(f"did not expect {word!r}")
    return word


def _parse_integer(word: str) -> int:
    # int() would also take 1_0, and the digits of other scripts.
    if not re.fullmatch(r"\s*[+-]?[0-9]{1,20}\s*", word):
        raise argparse.ArgumentTypeError(f"did not expect {word!r}")
    return int(word)


def _parse_variable(word: str) -> dict[str, str]:
    """NAME=VALUE, or NAME for the caller's own value, if it has one."""
    name, equals, value = word.partition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE or NAME, not {word!r}")
    if equals:
        return {name: value}
    return {name: os.environ[name]} if name in os.environ else {}


def _reject_before_dashes(word: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"did not expect {word!r} before --")


def _option(metavar: str, about: str, **more: object) -> _Json:
    return {"action": _StoreOnce, "metavar": metavar, "type": _parse_word, "help": about, **more}


def _flag(about: str) -> _Json:
    return {"action": _StoreOnce, "nargs": 0, "help": about}


class _Command(NamedTuple):
    form: str
    about: str
    example: str
    options: dict[str, _Json]
    either: Collection[str] = ()  # Exactly one of these options must be given.


_REPEATED = {"action": "extend", "nargs": "+"}
_NAME_ARGUMENT = {"name": {"metavar": "NAME", "type": _parse_word, "help": "the approval's name"}}
_DRY_RUN_OPTION = {"--dry-run": _flag("report what would be killed, and touch nothing")}
_JOURNAL_OPTION = {"--journal": _option("FILE", "record each step in this new file")}
_STATE_OPTION = {"--state-dir": _option("DIR", f"where approvals are kept (default {_STATE_DIR})")}
_LAUNCH_OPTIONS = {
    "--env": _option(
        "NAME[=VALUE]", "set a variable, or pass on your own", type=_parse_variable, action="append"
    ),
    "--allow-network": _flag("keep your network; otherwise the first packet kills it"),
}
_COMMANDS = {
    "kill": _Command(
        "(--pid PID | --cgroup PATH) [--dry-run] [--journal FILE]",
        "Kill a running process tree or a cgroup, and prove it.",
        "kill --pid 4242 --dry-run",
        {
            "--pid": _option("PID", "this process and its descendants", type=_parse_integer),
            "--cgroup": _option("PATH", "all in this cgroup and below it"),
            **_DRY_RUN_OPTION,
            **_JOURNAL_OPTION,
        },
        either=["--pid", "--cgroup"],
    ),
    "run": _Command(
        "[--user USER] [--tasks N] [--timeout DURATION] [--grace DURATION]\n"
        "      [--env NAME[=VALUE]]... [--allow-network | --block-network] [--approval NAME]\n"
        "      [--quiet] [--journal FILE] [--state-dir DIR] -- COMMAND...",
        "Run a batch job, offline unless allowed, and prove that nothing outlived it.",
        "run --timeout 10m --grace 5s -- make -j4",
        {
            "--user": _option("USER", "run as this user (default: the sudo caller, or nobody)"),
            "--tasks": _option(
                "N", "allow this many processes and threads at once", type=_parse_integer
            ),
            "--timeout": _option("DURATION", "end it after this long: 90, 1.5s, 10m, 2h, 1d"),
            "--grace": _option(
                "DURATION",
                "at the deadline or a signal, warn it and wait this long before the kill; "
                "what it leaves running at its exit gets this long too, but no signal",
            ),
            **_LAUNCH_OPTIONS,
            "--block-network": _flag("give it loopback alone: connections fail, and kill nothing"),
            "--approval": _option("NAME", "launch as approved; COMMAND may then be left out"),
            "--quiet": _flag("print no receipt for a proven ending"),
            **_JOURNAL_OPTION,
            **_STATE_OPTION,
            "COMMAND": {
                "nargs": "*",
                "type": _reject_before_dashes,
                "help": "the command, after --",
            },
        },
    ),
    "scan": _Command(
        "[--user USER]... [--state-dir DIR]",
        "List the AI workloads that are running, changing nothing.",
        "scan --user alice",
        {
            "--user": _option("USER", "look only at these users (default: everyone)", **_REPEATED),
            **_STATE_OPTION,
        },
    ),
    "watch": _Command(
        "(--user USER... | --all-users) [--dry-run] [--state-dir DIR]",
        "Kill unapproved AI workloads as they load a model.",
        "watch --user alice --dry-run",
        {
            "--user": _option("USER", "watch these users", **_REPEATED),
            "--all-users": _flag("watch everyone, root too"),
            **_DRY_RUN_OPTION,
            **_STATE_OPTION,
        },
        either=["--user", "--all-users"],
    ),
    "approve": _Command(
        "NAME --user USER --model (FILE | DIR)... [--env NAME[=VALUE]]...\n"
        "      [--allow-network] [--state-dir DIR] -- COMMAND...",
        "Approve one launch with its models, so that watch spares `run --approval NAME`.",
        "approve chat --user svc --model /srv/m.gguf --allow-network -- "
        "/opt/llama-server -m /srv/m.gguf",
        {
            **_NAME_ARGUMENT,
            "--user": _option("USER", "the user that it runs as", required=True),
            "--model": _option(
                "PATH", "a model, or a folder of models", required=True, **_REPEATED
            ),
            **_LAUNCH_OPTIONS,
            **_STATE_OPTION,
        },
    ),
    "revoke": _Command(
        "NAME [--state-dir DIR]",
        "Delete an approval, and kill its runs.",
        "revoke chat",
        {**_NAME_ARGUMENT, **_STATE_OPTION},
    ),
    "approvals": _Command("[--state-dir DIR]", "List the approvals.", "approvals", _STATE_OPTION),
}


def _exit_with_usage(words: list[str]) -> NoReturn:
    """No command was named, and part 1 has not taken the words."""
    forms = [f"{_PREFLIGHT} [--operator USER]", _PROBE]
    forms += [f"{verb} {command.form}" for verb, command in _COMMANDS.items()]
    about = "\n".join(f"  eggcracker {form}" for form in forms)
    parser = _Parser(f"({' | '.join([_PREFLIGHT, *_COMMANDS])} | ...)", about, "kill --help")
    if not words:
        parser.print_help()
        sys.exit(2)
    parser.parse_known_args(words)  # This answers --help and --version.
    parser.error(f"did not expect {' '.join(words)!r}")


def _parse_arguments(verb: str, words: list[str], argv: Optional[list[str]]) -> _Json:
    command = _COMMANDS[verb]
    parser = _Parser(f"{verb} {command.form}", command.about, command.example)
    either = parser.add_mutually_exclusive_group(required=True) if command.either else parser
    for name, settings in command.options.items():
        (either if name in command.either else parser).add_argument(name, **settings)
    namespace, extra = parser.parse_known_args(words)
    takes_command = "COMMAND" in command.form
    if extra:
        parser.error(f"did not expect {extra[0]!r}" + (" before --" if takes_command else ""))
    if argv is not None and not takes_command:
        parser.error("did not expect '--'")

    options = vars(namespace)
    options.pop("COMMAND", None)
    if takes_command:
        options["argv"] = argv or []
        options["env"] = {name: each[name] for each in options.get("env", ()) for name in each}
    return options


if _IS_COMMAND:
    atexit.unregister(_fail_as_a_cut)
    os._exit(_main())  # No output is buffered, and tearing Python down would take 10 ms.
