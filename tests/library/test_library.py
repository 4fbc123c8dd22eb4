"""The library, from a lone copy of the file, inside a host program."""

import hashlib
import json
import pickle
import re
import subprocess
import sys
import textwrap
import zipfile

import pytest
from lab import PYTHON, SCRIPT, assert_proven, eventually, state

import eggcracker


def host(lab, code, source=None, wait=True):
    (lab.dir / "eggcracker.py").write_text(source or SCRIPT.read_text())
    (lab.dir / "host.py").write_text(f"import eggcracker, json, os\n{textwrap.dedent(code)}")
    process = lab.launch(tool=[PYTHON, "-B", "-S", "-W", "error", "host.py"])
    if not wait:
        return process
    result = lab.result(process)
    assert (result.status, result.err) == (0, ""), result
    return json.loads(result.out)


def test_the_public_names():
    names = "Refused Unproven kill_cgroup kill_tree preflight probe run scan"
    assert sorted(eggcracker.__all__) == names.split()


def test_a_failure_survives_pickling():
    copy = pickle.loads(pickle.dumps(eggcracker.Unproven("cause; fix", "survivors")))
    assert (str(copy), copy.receipt["reason_code"]) == ("cause; fix", "survivors")


def test_calls_from_many_threads_leave_the_host_as_it_was(lab):
    receipts = host(
        lab,
        f"""
        import concurrent.futures, ctypes, resource, signal, subprocess, warnings
        warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 1024))
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            limit, mask = resource.getrlimit(7), signal.pthread_sigmask(signal.SIG_BLOCK, [])
            return os.listdir("/proc/self/fd"), handlers, limit, mask
        finished = subprocess.Popen(["sh", "-c", "exit 7"])
        victims = [subprocess.Popen(["sleep", "120"]) for _ in range(3)]
        calls = [eggcracker.probe, eggcracker.preflight, lambda: eggcracker.scan(users=[{lab.uid}])]
        calls += [lambda: eggcracker.run(["true"], user={lab.uid}, timeout=60, journal="journal")]
        calls += [lambda: eggcracker.kill_cgroup("{lab.work}")]
        calls += [lambda pid=victim.pid: eggcracker.kill_tree(pid) for victim in victims]
        before = state()
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            receipts = list(pool.map(lambda call: call(), calls))
        assert state() == before
        assert [child.wait() for child in (finished, *victims)] == [7, -9, -9, -9]
        assert ctypes.CDLL(None).waitpid(-1, None, os.WNOHANG) == -1  # no child is left
        print(json.dumps(receipts))""",
    )
    results = ["TERMINATED", "PREFLIGHT_PASSED", "CLEAR", "EXITED", *["TERMINATED"] * 4]
    assert [receipt["result"] for receipt in receipts] == results
    assert receipts[0]["source_commit"] is None and lab.tidy()


def test_a_hosts_children_inherit_nothing_from_a_run(lab):
    inherited = host(
        lab,
        f"""
        import concurrent.futures, subprocess, warnings
        warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
        os.mkfifo("fifo"), os.chmod("fifo", 0o666)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(eggcracker.run, ["cat", "fifo"], user={lab.uid}, timeout=60)
            with open("fifo", "w"):  # the command is running until this closes
                listing = subprocess.check_output(["ls", "/proc/self/fd"], close_fds=False)
        print(json.dumps(listing.decode().split()))""",
    )
    assert inherited == ["0", "1", "2", "3"]  # the last is the listing's own


def test_a_refusal_raises_with_its_receipt(lab):
    codes = host(
        lab,
        """
        codes = []
        for call in ("kill_tree('12')", "kill_cgroup('')", "run('ls -l')", "run(['ls'], tasks=-1)",
                     "scan(users=['no-such-user'])", "preflight('root')"):
            try:
                eval(f"eggcracker.{call}")
            except eggcracker.Refused as refusal:
                codes.append(refusal.receipt["reason_code"])
        print(json.dumps(codes))""",
    )
    assert codes == ["bad_pid", "bad_cgroup", "bad_value", "bad_value", "unknown_user", "operator"]


