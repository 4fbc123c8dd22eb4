"""`make test-mutants`: break each invariant of SPEC.md, and see the tests that it names fail.

Usage: mutants.py [NUMBER...]. A broken copy runs in private PID and network namespaces.
"""

import concurrent.futures
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lab import ROOT, SCRIPT

# invariant: [(text that the source has once, what replaces it)]
MUTANTS = {
    1: [
        (
            "os.pread(self.events, 256, 0)",
            "_read(_hierarchy('cgroup2', '') + self.name + '/cgroup.events').encode()",
        )
    ],
    2: [
        ("if proof.populated or proof.survivors:", "if False:"),
        ('_cgroup_of(pid).endswith(" (deleted)")', "True"),
    ],
    3: [("if not proof.canary:", "if False:")],
    4: [
        ("_remove(site.twin) and clear(site.directory)", "True"),
        (
            "    except FileNotFoundError:\n        return True",
            "    except OSError:\n        return True",
        ),
    ],
    5: [
        ("process if belongs(pid) and not process.exited() else None", "process"),
        ("if newcomer:", "if False:"),
        ("None if _readable([event.pidfd]) else life", "life"),
    ],
    6: [
        ("if pid == 1 or", "if"),
        ("if pid == os.getpid() or pid in _ancestors(os.getpid()):", "if False:"),
        ("0 < pid < 2**31", "0 < pid"),
    ],
    7: [
        ("if directory == host.mount:", "if False:"),
        ("if _contains(cgroup, os.getpid()):", "if False:"),
        ('== "threaded\\n"', "is None"),
        ('r"/+\\.\\.(/|$)"', '"$^x"'),
    ],
    8: [
        ("if not _wait(lambda: self.make_round(scope)):", "if False:"),
        ("return still and not fresh", "return not fresh"),
        (" or self.slipped or slipped_before", ""),
        ("all(_is_vacated(source) for source in self.sources)", "True"),
    ],
    9: [
        ("empty = _wait(strike)", "empty = strike()"),
        ("for process in held:\n            process.signal(signal.SIGKILL)", "pass"),
    ],
    10: [("in_place=not is_unit", "in_place=True")],
    11: [
        ("    if dry_run:\n        pids", "    if False:\n        pids"),
        ('os.access("/dev/net/tun", os.R_OK | os.W_OK)', 'os.open("/dev/null", os.O_RDWR)'),
    ],
    12: [("capture.abandon()", "pass"), ("Unproven if self.acted else Refused", "Refused")],
    13: [("signal.SIG_SETMASK, blocked)", "signal.SIG_SETMASK, blocked - {15})")],
    14: [
        ('_write(f"{site.directory}/target/cgroup.kill", 1)', "return"),
        ("{self.scope.keeper.process.fd: _KEEPER_LOST}", "{}"),
        ("_is_gone if site.managed else _remove", "_is_gone"),
    ],
    15: [(" | os.O_EXCL", ""), ('"reserved")\n        _sync_folder(path)', '"reserved")')],
    16: [("sorted(pids)[:100]", "sorted(pids)"), ("reason=None, pids=None", "")],
    17: [
        (" and self.cgroup.members().pids == {self.child.pid}", ""),
        ("powerless and sealed and ", ""),
        ('link.recv(16) != b"go":', "not link.recv(16):"),
    ],
    18: [
        ("os.setgroups(launch.groups)", "pass"),
        ("signal.signal(number, signal.SIG_DFL)", "pass"),
        ("_LIBC.close(fd)  # no error", "pass  # no error"),
        ('"PATH": _PATH,', '**os.environ, "PATH": _PATH,'),
    ],
    19: [
        ('pids.max", tasks)', 'pids.max", tasks + 1)'),
        ('!= f"{tasks}\\n1\\n"', "is None"),
        ("_require_nproc_room(self.limits.tasks)", "pass"),
    ],
    20: [
        ("signal.SIG_SETMASK, blocked)", "signal.SIG_SETMASK, blocked - {signal.SIGTSTP})"),
        ("os.setsid()", "pass"),
    ],
    21: [
        ("while not self.tripped():", "while self.tripped() is not None:"),
        ("if self.ending is not _TRIPPED and self.tripped():", "if False:"),
        ("(is_report or solicits)", "False"),
    ],
    22: [
        ("if not runtimes <= reader.runtimes(pid, memo):", "if False:"),
        ("0 < tensors <", "0 <= tensors <"),
        ("if section and found ==", "if found =="),
        ("profile.model_format != model.format or ", ""),
        ("only_code=True", "only_code=False"),
        ("if str(os.fstat(fd).st_ino) == file.split()[1]:", "if True:"),
    ],
    23: [
        ("if offset + size <= self.size else", "if True else"),
        (" or not stat.S_ISREG(info.st_mode)", ""),
        ("info.st_size == 0 or ", ""),
        ("[-_REMEMBERED_MODELS:]", ""),
    ],
    24: [
        ("(not self.uids or _uid(pid) in self.uids)", "True"),
        ("(not self.uids or _uid(life.pid) in self.uids)", "True"),
    ],
    25: [("_uid(parent.pid) == uid and ", ""), ("self.runtimes(parent.pid, memo) & kin", "True")],
    26: [
        ("(remembered, in_sight)", "(in_sight,)"),
        ('bool(re.search(row, _proc(pid, "mountinfo")))', "False"),
        ("if not settled and again < _SWEEP_SECONDS / 2:", "if False:"),
    ],
    27: [
        ('    if report["uninspected"]:\n        raise', "    if False:\n        raise"),
        ('if file in _proc(task, "maps"):', "if False:"),
        ("spoilt\n                    reader.problems.append(_brief(error))", "spoilt"),
    ],
    28: [
        ("if now[key] != self.binding[key]", "if False"),
        ("_require_fixed(parent, uid, above=True)", "pass"),
    ],
    29: [
        ("return model.identity in permit.identities", "return bool(permit.identities)"),
        (":{info.st_ctime_ns}", ""),
        ("hasher.digest in permit.digests", "True"),
        ("hasher.digest in permit.digests", "False"),
        ("name.startswith(_MARK)", "name == _MARK"),
    ],
    30: [
        ('record == _record(name, record["binding"])', "record"),
        ("            _require_fixed(path)\n", ""),
        ("for directory in runs:", "for directory in []:"),
    ],
    31: [
        ("undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)", "pass"),
        ("_LIBC.close(self.fd)", "pass"),
        ("socket.MSG_CMSG_CLOEXEC", "0"),
    ],
    32: [
        ("self.wrappers.wake()", "pass"),
        ("wake_wrappers()  #", "pass  #"),
        ('_stat(parent).state != "T" and ', ""),
        ('if _stat(process.pid).state == "T":', "if True:"),
        ("self.wrappers.note_above(pid, members)", "pass"),
    ],
    33: [
        ("    if proof.strays:", "    if False:"),
        (" and _faults(now[pid]) == _faults(then[pid])", ""),
        (" or self.traceless:", ":"),
        ("if uid == 0 or int(", "if uid == 0 or False and int("),
        ("if len(lookout.first - held) == 1:", "if True:"),
        ("if entry.parent not in self.settled:", "if False:"),
        ("if entry.parent in self.held:", "if False:"),
        (" and not search.met_a_child", ""),
        (" or table[pid].threads > 1", ""),
        ("table.update(_table(set(_pids()) - table.keys()))", "pass"),
        ('os.stat(f"/proc/{pid}/stat").st_uid', "_uid(pid)"),
        ("settled = held | old", "settled = held | before.keys()"),
    ],
    34: [
        (
            "except ProcessLookupError:\n            return\n        if process.signal(0)",
            "except OSError:\n            return\n        if process.signal(0)",
        ),
        (' and _status(pid, "Tgid") != [str(pid)]', ""),
    ],
    35: [
        ("                source.kill()", "                pass"),
        (
            "finally:  # a failed count fails the attempt, but does not spare the target",
            "except ZeroDivisionError: pass\n    else:",
        ),
    ],
    36: [("self.sources.append(cgroup)", "pass")],
    37: [
        ('uids = _status_field(status, "Uid")', 'uids = _status_field(status, "Uid")[1:2]'),
        ("if capable:", "if False:"),
        (" or by_group or ", " or "),
        ("door.st_uid in uids or ", ""),
        ('"the workload\'s powers could not be read"', "None"),
    ],
    38: [("    _require_reach(host, target)\n", "    dry_run or _require_reach(host, target)\n")],
    39: [
        (" | os.SCHED_RESET_ON_FORK", ""),
        ("if _IS_COMMAND and os.geteuid() == 0", "if os.geteuid() == 0"),
    ],
    40: [
        ("_LEFTOVER_SECONDS = 1.0", "_LEFTOVER_SECONDS = 0"),
        (
            '_TRIPPED = _Ending("network", 128 + signal.SIGKILL)',
            '_TRIPPED = _Ending("network", 137, 15)',
        ),
    ],
    41: [
        ("termios.tcsetattr(fd, termios.TCSANOW, modes)", "pass"),
        ("        if _in_background(fd):", "        if False:"),
    ],
    42: [
        (
            "    except _Damaged:\n        return set()",
            '    except _Damaged:\n        return {"llama"}',
        ),
        (" and _open_mode(task, fd, model.info) == os.O_RDONLY", ""),
        ("bool(mask & _FAN_CLOSE_NOWRITE) or ", "True or "),
        ("elif opening not in self.openings:", "elif False:"),
        ('bool(re.search(row, _proc(pid, "mountinfo")))', "True"),
    ],
    43: [("_fanotify_group(_FAN_REPORT_FID)", "_fanotify_group()")],
    44: [("    _keep_only(_READING)\n", "    _prctl(_PR_SET_NO_NEW_PRIVS, 1)\n")],
    45: [("match and not cgroup:\n", "match and not cgroup:\n            tops = []\n")],
    46: [
        ("if not (_is_admin() and in_first_user_namespace):", "if False:"),
        ('if self.approvals.load(self.name)["seal"] != self.seal:', "if False:"),
        ("self.copy_marks(scope)", "pass"),
        ('mark.get("folder") == self.inode()', "False"),
        ("fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)", "pass"),
        ("if record is None and not kills and not doubts:", "if record is None:"),
    ],
    47: [
        (
            "self.waiting = _send(_STDOUT, self.waiting, seconds)",
            "self.waiting = _send(_STDOUT, self.waiting, None)",
        ),
        ("_Reader(self.hung.values())", "_Reader(())"),
    ],
    48: [
        ('cgroup.freeze", 1)', 'cgroup.freeze", 0)'),
        ('cgroup.freeze", 0)', 'cgroup.freeze", 1)'),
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


def trial(number, old, new):
    if old and SCRIPT.read_text().count(old) != 1:
        return f"{number:>2} STALE: {old[:80]!r}"
    caught = is_caught(invariants()[number], old, new)
    if not old:
        return f"{number:>2} {'FAILS' if caught else 'passes'} with nothing broken"
    return f"{number:>2} {'caught' if caught else 'MISSED'}: {old[:80]!r}"


def main():
    numbers = map(int, sys.argv[1:] or invariants())
    trials = [(number, *each) for number in numbers for each in [("", ""), *MUTANTS[number]]]
    wrong = 0
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for line in pool.map(lambda each: trial(*each), trials):
            print(line, flush=True)
            wrong += line.split()[1] not in ("caught:", "passes")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
