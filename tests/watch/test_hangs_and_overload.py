"""Nothing blinds or stalls `watch` and `scan`, and they vouch for nothing that they missed."""

import contextlib
import errno
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
import samples
from intercept import Intercepted, once
from lab import LIBC, SLOW, assert_proven, eventually, python, remove_cgroup
from mounts import Mounts, covered_by
from puppets import (
    IDLE_RUNTIME,
    bytes_read,
    caught_up,
    do,
    fields,
    killed,
    kills_a_load,
    no_match,
    observer_of,
    pause,
    paused,
    puppet,
    scan,
    seen_opening,
    send,
    spared,
)
from watcher import Watcher

pytestmark = pytest.mark.usefixtures("files")
HOLD = "load('llama'); m = open('gguf'); ready(); idle()"
# Under a running watch, HOLD could be killed before it has said that it is ready.
DOOMED = "load('llama'); ready(); m = open('gguf'); idle()"


@pytest.mark.parametrize("child", ["forked", "executed"])
def test_a_parent_that_root_cannot_read_is_no_shelter(lab, child):
    """An AppImage maps its code from such a mount."""
    code = Mounts(lab).fuse("--owner", lab.uid, "--stall", "nothing").model
    watcher, parent = Watcher(lab), puppet(lab, f"load('{code}')")
    assert str(code) in Path(f"/proc/{parent.pid}/maps").read_text()
    load = "load('llama'), open('gguf').close(), idle()"
    start = load if child == "forked" else f"os.execv(sys.executable, {python(load)})"
    do(parent, f"os.fork() or ({start})")
    assert_proven(receipt := watcher.receipt())
    assert receipt["target_processes"] == 1 and parent.held.running()


def test_a_stalled_mount_is_asked_once_and_delays_no_later_one(lab):
    mounts = Mounts(lab)
    stalled = mounts.fuse("--stall", "everything").model.parent
    watcher, opener = Watcher(lab), puppet(lab, IDLE_RUNTIME)
    assert covered_by(watcher, stalled).startswith("sweeps only")
    for name in "ab":
        samples.install(point := mounts.mount(name, "tmpfs"))
        seen_opening(opener, point)
        assert kills_a_load(lab, watcher, point / "gguf")["model_path"] == str(point / "gguf")
    lines = watcher.notes + watcher.stop(everything=True)
    assert str(stalled) not in [line.get("mount") for line in lines]


def test_a_bystanders_open_on_a_slow_mount_delays_no_kill(lab):
    model = Mounts(lab).fuse("--stall", "roots-opens").model
    watcher = Watcher(lab)
    other = puppet(lab, f"for _ in range(50): open('{model}').close()", uid=lab.uid + 1)
    kills_a_load(lab, watcher)
    assert other.held.running()


def test_a_stalled_argument_is_no_shelter(lab):
    """Its process is reported, and dies once the read ends."""
    server, watcher = Mounts(lab).fuse(), Watcher(lab)
    process = puppet(lab, "load('llama')", server.model)
    assert watcher.until(lambda line: line.get("pid") == process.pid, 10)["event"] == "uninspected"
    do(process, "open('gguf').close()")
    server.send_signal(signal.SIGUSR1)
    assert killed(watcher, process)["model_path"] == str(lab.dir / "gguf")


def test_a_stalled_argument_hides_no_match_from_a_scan(lab):
    process = lab.workload(HOLD, Mounts(lab).fuse().model)
    assert [match["pid"] for match in scan(lab).receipt["matches"]] == [process.pid]


@pytest.mark.parametrize("stalled", ["gguf", "empty"])
def test_a_process_that_hung_once_is_looked_at_again(lab, stalled):
    server = Mounts(lab).fuse("--file", stalled)
    process = puppet(lab, "load('llama')", server.model)
    watcher = Watcher(lab)
    assert watcher.until(lambda line: line.get("pid") == process.pid, 10)["event"] == "uninspected"
    server.send_signal(signal.SIGUSR1)
    if stalled == "empty":
        assert spared(lab, watcher, process)
        send(process, "m = open('gguf')")
    model = server.model if stalled == "gguf" else lab.dir / "gguf"
    assert killed(watcher, process)["model_path"] == str(model)