def test_cut_off_after_part_2_it_is_a_working_module(lab):
    source = SCRIPT.read_text().partition("# ==== 3 ")[0]
    process = lab.workload("ready(); idle()")
    code = f"from eggcracker import *; print(json.dumps([probe(), kill_tree({process.pid})]))"
    for receipt in host(lab, code, source):
        assert_proven(receipt)
    assert process.held.dead()


@pytest.mark.parametrize("number", [2, 9])
def test_a_run_dies_with_a_host_that_has_forked(lab, number):
    """The fork keeps the keeper's link open, as multiprocessing would."""

    def signal_in_its_wait(number):
        """Python leaves a signal that comes just before a poll unhandled until that returns."""
        eventually(lambda: state(process.pid) == "S")
        process.send_signal(number)

    process = host(
        lab,
        f"""
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: print(flush=True) if os.fork() else time.sleep(60))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        eggcracker.run(["sh", "-c", "echo; exec sleep 120"], user={lab.uid})""",
        wait=False,
    )
    process.stdout.readline()
    (workload,) = lab.hold_all(lab.leftovers().pop() / "target")
    signal_in_its_wait(10)
    process.stdout.readline()
    signal_in_its_wait(number)
    assert workload.dead(10) and process.wait(30) == -number
    eventually(lambda: not lab.leftovers())


def test_it_works_from_a_zipapp(lab):
    with zipfile.ZipFile(lab.dir / "app.pyz", "w") as app:
        app.write(SCRIPT, "eggcracker.py")
        app.writestr(
            "__main__.py", "import eggcracker, json; print(json.dumps(eggcracker.probe()))"
        )
    receipt = lab.tool(tool=[PYTHON, "-I", "-S", "app.pyz"]).proven()
    assert receipt["source_sha256"] == hashlib.sha256(SCRIPT.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    "call, named",
    [
        ("run('ls -l')", "list"),
        ("run([])", "list"),
        ("run(['ls', 3])", "argv"),
        ("run(['ls'], env={'A': 1})", "env"),
        ("run(['ls'], stdout='log')", "stdout='log'"),
        ("run(['ls'], tasks='9')", "tasks"),
        ("run(['ls'], cwd=7)", "cwd"),
        ("run(['ls'], allow_network=True, block_network=True)", "both"),
    ],
)
def test_a_wrong_argument_is_named_in_pythons_terms(lab, call, named):
    code = f"try: eggcracker.{call}\nexcept eggcracker.Refused as it: print(json.dumps(it.receipt))"
    receipt = host(lab, code)
    assert receipt["reason_code"] == "bad_value" and named in receipt["reason"]
    assert "--" not in receipt["reason"] and "preflight" not in receipt["reason"]


@pytest.mark.packaging
def test_the_types_reject_a_string_as_argv_and_a_name_as_a_stream(tmp_path):
    good = ['["ls"]', '("ls", Path("a")), stdout=sys.stdout', '["ls"], stderr=subprocess.STDOUT']
    good += ["sys.argv, stdin=open('a', 'rb'), cancel=3"]
    bad = ['"ls -l"', '["ls"], stdout="log"', '["ls"], stdin=Path("a")']
    lines = ["import eggcracker, subprocess, sys; from pathlib import Path"]
    lines += [f"eggcracker.run({arguments})" for arguments in bad + good]
    (tmp_path / "host.py").write_text("\n".join(lines))
    (tmp_path / "eggcracker.py").write_text(SCRIPT.read_text())
    mypy = [sys.executable, "-m", "mypy", "--strict", "host.py"]
    said = subprocess.run(mypy, cwd=tmp_path, capture_output=True, text=True)
    assert re.findall(r"host.py:(\d+): error", said.stdout) == ["2", "3", "4"], said
