#!/usr/bin/python3 -IS
"""Eggcracker: a Linux kill switch that sits outside the workload. MIT licence; see SPEC.md.

Every kill takes one path. Processes are held by pidfd, stopped and gathered in a fresh cgroup.
cgroup.kill is written until the kernel says "populated 0". Then a keeper process, which stands
beside the target as a canary, must answer. The receipt holds what was observed and nothing else.
Each part below uses only the parts above it. Cut off after part 2, the file is a working module."""

from __future__ import annotations

import ctypes
import errno
import functools
import gc
import hashlib
import json
import os
import pwd
import re
import resource
import select
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

__version__ = "1.0.0"
__all__ = ["Refused", "Unproven", "kill_cgroup", "kill_tree", "preflight", "probe"]

# ==== 1 Contain: pidfds, cgroups, capture, and the one function that kills and proves =============

_Json = dict[str, Any]
_PATIENCE = 5.0  # seconds given to the kernel, systemd or a child for any one step
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # by number, because some Python builds lack them
_LIBC = ctypes.CDLL(None, use_errno=True)
_STATE, _PARENT, _FLAGS, _STARTED = 3, 4, 9, 22  # fields of /proc/PID/stat
_IF_GONE = suppress(FileNotFoundError, ProcessLookupError)  # a process can vanish at any moment


class _Failure(Exception):
    def __init__(self, reason: str, code: str = "system_error", **more: Any) -> None:
        super().__init__(_brief(reason))
        result = type(self).__name__.upper()
        self.receipt = {"result": result, "reason_code": code, "reason": str(self), **more}


class Refused(_Failure):
    """No process of the target was signalled."""


class Unproven(_Failure):
    """It acted, and something may be alive or left behind."""


def _brief(value: object) -> str:
    """One short line of ASCII, whatever a workload has named its files."""
    text = re.sub(r"[^ -~]", "?", str(value))
    return text if len(text) < 300 else f"{text[:150]}...{text[-150:]}"


def _libc(function: str, *arguments: Any) -> int:
    if (result := int(getattr(_LIBC, function)(*arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), function)
    return result


def _closing(undo: ExitStack, fd: int) -> int:
    undo.callback(os.close, fd)
    return fd


def _read(path: str, dir_fd: int | None = None) -> str:
    with open(os.open(path, os.O_RDONLY, dir_fd=dir_fd), "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def _write(path: str, value: object, dir_fd: int | None = None) -> None:
    with open(os.open(path, os.O_WRONLY, dir_fd=dir_fd), "wb", buffering=0) as file:
        file.write(str(value).encode())


def _ready(fds: Iterable[int], seconds: float | None, event: int = select.POLLIN) -> set[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, event)
    return {fd for fd, _ in poller.poll(None if seconds is None else seconds * 1000)}


def _wait(condition: Callable[[], object], seconds: float = _PATIENCE) -> bool:
    """Look again and again, because cgroup notifications come at least 10 ms apart."""
    start = time.monotonic()
    while not condition():
        if (elapsed := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(elapsed / 20, 0.02))
    return True


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _stat(pid: int, field: int) -> str:
    """A field as proc(5) numbers them. The name in field 2 may hold any byte."""
    return _read(f"/proc/{pid}/stat").rpartition(") ")[2].split(" ", field)[field - 3]


def _status(pid: int) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+):\t(.*)$", _read(f"/proc/{pid}/status")))


def _lineage(pid: int) -> Iterator[int]:
    while pid:
        yield pid
        pid = int(_stat(pid, _PARENT))


def _uid(pid: int) -> int:
    return os.stat(f"/proc/{pid}").st_uid


def _live_thread(pid: int) -> int:
    """Once a main thread has exited, /proc shows the truth only under the other threads."""
    return int(os.listdir(f"/proc/{pid}/task")[-1]) if _stat(pid, _STATE) == "Z" else pid


def _cgroup_of(pid: int, controller: str = "") -> str:
    """A process's cgroup, below its hierarchy's mount point. The root's name is empty."""
    rows = re.findall(r"(?m)^\d+:([^:]*):(.*)$", _read(f"/proc/{_live_thread(pid)}/cgroup"))
    return "".join(name for key, name in rows if controller in key.split(",")).rstrip("/")


def _mounts() -> Iterator[tuple[str, str, str, list[str]]]:
    """Each mount's root, mount point, filesystem type and filesystem options."""
    for fields in (line.split(" ") for line in _read("/proc/self/mountinfo").split("\n") if line):
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[4])
        yield fields[3], point, fields[-3], fields[-1].split(",")


def _hierarchy(controller: str = "") -> str:
    """Where cgroup2, or the v1 hierarchy of a controller, is mounted. Empty if it is not."""
    for root, point, kind, options in _mounts():
        wanted = kind == "cgroup" and controller in options if controller else kind == "cgroup2"
        if wanted and root == "/" and os.path.exists(f"{point}/cgroup.procs"):
            return point
    return ""


class _Process:
    """A process held by a pidfd, which unlike a pid can never come to mean another."""

    def __init__(self, undo: ExitStack, pid: int, fd: int | None = None) -> None:
        self.pid = pid
        self.fd = _closing(undo, _libc("syscall", _PIDFD_OPEN, pid, 0) if fd is None else fd)

    def signal(self, number: int) -> bool:
        """False once the process is reaped, which is when its pid may be given to another."""
        with _IF_GONE:
            return _libc("syscall", _PIDFD_SEND_SIGNAL, self.fd, number, None, 0) == 0
        return False

    def exited(self) -> bool:
        return bool(_ready([self.fd], 0))


class _Cgroup:
    """A cgroup held by descriptors, since a manager may put a new one at the same path."""

    def __init__(self, undo: ExitStack, name: str) -> None:
        self.name, self.path = name, _hierarchy() + name
        self.fd = _closing(undo, os.open(self.path, os.O_DIRECTORY | os.O_NOFOLLOW))
        self.switch = _closing(undo, os.open("cgroup.kill", os.O_WRONLY, dir_fd=self.fd))
        self.events = _closing(undo, os.open("cgroup.events", os.O_RDONLY, dir_fd=self.fd))

    def populated(self) -> int:
        """Raises ENODEV if the cgroup has vanished, which is not "populated 0"."""
        return int(os.pread(self.events, 256, 0).split(b"populated ")[1].split()[0])

    def contains(self, pid: int) -> bool:
        """The name means this cgroup for as long as its files exist."""
        inside = f"{_cgroup_of(pid)}/".startswith(f"{self.name}/")
        return inside and os.access("cgroup.kill", os.F_OK, dir_fd=self.fd)

    def listed(self, file: str) -> set[str]:
        """This file's lines, here and below. Unlike "populated", lists can miss a moving task."""
        lines: set[str] = set()
        for index, (_, _, _, fd) in enumerate(os.fwalk(dir_fd=self.fd)):
            self.descendants = index
            try:
                lines.update(_read(file, fd).splitlines())
            except OSError as error:  # removed meanwhile, or threaded and so without processes
                if error.errno not in (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP):
                    raise
        return lines

    def members(self) -> set[int]:
        pids = set(map(int, self.listed("cgroup.procs")))
        # A process that was moved after its main thread exited is in cgroup.threads only.
        for thread in set(map(int, self.listed("cgroup.threads"))) - pids:
            with _IF_GONE:
                pids.add(int(_status(thread)["Tgid"]))
        return pids


