"""`make test-mutants`: break each invariant of SPEC.md, and see the tests that it names fail.

Usage: mutants.py [NUMBER...]. A broken copy runs in private PID and network namespaces.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lab import ROOT, SCRIPT

# invariant: [(text in the source, what replaces it)]
MUTANTS = {
    1: [
        (
            "return _wait(lambda: not cgroup.populated(), 0.25)",
            "with suppress(OSError): return _wait(lambda: not cgroup.populated(), 0.25)\n"
            "            return True",
        )
    ],
    2: [
        ('if survivors or seen["root_populated"]:', "if False:"),
        ('_cgroup_of(pid).endswith(" (deleted)")', "True"),
    ],
    3: [('if not seen["canary_survived"]:', "if False:")],
    4: [("self.gone(self.twin) and self.gone(self.owned, remove), patience", "True")],
    5: [
        ("if belongs(pid) and not process.exited():", "if True:"),
        ("self.misplaced = not process.signal(0) and", "self.misplaced = False and"),
        ("and not opener.exited():", ":"),
    ],
    6: [
        ("if pid == 1 or", "if"),
        ("if pid in _lineage(os.getpid()):", "if False:"),
        ("0 < pid < 2**31", "0 < pid"),
    ],
    7: [
        ("if directory == top:", "if False:"),
        (
            "if os.getpid() in (members := cgroup.members()):",
            "if 0 in (members := cgroup.members()):",
        ),
        ('== "threaded\\n"', "is None"),
    ],
    8: [
        ("return not fresh and not", "return not"),
        ('"populated 1" in source.listed("cgroup.events")', 'source.listed("cgroup.threads")'),
    ],
    9: [
        ("0 if _wait(strike) else 1", "0 if strike() else 1"),
        ("for process in held:\n                process.signal(signal.SIGKILL)", "pass"),
    ],
    10: [("if dry_run or re.search(", "if dry_run or False and re.search(")],
    11: [
        ("() if self.dry_run else processes", "processes"),
        ('os.access("/dev/net/tun", os.R_OK | os.W_OK)', 'os.open("/dev/null", os.O_RDWR)'),
    ],
    12: [
        ("attempt.held.values() if attempt.started or attempt.released else ()", "()"),
        ("acted = self.started or self.released", "acted = False"),
    ],
    13: [("else blocked)", "else blocked - {15})")],
    14: [
        ('_write(f"{owned}/target/cgroup.kill", 1)', "return"),
        ("*endings, attempt.keeper.fd]", "*endings]"),
        ("remove = not _systemd_bus()", "remove = False"),
    ],
    15: [(" | os.O_EXCL", ""), ("_sync_folder(journal)", "pass")],
    16: [
        ("pids=sorted(self.held)[:100]", "pids=sorted(self.held)"),
        ("reason=None, pids=None", ""),
    ],
    17: [
        (" or not alone:", ":"),
        ('if identity != ({str(launch.account.pw_uid)}, "1", 0) or', "if"),
        ('link.recv(16) != b"go":', "not link.recv(16):"),
    ],
    18: [
        ("os.setgroups(self.groups)", "pass"),
        (
            "signal.signal(number, signal.SIG_DFL)\n        signal.pthread",
            "pass\n        signal.pthread",
        ),
        ("_LIBC.close(fd)  # no error", "pass  # no error"),
        ("{**env, **self.env}", "{**os.environ, **env, **self.env}"),
        ('"shared" if why else "outside"', '"outside"'),
        (", *self.owners}", "}"),
    ],
    19: [
        ("tasks := self.tasks)", "tasks := self.tasks + 1)"),
        ('!= f"{tasks}\\n1\\n"', "is None"),
        ("_require_nproc_room(self.tasks)", "pass"),
    ],
    20: [("else blocked)", "else blocked - {signal.SIGTSTP})"), ("os.setsid()", "pass")],
    21: [
        ("while not self.tripped(attempt.receipt) and", "while self.tripped({}) is not None and"),
        ("if exited and not self.tripped(receipt):", "if exited:"),
        ('if host[:3] == "[ff" and', "if False and"),
    ],
    22: [
        ("0 < tensors <", "0 <= tensors <"),
        ("if section and read(", "if read("),
        ('fitting.get(model["model_format"])', "max(fitting.values(), default=None)"),
        ('_read(f"/proc/{pid}/maps") or', '_read(f"/proc/{pid}/maps").replace("r--", "r-x") or'),
    ],
    23: [
        ("min(size, _MOST), offset", "size, offset"),
        ("stat.S_ISREG((info := os.stat(held)).st_mode) and", "(info := os.stat(held)) and"),
        (" and info.st_size:", ":"),
        ("[-255:]", ""),
    ],
    24: [("not self.uids or _uid(pid) in self.uids", "True")],
    25: [("and _uid(up) == uid and", "and"), ("_runtimes(up, known) & runtimes:", "True:")],
    26: [
        ("yield from opened.items()", "pass"),
        ("time.monotonic() + 0.1)", "self.due)"),
        ("break  # before some other file", "pass  #"),
    ],
    27: [('if report["uninspected"]:', "if False:"), ("for _ in range(3):", "for _ in range(1):")],
    28: [
        ("if now[key] != approved[key]", "if False"),
        ("self.require_fixed(parent, uid, above=True)", "pass"),
    ],
    29: [("identity in permitted,", "bool(permitted),"), (":{info.st_ctime_ns}", "")],
    30: [
        ('record == self.record(name, record["binding"])', "record"),
        ("            self.require_fixed(self.path(name))\n", ""),
        ("[_outcome(kill_cgroup, each) for each in runs]", "[]"),
    ],
    31: [
        ("self.undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)", "pass"),
        ("_LIBC.close(attempt.journal)", "pass"),
        ("socket.MSG_CMSG_CLOEXEC", "0"),
    ],
    32: [
        ("self.undo.callback(self.wake, above)", "pass"),
        (' and _stat(above.pid, _STATE) != "T":', ":"),
        (' and _stat(ancestor.pid, _STATE) == "T":', ":"),
    ],
}


def invariants():
    text = (ROOT / "SPEC.md").read_text().partition("## Invariants")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^(\d+)\. (.*)", text)
    return {int(number): re.findall(r"`(test_\w+)`", line) for number, line in rows}


def is_caught(tests, old, new):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "tests", Path(folder, "tests"))
        for name in ("pyproject.toml", "SPEC.md"):
            shutil.copy(ROOT / name, folder)
        Path(folder, SCRIPT.name).write_text(source := SCRIPT.read_text().replace(old, new))
        compile(source, "mutant", "exec")
        private = ["unshare", "--pid", "--net", "--fork", "--kill-child", "--mount-proc"]
        pytest = [
            sys.executable,
            "-m",
            "pytest",
            "-qx",
            "-m",
            "not systemd",
            "-k",
            " or ".join(tests),
        ]
        command = [*private, "bash", "-c", '"$@"; exit $?', "init", *pytest]
        return subprocess.run(command, cwd=folder, capture_output=True).returncode == 1


def main():
    missed = 0
    for number in map(int, sys.argv[1:] or MUTANTS):
        tests = invariants()[number]
        assert not is_caught(tests, "", ""), f"the tests of {number} fail with nothing broken"
        for old, new in MUTANTS[number]:
            missed += not (caught := is_caught(tests, old, new))
            print(f"{number:>2} {'caught' if caught else 'MISSED'}: {old[:80]!r}", flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
