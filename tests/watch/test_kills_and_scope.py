"""`watch`, always scoped to the lab's uid unless the test has a PID namespace of its own."""

import errno
import os
import resource
import select
import signal
import socket
import subprocess
import time

import pytest
import samples
from intercept import Intercepted, once
from lab import LIBC, assert_proven, eventually, python, threads_in
from mounts import Mounts, stall
from puppets import (
    IDLE_RUNTIME,
    IN_ACCESS,
    OBEY,
    caught_up,
    do,
    observer_of,
    pause,
    paused,
    puppet,
    seen_opening,
    send,
    spared,
)
from watcher import Watcher

pytestmark = pytest.mark.usefixtures("files")
LOAD = "load('llama'); ready(); open('gguf').close(); idle()"


def intercepted(lab, hook):
    return Watcher(lab, start=lambda *arguments: Intercepted(lab, hook, *arguments).process)


def killed(watcher, process, seconds=10):
    assert_proven(receipt := watcher.receipt(seconds))
    assert process.held.dead() and receipt["evidence"]["top_pid"] == process.pid
    return receipt


def settled(lab, *flags, **options):
    """A watcher whose first sweep is over, so that only an open can tell it of a new workload."""
    first = lab.workload("load('llama'); m = open('gguf'); ready(); idle()")
    watcher = Watcher(lab, *flags, **options)
    assert watcher.receipt()["evidence"]["pid"] == first.pid
    time.sleep(0.3)
    return watcher


def test_a_model_that_is_open_for_an_instant(lab):
    watcher = settled(lab)
    assert (watcher.start["observes"], watcher.start["problems"]) == ("fanotify and sweeps", [])
    receipt = killed(watcher, lab.workload(f"os.fork() or (os.setsid(), idle()); {LOAD}"))
    assert (receipt["mode"], receipt["trigger"]) == ("watch", "unapproved")
    assert (receipt["profile"], receipt["target_processes"]) == ("content.gguf-llama", 2)
    assert receipt["evidence"]["model_path"] == str(lab.dir / "gguf")
    assert not threads_in(lab.work) and watcher.stop() == [] and eventually(lab.tidy)


def test_a_model_that_is_closed_before_the_runtime_is_mapped(lab):
    watcher = settled(lab)
    code = "open('gguf').close(); load('ollama'); time.sleep(1); ready(); load('ggml'); idle()"
    receipt = killed(watcher, lab.workload(code))
    assert (receipt["profile"], receipt["evidence"]["model_seen"]) == (
        "content.gguf-ollama",
        "opened",
    )


def test_the_workload_is_its_runtimes_ancestors_and_never_the_shell(lab):
    watcher = settled(lab)
    runner = python("load('ollama'); load('ggml'); open('gguf').close(); idle()")
    server = python(
        f"load('ollama'); os.fork() or idle(); os.spawnv(os.P_WAIT, sys.executable, {runner})"
    )
    shell = python(f"os.fork() or idle(); os.spawnv(os.P_WAIT, sys.executable, {server}); idle()")
    # The notebook has the runtime too, but there is a shell between.
    lab.workload(f"load('ollama'); ready(); os.spawnv(os.P_WAIT, sys.executable, {shell}); idle()")
    assert_proven(receipt := watcher.receipt(30))
    assert receipt["target_processes"] == 3 and watcher.stop() == []
    assert [each.running() for each in lab.hold_all()] == [True] * 3


def test_another_users_ancestor_is_not_part_of_it(lab):
    watcher = settled(lab)
    code = f"load('llama'); ready(); os.fork() or (os.setuid({lab.uid}), open('gguf')); idle()"
    parent = lab.workload(code, uid=0)
    assert watcher.receipt()["target_processes"] == 1 and parent.held.running()


def test_the_whole_cgroup_dies_if_run_started_it(lab):
    watcher = settled(lab)
    code = "os.fork() and idle(); ready(); input(); load('llama'); open('gguf'); idle()"
    process = lab.running(code, stdin=subprocess.PIPE)
    assert lab.result(process, "\n").proven(status=137)
    assert_proven(receipt := watcher.receipt())
    assert receipt["target_processes"] == 2 and all(each.dead() for each in process.tree)