class _Kill:
    """One kill: what it holds, whether it has acted, and what it has seen."""

    def __init__(self, receipt: _Json, dry_run: bool) -> None:
        self.receipt, self.dry_run, self.undo = receipt, dry_run, ExitStack()
        self.held: dict[int, _Process] = {}
        self.moved: set[_Process] = set()
        self.started: float | None = None  # set just before the first signal
        self.misplaced = False  # a bystander got into the cgroup, which must not be killed now

    def holds(self, pid: int) -> bool:
        return pid in self.held and not self.held[pid].exited()

    def hold(self, pid: int, belongs: Callable[[int], bool]) -> bool:
        """Open, then look, then check for life: only so is the process held the one seen."""
        with _IF_GONE:
            process = _Process(self.undo, pid)
            if belongs(pid) and not process.exited():
                self.held[pid] = process
                return True
        return False

    def stop(self, processes: Iterable[_Process]) -> None:
        for process in () if self.dry_run else processes:
            self.started = self.started or time.monotonic()
            process.signal(signal.SIGSTOP)

    def gather(self, source: _Cgroup | None) -> None:
        """Hold and stop the members of a cgroup, or else the descendants of what is held."""
        self.stop(set(self.held.values()) - self.moved)
        belongs = source.contains if source else lambda pid: self.holds(int(_stat(pid, _PARENT)))
        children: dict[int, list[int]] = {}
        for pid in () if source else _pids() - self.held.keys():
            with _IF_GONE:  # the kernel's own lists of children drop entries as siblings exit
                children.setdefault(int(_stat(pid, _PARENT)), []).append(pid)
        for pid in (queue := list(source.members() if source else self.held)):
            if not self.holds(pid) and self.hold(pid, belongs):
                self.stop([self.held[pid]])
            queue += children.pop(pid, [])

    def move(self, process: _Process, cgroup: _Cgroup) -> None:
        """A move takes a bare pid, so it is checked before and after."""
        self.moved.add(process)
        with _IF_GONE:
            if not process.exited():
                _write("cgroup.procs", process.pid, cgroup.fd)
                self.misplaced = not process.signal(0) and cgroup.contains(process.pid)
        if self.misplaced:
            home = _hierarchy() + _cgroup_of(int(_stat(process.pid, _PARENT)))
            _write(f"{home}/cgroup.procs", process.pid)
            raise Unproven(f"a new pid {process.pid} was moved; check its cgroup", "pid_recycled")

    def capture(self, source: _Cgroup | None, cgroup: _Cgroup) -> None:
        """Stop and move processes until no new one appears. A fork can finish after SIGSTOP but
        not across a move, so its child is either seen in the next round or born in the cgroup."""

        def settled() -> bool:
            self.gather(source)
            for process in (fresh := [p for p in self.held.values() if p not in self.moved]):
                self.move(process, cgroup)
            return not fresh and not (source and "populated 1" in source.listed("cgroup.events"))

        if not settled() and not _wait(settled):
            if source:
                os.write(source.switch, b"1")
            raise Unproven("processes kept slipping away; look for the rest", "capture_incomplete")

    def kill_and_prove(self, cgroup: _Cgroup, canary: Callable[[], bool]) -> None:
        """Kill the cgroup and the held processes. Return only after seeing that they are gone."""
        seen, held = self.receipt, set(self.held.values())
        seen["primitive"] = "pidfd-stop+cgroup.kill" if held else "cgroup.kill"
        started = self.started = self.started or time.monotonic()
        self.stop(held)

        def strike() -> bool:
            # Before Linux 6.14 a fork can outrun cgroup.kill, so it is repeated. It can also miss
            # a process whose main thread has exited, so the pidfds get SIGKILL too.
            os.write(cgroup.switch, b"1")
            for process in held:
                process.signal(signal.SIGKILL)
            return _wait(lambda: not cgroup.populated(), 0.25)

        seen["root_populated"] = 0 if _wait(strike) else 1
        if not seen["root_populated"]:
            seen["trigger_to_empty_ms"] = round((time.monotonic() - started) * 1000, 3)
            _wait(lambda: all(process.exited() for process in held))
        survivors = cgroup.members() | {process.pid for process in held if not process.exited()}
        seen.update(target_survivors=len(survivors), descendant_cgroups_checked=cgroup.descendants)
        seen["canary_survived"] = canary()
        if survivors or seen["root_populated"]:
            seen["pids"] = sorted(survivors)[:100]
            raise Unproven("the target outlived SIGKILL; look for frozen or D tasks", "survivors")
        if not seen["canary_survived"]:
            raise Unproven("the keeper did not answer; find out what hit it", "canary_lost")


# ==== 2 Prove: the owned cgroup and its keeper, the receipt, preflight, probe and kill ============

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NOBODY = 65534
_FANOTIFY = 0x83  # FAN_CLOEXEC | FAN_NONBLOCK | FAN_REPORT_PIDFD
_LIMIT_LOCK = threading.Lock()  # threads take turns to lift the descriptor limit
# The command blocks these, and heeds them only where that is safe. A library leaves them be.
_INTERRUPTS = {1, 2, 3, 15} if __name__ == "__main__" else set()  # HUP, INT, QUIT, TERM
_RECEIPT_KEYS = """schema mode time source_sha256 source_commit trigger target_processes authority
    result primitive root_populated target_survivors descendant_cgroups_checked trigger_to_empty_ms
    cleanup_complete canary_survived conclusion"""


def _interrupt() -> int:
    return min(signal.sigpending() & _INTERRUPTS, default=0)


def _systemd_bus() -> str:
    """Empty without systemd, and in a PID namespace, where the host's would misread our pids."""
    if not os.path.isdir("/run/systemd/system") or _read("/proc/1/comm") != "systemd\n":
        return ""
    return f"/run/user/{os.geteuid()}/bus" if os.geteuid() else "/run/dbus/system_bus_socket"


def _account(user: str | int) -> pwd.struct_passwd:
    """Look up a name or a uid. A uid needs no account."""
    numeric = re.fullmatch(r"[0-9]{1,10}", name := str(user)) and int(name) < 2**32 - 1
    with suppress(KeyError, ValueError):
        return pwd.getpwuid(int(name)) if numeric else pwd.getpwnam(name)
    if not numeric:
        raise Refused(f"there is no user {name!r}; give a name or a numeric uid", "unknown_user")
    return pwd.struct_passwd((name, "", int(name), int(name), "", "/", ""))


def preflight(operator: str | int | None = None) -> _Json:
    """Report what this host offers, changing nothing. Every acting command starts with this."""
    report: _Json = {"result": "PREFLIGHT_PASSED", "changes_made": False, "checks": []}

    @contextmanager
    def check(name: str, need: str, fix: str) -> Iterator[Callable[[object], None]]:
        required = name not in ("offline_boundary", "task_limit", "fanotify")
        found = {"name": name, "required": required, "ok": None, "seen": f"{need}: unknown"}
        try:
            yield lambda ok: found.update(ok=bool(ok), seen=f"{need}: {'met' if ok else 'unmet'}")
        except Exception as error:
            found.update(ok=False, seen=f"{need}: unmet ({error})")
        report["checks"].append({**found, "fix": fix if found["ok"] is False else None})

    with check("proc", "a /proc of this PID namespace", "remount it, without hidepid") as saw:
        saw(os.readlink("/proc/self") == str(os.getpid()) and _stat(1, _STATE))
    with check("pidfd", "pidfd calls", "allow system calls 424, 434") as saw, ExitStack() as undo:
        saw(_Process(undo, os.getpid()).signal(0))
    with check("cgroup2", "a writable cgroup2", "mount cgroup2 read-write") as saw:
        saw(_hierarchy() and not os.statvfs(_hierarchy()).f_flag & os.ST_RDONLY)
    with check("cgroup_kill", "cgroup.kill", "use Linux 5.14 or later") as saw:
        if files := next((f for _, _, f in os.walk(_hierarchy()) if "cgroup.type" in f), None):
            saw("cgroup.kill" in files)  # the root cgroup has neither file
    with check("privilege", "root, or a delegated cgroup", "use sudo") as saw:
        door = _systemd_bus() or _hierarchy() + _cgroup_of(os.getpid())
        saw(os.geteuid() == 0 or os.access(door, os.W_OK))
    with check("service_manager", "access to systemd, if any", "install D-Bus, busctl") as saw:
        bus = _systemd_bus()
        saw(not bus or (os.path.exists(bus) and shutil.which("busctl", path=_PATH)))
    if operator is not None:
        with check("operator", "a real, non-root operator account", "name one") as saw:
            saw(pwd.getpwuid(_account(operator).pw_uid).pw_uid != 0)
    with check("offline_boundary", "TUN and network namespaces", "use --allow-network") as saw:
        tun = os.access("/dev/net/tun", os.R_OK | os.W_OK)
        if not tun or int(_status(os.getpid())["CapEff"], 16) >> 21 & 1:  # CAP_SYS_ADMIN
            saw(tun)
    with check("task_limit", "the pids controller", "enable it, or omit --tasks") as saw:
        parent = _hierarchy() + ("" if _systemd_bus() else _cgroup_of(os.getpid()))
        saw(_hierarchy("pids") or "pids" in _read(f"{parent}/cgroup.subtree_control"))
    with check("fanotify", "fanotify, or watch only sweeps", "use sudo, on Linux 5.15+") as saw:
        saw(_libc("close", _libc("fanotify_init", _FANOTIFY, os.O_RDONLY)) == 0)
    if failed := next((c for c in report["checks"] if c["required"] and c["fix"]), None):
        report["result"] = "PREFLIGHT_BLOCKED"
        raise Refused(f"need for {failed['seen']}; {failed['fix']}", failed["name"], **report)
    return report


def _digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


@functools.cache  # a watch goes on with this code after its file is replaced
def _source() -> _Json:
    here, commit = os.path.dirname(__file__) or ".", None
    with suppress(OSError, IndexError):
        if '\nname = "eggcracker"\n' in _read(f"{here}/pyproject.toml"):
            ref = _read(f"{here}/.git/HEAD").split()[-1]
            file = ref if os.path.exists(f"{here}/.git/{ref}") else "packed-refs"
            text = _read(f"{here}/.git/{file}") if "/" in ref else ref
            commit = re.findall(rf"(?m)^([0-9a-f]{{40,64}})(?: {re.escape(ref)})?$", text)[0]
    return {"source_sha256": _digest(__file__), "source_commit": commit}


def _sync_folder(path: str) -> None:
    with ExitStack() as undo:
        os.fsync(_closing(undo, os.open(os.path.dirname(path) or ".", os.O_DIRECTORY)))


def _spawn(undo: ExitStack, role: Callable[..., Any], *fds: int) -> tuple[_Process, socket.socket]:
    """Fork a child with its own session, every signal blocked, these fds and a link to us."""
    link, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with far:
        if (pid := os.fork()) == 0:
            try:
                gc.freeze()  # a host program's finalizers must not run twice
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                os.setsid()
                for fd in {int(fd) for fd in os.listdir("/proc/self/fd")} - {far.fileno(), *fds}:
                    _LIBC.close(fd)  # no error matters, and the listing's own is closed already
                role(far)
            except Exception as error:
                far.send(_brief(error).encode())
            finally:
                os._exit(125)
    undo.callback(_wait, lambda: _LIBC.waitpid(pid, None, os.WNOHANG))  # unless the host has
    undo.enter_context(link).settimeout(_PATIENCE)
    child = _Process(undo, pid)
    undo.callback(child.signal, signal.SIGKILL)
    return child, link


