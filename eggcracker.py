#!/usr/bin/python3 -IS
"""Eggcracker: a Linux kill switch that sits outside the workload. MIT licence; see SPEC.md.

Processes are held by pidfd, stopped, and gathered in a cgroup. cgroup.kill is written until the
kernel says "populated 0". Then the keeper, a child that stands beside the target as a canary, must
answer. The receipt holds what was observed: an error is never taken to mean "gone".

The file has six parts, and each uses only those above it. Preflight and the probe run part 1 alone.
Every signal, move and cgroup.kill is in parts 1 and 2, which together are a working module.
"""

# ==== 1 Prove: host checks, pidfds, cgroups, the keeper, the kill and its receipt =================

import os
import sys

__version__ = "1.1.0"
__all__ = ["Refused", "Unproven", "preflight", "probe"]
_IS_COMMAND = __name__ == "__main__"

if sys.hexversion < 0x03090000:  # the file keeps to the syntax of 3.6, so that this is reached
    print("eggcracker: this Python is too old; use Python 3.9 or later", file=sys.stderr)
    sys.exit(3)


def _hurry() -> bool:
    """As root's command, get ahead of ordinary processes if allowed. No child inherits it."""
    try:
        if _IS_COMMAND and os.geteuid() == 0 and os.sched_getparam(0).sched_priority == 0:
            os.sched_setscheduler(0, os.SCHED_RR | os.SCHED_RESET_ON_FORK, os.sched_param(1))
            return True
    except OSError:
        pass
    return False


if sys.argv[1:2] == ["kill"] and "--dry-run" not in sys.argv:
    _hurry()  # on an overloaded machine, the imports below would take seconds

import argparse
import ctypes
import errno
import fcntl
import functools
import gc
import hashlib
import json
import pwd
import re
import resource
import select
import signal
import socket
import stat
import struct
import termios
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn, Optional, TypedDict, Union

_Json = dict[str, Any]
_PATIENCE = 5.0  # seconds given to the kernel, systemd or a child for any one step
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NOBODY = 65534
_INTERRUPTS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_LIBC = ctypes.CDLL(None, use_errno=True)

_SYS_PIDFD_SEND_SIGNAL = 424  # by number, because some builds of Python lack these two
_SYS_PIDFD_OPEN = 434
_PF_EXITING = 0x4
_CAP_SYS_ADMIN = 1 << 21
_FAN_CLOEXEC = 0x1
_FAN_NONBLOCK = 0x2
_FAN_REPORT_PIDFD = 0x80

# ---- Failures, and small kernel calls ----


class _Failure(Exception):
    def __init__(self, reason: str, code: str = "system_error", **more: Any) -> None:
        super().__init__(_brief(reason))
        self._code = code
        result = type(self).__name__.upper()
        self.receipt = {"result": result, "reason_code": code, "reason": str(self), **more}


class Refused(_Failure):
    """No process of the target was signalled."""


class Unproven(_Failure):
    """It acted, and something may be alive or left behind."""


def _explain(error: BaseException) -> tuple[str, str]:
    """The reason and the reason code for any error."""
    if isinstance(error, _Failure):
        return str(error), error._code
    if isinstance(error, OSError) and error.errno == errno.ENODEV:
        return "the cgroup was removed before the proof; check by hand", "cgroup_vanished"
    if isinstance(error, PermissionError):
        return f"{error}; use sudo, on a host that passes --preflight-only", "privilege"
    return f"{type(error).__name__}: {error}; see what --preflight-only says", "system_error"


def _brief(value: object) -> str:
    """One short line of ASCII, whatever a workload has named its files."""
    text = re.sub(r"[^ -~]", "?", str(value))
    if len(text) < 300:
        return text
    return f"{text[:150]}...{text[-150:]}"


def _libc(function: str, *arguments: Any) -> int:
    result: int = getattr(_LIBC, function)(*arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), function)
    return result


def _closing(undo: ExitStack, fd: int) -> int:
    undo.callback(os.close, fd)
    return fd


def _read(path: str) -> str:
    fd = os.open(path, os.O_RDONLY)  # open() would double the system calls of a large capture
    try:
        return os.fsdecode(b"".join(iter(lambda: os.read(fd, 1 << 16), b"")))
    finally:
        os.close(fd)


def _write(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def _is_gone(path: str) -> bool:
    """Only ENOENT shows that it is gone. Any other error is raised."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return True
    return False


def _poll(events: Mapping[int, int], seconds: Optional[float]) -> set[int]:
    """The descriptors that have their event, or an error, within this time. None is for ever."""
    poller = select.poll()
    for fd, event in events.items():
        poller.register(fd, event)
    if seconds is None:
        return {fd for fd, _ in poller.poll()}
    return {fd for fd, _ in poller.poll(seconds * 1000)}


def _readable(fds: Iterable[int], seconds: Optional[float] = 0) -> set[int]:
    return _poll(dict.fromkeys(fds, select.POLLIN), seconds)


def _wait(condition: Callable[[], object], seconds: float = _PATIENCE) -> bool:
    """Look again and again, because cgroup notifications come at least 10 ms apart."""
    start = time.monotonic()
    while not condition():
        elapsed = time.monotonic() - start
        if elapsed > seconds:
            return False
        time.sleep(min(0.0001 + elapsed / 20, 0.02))
    return True


# ---- Processes ----


class _Stat(NamedTuple):
    state: str
    parent: int
    session: int
    flags: int
    faults: int
    reaped_faults: int  # of the children that it has waited for
    threads: int
    started: int  # in clock ticks since boot
    ignored: int  # a mask of signals


_STAT_FIELDS = itemgetter(3, 4, 6, 9, 10, 11, 20, 22, 33)  # those above, as proc(5) numbers them


def _proc(pid: int, file: str) -> str:
    """A process's file in /proc. ProcessLookupError says that this very process is gone."""
    try:
        return _read(f"/proc/{pid}/{file}")
    except FileNotFoundError:
        raise ProcessLookupError(errno.ESRCH, f"process {pid} has ended") from None


def _stat(pid: int) -> _Stat:
    after_name = _proc(pid, "stat").rpartition(") ")[2]  # the name may hold any byte
    state, *numbers = _STAT_FIELDS(["", "pid", "name", *after_name.split()])
    return _Stat(state, *map(int, numbers))


def _status(pid: int, key: str) -> list[str]:
    return _status_field(_proc(pid, "status"), key)


def _status_field(status: str, key: str) -> list[str]:
    return status.split(f"\n{key}:")[1].partition("\n")[0].split()


def _threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError):
        return []


def _live_thread(pid: int) -> int:
    """Once a main thread has exited, /proc shows the truth only under the other threads."""
    if _stat(pid).flags & _PF_EXITING:
        for thread in _threads(pid):
            with suppress(ProcessLookupError):
                if not _stat(thread).flags & _PF_EXITING:
                    return thread
    return pid


def _cgroup_of(pid: int, controller: str = "") -> str:
    """A process's cgroup, below its hierarchy's mount point. The root's name is empty."""
    for line in _proc(_live_thread(pid), "cgroup").split("\n")[:-1]:
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):  # cgroup2's line has the one controller ""
            return name.rstrip("/")
    raise OSError(errno.ENODATA, f"process {pid} is in no such hierarchy")


class _Process:
    """A process held by a pidfd, which unlike a pid can never come to mean another."""

    def __init__(self, undo: ExitStack, pid: int) -> None:
        self.pid = pid
        try:
            self.fd = _closing(undo, _libc("syscall", _SYS_PIDFD_OPEN, pid, 0))
        except OSError as error:
            # Either is the answer for a thread, and for a reaped pid that still names a session.
            if error.errno in (errno.EINVAL, errno.ENOENT) and _status(pid, "Tgid") != [str(pid)]:
                raise ProcessLookupError(errno.ESRCH, f"{pid} is a thread") from None
            raise

    def signal(self, number: int) -> bool:
        """False once the process is reaped, which is when its pid may be given to another."""
        try:
            _libc("syscall", _SYS_PIDFD_SEND_SIGNAL, self.fd, number, None, 0)
        except ProcessLookupError:
            return False
        return True

    def exited(self) -> bool:
        return bool(_readable([self.fd]))


class _Child(NamedTuple):
    process: _Process
    link: socket.socket


def _play(role: Callable[[socket.socket], None], link: socket.socket, *fds: int) -> NoReturn:
    """The child's side of a fork. If the role fails, its last message is the code and reason."""
    try:
        gc.freeze()  # a host program's finalizers must not run twice
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.setsid()
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {link.fileno(), *fds}:
            _LIBC.close(fd)  # no error matters, and the listing's own is closed already
        role(link)
    except Exception as error:
        reason, code = _explain(error)
        link.send(_brief(f"{code} {reason}").encode())
    finally:
        os._exit(125)


def _reap(pid: int, link: socket.socket) -> None:
    link.close()  # a hang-up ends even a child that we failed to hold
    _wait(lambda: _LIBC.waitpid(pid, None, os.WNOHANG) != 0, 1)  # -1 if a host program reaped it


def _spawn(undo: ExitStack, role: Callable[[socket.socket], None], *fds: int) -> _Child:
    """Fork a child with its own session, every signal blocked, these descriptors and a link to us.
    `undo` kills it, and then reaps it."""
    link, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    undo.enter_context(link).settimeout(_PATIENCE)
    with far:
        pid = os.fork()
        if pid == 0:
            _play(role, far, *fds)
    undo.callback(_reap, pid, link)
    process = _Process(undo, pid)
    undo.callback(process.signal, signal.SIGKILL)
    return _Child(process, link)


# ---- Cgroups ----


def _folders(fd: int) -> list[str]:
    with os.scandir(fd) as entries:
        return [entry.name for entry in entries if entry.is_dir()]


def _step(fd: int, name: str) -> None:
    """Make a folder's descriptor that of its child, or of its parent."""
    with ExitStack() as undo:
        there = _closing(undo, os.open(name, os.O_DIRECTORY, dir_fd=fd))
        os.dup2(there, fd, inheritable=False)


def _walk(top: str, seconds: float = float("inf")) -> Iterator[str]:
    """A short path to each cgroup below this one, deepest first, and then to this one.

    A workload can nest cgroups past PATH_MAX and any limit on recursion or descriptors, so one
    descriptor steps down and up. That is safe because cgroups cannot be moved to another parent.
    """
    deadline = time.monotonic() + seconds
    with ExitStack() as undo:
        here = _closing(undo, os.open(top, os.O_DIRECTORY))
        way_down: list[str] = []  # the names from the top to here
        unvisited = [_folders(here)]  # in the top, and in each of those
        while way_down or unvisited[-1]:
            if time.monotonic() > deadline:
                raise TimeoutError("there are too many cgroups to list")
            if unvisited[-1]:
                name = unvisited[-1].pop()
                try:
                    _step(here, name)
                except FileNotFoundError:
                    continue
                way_down.append(name)
                unvisited.append(_folders(here))
            else:
                _step(here, "..")
                unvisited.pop()
                yield f"/proc/self/fd/{here}/{way_down.pop()}"
    yield top


def _listed(path: str) -> set[int]:
    """The ids in a cgroup's list. A removed cgroup has none, and a threaded one no processes."""
    try:
        return set(map(int, _read(path).split()))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP):
            return set()
        raise


class _Members(NamedTuple):
    pids: set[int]
    headless: set[int]  # in cgroup.threads alone: they were moved after their main thread exited
    descendants: int  # the cgroups below that were read


class _Cgroup:
    """A cgroup held by descriptors, since a manager may put a new one at the same path."""

    def __init__(self, undo: ExitStack, mount: str, name: str) -> None:
        self.name = name
        fd = _closing(undo, os.open(mount + name, os.O_DIRECTORY | os.O_NOFOLLOW))
        self.path = f"/proc/self/fd/{fd}"
        self.switch = _closing(undo, os.open("cgroup.kill", os.O_WRONLY, dir_fd=fd))
        self.events = _closing(undo, os.open("cgroup.events", os.O_RDONLY, dir_fd=fd))

    def kill(self) -> None:
        os.write(self.switch, b"1")

    def admit(self, process: _Process) -> None:
        """Move a process here. The kernel takes a bare pid, which is safe for an unreaped child."""
        _write(f"{self.path}/cgroup.procs", process.pid)

    def populated(self) -> bool:
        """Raises ENODEV if the cgroup has vanished, which is not "populated 0"."""
        return b"populated 0" not in os.pread(self.events, 256, 0)

    def members(self) -> _Members:
        """The processes here and below. Unlike "populated", lists can miss a task that moves."""
        pids: set[int] = set()
        threads: set[int] = set()
        cgroups = 0
        for path in _walk(self.path, _PATIENCE):
            pids |= _listed(f"{path}/cgroup.procs")
            threads |= _listed(f"{path}/cgroup.threads")
            cgroups += 1
        owners = set()
        for thread in threads - pids:
            with suppress(ProcessLookupError):
                owners.add(int(_status(thread, "Tgid")[0]))
        # cgroup.procs also keeps a dead main thread whose live threads were moved elsewhere.
        living = (pids & threads) | owners
        return _Members(living, headless=owners - pids, descendants=cgroups - 1)


# ---- The host, and preflight ----


class _Mount(NamedTuple):
    device: str  # major:minor, which all mounts of one filesystem share
    root: str
    point: str
    kind: str
    source: str
    options: str


def _mounts() -> Iterator[_Mount]:
    def unescape(field: str) -> str:
        return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)

    for line in _read("/proc/self/mountinfo").split("\n")[:-1]:
        _, _, device, root, point, *_, kind, source, options = line.split(" ")
        yield _Mount(device, root, unescape(point), kind, unescape(source), unescape(options))


def _hierarchy(kind: str, option: str) -> Optional[str]:
    """Where a cgroup hierarchy is mounted from its root, and not hidden by a later mount."""
    for mount in _mounts():
        wanted = mount.kind == kind and mount.root == "/" and option in mount.options
        if wanted and not _is_gone(f"{mount.point}/cgroup.procs"):
            return mount.point
    return None


class _Host(NamedTuple):
    mount: str  # of cgroup2
    pids_mount: Optional[str]  # of the pids controller, on a hybrid host
    systemd: bool
    bus: Optional[str]  # of the manager that is to make the owned cgroup, unless we do
    home: str  # the name of the cgroup that the owned one goes below


def _has_systemd() -> bool:
    """False in a PID namespace, where the host's systemd would misread our pids."""
    return not _is_gone("/run/systemd/system") and _proc(1, "comm") == "systemd\n"


def _is_delegated(mount: str, name: str) -> bool:
    """Whether systemd has given us the unit that this cgroup is in."""
    unit = re.match(r"(.*\.slice)?/[^/]+\.(service|scope)", name)  # just below the last slice
    if unit is None:
        return False
    marked = {"user.delegate", "trusted.delegate"} & set(os.listxattr(mount + unit[0]))
    return bool(marked) and os.access(mount + unit[0], os.W_OK)


def _slice_of(name: str, manager: str) -> str:
    """The deepest of a manager's slices that this cgroup is in, or else the manager's default."""
    slices = re.match(rf"{re.escape(manager)}(/[^/]+\.slice(?=/))+", name)
    if slices:
        return slices[0]
    return f"{manager}/app.slice" if manager else "/system.slice"  # as for a user's ssh login


def _find_host(limit_tasks: bool = False) -> _Host:
    """See where a cgroup of our own can go without leaving the caller's limits behind."""
    mount = _hierarchy("cgroup2", "")
    if mount is None:
        raise OSError("no cgroup2 is mounted from its root")
    pids_mount = _hierarchy("cgroup", "pids")
    caller = _cgroup_of(os.getpid())
    systemd = _has_systemd()
    # In cgroup2 the pids controller cannot be switched on below the caller's, which is populated.
    needs_scope = limit_tasks and not pids_mount
    if not systemd or (_is_delegated(mount, caller) and not needs_scope):
        return _Host(mount, pids_mount, systemd, None, caller)

    uid = os.geteuid()
    if uid == 0:
        bus, manager = "/run/dbus/system_bus_socket", ""
    else:
        bus, manager = f"/run/user/{uid}/bus", f"/user.slice/user-{uid}.slice/user@{uid}.service"
    return _Host(mount, pids_mount, systemd, bus, _slice_of(caller, manager))


def _busctl() -> Optional[str]:
    folders = [*_PATH.split(":"), "/run/current-system/sw/bin"]  # the last is NixOS's
    paths = (f"{folder}/busctl" for folder in folders)
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def _account(user: Union[str, int]) -> pwd.struct_passwd:
    """Look up a name or a uid. A uid needs no account."""
    name = str(user)
    if re.fullmatch(r"[0-9]{1,10}", name) and int(name) < 2**32 - 1:
        try:
            return pwd.getpwuid(int(name))
        except KeyError:
            return pwd.struct_passwd((name, "", int(name), int(name), "", "/", ""))
    try:
        return pwd.getpwnam(name)
    except (KeyError, ValueError):
        reason = f"there is no user {name!r}; give a name or a numeric uid"
        raise Refused(reason, "unknown_user") from None


def _is_admin() -> bool:
    return bool(int(_status(os.getpid(), "CapEff")[0], 16) & _CAP_SYS_ADMIN)


def _fanotify_group(flags: int = 0) -> int:
    """A group that is told of opens, and has no say in them."""
    flags |= _FAN_CLOEXEC | _FAN_NONBLOCK | _FAN_REPORT_PIDFD
    return _libc("fanotify_init", flags, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)


_Seen = tuple[Optional[bool], str]  # the answer, or None if it takes a change to tell, and why


def _see_proc() -> _Seen:
    if os.readlink("/proc/self") != str(os.getpid()):
        return False, "/proc is another PID namespace's"
    if _is_gone("/proc/1/stat"):
        return False, "/proc hides other users' processes"
    _stat(1)
    return True, "/proc is this PID namespace's, and shows pid 1"


def _see_pidfd() -> _Seen:
    with ExitStack() as undo:
        return _Process(undo, os.getpid()).signal(0), "pidfd_open and pidfd_send_signal answer"


def _see_cgroup2(host: _Host) -> _Seen:
    layout = "hybrid" if any(mount.kind == "cgroup" for mount in _mounts()) else "unified"
    if os.statvfs(host.mount).f_flag & os.ST_RDONLY:
        return False, f"cgroup2, {layout}, read-only"
    return True, f"cgroup2, {layout}, read-write"


def _see_cgroup_kill() -> _Seen:
    mount = _hierarchy("cgroup2", "")
    for name in [".", *os.listdir(mount)] if mount else []:  # the root cgroup has neither file
        with suppress(NotADirectoryError, FileNotFoundError, PermissionError):
            files = os.listdir(f"{mount}/{name}")
            if "cgroup.kill" in files:
                return True, "a cgroup has cgroup.kill"
            if "cgroup.type" in files and not _is_gone(f"{mount}/{name}/cgroup.type"):
                return False, "a cgroup has no cgroup.kill"
    return None, "no cgroup below the root to look in"


def _see_privilege(host: Callable[[], _Host]) -> _Seen:
    if os.geteuid() == 0:
        return True, "root"
    if os.access(host().bus or host().mount + host().home, os.W_OK):
        return True, "not root, with a user manager or a delegated cgroup"
    return False, "not root, with no user manager or delegated cgroup"


def _see_service_manager(host: Callable[[], _Host]) -> _Seen:
    if not _has_systemd():
        return True, "no systemd"
    bus = host().bus
    if not bus:
        return True, "systemd, which has delegated this cgroup"
    if _is_gone(bus):
        return False, "systemd, without its bus"
    if not _busctl():
        return False, "systemd, without busctl"
    return True, "systemd, its bus and busctl"


def _see_operator(operator: Union[str, int]) -> _Seen:
    if pwd.getpwuid(_account(operator).pw_uid).pw_uid == 0:
        return False, "the operator is root"
    return True, "the operator has an account, and is not root"


def _see_offline_boundary() -> _Seen:
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return False, "no access to /dev/net/tun"
    if not _is_admin():
        return None, "/dev/net/tun; user namespaces were not tried"
    return True, "/dev/net/tun and CAP_SYS_ADMIN"


def _see_task_limit() -> _Seen:
    host = _find_host(limit_tasks=True)
    if host.pids_mount:
        return True, "the pids controller, in cgroup v1"
    above = host.mount if host.bus else host.mount + host.home
    if "pids" in _read(f"{above}/cgroup.subtree_control").split():
        return True, "the pids controller, in cgroup2"
    return False, "the pids controller is off here"


def _see_fanotify() -> _Seen:
    os.close(_fanotify_group())
    return True, "fanotify, with pidfds"


def _check(name: str, see: Callable[[], _Seen], fix: str, required: bool = True) -> _Json:
    try:
        ok, seen = see()
    except Exception as error:
        ok, seen = False, _brief(error)
    remedy = fix if ok is False else None
    return {"name": name, "required": required, "ok": ok, "seen": seen, "fix": remedy}


def _process_checks() -> list[_Json]:
    return [
        _check("proc", _see_proc, "mount this PID namespace's /proc, without hidepid"),
        _check("pidfd", _see_pidfd, "allow system calls 424 and 434"),
    ]


def _cgroup_checks(host: Callable[[], _Host]) -> list[_Json]:
    """`host` raises where there is no cgroup2."""
    return [
        _check("cgroup2", lambda: _see_cgroup2(host()), "mount cgroup2 read-write"),
        _check("cgroup_kill", _see_cgroup_kill, "use Linux 5.14 or later"),
        _check("privilege", lambda: _see_privilege(host), "use sudo"),
        _check("service_manager", lambda: _see_service_manager(host), "install D-Bus and busctl"),
    ]


def _require(findings: Iterable[_Json], **report: Any) -> None:
    for check in findings:
        if check["required"] and check["ok"] is False:
            reason = f"{check['name']}: {check['seen']}; {check['fix']}"
            raise Refused(reason, check["name"], **report)


def _checked_host(limit_tasks: bool = False) -> _Host:
    """Every acting command starts here, with preflight's required checks."""
    host = functools.cache(lambda: _find_host(limit_tasks))
    _require(_process_checks() + _cgroup_checks(host))
    return host()


def preflight(operator: Union[str, int, None] = None) -> _Json:
    """Report what this host offers, changing nothing."""
    checks = _process_checks() + _cgroup_checks(functools.cache(_find_host))
    if operator is not None:
        checks.append(_check("operator", lambda: _see_operator(operator), "name such an account"))
    checks += [
        _check("offline_boundary", _see_offline_boundary, "use --allow-network", required=False),
        _check("task_limit", _see_task_limit, "enable it, or omit --tasks", required=False),
        _check("fanotify", _see_fanotify, "use sudo, on Linux 5.15+", required=False),
    ]
    report = {
        "schema": "eggcracker.preflight.v1",
        **_source(),
        "kernel": os.uname().release,
        "python": sys.version.split()[0],
        "changes_made": False,
        "checks": checks,
    }
    _require(checks, **report, result="PREFLIGHT_BLOCKED")
    return {**report, "result": "PREFLIGHT_PASSED"}


# ---- The keeper, and the cgroup that we own ----


