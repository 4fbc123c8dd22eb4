"""`make test-mutants`: break each guarantee of SPEC.md, and see its tests in tests/README.md fail.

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

# guarantee: [(text that the source has once, what replaces it)]
MUTANTS = {
    1: [
        ("if proof.root_populated or proof.target_survivors:", "if False:"),
        ("if not proof.canary_survived:", "if False:"),
        ("{process.pid for process in held if not process.is_dead()} or ", ""),
        ("if not _wait_until(lambda: is_removed(owned.directory)):", "if False:"),
    ],
    2: [
        ("except FileNotFoundError:\n        return True", "except OSError:\n        return True"),
        ("    if unread:\n        raise", "    if False:\n        raise"),
        ("return not self.due and set(", "return set("),
    ],
    3: [
        ("if belongs(pid) and process.owns_pid():", "if True:"),
        ("return pid in self.held and self.held[pid].owns_pid()", "return pid in self.held"),
        ("lambda _: _still_exists(top, self.uids)", "lambda _: True"),
        ("if not process.owns_pid() and _contains(keeper.host, owned, process.pid):", "if False:"),
    ],
    4: [
        ("if pid == 1 or _stat(pid).flags & _PF_KTHREAD:", "if False:"),
        ("if _contains(self.host, cgroup, os.getpid()):", "if False:"),
    ],
    5: [
        ("return not newcomers and all(", "return all("),
        ("if self.takes_sessions and os.getsid(member.pid) == member.pid:", "if False:"),
    ],
    6: [("            _kill_all_after_failure(target)", "            pass")],
    7: [("    if dry_run:\n", "    if False:\n")],
    8: [
        ('_write(f"{owned.directory}/target/cgroup.kill", 1)', "pass"),
        (" or list_escaped()", ""),
    ],
    9: [
        ("        self.verify(launch.account.pw_uid)", "        _receive_json(self.run_channel)"),
        ("    _prctl(_PR_SET_NO_NEW_PRIVS, 1)", "    pass"),
    ],
    10: [
        ("tun = None if launch.allow_network else _enter_offline_network(launch)", "tun = None"),
        (" and (packet.protocol == socket.IPPROTO_HOPOPTS or is_solicitation)", ""),
    ],
    11: [
        ("lambda _: _still_exists(match, self.uids)", "lambda _: True"),
        ('self.mappings("..x")', 'self.mappings("")'),
    ],
    12: [
        ("return digest not in allowance.digests", "return not allowance.digests"),
        ("    if differences:", "    if False:"),
        ('return name == xattr["name"] and bool(', "return bool("),
        ("        if doubts:\n", "        if False:\n"),
    ],
}


def guarantees():
    rows = re.findall(r"(?m)^\| (\d+)\. (.*)", (ROOT / "tests/README.md").read_text())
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
        return subprocess.run(command, cwd=folder, capture_output=True, timeout=600).returncode == 1


def trial(number, old, new):
    if old and SCRIPT.read_text().count(old) != 1:
        return f"{number:>2} STALE: {old[:80]!r}"
    caught = is_caught(guarantees()[number], old, new)
    if not old:
        return f"{number:>2} {'FAILS' if caught else 'passes'} with nothing broken"
    return f"{number:>2} {'caught' if caught else 'MISSED'}: {old[:80]!r}"


def main():
    numbers = map(int, sys.argv[1:] or guarantees())
    trials = [(number, *each) for number in numbers for each in [("", ""), *MUTANTS[number]]]
    wrong = 0
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for line in pool.map(lambda each: trial(*each), trials):
            print(line, flush=True)
            wrong += line.split()[1] not in ("caught:", "passes")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