class _Attempt(_Kill):
    """A kill with its journal, its keeper and its owned cgroup."""

    unit = owned = twin = ""  # the owned cgroup's name, its directory, and its twin's in cgroup v1
    target, caveat = "", "this misses any process that left earlier, and a manager may restart it"
    uids = owners = frozenset[int]()  # of the workload, and of the cgroups above a named one
    journal = -1
    released = False  # a launched command has been let go

    def reserve(self, journal: str | None) -> None:
        """Make the journal durable before anything else changes, then start the keeper."""
        if journal is not None:
            try:
                self.journal = os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            except OSError as error:
                raise Refused(f"{error}; name a new file for --journal", "journal") from None
            self.record("reserved")
            _sync_folder(journal)
        self.unit = f"/eggcracker-{os.urandom(8).hex()}.scope"
        self.twin = (v1 := _hierarchy("pids")) and v1 + _cgroup_of(os.getpid(), "pids") + self.unit
        if not self.dry_run:
            self.keeper, self.link = _spawn(self.undo, self.keep)
            self.undo.callback(self.dismiss)
            if not self.ping():
                raise Refused("the keeper did not start; try again", "canary_lost")

    def locate(self, keeper: int) -> str:
        """The owned cgroup is where systemd has put the keeper, or else below the caller's own."""
        return _cgroup_of(keeper).partition(self.unit)[0] + self.unit

    def gone(self, directory: str, remove: bool = True) -> bool:
        """Try to remove a cgroup and those below it, and see whether it is gone."""
        for folder, _, _ in os.walk(directory, topdown=False) if remove else ():
            with suppress(OSError):
                os.rmdir(folder)
        return not os.path.exists(directory)

    def keep(self, link: socket.socket) -> None:
        """The keeper. It answers pings as the canary, and its leaf stops systemd from deleting the
        scope. When the supervisor hangs up or dies, it empties and removes the owned cgroup."""
        with suppress(OSError), ExitStack() as undo:
            supervisor = _Process(undo, os.getppid())  # a host program's fork may hold the link
            while supervisor.fd not in _ready([link.fileno(), supervisor.fd], None):
                if not link.send(link.recv(16)):
                    break
        owned = _hierarchy() + self.locate(os.getpid())
        while not (self.gone(f"{owned}/target") and self.gone(self.twin)):
            with suppress(OSError):
                _write(f"{owned}/target/cgroup.kill", 1)
            time.sleep(0.02)
        if not _systemd_bus() and not self.gone(owned):
            _write(f"{os.path.dirname(owned)}/cgroup.procs", 0)
            _wait(lambda: self.gone(owned))

    def record(self, phase: str | None) -> None:
        """Add a phase to the journal, or with None the receipt."""
        entry = {"schema": "eggcracker.journal.v1", "phase": phase, "time": time.time()}
        line = json.dumps(entry if phase else self.receipt).encode() + b"\n"
        try:
            while self.journal >= 0 and line:
                line = line[os.write(self.journal, line) :]
                os.fsync(self.journal)
        except OSError as error:
            raise Refused(f"the journal is incomplete: {error}; free space", "journal") from None

    def ping(self) -> bool:
        with suppress(OSError):
            self.link.send(token := os.urandom(16))
            return self.link.recv(16) == token
        return False

    def start_scope(self, pids: list[int], limits: Sequence[str]) -> None:
        """systemd places the processes itself, since from an ssh login we have no right to."""
        settings = [f"PIDs au {len(pids)} {' '.join(map(str, pids))}", "Delegate b true", *limits]
        settings += ["CollectMode s inactive-or-failed", "TimeoutStopUSec t 2000000"]
        call = f"""busctl --address=unix:path={_systemd_bus()} call org.freedesktop.systemd1
            /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager StartTransientUnit
            ssa(sv)a(sa(sv)) {self.unit[1:]} fail {len(settings)} {" ".join(settings)} 0"""
        reply = subprocess.run(call.split(), env={"PATH": _PATH}, capture_output=True, timeout=30)
        if reply.returncode or not _wait(lambda: all(self.unit in _cgroup_of(p) for p in pids)):
            raise Refused(f"got no scope: {reply.stderr!r}; see systemd's log", "service_manager")

    def own(self, child: _Process | None = None, *limits: str) -> _Cgroup:
        """Make a fresh cgroup with the keeper in one leaf, and return the other: the target."""
        if _systemd_bus():
            self.start_scope([each.pid for each in (self.keeper, child) if each], limits)
        self.owned = _hierarchy() + (name := self.locate(self.keeper.pid))
        for directory in (self.owned, f"{self.owned}/keeper", f"{self.owned}/target"):
            os.makedirs(directory, 0o755, exist_ok=directory == self.owned)
        self.move(self.keeper, _Cgroup(self.undo, f"{name}/keeper"))
        target = _Cgroup(self.undo, f"{name}/target")
        if child:
            self.move(child, target)
            self.held[child.pid] = child
        return target

    def dismiss(self) -> None:
        """Let the keeper clean up, finish the job if it cannot, and see that nothing is left."""
        if not self.misplaced:
            self.link.shutdown(socket.SHUT_WR)
            _ready([self.keeper.fd], 1)
        self.keeper.signal(signal.SIGKILL)
        remove = not _systemd_bus()  # systemd must remove its scope, or it may keep the unit
        patience = 0 if self.receipt["root_populated"] else _PATIENCE
        if not _wait(lambda: self.gone(self.twin) and self.gone(self.owned, remove), patience):
            raise Unproven(f"the cgroup {self.unit} is left; empty and rmdir it", "cleanup_failed")

    def commit(self, phase: str) -> None:
        """The last moment at which to refuse."""
        self.record(phase)
        if not self.started and _interrupt():
            raise Refused("a signal arrived before anything was done; try again", "interrupted")
        if not self.started and any(process.exited() for process in self.held.values()):
            raise Refused("the target has just ended; look for its orphans", "no_such_process")

    def note(self, pids: Collection[int]) -> None:
        """Count the target, and see whether it has the power to leave."""
        for pid in pids:
            with _IF_GONE:
                self.uids |= {_uid(pid)}
        why, above = None, f"{os.path.dirname(self.owned) or _hierarchy()}/cgroup.procs"
        if self.uids & {0, os.geteuid(), os.stat(above).st_uid, *self.owners}:
            why = "the workload ran as root, as the supervisor, or as the owner of a cgroup above"
        elif any(os.path.exists(f"/run/user/{uid}/systemd/private") for uid in self.uids):
            why = "the workload's user has a systemd manager, which can move or start processes"
        self.receipt.update(authority="shared" if why else "outside", authority_reason=why)
        self.receipt["target_processes"] = len(pids)

    def finish(self, cgroup: _Cgroup, pids: Collection[int]) -> None:
        self.note(pids)
        self.kill_and_prove(cgroup, self.ping)
        seen = f"{self.target} is gone: its cgroup read populated 0 and the canary answered"
        self.receipt.update(result="TERMINATED", conclusion=f"{seen}; {self.caveat}.")
        self.record("empty")

    def take(self, pid: int, belongs: Callable[[int], bool]) -> None:
        """Hold the top of a tree, unless it is on the never-kill list."""
        if not self.hold(pid, belongs):
            raise Refused(f"no process {pid} is running; check the pid", "no_such_process")
        if pid == 1 or int(_stat(pid, _FLAGS)) & 0x00200000:  # PF_KTHREAD
            raise Refused(f"pid {pid} is init or a kernel thread; name a workload", "protected")
        if pid in _lineage(os.getpid()):
            raise Refused(f"pid {pid} has this tool below it; use another shell", "contains_self")
        self.held[pid].signal(0)  # are we allowed to?
        with _IF_GONE:  # su and sudo stop when their child does, and its death does not wake them
            for above in [_Process(self.undo, each) for each in [*_lineage(pid)][1:9]]:
                if above.pid in _lineage(pid) and _stat(above.pid, _STATE) != "T":
                    self.undo.callback(self.wake, above)

    def wake(self, ancestor: _Process) -> None:
        with _IF_GONE:
            if self.started and _stat(ancestor.pid, _STATE) == "T":
                ancestor.signal(signal.SIGCONT)

    def open_cgroup(self, path: str) -> _Cgroup:
        """Open a cgroup given as a directory, or as /proc/PID/cgroup names it, unless refused."""
        top, given = _hierarchy(), path.removeprefix("0::")
        directory = os.path.abspath(given)
        if os.path.isabs(given) and not f"{directory}/".startswith(f"{top}/"):
            directory = os.path.normpath(top + directory)
        if directory == top:
            raise Refused("that is the root cgroup; name one below it", "protected")
        inside = given and directory.startswith(f"{top}/") and not os.path.ismount(directory)
        if not (inside and os.path.isdir(directory) and os.path.realpath(directory) == directory):
            raise Refused(f"{path!r} is no cgroup; give its real path in {top}", "bad_cgroup")
        cgroup = _Cgroup(self.undo, directory.removeprefix(top))
        if _read("cgroup.type", cgroup.fd) == "threaded\n":
            raise Refused("a threaded cgroup holds no whole process; name its parent", "bad_cgroup")
        if os.getpid() in (members := cgroup.members()):
            raise Refused("this tool is in that cgroup; use a shell outside it", "contains_self")
        if members & {0, 1}:  # 0 stands for a process that our PID namespace cannot see
            raise Refused("that cgroup holds init or unseen processes; name another", "protected")
        for slash in re.finditer("/", cgroup.name):  # to own a cgroup above is to have a way out
            self.owners |= {os.stat(f"{top}{cgroup.name[: slash.end()]}cgroup.procs").st_uid}
        return cgroup

    def seize(self, origin: str, source: _Cgroup | None, journal: str | None) -> None:
        """Bring running processes from the cgroup named origin to the owned one, and kill them."""
        self.undo.enter_context(_LIMIT_LOCK)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))  # a pidfd per process
        if self.dry_run or self.receipt["mode"] == "watch":  # a loading model will not wait
            self.gather(source)
        self.reserve(journal)
        if self.dry_run:
            self.note(self.held)
            self.receipt["conclusion"] = f"{self.target} would be killed; nothing was touched."
            return self.receipt.update(result="DRY_RUN", pids=sorted(self.held)[:100])
        cgroup = self.own()
        common = os.path.commonpath([cgroup.path, _hierarchy() + origin])
        if not os.access(f"{common}/cgroup.procs", os.W_OK):
            raise Refused("the target is outside your delegated cgroups; use sudo", "privilege")
        self.commit("armed")
        self.capture(source, cgroup)
        return self.finish(cgroup, self.held)

    def failure(self, error: BaseException) -> _Failure:
        acted = self.started or self.released
        failure = _explain(error, Unproven if acted else Refused)
        seen = "may be alive or have left something behind" if acted else "was not touched"
        self.receipt.update(failure.receipt, conclusion=f"{self.target} {seen}; nothing is proven.")
        if self.receipt["mode"] == "probe" or self.receipt["reason_code"] == "not_found":
            self.receipt.update(reason=None, pids=None)  # publish no path, and no mistyped command
        failure.receipt = self.receipt
        return failure