class _Site(NamedTuple):
    """The directories of an owned cgroup."""

    name: str
    directory: str
    twin: Optional[str]  # in the v1 pids hierarchy, if --tasks has made it
    managed: bool  # a scope, which systemd must remove itself or it may keep the unit


def _locate(host: _Host, keeper: int, unit: str) -> _Site:
    """An owned cgroup is where systemd has put its keeper, or else below the keeper's cgroup."""
    above = _cgroup_of(keeper).removesuffix(f"/{unit}/keeper").removesuffix(f"/{unit}")
    twin = host.pids_mount and f"{host.pids_mount}{_cgroup_of(keeper, 'pids')}/{unit}"
    managed = host.systemd and above.endswith(".slice")
    return _Site(f"{above}/{unit}", f"{host.mount}{above}/{unit}", twin, managed)


def _remove(directory: Optional[str]) -> bool:
    """Try to remove a cgroup of ours and those below it, and see whether it is gone."""
    if directory is None:
        return True
    with suppress(OSError):  # it is busy or gone, and the look below tells which
        for path in _walk(directory):
            os.rmdir(path)
    return _is_gone(directory)


def _require_cleared(site: _Site) -> None:
    clear = _is_gone if site.managed else _remove
    if not _wait(lambda: _remove(site.twin) and clear(site.directory)):
        reason = f"the cgroup {os.path.basename(site.name)} is left; empty and rmdir it"
        raise Unproven(reason, "cleanup_failed")


def _keep(host: _Host, unit: str, link: socket.socket) -> None:
    """The keeper. It answers pings as the canary, and its leaf stops systemd from deleting the
    scope. When the supervisor hangs up or dies, it empties and removes the owned cgroup."""
    with suppress(OSError), ExitStack() as undo:  # any failure here counts as a hang-up
        supervisor = _Process(undo, os.getppid())  # a host program's fork may hold the link open
        while supervisor.fd not in _readable([link.fileno(), supervisor.fd], None):
            ping = link.recv(16)
            if not ping:
                break
            link.send(ping)
    site = _locate(host, os.getpid(), unit)
    while not (_remove(f"{site.directory}/target") and _remove(site.twin)):
        with suppress(OSError):
            _write(f"{site.directory}/target/cgroup.kill", 1)
        time.sleep(0.02)
    if not site.managed and not _remove(site.directory):  # so we are in it, and must step out
        _write(f"{os.path.dirname(site.directory)}/cgroup.procs", os.getpid())
        _wait(lambda: _remove(site.directory))


class _Keeper:
    """The supervisor's side of the keeper."""

    def __init__(self, undo: ExitStack, host: _Host) -> None:
        self.unit = f"eggcracker-{os.urandom(8).hex()}.scope"
        self.process, self.link = _spawn(undo, lambda link: _keep(host, self.unit, link))
        if not self.answers():
            raise Refused("the keeper did not start; try again", "canary_lost")

    def answers(self) -> bool:
        ping = os.urandom(16)
        try:
            self.link.send(ping)
            return self.link.recv(16) == ping
        except OSError:
            return False

    def dismiss(self) -> None:
        """Give it a moment to clean up, and then end it."""
        if not self.process.exited():
            self.link.shutdown(socket.SHUT_WR)
            _readable([self.process.fd], 1)
        self.process.signal(signal.SIGKILL)


def _start_scope(host: _Host, unit: str, pids: list[int], limits: Sequence[str]) -> None:
    """systemd places the processes itself, since from an ssh login we have no right to."""
    import subprocess

    settings = [
        f"PIDs au {len(pids)} {' '.join(map(str, pids))}",
        # Delegate=true would switch on cpuset too, which before Linux 6.2 unpins other processes.
        "DelegateControllers as 1 pids",
        "CollectMode s inactive-or-failed",
        "TimeoutStopUSec t 2000000",
        f"Slice s {os.path.basename(host.home)}",
        *limits,
    ]
    call = f"""{_busctl()} --address=unix:path={host.bus} call org.freedesktop.systemd1
        /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager StartTransientUnit
        ssa(sv)a(sa(sv)) {unit} fail {len(settings)} {" ".join(settings)} 0"""
    reply = subprocess.run(call.split(), env={}, capture_output=True, timeout=30)
    if reply.returncode or not _wait(lambda: all(unit in _cgroup_of(pid) for pid in pids)):
        raise Refused(f"got no scope: {reply.stderr!r}; see systemd's log", "service_manager")


class _Scope:
    """A fresh cgroup of our own. The keeper is in one leaf, and the other is the target."""

    def __init__(
        self,
        undo: ExitStack,
        host: _Host,
        child: Optional[_Process] = None,
        limits: Sequence[str] = (),
    ) -> None:
        self.keeper = _Keeper(undo, host)
        if host.bus:
            pids = [process.pid for process in (self.keeper.process, child) if process]
            _start_scope(host, self.keeper.unit, pids, limits)
        self.site = _locate(host, self.keeper.process.pid, self.keeper.unit)
        undo.callback(self.close)
        if not host.bus:
            os.mkdir(self.site.directory, 0o755)
        for leaf in ("keeper", "target"):
            os.mkdir(f"{self.site.directory}/{leaf}", 0o755)
        _Cgroup(undo, host.mount, f"{self.site.name}/keeper").admit(self.keeper.process)
        self.target = _Cgroup(undo, host.mount, f"{self.site.name}/target")
        if child:
            self.target.admit(child)

    def close(self) -> None:
        """Let the keeper clean up, finish the job if it cannot, and see that nothing is left."""
        self.keeper.dismiss()
        _require_cleared(self.site)


# ---- Authority: could the workload have left its cgroup? ----


class _Powers(NamedTuple):
    uids: frozenset[int]  # real, effective, saved and filesystem
    gids: frozenset[int]
    capable: bool


def _powers(pids: Iterable[int]) -> set[_Powers]:
    """The credentials among these processes. Each thread has its own."""
    found = set()
    deadline = time.monotonic() + 1  # a kill is waiting
    queue = [(pid, True) for pid in pids]
    for task, is_leader in queue:
        if time.monotonic() > deadline:
            raise TimeoutError("there are too many threads to read")
        try:
            status = _proc(task, "status")
        except ProcessLookupError:
            continue
        uids = _status_field(status, "Uid")
        gids = _status_field(status, "Gid") + _status_field(status, "Groups")
        capable = int(_status_field(status, "CapPrm")[0], 16) != 0
        found.add(_Powers(frozenset(map(int, uids)), frozenset(map(int, gids)), capable))
        if is_leader and _status_field(status, "Threads") != ["1"]:
            queue += [(thread, False) for thread in _threads(task)]
    return found


def _way_out(host: _Host, powers: Iterable[_Powers], cgroups: Iterable[str]) -> Optional[str]:
    """How processes with these powers could leave these cgroups, if they could."""
    # A move takes write access to cgroup.procs in a common ancestor of both ends.
    above = {name[: slash.start()] for name in cgroups for slash in re.finditer("/", name)}
    doors = [os.stat(f"{host.mount}{name}/cgroup.procs") for name in above]
    for uids, gids, capable in powers:
        if uids & {0, os.geteuid()}:
            return "the workload ran as root, or as the supervisor's user"
        if capable:
            return "the workload had capabilities"
        for door in doors:
            by_group = door.st_gid in gids and door.st_mode & stat.S_IWGRP
            if door.st_uid in uids or by_group or door.st_mode & stat.S_IWOTH:
                return "the workload's user could move processes to a cgroup above"
        if not all(_is_gone(f"/run/user/{uid}/systemd/private") for uid in uids):
            return "the workload's user has a systemd manager, which can move or start processes"
    return None


class _Census(NamedTuple):
    processes: int
    way_out: Optional[str]


def _census(host: _Host, pids: Collection[int], *cgroups: str) -> _Census:
    try:
        return _Census(len(pids), _way_out(host, _powers(pids), cgroups))
    except OSError:
        return _Census(len(pids), "the workload's powers could not be read")


# ---- The kill, its proof and its receipt ----


class _Proof(NamedTuple):
    """What was observed after a kill."""

    held: bool  # some processes were stopped through pidfds
    populated: bool
    milliseconds: Optional[float]
    survivors: frozenset[int]
    descendants: int
    canary: bool
    strays: frozenset[int] = frozenset()  # processes that the tree may have lost
    unaided: bool = False  # a command had ended by itself, and left nothing to kill


def _stop(processes: Iterable[_Process]) -> None:
    for process in processes:
        process.signal(signal.SIGSTOP)


def _kill(
    cgroup: _Cgroup,
    held: Collection[_Process],
    keeper: _Keeper,
    began: float,
    wake_wrappers: Callable[[], None] = lambda: None,
) -> _Proof:
    """Kill a cgroup and the held processes, wherever those are, and look at what is left."""

    def strike() -> bool:
        # Before Linux 6.14 a fork can outrun cgroup.kill, so it is repeated. It can also miss a
        # process whose main thread has exited, so the pidfds get SIGKILL too.
        cgroup.kill()
        for process in held:
            process.signal(signal.SIGKILL)
        wake_wrappers()  # a PID namespace's init cannot exit until all in there are reaped
        return _wait(lambda: not cgroup.populated(), 0.25)  # and then strike again

    empty = _wait(strike)
    milliseconds = None
    if empty:
        milliseconds = round((time.monotonic() - began) * 1000, 3)
        _wait(lambda: all(process.exited() for process in held))
    left = cgroup.members()
    survivors = frozenset(left.pids | {process.pid for process in held if not process.exited()})
    canary = keeper.answers()
    return _Proof(bool(held), not empty, milliseconds, survivors, left.descendants, canary)


def _judge(proof: Optional[_Proof]) -> str:
    """The only place where a kill becomes a success. Anything less raises Unproven."""
    if proof is None:
        raise Unproven("nothing was observed; check by hand")
    if proof.populated or proof.survivors:
        raise Unproven("the target outlived SIGKILL; look for frozen or D tasks", "survivors")
    if not proof.canary:
        raise Unproven("the keeper did not answer; find out what hit it", "canary_lost")
    if proof.strays:
        reason = "a process ended in mid-capture and may have left orphans; look at `pids`"
        raise Unproven(reason, "capture_incomplete")
    return "EXITED" if proof.unaided else "TERMINATED"


def _sha256(fd: int, progress: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256()
    for chunk in iter(lambda: os.read(fd, 1 << 20), b""):
        digest.update(chunk)
        progress()
    return digest.hexdigest()


def _commit(folder: str) -> Optional[str]:
    """HEAD, if this folder is a clone of this project. Root does not run git to find out."""

    def start_of(name: str) -> str:
        with ExitStack() as undo:  # in /tmp it may be anyone's, and a FIFO or endless
            fd = _closing(undo, os.open(f"{folder}/{name}", os.O_RDONLY | os.O_NONBLOCK))
            return os.fsdecode(os.read(fd, 1 << 20))

    try:
        if '\nname = "eggcracker"\n' not in start_of("pyproject.toml"):
            return None
        head = start_of(".git/HEAD").removeprefix("ref:").strip()
        if "/" not in head:
            text = head
        elif _is_gone(f"{folder}/.git/{head}"):
            text = start_of(".git/packed-refs")
        else:
            text = start_of(f".git/{head}")
    except (OSError, ValueError):
        return None
    found = re.search(rf"(?m)^([0-9a-f]{{40,64}})(?: {re.escape(head)})?$", text)
    return found[1] if found else None


@functools.cache  # a watch goes on with this code after its file is replaced
def _source() -> _Json:
    digest = None
    with suppress(FileNotFoundError), open(__file__, "rb") as file:  # it was piped into Python
        digest = _sha256(file.fileno())
    return {"source_sha256": digest, "source_commit": _commit(os.path.dirname(__file__) or ".")}


class _Details(TypedDict, total=False):
    """The keys that only some receipts have. _Attempt.receipt spells all the others."""

    pids: Optional[list[int]]
    placement: Optional[str]
    exit_status: int
    ended_within_grace: Optional[bool]
    tasks_limit: Optional[int]
    tasks_limit_hit: Optional[bool]
    network_protocol: str
    network_destination: str
    hint: str
    profile: str
    evidence: _Json


class _Attempt:
    """The notes on one attempt, as a `with` block. Leaving the block cleans up, and then raises
    Refused or Unproven unless every step succeeded."""

    def __init__(self, mode: str, trigger: Optional[str], subject: str, caveat: str) -> None:
        self.mode = mode
        self.trigger = trigger
        self.subject = _brief(subject)
        self.caveat = caveat  # what a success does not show
        self.time = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.undo = ExitStack()
        self.source: _Json = {"source_sha256": None, "source_commit": None}
        self.acted = False  # the target was signalled, or the command let go
        self.census: Optional[_Census] = None
        self.proof: Optional[_Proof] = None
        self.details: _Details = {}
        self.clean: Optional[bool] = None
        self.archive: Callable[[_Json], None] = lambda receipt: None

    def check_host(self, limit_tasks: bool = False) -> _Host:
        self.source = _source()
        if self.source["source_sha256"] is None:
            raise Refused("a receipt must name its source; run the script from a file")
        return _checked_host(limit_tasks)

    def hurry(self) -> None:
        if _hurry():
            self.undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))

    def heed_interrupts(self) -> None:
        """The command blocks signals, and looks for them at the last moment that it can refuse."""
        if _IS_COMMAND and not self.acted and signal.sigpending() & _INTERRUPTS:
            raise Refused("a signal arrived before anything was done; try again", "interrupted")

    def prove(self, proof: _Proof) -> None:
        self.proof = proof
        if proof.populated or proof.survivors or proof.strays:
            self.details["pids"] = sorted(proof.survivors or proof.strays)[:100]
        _judge(proof)

    def receipt(self, failure: Optional[_Failure] = None) -> _Json:
        census, proof = self.census, self.proof
        if isinstance(failure, Unproven):
            result = "UNPROVEN"
            conclusion = "may be alive or have left something behind; nothing is proven"
        elif failure:
            result = "REFUSED"
            conclusion = "was not touched; nothing is proven"
        elif not self.acted:
            result = "DRY_RUN"
            conclusion = "would be killed; nothing was touched"
        else:
            result = _judge(proof)
            conclusion = "is gone: its cgroup read populated 0 and the canary answered; "
            conclusion += self.caveat
        receipt = {
            "schema": "eggcracker.receipt.v1",
            "mode": self.mode,
            "time": self.time,
            **self.source,
            "trigger": self.trigger,
            "target_processes": census and census.processes,
            "authority": census and ("shared" if census.way_out else "outside"),
            "result": result,
            "primitive": proof and ("pidfd-stop+cgroup.kill" if proof.held else "cgroup.kill"),
            "root_populated": proof and int(proof.populated),
            "target_survivors": proof and len(proof.survivors),
            "descendant_cgroups_checked": proof and proof.descendants,
            "trigger_to_empty_ms": proof and proof.milliseconds,
            "cleanup_complete": self.clean,
            "canary_survived": proof and proof.canary,
            "conclusion": f"{self.subject} {conclusion}.",
            "authority_reason": census and census.way_out,
            **self.details,
        }
        if failure:
            receipt.update(reason_code=failure._code, reason=str(failure))
            if self.mode == "probe" or failure._code == "not_found":
                receipt.update(reason=None, pids=None)  # publish no path, and no mistyped command
        return receipt

    def failure(self, error: BaseException) -> _Failure:
        """Whatever was raised, it is a refusal only if nothing had been done."""
        kind = Unproven if self.acted else Refused
        failure = kind(*_explain(error))
        failure.receipt = self.receipt(failure)
        return failure

    def __enter__(self) -> "_Attempt":
        return self

    def __exit__(self, _kind: object, error: Optional[BaseException], _trace: object) -> None:
        try:
            self.undo.close()
            self.clean = True
        except Exception as later:
            self.clean = False
            error = error or later
        try:
            self.archive(self.failure(error).receipt if error else self.receipt())
        except Exception as later:
            error = error or later
        if isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise error
        if error:
            raise self.failure(error) from error


# ---- The probe ----


def _test_tree(link: socket.socket) -> None:
    """The probe's parent and child. Both end by themselves on a hang-up or after a minute."""
    if os.geteuid() == 0:
        os.setgroups([])
        os.setresgid(_NOBODY, _NOBODY, _NOBODY)
        os.setresuid(_NOBODY, _NOBODY, _NOBODY)
    link.settimeout(60)
    if link.recv(16) == b"go":
        if os.fork() == 0:
            link.send(b"%d" % os.getpid())
        link.recv(16)


def probe() -> _Json:
    """Start a harmless parent and child, kill them as any target is killed, and prove it."""
    caveat = "this does not show that any real workload is contained"
    with _Attempt("probe", "probe", "The test tree", caveat) as attempt:
        host = attempt.check_host()
        parent, link = _spawn(attempt.undo, _test_tree)
        scope = _Scope(attempt.undo, host, parent)
        link.send(b"go")
        answer = link.recv(512).decode()
        if not answer.isdigit():
            raise Refused(f"the test tree did not start: {answer}; try again", "admission")
        child = _Process(attempt.undo, int(answer))
        pids = {parent.pid, child.pid}
        if scope.target.members().pids != pids or child.exited():
            raise Refused("the test tree is not in its cgroup; try again", "admission")
        attempt.census = _census(host, pids, scope.target.name)
        attempt.heed_interrupts()
        attempt.acted = True
        began = time.monotonic()
        _stop([parent, child])
        attempt.prove(_kill(scope.target, [parent, child], scope.keeper, began))
    return attempt.receipt()


# ---- The command line of preflight and the probe ----

_STDIN, _STDOUT, _STDERR = range(3)
_PREFLIGHT = "--preflight-only"
_PROBE = "--i-understand-this-kills-a-test-tree"
_STATUS = {"UNPROVEN": 1, "REFUSED": 3, "PREFLIGHT_BLOCKED": 3, "UNAPPROVED": 4}


def _send(fd: int, data: bytes, seconds: Optional[float]) -> bytes:
    """Write for as long as the reader makes room within this time, and return what is left."""
    while data and _poll({fd: select.POLLOUT}, seconds):
        try:
            written = os.write(fd, data[: select.PIPE_BUF])  # a ready pipe takes this much at once
        except BlockingIOError:
            break
        data = data[written:]
    return data


def _say(fd: int, text: str, seconds: Optional[float] = _PATIENCE) -> bool:
    try:
        return not _send(fd, f"{text}\n".encode(), seconds)
    except OSError:
        return False


def _render(report: _Json, fd: int) -> str:
    """One line of JSON. A terminal gets a line for each key, or for each check of a preflight."""
    if not os.isatty(fd):
        return json.dumps(report)
    if "checks" not in report:
        return json.dumps(report, indent=2)
    checks = ",\n".join(f"    {json.dumps(check)}" for check in report["checks"])
    facts = {key: value for key, value in report.items() if key not in ("checks", "result")}
    text = json.dumps({**facts, "checks": [], "result": report["result"]}, indent=2)
    return text.replace('"checks": []', f'"checks": [\n{checks}\n  ]')


def _outcome(call: Callable[[], _Json]) -> tuple[_Json, Optional[_Failure]]:
    try:
        return call(), None
    except _Failure as failure:
        return failure.receipt, failure
    except Exception as error:
        unforeseen = Unproven(*_explain(error))
        return unforeseen.receipt, unforeseen


def _report(call: Callable[[], _Json], seconds: Optional[float] = _PATIENCE) -> int:
    """Make a call, print what came of it, and return the exit status."""
    receipt, failure = _outcome(call)
    if failure:
        _say(_STDERR, f"eggcracker: {failure}")
    if not _say(_STDOUT, _render(receipt, _STDOUT), seconds):
        _say(_STDERR, "eggcracker: the receipt could not be written; see to the output", 0)
        return 1
    return _STATUS.get(receipt.get("result", ""), 0)


def _take_signals(block: bool = True) -> None:
    """Nothing may cut a kill short or suspend a deadline. A SIGHUP that nohup ignores stays so."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # no lost status
    blocked = signal.valid_signals() if block else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        blocked.discard(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class _Once(argparse.Action):
    """Store a value, or True for a flag. A second one is an error, and never wins silently."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        if self.dest in namespace:
            parser.error(f"did not expect {flag} twice")
        setattr(namespace, self.dest, True if self.nargs == 0 else values)


def _text(word: str) -> str:
    if not word or word.startswith("--"):
        raise argparse.ArgumentTypeError(f"did not expect {word!r}")
    return word


class _Parser(argparse.ArgumentParser):
    """The parser of one command. An error is one line, which ends with the command's form."""

    def __init__(self, form: str, about: str, example: str, misuse: int = 2) -> None:
        super().__init__(
            usage=f"eggcracker {form}",
            description=about,
            epilog=f"examples (SPEC.md is the manual):\n  {example}\n\n"
            f"To try it on a harmless tree of its own:\n  sudo eggcracker {_PROBE}",
            formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, width=100),
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.misuse = misuse
        self.add_argument("--version", action="version", version=f"eggcracker {__version__}")

    def error(self, message: str) -> NoReturn:
        form = " ".join(str(self.usage).split())
        _say(_STDERR, f"eggcracker: {_brief(message)}; use {form}, or see --help")
        sys.exit(self.misuse)


def _prove_main(words: list[str]) -> int:
    about = "See whether this host can prove a kill, changing nothing; or prove one."
    form = f"({_PREFLIGHT} [--operator USER] | {_PROBE})"
    parser = _Parser(form, about, f"eggcracker {_PREFLIGHT} --operator alice")
    verbs = parser.add_mutually_exclusive_group(required=True)
    verbs.add_argument(_PREFLIGHT, action=_Once, nargs=0, help="only read, and report")
    verbs.add_argument(_PROBE, action=_Once, nargs=0, help="start two processes, and kill them")
    about = "also check that this is an account other than root"
    parser.add_argument("--operator", action=_Once, type=_text, metavar="USER", help=about)
    options = vars(parser.parse_args(words))
    if _PROBE in words and "operator" in options:
        parser.error("did not expect '--operator'")
    _take_signals()
    if _PROBE in words:
        return _report(probe)
    return _report(lambda: preflight(options.get("operator")))


# Only `--operator USER` can come before these two commands.
if _IS_COMMAND and {_PREFLIGHT, _PROBE} & set(sys.argv[1:4]) and sys.argv[1].startswith("-"):
    os._exit(_prove_main(sys.argv[1:]))  # no output is buffered, and no later line is run


# ==== 2 Capture: choose running processes, refuse the protected, stop and move them ===============

__all__ += ["kill_cgroup", "kill_tree"]

_Path = Union[str, os.PathLike[str]]
_MARK = "trusted.eggcracker"  # of an approved run. Only root can set it; it dies with the cgroup
_OWNED = r"eggcracker-[0-9a-f]{16}\.scope"
_PR_GET_CHILD_SUBREAPER = 37
_PF_KTHREAD = 0x00200000
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO
_LOOKS = 50  # for orphans, while other processes come and go
_WRAPPERS = 8  # how many ancestors may stop with their child
_CAPTURE_LOCK = threading.Lock()  # threads take turns to lift the descriptor limit
_KILL_CAVEAT = "this misses any process that left earlier, and a manager may restart it"