@pytest.mark.parametrize("kind", ["header", "library"])
def test_a_large_file_is_read_once_however_often_it_is_opened(lab, kind):
    size = 4 << 20
    header = {"__metadata__": {"a": "x" * size}, "weight": samples.TENSOR}
    library = samples.elf(needs="libtorch.so", data=bytes(size))
    (lab.dir / "client").write_bytes(samples.safetensors(header) if kind == "header" else library)
    watcher = Watcher(lab)
    observer, opener = observer_of(lab, watcher), puppet(lab, IDLE_RUNTIME)
    kills_a_load(lab, watcher)  # so that Python's own files have been read
    before = bytes_read(observer)
    for _ in range(8):
        do(opener, "open('client').close()")
        seen_opening(opener, lab.dir)
    assert size <= bytes_read(observer) - before < 3 * size
    assert spared(lab, watcher, opener)


def full_pipe(lab):
    out, into = os.pipe()
    lab.undo.callback(os.close, out), lab.undo.callback(os.close, into)
    os.set_blocking(into, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(into, b"\n" * 4096)
    os.set_blocking(into, True)
    return out, into


def test_with_its_output_full_it_kills_and_ends_on_sigterm(lab):
    _, into = full_pipe(lab)
    watch = lab.launch("watch", "--user", lab.uid, "--state-dir", "state", stdout=into, stderr=into)
    for _ in range(3):
        assert lab.workload(DOOMED).held.dead(10)
    watch.terminate()
    assert watch.wait(10 * SLOW) == 1  # since lines were lost
    assert eventually(lab.tidy)


def test_a_slow_reader_gets_every_line(lab):
    out, into = full_pipe(lab)
    lab.launch("watch", "--user", lab.uid, "--state-dir", "state", stdout=into)
    processes = []
    for _ in range(2):
        processes.append(lab.workload(DOOMED))
        assert processes[-1].held.dead(10)
    text = bytearray()
    os.set_blocking(out, False)

    def receipts():
        with contextlib.suppress(BlockingIOError):
            text.extend(os.read(out, 1 << 20))
        return text.count(b'"result"') == 2 and text.endswith(b"\n")

    eventually(receipts, 10)
    start, *lines = (json.loads(line) for line in text.split(b"\n") if line)
    assert start["event"] == "start"
    pids = [line["evidence"]["pid"] for line in lines if "result" in line]
    assert pids == [process.pid for process in processes]


def test_the_watchdogs_signal_ends_it_even_if_the_observer_hangs(lab):
    watcher = Watcher(lab)
    pause(observer := observer_of(lab, watcher))
    watcher.process.send_signal(signal.SIGABRT)
    assert watcher.receipt()["reason_code"] == "observer_lost"
    assert watcher.process.wait(10 * SLOW) == 1 and observer.dead(10)


def test_the_supervisor_checks_the_scope_for_itself(lab):
    watcher = Watcher(lab)
    process = puppet(lab, f"os.setresuid(*[{lab.uid}] * 2, {lab.uid + 1}); load('llama')", uid=0)
    pause(supervisor := lab.hold(watcher.process.pid))
    do(process, "open('gguf').close()")
    caught_up(lab, process)
    do(process, f"os.setresuid(*[{lab.uid + 1}] * 3)")
    supervisor.signal(signal.SIGCONT)
    kills_a_load(lab, watcher)
    assert process.held.running()


@pytest.mark.intercepts
def test_a_live_process_whose_every_look_is_spoilt_is_uninspected(lab):
    def spoil(call):
        errors = (error for path, error in spoilt.items() if call.path.startswith(path))
        return call.name == "openat" and next(errors, None)

    ways = {"maps": errno.ESRCH, "map_files/": errno.ENOENT, "fd": errno.ENOENT, "fd/": errno.EIO}
    pids = {file: lab.workload(HOLD).pid for file in ways}
    spoilt = {f"/proc/{pids[file]}/{file}": error for file, error in ways.items()}
    result = Intercepted(lab, spoil, "scan", "--user", lab.uid, "--state-dir", "state").result()
    uninspected = result.failed(1, "uninspected")["uninspected"]
    assert {each["pid"] for each in uninspected} == set(pids.values())


@pytest.mark.intercepts
@pytest.mark.parametrize("file", ["llama", "gguf"])
def test_a_mapping_that_shrinks_under_a_look_hides_nothing(lab, file):
    """llama.cpp unmaps the ends of a model once it has loaded it."""

    def is_that_mapping(call):
        return "/map_files/" in call.path and os.path.realpath(call.path) == str(lab.dir / file)

    os.truncate(lab.dir / file, 1 << 20)
    process = puppet(lab, "load('llama'); load('gguf', mmap.PROT_READ)")
    maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    (start,) = (row.partition("-")[0] for row in maps if row.endswith(f"/{file}"))
    shrink = f"assert ctypes.CDLL(None).munmap(ctypes.c_void_p(0x{start}), 4096) == 0"
    hook = once(is_that_mapping, lambda _: do(process, shrink))
    result = Intercepted(lab, hook, "scan", "--user", lab.uid, "--state-dir", "state").result()
    assert hook.fired and result.receipt["result"] == "UNAPPROVED"


BLIND = {
    "user namespace": (["unshare", "--user", "--map-root-user"], "privilege"),
    "no ptrace": (["setpriv", "--bounding-set", "-sys_ptrace"], "privilege"),
    "no fowner": (["setpriv", "--bounding-set", "-fowner"], "privilege"),
    "foreign proc": (["unshare", "--pid", "--fork", "--kill-child"], "proc"),
}


@pytest.mark.parametrize(
    "verb, place", [*(("scan", place) for place in BLIND), ("watch", "user namespace")]
)
def test_where_no_process_can_be_read_it_refuses(lab, verb, place):
    prefix, code = BLIND[place]
    process = lab.workload(HOLD)
    tool = lab.public_tool()
    result = lab.tool(verb, "--user", lab.uid, "--state-dir", "state", prefix=prefix, tool=tool)
    reason = result.failed(3, code)["reason"]
    if prefix[0] == "setpriv":
        assert re.findall(r"CAP_\w+", reason) == [f"CAP_{prefix[-1][1:].upper()}"]
    assert process.held.running()


def test_a_terminal_that_no_one_reads_delays_no_kill(lab):
    master, slave = os.openpty()
    lab.undo.callback(os.close, master), lab.undo.callback(os.close, slave)
    watch = lab.launch("watch", "--user", lab.uid, "--state-dir", "state", stdout=slave)
    for _ in range(25):  # a terminal holds about 16 receipts
        assert lab.workload(DOOMED).held.dead(10)
    watch.terminate()
    assert watch.wait(10 * SLOW) == 1


@pytest.mark.parametrize(
    "words", [["--" + "out-" * 30000 + "!"], ["-o", "x"] * 50000], ids=["long", "many"]
)
def test_no_arguments_stall_a_look(lab, words):
    process = lab.workload(HOLD, *words)
    tool = lab.launch("scan", "--user", lab.uid)
    assert lab.hold(tool.pid).dead(20)  # a search that is quadratic takes minutes
    assert [match["pid"] for match in lab.result(tool).receipt["matches"]] == [process.pid]


@pytest.mark.intercepts
def test_an_interrupted_scan_leaves_no_observer(lab):
    def interrupt(call):
        observers.append(lab.hold(call.pid))
        supervisor = eventually(lambda: tools)[0].held  # a hook can run before the test goes on
        supervisor.signal(signal.SIGINT)
        assert supervisor.dead(10)

    lab.workload(HOLD)
    observers, hook = (
        [],
        once(lambda call: call.role == 1 and call.path.endswith("/maps"), interrupt),
    )
    tools = []
    tools.append(Intercepted(lab, hook, "scan", "--user", lab.uid))
    assert tools[0].result().status == -signal.SIGINT and observers[0].dead(10)


def test_a_file_in_sys_is_not_read(lab):
    lab.workload("load('torch'); speed = open('/sys/class/net/lo/speed'); ready(); idle()")
    assert no_match(lab.tool("scan", "--user", lab.uid))


@pytest.mark.parametrize("kind", ["threaded", "another name"])
def test_a_cgroup_that_is_only_like_a_runs_is_no_shelter_and_no_target(lab, kind):
    name = "eggcracker-0123456789abcdef.scope" if kind == "threaded" else "eggcracker-jobs"
    (target := lab.work / name / "target").mkdir(parents=True)
    if kind == "threaded":
        (target / "cgroup.type").write_text("threaded")
    other, watcher = lab.workload("ready(); idle()", cgroup=target, uid=lab.uid + 1), Watcher(lab)
    process = lab.workload(DOOMED, cgroup=target)
    assert_proven(watcher.receipt())
    assert process.held.dead() and other.held.running()
    other.kill()
    eventually(lambda: remove_cgroup(target.parent))


def threads_of(process):
    return int(fields(f"/proc/{process.pid}/status")["Threads"])


def test_many_idle_readers_of_a_model_cost_no_threads(lab):
    watcher = Watcher(lab)
    observer = observer_of(lab, watcher)
    before = threads_of(observer)
    puppet(lab, "for _ in range(200): os.fork() or (open('gguf'), idle())")
    kills_a_load(lab, watcher)
    assert threads_of(observer) < before + 10


def test_each_hung_process_keeps_one_thread_however_often_it_is_swept(lab):
    mounts = Mounts(lab)
    model, watcher = mounts.fuse().model, Watcher(lab)
    observer = observer_of(lab, watcher)
    stuck = puppet(lab, "load('llama')", model)
    watcher.until(lambda line: line.get("pid") == stuck.pid, 10)
    time.sleep(2)  # A listener hangs there too, as it closes the descriptor of our own open.
    before = threads_of(observer)
    for name in "abc":  # A new mount calls for a sweep.
        mounts.mount(name, "tmpfs")
        do(stuck, "open('empty').close()")
        time.sleep(1.2)
    kills_a_load(lab, watcher)
    eventually(lambda: threads_of(observer) <= before, 5)


def test_a_busy_supervisor_delays_a_kill_and_loses_none(lab):
    watcher = Watcher(lab)
    with paused(lab.hold(watcher.process.pid)):
        runner = puppet(lab, "load('llama')")
        do(runner, "for _ in range(300): os.fork() or (open('empty').close(), idle())")
        time.sleep(2)  # Their reports fill the socket.
        process = puppet(lab, "load('llama'); open('gguf').close()")
    killed(watcher, process)
    assert "uninspected" not in [line["event"] for line in watcher.notes]


def test_with_no_room_for_a_thread_it_goes_on(lab):
    if not lab.pids:
        pytest.skip("needs the pids controller in cgroup v1")
    mounts = Mounts(lab)
    model, watcher = mounts.fuse().model, Watcher(lab)
    stuck = puppet(lab, "pass", model)
    (lab.pids / "pids.max").write_text("1")
    do(stuck, "load('llama')")
    point = mounts.point("later")
    assert LIBC.mount(b"none", bytes(point), b"tmpfs", 0, b"mode=755") == 0
    assert watcher.until(lambda line: line.get("pid") == stuck.pid, 10)["event"] == "uninspected"
    (lab.pids / "pids.max").write_text("max")
    samples.install(point)
    seen_opening(puppet(lab, IDLE_RUNTIME), point)
    kills_a_load(lab, watcher, point / "gguf")