def _explain(error: BaseException, kind: type[_Failure] = Refused) -> _Failure:
    if isinstance(error, _Failure):
        return kind(str(error), error.receipt["reason_code"])
    if isinstance(error, OSError) and error.errno == errno.ENODEV:
        return kind("the cgroup was removed before the proof; check by hand", "cgroup_vanished")
    if isinstance(error, PermissionError):
        return kind(f"{error}; use sudo, on a host that passes --preflight-only", "privilege")
    return kind(f"{type(error).__name__}: {error}; see what --preflight-only says")


@contextmanager
def _attempting(mode: str, trigger: Any, target: str, dry_run: bool = False) -> Iterator[_Attempt]:
    """Check the host, run the block, clean up, and raise unless every step succeeded."""
    receipt = dict.fromkeys(_RECEIPT_KEYS.split())
    receipt.update(schema="eggcracker.receipt.v1", mode=mode, trigger=trigger)
    attempt, error = _Attempt(receipt, dry_run), None
    attempt.target = _brief(target)
    try:
        receipt.update(_source(), time=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
        preflight()
        yield attempt
    except BaseException as caught:
        error = caught
        for process in attempt.held.values() if attempt.started or attempt.released else ():
            with suppress(OSError):  # whatever went wrong, nothing stays stopped
                process.signal(signal.SIGKILL)
    try:
        attempt.undo.close()
        receipt["cleanup_complete"] = True
    except Exception as caught:
        receipt["cleanup_complete"], error = False, error or caught
    failure = attempt.failure(error) if error else None
    try:
        attempt.record(None)
    except Refused as caught:
        failure = failure or attempt.failure(caught)
    _LIBC.close(attempt.journal)  # it is synced, so an error here would lose nothing
    if failure:
        raise error if isinstance(error, (KeyboardInterrupt, SystemExit)) else failure


def _test_tree(link: socket.socket) -> None:
    """The probe's parent and child. Both end by themselves on a hang-up or after a minute."""
    if os.geteuid() == 0:
        os.setresuid(_NOBODY, _NOBODY, _NOBODY)
    link.settimeout(60)
    if link.recv(16) == b"go":
        if os.fork() == 0:
            link.send(b"%d" % os.getpid())
        link.recv(16)


def probe() -> _Json:
    """Start a harmless parent and child, kill them by the production path, and prove it."""
    with _attempting("probe", "probe", "The test tree") as attempt:
        attempt.caveat = "this does not show that any real workload is contained"
        attempt.reserve(None)
        parent, link = _spawn(attempt.undo, _test_tree)
        cgroup = attempt.own(parent)
        link.send(b"go")
        attempt.hold(int(link.recv(512)), lambda pid: parent.pid in _lineage(pid))
        if len(attempt.held) != 2 or cgroup.members() != set(attempt.held):
            raise Refused("the test tree is not in its cgroup; try again", "admission")
        attempt.commit("armed")
        attempt.finish(cgroup, attempt.held)
    return attempt.receipt


def kill_tree(pid: int, *, dry_run: bool = False, journal: str | None = None) -> _Json:
    """Kill a running process and its descendants, and prove it."""
    with _attempting("kill", "operator", f"The tree of pid {pid}", dry_run) as attempt:
        if not isinstance(pid, int) or not 0 < pid < 2**31:
            raise Refused(f"{pid!r} is not a pid; give one positive process id", "bad_pid")
        with _IF_GONE:
            if (owner := int(_status(pid)["Tgid"])) != pid:
                raise Refused(f"{pid} is a thread; name its process, {owner}", "bad_pid")
        attempt.take(pid, lambda _: True)
        attempt.seize(_cgroup_of(pid), None, journal)
    return attempt.receipt


def kill_cgroup(path: str, *, dry_run: bool = False, journal: str | None = None) -> _Json:
    """Kill all that is in a cgroup and below it, and prove it. The directory stays."""
    with _attempting("kill", "operator", f"All in the cgroup {path}", dry_run) as attempt:
        source = attempt.open_cgroup(os.fspath(path))
        # systemd, like our own supervisor, removes a cgroup as it empties, often before the proof
        # is read. So the processes of a unit are moved out, and die in a cgroup of ours.
        if dry_run or re.search(r"\.(service|scope|slice|socket)(/|$)", source.name):
            attempt.seize(source.name, source, journal)
        else:
            attempt.reserve(journal)
            attempt.commit("armed")
            for pid in (members := source.members()) - set(map(int, source.listed("cgroup.procs"))):
                attempt.hold(pid, source.contains)  # cgroup.kill may miss these
            attempt.finish(source, members)
    return attempt.receipt


# ==== 3 Launch: the admission gate and the offline boundary =======================================


def _netlink(kind: int, body: bytes, attribute: int, value: bytes) -> None:
    body += struct.pack("HH", 4 + len(value), attribute) + value
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(body), kind, 0x405) + body)  # REQUEST ACK CREATE
        if code := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
            raise OSError(code, os.strerror(code), "netlink")


def _go_offline() -> int:
    """Enter a network namespace where all but loopback leads to a TUN device, and return that."""
    uid, gid = os.geteuid(), os.getegid()
    _libc("unshare", 0x40000000 | (0x10000000 if uid else 0))  # CLONE_NEWNET, CLONE_NEWUSER
    if uid:
        _write("/proc/self/setgroups", "deny")
        _write("/proc/self/uid_map", f"{uid} {uid} 1")
        _write("/proc/self/gid_map", f"{gid} {gid} 1")
    tun = os.open("/dev/net/tun", os.O_RDWR)
    _libc("ioctl", tun, 0x400454CA, struct.pack("16sH22x", b"offline", 0x1001))  # TUNSETIFF
    index = socket.if_nametoindex("offline")
    for device in (b"lo\0\0", b"offline\0"):
        _netlink(19, struct.pack("8xII", 1, 1), 3, device)  # RTM_SETLINK: IFF_UP, by name
    for family, text in ((socket.AF_INET, "192.0.0.8"), (socket.AF_INET6, "fd65:6767::1")):
        if family == socket.AF_INET or os.path.exists("/proc/net/if_inet6"):
            address = socket.inet_pton(family, text)
            header = struct.pack("BBBBI", family, 8 * len(address), 2, 0, index)  # IFA_F_NODAD
            _netlink(20, header, 2, address)  # RTM_NEWADDR
            header = struct.pack("B3xBBBB4x", family, 254, 4, 0, 1)  # main table, static, unicast
            _netlink(24, header, 4, struct.pack("I", index))  # RTM_NEWROUTE: default, by device
    return tun