# ---- The journal ----


def _sync_folder(path: _Path) -> None:
    with ExitStack() as undo:
        os.fsync(_closing(undo, os.open(os.path.dirname(path) or ".", os.O_DIRECTORY)))


class _Journal:
    """A new file of JSON lines, each on disk before the next step. No path means no file."""

    def __init__(self, attempt: _Attempt, path: Optional[_Path]) -> None:
        self.fd: Optional[int] = None
        if path is None:
            return
        try:
            self.fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            raise Refused(f"{error}; name a new file for --journal", "journal") from None
        attempt.archive = self.close
        self.phase("reserved")
        _sync_folder(path)

    def append(self, entry: _Json) -> None:
        """After the act, the attempt reports this failure as Unproven."""
        if self.fd is None:
            return
        line = json.dumps(entry).encode() + b"\n"
        try:
            while line:
                line = line[os.write(self.fd, line) :]
                os.fsync(self.fd)
        except OSError as error:
            raise Refused(f"the journal is incomplete: {error}; free space", "journal") from None

    def phase(self, name: str) -> None:
        self.append({"schema": "eggcracker.journal.v1", "phase": name, "time": time.time()})

    def close(self, receipt: _Json) -> None:
        try:
            self.append(receipt)
        finally:
            _LIBC.close(self.fd)  # it is synced, so an error here would lose nothing


# ---- Who is where ----


def _pids() -> Iterator[int]:
    with os.scandir("/proc") as entries:
        yield from (int(entry.name) for entry in entries if entry.name.isdigit())


def _uid(pid: int) -> int:
    """The effective uid."""
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except FileNotFoundError:
        raise ProcessLookupError(errno.ESRCH, f"process {pid} has ended") from None


def _table(pids: Iterable[int]) -> dict[int, _Stat]:
    """Ask each process, as the kernel's lists of children drop entries while siblings exit."""
    table = {}
    for pid in pids:
        with suppress(ProcessLookupError):
            table[pid] = _stat(pid)
    return table


def _descendants(table: Mapping[int, _Stat], tops: Iterable[int]) -> list[int]:
    """These processes and all below them, parents first."""
    children: dict[int, list[int]] = {}
    for pid, entry in table.items():
        children.setdefault(entry.parent, []).append(pid)
    found = list(tops)
    for pid in found:
        found += children.pop(pid, [])
    return list(dict.fromkeys(found))


def _ancestors(pid: int) -> list[int]:
    """Nearest first. If one of them exits meanwhile, its child's new parent is followed."""
    line = [pid]
    while line[-1]:
        try:
            line.append(_stat(line[-1]).parent)
        except ProcessLookupError:
            gone = line.pop()
            is_hidden = bool(line) and _stat(line[-1]).parent == gone  # and not gone at all
            if not line or is_hidden:
                raise
    return line[1:-1]


def _contains(cgroup: _Cgroup, pid: int) -> bool:
    """The name in /proc means this cgroup for as long as the held one still exists."""
    try:
        name = _cgroup_of(pid)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return pid in cgroup.members().pids
        raise
    return f"{name}/".startswith(f"{cgroup.name}/") and not _is_gone(f"{cgroup.path}/cgroup.kill")


def _is_vacated(cgroup: _Cgroup) -> bool:
    """Unpopulated, or else removed, which the kernel allows only then."""
    try:
        return not cgroup.populated()
    except OSError as error:
        if error.errno == errno.ENODEV:
            return True
        raise


def _hold(undo: ExitStack, pid: int, belongs: Callable[[int], bool]) -> Optional[_Process]:
    """Open, then look, then check for life: only so is the process held the one that was seen."""
    try:
        process = _Process(undo, pid)
    except ProcessLookupError:
        return None
    for _ in range(10):
        with suppress(ProcessLookupError):  # which may be about one thread, so the pidfd decides
            return process if belongs(pid) and not process.exited() else None
        if process.exited():
            return None
    raise OSError(f"process {pid} is alive, and cannot be read")


def _has_exited(pid: int) -> bool:
    with ExitStack() as undo:
        return _hold(undo, pid, lambda _: True) is None


def _living(table: Mapping[int, _Stat], pids: Iterable[int]) -> list[int]:
    """A process shows as a zombie as soon as its main thread has exited."""
    return [pid for pid in pids if table[pid].state != "Z" or table[pid].threads > 1]


def _run_of(pid: int) -> Optional[str]:
    """The cgroup of the run that a process is in."""
    try:
        found = re.match(rf".*?/{_OWNED}/target(?=/|$)", _cgroup_of(pid))
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:  # only a user with cgroups of its own gets so deep
            return None
        raise
    return found[0] if found else None


def _runs_among(host: _Host, table: Mapping[int, _Stat], pids: Iterable[int]) -> Iterator[_Site]:
    """The owned cgroups of other eggcrackers whose keepers are among these processes."""
    for pid in pids:
        if table[pid].session != pid:  # which spares nearly every process the next read
            continue
        try:
            found = re.search(rf"/({_OWNED})/keeper$", _cgroup_of(pid))
            if found:
                yield _locate(host, pid, found[1])
        except OSError as error:
            if error.errno not in (errno.ESRCH, errno.ENAMETOOLONG):
                raise


# ---- The target: what may be killed. Nothing here changes anything ----


class _Target(NamedTuple):
    tops: list[_Process]  # to be killed with their descendants
    cgroup: Optional[_Cgroup]  # to be emptied
    in_place: bool = False  # with its own cgroup.kill, and not in a cgroup of ours
    at_once: bool = False  # the first top is loading a model, and is stopped before all else


def _choose_process(undo: ExitStack, pid: int, belongs: Callable[[int], bool]) -> _Process:
    """Hold the top of a tree, unless it is on the never-kill list."""
    process = _hold(undo, pid, belongs)
    if process is None:
        raise Refused(f"no process {pid} is running; check the pid", "no_such_process")
    with suppress(ProcessLookupError):  # a capture will find that it has just ended
        if pid == 1 or _stat(pid).flags & _PF_KTHREAD:
            raise Refused(f"pid {pid} is init or a kernel thread; name a workload", "protected")
    if pid == os.getpid() or pid in _ancestors(os.getpid()):
        raise Refused(f"pid {pid} has this tool below it; use another shell", "contains_self")
    return process


def _choose_cgroup(undo: ExitStack, host: _Host, name: str) -> _Cgroup:
    """Hold a cgroup, unless it is on the never-kill list."""
    cgroup = _Cgroup(undo, host.mount, name)
    if _read(f"{cgroup.path}/cgroup.type") == "threaded\n":
        raise Refused("a threaded cgroup holds no whole process; name its parent", "bad_cgroup")
    if _contains(cgroup, os.getpid()):
        raise Refused("this tool is in that cgroup; use a shell outside it", "contains_self")
    if f"{host.home}/".startswith(f"{name}/"):
        raise Refused("this tool's keeper would go in there; name what is below", "contains_self")
    sees_all = os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE
    # A process that our PID namespace cannot see is listed as 0.
    if _contains(cgroup, 1) or (not sees_all and 0 in cgroup.members().pids):
        raise Refused("that cgroup holds init or unseen processes; name another", "protected")
    return cgroup


def _cgroup_name(host: _Host, path: str) -> str:
    """The name of a cgroup that was given as a directory, or as /proc/PID/cgroup prints it."""
    given = path.removeprefix("0::")
    if re.match(r"/+\.\.(/|$)", given):  # which would be read as a cgroup of ours by that name
        reason = f"{path!r} is outside this cgroup namespace; kill it from there"
        raise Refused(reason, "bad_cgroup")
    directory = os.path.abspath(given)
    if os.path.isabs(given) and not f"{directory}/".startswith(f"{host.mount}/"):
        directory = os.path.normpath(host.mount + directory)
    if directory == host.mount:
        raise Refused("that is the root cgroup; name one below it", "protected")
    below = given and directory.startswith(f"{host.mount}/") and not os.path.ismount(directory)
    if not (below and os.path.isdir(directory) and os.path.realpath(directory) == directory):
        raise Refused(f"{path!r} is no cgroup; give its real path in {host.mount}", "bad_cgroup")
    return directory.removeprefix(host.mount)


def _choose_run(undo: ExitStack, host: _Host, name: str) -> Optional[_Cgroup]:
    """Hold a run's cgroup. One that only has a run's name must not spare the tree that is in it."""
    try:
        return _choose_cgroup(undo, host, name)
    except OSError as error:
        # The run is just starting or just over, or its name is too long for it to be a run.
        if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
            return None
        raise
    except Refused as refusal:
        if refusal._code == "bad_cgroup":
            return None
        raise


def _list_target(host: _Host, target: _Target) -> set[int]:
    """The live processes that a kill would take now."""
    table = _table(list(_pids()) if target.tops else ())
    tree = _descendants(table, [top.pid for top in target.tops if top.pid in table])
    pids = set(_living(table, tree))
    with ExitStack() as undo:
        sites = _runs_among(host, table, tree)
        runs = [_choose_run(undo, host, f"{site.name}/target") for site in sites]
        return pids.union(*(cgroup.members().pids for cgroup in (target.cgroup, *runs) if cgroup))


def _require_reach(host: _Host, target: _Target) -> None:
    """Refuse unless we may signal and move the target. Opening cgroup.kill has checked the rest."""
    for top in target.tops:
        top.signal(0)
    if os.geteuid() == 0 or target.in_place:
        return
    for pid in _list_target(host, target):
        with suppress(ProcessLookupError), ExitStack() as undo:
            _Process(undo, pid).signal(0)
            common = os.path.commonpath([f"{host.home}/", f"{_cgroup_of(pid)}/"])
            if not os.access(f"{host.mount}{common}/cgroup.procs", os.W_OK):
                raise Refused("the target is outside your delegated cgroups; use sudo", "privilege")


# ---- The capture ----


class _Wrappers:
    """su and sudo stop when their child does, and its death does not wake them. So we do."""

    def __init__(self, undo: ExitStack) -> None:
        self.pidfds = undo.enter_context(ExitStack())
        self.running: list[_Process] = []
        self.looked_at = {0, 1}

    def note_above(self, pid: int, target: Collection[int] = ()) -> None:
        """Before a process is stopped, hold those of its nearest ancestors that are running."""
        with suppress(ProcessLookupError):  # then nothing above it will stop on its account
            for _ in range(_WRAPPERS):
                parent = _stat(pid).parent
                if parent in self.looked_at or parent in target:
                    return
                self.looked_at.add(parent)
                process = _Process(self.pidfds, parent)
                if _stat(parent).state != "T" and _stat(pid).parent == parent:
                    self.running.append(process)
                pid = parent

    def wake(self) -> None:
        for process in self.running:
            with suppress(ProcessLookupError, PermissionError):
                if _stat(process.pid).state == "T":
                    process.signal(signal.SIGCONT)


def _adopts_orphans() -> bool:
    is_subreaper = ctypes.c_int()
    _libc("prctl", _PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper))
    return bool(is_subreaper) or os.getpid() == 1


def _adopters(table: Mapping[int, _Stat], tops: Iterable[int]) -> set[int]:
    """Any ancestor may be a subreaper. Only of ourselves can we tell that we are none."""
    found = set()
    for pid in tops:
        while pid in table and table[pid].parent not in found:
            pid = table[pid].parent
            found.add(pid)
    return found if _adopts_orphans() else found - {os.getpid()}


def _uids(pids: Iterable[int]) -> set[int]:
    """The users of these processes. Root, whose children can be anyone, stands for any doubt."""
    found = set()
    for pid in pids:
        try:
            uid = os.stat(f"/proc/{pid}/stat").st_uid  # root's once a uid or power has changed
            if uid == 0 or int(_status(pid, "CapPrm")[0], 16):  # as in a user namespace
                return {0}
        except (FileNotFoundError, ProcessLookupError):
            return {0}
        found.add(uid)
    return found


def _faults(entry: _Stat) -> int:
    """This rises when a process forks and then writes, and when it reaps a child."""
    return entry.faults + entry.reaped_faults


class _Lookout:
    """Lists a tree until it is still, and then finds what it may have lost. It only reads.

    A process that exits before it is stopped hands its children to an ancestor or to a namespace's
    init, and the kernel keeps no record of whose they were.
    """

    def __init__(self, tops: Iterable[_Process]) -> None:
        table = _table(list(_pids()))
        table.update(_table(set(_pids()) - table.keys()))  # born before their parents were read
        living = [top.pid for top in tops if not top.exited()]
        if not living:
            raise Refused("the target has just ended; look for its orphans", "no_such_process")
        self.before = table  # the first listing
        self.latest = table  # later ones leave out the processes that are held
        self.tree = _descendants(table, living)  # in the latest listing, parents first
        self.first = set(self.tree)  # in the first
        self.seen = set(self.tree)  # in any, dead or alive
        self.news = set(self.tree)  # in the latest, and in none before it
        self.slipped = False  # some of the last round's were not caught

        self.adopters = _adopters(table, living)
        self.uids = _uids(self.first)
        # Where SIGCHLD is ignored, a child can come and go without leaving a zombie.
        sigchld = 1 << (signal.SIGCHLD - 1)
        self.traceless = any(table[pid].ignored & sigchld for pid in self.first)

    def look_again(self, held: set[int]) -> None:
        """List the processes below these, which are held and alive."""
        older, newborn = [], []
        self.latest = {}
        for pid in _pids():
            if pid in held:
                continue
            if pid in self.before:
                older.append(pid)
            else:
                newborn.append(pid)
                self.latest.update(_table([pid]))  # at once, as it may soon end
        self.latest.update(_table(older))
        self.tree = [pid for pid in _descendants(self.latest, held) if pid not in held]
        # A process whose parent vanished during the listing may be a member. The next one tells.
        listed = self.latest.keys() | held | {0}
        possible = {pid for pid, entry in self.latest.items() if entry.parent not in listed}
        if self.traceless:
            possible |= set(newborn) - listed
        self.news = possible.union(self.tree) - self.seen
        self.seen |= self.news

    def end_round(self, wanted: Iterable[int], held: set[int]) -> bool:
        """Say whether the tree is still. One that was not caught can fork and exit while the next
        listing is being read, so that listing shows nothing either."""
        slipped_before = self.slipped
        self.slipped = not held.issuperset([*self.news, *wanted])
        return not (self.news or self.slipped or slipped_before)

    def was_idle(self, held: set[int]) -> bool:
        """Whether no process of the tree was born or has ended, or can have forked unseen."""
        if self.seen != self.first or self.traceless:
            return False
        then = {pid: self.before[pid] for pid in _living(self.before, self.first)}
        now = _table(then.keys() & held)
        return all(pid in now and _faults(now[pid]) == _faults(then[pid]) for pid in then)

    def strays(self, held: set[int]) -> frozenset[int]:
        """Once the tree is still, the processes outside it that were or may have been in it."""
        in_both = self.before.keys() & self.latest.keys()
        old = {pid for pid in in_both if self.before[pid].started == self.latest[pid].started}
        lost = {pid for pid in old & self.first if not _has_exited(pid)}
        search = _OrphanSearch(self, held, old)
        orphans = search.run()
        if orphans and not search.met_a_child and self.was_idle(held):
            return frozenset(lost)
        return frozenset(lost | orphans)


class _OrphanSearch:
    """Goes through the processes that were born since a tree's first listing, and are not held."""

    def __init__(self, lookout: _Lookout, held: set[int], old: set[int]) -> None:
        before, latest = lookout.before, lookout.latest
        self.held = held
        self.adopters = lookout.adopters
        self.uids = lookout.uids
        # A session is either inherited or new, and its id is not reused while it has a process.
        lasting = {before[pid].session for pid in old if before[pid].session == latest[pid].session}
        self.foreign_sessions = lasting - {before[pid].session for pid in lookout.first}
        self.settled = held | old
        if len(lookout.first - held) == 1:  # whoever has its pid is too young to be its child
            self.settled |= lookout.first
        self.met_a_child = False  # of a held process, so the tree was not idle

    def suspects(self, pid: int) -> Optional[bool]:
        """Whether a process could be the tree's. None says that this look cannot tell."""
        with suppress(ProcessLookupError):
            entry = _stat(pid)
            if entry.parent in self.held:  # a chain of forks can outrun every listing
                self.met_a_child = True
                return True
            if entry.session in self.foreign_sessions or entry.parent == 0:
                return False
            if entry.parent not in self.settled:  # that may be the orphan, and end unread
                return None
            adopted = entry.parent in self.adopters or _status(entry.parent, "NSpid")[-1] == "1"
            uids = set(map(int, _status(pid, "Uid")))
            return adopted and (0 in self.uids or not uids.isdisjoint(self.uids))
        return None

    def run(self) -> set[int]:
        """One that keeps forking and exiting may be gone when it is read, so then look again.
        If no look is clean, the last pids that were missed stand for it."""
        for _ in range(_LOOKS):
            alive: set[int] = set()
            missed: set[int] = set()
            for pid in _pids():
                if pid in self.settled:
                    continue
                verdict = self.suspects(pid)
                if verdict is None:
                    missed.add(pid)
                    continue
                self.settled.add(pid)
                if verdict:
                    (missed if _has_exited(pid) else alive).add(pid)
            if alive or not missed:
                return alive
        return missed


def _marks(folder: str) -> list[bytes]:
    """A run has one. The cgroup of a capture has those of all the runs that it took from.
    Without CAP_SYS_ADMIN the kernel says that there are none."""
    try:
        names = [name for name in os.listxattr(folder) if name.startswith(_MARK)]
        return [os.getxattr(folder, name) for name in names]
    except FileNotFoundError:  # that run has ended
        return []


def _copy_marks(folder: str, cgroup: _Cgroup) -> None:
    for mark in _marks(folder):
        os.setxattr(cgroup.path, f"{_MARK}.{hashlib.sha256(mark).hexdigest()}", mark)


class _Capture:
    """The processes of a target as they are held, stopped and moved. It ends in a proof."""

    def __init__(self, attempt: _Attempt, host: _Host, target: _Target) -> None:
        self.attempt = attempt
        self.host = host
        self.tops = target.tops
        self.sources = [target.cgroup] if target.cgroup else []
        self.runs: set[_Site] = set()  # whose keepers are in the tree
        self.wrappers = _Wrappers(attempt.undo)
        attempt.undo.callback(self.wake_wrappers)
        self.pidfds = attempt.undo.enter_context(ExitStack())
        self.held = {top.pid: top for top in target.tops}
        self.moved: set[_Process] = set()
        self.lookout: Optional[_Lookout] = None  # once a tree has been listed
        self.began = 0.0
        for top in target.tops:
            self.wrappers.note_above(top.pid)

    def wake_wrappers(self) -> None:
        if self.attempt.acted:
            self.wrappers.wake()

    def holds(self, pid: int) -> bool:
        return pid in self.held and not self.held[pid].exited()

    def alive(self) -> set[int]:
        exited = _readable(process.fd for process in self.held.values())
        return {pid for pid, process in self.held.items() if process.fd not in exited}

    def begin(self) -> None:
        """From here on a failure is no refusal, and the target is killed whatever happens."""
        if not self.attempt.acted:
            self.began = time.monotonic()
            self.attempt.acted = True

    def take(self, pid: int, belongs: Callable[[int], bool]) -> None:
        process = None if self.holds(pid) else _hold(self.pidfds, pid, belongs)
        if process:
            self.held[pid] = process
            process.signal(signal.SIGSTOP)

    def add_runs(self, lookout: _Lookout) -> None:
        """A supervisor in the tree takes its whole run with it."""
        for site in set(_runs_among(self.host, lookout.latest, lookout.tree)) - self.runs:
            cgroup = _choose_run(self.pidfds, self.host, f"{site.name}/target")
            if cgroup:
                self.sources.append(cgroup)
            self.runs.add(site)

    def take_tree(self) -> bool:
        """Hold and stop the descendants of what is held, and say whether the tree is still."""
        if self.lookout is None:
            self.lookout = _Lookout(self.tops)
        else:
            self.lookout.look_again(self.alive())
        self.add_runs(self.lookout)
        self.begin()
        _stop(self.tops)
        wanted = _living(self.lookout.latest, self.lookout.tree)
        for pid in wanted:
            self.take(pid, lambda child: self.holds(_stat(child).parent))
        return self.lookout.end_round(wanted, self.alive())

    def gather(self) -> bool:
        """Hold and stop all that can be found now, and say whether the tree, if any, is still."""
        still = True
        if self.tops:
            still = self.take_tree()
        self.begin()
        for source in self.sources:
            members = source.members().pids
            for pid in members - self.alive():
                self.wrappers.note_above(pid, members)
                self.take(pid, functools.partial(_contains, source))
        return still

    def copy_marks(self, scope: _Scope) -> None:
        """A survivor must keep its run's mark, so that `revoke` finds it again."""
        for source in self.sources:
            for folder in _walk(source.path, _PATIENCE):
                _copy_marks(folder, scope.target)
        for top in self.tops:
            with suppress(ProcessLookupError):
                run = _run_of(top.pid)
                if run:
                    _copy_marks(self.host.mount + run, scope.target)

    def move(self, process: _Process, scope: _Scope) -> None:
        """A move takes a bare pid, so the process is checked before it and after it."""
        self.moved.add(process)
        if process.exited():
            return
        try:
            scope.target.admit(process)
        except ProcessLookupError:
            return
        if process.signal(0):  # it is unreaped, so the pid was its own throughout
            return
        newcomer = _hold(self.pidfds, process.pid, functools.partial(_contains, scope.target))
        if newcomer:
            scope.keeper.process.signal(signal.SIGKILL)  # or it would kill the newcomer
            home = self.host.mount + _cgroup_of(_stat(newcomer.pid).parent)
            _write(f"{home}/cgroup.procs", newcomer.pid)
            raise Unproven(f"a new pid {newcomer.pid} was moved; check its cgroup", "pid_recycled")

    def make_round(self, scope: _Scope) -> bool:
        """Gather and move, and say whether there was nothing new. A fork can finish after SIGSTOP
        but not across a move, so its child is found in the next round or born in our cgroup."""
        still = self.gather()
        fresh = [process for process in self.held.values() if process not in self.moved]
        if fresh:
            self.copy_marks(scope)
        for process in fresh:
            self.move(process, scope)
        return still and not fresh and all(_is_vacated(source) for source in self.sources)

    def finish(self, scope: _Scope) -> _Proof:
        self.make_round(scope)  # the first is not timed, as a large tree can take any time
        if not _wait(lambda: self.make_round(scope)):
            raise Unproven("processes kept slipping away; look for the rest", "capture_incomplete")
        alive = self.alive()
        names = [cgroup.name for cgroup in (scope.target, *self.sources)]
        self.attempt.census = _census(self.host, alive, *names)
        strays = self.lookout.strays(alive) if self.lookout else frozenset()
        held = self.held.values()
        proof = _kill(scope.target, held, scope.keeper, self.began, self.wake_wrappers)
        return proof._replace(strays=strays)

    def abandon(self) -> None:
        """Whatever went wrong, nothing stays stopped, and no listing has spared a cgroup.
        What was born in our own cgroup is the keeper's to kill."""
        for source in self.sources:
            with suppress(OSError):
                source.kill()
        for process in self.held.values():
            with suppress(OSError):
                process.signal(signal.SIGKILL)