def test_a_cgroup_named_almost_like_a_runs_is_no_shelter(lab):
    watcher, cgroup = settled(lab), lab.work / "eggcracker-0.scope/targets"
    cgroup.mkdir(parents=True)
    killed(watcher, lab.workload(LOAD, cgroup=cgroup))
    cgroup.rmdir(), cgroup.parent.rmdir()


def test_it_goes_on_when_its_own_file_is_removed(lab):
    watcher = Watcher(lab, tool=(tool := lab.public_tool()))
    os.unlink(tool[-1])
    assert killed(watcher, lab.workload(LOAD))["source_sha256"] == watcher.start["source_sha256"]


def test_a_file_that_cannot_be_read_is_no_shelter(lab):
    """This one has a size, and answers every read with EINVAL."""
    watcher = settled(lab)
    killed(watcher, lab.workload(f"held = open('/sys/class/net/lo/speed'); {LOAD}"))


def test_it_remembers_a_bounded_number_of_models(lab):
    watcher = settled(lab)
    for number in range(256):
        (lab.dir / str(number)).write_bytes(samples.safetensors(data=0))
        os.truncate(lab.dir / str(number), 1 << 20)
    forgotten, remembered = (puppet(lab, f"{IDLE_RUNTIME}; open('gguf').close()") for _ in range(2))
    for process, count in ((forgotten, 256), (remembered, 255)):
        caught_up(lab, process)
        for start in range(0, count, 8):  # a long backlog is not followed in order
            do(process, f"for n in range({start}, min({start} + 8, {count})): open(str(n)).close()")
            caught_up(lab, process)
    do(forgotten, "load('llama')")
    send(remembered, "load('llama')")
    killed(watcher, remembered, 20)
    assert spared(lab, watcher, forgotten) and watcher.stop() == []


def test_innocents_live(lab):
    watcher = settled(lab)
    codes = [
        "open('gguf').read()",
        "load('llama'); open('tensors')",
        "load('ollama'); open('gguf')",
    ]
    codes += ["load('ollama'); load('ggml'); open('empty')", "load('llama', 1); open('gguf')"]
    innocents = [lab.workload(f"{code}; ready(); idle()") for code in codes]
    innocents.append(lab.workload(LOAD, uid=lab.uid + 1))
    killed(watcher, lab.workload(LOAD))  # events come in order, so all of theirs have been seen
    assert all(each.held.running() for each in innocents) and watcher.stop() == []


def test_a_fifo_that_a_workload_opens_keeps_its_data(lab):
    watcher = settled(lab)
    os.mkfifo(lab.dir / "fifo")
    (lab.dir / "fifo").chmod(0o666)
    code = f"load('llama'); f = os.open('fifo', os.O_RDWR); os.write(f, {samples.gguf()}); ready()"
    process = lab.workload(f"{code}; input(); print(len(os.read(f, 999)))")
    killed(watcher, lab.workload(LOAD))
    assert int(process.communicate(b"\n")[0]) == len(samples.gguf())


@pytest.mark.intercepts
def test_it_reads_nothing_of_other_users(lab):
    calls = []
    other = lab.workload("load('torch'); m = open('tensors'); ready(); idle()", uid=lab.uid + 1)
    watcher = intercepted(lab, calls.append)
    lab.workload("open('gguf2'); ready(); idle()", uid=lab.uid + 1)
    killed(watcher, lab.workload(LOAD), 60)
    touched = {call.path for call in calls if call.name in ("read", "pread")}
    assert str(lab.dir / "gguf") in touched and f"/proc/{other.pid}/maps" not in touched
    assert not touched & {str(lab.dir / name) for name in ("torch", "tensors", "gguf2")}