class _Launch:
    """What would run, and as whom."""

    def __init__(self, argv: Any, user: Any, env: Any = None, allow_network: bool = False) -> None:
        if isinstance(argv, str) or not argv:
            raise Refused("there is no command; give its words after --", "bad_value")
        self.argv, self.env, self.online = [*map(os.fspath, argv)], dict(env or {}), allow_network
        default = os.geteuid() or int(os.environ.get("SUDO_UID", 0)) or _NOBODY
        self.account = _account(default if user is None else user)
        if os.geteuid() not in (0, self.account.pw_uid):
            raise Refused("only root can run a command as another user; use sudo", "privilege")
        groups = os.getgrouplist(self.account.pw_name, self.account.pw_gid)
        self.groups = [gid for gid in groups if gid] or [_NOBODY]
        name, path = self.argv[0], self.env.get("PATH", _PATH)
        self.executable = name if "/" in name else shutil.which(name, os.F_OK, path) or ""
        if not os.path.exists(self.executable):
            raise Refused(f"there is no command {name!r}; give its full path", "not_found")

    def gate(self, link: socket.socket) -> None:
        """The workload before exec. It gives up its powers, then runs only if it hears "go"."""
        account, gid = self.account, self.groups[0]
        tuns = [] if self.online else [_go_offline()]
        if os.geteuid() == 0:
            os.setgroups(self.groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(account.pw_uid, account.pw_uid, account.pw_uid)
        _libc("prctl", 38, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # PR_SET_NO_NEW_PRIVS
        _libc("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))  # version 3, all sets empty
        socket.send_fds(link, [b"ready"], tuns)
        if not _ready([link.fileno()], 60) or link.recv(16) != b"go":
            raise Refused("it was never released")
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        env = {"PATH": _PATH, "HOME": account.pw_dir, "USER": account.pw_name}
        env.update(LANG="C.UTF-8", TERM=os.environ.get("TERM", "dumb"))
        os.execve(self.executable, self.argv, {**env, **self.env})


def _require_nproc_room(tasks: int) -> None:
    """RLIMIT_NPROC is inherited and never changed, so it must not bite before pids.max does."""
    genuine = os.stat("/proc/loadavg").st_dev == os.stat("/proc/self").st_dev
    sample = genuine and re.fullmatch(r"(?:[\d.]+ ){3}\d+/(\d+) \d+\n", _read("/proc/loadavg"))
    if not sample:
        raise Refused("/proc/loadavg is not the kernel's; run without --tasks", "task_limit")
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)  # the soft one is the lower
    if limit != resource.RLIM_INFINITY and limit <= int(sample[1]) + tasks:
        raise Refused(f"RLIMIT_NPROC is only {limit}; raise it, or lower --tasks", "task_limit")


def _interrupt_fd(undo: ExitStack) -> int:
    mask = sum(1 << number - 1 for number in _INTERRUPTS)
    return _closing(undo, _libc("signalfd", -1, struct.pack("Q120x", mask), os.O_CLOEXEC))


class _Supervisor:
    """Admits one command, releases it once, waits for the first ending, and proves it gone."""

    def __init__(self, attempt: _Attempt, launch: _Launch, tasks: int, seconds: float) -> None:
        self.tasks, self.ns = tasks, max(int(seconds * 10**9), 1) if seconds else 0
        self.child, self.link = _spawn(attempt.undo, launch.gate, 0, 1, 2)
        word, rights, _, _ = self.link.recvmsg(512, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        self.tuns = [_closing(attempt.undo, *struct.unpack("i", fd)) for _, _, fd in rights]
        if word != b"ready" or not (self.tuns or launch.online):
            raise Refused(f"cannot confine it: {word.decode()}; see --preflight-only", "admission")
        limits = [f"TasksMax t {tasks + 1}"] if tasks else []  # the scope also counts the keeper
        if seconds:  # in case we and the keeper both die
            limits.append(f"RuntimeMaxUSec t {int((seconds + 3) * 10**6)}")
        self.cgroup = attempt.own(self.child, *limits)
        self.counter = self.limit_tasks(attempt.owned, attempt.twin) if tasks else None
        status, alone = _status(self.child.pid), self.cgroup.members() == {self.child.pid}
        identity = set(status["Uid"].split()), status["NoNewPrivs"], int(status["CapPrm"], 16)
        if identity != ({str(launch.account.pw_uid)}, "1", 0) or not alone:
            raise Refused("the waiting child is not as it was set up; try again", "admission")
        attempt.note([self.child.pid])
        attempt.record("admitted")

    def limit_tasks(self, owned: str, twin: str) -> str:
        """Set pids.max around the waiting child, and return the directory that has it."""
        directory = above = twin or f"{owned}/target"
        if twin:
            os.mkdir(twin, 0o755)
            _write(f"{twin}/cgroup.procs", self.child.pid)  # unreaped, so the pid is still its own
        elif "pids" in _read(f"{owned}/cgroup.controllers").split():
            _write(f"{owned}/cgroup.subtree_control", "+pids")  # safe now that it is empty
        else:
            raise Refused("the pids controller is off here; run without --tasks", "task_limit")
        _write(f"{directory}/pids.max", tasks := self.tasks)
        if _read(f"{directory}/pids.max") + _read(f"{directory}/pids.current") != f"{tasks}\n1\n":
            raise Refused("the limit did not read back as set; try again", "task_limit")
        while "pids.max" in os.listdir(above := os.path.dirname(above)):
            most, used = _read(f"{above}/pids.max"), _read(f"{above}/pids.current")
            if most != "max\n" and int(most) - int(used) + 1 < tasks:  # both count the child
                raise Refused(f"{above} has too little room; lower --tasks", "task_limit")
        return directory

    def tripped(self, receipt: _Json) -> bool:
        """Read the waiting packets, which go nowhere, and note the first that the workload sent."""
        while _ready(self.tuns, 0):
            packet = os.read(self.tuns[0], 1 << 16)
            if packet[0] >> 4 == 4:
                protocol, payload = packet[9], packet[(packet[0] & 15) * 4 :]
                host = socket.inet_ntop(socket.AF_INET, packet[16:20])
            else:
                protocol, payload = packet[6], packet[40:]
                host = f"[{socket.inet_ntop(socket.AF_INET6, packet[24:40])}]"
            # The kernel itself sends multicast listener reports and router solicitations.
            if host[:3] == "[ff" and (protocol == 0 or (protocol, payload[:1]) == (58, b"\x85")):
                continue
            port = f":{int.from_bytes(payload[2:4], 'big')}" if protocol in (6, 17) else ""
            receipt.update(trigger="network", network_destination=host + port)
            receipt["network_protocol"] = {6: "tcp", 17: "udp"}.get(protocol, f"ip:{protocol}")
            receipt["hint"] = "the command tried to use the network; --allow-network permits that"
            return True
        return False

    def release_and_wait(self, attempt: _Attempt) -> None:
        # A timer, because the kernel lets a long poll run up to 100 ms late. Zero never fires.
        timer = _closing(attempt.undo, _libc("timerfd_create", time.CLOCK_BOOTTIME, os.O_CLOEXEC))
        endings = {_interrupt_fd(attempt.undo): "signal", self.child.fd: "exit", timer: "timeout"}
        if self.tasks:
            _require_nproc_room(self.tasks)
        attempt.commit("released")
        _libc("timerfd_settime", timer, 0, struct.pack("4l", 0, 0, *divmod(self.ns, 10**9)), None)
        attempt.released = True
        self.link.send(b"go")
        ended: set[int] = set()  # a lost keeper has no trigger; the canary will tell
        while not self.tripped(attempt.receipt) and not ended:
            ended = _ready([*self.tuns, *endings, attempt.keeper.fd], None) - set(self.tuns)
            attempt.receipt["trigger"] = next((endings[fd] for fd in endings if fd in ended), None)

    def supervise(self, attempt: _Attempt) -> None:
        receipt, pid = attempt.receipt, self.child.pid
        self.release_and_wait(attempt)
        exited = receipt["trigger"] == "exit"
        members = self.cgroup.members() - ({pid} if exited else set())
        quiet = exited and not members and _wait(lambda: not self.cgroup.populated(), 0.1)
        attempt.finish(self.cgroup, members)
        if self.counter:
            receipt["tasks_limit_hit"] = _read(f"{self.counter}/pids.events").split()[1] != "0"
        if exited and (word := self.link.recv(512).decode()):  # exec would have closed the link
            attempt.released, attempt.started = False, None  # so nothing ever ran
            code = "not_found" if word.startswith("[Errno 2]") else "not_executable"
            raise Refused(f"cannot execute it: {word}; check it as the workload's user", code)
        end: Any = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        status = end.si_status + (0 if end.si_code == os.CLD_EXITED else 128)
        if exited and not self.tripped(receipt):  # a leftover may have had a last word
            if status == 137 and not self.cgroup.contains(pid):  # another eggcracker took it
                receipt["trigger"] = "operator"
                if not _wait(lambda: _cgroup_of(pid).endswith(" (deleted)")):  # so it was empty
                    raise Unproven("it was moved out and may live; look where it went", "survivors")
            elif quiet:
                receipt["result"] = "EXITED"
        statuses = {"exit": status, "timeout": 124, "signal": 128 + _interrupt()}
        receipt["exit_status"] = statuses.get(receipt["trigger"], 137)


# ==== 4 Recognise: model and runtime evidence. Nothing here signals or writes =====================

# A runtime is an ELF that defines all the symbols, and contains all the text, of one row.
_RUNTIMES: list[tuple[str, list[bytes], list[bytes]]] = [
    ("llama", [b"llama_decode", b"llama_model_load_from_file"], []),
    ("ggml", [b"ggml_graph_compute"], []),
    ("ollama", [b"llamaLog"], []),
    ("pytorch", [b"_ZN2at4_ops6matmul4callERKNS_6TensorES4_"], []),
    ("vllm", [], [b"silu_and_mul(Tensor", b"fused_add_rms_norm(Tensor"]),
]
# A match is a model format together with runtimes. The last profile that fits is the one.
_PROFILES = {
    "content.gguf-llama": ("gguf", {"llama"}),
    "content.gguf-ollama": ("gguf", {"ollama", "ggml"}),
    "content.safetensors-pytorch": ("safetensors", {"pytorch"}),
    "content.safetensors-vllm": ("safetensors", {"vllm", "pytorch"}),
}
_MOST = 4 << 20  # bytes parsed or searched at a time


def _examine(path: str, parse: Callable[..., Any], *more: str) -> Any:
    """Parse a regular file. O_PATH shows a FIFO or a device for what it is without opening it."""
    with _IF_GONE, ExitStack() as undo:
        held = f"/proc/self/fd/{_closing(undo, os.open(path, os.O_PATH))}"
        if stat.S_ISREG((info := os.stat(held)).st_mode) and info.st_size:  # /proc/kmsg has no size
            return parse(_closing(undo, os.open(held, os.O_RDONLY | os.O_NONBLOCK)), *more)
    return {}


def _model(fd: int, how: str = "") -> dict[str, _Json]:
    """Evidence, keyed by an identity that follows the content: an owner cannot set ctime."""
    info, kind = os.fstat(fd), None
    head = os.pread(fd, 24, 0) if info.st_size > 24 else b""  # a FIFO or a device has no size
    for order in "<>" if head.startswith(b"GGUF") else ():
        version, tensors = struct.unpack_from(f"{order}IQ", head, 4)
        kind = "gguf" if version in (2, 3) and 0 < tensors < info.st_size else kind
    if 0 < (length := int.from_bytes(head[:8], "little")) <= min(100_000_000, info.st_size - 8):
        header = os.pread(fd, length, 8) if head[8:].lstrip()[:1] in (b"{", b"") else b""
        if len(header) > _MOST:  # parsing this much hostile JSON could take gigabytes
            kind = "safetensors" if b'"data_offsets"' in header else None
        with suppress(ValueError, RecursionError, AttributeError):
            for name, entry in json.loads(header[:_MOST]).items():
                if name != "__metadata__" and {"dtype", "shape", "data_offsets"} <= entry.keys():
                    kind = "safetensors"
    identity = f"{info.st_dev}:{info.st_ino}:{info.st_size}:{info.st_ctime_ns}"
    path = kind and _brief(os.readlink(f"/proc/self/fd/{fd}"))
    return {identity: {"model_format": kind, "model_path": path, "model_seen": how}} if kind else {}


def _runtimes_in(fd: int) -> set[str]:
    """Read a 64-bit ELF as the loader does, without section headers. A damaged one is nothing."""

    def read(address: int, size: int) -> bytes:
        _, _, offset, start, _ = next(row for row in loaded if 0 <= address - row[3] < row[4])
        return os.pread(fd, min(size, _MOST), offset + address - start)

    def defines(name: bytes) -> bool:
        code = functools.reduce(lambda code, byte: (code * 33 + byte) % 2**32, name, 5381)
        buckets, first, bloom = struct.unpack("III", read(hashes, 12))
        table = hashes + 16 + 8 * bloom
        (start,) = struct.unpack("I", read(table + code % buckets * 4, 4))
        for index in range(start, start + 256) if start else ():
            offset, section = struct.unpack("I2xH", read(symbols + 24 * index, 8))
            if section and read(names + offset, len(name) + 1) == name + b"\0":
                return True
            if struct.unpack("I", read(table + 4 * (buckets + index - first), 4))[0] & 1:
                break  # the end of this bucket's chain
        return False

    with suppress(struct.error, ValueError, LookupError, ArithmeticError, StopIteration):
        magic, start, count = struct.unpack("5s27xQ16xH", os.pread(fd, 58, 0))
        headers = os.pread(fd, 56 * min(count, 64), start) if magic == b"\x7fELF\x02" else b""
        rows = list(struct.iter_unpack("IIQQ8xQ16x", headers))  # type, flags, offset, address, size
        loaded, dynamic = ([row for row in rows if row[0] == kind] for kind in (1, 2))
        tags = dict(struct.iter_unpack("QQ", read(*dynamic[0][3:])))
        names, size, symbols, hashes = tags[5], tags[10], tags[6], tags[0x6FFFFEF5]  # DT_GNU_HASH
        text = b""  # the content, but only of PyTorch's extensions: searching all is slow
        if size <= _MOST and b"libtorch" in read(names, size):
            text = b"".join(read(*row[3:]) for row in loaded[:8] if 0 < row[4] <= _MOST)
        possible = [row for row in _RUNTIMES if all(phrase in text for phrase in row[2])]
        return {name for name, needed, _ in possible if all(map(defines, needed))}
    return set()


def _mapped(pid: int, maps: str, execute: str) -> dict[str, str]:
    """A path through /proc to each mapped file, which works if it is deleted or out of sight."""
    rows = re.findall(rf"\n(?=[^ ]+ ..{execute})0*(\w+)-0*(\w+) \S+ \S+ (\S+ [1-9].*)", f"\n{maps}")
    return {file: f"/proc/{pid}/map_files/{start}-{end}" for start, end, file in rows}


def _runtimes(pid: int, known: _Json) -> set[str]:
    """The runtimes that a process has mapped executable. `known` caches files for one pass."""
    maps = _read(f"/proc/{pid}/maps") or _read(f"/proc/{(pid := _live_thread(pid))}/maps")
    for file, path in (files := _mapped(pid, maps, "x")).items():
        if file not in known and isinstance(found := _examine(path, _runtimes_in), set):
            known[file] = found
    return {name for file in files for name in known.get(file, ())}


def _named(argv: Sequence[str]) -> list[str]:
    """What could be a path: each argument, and the value in --option=value."""
    return [text for word in argv[1:] for text in (word, word.partition("=")[2]) if text]


def _models(pid: int, opened: _Json) -> Iterator[tuple[str, _Json]]:
    """The models that a process was seen to open, has mapped, names in arguments, or has open."""
    yield from opened.items()
    proc = f"/proc/{(pid := _live_thread(pid))}"
    paths = dict.fromkeys(_mapped(pid, _read(f"{proc}/maps"), ".").values(), "mapped")
    words = _named(_read(f"{proc}/cmdline").split("\0"))
    named = (f"{proc}/{'root' if word.startswith('/') else 'cwd'}/{word}" for word in words)
    paths.update(dict.fromkeys(filter(os.path.isfile, named), "argument"))
    paths.update({f"{proc}/fd/{fd}": "open" for fd in os.listdir(f"{proc}/fd")})
    for path, how in paths.items():
        yield from _examine(path, _model, how).items()


def _recognise(pid: int, opened: _Json, permitted: list[str], known: _Json) -> _Json:
    """A process's runtimes, its profile if it has a model too, and the top of its workload."""
    runtimes, match = _runtimes(pid, known), _Json()
    fitting = {kind: name for name, (kind, needs) in _PROFILES.items() if needs <= runtimes}
    for identity, model in _models(pid, opened):
        if profile := fitting.get(model["model_format"]):
            match = {"profile": profile, "approved": identity in permitted, **model}
            runtimes = _PROFILES[profile][1]
            if not match["approved"]:
                break  # before some other file that is unreadable or hangs can spare it
    top, uid = pid, _uid(pid)
    while (up := int(_stat(top, _PARENT))) and _uid(up) == uid and _runtimes(up, known) & runtimes:
        top = up  # the same user's, and part of the same runtime
    return {"pid": pid, "uid": uid, **match, "runtimes": sorted(runtimes), "top_pid": top}


# ==== 5 Decide: approvals, run, scan and watch ====================================================

__all__ += ["run", "scan"]
_STATE_DIR = "/etc/eggcracker"
_MARK = "trusted.eggcracker"  # only root can set it on a cgroup, and it dies with the cgroup
_PSEUDO = {"proc", "sysfs", "cgroup", "cgroup2", "devpts", "autofs", "nsfs", "tracefs", "debugfs"}


def _outcome(kill: Callable[..., _Json], *arguments: Any) -> _Json:
    try:
        return kill(*arguments)
    except _Failure as failure:
        return failure.receipt


class _Approvals:
    """Root's folder of approvals, one sealed record each."""

    def __init__(self, folder: str) -> None:
        self.folder = os.path.realpath(folder)
        if os.geteuid():
            raise Refused("only root reads approvals and what others map; use sudo", "privilege")

    def path(self, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise Refused(f"{name!r} is no name; use letters, digits, _, . and -", "bad_value")
        return f"{self.folder}/{name}.json"

    def require_fixed(self, path: str, uid: int | None = None, above: bool = False) -> None:
        """Refuse a path that this user, or with None anyone but root, could change or redirect."""
        mode, parent = (info := os.lstat(path)).st_mode, os.path.dirname(path)
        if link := os.path.islink(path):
            self.require_fixed(os.path.join(parent, os.readlink(path)), uid, above)
        shared = not link and mode & 0o022 and not (above and mode & 0o1000)  # unless sticky
        if shared or (info.st_uid != 0 if uid is None else info.st_uid == uid):
            raise Refused(f"the user could replace {path}; chown root, chmod go-w", "replaceable")
        if parent != path:
            self.require_fixed(parent, uid, above=True)

    def bind(self, launch: _Launch, models: Iterable[str]) -> _Json:
        """All that an approval binds. Any named file that is not a model might be a script."""
        bound: _Json = {"uid": launch.account.pw_uid, "arguments": launch.argv, "env": launch.env}
        bound.update(allow_network=launch.online, executable={}, files={}, models={})
        for path in map(os.path.realpath, models):
            if not _examine(path, _model):
                raise Refused(f"{path} is no GGUF or safetensors model; check it", "bad_value")
            bound["models"][path] = _digest(path)
        head = _examine(launch.executable, lambda fd: os.fsdecode(os.read(fd, 256))) or ""
        programs = [launch.executable, *re.findall(r"^#!\s*(\S+)", head)]
        for path in filter(os.path.isfile, programs + _named(launch.argv)):
            if (real := os.path.realpath(path)) not in bound["models"]:
                self.require_fixed(os.path.join(os.getcwd(), path), launch.account.pw_uid)
                bound["executable" if path in programs else "files"][real] = _digest(path)
        return bound

    def record(self, name: str, binding: _Json) -> _Json:
        seal = hashlib.sha256(json.dumps(binding, sort_keys=True).encode()).hexdigest()
        return {"format": 1, "name": name, "binding": binding, "seal": seal}

    def load(self, name: str) -> _Json:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            self.require_fixed(self.folder)
            self.require_fixed(self.path(name))
            record: _Json = _examine(self.path(name), lambda fd: json.loads(os.read(fd, _MOST)))
            if record == self.record(name, record["binding"]):
                return record
        raise Refused(f"{self.path(name)} is missing or damaged; approve it afresh", "approval")

    def approvals(self) -> _Json:
        report: _Json = {"approvals": [], "problems": []}
        if os.path.isfile(self.folder):
            report["problems"].append(f"{_brief(self.folder)} is not a folder; move it away")
        for file in sorted(os.listdir(self.folder)) if os.path.isdir(self.folder) else ():
            try:
                report["approvals"].append(self.load(file.removesuffix(".json")))
            except Refused as problem:
                report["problems"].append(str(problem))
        return report

    def approve(self, name: str, model: list[str], **launch: Any) -> _Json:
        if os.path.lexists(path := self.path(name)):
            raise Refused(f"{name} is approved already; revoke it first", "approval")
        record = self.record(name, self.bind(_Launch(**launch), model))
        os.makedirs(self.folder, 0o700, exist_ok=True)
        self.require_fixed(self.folder)
        with tempfile.NamedTemporaryFile("w", dir=self.folder) as draft:
            print(json.dumps(record, indent=2), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # whole or not at all, and never over another
        _sync_folder(path)
        return {"result": "APPROVED", **record}

    def revoke(self, name: str) -> _Json:
        if not os.path.lexists(path := self.path(name)):
            raise Refused(f"{name} is not approved; see what `approvals` lists", "approval")
        os.unlink(path)
        runs = [each for each, _, _ in os.walk(_hierarchy()) if self.mark(each).get("path") == path]
        kills = [_outcome(kill_cgroup, each) for each in runs]
        _sync_folder(path)
        if any(kill["result"] != "TERMINATED" for kill in kills):
            raise Unproven("revoked, but a run may be alive; see `kills`", "approval", kills=kills)
        return {"result": "REVOKED", "name": name, "kills": kills}

    def check(self, name: str, launch: _Launch) -> _Json:
        """Compare a launch with its approval, and return the mark for its cgroup."""
        approved = (record := self.load(name))["binding"]
        # Taken before the digests, so that a model swapped in between fails one or the other.
        models = [identity for path in approved["models"] for identity in _examine(path, _model)]
        now = self.bind(launch, approved["models"])
        if differ := ", ".join(key for key in now if now[key] != approved[key]):
            raise Refused(f"not as approved: {differ}; compare with `approvals`", "approval")
        return {"path": self.path(name), "name": name, "seal": record["seal"], "models": models}

    def mark(self, directory: str) -> _Json:
        with suppress(OSError):
            return dict(json.loads(os.getxattr(directory, _MARK)))
        return {}

    def permitted(self, directory: str) -> list[str]:
        """The models that a cgroup may load: none, unless its mark names a standing approval."""
        with suppress(Refused):
            if (mark := self.mark(directory)) and self.load(mark["name"])["seal"] == mark["seal"]:
                return list(mark["models"])
        return []


def run(
    argv: Sequence[str],
    *,
    user: str | int | None = None,
    tasks: int | None = None,
    timeout: str | float | None = None,
    env: dict[str, str] | None = None,
    allow_network: bool = False,
    approval: str | None = None,
    journal: str | None = None,
    state_dir: str = _STATE_DIR,
) -> _Json:
    """Run a command, offline unless allowed, and prove that nothing outlived it."""
    with _attempting("run", None, "The command's tree") as attempt:
        attempt.caveat = "this does not show what it did, or had others do, while it ran"
        span = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)([smhd]?)", str(timeout or 0))
        if not span or not (tasks is None or 0 < tasks < 2**22):
            raise Refused("bad limit; write it like --timeout 10m or --tasks 200", "bad_value")
        seconds = float(span[1]) * {"m": 60, "h": 3600, "d": 86400}.get(span[2], 1)
        attempt.receipt.update(tasks_limit=tasks, tasks_limit_hit=None)
        launch = _Launch(argv, user, env, allow_network)
        mark = None if approval is None else _Approvals(state_dir).check(approval, launch)
        if tasks:
            _require_nproc_room(tasks)
        attempt.reserve(journal)
        supervisor = _Supervisor(attempt, launch, tasks or 0, seconds)
        if mark:
            os.setxattr(supervisor.cgroup.fd, _MARK, json.dumps(mark).encode())
            os.stat(mark["path"])  # a revocation is seen either here or by its mark
        supervisor.supervise(attempt)
    return attempt.receipt


class _Observer:
    """The child that reads workloads' files, so that one which hangs cannot hang a kill.
    It signals nothing. It sends up each finding, with a pidfd for the top of the workload."""

    def __init__(self, link: socket.socket, uids: set[int], approvals: _Approvals) -> None:
        self.link, self.uids, self.approvals = link, uids, approvals
        self.opened: dict[tuple[int, str], _Json] = {}  # most runtimes close a model once read
        self.hung: set[int | None] = set()
        self.due = 0.0  # when to sweep next

    def send(self, event: str, *fds: int, **facts: Any) -> None:
        socket.send_fds(self.link, [json.dumps({"event": event, **facts}).encode()], fds)

    def in_scope(self, pid: int) -> bool:
        return pid != os.getpid() and (not self.uids or _uid(pid) in self.uids)

    def each(self, items: Iterator[_Json], work: Callable[[_Json], object]) -> None:
        """Work through items in a thread. If one hangs, report it and go on in a new thread."""
        current: _Json = {}

        def drain() -> None:
            nonlocal current
            for item in items:
                try:
                    with _IF_GONE:
                        work(current := item)
                except Exception as error:
                    self.send("uninspected", **item, reason=_brief(error))
                if threading.current_thread() is not worker:
                    return self.hung.discard(item.get("pid"))
            return finished.set()

        before, finished = None, threading.Event()
        (worker := threading.Thread(target=drain)).start()
        while not finished.wait(1):
            if current is before:
                self.hung.add(current.get("pid"))
                self.send("uninspected", **current, reason="reading it hangs")
                (worker := threading.Thread(target=drain)).start()
            before = current

    def inspect(self, pid: int, known: _Json) -> None:
        for _ in range(3):  # an ancestor that exits meanwhile spoils a look
            with _IF_GONE, ExitStack() as undo:
                if not self.in_scope(pid) or not _runtimes(pid, known):
                    return
                process = _Process(undo, pid)  # the rest counts only if this is alive afterwards
                run = "".join(re.findall(r"^.*?/eggcracker-[^/]+/target(?=/|$)", _cgroup_of(pid)))
                opened = self.opened.get((pid, _stat(pid, _STARTED)), {})
                found = _recognise(pid, opened, self.approvals.permitted(_hierarchy() + run), known)
                top = _Process(undo, found["top_pid"])
                if top.pid in _lineage(pid) and self.in_scope(pid) and not process.exited():
                    event = "matches" if "profile" in found else "partial"
                    return self.send(event, top.fd, **found, cgroup=run or None)

    def sweep(self) -> None:
        known: _Json = {}
        items = ({"pid": pid} for pid in _pids() if pid not in self.hung)
        self.each(items, lambda item: self.inspect(item["pid"], known))
        for life in [life for life in list(self.opened) if not os.path.exists(f"/proc/{life[0]}")]:
            del self.opened[life]

    def next_open(self, item: _Json) -> None:
        if not _ready([self.opens], 0.5):
            return
        mask, fd, pid, pidfd = struct.unpack("8xQii4xi", os.read(self.opens, 32).ljust(32))
        with ExitStack() as undo:
            undo.callback(_LIBC.close, fd)
            if mask & 0x4000 or pidfd == -2:  # FAN_Q_OVERFLOW, FAN_EPIDFD: evidence was lost
                self.due = 0
                self.send("overflow")
            elif pidfd >= 0 and (opener := _Process(undo, pid, pidfd)) and self.in_scope(pid):
                item["pid"], life = pid, (pid, _stat(pid, _STARTED))
                if (model := _model(fd, "opened")) and not opener.exited():
                    self.opened[life] = dict([*self.opened.get(life, {}).items()][-255:], **model)
                    self.inspect(pid, {})
                elif life in self.opened and _examine(f"/proc/self/fd/{fd}", _runtimes_in):
                    self.due = min(self.due, time.monotonic() + 0.1)  # it will be mapped by then

    def cover(self) -> None:
        """Ask for FAN_OPEN events with FAN_MARK_ADD | FAN_MARK_FILESYSTEM, on every mount."""
        mark = functools.partial(_libc, "fanotify_mark", self.opens, 0x101, ctypes.c_uint64(0x20))
        mounts = ({"mount": point} for _, point, kind, _ in _mounts() if kind not in _PSEUDO)
        self.each(mounts, lambda item: self.opens < 0 or mark(-1, os.fsencode(item["mount"])))
        self.due = 0

    def watch(self) -> None:
        listener, how, period = threading.current_thread(), "fanotify and sweeps", 15
        try:
            self.opens = _libc("fanotify_init", _FANOTIFY, os.O_RDONLY | os.O_NONBLOCK)
            blanks: Any = iter(dict, None)  # endless; next_open fills in whose file it reads
            (listener := threading.Thread(target=self.each, args=(blanks, self.next_open))).start()
        except OSError as error:
            self.opens, how, period = -1, f"sweeps only, so short loads are missed: {error}", 1
        mounts = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self.cover()
        self.send("start", observes=how, problems=self.approvals.approvals()["problems"][:50])
        while listener.is_alive():
            if time.monotonic() > self.due:
                self.due = time.monotonic() + period
                self.sweep()
            self.send("alive")
            if _ready([mounts], 0.2, select.POLLPRI):
                self.cover()


def _observe(users: Any, approvals: _Approvals, role: Any) -> Iterator[tuple[str, _Json, Any]]:
    """Start an observer and yield its events, until it ends or the command is interrupted."""
    uids = {_account(user).pw_uid for user in ([users] if isinstance(users, (str, int)) else users)}
    with ExitStack() as undo:
        _, link = _spawn(undo, lambda up: role(_Observer(up, uids, approvals)))
        interrupt = _interrupt_fd(undo)
        while interrupt not in _ready([link.fileno(), interrupt], None):
            message, fds, _, _ = socket.recv_fds(link, 1 << 16, 1)
            if not message.startswith(b"{"):
                raise Unproven(f"observation ended {message!r}; start again", "observer_lost")
            if (found := json.loads(message))["event"] == "end":
                return
            with ExitStack() as step:
                top = _Process(step, found["top_pid"], fds[0]) if fds else None
                yield found.pop("event"), found, top


def scan(users: Iterable[str | int] = (), *, state_dir: str = _STATE_DIR) -> _Json:
    """List the AI workloads of these users, or of everyone. Changes nothing."""
    report: _Json = {"matches": [], "partial": [], "uninspected": []}
    try:
        report["problems"] = (approvals := _Approvals(state_dir)).approvals()["problems"]
        for event, found, _ in _observe(users, approvals, lambda o: o.sweep() or o.send("end")):
            report[event].append(found)
    except OSError as error:
        raise _explain(error) from error
    if not all(match["approved"] for match in report["matches"]):
        return {"result": "UNAPPROVED", **report}
    if report["uninspected"]:
        raise Unproven("some processes could not be read; see the list", "uninspected", **report)
    return {"result": "CLEAR", **report}


def _kill_match(match: _Json, top: _Process, dry_run: bool) -> _Json:
    with _attempting("watch", "unapproved", f"The workload of pid {top.pid}", dry_run) as attempt:
        attempt.receipt.update(profile=match.pop("profile"), evidence=match)
        source = attempt.open_cgroup(name) if (name := match.pop("cgroup")) else None
        attempt.take(top.pid, lambda _: not top.exited())
        attempt.seize("", source, None)
    return attempt.receipt


def _watch(users: Any, dry_run: bool = False, state_dir: str = _STATE_DIR) -> Iterator[_Json]:
    preflight()
    reported: set[int] = set()  # and still alive, after a dry run or a failed kill
    for event, found, top in _observe(users, _Approvals(state_dir), _Observer.watch):
        if address := re.sub("^@", "\0", os.environ.get("NOTIFY_SOCKET", "")):
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
                systemd.sendto(b"READY=1" if event == "start" else b"WATCHDOG=1", address)
        reported = {pid for pid in reported if os.path.exists(f"/proc/{pid}")}
        if event in ("start", "uninspected", "overflow"):
            yield {"event": event, **found, **(_source() if event == "start" else {})}
        if found.get("approved") is False and top.pid not in reported and not top.exited():
            yield (receipt := _outcome(_kill_match, found, top, dry_run))
            reported.update(receipt.get("pids", ()))


# ==== 6 Command line: arguments in, receipt out ===================================================

_USAGE = """usage:
  eggcracker --preflight-only [--operator USER]
  eggcracker --i-understand-this-kills-a-test-tree
  eggcracker kill (--pid PID | --cgroup PATH) [--dry-run] [--journal FILE]
  eggcracker run [--user USER] [--tasks N] [--timeout DURATION] [--env NAME=VALUE]...
      [--allow-network] [--approval NAME] [--journal FILE] [--state-dir DIR] -- COMMAND...
  eggcracker scan [--user USER]... [--state-dir DIR]
  eggcracker watch (--user USER... | --all-users) [--dry-run] [--state-dir DIR]
  eggcracker approve NAME --user USER --model FILE... [--env NAME=VALUE]... [--allow-network]
      [--state-dir DIR] -- COMMAND...
  eggcracker revoke NAME [--state-dir DIR]
  eggcracker approvals [--state-dir DIR]

examples (SPEC.md is the manual):
  sudo eggcracker run --timeout 10m -- make -j4   # run offline; nothing outlives it
  sudo eggcracker watch --user alice --dry-run    # report AI workloads as they load"""
_FORMS = dict(re.findall(r"(?m)^  eggcracker (\S+)(.*(?:\n {6}.*)?)", _USAGE))
_VALUES = {"": "", "PID": r"-?[0-9]{1,20}", "N": r"[0-9]{1,20}", "NAME=VALUE": r"([^=]+)=(.*)"}
_STATUS = {"UNPROVEN": 1, "REFUSED": 3, "PREFLIGHT_BLOCKED": 3, "UNAPPROVED": 4}


def _parse(verb: str, words: list[str], command: list[str]) -> _Json:
    """Accept just what the usage shows for this verb, so that the two cannot drift apart."""
    form = _FORMS.get(verb, "").replace(" NAME ", " --name NAME ")
    shown = {row[0]: row[1:] for row in re.findall(r"(--\w[\w-]*)( [A-Z=]+)?\]?(\.*)", form)}
    options: _Json = {"argv": command[1:]} if "COMMAND" in form else {}
    bare = "--name"  # what a word with no flag means; after a flag that repeats, one more of those
    for word in (rest := iter(words if "COMMAND" in form else words + command)):
        flag, equals, text = word.partition("=") if word.startswith("-") else (bare, "=", word)
        (kind, repeats), key = shown.get(flag, ("", "")), flag[2:].replace("-", "_")
        if flag not in shown or (equals and not kind) or (key in options and not repeats):
            raise ValueError(f"did not expect {word!r}" + " before --" * ("argv" in options))
        text = next(rest, "") if kind and not equals else text
        if not (parts := re.fullmatch(_VALUES.get(kind.strip(), r"(?!--).+"), text, re.DOTALL)):
            raise ValueError(f"expected{kind}, not {text!r}")
        value = int(text) if kind in (" PID", " N") else parts.groups() or text or True
        options[key] = [*options.get(key, []), value] if repeats else value
        bare = flag if repeats and key != "env" else "--name"
    needed = re.findall(r"--\w[\w-]*", re.sub(r"\[.*?\]", "", form))
    given = [flag for flag in needed if flag[2:].replace("-", "_") in options]
    if len(given) != (1 if "|" in form else len(needed)):
        raise ValueError("expected " + re.sub(r"\s+\[.*?\]\.*", "", verb + _FORMS[verb]))
    return options


def _carry_out(verb: str, options: _Json) -> Iterable[_Json]:
    if verb in ("scan", "watch"):
        users = [] if options.pop("all_users", False) else options.pop("user", [])
        return _watch(users, **options) if verb == "watch" else [scan(users, **options)]
    if verb in ("approve", "revoke", "approvals"):
        return [getattr(_Approvals(options.pop("state_dir", _STATE_DIR)), verb)(**options)]
    if "cgroup" in options:
        return [kill_cgroup(options.pop("cgroup"), **options)]
    functions: _Json = {"kill": kill_tree, "run": run, "--preflight-only": preflight}
    return [probe() if verb.startswith("--i-understand") else functions[verb](**options)]


def _say(stream: Any, text: str) -> bool:
    with suppress(OSError, AttributeError):  # Python's own buffers would complain again at exit
        return os.write(stream.fileno(), f"{text}\n".encode()) > len(text)
    return False


def _report(verb: str, receipt: _Json, reason: object) -> int:
    """Print a receipt, and return the exit status."""
    stream = sys.stderr if verb == "run" else sys.stdout
    indent = 2 if verb != "watch" and stream and stream.isatty() else None
    if reason or verb == "run":  # the command may have left a line unfinished
        _say(sys.stderr, f"eggcracker: {reason}" if reason else "")
    if not _say(stream, json.dumps(receipt, indent=indent)):
        _say(sys.stderr, "eggcracker: the receipt could not be written; see to the output")
        sys.exit(125 if verb == "run" else 1)
    if verb != "run":
        return _STATUS.get(receipt.get("result", ""), 0)
    failures = {"not_executable": 126, "not_found": 127, "interrupted": 128 + _interrupt()}
    return failures.get(receipt["reason_code"], 125) if reason else int(receipt["exit_status"])


def _main() -> int:
    if __name__ != "__main__":  # pip's entry point, which has imported us without -I -S
        os.execv(sys.executable, [sys.executable, "-I", "-S", __file__, *sys.argv[1:]])
    end = [*sys.argv, "--"].index("--")
    words, command = sys.argv[1:end], sys.argv[end:]
    if not words or {"-h", "--help", "--version"} & {*words[: 2 if "run" in words else None]}:
        _say(sys.stdout, f"eggcracker {__version__}" if "--version" in words else _USAGE)
        return 0 if words else 2
    try:
        if verb := next((word for word in words if word in _FORMS), ""):
            words.remove(verb)
        options = _parse(verb, words, command)
    except ValueError as error:
        _say(sys.stderr, f"eggcracker: {_brief(error)}; see --help")
        return 125 if verb == "run" else 2
    for number in (signal.SIGINT, signal.SIGCHLD):  # no traceback, and no lost status
        signal.signal(number, signal.SIG_DFL)
    # Nothing may cut a kill short or suspend a deadline. A SIGHUP that nohup ignores stays so.
    blocked = signal.valid_signals() - ({1} if signal.getsignal(1) == signal.SIG_IGN else set())
    signal.pthread_sigmask(signal.SIG_SETMASK, () if verb in ("scan", "approve") else blocked)
    try:
        statuses = {_report(verb, each, each.get("reason")) for each in _carry_out(verb, options)}
        return 0 if verb == "watch" else statuses.pop()
    except Exception as error:
        failure = error if isinstance(error, _Failure) else _explain(error, Unproven)
        return _report(verb, failure.receipt, failure)


if __name__ == "__main__":
    sys.exit(_main())