def _lift_descriptor_limit(undo: ExitStack) -> None:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    _, hard = limits
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _kill_by_capture(attempt: _Attempt, host: _Host, target: _Target, journal: _Journal) -> None:
    """Bring running processes into a cgroup of ours, and kill them there."""
    attempt.undo.enter_context(_CAPTURE_LOCK)
    _lift_descriptor_limit(attempt.undo)  # there is a pidfd for each process
    capture = _Capture(attempt, host, target)
    try:
        if target.at_once:
            capture.begin()
            target.tops[0].signal(signal.SIGSTOP)
            capture.gather()
        scope = _Scope(attempt.undo, host)
        journal.phase("armed")
        attempt.heed_interrupts()
        attempt.prove(capture.finish(scope))
    except BaseException:
        if attempt.acted:
            capture.abandon()
        raise
    finally:
        capture.pidfds.close()  # the clean-up needs descriptors too
        if attempt.acted:
            for site in capture.runs:
                attempt.undo.callback(_require_cleared, site)


def _kill_in_place(attempt: _Attempt, host: _Host, cgroup: _Cgroup, journal: _Journal) -> None:
    """Kill a cgroup that no manager will remove before the proof is read."""
    keeper = _Keeper(attempt.undo, host)
    journal.phase("armed")
    attempt.heed_interrupts()
    attempt.acted = True
    held = []
    try:
        members = cgroup.members()
        for pid in members.headless:  # cgroup.kill may miss these
            process = _hold(attempt.undo, pid, functools.partial(_contains, cgroup))
            if process:
                held.append(process)
        _stop(held)
        attempt.census = _census(host, members.pids, cgroup.name)
    finally:  # a failed count fails the attempt, but does not spare the target
        attempt.prove(_kill(cgroup, held, keeper, time.monotonic()))


def _carry_out(
    attempt: _Attempt, host: _Host, target: _Target, dry_run: bool, path: Optional[_Path] = None
) -> None:
    _require_reach(host, target)
    journal = _Journal(attempt, path)
    if dry_run:
        pids = _list_target(host, target)
        names = [target.cgroup.name] if target.cgroup else []
        if not target.in_place:
            names.append(f"{host.home}/")
        attempt.census = _census(host, pids, *names)
        attempt.details["pids"] = sorted(pids)[:100]
        return
    attempt.hurry()
    if target.cgroup and target.in_place:
        _kill_in_place(attempt, host, target.cgroup, journal)
    else:
        _kill_by_capture(attempt, host, target, journal)
    journal.phase("empty")


def kill_tree(pid: int, *, dry_run: bool = False, journal: Optional[_Path] = None) -> _Json:
    """Kill a running process and its descendants, and prove it."""
    with _Attempt("kill", "operator", f"The tree of pid {pid}", _KILL_CAVEAT) as attempt:
        host = attempt.check_host()
        if not isinstance(pid, int) or not 0 < pid < 2**31:
            raise Refused(f"{pid!r} is not a pid; give one positive process id", "bad_pid")
        with suppress(ProcessLookupError):
            owner = int(_status(pid, "Tgid")[0])
            if owner != pid:
                raise Refused(f"{pid} is a thread; name its process, {owner}", "bad_pid")
        top = _choose_process(attempt.undo, pid, lambda _: True)
        _carry_out(attempt, host, _Target([top], None), dry_run, journal)
    return attempt.receipt()


def kill_cgroup(path: _Path, *, dry_run: bool = False, journal: Optional[_Path] = None) -> _Json:
    """Kill all that is in a cgroup and below it, and prove it. The directory stays."""
    with _Attempt("kill", "operator", f"All in the cgroup {path}", _KILL_CAVEAT) as attempt:
        host = attempt.check_host()
        cgroup = _choose_cgroup(attempt.undo, host, _cgroup_name(host, os.fspath(path)))
        # systemd, like our own supervisor, removes a cgroup as it empties, often before the proof
        # is read. So the processes of a unit are moved out, and die in a cgroup of ours.
        is_unit = re.search(r"\.(service|scope|slice|socket)(/|$)", cgroup.name)
        _carry_out(attempt, host, _Target([], cgroup, in_place=not is_unit), dry_run, journal)
    return attempt.receipt()


# ---- The other signals and moves, which `run` needs ----


def _ask_to_end(cgroup: _Cgroup, number: int) -> None:
    """Send a signal to each process in a run's cgroup, and wake any that is stopped. All are frozen
    meanwhile, or one could fork, or see another end, before it has had its own."""
    _write(f"{cgroup.path}/cgroup.freeze", 1)  # unlike SIGSTOP, this is not told to a parent
    _wait(lambda: b"frozen 1" in os.pread(cgroup.events, 256, 0), 0.25)  # a D task never freezes
    for pid in cgroup.members().pids:
        with ExitStack() as undo:
            process = _hold(undo, pid, functools.partial(_contains, cgroup))
            if process:
                process.signal(number)
                process.signal(signal.SIGCONT)
    _write(f"{cgroup.path}/cgroup.freeze", 0)  # a failure ends in the kill, which needs no thaw


def _enter_twin(twin: str, child: _Process) -> None:
    os.mkdir(twin, 0o755)
    _write(f"{twin}/cgroup.procs", child.pid)  # it is unreaped, so the pid is still its own


def _die_of_ctrl_c() -> None:
    """A shell stops its script only if the command itself died of SIGINT."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.raise_signal(signal.SIGINT)


# ==== 3 Launch: the offline boundary, the admission gate, and supervision =========================

_Descriptor = Any  # a number, or an object with fileno()
_Duration = Union[str, float, None]
_LEFTOVER_SECONDS = 1.0  # for what a command leaves running, such as a `tee`, to finish
_LONGEST = 2**31 - 1  # seconds, which is 68 years and the most that every time_t holds

_CLONE_NEWUTS = 0x04000000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_PR_SET_NO_NEW_PRIVS = 38
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_SI_KERNEL = 0x80
_TUNSETIFF = 0x400454CA
_TUNSETPERSIST = 0x400454CB
_IFF_UP = 0x1
_IFF_TUN = 0x1
_IFF_NO_PI = 0x1000
_NLM_F_REQUEST_ACK_CREATE = 0x405
_RTM_SETLINK = 19
_RTM_NEWADDR = 20
_RTM_NEWROUTE = 24
_IFLA_IFNAME = 3
_IFA_LOCAL = 2
_IFA_F_NODAD = 0x2
_RTA_OIF = 4
_RT_TABLE_MAIN = 254
_RTPROT_STATIC = 4
_RTN_UNICAST = 1
_ND_ROUTER_SOLICIT = b"\x85"
_DNS_PORT = 53

# ---- The offline boundary ----


def _netlink(kind: int, body: bytes, attribute: int, value: bytes) -> None:
    """Make one routing request that has one attribute."""
    body += struct.pack("HH", struct.calcsize("HH") + len(value), attribute) + value
    header = struct.Struct("IHH8x")  # nlmsghdr
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header.pack(header.size + len(body), kind, _NLM_F_REQUEST_ACK_CREATE) + body)
        (error,) = struct.unpack_from("i", kernel.recv(4096), header.size)
    if error:
        raise OSError(-error, os.strerror(-error), "netlink")


def _route_all(family: int, own_address: str, device: int) -> None:
    address = socket.inet_pton(family, own_address)
    ifaddrmsg = struct.pack("BBBxI", family, 8 * len(address), _IFA_F_NODAD, device)
    _netlink(_RTM_NEWADDR, ifaddrmsg, _IFA_LOCAL, address)
    rtmsg = struct.pack("B3xBBxB4x", family, _RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST)
    _netlink(_RTM_NEWROUTE, rtmsg, _RTA_OIF, struct.pack("I", device))


def _unshare() -> None:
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
        raise OSError(
            "AppArmor or a sysctl forbids unprivileged user namespaces; use sudo or "
            "--allow-network, or change kernel.apparmor_restrict_unprivileged_userns, "
            "kernel.unprivileged_userns_clone or user.max_user_namespaces"
        ) from error


def _go_offline() -> int:
    """Enter a network where all but loopback leads to a TUN device, and return that."""
    _unshare()
    socket.sethostname("localhost")  # so that to look up the machine's own name is no DNS query
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", b"offline", _IFF_TUN | _IFF_NO_PI))
    fcntl.ioctl(tun, _TUNSETPERSIST, 1)  # so it goes with the namespace; a close would wait 30 ms
    for name in (b"lo\0\0", b"offline\0"):
        _netlink(_RTM_SETLINK, struct.pack("8xII", _IFF_UP, _IFF_UP), _IFLA_IFNAME, name)
    device = socket.if_nametoindex("offline")
    _route_all(socket.AF_INET, "192.0.0.8", device)
    disabled = "/proc/sys/net/ipv6/conf/offline/disable_ipv6"
    if not _is_gone(disabled) and _read(disabled) == "0\n":
        _route_all(socket.AF_INET6, "fd65:6767::1", device)
    return tun


def _describe_packet(packet: bytes) -> Optional[_Details]:
    """Where an IP packet was bound, or None for one that the kernel sends unasked."""
    if packet[0] >> 4 == 4:
        protocol, destination = struct.unpack_from("9xB6x4s", packet)
        payload = packet[(packet[0] & 0xF) * 4 :]
        address = socket.inet_ntop(socket.AF_INET, destination)
    else:
        protocol, destination = struct.unpack_from("6xB17x16s", packet)
        payload = packet[40:]
        address = f"[{socket.inet_ntop(socket.AF_INET6, destination)}]"
        is_report = protocol == socket.IPPROTO_HOPOPTS  # of a multicast listener
        solicits = protocol == socket.IPPROTO_ICMPV6 and payload.startswith(_ND_ROUTER_SOLICIT)
        if destination.startswith(b"\xff") and (is_report or solicits):
            return None
    names = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp"}
    deed = "tried to use the network"
    if protocol in names:
        port = int.from_bytes(payload[2:4], "big")
        address += f":{port}"
        if port == _DNS_PORT:
            deed = "tried a name lookup (DNS)"
    return {
        "network_protocol": names.get(protocol, f"ip:{protocol}"),
        "network_destination": address,
        "hint": f"the command {deed}; --allow-network permits that",
    }


def _next_packet(tun: Optional[int]) -> Optional[_Details]:
    """Read the waiting packets, which go nowhere, up to the first that the workload sent."""
    while tun is not None and _readable([tun]):
        trip = _describe_packet(os.read(tun, 1 << 16))
        if trip:
            return trip
    return None


# ---- What is to run, and within which limits ----


class _Launch(NamedTuple):
    argv: list[str]
    programs: list[str]  # the files of that name, to be tried in order
    account: pwd.struct_passwd
    groups: list[int]
    env: dict[str, str]
    online: bool
    cwd: str


def _plan_launch(
    argv: Sequence[_Path],
    user: Union[str, int, None],
    env: Optional[Mapping[str, str]],
    online: bool,
    cwd: Optional[_Path] = None,
) -> _Launch:
    if isinstance(argv, (str, os.PathLike)) or not argv:
        raise Refused("there is no command; give its words after --", "bad_value")
    if user is None:
        user = os.geteuid() or int(os.environ.get("SUDO_UID", 0)) or _NOBODY
    account = _account(user)
    if os.geteuid() not in (0, account.pw_uid):
        raise Refused("only root can run a command as another user; use sudo", "privilege")
    groups = [gid for gid in os.getgrouplist(account.pw_name, account.pw_gid) if gid != 0]
    folder = "" if cwd is None else os.fspath(cwd)
    if cwd is not None and not os.path.isdir(folder):
        raise Refused(f"cannot enter {folder!r}; give a folder as cwd", "bad_value")

    words = [os.fspath(word) for word in argv]
    env = dict(env or {})
    name = words[0]
    places = [""] if "/" in name else env.get("PATH", _PATH).split(":")
    paths = [os.path.join(place, name) for place in places if name]
    programs = [path for path in paths if _may_exist(os.path.join(folder, path), path == name)]
    if not programs:
        raise Refused(f"there is no command {name!r}; give its full path", "not_found")
    return _Launch(words, programs, account, groups or [_NOBODY], env, bool(online), folder)


def _may_exist(path: str, named: bool) -> bool:
    """A closed folder in PATH holds no command. One that was named is left for exec to refuse."""
    try:
        os.stat(path)
    except OSError as error:
        return named and not isinstance(error, FileNotFoundError)
    return True


def _seconds(duration: _Duration) -> Optional[float]:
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
    try:
        number = float.fromhex(parts["number"]) if parts["hex"] else float(parts["number"])
    except OverflowError:
        return _LONGEST
    seconds = number * {"m": 60, "h": 3600, "d": 86400}.get(parts["unit"], 1)
    return min(max(seconds, 1e-9), _LONGEST)  # too small for a float is still not zero


class _Limits(NamedTuple):
    tasks: Optional[int]
    timeout: Optional[float]  # 0 is none too
    grace: Optional[float]


def _plan_limits(tasks: Optional[int], timeout: _Duration, grace: _Duration) -> _Limits:
    if tasks is not None and not (isinstance(tasks, int) and 0 < tasks < 2**22):  # PID_MAX_LIMIT
        raise Refused(f"{tasks!r} is no task limit; write it like --tasks 200", "bad_value")
    return _Limits(tasks, _seconds(timeout or None), _seconds(grace))


def _scope_settings(limits: _Limits) -> Iterator[str]:
    if limits.tasks:
        yield f"TasksMax t {limits.tasks + 1}"  # the scope also counts the keeper
    if limits.timeout:  # in case we and the keeper both die
        seconds = limits.timeout + (limits.grace or 0) + 3
        yield f"RuntimeMaxUSec t {int(seconds * 10**6)}"


def _require_nproc_room(tasks: Optional[int]) -> None:
    """RLIMIT_NPROC is inherited and never changed, so it must not bite before pids.max does."""
    if not tasks:
        return
    genuine = os.stat("/proc/loadavg").st_dev == os.stat("/proc/self").st_dev
    total = genuine and re.fullmatch(r"(?:[\d.]+ ){3}\d+/(\d+) \d+\n", _read("/proc/loadavg"))
    if not total:
        raise Refused("/proc/loadavg is not the kernel's; run without --tasks", "task_limit")
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)  # the soft one is the lower
    if limit != resource.RLIM_INFINITY and limit <= int(total[1]) + tasks:
        raise Refused(f"RLIMIT_NPROC is only {limit}; raise it, or lower --tasks", "task_limit")


def _limit_tasks(site: _Site, child: _Process, tasks: int) -> str:
    """Set pids.max around the waiting child, and return the directory that has it."""
    directory = site.twin or f"{site.directory}/target"
    if site.twin:
        _enter_twin(site.twin, child)
    elif "pids" in _read(f"{site.directory}/cgroup.controllers").split():
        _write(f"{site.directory}/cgroup.subtree_control", "+pids")  # safe now that it is empty
    else:
        raise Refused("the pids controller is off here; run without --tasks", "task_limit")
    _write(f"{directory}/pids.max", tasks)
    if _read(f"{directory}/pids.max") + _read(f"{directory}/pids.current") != f"{tasks}\n1\n":
        raise Refused("the limit did not read back as set; try again", "task_limit")
    above = os.path.dirname(directory)
    while not _is_gone(f"{above}/pids.max"):
        most, used = _read(f"{above}/pids.max"), _read(f"{above}/pids.current")
        if most != "max\n" and int(most) - int(used) + 1 < tasks:  # both count the child
            raise Refused(f"{above} has too little room; lower --tasks", "task_limit")
        above = os.path.dirname(above)
    return directory


# ---- The streams, and the terminal ----


def _require_open(given: _Descriptor) -> None:
    try:
        fcntl.fcntl(given, fcntl.F_GETFD)
    except (OSError, TypeError, ValueError, OverflowError) as error:
        reason = f"{given!r} is no open descriptor ({error}); give one, or a file"
        raise Refused(reason, "bad_value") from None


def _borrow(undo: ExitStack, given: _Descriptor) -> int:
    """Our own copy of a descriptor, clear of the numbers 0 to 2."""
    return _closing(undo, fcntl.fcntl(given, fcntl.F_DUPFD_CLOEXEC, _STDERR + 1))


def _in_background(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) not in (0, os.getpgrp())
    except OSError:  # it is not our controlling terminal
        return False


def _restore_modes(fd: int, modes: list[Any]) -> None:
    with suppress(termios.error):  # the terminal has hung up
        if not _in_background(fd) and termios.tcgetattr(fd) != modes:
            termios.tcsetattr(fd, termios.TCSANOW, modes)


def _lend_streams(undo: ExitStack, given: Sequence[_Descriptor]) -> dict[int, int]:
    """The descriptors that are to be the command's 0 to 2. `undo` restores their modes."""
    streams = {}
    for number, stream in enumerate(given):
        if stream is None and _is_gone(f"/proc/self/fd/{number}"):
            continue
        if stream is None and not os.get_inheritable(number):  # it is closed, as exec sees it
            continue
        fd = _borrow(undo, number if stream is None else stream)
        if _in_background(fd):
            # Job control does not reach another session, so the command must have no way to read.
            if number == _STDIN:
                substitute = os.open(os.devnull, os.O_RDONLY)
            else:
                substitute = os.open("/dev/tty", os.O_WRONLY)
            fd = _borrow(undo, _closing(undo, substitute))
        elif os.isatty(fd):
            undo.callback(_restore_modes, fd, termios.tcgetattr(fd))
        undo.callback(os.set_blocking, fd, os.get_blocking(fd))
        streams[number] = fd
    return streams


# ---- The gate: the child, until it becomes the command ----


def _prctl(option: int, value: int, pointer: Optional[bytes] = None) -> None:
    _libc("prctl", option, ctypes.c_ulong(value), pointer, None, None)


def _keep_only(capabilities: int) -> None:
    high, low = divmod(capabilities, 2**32)
    sets = struct.pack("6I", low, low, 0, high, high, 0)  # effective, permitted, inheritable
    _libc("capset", struct.pack("Ii", _LINUX_CAPABILITY_VERSION_3, 0), sets)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _post(link: socket.socket, message: bytes, fd: Optional[int] = None) -> None:
    rights = [] if fd is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd))]
    link.sendmsg([message], rights)


def _collect(link: socket.socket) -> tuple[str, Optional[int]]:
    """The next message, which is empty after a hang-up, and the descriptor that came with it."""
    room = socket.CMSG_LEN(struct.calcsize("i"))
    message, rights, _, _ = link.recvmsg(1 << 17, room, socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, data in rights for (fd,) in struct.iter_unpack("i", data)]
    return message.decode(), fds[0] if fds else None