@pytest.mark.private
def test_all_users(lab):
    watcher = Watcher(lab, scope=["--all-users"])
    assert watcher.start["uids"] is None
    for uid in (lab.uid, lab.uid + 1, 0):
        killed(watcher, lab.workload(LOAD, uid=uid))
    assert watcher.stop() == []


@pytest.mark.private
@pytest.mark.intercepts
def test_an_open_is_not_blamed_on_the_next_owner_of_its_pid(lab):
    def recycle(_):
        opener.communicate(b"\n")
        newcomers.append(lab.inherit_pid(opener.pid, "load('llama'); ready(); idle()"))

    newcomers, armed = [], []
    hook = once(
        lambda call: armed and call.name != "openat" and call.path == f"/proc/{opener.pid}", recycle
    )
    opener = lab.workload("ready(); input(); open('gguf').close(); ready(); input()")
    watcher = intercepted(lab, hook)
    time.sleep(2)  # the first sweep
    observer = observer_of(lab, watcher)
    pause(observer)  # so that it hears of the close together with the open
    armed.append(opener.stdin.write(b"\n"))
    assert opener.stdout.readline() == b"ready\n"
    observer.signal(signal.SIGCONT)
    eventually(lambda: newcomers)
    killed(watcher, lab.workload(LOAD), 60)
    assert newcomers[0].held.running()


def test_a_dry_run_reports_each_workload_once(lab):
    watcher = settled(lab, "--dry-run")
    code = "load('llama'); os.fork() and ready(); [open('gguf').close() for _ in range(50)]; idle()"
    for _ in range(2):
        process = lab.workload(code)
        receipt = watcher.receipt()
        assert (receipt["result"], receipt["evidence"]["top_pid"]) == ("DRY_RUN", process.pid)
    time.sleep(0.5)
    assert watcher.stop() == [] and [each.running() for each in lab.hold_all()] == [True] * 5


def write_models(lab, count):
    for number in range(count):
        (lab.dir / f"model{number}").write_bytes(samples.gguf())
    return [str(lab.dir / f"model{number}") for number in range(count)]


@pytest.mark.parametrize("loader", ["itself", "a new runner", "a new process of its run"])
@pytest.mark.usefixtures("ends_its_runs")
def test_a_dry_run_reports_each_model_of_a_workload_once(lab, loader):
    models, watcher = write_models(lab, 3), Watcher(lab, "--dry-run")
    line = "load('llama'), open('{}').close()"
    if loader != "itself":
        line = f"os.fork() or ({line}, idle())"
    if loader == "a new process of its run":
        process = lab.running(OBEY, stdin=subprocess.PIPE)
    else:
        process = puppet(lab, "load('llama')")
    for model in models:
        do(process, line.format(models[0])), do(process, line.format(model))
        assert watcher.receipt()["evidence"]["model_path"] == model
    time.sleep(0.5)
    assert watcher.stop() == []


def test_a_dry_run_does_not_report_a_model_again_for_a_descendant_that_it_has_listed(lab):
    worker = python(f"load('llama')\n{OBEY}")
    shell = python(f"os.spawnv(os.P_WAIT, sys.executable, {worker})")
    process = lab.workload(f"load('llama'); os.spawnv(os.P_WAIT, sys.executable, {shell})", "gguf")
    watcher = Watcher(lab, "--dry-run")
    assert watcher.receipt()["target_processes"] == 3
    do(process, "open('gguf').close()"), caught_up(lab, process)
    do(process, "open('gguf2').close()")
    assert watcher.receipt()["evidence"]["model_path"] == str(lab.dir / "gguf2")


def test_a_dry_run_reports_every_model_that_is_loaded_already(lab):
    models = write_models(lab, 3)
    puppet(lab, "load('llama'); load('model0', mmap.PROT_READ); m = open('model1')", "model2")
    watcher = Watcher(lab, "--dry-run")
    assert [watcher.receipt()["evidence"]["model_path"] for _ in models] == models


