"""No load hides behind other work, and work that is only slow is not taken for a hang."""

import os
import select
import signal
import time

import pytest
import samples
from intercept import Intercepted, once
from lab import LIBC, assert_proven, python
from mounts import Mounts
from puppets import (
    IN_ACCESS,
    OBEY,
    do,
    killed,
    kills_a_load,
    pause,
    puppet,
    scan,
    send,
    start_workers,
)
from watcher import Watcher

pytestmark = pytest.mark.usefixtures("files")
HOLD = "load('llama'); m = open('gguf'); ready(); idle()"
IN_OPEN = 0x20


def test_an_open_does_not_have_every_library_opened_again(lab):
    """Only a sweep does that, and one comes at most every second."""
    start_workers(lab, 1)
    Watcher(lab)
    with open(LIBC.inotify_init1(os.O_CLOEXEC), "rb", buffering=0) as opens:
        for name in ("lib0", "lib1"):  # The kernel would merge the events of one file.
            LIBC.inotify_add_watch(opens.fileno(), os.fsencode(lab.dir / name), IN_OPEN | IN_ACCESS)
        time.sleep(2)
        events = len(opens.read(1 << 20)) // 16 if select.select([opens], [], [], 0)[0] else 0
    assert events < 40


def test_beside_busy_workers_the_first_sweep_ends_and_loads_die(lab):
    start_workers(lab, 16)
    lab.workload("[os.fork() or idle() for _ in range(600)]; ready(); idle()", uid=lab.uid + 1)
    running = lab.workload(HOLD)
    watcher = Watcher(lab)
    killed(watcher, running)
    kills_a_load(lab, watcher)


def test_a_new_load_goes_before_a_backlog(lab):
    """Each of 80 hung turns holds up the queue for a tenth of a second, and is then reported."""
    server, watcher = Mounts(lab).fuse("--stall", "nothing"), Watcher(lab)
    code = f"load('llama'); m = open('{server.model}'); out, into = os.pipe()"
    pool, loader = puppet(lab, code), puppet(lab, "load('llama')")
    worker = "os.fork() or (os.read(out, 1), open('llama').close(), os.write(1, b'.'), idle())"
    do(pool, f"[{worker} for _ in range(80)]")
    time.sleep(1)
    server.send_signal(signal.SIGUSR2)
    os.write(pool.stdin.fileno(), b"os.write(into, bytes(80)); idle()\n")
    assert [pool.stdout.read(1) for _ in range(80)] == [b"."] * 80
    time.sleep(0.3)
    send(loader, "open('gguf').close()")
    killed(watcher, loader)
    assert sum(line["event"] == "uninspected" for line in watcher.notes) < 40


@pytest.mark.parametrize("began", ["before the sweep", "after the sweep"])
@pytest.mark.parametrize("has_runtime", [False, True])
def test_a_parents_stalled_library_is_no_shelter(lab, began, has_runtime):
    server = Mounts(lab).fuse("--stall", "nothing", "--file", "client")
    watcher = Watcher(lab) if began == "after the sweep" else None
    code = f"load('{server.model}'); {has_runtime} and load('llama')"
    parent = lab.workload(f"{code}; os.spawnv(os.P_WAIT, sys.executable, {python(OBEY)}); idle()")
    time.sleep(0.05)  # A process's start is known only to the clock tick.
    watcher = watcher or Watcher(lab)
    server.send_signal(signal.SIGUSR2)
    do(parent, "load('llama'); time.sleep(0.5)")
    send(parent, "open('gguf').close()")
    assert_proven(receipt := watcher.receipt())
    assert receipt["evidence"]["pid"] != parent.pid
    assert has_runtime or parent.held.running()
    if began == "before the sweep":  # The child's turn need not even hang.
        assert receipt["evidence"]["pid"] not in [line.get("pid") for line in watcher.notes]


def test_a_parent_that_is_known_to_hang_is_not_read_again(lab):
    server = Mounts(lab).fuse("--stall", "nothing", "--file", "client")
    code = f"load('{server.model}'); os.spawnv(os.P_WAIT, sys.executable, {python(OBEY)})"
    parent = lab.workload(code)
    server.send_signal(signal.SIGUSR2)
    watcher = Watcher(lab)
    watcher.until(lambda line: line.get("pid") == parent.pid, 10)
    send(parent, "load('llama'); open('gguf').close()")
    child = watcher.receipt()["evidence"]["pid"]
    assert child not in [parent.pid, *(line.get("pid") for line in watcher.notes)]


def test_a_new_parent_is_not_judged_by_what_its_library_was_at_the_sweep(lab):
    old = puppet(lab, "load('client')")
    watcher = Watcher(lab)
    old.kill(), old.wait()
    (lab.dir / "client").write_bytes(samples.FILES["llama"])
    parent = lab.workload("load('client'); ready(); os.fork() or open('gguf').close(); idle()")
    assert watcher.receipt()["evidence"]["top_pid"] == parent.pid and parent.held.dead()


def test_a_parents_stalled_library_hides_no_match_from_a_scan(lab):
    server = Mounts(lab).fuse("--stall", "nothing", "--file", "client")
    code = f"load('{server.model}'); os.spawnv(os.P_WAIT, sys.executable, {python(HOLD)})"
    parent = lab.workload(code)
    server.send_signal(signal.SIGUSR2)
    (match,) = scan(lab).receipt["matches"]
    assert match["top_pid"] == match["pid"] != parent.pid


@pytest.mark.parametrize("count, size", [(8, 0), (1, 24 << 20)], ids=["many", "large"])
def test_libraries_that_are_slow_but_answer_are_no_hang(lab, count, size):
    (lab.dir / "client").write_bytes(samples.elf(data=bytes(size)))
    mounts = Mounts(lab)
    flags = "--stall", "nothing", "--file", "client", "--delay", 0.01
    libraries = [str(mounts.fuse(*flags, name=f"net{n}").model) for n in range(count)]
    lab.workload(f"[*map(load, {libraries})]; {HOLD}")
    report = scan(lab).receipt
    assert (report["result"], report["uninspected"]) == ("UNAPPROVED", [])


@pytest.mark.intercepts
def test_an_observer_that_gets_no_cpu_reports_no_hang(lab):
    def starve(call):
        pause(observer := lab.hold(call.pid))
        time.sleep(2)
        observer.signal(signal.SIGCONT)
        time.sleep(0.3)

    process = lab.workload("ready(); idle()")
    hook = once(lambda call: call.path == f"/proc/{process.pid}/maps", starve)
    result = Intercepted(lab, hook, "scan", "--user", lab.uid, "--state-dir", "state").result()
    assert hook.fired and result.receipt["result"] == "CLEAR"


@pytest.mark.intercepts
def test_a_hang_is_never_put_down_to_another_users_process(lab):
    other = lab.workload("ready(); idle()", uid=lab.uid + 1)
    hook = once(lambda call: call.path == f"/proc/{other.pid}", lambda _: time.sleep(3))
    result = Intercepted(lab, hook, "scan", "--user", lab.uid, "--state-dir", "state").result()
    assert hook.fired and result.receipt["result"] == "CLEAR"