def _gate(launch: _Launch, streams: Mapping[int, int], link: socket.socket) -> None:
    """Give up every power, and then run the command only on hearing "go"."""
    try:
        tun = None if launch.online else _go_offline()
        if os.geteuid() == 0:
            uid, gid = launch.account.pw_uid, launch.groups[0]
            os.setgroups(launch.groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
        _keep_only(0)
    except OSError as error:
        advice = "; see --preflight-only" if error.errno else ""
        raise Refused(f"cannot confine it: {error}{advice}", "admission") from None
    try:
        if launch.cwd:
            os.chdir(launch.cwd)
    except OSError as error:
        raise Refused(f"its user cannot enter cwd: {error}; check it", "bad_value") from None
    _post(link, b"ready", tun)
    if not _readable([link.fileno()], 60) or link.recv(16) != b"go":
        raise Refused("it was never released; try again", "admission")

    for number, fd in streams.items():
        os.dup2(fd, number)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _execute(launch)


def _execute(launch: _Launch) -> NoReturn:
    """As execvp does, pass over a file that cannot be executed, in favour of a later one."""
    env = {
        "PATH": _PATH,
        "HOME": launch.account.pw_dir,
        "USER": launch.account.pw_name,
        "LANG": "C.UTF-8",
        "TERM": os.environ.get("TERM", "dumb"),
        **launch.env,
    }
    code = "not_found"
    for program in launch.programs:
        try:
            os.execve(program, launch.argv, env)
        except FileNotFoundError as error:  # its interpreter is missing
            cause = str(error)
        except PermissionError as error:
            cause, code = str(error), "not_executable"
        except (OSError, ValueError) as error:
            cause, code = str(error), "not_executable"
            break
    raise Refused(f"cannot execute it: {cause}; check it as the workload's user", code)


def _refusal(message: str) -> Refused:
    """The failure that a child has reported."""
    code, _, reason = message.partition(" ")
    if not reason:
        return Refused("the child ended before it was ready; try again", "admission")
    return Refused(reason, code)


# ---- Supervision ----


class _Interrupts:
    """The signals that end a command. It has blocked them, and a library passes none."""

    def __init__(self, undo: ExitStack, numbers: Iterable[int] = ()) -> None:
        mask = struct.pack("Q120x", sum(1 << number - 1 for number in numbers))
        self.fd = _closing(undo, _libc("signalfd", -1, mask, os.O_CLOEXEC))
        self.ctrl_c = False  # a SIGINT came from the terminal, and not from a program

    def take(self) -> Optional[int]:
        if not _readable([self.fd]):
            return None
        number, code = struct.unpack_from("I4xi", os.read(self.fd, 128))  # signalfd_siginfo
        self.ctrl_c |= number == signal.SIGINT and code == _SI_KERNEL
        return int(number)


@functools.cache
def _own_interrupts() -> _Interrupts:
    """For as long as the command lives."""
    return _Interrupts(ExitStack(), _INTERRUPTS)


class _Ending(NamedTuple):
    trigger: Optional[str]
    status: int
    warning: Optional[int] = None  # the signal with which a grace begins


_EXIT = _Ending("exit", 0)
_DEADLINE = _Ending("timeout", 124, signal.SIGTERM)
_CANCELLED = _Ending("operator", 128 + signal.SIGKILL, signal.SIGTERM)
_TRIPPED = _Ending("network", 128 + signal.SIGKILL)
_KEEPER_LOST = _Ending(None, 125)  # the canary will tell


class _Run:
    """One command: admitted by the constructor, released once, and ended by the one kill."""

    def __init__(
        self,
        attempt: _Attempt,
        host: _Host,
        launch: _Launch,
        limits: _Limits,
        streams: Mapping[int, int],
    ) -> None:
        self.attempt = attempt
        self.host = host
        self.limits = limits
        self.interrupts = _own_interrupts() if _IS_COMMAND else _Interrupts(attempt.undo)
        self.ending = _EXIT  # unless something intervenes
        gate = functools.partial(_gate, launch, streams)
        self.child, self.link = _spawn(attempt.undo, gate, *streams.values())
        message, self.tun = _collect(self.link)
        if self.tun is not None:
            _closing(attempt.undo, self.tun)
        if message != "ready" or (self.tun is None and not launch.online):
            raise _refusal(message)
        self.scope = _Scope(attempt.undo, host, self.child, list(_scope_settings(limits)))
        self.cgroup = self.scope.target
        self.counter = limits.tasks and _limit_tasks(self.scope.site, self.child, limits.tasks)
        self.powers = self.verify(launch.account.pw_uid)
        attempt.census = _census(host, [self.child.pid], self.cgroup.name)
        attempt.details["placement"] = "scope" if host.bus else "nested"
        self.alarms = {self.scope.keeper.process.fd: _KEEPER_LOST}  # each goes off once

    def verify(self, uid: int) -> set[_Powers]:
        """Check from outside that the waiting child is as it should have made itself."""
        powers = _powers([self.child.pid])
        powerless = [(each.uids, each.capable) for each in powers] == [(frozenset([uid]), False)]
        sealed = _status(self.child.pid, "NoNewPrivs") == ["1"]
        if not (powerless and sealed and self.cgroup.members().pids == {self.child.pid}):
            raise Refused("the waiting child is not as it was set up; try again", "admission")
        return powers

    def release(self, journal: _Journal) -> int:
        """Start the deadline and let the command go. Returns the deadline's descriptor."""
        # A timer, because the kernel lets a long poll run up to 100 ms late. Zero never fires.
        timer = _libc("timerfd_create", time.CLOCK_BOOTTIME, os.O_CLOEXEC)
        self.alarms[_closing(self.attempt.undo, timer)] = _DEADLINE
        _require_nproc_room(self.limits.tasks)
        journal.phase("released")
        self.attempt.heed_interrupts()
        if self.child.exited():
            raise Refused("the waiting child was killed; try again", "no_such_process")
        seconds, nanoseconds = divmod(round((self.limits.timeout or 0) * 10**9), 10**9)
        _libc("timerfd_settime", timer, 0, struct.pack("4l", 0, 0, seconds, nanoseconds), None)
        self.attempt.acted = True
        self.link.send(b"go")
        return timer

    def tripped(self) -> bool:
        trip = _next_packet(self.tun)
        self.attempt.details.update(trip or {})
        return trip is not None

    def is_empty(self) -> bool:
        return not self.cgroup.populated()

    def end_as(self, ending: _Ending) -> None:
        self.ending = ending
        self.attempt.trigger = ending.trigger

    def wait(self, is_over: Callable[[], bool], sign: Mapping[int, int], seconds: float) -> _Ending:
        """Sleep until there is a reason to kill. _EXIT says that none came in this time, or before
        `is_over`, of which `sign` is the event to poll for."""
        events = {**dict.fromkeys([self.interrupts.fd, *self.alarms], select.POLLIN), **sign}
        if self.tun is not None:
            events[self.tun] = select.POLLIN
        deadline = time.monotonic() + seconds
        while not self.tripped():
            number = self.interrupts.take()
            if number:
                return _Ending("signal", 128 + number, number)
            if is_over():
                return _EXIT
            for fd in _readable(self.alarms):
                return self.alarms.pop(fd)
            left = deadline - time.monotonic()
            if left <= 0:
                return _EXIT
            _poll(events, min(left, 86400))  # poll counts milliseconds in an int
        return _TRIPPED

    def await_empty(self, seconds: float) -> _Ending:
        return self.wait(self.is_empty, {self.cgroup.events: select.POLLPRI}, seconds)

    def await_ending(self, timer: int) -> None:
        """Wait for the first ending, and then for as long as the workload is given to finish."""
        grace = self.limits.grace
        ending = self.wait(self.child.exited, {self.child.fd: select.POLLIN}, float("inf"))
        gets_time = ending is _EXIT or ending.warning is not None
        if ending is _EXIT:
            failure, _ = _collect(self.link)  # exec would have closed the link without a word
            if failure:
                self.attempt.acted = False  # so nothing ever ran
                raise _refusal(failure)
            _wait(self.is_empty, 0.002)  # the cgroup can lag behind the pidfd
            ending = self.await_empty(_LEFTOVER_SECONDS if grace is None else grace)
        self.end_as(ending)
        if grace and ending.warning:
            self.alarms.pop(timer, None)
            _ask_to_end(self.cgroup, ending.warning)
            if self.await_empty(grace) is _TRIPPED:
                self.end_as(_TRIPPED)
        if grace and gets_time:
            finished = self.ending is not _TRIPPED and self.is_empty()
            self.attempt.details["ended_within_grace"] = finished

    def kill(self) -> None:
        self.attempt.hurry()
        unaided = self.ending is _EXIT and self.is_empty()
        admitted = self.attempt.census
        self.attempt.census = None  # it counts the lone child, and must not outlive a failure here
        try:
            left = self.cgroup.members().pids - ({self.child.pid} if self.child.exited() else set())
        finally:  # a failed count fails the attempt, but does not spare the workload
            began = time.monotonic()
            _stop([self.child])
            self.attempt.prove(_kill(self.cgroup, [self.child], self.scope.keeper, began))
        way_out = admitted and admitted.way_out
        way_out = way_out or _way_out(self.host, self.powers, [self.cgroup.name])
        self.attempt.census = _Census(len(left), way_out)
        self.conclude(unaided)

    def conclude(self, unaided: bool) -> None:
        """With the workload gone, work out how it ended."""
        attempt, pid = self.attempt, self.child.pid
        end: Any = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        status = end.si_status if end.si_code == os.CLD_EXITED else 128 + end.si_status
        was_killed = self.ending is _EXIT and status == 128 + signal.SIGKILL
        if self.ending is not _TRIPPED and self.tripped():  # it may have had a last word
            self.end_as(_TRIPPED)
        elif was_killed and not _contains(self.cgroup, pid):  # another eggcracker has taken it
            self.end_as(_CANCELLED)
            if not _wait(lambda: _cgroup_of(pid).endswith(" (deleted)")):  # so that was empty
                raise Unproven("it was moved out and may live; look where it went", "survivors")
        if self.ending is _EXIT and attempt.proof:
            attempt.prove(attempt.proof._replace(unaided=unaided))
        if self.counter:
            denials = int(_read(f"{self.counter}/pids.events").split()[1])
            attempt.details["tasks_limit_hit"] = denials > 0
        attempt.details["exit_status"] = status if self.ending is _EXIT else self.ending.status

    def supervise(self, journal: _Journal, cancel: Optional[int]) -> None:
        if cancel is not None:
            self.alarms[cancel] = _CANCELLED
        timer = self.release(journal)
        try:
            self.await_ending(timer)
        except BaseException:
            self.cgroup.kill()  # without waiting for the keeper, which may be gone
            raise
        self.kill()
        journal.phase("empty")


# ==== 4 Recognise: model and runtime evidence. This part only reads ===============================

_MIB = 1 << 20
_PAGE = resource.getpagesize()
_PARSED_HEADER = _MIB // 4  # a longer safetensors header is searched, as parsing holds the GIL
_LONGEST_HEADER = 100_000_000  # the limit of safetensors itself
_REMEMBERED_FILES = 4096
_FOLDER_ENTRIES = 1024
_OUTPUT_WORDS = {"out", "output", "outfile", "save"}
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)

_PT_LOAD = 1
_PT_DYNAMIC = 2
_PF_X = 0x1
_PF_W = 0x2
_DT_NULL = 0
_DT_STRTAB = 5
_DT_SYMTAB = 6
_DT_STRSZ = 10
_DT_GNU_HASH = 0x6FFFFEF5
_ELF_HEADER = struct.Struct("32xQ16xH")  # e_phoff, e_phnum
_ELF_SEGMENT = struct.Struct("IIQQ8xQ16x")
_ELF_SYMBOL = struct.Struct("I2xH16x")  # st_name, st_shndx
_GNU_HASH_HEADER = struct.Struct("III4x")  # buckets, first hashed symbol, words of bloom filter
_WORD = struct.Struct("I")


class _Build(NamedTuple):
    """A family of builds: the ELF files that have all of this."""

    runtime: str
    defines: Sequence[bytes] = ()
    holds: Sequence[bytes] = ()  # in the head of its read-only segments
    head: int = _MIB
    links: bytes = b""  # among its dynamic strings. It spares most files a longer search


_BUILDS = [
    _Build("llama", defines=[b"llama_decode", b"llama_model_load_from_file"]),
    _Build("llama", defines=[b"llama_decode", b"llama_load_model_from_file"]),  # of 2024
    _Build("llama", holds=[b"%s.attention.head_count_kv", b"GGML_ASSERT"]),  # linked statically
    _Build("ggml", defines=[b"ggml_graph_compute"]),
    _Build("ollama", defines=[b"llamaLog"]),
    # From 0.30 it leaves inference to llama-server. This is Go's record of the main package.
    _Build("ollama-server", holds=[b"path\tgithub.com/ollama/ollama\n"]),
    _Build("pytorch", defines=[b"_ZN2at4_ops6matmul4callERKNS_6TensorES4_"]),
    _Build(
        "vllm",
        holds=[b"silu_and_mul(Tensor", b"fused_add_rms_norm(Tensor"],
        head=4 * _MIB,
        links=b"libtorch",
    ),
]


class _Profile(NamedTuple):
    name: str
    model_format: str
    runtimes: set[str]
    servers: Collection[str] = ()  # a parent with one of these would only start it again
    runner_only: bool = False


# A match is a model together with runtimes. The first profile that fits is the one.
_PROFILES = [
    _Profile("content.gguf-ollama", "gguf", {"ollama", "ggml"}),
    _Profile("content.gguf-llama", "gguf", {"llama"}, servers={"ollama", "ollama-server"}),
    _Profile("content.gguf-ollama", "gguf", {"ollama"}, runner_only=True),  # ggml is inside it
    _Profile("content.safetensors-vllm", "safetensors", {"vllm", "pytorch"}),
    _Profile("content.safetensors-pytorch", "safetensors", {"pytorch"}),
]
# Ollama's client, server and runner are one file, and all of them handle models.
_NOT_RUNNERS = {"serve", "start", "create", "show", "pull", "push", "run", "stop", "cp", "rm"}

# ---- Files ----