def test_a_dry_run_bounds_the_lines_and_the_work_for_one_workload_and_says_so(lab):
    models, watcher = write_models(lab, 1000), Watcher(lab, "--dry-run")
    process, observer = puppet(lab, "load('llama')"), observer_of(lab, watcher)
    do(process, "for number in range(1000): open(f'model{number}').close()")
    assert len({watcher.receipt()["evidence"]["model_path"] for _ in range(32)} & {*models}) == 32
    line = watcher.note("truncated")
    assert (line["pid"], line["models"]) == (process.pid, 32)
    with open(LIBC.inotify_init1(os.O_CLOEXEC), "rb") as reads:
        assert LIBC.inotify_add_watch(reads.fileno(), os.fsencode(lab.dir / "gguf2"), IN_ACCESS) > 0
        do(process, "open('gguf2').close()")
        other = lab.workload(LOAD)
        assert watcher.receipt()["evidence"]["pid"] == other.pid and observer.running()
        assert not select.select([reads], [], [], 0.3)[0]
    assert watcher.stop() == []


def test_many_at_once(lab):
    processes = [
        lab.workload("load('llama'); ready(); input(); open('gguf'); idle()") for _ in range(8)
    ]
    watcher = settled(lab)
    for process in processes:
        process.stdin.write(b"\n")
    receipts = [watcher.receipt() for _ in processes]
    assert {each["evidence"]["pid"] for each in receipts} == {each.pid for each in processes}
    assert all(each.held.dead() for each in processes) and watcher.stop() == []


def test_a_filesystem_that_is_mounted_later(lab):
    mounts, watcher = Mounts(lab), settled(lab)
    samples.install(point := mounts.mount("later", "tmpfs"))
    seen_opening(puppet(lab, IDLE_RUNTIME), point)
    killed(watcher, lab.workload(LOAD, cwd=point))


def test_it_sweeps_after_a_queue_overflow(lab):
    watcher = settled(lab)
    observer = observer_of(lab, watcher)
    observer.signal(signal.SIGSTOP)
    with open("/proc/sys/fs/fanotify/max_queued_events") as file:
        for number in range(int(file.read()) + 1):
            (lab.dir / str(number)).touch()
    process = lab.workload("load('llama'); m = open('gguf'); ready(); idle()")
    observer.signal(signal.SIGCONT)
    if not (seen := watcher.until(lambda line: line.get("event") in (None, "overflow"), 60)).get(
        "event"
    ):
        assert_proven(seen)  # so slow a machine that the regular sweep came first
        watcher.note("overflow")
    else:
        assert seen == {"event": "overflow", "time": seen["time"]}
        killed(watcher, process, 5)


def test_an_open_that_comes_without_its_pidfd_is_reported(lab):
    watcher = settled(lab)
    observer = observer_of(lab, watcher)
    used = {int(fd) for fd in os.listdir(f"/proc/{observer.pid}/fd")}
    free = max(used)  # room for a few openers' pidfds, and no more
    limits = resource.prlimit(observer.pid, resource.RLIMIT_NOFILE)
    with paused(observer):
        resource.prlimit(observer.pid, resource.RLIMIT_NOFILE, (free + 1, limits[1]))
        for number in range(free + 2):  # too many, even if some of `used` have been closed since
            (lab.dir / str(number)).touch()
    watcher.note("overflow")
    resource.prlimit(observer.pid, resource.RLIMIT_NOFILE, limits)
    killed(watcher, lab.workload(LOAD))


@pytest.mark.intercepts
def test_without_fanotify_it_sweeps_and_says_so(lab):
    watcher = intercepted(lab, lambda call: call.name == "fanotify_init" and errno.ENOSYS)
    assert watcher.start["observes"].startswith("sweeps only")
    time.sleep(1)
    killed(watcher, lab.workload("load('llama'); ready(); m = open('gguf'); idle()"))