class _Damaged(Exception):
    """An ELF file points outside itself."""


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
        self.size = os.fstat(fd).st_size
        start, count = _ELF_HEADER.unpack(self.exactly(0, _ELF_HEADER.size))
        table = self.exactly(start, min(count, 64) * _ELF_SEGMENT.size)
        segments = [_Segment(*row) for row in _ELF_SEGMENT.iter_unpack(table)]
        self.loaded = [segment for segment in segments if segment.kind == _PT_LOAD]
        self.tags: dict[int, int] = {}  # a fully static file has none
        for segment in [segment for segment in segments if segment.kind == _PT_DYNAMIC][:1]:
            entries = self.at(segment.address, min(segment.size, 1 << 16) // 16 * 16)
            for tag, value in struct.iter_unpack("QQ", entries):
                if tag == _DT_NULL:
                    break
                self.tags[tag] = value

    def exactly(self, offset: int, size: int) -> bytes:
        data = os.pread(self.fd, size, offset) if offset + size <= self.size else b""
        if len(data) != size:
            raise _Damaged
        return data

    def at(self, address: int, size: int) -> bytes:
        for segment in self.loaded:
            if 0 <= address - segment.address < segment.size:
                return self.exactly(segment.offset + address - segment.address, size)
        raise _Damaged

    def fields(self, layout: struct.Struct, table: int, index: int = 0) -> tuple[int, ...]:
        return layout.unpack(self.at(table + index * layout.size, layout.size))

    def defines(self, name: bytes) -> bool:
        if not self.tags.keys() >= {_DT_GNU_HASH, _DT_SYMTAB, _DT_STRTAB, _DT_STRSZ}:
            return False
        count, first, bloom = self.fields(_GNU_HASH_HEADER, self.tags[_DT_GNU_HASH])
        if count == 0:
            raise _Damaged
        buckets = self.tags[_DT_GNU_HASH] + _GNU_HASH_HEADER.size + 8 * bloom
        chains = buckets + count * _WORD.size
        code = 5381
        for byte in name:
            code = (code * 33 + byte) % 2**32
        (start,) = self.fields(_WORD, buckets, code % count)
        if start == 0:
            return False
        for index in range(start, start + 128):
            (link,) = self.fields(_WORD, chains, index - first)  # the hash, or 1 more at the end
            if link | 1 == code | 1:
                offset, section = self.fields(_ELF_SYMBOL, self.tags[_DT_SYMTAB], index)
                found = self.at(self.tags[_DT_STRTAB] + offset, len(name) + 1)
                if section and found == name + b"\0":
                    return True
            if link & 1:
                break
        return False

    def links(self, library: bytes) -> bool:
        if _DT_STRTAB not in self.tags or self.tags.get(_DT_STRSZ, 0) > 4 * _MIB:
            return False
        return library in self.at(self.tags[_DT_STRTAB], self.tags.get(_DT_STRSZ, 0))

    def heads(self, size: int) -> list[bytes]:
        """The start of each segment that holds constants. Code counts only if it comes last."""
        fixed = [segment for segment in self.loaded if not segment.flags & _PF_W][:4]
        constants = [segment for segment in fixed[:-1] if not segment.flags & _PF_X] + fixed[-1:]
        return [self.exactly(each.offset, min(each.size, size)) for each in constants]


def _runtimes_in(fd: int) -> set[str]:
    """The runtimes that a file is a build of. A damaged file is none."""
    if os.pread(fd, 5, 0) != b"\x7fELF\x02":
        return set()
    found = set()
    try:
        elf = _Elf(fd)
        heads = functools.cache(elf.heads)
        for build in _BUILDS:
            if build.links and not elf.links(build.links):
                continue
            if not all(elf.defines(name) for name in build.defines):
                continue
            if all(any(text in head for head in heads(build.head)) for text in build.holds):
                found.add(build.runtime)
    except _Damaged:
        return set()
    for ollama in ("ollama", "ollama-server"):
        if ollama in found:  # it carries llama.cpp's strings, and opens models while it is idle
            return {ollama} | (found & {"ggml"})
    return found


def _has_tensor(fd: int, length: int) -> bool:
    """Whether a safetensors header of this length describes a tensor."""
    try:
        header = json.loads(os.pread(fd, min(length, _PARSED_HEADER), 8))
    except RecursionError:
        return False
    except ValueError:
        key = b'"data_offsets"'  # inside a JSON string, its quotes would be escaped
        starts = range(0, length, _PARSED_HEADER - len(key))
        pieces = (os.pread(fd, min(_PARSED_HEADER, length - at), 8 + at) for at in starts)
        return length > _PARSED_HEADER and any(key in piece for piece in pieces)
    if not isinstance(header, dict):
        return False
    entries = [entry for name, entry in header.items() if name != "__metadata__"]
    keys = {"dtype", "shape", "data_offsets"}
    return any(isinstance(entry, dict) and keys <= entry.keys() for entry in entries)


def _model_format(fd: int) -> Optional[str]:
    """The format of a file that holds at least one tensor."""
    size = os.fstat(fd).st_size
    head = os.pread(fd, 24, 0)
    if len(head) < 24:
        return None
    if head.startswith(b"GGUF"):
        for order in "<>":
            version, tensors = struct.unpack_from(f"{order}4xIQ", head)
            if version in (2, 3) and 0 < tensors < size:
                return "gguf"
    length = int.from_bytes(head[:8], "little")
    looks_like_json = head[8:].lstrip()[:1] in (b"{", b"")
    if looks_like_json and length <= min(_LONGEST_HEADER, size - 8) and _has_tensor(fd, length):
        return "safetensors"
    return None


def _identity(info: os.stat_result) -> str:
    """A name that follows the content, since an owner cannot set ctime. Marks store this form."""
    return f"{info.st_dev}:{info.st_ino}:{info.st_size}:{info.st_ctime_ns}"


def _size_in(identity: str) -> int:
    return int(identity.split(":")[2])


def _remembering(parse: Callable[[int], Any]) -> Callable[[int], Any]:
    """Parse each content once, however often it is opened."""
    known: dict[str, Any] = {}

    def remembered(fd: int) -> Any:
        info = os.fstat(fd)
        with suppress(KeyError):
            return known[_identity(info)]
        settled = time.time() - info.st_ctime > 0.05  # or a change could leave ctime as it is
        answer = parse(fd)
        if len(known) >= _REMEMBERED_FILES:
            known.clear()
        if settled:
            known[_identity(info)] = answer
        return answer

    return remembered


_known_runtimes = _remembering(_runtimes_in)
_known_format = _remembering(_model_format)


def _examine(path: str, parse: Callable[[int], Any]) -> Any:
    """Parse a regular file. O_PATH shows a FIFO or a device for what it is without opening it."""
    with ExitStack() as undo:
        held = _closing(undo, os.open(path, os.O_PATH))
        info = os.fstat(held)
        # To read in /proc or /sys can consume something. Their files claim no size, or one page.
        is_virtual = info.st_size == 0 or (info.st_size, info.st_blocks) == (_PAGE, 0)
        if is_virtual or not stat.S_ISREG(info.st_mode):
            return None
        return parse(_closing(undo, os.open(f"/proc/self/fd/{held}", os.O_RDONLY | os.O_NONBLOCK)))


class _Model(NamedTuple):
    identity: str
    format: str
    path: str
    info: os.stat_result
    seen: str = "opened"


def _model(fd: int) -> Optional[_Model]:
    kind = _known_format(fd)
    if kind is None:
        return None
    info = os.fstat(fd)
    path = _brief(os.readlink(f"/proc/self/fd/{fd}"))
    return _Model(_identity(info), kind, path, info)


# ---- Processes ----


class _Life(NamedTuple):
    """A process, told from any later one with its pid."""

    pid: int
    started: int


def _life(pid: int) -> _Life:
    return _Life(pid, _stat(pid).started)


def _named(argv: Sequence[str]) -> list[str]:
    """What could be a path: each argument, and the value in --option=value."""
    return [text for word in argv[1:] for text in (word, word.partition("=")[2]) if text]


def _outputs(argv: Sequence[str]) -> Iterator[str]:
    """The values of -o, and of options such as --output_dir."""
    for word, following in zip(argv, [*argv[1:], ""]):
        option, equals, value = word.partition("=")
        is_long = option.startswith("--") and _OUTPUT_WORDS & set(re.split("[_-]", option))
        if option == "-o" or is_long:
            yield value if equals else following


def _mapped(task: int, maps: str, only_code: bool) -> dict[str, str]:
    """A path through /proc to each mapped file, which works if it is deleted or out of sight."""
    wanted = r"(?=[^ ]+ ..x)" if only_code else ""
    row = r"0*(\w+)-0*(\w+) \S+ \S+ (\S+ [1-9].*)"  # start-end access offset (device inode path)
    rows = re.findall(rf"\n{wanted}{row}", f"\n{maps}")
    return {file: f"/proc/{task}/map_files/{start}-{end}" for start, end, file in rows}


def _shares_device(pid: int, fd: str, fdinfo: str, file: os.stat_result) -> bool:
    """Whether a descriptor that had this file's inode number was on its device too."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.stat(f"/proc/{pid}/fd/{fd}"), file)
    # It was closed just now. If our read of fdinfo held it last, no close will be told of.
    (mount,) = _status_field(fdinfo, "mnt_id")
    row = rf"(?m)^{mount} \d+ {os.major(file.st_dev)}:{os.minor(file.st_dev)} "
    try:
        return bool(re.search(row, _proc(pid, "mountinfo")))
    except OSError as error:
        if error.errno == errno.EINVAL:  # the process has ended
            return False
        raise


def _open_mode(pid: int, fd: str, file: os.stat_result) -> Optional[int]:
    """A descriptor's access mode, if it is on this file. fdinfo gives the mode and the inode of one
    moment, and does not ask the filesystem, so no other file can hang this."""
    try:
        info = _read(f"/proc/{pid}/fdinfo/{fd}")
    except FileNotFoundError:  # it is closed
        return None
    flags = int(_status_field(info, "flags")[0], 8)
    same_number = _status_field(info, "ino") == [str(file.st_ino)]
    if same_number and not flags & os.O_PATH and _shares_device(pid, fd, info, file):
        return flags & os.O_ACCMODE
    return None


def _open_modes(pid: int, file: os.stat_result) -> Iterator[Optional[int]]:
    with suppress(FileNotFoundError):  # the process has ended
        yield from (_open_mode(pid, fd, file) for fd in os.listdir(f"/proc/{pid}/fd"))


class _Memo:
    """What one pass over the processes has learnt, so that the pass takes linear time."""

    def __init__(self) -> None:
        self.libraries: dict[str, set[str]] = {}
        self.tops: dict[tuple[_Life, str], _Life] = {}


class _Reader:
    """One thread's reads of workloads. Any can fail or hang, and none must hide the rest."""

    def __init__(self, stalled: Collection[str]) -> None:
        self.stalled = stalled  # what has hung other threads, and is passed over
        self.reading: Optional[tuple[str, float]] = None  # what, and since when
        self.problems: list[str] = []

    def watched(self, what: str, read: Callable[..., Any], *arguments: Any) -> Any:
        if what in self.stalled:
            raise TimeoutError("reading it hangs")
        self.reading = (what, time.monotonic())
        try:
            return read(*arguments)
        finally:
            self.reading = None

    def tolerant(self, what: str, read: Callable[..., Any], *arguments: Any) -> Any:
        """None if there is no such file. Any other error is noted as a problem too."""
        try:
            return self.watched(what, read, *arguments)
        except ProcessLookupError:
            raise  # the whole look is spoilt
        except OSError as error:
            if error.errno not in _NO_FILE:
                self.problems.append(_brief(error))
            return None

    def text(self, task: int, file: str) -> str:
        return str(self.watched(f"/proc/{task}/{file}", _proc, task, file))

    def argv(self, task: int) -> list[str]:
        return self.text(task, "cmdline").split("\0")

    def runtimes(self, pid: int, memo: _Memo) -> set[str]:
        """The runtimes that a process has mapped executable. A look that was spoilt raises."""
        task, maps = pid, self.text(pid, "maps")
        if not maps and not _stat(pid).flags & _PF_KTHREAD:
            task = _live_thread(pid)
            maps = self.text(task, "maps")
            if not maps:
                raise ProcessLookupError(errno.ESRCH, "it shows no memory")
        found = set()
        for file, path in _mapped(task, maps, only_code=True).items():
            known = memo.libraries.get(file)
            found |= self.library(file, path, memo) if known is None else known
        return found

    def library(self, file: str, path: str, memo: _Memo) -> set[str]:
        """The runtimes in one mapping. It speaks for others only if it is still of that file."""

        def parse(fd: int) -> set[str]:
            builds: set[str] = _known_runtimes(fd)
            if str(os.fstat(fd).st_ino) == file.split()[1]:
                memo.libraries[file] = builds
            return builds

        try:
            return self.watched(file, _examine, path, parse) or set()
        except (FileNotFoundError, ProcessLookupError):
            raise ProcessLookupError(errno.ESRCH, "its mappings keep changing") from None
        except OSError as error:
            self.problems.append(_brief(error))
            return set()

    def is_output(self, task: int, word: str, model: _Model, runtimes: set[str]) -> bool:
        """Whether a named model is newer than the command line, and is what that command made."""
        entry, uid = _stat(task), _uid(task)
        with suppress(OSError):  # a trainer's workers and its launcher have the same arguments
            while _uid(entry.parent) == uid and word in _named(self.argv(entry.parent)):
                entry = _stat(entry.parent)
        boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        changed = min(model.info.st_mtime, model.info.st_ctime)
        if changed < boot + (entry.started + 1) / os.sysconf("SC_CLK_TCK"):
            return False
        if "pytorch" in runtimes:
            return True
        if any(mode not in (None, os.O_RDONLY) for mode in _open_modes(task, model.info)):
            return True
        # An inference server's model is more likely just touched, as `ollama create` does.
        output = int(_status_field(self.text(task, f"task/{task}/io"), "wchar")[0])
        return output >= model.info.st_size

    def named(self, task: int, runtimes: set[str], parse: Callable[[int], Any]) -> Iterator[_Model]:
        def entries(folder: str) -> list[str]:
            with os.scandir(folder) as listing:
                return [entry.path for _, entry in zip(range(_FOLDER_ENTRIES), listing)]

        argv = self.argv(task)
        outputs = set(_outputs(argv))
        for word, count in Counter(_named(argv)).items():
            if word in outputs and count == 1:
                continue
            path = f"/proc/{task}/{'root' if word.startswith('/') else 'cwd'}/{word}"
            paths = [path]
            if "vllm" in runtimes:  # while it serves, only the folder's name is left
                paths += self.tolerant(path, entries, path) or []
            for each in paths:
                model = self.tolerant(path, _examine, each, parse)
                if model and not self.is_output(task, word, model, runtimes):
                    yield model

    def models(self, pid: int, runtimes: set[str], parse: Callable[[int], Any]) -> Iterator[_Model]:
        """The models that a process has mapped, names in its arguments, or has open for reading."""

        def if_only_read(path: str, fd: str) -> Any:
            access = os.lstat(path).st_mode & (stat.S_IRUSR | stat.S_IWUSR)  # as it was opened
            model = _examine(path, parse) if access == stat.S_IRUSR else None
            # The number may have been reused meanwhile, for a model that is being saved.
            return model if model and _open_mode(task, fd, model.info) == os.O_RDONLY else None

        def if_still_mapped(file: str, path: str) -> Any:
            try:
                return _examine(path, parse)
            except FileNotFoundError:  # the path names a range of addresses, which can change
                if file in _proc(task, "maps"):
                    raise ProcessLookupError(errno.ESRCH, "its mappings keep changing") from None
                return None

        task = _live_thread(pid)
        for file, path in _mapped(task, self.text(task, "maps"), only_code=False).items():
            model = self.tolerant(file, if_still_mapped, file, path)
            if model:
                yield model._replace(seen="mapped")
        for model in self.named(task, runtimes, parse):
            yield model._replace(seen="argument")
        for fd in os.listdir(f"/proc/{task}/fd"):
            path = f"/proc/{task}/fd/{fd}"
            model = self.tolerant(path, if_only_read, path, fd)
            if model:
                yield model._replace(seen="open")
        if _stat(task).flags & _PF_EXITING:  # then what looked absent may only have been hidden
            raise ProcessLookupError(errno.ESRCH, "its threads keep ending")

    def profile(self, pid: int, runtimes: set[str], model: _Model) -> Optional[_Profile]:
        for profile in _PROFILES:
            if profile.model_format != model.format or not profile.runtimes <= runtimes:
                continue
            if not profile.runner_only:
                return profile
            verbs = self.argv(_live_thread(pid))[1:2]
            if model.seen in ("mapped", "argument") and _NOT_RUNNERS.isdisjoint(verbs):
                return profile
        return None

    def top(self, life: _Life, kin: set[str], memo: _Memo) -> _Life:
        """The last in the unbroken line of ancestors with this user and one of these runtimes."""
        kind = " ".join(sorted(kin))
        uid = _uid(life.pid)
        line = [life]
        while (line[-1], kind) not in memo.tops:
            parent = self.kindred_parent(line[-1].pid, uid, kin, memo)
            if parent is None:
                break
            line.append(parent)
        top = memo.tops.get((line[-1], kind), line[-1])
        memo.tops.update({(each, kind): top for each in line})
        return top

    def kindred_parent(self, pid: int, uid: int, kin: set[str], memo: _Memo) -> Optional[_Life]:
        """A parent that cannot be read is not known to be part of the workload, so it is spared."""
        problems = len(self.problems)
        with suppress(OSError):
            parent = _life(_stat(pid).parent)
            related = _uid(parent.pid) == uid and self.runtimes(parent.pid, memo) & kin
            del self.problems[problems:]  # they are the parent's, and its own look reports them
            if related and _stat(pid).parent == parent.pid:
                return parent
        return None


# ==== 5 Decide: approvals, run, scan and watch ====================================================

__all__ += ["run", "scan"]

_STATE_DIR = "/etc/eggcracker"
_OWN_OUTPUT = "/dev/stdout /dev/stderr /dev/fd/1 /dev/fd/2 /proc/self/fd/1 /proc/self/fd/2".split()
_MOST_MODELS = 500  # in one approval, so that their identities fit in a mark

# ---- Approvals ----


def _require_fixed(path: str, uid: Optional[int] = None, above: bool = False) -> None:
    """Refuse a path that this user, or with None anyone but root, could change or redirect."""
    info = os.lstat(path)
    parent = os.path.dirname(path)
    owned = info.st_uid != 0 if uid is None else info.st_uid == uid
    shared = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if stat.S_ISLNK(info.st_mode):
        _require_fixed(os.path.join(parent, os.readlink(path)), uid, above)
        shared = False
    if above and info.st_mode & stat.S_ISVTX:  # others can add names there, but not replace ours
        shared = False
    if owned or shared:
        raise Refused(f"the user could replace {path}; chown root, chmod go-w", "replaceable")
    if parent != path:
        _require_fixed(parent, uid, above=True)


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return _sha256(file.fileno())


def _model_at(path: str) -> Optional[_Model]:
    try:
        model: Optional[_Model] = _examine(path, _model)
    except OSError as error:
        if error.errno in _NO_FILE:
            return None
        raise
    return model


def _find_models(paths: Iterable[str]) -> list[str]:
    """The real paths of these models, and of the models in and below these folders."""
    found: list[str] = []
    for given in paths:
        before = len(found)
        queue, seen = [given], set()
        for path in map(os.path.realpath, queue):  # a Hugging Face cache is made of symlinks
            if path not in seen and os.path.isdir(path):
                queue += [f"{path}/{name}" for name in sorted(os.listdir(path))]
            elif path not in seen and _model_at(path):
                found.append(path)
            seen.add(path)
        if len(found) == before:
            reason = f"{given} is no GGUF or safetensors model, and holds none; check it"
            raise Refused(reason, "bad_value")
    if len(set(found)) > _MOST_MODELS:
        raise Refused(f"that is more than {_MOST_MODELS} models; name fewer", "bad_value")
    return found


def _pin(launch: _Launch) -> _Launch:
    """An approval binds one executable, so the gate must not go on to another."""
    for program in launch.programs:
        path = os.path.join(launch.cwd, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return launch._replace(programs=[program])
    return launch._replace(programs=launch.programs[:1])


def _bind(launch: _Launch, models: Iterable[str]) -> _Json:
    """All that an approval binds. Any named file that is not a model might be a script."""
    uid = launch.account.pw_uid
    if uid == 0:
        reason = "root can replace any file, so its workloads cannot be approved; name another user"
        raise Refused(reason, "replaceable")
    digests = {path: _digest(path) for path in dict.fromkeys(models)}

    def bound(names: Iterable[str]) -> dict[str, str]:
        files = {}
        for name in names:
            path = os.path.join(os.getcwd(), launch.cwd, name)
            if os.path.isfile(path) and os.path.realpath(path) not in digests:
                _require_fixed(path, uid)
                files[os.path.realpath(path)] = _digest(path)
        return files

    head = _examine(os.path.join(launch.cwd, launch.programs[0]), lambda fd: os.read(fd, 256))
    programs = [launch.programs[0], *re.findall(r"^#!\s*(\S+)", os.fsdecode(head or b""))]
    return {
        "uid": uid,
        "arguments": launch.argv,
        "env": launch.env,
        "allow_network": launch.online,
        "executable": bound(programs),
        "files": bound(name for name in _named(launch.argv) if name not in programs + _OWN_OUTPUT),
        "models": digests,
    }


def _record(name: str, binding: _Json) -> _Json:
    seal = hashlib.sha256(json.dumps(binding, sort_keys=True).encode()).hexdigest()
    return {"format": 1, "name": name, "binding": binding, "seal": seal}


class _Permit(NamedTuple):
    """What a process may load."""

    otherwise: str  # why any other model is not approved, and what to do
    identities: Sequence[str] = ()  # of the very files that were checked at the gate
    digests: Sequence[str] = ()


_NO_PERMIT = _Permit("it was not started by `run --approval`; approve it, and start it that way")


class _Approvals:
    """Root's folder of approvals, one sealed record each."""

    def __init__(self, folder: _Path) -> None:
        self.folder = os.path.realpath(folder)
        if os.geteuid() != 0:
            raise Refused("only root reads approvals and what others map; use sudo", "privilege")

    def path(self, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise Refused(f"{name!r} is no name; use letters, digits, _, . and -", "bad_value")
        return f"{self.folder}/{name}.json"

    def inode(self) -> list[int]:
        """The folder under any name. It is not reused while a run holds a record in it open."""
        info = os.stat(self.folder)
        return [info.st_dev, info.st_ino]

    def has_made(self, mark: _Json) -> bool:
        if os.path.dirname(mark["path"]) == self.folder:  # all that a mark of release 1.0.0 has
            return True
        return not _is_gone(self.folder) and mark.get("folder") == self.inode()

    def load(self, name: str) -> _Json:
        """Refused says that the record approves nothing. OSError says that we cannot tell."""
        path = self.path(name)
        missing = (FileNotFoundError, NotADirectoryError)
        with suppress(*missing, ValueError, LookupError, TypeError, RecursionError):
            _require_fixed(self.folder)
            _require_fixed(path)
            record: _Json = _examine(path, lambda fd: json.loads(os.read(fd, 4 * _MIB)))
            if record == _record(name, record["binding"]):
                return record
        raise Refused(f"{path} is missing or damaged; approve it afresh", "approval")

    def listing(self) -> _Json:
        records, problems = [], []
        try:
            files = sorted(os.listdir(self.folder))
        except FileNotFoundError:
            files = []
        except NotADirectoryError:
            files = []
            problems.append(f"{_brief(self.folder)} is not a folder; move it away")
        for file in files:
            try:
                if not file.endswith(".json"):
                    raise Refused(f"{self.folder}/{file} is no record; move it away", "approval")
                records.append(self.load(file.removesuffix(".json")))
            except (Refused, OSError) as problem:
                problems.append(_brief(problem))
        return {"approvals": records, "problems": problems}

    def store(self, path: str, record: _Json) -> None:
        import tempfile

        os.makedirs(self.folder, 0o700, exist_ok=True)
        _require_fixed(self.folder)
        with tempfile.NamedTemporaryFile("w", dir=self.folder) as draft:
            print(json.dumps(record, indent=2), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # whole or not at all, and never over another

    def approve(self, name: str, launch: _Launch, models: Iterable[str]) -> _Json:
        path = self.path(name)
        if os.path.lexists(path):
            raise Refused(f"{name} is approved already; revoke it first", "approval")
        try:
            record = _record(name, _bind(_pin(launch), _find_models(models)))
            if not record["binding"]["executable"]:
                raise Refused(f"{launch.argv[0]} is no program; check it", "not_executable")
            self.store(path, record)
        except OSError as error:
            raise Refused(f"{error}; check that path, and --state-dir") from error
        _sync_folder(path)
        return {"result": "APPROVED", **record}

    def permit(self, run: str) -> _Permit:
        """What a run may load: nothing, unless a mark on its cgroup names a standing approval."""
        if not _is_admin() and self.listing()["approvals"]:
            raise PermissionError("without CAP_SYS_ADMIN, a run's approval cannot be read")
        folder = _find_host().mount + run
        permits = [self.permit_of(json.loads(mark)) for mark in _marks(folder)]
        if not permits:
            os.stat(folder)  # of a cgroup that is gone or out of sight, we cannot tell
            return _NO_PERMIT
        identities = [identity for permit in permits for identity in permit.identities]
        digests = [digest for permit in permits for digest in permit.digests]
        return _Permit(permits[0].otherwise, identities, digests)

    def permit_of(self, mark: _Json) -> _Permit:
        name = mark["name"]
        try:
            record = self.load(name)
        except Refused:
            return _Permit(f"its approval {name} is revoked or damaged; see `approvals`")
        if record["seal"] != mark["seal"]:
            return _Permit(f"its approval {name} was replaced; start it again")
        otherwise = f"its approval {name} does not cover this model's content; approve it afresh"
        return _Permit(otherwise, mark["models"], list(record["binding"]["models"].values()))


class _Grant:
    """One approval, as a launch uses it."""

    def __init__(self, folder: _Path, name: str) -> None:
        self.approvals = _Approvals(folder)
        self.name = name
        record = self.approvals.load(name)
        self.seal = record["seal"]
        self.binding = record["binding"]

    def check(self, launch: _Launch) -> list[str]:
        """Compare a launch with what was approved, and return the identities of its models."""
        # Taken before the digests, so that a model swapped in between fails one or the other.
        models = {path: _model_at(path) for path in self.binding["models"]}
        now = _bind(launch, [os.path.realpath(path) for path in models if models[path]])
        differences = ", ".join(key for key in now if now[key] != self.binding[key])
        if differences:
            raise Refused(f"not as approved: {differences}; compare with `approvals`", "approval")
        return [model.identity for model in models.values() if model]

    def mark(self, undo: ExitStack, cgroup: _Cgroup, identities: list[str]) -> None:
        """Mark, and then read the record again. `revoke` deletes the record and then looks for
        marks, so one of the two sees the other."""
        path = self.approvals.path(self.name)
        mark = {"path": path, "name": self.name, "seal": self.seal, "models": identities}
        mark["folder"] = self.approvals.inode()
        os.setxattr(cgroup.path, _MARK, json.dumps(mark).encode())
        with suppress(FileNotFoundError):  # which the load below refuses
            # For as long as the run lasts. It tells of us to a `revoke` that cannot see the mark.
            fcntl.flock(_closing(undo, os.open(path, os.O_RDONLY)), fcntl.LOCK_SH)
        if self.approvals.load(self.name)["seal"] != self.seal:
            raise Refused(f"{self.name} has just been revoked; see `approvals`", "approval")


# ---- revoke ----


def _marked_runs(host: _Host, approvals: _Approvals, name: str) -> Iterator[str]:
    for directory in _walk(host.mount):
        if directory.endswith("/target"):
            marks = map(json.loads, _marks(directory))
            if any(mark["name"] == name and approvals.has_made(mark) for mark in marks):
                yield f"{os.readlink(os.path.dirname(directory))}/target"


def _end_runs(host: _Host, approvals: _Approvals, name: str) -> tuple[list[_Json], list[str]]:
    """Kill each run that is marked with this record. Returns the receipts, and any doubts."""
    runs: list[str] = []
    kills, doubts = [], []
    try:
        runs.extend(_marked_runs(host, approvals, name))
    except OSError as error:
        doubts.append(f"not every cgroup could be read ({error})")
    for directory in runs:
        receipt, failure = _outcome(functools.partial(kill_cgroup, directory))
        if isinstance(failure, Refused) and _is_gone(directory):
            continue  # it has ended by itself, and only an empty cgroup can be removed
        kills.append(receipt)
        if failure:
            doubts.append("a run may be alive")
    return kills, doubts


def _is_unlocked(record: int) -> bool:
    if not stat.S_ISREG(os.fstat(record).st_mode):  # a run locks what a symlink leads to
        return False
    with open(f"/proc/self/fd/{record}", "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _require_sight_of_marks(host: _Host) -> bool:
    """Refuse unless we see every cgroup, or at least our container's. Says whether it is all."""
    in_first_user_namespace = _read("/proc/self/uid_map").split() == ["0", "0", str(2**32 - 1)]
    if not (_is_admin() and in_first_user_namespace):
        raise Refused("without CAP_SYS_ADMIN, approved runs cannot be seen; use sudo", "privilege")
    if _is_gone(f"{host.mount}/cgroup.type"):  # only the true root lacks it
        return True
    with suppress(PermissionError):
        if os.readlink("/proc/self/ns/cgroup") == os.readlink("/proc/1/ns/cgroup"):
            return False
    raise Refused("this cgroup namespace may hide approved runs; revoke outside it", "cgroup2")


def _revoke(approvals: _Approvals, name: str) -> _Json:
    """Runs are found by their marks alone, so this can be repeated once the record is gone."""
    path = approvals.path(name)
    host = _checked_host()
    sees_all = _require_sight_of_marks(host)
    with ExitStack() as undo:
        try:
            record = _closing(undo, os.open(path, os.O_PATH | os.O_NOFOLLOW))
        except (FileNotFoundError, NotADirectoryError):
            record = None
        if record is not None:
            os.unlink(path)
        kills, doubts = _end_runs(host, approvals, name)
        if record is None and not kills and not doubts:
            raise Refused(f"{name} is not approved; see what `approvals` lists", "approval")
        none_unseen = sees_all or (record is not None and _wait(lambda: _is_unlocked(record)))
        if not none_unseen:
            doubts.append("a run may be alive outside this cgroup namespace")
    if record is not None:
        _sync_folder(path)
    if doubts:
        raise Unproven(f"revoked, but {doubts[0]}; revoke it again", "approval", kills=kills)
    return {"result": "REVOKED", "name": name, "kills": kills}


# ---- run ----


def run(
    argv: Sequence[_Path] = (),
    *,
    user: Union[str, int, None] = None,
    tasks: Optional[int] = None,
    timeout: _Duration = None,
    grace: _Duration = None,
    env: Optional[Mapping[str, str]] = None,
    allow_network: bool = False,
    approval: Optional[str] = None,
    journal: Optional[_Path] = None,
    state_dir: _Path = _STATE_DIR,
    cwd: Optional[_Path] = None,
    stdin: _Descriptor = None,
    stdout: _Descriptor = None,
    stderr: _Descriptor = None,
    cancel: _Descriptor = None,
) -> _Json:
    """Run a command, offline unless allowed, and prove that nothing outlived it."""
    caveat = "this does not show what it did, or had others do, while it ran"
    with _Attempt("run", None, "The command's tree", caveat) as attempt:
        # These come first, while a descriptor that the caller has closed is not yet one of ours.
        for given in (stdin, stdout, stderr, cancel):
            if given is not None:
                _require_open(given)
        streams = _lend_streams(attempt.undo, [stdin, stdout, stderr])
        cancel_fd = None if cancel is None else _borrow(attempt.undo, cancel)
        host = attempt.check_host(limit_tasks=tasks is not None)
        limits = _plan_limits(tasks, timeout, grace)
        attempt.details.update({"tasks_limit": tasks, "tasks_limit_hit": None})
        attempt.details.update({"placement": None, "ended_within_grace": None})

        grant = None if approval is None else _Grant(state_dir, approval)
        if grant and not argv:  # what is not given is as approved
            argv = grant.binding["arguments"]
            user = grant.binding["uid"] if user is None else user
            env = {**grant.binding["env"], **(env or {})}
            allow_network = allow_network or grant.binding["allow_network"]
        launch = _plan_launch(argv, user, env, allow_network, cwd)
        models = []
        if grant:
            launch = _pin(launch)
            models = grant.check(launch)

        _require_nproc_room(limits.tasks)
        log = _Journal(attempt, journal)
        command = _Run(attempt, host, launch, limits, streams)
        log.phase("admitted")
        if grant:
            grant.mark(attempt.undo, command.cgroup, models)
        command.supervise(log, cancel_fd)
    return attempt.receipt()


# ---- Coverage: having each filesystem report its opens ----

_FAN_CLOSE_NOWRITE = 0x10
_FAN_OPEN = 0x20
_FAN_Q_OVERFLOW = 0x4000
_FAN_REPORT_FID = 0x200
_FAN_MARK_ADD = 0x1
_FAN_MARK_FILESYSTEM = 0x100
_FAN_EVENT_INFO_TYPE_FID = 1
_FAN_EVENT_INFO_TYPE_PIDFD = 4
_FAN_EPIDFD = -2
_EVENT_WITH_PIDFD = 32  # bytes
_AT_FDCWD = -100
_SYS_FSOPEN = 430
_SYS_FSCONFIG = 431
_SYS_FSMOUNT = 432
_FSCONFIG_SET_FLAG = 0
_FSCONFIG_SET_STRING = 1
_FSCONFIG_CMD_CREATE = 6
_PSEUDO = """autofs binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts efivarfs fusectl mqueue
    nfsd nsfs proc pstore rpc_pipefs securityfs selinuxfs sysfs tracefs""".split()


def _tell(link: socket.socket, event: str, fd: Optional[int] = None, **facts: Any) -> None:
    _post(link, json.dumps({"event": event, **facts}).encode(), fd)


def _hear(link: socket.socket) -> tuple[str, _Json, Optional[int]]:
    message, fd = _collect(link)
    if not message.startswith("{"):
        raise Unproven(f"observation ended: {message or 'silently'}; start again", "observer_lost")
    facts = json.loads(message)
    return facts.pop("event"), facts, fd


def _visible_mounts() -> list[_Mount]:
    """Mounts of whole filesystems come first."""
    topmost = {mount.point: mount for mount in _mounts()}.values()
    real = [mount for mount in topmost if mount.kind not in _PSEUDO]
    return sorted(real, key=lambda mount: mount.root != "/")


def _marked_devices(group: int) -> set[str]:
    """The kernel's own list, since a new filesystem can have the number of an unmounted one."""
    found = re.findall(r"(?m)^fanotify sdev:(\w+)", _read(f"/proc/self/fdinfo/{group}"))
    return {"{}:{}".format(*divmod(int(number, 16), 1 << 20)) for number in found}


def _mark_filesystem(group: int, path: str, device: str) -> None:
    mask = ctypes.c_uint64(_FAN_OPEN | _FAN_CLOSE_NOWRITE)
    flags = _FAN_MARK_ADD | _FAN_MARK_FILESYSTEM
    _libc("fanotify_mark", group, flags, mask, _AT_FDCWD, os.fsencode(path))
    if device not in _marked_devices(group):
        raise OSError("another mount hides it")


def _btrfs_top(undo: ExitStack, mount: _Mount) -> str:
    """btrfs can be marked only through its top subvolume, so mount that, attached to nothing."""
    context = _closing(undo, _libc("syscall", _SYS_FSOPEN, b"btrfs", 0))
    configure = functools.partial(_libc, "syscall", _SYS_FSCONFIG, context)
    configure(_FSCONFIG_SET_STRING, b"source", os.fsencode(mount.source), 0)
    configure(_FSCONFIG_SET_STRING, b"subvolid", b"5", 0)
    if "ro" in mount.options.split(","):
        configure(_FSCONFIG_SET_FLAG, b"ro", None, 0)
    configure(_FSCONFIG_CMD_CREATE, None, None, 0)
    return f"/proc/self/fd/{_closing(undo, _libc('syscall', _SYS_FSMOUNT, context, 0, 0))}"


def _layers_report(mount: _Mount) -> bool:
    """From Linux 6.5 the filesystems below an overlay report its opens, if we can see them."""
    release = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
    options = re.findall(r"(?:lower|upper)dir\+?=([^,]*)", mount.options)
    layers = [layer for option in options for layer in option.split(":")]
    beside = os.path.dirname(mount.point)  # a guess, for a layer that was given as a relative path
    try:
        names = {name for layer in layers for name in os.listdir(os.path.join(beside, layer))}
        return release >= [6, 5] and mount.point != "/" and names >= set(os.listdir(mount.point))
    except OSError:
        return False


def _cover(mount: _Mount, listener: int, asker: socket.socket) -> None:
    """Mark a filesystem and say how. This takes CAP_SYS_ADMIN and can hang, so a child does it."""
    with suppress(OSError), ExitStack() as undo:
        # Events with handles neither open nor pin a file, so bystanders notice nothing.
        path, how = mount.point, None
        if mount.kind == "btrfs" and "subvolid=5" not in mount.options.split(","):
            path, how = _btrfs_top(undo, mount), "file handles, through its top subvolume"
        fsid = os.statvfs(path).f_fsid
        _mark_filesystem(listener, path, mount.device)
        return _tell(asker, "covered", how=how, fsid=fsid)
    if mount.kind == "overlay" and _layers_report(mount):
        return _tell(asker, "covered", how="the filesystems of its layers")
    try:
        group = _fanotify_group()  # its own, so that a slow server delays no other filesystem
        _mark_filesystem(group, mount.point, mount.device)
    except OSError as error:
        return _tell(asker, "covered", how=f"sweeps only: {_brief(error)}")
    return _tell(asker, "covered", group, how="descriptors, which open every user's files again")


def _ask(link: socket.socket, question: str, **facts: Any) -> tuple[_Json, Optional[int]]:
    """Put a question to the supervisor, with a socket of its own for the answer."""
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with near:
        with far:
            _tell(link, question, far.fileno(), **facts)
        event, answer, fd = _hear(near)
    if event == "error":
        raise OSError(answer["reason"])
    return answer, fd


# ---- The observer: it reads workloads' files, and gives up the power to signal ----

_CAP_DAC_READ_SEARCH = 1 << 2
_CAP_SYS_PTRACE = 1 << 19
_CAP_CHECKPOINT_RESTORE = 1 << 40
_READING = _CAP_DAC_READ_SEARCH | _CAP_SYS_PTRACE | _CAP_CHECKPOINT_RESTORE
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
_SECCOMP_RET_ERRNO = 0x00050000
_SECCOMP_RET_ALLOW = 0x7FFF0000
_BPF_LOAD_WORD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_RETURN = 0x06
# kill, tkill, tgkill, rt_sigqueueinfo, rt_tgsigqueueinfo and ptrace
_SIGNALLING_CALLS = {
    "x86_64": (62, 200, 234, 129, 297, 101),
    "aarch64": (129, 130, 131, 138, 240, 117),
}
_HANG_SECONDS = 1.0
_SWEEP_SECONDS = 15
_REMEMBERED_MODELS = 256  # for each process
_QUEUED_OPENS = 16384  # for each process


def _disarm() -> None:
    """Keep the capabilities that reading needs. To signal root takes none, hence the filter."""
    _keep_only(_READING)
    calls = [_SYS_PIDFD_SEND_SIGNAL, *_SIGNALLING_CALLS.get(os.uname().machine, ())]
    step = struct.Struct("HBBI")  # sock_filter: code, jump if true, jump if false, operand
    steps = [step.pack(_BPF_LOAD_WORD, 0, 0, 0)]  # the number of the call
    for number in calls:
        steps.append(step.pack(_BPF_JUMP_IF_EQUAL, 0, 1, number))
        steps.append(step.pack(_BPF_RETURN, 0, 0, _SECCOMP_RET_ERRNO | errno.EPERM))
    steps.append(step.pack(_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW))
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))  # sock_fprog
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program)


class _Task(NamedTuple):
    work: Callable[[_Reader, Any], None]
    argument: Any
    pid: Optional[int] = None  # what a problem is reported against
    mount: Optional[str] = None


class _Crew:
    """Lanes of tasks, each with a thread while it has work, so that a slow lane delays no other.
    If a read hangs, a new thread repeats the task without that read, and goes on with the lane."""

    def __init__(self, complain: Callable[[_Task, str], None]) -> None:
        threading.excepthook = lambda _: os._exit(125)  # or its lane would stand still, unnoticed
        self.complain = complain
        self.lock = threading.Lock()
        self.lanes: dict[object, OrderedDict[_Task, None]] = {}
        self.working: dict[_Reader, tuple[object, _Task]] = {}
        self.hung: dict[_Reader, str] = {}  # and in what

    def submit(self, lane: object, tasks: Iterable[_Task]) -> None:
        """Add the tasks that are not waiting already."""
        with self.lock:
            if lane not in self.lanes:
                threading.Thread(target=self.work, args=(lane,)).start()  # it waits for the lock
                self.lanes[lane] = OrderedDict()
            self.lanes[lane].update(dict.fromkeys(tasks))

    def next_task(self, lane: object, reader: _Reader) -> Optional[_Task]:
        with self.lock:
            self.working.pop(reader, None)
            if self.hung.pop(reader, None):  # another thread has the lane now
                return None
            if not self.lanes[lane]:
                del self.lanes[lane]
                return None
            task, _ = self.lanes[lane].popitem(last=False)
            self.working[reader] = (lane, task)
            return task

    def work(self, lane: object) -> None:
        reader = _Reader(self.hung.values())
        for task in iter(lambda: self.next_task(lane, reader), None):
            try:
                task.work(reader, task.argument)
            except Exception as error:
                reader.problems.append(_brief(error))
            if reader.problems:
                self.complain(task, reader.problems[0])
                reader.problems.clear()

    def relieve(self) -> None:
        for reader in list(self.working):
            with self.lock:
                what, since = reader.reading or ("", float("inf"))
                if time.monotonic() - since < _HANG_SECONDS:
                    continue
                lane, task = self.working.pop(reader)
                self.hung[reader] = what
                self.lanes[lane][task] = None
                self.lanes[lane].move_to_end(task, last=False)
                threading.Thread(target=self.work, args=(lane,)).start()
            self.complain(task, "reading it hangs")


class _Hasher:
    """The SHA-256 of one model, which can take minutes and so has a thread of its own."""

    def __init__(self) -> None:
        self.digest: Optional[str] = None
        self.done = False
        self.moved = time.monotonic()

    def begin(self, fd: int) -> None:
        threading.Thread(target=self.run, args=(os.dup(fd),)).start()

    def progress(self) -> None:
        self.moved = time.monotonic()

    def run(self, fd: int) -> None:
        with suppress(OSError), open(fd, "rb"):  # a missing digest is reported by whoever needs it
            self.digest = _sha256(fd, self.progress)
        self.done = True


class _Undecided(Exception):
    """A model is still being hashed."""


class _Match(NamedTuple):
    profile: _Profile
    model: _Model
    why_unapproved: Optional[str]

    def facts(self, pid: int) -> _Json:
        try:
            task = _live_thread(pid)
            executable = _brief(os.readlink(f"/proc/{task}/exe"))
            origin = _brief(_cgroup_of(pid) or "/")
        except OSError:  # a name that is too long to read must not spare it
            executable = origin = "unknown"
        return {
            "profile": self.profile.name,
            "approved": self.why_unapproved is None,
            "why_unapproved": self.why_unapproved,
            "executable": executable,
            "origin_cgroup": origin,
            "model_format": self.model.format,
            "model_path": self.model.path,
            "model_seen": self.model.seen,
        }


class _Observer:
    """Looks at processes, and tells the supervisor what it finds."""

    def __init__(self, link: socket.socket, uids: set[int]) -> None:
        self.link = link
        self.uids = uids
        self.crew = _Crew(self.complain)
        self.memo = _Memo()  # of the current sweep
        self.opened: dict[_Life, dict[str, _Model]] = {}  # most runtimes close a model once read
        self.hashers: dict[str, _Hasher] = {}
        self.complaints: set[tuple[object, ...]] = set()  # since the last sweep

    def in_scope(self, pid: int) -> bool:
        return pid != os.getpid() and (not self.uids or _uid(pid) in self.uids)

    def complain(self, task: _Task, reason: str) -> None:
        if (task.pid, task.mount) not in self.complaints:
            self.complaints.add((task.pid, task.mount))
            subject: _Json = {"mount": _brief(task.mount)} if task.mount else {"pid": task.pid}
            _tell(self.link, "uninspected", **subject, reason=reason)

    def permit(self, pid: int) -> _Permit:
        """Only the supervisor can read a mark."""
        run = _run_of(pid)
        if run is None:
            return _NO_PERMIT
        try:
            answer, _ = _ask(self.link, "permit", run=run)
        except OSError:
            if _run_of(pid) == run:
                raise
            return self.permit(pid)  # a kill has removed that cgroup meanwhile
        return _Permit(**answer)

    def needs_hash(self, model: _Model, permit: _Permit) -> bool:
        """It is not a file that the gate checked, but it has the size of one."""
        sizes = map(_size_in, permit.identities)
        return model.identity not in permit.identities and _size_in(model.identity) in sizes

    def read_model(self, permit: Callable[[], _Permit], fd: int) -> Optional[_Model]:
        """A hash starts here, while the file is at hand."""
        model = _model(fd)
        if model and model.identity not in self.hashers and self.needs_hash(model, permit()):
            hasher = _Hasher()
            if self.hashers.setdefault(model.identity, hasher) is hasher:  # of all the threads
                hasher.begin(fd)
            for identity in list(self.hashers)[:-_REMEMBERED_FILES]:
                self.hashers.pop(identity, None)
        return model

    def is_approved(self, model: _Model, permit: _Permit) -> bool:
        if not self.needs_hash(model, permit):
            return model.identity in permit.identities
        hasher = self.hashers.get(model.identity)
        if hasher and not hasher.done:
            if time.monotonic() - hasher.moved < _PATIENCE:
                raise _Undecided
        elif hasher and hasher.digest:
            return hasher.digest in permit.digests
        elif hasher:
            self.hashers.pop(model.identity, None)  # to try again when it is next in sight
        raise TimeoutError(f"{model.path} could not be hashed")

    def find_match(self, reader: _Reader, life: _Life, runtimes: set[str]) -> Optional[_Match]:
        """An unapproved model ends the search at once, so that no later file can shelter it."""
        permit = functools.cache(lambda: self.permit(life.pid))
        remembered = list(self.opened.get(life, {}).values())
        in_sight = reader.models(life.pid, runtimes, functools.partial(self.read_model, permit))
        match, undecided = None, False
        for model in (model for models in (remembered, in_sight) for model in models):
            profile = reader.profile(life.pid, runtimes, model)
            try:
                if profile and not self.is_approved(model, permit()):
                    return _Match(profile, model, permit().otherwise)
                if profile:
                    match = _Match(profile, model, None)
            except _Undecided:
                undecided = True
            except TimeoutError as error:
                reader.problems.append(str(error))
        if undecided:
            raise _Undecided
        return match

    def inspect(self, reader: _Reader, process: _Process, memo: _Memo) -> bool:
        """Report a process that has a runtime, and say whether it is an unapproved match."""
        pid = process.pid
        life = _life(pid)
        runtimes = reader.runtimes(pid, memo) if self.in_scope(pid) else set()
        if not runtimes:
            return False
        match = self.find_match(reader, life, runtimes)
        found: _Json = {"pid": pid, "uid": _uid(pid)}
        kin = runtimes
        if match:
            runtimes = match.profile.runtimes
            if not runtimes <= reader.runtimes(pid, memo):  # the model is a later program's
                raise ProcessLookupError(errno.ESRCH, "its mappings keep changing")
            kin = {*runtimes, *match.profile.servers}
            found.update(match.facts(pid))
        unapproved = bool(match and match.why_unapproved)
        if unapproved:
            reader.problems.clear()  # what could not be read no longer matters
        top = reader.top(life, kin, memo)
        found.update(runtimes=sorted(runtimes), top_pid=top.pid, cgroup=_run_of(pid))
        if not process.exited():  # only now is all of that known to be about one process
            _tell(self.link, "matches" if match else "partial", found=found, life=life, top=top)
        return unapproved

    def look(self, reader: _Reader, pid: int, memo: _Memo) -> bool:
        """Inspect a process, again if need be, and say whether later looks are of no use."""
        with ExitStack() as undo:
            try:
                process = _Process(undo, pid)
            except ProcessLookupError:
                return True
            for pause in (0, 0.001, 0.01, 0.1, 0.5):  # a large process is slow to finish exiting
                if _readable([process.fd], pause):
                    break
                reader.problems.clear()
                try:
                    settled = self.inspect(reader, process, memo)
                except (ProcessLookupError, FileNotFoundError) as error:  # the look was spoilt
                    reader.problems.append(_brief(error))
                    continue
                except OSError as error:
                    reader.problems.append(_brief(error))
                    settled = False
                if not (reader.problems and process.exited()):
                    return settled
            if process.exited():
                reader.problems.clear()
        return True

    def visit(self, reader: _Reader, pid: int) -> None:
        """One step of a sweep. Most processes have no runtime, and need no pidfd to show it."""
        with suppress(OSError):  # then the full look decides what the error means
            if not self.in_scope(pid) or not (reader.runtimes(pid, self.memo) or reader.problems):
                return
        reader.problems.clear()
        try:
            self.look(reader, pid, self.memo)
        except _Undecided:
            time.sleep(0.05)
            self.crew.submit("sweep", [_Task(self.visit, pid, pid)])

    def sweep(self) -> None:
        pids = list(_pids())
        self.memo = _Memo()
        self.complaints.clear()
        living = set(pids)
        for life in list(self.opened):
            if life.pid not in living and _is_gone(f"/proc/{life.pid}"):
                del self.opened[life]
        self.crew.submit("sweep", [_Task(self.visit, pid, pid) for pid in pids])


def _scan_once(uids: set[int], link: socket.socket) -> None:
    _disarm()
    observer = _Observer(link, uids)
    observer.sweep()
    while not _wait(lambda: not observer.crew.lanes, 0.1):
        observer.crew.relieve()
    _tell(link, "end")


# ---- The listener: the observer's ear for opens ----


class _Event(NamedTuple):
    mask: int
    fd: int  # in a group that reports descriptors
    pid: int
    pidfd: int
    file: bytes  # in a group that reports handles: the filesystem's id, and then a file_handle


def _events(group: int, size: int) -> Iterator[_Event]:
    metadata = struct.Struct("I4xQii")  # fanotify_event_metadata
    info = struct.Struct("BxH")  # fanotify_event_info_header
    data = os.read(group, size)
    at = 0
    while at < len(data):
        length, mask, fd, pid = metadata.unpack_from(data, at)
        end = at + length
        at += metadata.size
        pidfd, file = -1, b""
        while at < end:
            kind, length = info.unpack_from(data, at)
            if kind == _FAN_EVENT_INFO_TYPE_FID:
                file = data[at + info.size : at + length]
            elif kind == _FAN_EVENT_INFO_TYPE_PIDFD:
                (pidfd,) = struct.unpack_from("i", data, at + info.size)
            at += length
        yield _Event(mask, fd, pid, pidfd, file)


class _Listener:
    """Turns the opens of processes in scope into looks at them. Its own thread opens no file."""

    def __init__(self, observer: _Observer, group: Optional[int]) -> None:
        self.observer = observer
        self.crew = observer.crew
        self.group = group
        self.ids: dict[str, int] = {}  # each device's fsid, cut to a word. A snapshot has the same
        self.mounts: list[_Mount] = []
        self.fallbacks: list[int] = []  # the groups that report descriptors
        self.unmarkable: set[_Mount] = set()
        self.openings: deque[tuple[_Life, int, int]] = deque(maxlen=_REMEMBERED_FILES)  # of models
        self.timers: dict[int, threading.Timer] = {}
        self.lost = False  # events, since the last sweep
        self.stale = False  # a filesystem has been covered since the last sweep

    def opener(self, event: _Event) -> Optional[_Life]:
        """Who caused an event, if it is in scope and its pid is still its own."""
        try:
            life = _life(event.pid) if self.observer.in_scope(event.pid) else None
        except OSError as error:
            self.lost |= not isinstance(error, ProcessLookupError)
            return None
        return None if _readable([event.pidfd]) else life

    def each_in_scope(self, events: Iterable[_Event]) -> Iterator[tuple[_Life, _Event]]:
        """An event has a pidfd only if its process was there at the read, so one stands for all."""
        openers: dict[int, Optional[_Life]] = {}
        for event in events:
            if event.mask & _FAN_Q_OVERFLOW or event.pidfd == _FAN_EPIDFD:
                self.lost = True
            if event.pidfd < 0:
                continue
            if event.pid not in openers:
                openers[event.pid] = self.opener(event)
            os.close(event.pidfd)
            life = openers[event.pid]
            if life:
                yield life, event

    def read_handles(self, group: int) -> None:
        lanes: dict[int, list[_Task]] = {}
        for life, event in self.each_in_scope(_events(group, 1 << 15)):
            opened = (life, event.file, event.mask)
            lanes.setdefault(life.pid, []).append(_Task(self.follow_handle, opened, life.pid))
        for pid, tasks in lanes.items():
            if len(self.crew.lanes.get(pid, ())) > _QUEUED_OPENS:
                self.lost = True
            else:
                self.crew.submit(pid, tasks)

    def open_handle(self, undo: ExitStack, file: bytes) -> Optional[str]:
        """A path to the file. A mount is held only for this moment, or no one could unmount it."""
        (fsid,) = struct.unpack_from("I", file)
        path = None
        for mount in [mount for mount in self.mounts if self.ids.get(mount.device) == fsid]:
            try:
                point = f"/proc/self/fd/{_closing(undo, os.open(mount.point, os.O_PATH))}"
                if stat.S_IFMT(os.stat(point).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
                    continue
                anchor = _closing(undo, os.open(point, os.O_NONBLOCK))
                fd = _closing(undo, _libc("open_by_handle_at", anchor, file[8:], os.O_PATH))
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE):  # the mount or the file is gone
                    continue
                raise
            path = f"/proc/self/fd/{fd}"
            if os.readlink(path) != "/":  # which is its name through a mount that lacks it
                break
        return path

    def follow_handle(self, reader: _Reader, opened: tuple[_Life, bytes, int]) -> None:
        life, file, mask = opened

        def follow() -> None:
            with ExitStack() as undo:
                path = self.open_handle(undo, file)
                if path:
                    _examine(path, functools.partial(self.note, life, mask))

        with suppress(ProcessLookupError):
            reader.watched(f"{life.pid} {file.hex()}", follow)

    def follow_descriptor(self, reader: _Reader, opened: tuple[_Life, FileIO, int]) -> None:
        life, file, mask = opened

        def follow() -> None:
            with suppress(ProcessLookupError), file:
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    self.note(life, mask, file.fileno())

        if not file.closed:  # as it is if the task was repeated, and then its first try came back
            reader.watched(str(id(file)), follow)

    def read_descriptors(self, reader: _Reader, group: int) -> None:
        """Serve one filesystem that has no handles, until it is unmounted."""

        def read_one() -> None:  # one at a time, since the kernel's open of each can be slow
            (event,) = _events(group, _EVENT_WITH_PIDFD)
            lives = [life for life, _ in self.each_in_scope([event])]
            if not lives or event.fd < 0:
                _LIBC.close(event.fd)
                return
            opened = (lives[0], FileIO(event.fd), event.mask)
            self.crew.submit(event.pid, [_Task(self.follow_descriptor, opened, event.pid)])

        while _marked_devices(group):
            while _readable([group], _SWEEP_SECONDS):
                try:
                    reader.watched(f"{group} {time.monotonic()}", read_one)
                except OSError:
                    self.lost = True
                if reader in self.crew.hung:  # another thread has taken over
                    return
        self.fallbacks.remove(group)
        os.close(group)

    def has_read(self, life: _Life, mask: int, file: os.stat_result) -> bool:
        """An open does not say whether it was for reading. The close does, and until then /proc.
        A close alone says nothing: it is put down to the last holder, such as a child at exec."""
        opening = (life, file.st_dev, file.st_ino)
        if mask & _FAN_OPEN:
            self.openings.append(opening)
        elif opening not in self.openings:
            return False
        return bool(mask & _FAN_CLOSE_NOWRITE) or os.O_RDONLY in _open_modes(life.pid, file)

    def note(self, life: _Life, mask: int, fd: int) -> None:
        """Remember a model that a process has read, and look at the process."""
        observer = self.observer
        model = observer.read_model(lambda: observer.permit(life.pid), fd)
        if model:
            known = dict(observer.opened.get(life, {}))  # a copy, as a sweep may be reading it
            if self.has_read(life, mask, model.info):
                known[model.identity] = model
            observer.opened[life] = dict(list(known.items())[-_REMEMBERED_MODELS:])
        if model or (life in observer.opened and _known_runtimes(fd)):
            self.queue_follow_up(life.pid, 0.002)

    def queue_follow_up(self, pid: int, again: float) -> None:
        self.crew.submit(pid, [_Task(self.follow_up, (pid, again), pid)])

    def follow_up(self, reader: _Reader, plan: tuple[int, float]) -> None:
        """What was opened is mapped some time later, so look again at lengthening intervals."""
        pid, again = plan
        try:
            settled = self.observer.look(reader, pid, _Memo())
        except _Undecided:
            settled, again = False, min(again, 0.1)
        if pid in self.timers:
            self.timers.pop(pid).cancel()
        if not settled and again < _SWEEP_SECONDS / 2:
            self.timers[pid] = threading.Timer(again, self.queue_follow_up, (pid, again * 2))
            self.timers[pid].start()

    def is_covered(self, mount: _Mount, marked: set[str]) -> bool:
        return mount.device in marked or mount in self.unmarkable

    def marked(self) -> set[str]:
        devices = set()
        for group in [] if self.group is None else [self.group, *self.fallbacks]:
            with suppress(FileNotFoundError):  # its filesystem has just been unmounted
                devices |= _marked_devices(group)
        return devices

    def report_coverage(self, mount: _Mount, how: str) -> None:
        facts = {"mount": _brief(mount.point), "type": _brief(mount.kind), "covered_by": how}
        _tell(self.observer.link, "coverage", None, **facts)

    def cover(self, _: _Reader, mount: _Mount) -> None:
        if self.is_covered(mount, self.marked()):
            return
        answer, group = _ask(self.observer.link, "cover", mount=mount)
        if "fsid" in answer:
            self.ids[mount.device] = answer["fsid"] % 2**32
        elif group is not None:
            self.fallbacks.append(group)
            self.crew.submit(object(), [_Task(self.read_descriptors, group, mount=mount.point)])
        elif answer["how"]:
            self.unmarkable.add(mount)
        if answer["how"] and mount in self.mounts:
            self.report_coverage(mount, answer["how"])
        self.stale = True

    def cover_all(self) -> None:
        """Each filesystem has its own lane, so a stalled one is asked once and delays no other."""
        self.mounts = _visible_mounts()
        self.unmarkable &= set(self.mounts)
        marked = self.marked()
        for mount in self.mounts if self.group is not None else ():
            if not self.is_covered(mount, marked):
                self.crew.submit(mount.device, [_Task(self.cover, mount, mount=mount.point)])

    def start(self) -> None:
        self.cover_all()
        _wait(lambda: not any(mount.device in self.crew.lanes for mount in self.mounts), 1)
        for mount in self.mounts:
            if mount.device in self.crew.lanes:
                self.report_coverage(mount, "sweeps only, until it answers")
        self.stale = False
        self.observer.sweep()
        announce = _Task(lambda *_: _tell(self.observer.link, "start"), None)
        self.crew.submit("sweep", [announce])  # a lane keeps its order, so this follows the sweep

    def serve(self) -> NoReturn:
        """Listen and sweep. Telling a supervisor that has died is what ends it."""
        link = self.observer.link
        changes = os.open("/proc/self/mountinfo", os.O_RDONLY)
        events = {changes: select.POLLPRI}
        if self.group is not None:
            events[self.group] = select.POLLIN
        self.start()
        swept = ticked = time.monotonic()
        while True:
            ready = _poll(events, _HANG_SECONDS / 2)
            if changes in ready:
                self.cover_all()
            if self.group is not None and self.group in ready:
                self.read_handles(self.group)
                time.sleep(0.001)  # meanwhile the kernel merges a busy job's events
            now = time.monotonic()
            if now - ticked >= _HANG_SECONDS / 2:
                ticked = now
                self.crew.relieve()
                _tell(link, "alive")
            urgent = self.lost or self.stale or self.group is None
            if now - swept >= (1 if urgent else _SWEEP_SECONDS):
                if self.lost:
                    _tell(link, "overflow")
                swept, self.lost, self.stale = now, False, False
                try:
                    self.observer.sweep()
                except OSError:
                    self.lost = True


def _watch_forever(uids: set[int], group: Optional[int], link: socket.socket) -> None:
    sys.setswitchinterval(0.001)
    _lift_descriptor_limit(ExitStack())  # each event brings a pidfd
    _disarm()
    _Listener(_Observer(link, uids), group).serve()


# ---- scan and watch: the supervisor ----

_Users = Union[str, int, Iterable[Union[str, int]]]
_LOG_BYTES = _MIB  # of lines that wait for a reader


def _scope_of(users: _Users) -> set[int]:
    """The uids to look at. None at all means everyone."""
    names = [users] if isinstance(users, (str, int)) else users
    return {_account(name).pw_uid for name in names}


def _require_sight_of_processes() -> None:
    """In a user namespace, or without these capabilities, no mapped file can be read."""
    _require(_process_checks())
    try:
        os.stat(f"/proc/self/map_files/{os.listdir('/proc/self/map_files')[0]}")
        allowed = _READING & ~int(_status(os.getpid(), "CapEff")[0], 16) == 0
    except PermissionError:
        allowed = False
    if not allowed:
        reason = "no process can be read from here; use sudo, outside any user namespace"
        raise Refused(reason, "privilege")


def _observe(
    observer: socket.socket, approvals: _Approvals, interrupts: Collection[int] = ()
) -> Iterator[tuple[str, _Json, Optional[int]]]:
    """Yield an observer's news, until it is done or an interrupt is readable."""
    while _readable([observer.fileno(), *interrupts], None).isdisjoint(interrupts):
        event, facts, fd = _hear(observer)
        if event == "end":
            return
        if event != "permit":
            yield event, facts, fd
            continue
        try:
            answer = {"event": "permit", **approvals.permit(facts["run"])._asdict()}
        except (OSError, ValueError, LookupError) as error:
            answer = {"event": "error", "reason": _brief(error)}
        with socket.socket(fileno=fd) as asker, suppress(BrokenPipeError):  # we will hear of that
            _tell(asker, **answer)


def _conclude_scan(report: _Json, unapproved: int) -> str:
    runtimes = sorted({name for found in report["partial"] for name in found["runtimes"]})
    parts = [f"Unapproved matches: {unapproved or 'none'}"]
    if report["uninspected"]:
        parts.append(f"processes that could not be read: {len(report['uninspected'])}")
    if runtimes:
        names = ", ".join(runtimes)
        parts.append(
            f"seen with no model in sight, and may have loaded one: {names} (see `partial`)"
        )
    return "; ".join(parts) + "."


def scan(users: _Users = (), *, state_dir: _Path = _STATE_DIR) -> _Json:
    """List the AI workloads of these users, or of everyone. Changes nothing."""
    lists: dict[str, dict[int, _Json]] = {"matches": {}, "partial": {}, "uninspected": {}}
    try:
        approvals = _Approvals(state_dir)
        role = functools.partial(_scan_once, _scope_of(users))
        _require_sight_of_processes()
        problems = approvals.listing()["problems"]
        with ExitStack() as undo:
            for event, facts, _ in _observe(_spawn(undo, role).link, approvals):
                found = facts.get("found", facts)
                lists[event][found["pid"]] = found
    except OSError as error:
        raise Refused(*_explain(error)) from error
    report: _Json = {name: list(found.values()) for name, found in lists.items()}
    unapproved = sum(not match["approved"] for match in report["matches"])
    report.update(problems=problems, conclusion=_conclude_scan(report, unapproved))
    if unapproved:
        return {"result": "UNAPPROVED", **report}
    if report["uninspected"]:
        raise Unproven("some processes could not be read; see the list", "uninspected", **report)
    return {"result": "CLEAR", **report}


class _Log:
    """The lines of `watch`. They wait for a slow reader, and no kill waits for them."""

    def __init__(self) -> None:
        self.waiting = b""
        self.dropped = 0
        self.started = False  # the start line comes first, though a kill need not wait for it

    def add(self, line: _Json) -> None:
        data = json.dumps(line).encode() + b"\n"
        if line.get("event") == "start":
            self.waiting = data + self.waiting
            self.started = True
        elif len(self.waiting) > _LOG_BYTES:
            self.dropped += 1
        else:
            self.waiting += data

    def flush(self, seconds: float = 0) -> None:
        if self.dropped and len(self.waiting) <= _LOG_BYTES:
            self.add({"event": "dropped", "lines": self.dropped})
            self.dropped = 0
        try:
            self.waiting = _send(_STDOUT, self.waiting, seconds)
        except OSError as error:
            raise Unproven(f"the log could not be written: {error}; see to the output") from None


def _notify(state: bytes) -> None:
    address = re.sub("^@", "\0", os.environ.get("NOTIFY_SOCKET", ""))
    if address:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(state, socket.MSG_DONTWAIT, address)


class _Watch:
    """Kills the unapproved matches that the observer reports, having checked their scope itself."""

    def __init__(self, users: _Users, dry_run: bool, state_dir: _Path) -> None:
        _checked_host()
        _source()
        self.approvals = _Approvals(state_dir)
        self.uids = _scope_of(users)
        _require_sight_of_processes()
        self.dry_run = dry_run
        self.log = _Log()
        self.observes = "fanotify and sweeps"  # these three are for the start line
        self.partial: list[_Json] = []
        self.coverage: list[_Json] = []
        self.markers: dict[_Process, ExitStack] = {}
        self.reported: set[_Life] = set()  # and still alive, after a dry run or a failed kill

    def is_there(self, life: _Life) -> bool:
        """The very process that was reported, and in scope."""
        try:
            return _life(life.pid) == life and (not self.uids or _uid(life.pid) in self.uids)
        except ProcessLookupError:
            return False

    def choose(self, undo: ExitStack, host: _Host, match: _Life, top: _Life) -> _Target:
        tops = [_choose_process(undo, match.pid, lambda _: self.is_there(match))]
        name = _run_of(match.pid)
        cgroup = _choose_run(undo, host, name) if name else None
        if top != match and not cgroup:
            with suppress(Refused):  # a top that has ended or is protected does not spare the match
                tops.append(_choose_process(undo, top.pid, lambda _: self.is_there(top)))
        return _Target(tops, cgroup, at_once=True)

    def kill(self, found: _Json, match: _Life, top: _Life) -> _Json:
        attempt = _Attempt("watch", "unapproved", f"The workload of pid {top.pid}", _KILL_CAVEAT)
        evidence = {key: found[key] for key in found if key not in ("profile", "cgroup")}
        attempt.details.update({"profile": found["profile"], "evidence": evidence})
        try:
            with attempt:
                host = attempt.check_host()
                _carry_out(attempt, host, self.choose(attempt.undo, host, match, top), self.dry_run)
        finally:
            if self.dry_run:
                self.remember(attempt.details.get("pids") or ())
                self.reported.update([match, top])
            elif attempt.proof:
                self.remember(attempt.proof.survivors)
        return attempt.receipt()

    def remember(self, pids: Iterable[int]) -> None:
        self.reported = set(filter(self.is_there, self.reported))
        for pid in pids:
            with suppress(ProcessLookupError):
                self.reported.add(_life(pid))

    def on_match(self, found: _Json, match: _Life, top: _Life) -> None:
        if found["approved"] or match in self.reported or (self.dry_run and top in self.reported):
            return
        if self.is_there(match) and not _has_exited(match.pid):
            receipt, failure = _outcome(lambda: self.kill(found, match, top))
            self.log.add(receipt)
            if failure:
                _say(_STDERR, f"eggcracker: {failure}", 0)

    def start_marker(self, mount: _Mount, group: int, fd: int) -> None:
        with socket.socket(fileno=fd) as asker:
            if mount in _mounts():
                undo = ExitStack()
                marker = _spawn(undo, lambda _: _cover(mount, group, asker), group, fd)
                self.markers[marker.process] = undo
            else:
                _tell(asker, "covered", how=None)  # it is unmounted already

    def dismiss_markers(self, everyone: bool = False) -> None:
        for marker in list(self.markers):
            if everyone or marker.exited():
                self.markers.pop(marker).close()

    def on_news(self, event: str, facts: _Json) -> None:
        if event == "matches":
            self.on_match(facts["found"], _Life(*facts["life"]), _Life(*facts["top"]))
        elif event == "partial":
            if not self.log.started:
                self.partial.append(facts["found"])
        elif event == "coverage" and not self.log.started:
            self.coverage.append(facts)
        elif event == "start":
            problems = self.approvals.listing()["problems"][:50]
            lists = {"problems": problems, "coverage": self.coverage, "partial": self.partial}
            self.log.add({"event": event, "observes": self.observes, **lists, **_source()})
            _notify(b"READY=1")
        elif event == "alive":
            if self.log.started:
                _notify(b"WATCHDOG=1")
        else:
            self.log.add({"event": event, **facts})

    def serve(self) -> None:
        """Returns once a signal has ended it, and every line is written."""
        with ExitStack() as undo:
            interrupts = _Interrupts(undo, [*_INTERRUPTS, signal.SIGABRT])
            undo.callback(self.dismiss_markers, everyone=True)
            try:
                group = _closing(undo, _fanotify_group(_FAN_REPORT_FID))
            except OSError as error:
                group, self.observes = None, f"sweeps only, so short loads are missed: {error}"
            role = functools.partial(_watch_forever, self.uids, group)
            observer = _spawn(undo, role, *([] if group is None else [group]))
            try:
                for event, facts, fd in _observe(observer.link, self.approvals, [interrupts.fd]):
                    if event == "cover" and fd is not None and group is not None:
                        self.start_marker(_Mount(*facts["mount"]), group, fd)
                    else:
                        self.on_news(event, facts)
                    self.dismiss_markers()
                    if self.log.started:
                        self.log.flush()
            finally:
                self.log.flush(1)
            if self.log.waiting or self.log.dropped:
                raise Unproven("some lines could not be written; see to the output")
            if interrupts.take() == signal.SIGABRT:  # which is how systemd's watchdog barks
                raise Unproven("the watchdog has ended it; start again", "observer_lost")


# ==== 6 Command line: arguments in, receipt out ===================================================


_F_SETPIPE_SZ = 1031
_F_GETPIPE_SZ = 1032
_PTMX = os.makedev(5, 2)


def _integer(word: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,20}", word):  # int() would also take 1_0, and other digits
        raise argparse.ArgumentTypeError(f"did not expect {word!r}")
    return int(word)


def _variable(word: str) -> dict[str, str]:
    """NAME=VALUE, or NAME for the caller's own value, if it has one."""
    name, equals, value = word.partition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE or NAME, not {word!r}")
    if equals:
        return {name: value}
    return {name: os.environ[name]} if name in os.environ else {}


def _misplaced(word: str) -> NoReturn:
    raise argparse.ArgumentTypeError(f"did not expect {word!r} before --")


def _one(metavar: str, about: str, kind: Callable[[str], Any] = _text, **more: Any) -> _Json:
    return {"action": _Once, "metavar": metavar, "type": kind, "help": about, **more}


def _many(metavar: str, about: str, **more: Any) -> _Json:
    return {**_one(metavar, about, **more), "action": "extend", "nargs": "+"}


def _flag(about: str) -> _Json:
    return {"action": _Once, "nargs": 0, "help": about}


class _Command(NamedTuple):
    form: str
    about: str
    example: str
    options: dict[str, _Json]
    either: Sequence[str] = ()  # exactly one of these must be given


_NAME = {"name": {"metavar": "NAME", "type": _text, "help": "the approval's name"}}
_DRY_RUN = {"--dry-run": _flag("report what would be killed, and touch nothing")}
_JOURNAL = {"--journal": _one("FILE", "record each step in this new file")}
_STATE = {"--state-dir": _one("DIR", f"where approvals are kept (default {_STATE_DIR})")}
_LAUNCH = {
    "--env": {
        **_one("NAME[=VALUE]", "set a variable, or pass on your own", _variable),
        "action": "append",
    },
    "--allow-network": _flag("keep your network; otherwise the first packet kills it"),
}
_COMMANDS = {
    "kill": _Command(
        "(--pid PID | --cgroup PATH) [--dry-run] [--journal FILE]",
        "Kill a running process tree or a cgroup, and prove it.",
        "kill --pid 4242 --dry-run",
        {
            "--pid": _one("PID", "this process and its descendants", _integer),
            "--cgroup": _one("PATH", "all in this cgroup and below it"),
            **_DRY_RUN,
            **_JOURNAL,
        },
        either=["--pid", "--cgroup"],
    ),
    "run": _Command(
        "[--user USER] [--tasks N] [--timeout DURATION] [--grace DURATION]\n"
        "      [--env NAME[=VALUE]]... [--allow-network] [--approval NAME] [--quiet]\n"
        "      [--journal FILE] [--state-dir DIR] -- COMMAND...",
        "Run a batch job, offline unless allowed, and prove that nothing outlived it.",
        "run --timeout 10m --grace 5s -- make -j4",
        {
            "--user": _one("USER", "run as this user (default: the sudo caller, or nobody)"),
            "--tasks": _one("N", "allow this many processes and threads at once", _integer),
            "--timeout": _one("DURATION", "end it after this long: 90, 1.5s, 10m, 2h, 1d"),
            "--grace": _one("DURATION", "send SIGTERM first, and wait this long before the kill"),
            **_LAUNCH,
            "--approval": _one("NAME", "launch as approved; COMMAND may then be left out"),
            "--quiet": _flag("print no receipt for a proven ending"),
            **_JOURNAL,
            **_STATE,
            "COMMAND": {"nargs": "*", "type": _misplaced, "help": "the command, after --"},
        },
    ),
    "scan": _Command(
        "[--user USER]... [--state-dir DIR]",
        "List the AI workloads that are running, changing nothing.",
        "scan --user alice",
        {"--user": _many("USER", "look only at these users (default: everyone)"), **_STATE},
    ),
    "watch": _Command(
        "(--user USER... | --all-users) [--dry-run] [--state-dir DIR]",
        "Kill unapproved AI workloads as they load a model.",
        "watch --user alice --dry-run",
        {
            "--user": _many("USER", "watch these users"),
            "--all-users": _flag("watch everyone, root too"),
            **_DRY_RUN,
            **_STATE,
        },
        either=["--user", "--all-users"],
    ),
    "approve": _Command(
        "NAME --user USER --model (FILE | DIR)... [--env NAME[=VALUE]]...\n"
        "      [--allow-network] [--state-dir DIR] -- COMMAND...",
        "Approve one launch with its models, so that watch spares `run --approval NAME`.",
        "approve chat --user svc --model /srv/m.gguf -- /opt/llama-server -m /srv/m.gguf",
        {
            **_NAME,
            "--user": _one("USER", "the user that it runs as", required=True),
            "--model": _many("PATH", "a model, or a folder of models", required=True),
            **_LAUNCH,
            **_STATE,
        },
    ),
    "revoke": _Command(
        "NAME [--state-dir DIR]",
        "Delete an approval, and kill its runs.",
        "revoke chat",
        {**_NAME, **_STATE},
    ),
    "approvals": _Command("[--state-dir DIR]", "List the approvals.", "approvals", _STATE),
}


def _overview(words: list[str]) -> int:
    """No command was named."""
    forms = [f"{_PREFLIGHT} [--operator USER]", _PROBE]
    forms += [f"{verb} {command.form}" for verb, command in _COMMANDS.items()]
    about = "\n".join(f"  eggcracker {form}" for form in forms)
    example = "sudo eggcracker run --timeout 10m -- make -j4\n  eggcracker kill --help"
    parser = _Parser(f"({' | '.join([_PREFLIGHT, *_COMMANDS])} | ...)", about, example)
    if not words:
        _say(_STDOUT, parser.format_help().rstrip())
        return 2
    parser.parse_known_args(words)  # which answers --help and --version
    parser.error(f"did not expect {words[0]!r}")


def _parse(verb: str, words: list[str], argv: Optional[list[str]]) -> _Json:
    command = _COMMANDS[verb]
    example = f"sudo eggcracker {command.example}"
    parser = _Parser(f"{verb} {command.form}", command.about, example, 125 if verb == "run" else 2)
    either = parser.add_mutually_exclusive_group(required=True) if command.either else parser
    for name, settings in command.options.items():
        (either if name in command.either else parser).add_argument(name, **settings)

    joined: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        if equals and command.options.get(flag, {}).get("nargs") == 0:
            parser.error(f"did not expect {word!r}")
        # argparse would take a value such as -1s or -.slice for an option.
        last = joined[-1] if joined else ""
        wants_value = last.startswith("--") and "type" in command.options.get(last, {})
        if wants_value and re.match(r"-(?!-|h$)", word):
            joined[-1] += f"={word}"
        elif equals and value[:1] != "-" and command.options.get(flag, {}).get("nargs") == "+":
            joined += [flag, value]  # so that more values can follow
        else:
            joined.append(word)
    namespace, extra = parser.parse_known_args(joined)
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


def _never_block_on(fd: int) -> None:
    """A terminal that polls ready may have room for one byte, so open it again, for us alone."""
    with suppress(OSError), ExitStack() as undo:
        if os.isatty(fd) and os.fstat(fd).st_rdev != _PTMX:  # to open that makes a new terminal
            flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
            os.dup2(_closing(undo, os.open(f"/proc/self/fd/{fd}", flags)), fd)


def _say_last(text: str) -> bool:
    """Write to a standard error that the command may have filled, with no one reading."""
    _never_block_on(_STDERR)
    try:
        left = _send(_STDERR, f"{text}\n".encode(), 1)
        if left:
            with suppress(OSError):  # it is no pipe, or is as large as it may be
                size = fcntl.fcntl(_STDERR, _F_GETPIPE_SZ)
                fcntl.fcntl(_STDERR, _F_SETPIPE_SZ, size * 2)
        return not _send(_STDERR, left, _PATIENCE - 1)
    except OSError:
        return False


def _run_main(options: _Json) -> int:
    quiet = options.pop("quiet", False)
    try:
        interrupts = _own_interrupts()
    except OSError as error:
        _say_last(f"eggcracker: {_explain(error)[0]}")
        return 125
    receipt, failure = _outcome(lambda: run(**options))
    pending = min(signal.sigpending() & _INTERRUPTS, default=0)
    with suppress(OSError):
        while interrupts.take():  # a late Ctrl-C counts too
            pass
    if failure:
        written = _say_last(f"eggcracker: {failure}\n{_render(receipt, _STDERR)}")
    elif not quiet:
        # The command may have left a line unfinished.
        written = _say_last(f"\n{_render(receipt, _STDERR)}")
    elif "hint" in receipt:
        written = _say_last(f"eggcracker: {receipt['network_destination']}: {receipt['hint']}")
    else:
        written = True
    if interrupts.ctrl_c and not isinstance(failure, Unproven):
        _die_of_ctrl_c()
    if not written:
        _say(_STDERR, "eggcracker: the receipt could not be written; see to the output", 0)
        return 125
    if not failure:
        return int(receipt["exit_status"])
    if failure._code == "interrupted":
        return 128 + pending
    return {"not_executable": 126, "not_found": 127}.get(failure._code, 125)


def _watch_main(options: _Json) -> int:
    def watch() -> _Json:
        state_dir = options.get("state_dir", _STATE_DIR)
        _Watch(options.get("user", ()), "dry_run" in options, state_dir).serve()
        return {}

    _never_block_on(_STDOUT)
    _never_block_on(_STDERR)
    receipt, failure = _outcome(watch)
    if failure is None:
        return 0
    _say(_STDERR, f"eggcracker: {failure}", 0)
    _say(_STDOUT, json.dumps(receipt), 0)
    return _STATUS[receipt["result"]]


def _call(verb: str, options: _Json) -> _Json:
    if verb == "kill" and "pid" in options:
        return kill_tree(**options)
    if verb == "kill":
        return kill_cgroup(options.pop("cgroup"), **options)
    if verb == "scan":
        return scan(options.pop("user", ()), **options)
    approvals = _Approvals(options.get("state_dir", _STATE_DIR))
    if verb == "approve":
        online = "allow_network" in options
        launch = _plan_launch(options["argv"], options["user"], options["env"], online)
        return approvals.approve(options["name"], launch, options["model"])
    if verb == "revoke":
        return _revoke(approvals, options["name"])
    return approvals.listing()


def _main() -> int:
    if not _IS_COMMAND:  # pip's entry point, which has imported us without -I -S
        os.execv(sys.executable, [sys.executable, "-I", "-S", __file__, *sys.argv[1:]])
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if stream is None:  # it is closed, and no descriptor of ours must get its number
            os.open(os.devnull, os.O_RDONLY)
    words, argv = sys.argv[1:], None
    if "--" in words:
        words, argv = words[: words.index("--")], words[words.index("--") + 1 :]
    verb = next((word for word in words if word in _COMMANDS), None)
    if verb is None:
        return _overview(words)
    words.remove(verb)
    options = _parse(verb, words, argv)
    kills = verb in ("kill", "run", "watch", "revoke")
    _take_signals(block=kills)
    if verb == "run":
        return _run_main(options)
    if verb == "watch":
        return _watch_main(options)
    return _report(lambda: _call(verb, options), _PATIENCE if kills else None)


if _IS_COMMAND:
    os._exit(_main())  # no output is buffered, and tearing Python down takes 10 ms