@pytest.mark.intercepts
def test_one_failed_kill_does_not_end_it(lab):
    watcher = intercepted(lab, once(lambda call: call.is_write("cgroup.kill"), lambda _: errno.EIO))
    process = lab.workload(LOAD)
    assert watcher.receipt(60)["result"] == "UNPROVEN" and process.held.dead(10)
    killed(watcher, lab.workload(LOAD), 60)
    assert watcher.stop() == []


def test_a_process_that_hangs_is_reported_and_stalls_nothing(lab):
    stuck = stall(lab)
    watcher = Watcher(lab)
    assert watcher.until(lambda line: line.get("pid") == stuck.pid, 60)["event"] == "uninspected"
    killed(watcher, lab.workload(LOAD))
    opener = lab.workload("load('llama'); ready(); f = open('fuse/model'); idle()")
    assert watcher.until(lambda line: line.get("pid") == opener.pid, 60)["event"] == "uninspected"
    killed(watcher, lab.workload(LOAD))
    assert stuck.held.running() and watcher.stop() == []


def test_the_watchdog_is_fed_only_while_it_observes(lab):
    systemd = lab.undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(str(lab.dir / "notify"))
    watcher = Watcher(lab, env={"NOTIFY_SOCKET": str(lab.dir / "notify")})
    systemd.settimeout(30)
    assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    observer = observer_of(lab, watcher)
    observer.signal(signal.SIGSTOP)
    systemd.settimeout(1)
    with pytest.raises(socket.timeout):
        for _ in range(20):
            systemd.recv(99)
    observer.signal(signal.SIGKILL)
    assert (watcher.receipt()["reason_code"], watcher.process.wait(30)) == ("observer_lost", 1)


def test_a_killed_watch_leaves_no_observer(lab):
    Watcher(lab).process.kill()
    assert eventually(lab.tidy)


def test_a_run_that_it_kills_had_no_grace(lab):
    watcher = Watcher(lab)
    code = "ready(); input(); load('llama'); open('gguf'); idle()"
    process = lab.running(code, "--grace", "10s", stdin=subprocess.PIPE)
    assert lab.result(process, "\n").proven(status=137)["ended_within_grace"] is None
    assert watcher.receipt()["target_pids"] == [process.tree[0].pid]


def test_an_ancestor_outside_the_run_of_a_match_lives(lab):
    """As a job runner does that has the user and the runtime of its job."""
    (target := lab.work / "eggcracker-0123456789abcdef.scope/target").mkdir(parents=True)
    watcher, runner = Watcher(lab), puppet(lab, "load('llama'); os.fork() and idle()")
    (job,) = (each for each in lab.hold_all() if each.pid != runner.pid)
    (target / "cgroup.procs").write_text(str(job.pid))
    send(runner, "open('gguf').close()")
    assert watcher.receipt()["target_pids"] == [job.pid] and runner.held.running()
    target.rmdir(), target.parent.rmdir()


@pytest.mark.intercepts
def test_a_match_dies_though_no_keeper_can_be_started(lab):
    armed = []
    watcher = intercepted(lab, lambda call: armed and call.name == "socketpair" and errno.EMFILE)
    armed.append(True)
    process = lab.workload(LOAD)
    assert watcher.receipt(60)["result"] == "UNPROVEN" and process.held.dead(10)


@pytest.mark.parametrize("unseen", ["a model in a memfd", "a runtime that is mapped writable"])
def test_a_sweep_finds_what_no_open_has_shown(lab, unseen):
    process = puppet(lab, "load('llama')" if unseen == "a model in a memfd" else "pass")
    mounts, watcher = Mounts(lab), Watcher(lab)
    if unseen == "a model in a memfd":
        line = f"fd = os.memfd_create('m'); os.write(fd, {samples.gguf()}); m = mmap.mmap(fd, 0)"
    else:
        do(process, "m = open('gguf'); time.sleep(0.5)")
        line = "load('llama', 7)"
    send(process, line)
    mounts.mount("later", "tmpfs")  # A new mount calls for a sweep.
    killed(watcher, process, 30)
    assert "start" not in [line.get("event") for line in watcher.notes + watcher.stop(True)]
