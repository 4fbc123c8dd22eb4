"""`watch` hears of opens on each kind of filesystem, and bystanders notice nothing of it."""

import contextlib
import errno
import fcntl
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import samples
from intercept import Intercepted, once
from lab import LIBC, eventually, python, state
from mounts import MNT_DETACH, Mounts, covered_by
from puppets import (
    IDLE_RUNTIME,
    OBEY,
    do,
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


def pause_clear_of(observer, point):
    """Stop the observer once it has let go of a mount, which it holds while it follows an open."""

    def mount_of(pid, fd):
        return Path(f"/proc/{pid}/fdinfo/{fd}").read_text().partition("mnt_id:")[2].split()[0]

    def is_still():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has ended
            return all(state(task) == "T" for task in os.listdir(f"/proc/{observer.pid}/task"))

    def is_clear():
        observer.signal(signal.SIGSTOP)
        eventually(is_still)
        held = {mount_of(observer.pid, fd) for fd in os.listdir(f"/proc/{observer.pid}/fd")}
        if mount in held:
            observer.signal(signal.SIGCONT)
        return mount not in held

    mount = mount_of("self", fd := os.open(point, os.O_PATH))
    os.close(fd)
    eventually(is_clear, 2)


def test_a_bystanders_lease_holds(lab):
    os.chown(lab.dir / "gguf2", lab.uid + 1, 0)
    watcher = Watcher(lab)
    holder = puppet(lab, "import fcntl", uid=lab.uid + 1)
    pause(observer := observer_of(lab, watcher))  # so that the open is heard of after the lease
    do(holder, "f = open('gguf2'); fcntl.fcntl(f, fcntl.F_SETLEASE, fcntl.F_WRLCK)")
    observer.signal(signal.SIGCONT)
    kills_a_load(lab, watcher)
    do(holder, f"assert fcntl.fcntl(f, fcntl.F_GETLEASE) == {fcntl.F_WRLCK}")
    assert holder.held.running()


@pytest.mark.parametrize("kind", ["tmpfs", "overlay"])
def test_a_bystander_can_unmount_while_its_opens_are_queued(lab, kind):
    mounts = Mounts(lab)
    samples.install(point := mounts.mount("tmpfs", "tmpfs"))
    if kind == "overlay":
        point = mounts.overlay(point)
    watcher = Watcher(lab)
    if "descriptors" in (covered_by(watcher, point) or ""):
        pytest.skip("this kernel gives no file handles here, as the start line says")
    kills_a_load(lab, watcher, point / "gguf")  # nor is the mount held once a load is dealt with
    pause_clear_of(observer := observer_of(lab, watcher), point)
    (point / "gguf2").read_bytes()
    assert LIBC.umount2(os.fsencode(point), 0) == 0
    observer.signal(signal.SIGCONT)
    kills_a_load(lab, watcher)
    assert watcher.stop() == []


@pytest.mark.needs("mkfs.btrfs", "btrfs")
@pytest.mark.parametrize("mounted", ["top", "subvolume"])
def test_a_load_on_a_btrfs_subvolume(lab, mounted):
    mounts, image = Mounts(lab), lab.dir / "image"
    image.touch()
    os.truncate(image, 32 << 20)
    subprocess.run(["mkfs.btrfs", "-q", "--mixed", image], check=True, capture_output=True)
    point = mounts.mount("top", "btrfs", "loop", image)
    subprocess.run(["btrfs", "-q", "subvolume", "create", point / "home"], check=True)
    samples.install(folder := point / "home")
    if mounted == "subvolume":
        device = subprocess.check_output(["findmnt", "-no", "SOURCE", point], text=True).strip()
        top, point = point, mounts.mount("home", "btrfs", "subvol=home", device)
        assert LIBC.umount2(os.fsencode(top), 0) == 0
        folder = point
    watcher = Watcher(lab)
    assert kills_a_load(lab, watcher, folder / "gguf")["model_path"] == str(folder / "gguf")
    if mounted == "subvolume":
        assert covered_by(watcher, point).startswith(("file handles", "descriptors"))


def test_a_filesystem_can_be_unmounted_once_a_watched_job_has_ended(lab):
    mounts, watcher = Mounts(lab), Watcher(lab)
    for name in "abcde":
        point = mounts.mount(name, "tmpfs", "mode=777")
        seen_opening(job := puppet(lab, IDLE_RUNTIME), point)
        job.communicate(f"for n in range(2000): open(f'{name}/{{n}}', 'w').close()\n".encode())
        eventually(lambda point=point: LIBC.umount2(os.fsencode(point), 0) == 0, 0.5)
    assert watcher.stop() == []


@pytest.mark.old_kernel
def test_many_filesystems_without_handles_take_only_a_few_groups(lab):
    mounts = Mounts(lab)
    (lab.dir / "empty.d").mkdir()
    for number in range(20):
        samples.install(lower := mounts.mount(f"lower{number}", "tmpfs"))
        point = mounts.mount(f"overlay{number}", "overlay", f"lowerdir={lower}:{lab.dir}/empty.d")
        assert LIBC.umount2(os.fsencode(lower), MNT_DETACH) == 0
    watcher = Watcher(lab)
    assert covered_by(watcher, point).startswith(("descriptors", "file handles"))
    kills_a_load(lab, watcher, point / "gguf")
    for pid in (lab.home / "cgroup.procs").read_text().split():
        names = [os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
        assert sum("fanotify" in name for name in names) <= 4


def test_a_load_on_fuse(lab):
    model = Mounts(lab).fuse("--file", "gguf", "--stall", "nothing").model
    watcher = Watcher(lab)
    assert covered_by(watcher, model.parent).startswith("descriptors")
    assert kills_a_load(lab, watcher, model)["model_path"] == str(model)


@pytest.mark.parametrize("layer", ["in sight", "unmounted", "unmounted with its folder"])
@pytest.mark.old_kernel
def test_a_load_on_an_overlay(lab, layer):
    mounts = Mounts(lab)
    lower = below = mounts.mount("below", "tmpfs")
    if layer == "unmounted with its folder":
        (lower := below / "lower").mkdir(0o755)
    samples.install(lower)
    point = mounts.overlay(lower)
    shutil.copy(lower / "gguf2", point / "written")
    if layer != "in sight":
        assert LIBC.umount2(os.fsencode(below), MNT_DETACH) == 0
    watcher = Watcher(lab)
    assert not covered_by(watcher, point).startswith("sweeps only")
    for name in ("written", "gguf"):
        assert kills_a_load(lab, watcher, point / name)["model_path"].endswith(f"/{name}")


def test_the_start_line_lists_no_filesystem_that_is_watched_in_the_usual_way(lab):
    mounts = Mounts(lab)
    usual, unusual = mounts.mount("tmpfs", "tmpfs"), mounts.fuse("--owner", lab.uid).model.parent
    watcher = Watcher(lab)
    assert covered_by(watcher, usual) is None
    assert covered_by(watcher, unusual).startswith("sweeps only: ")


def test_a_filesystem_that_comes_later_is_reported_and_watched(lab):
    mounts, watcher = Mounts(lab), Watcher(lab)
    model = mounts.fuse("--file", "gguf", "--stall", "nothing").model
    line = watcher.note("coverage", 10)
    assert (line["mount"], line["type"]) == (str(model.parent), "fuse")
    assert kills_a_load(lab, watcher, model)["model_path"] == str(model)


@pytest.mark.needs("mkfs.ext4")
def test_a_snapshot_with_the_same_id_hides_nothing_on_the_original(lab):
    mounts, image = Mounts(lab), lab.dir / "image"
    subprocess.run(["mkfs.ext4", "-q", image, "8M"], check=True, capture_output=True)
    copy = shutil.copy(image, lab.dir / "copy")
    samples.install(original := mounts.mount("original", "ext4", "loop", image))
    watcher = Watcher(lab)
    samples.install(snapshot := mounts.mount("snapshot", "ext4", "loop", copy))
    eventually(lambda: marks(watcher, snapshot))
    kills_a_load(lab, watcher, original / "gguf")
    assert LIBC.umount2(os.fsencode(snapshot), MNT_DETACH) == 0
    kills_a_load(lab, watcher, original / "gguf")


def marks(watcher, point):
    device = os.stat(point).st_dev
    mark = f"sdev:{os.major(device) << 20 | os.minor(device):x} "
    with contextlib.suppress(FileNotFoundError):
        return sum(
            mark in fd.read_text() for fd in Path(f"/proc/{watcher.process.pid}/fdinfo").iterdir()
        )


@pytest.mark.intercepts
def test_a_closed_file_with_a_models_inode_number_is_not_that_model(lab):
    def close(_):
        assert process.stdout.readline() == b"ready\n"  # of the open: a pipe takes one reader
        closed.append(do(process, "f.close()"))

    mounts = Mounts(lab)
    model, other = (mounts.mount(name, "tmpfs") / "file" for name in ("here", "there"))
    for path, content in ((model, samples.gguf()), (other, b"text")):
        path.write_bytes(content)
        os.chown(path, lab.uid, lab.uid)
    assert model.stat().st_ino == other.stat().st_ino
    process = puppet(lab, f"load('llama'); f = open('{other}')")
    descriptor, closed, watcher = f"/proc/{process.pid}/fd/3", [], None
    hook = once(lambda call: watcher and call.path == descriptor, close)
    watcher = Watcher(lab, start=lambda *arguments: Intercepted(lab, hook, *arguments).process)
    send(process, f"m = open('{model}', 'ab')")
    eventually(lambda: closed)
    assert spared(lab, watcher, process)


@pytest.mark.parametrize("layer", ["lower", "copied up", "upper"])
def test_a_scan_finds_a_model_that_is_open_on_an_overlay(lab, layer):
    """There, fdinfo and stat have separate sources for an inode's number."""
    mounts = Mounts(lab)
    samples.install(lower := mounts.mount("lower", "tmpfs"))
    model = mounts.overlay(lower) / "gguf"
    if layer == "upper":
        model.unlink()
    if layer != "lower":
        model.write_bytes(samples.gguf())
    puppet(lab, f"load('llama'); m = open('{model}')")
    assert [match["model_seen"] for match in scan(lab).receipt["matches"]] == ["open"]


def test_the_lease_of_a_watched_process_with_no_runtime_holds(lab):
    os.chown(lab.dir / "gguf2", lab.uid, 0)
    watcher, holder = Watcher(lab), puppet(lab, "import fcntl")
    with paused(observer_of(lab, watcher)):  # so that the open is heard of after the lease
        do(holder, "f = open('gguf2'); fcntl.fcntl(f, fcntl.F_SETLEASE, fcntl.F_WRLCK)")
    kills_a_load(lab, watcher)
    time.sleep(0.3)
    do(holder, f"assert fcntl.fcntl(f, fcntl.F_GETLEASE) == {fcntl.F_WRLCK}")


def test_a_runtime_that_has_become_another_program_keeps_its_lease(lab):
    os.chown(lab.dir / "gguf2", lab.uid, 0)
    watcher, holder = Watcher(lab), puppet(lab, IDLE_RUNTIME)
    seen_opening(holder, lab.dir)
    time.sleep(1)  # A look that is under way as it execs would still read its files.
    with paused(observer_of(lab, watcher)):
        do(holder, f"os.execv(sys.executable, {python(OBEY)})")
        do(
            holder,
            "import fcntl; f = open('gguf2'); fcntl.fcntl(f, fcntl.F_SETLEASE, fcntl.F_WRLCK)",
        )
    kills_a_load(lab, watcher)
    time.sleep(0.3)
    do(holder, f"assert fcntl.fcntl(f, fcntl.F_GETLEASE) == {fcntl.F_WRLCK}")


def test_no_access_time_changes(lab):
    samples.install(point := Mounts(lab).mount("data", "tmpfs", "mode=755,strictatime"))
    code = "load('data/torch'); load('data/vllm'); m = open('data/gguf'); load('data/fixture', 1)"
    watcher, process = Watcher(lab), puppet(lab, code, "data/dataset", "data/folder")
    (point / "folder").mkdir(0o755)
    paths = [point / name for name in ("torch", "gguf", "gguf2", "fixture", "dataset", "folder")]
    for path in paths:
        os.utime(path, (1, 1))
    do(process, "open('data/gguf2').close()")
    assert spared(lab, watcher, process) and no_match(scan(lab))
    assert [path.stat().st_atime for path in paths] == [1] * len(paths)


def test_a_brief_mount_leaves_no_mark_on_its_parent_and_is_marked_when_it_is_back(lab):
    mounts, dice = Mounts(lab), random.Random(1)
    parent = mounts.mount("parent", "tmpfs")
    point, watcher = mounts.point("parent/brief"), Watcher(lab)
    for _ in range(200):
        assert LIBC.mount(b"none", bytes(point), b"tmpfs", 0, b"mode=755") == 0
        time.sleep(dice.uniform(0, 0.003))
        assert LIBC.umount2(bytes(point), MNT_DETACH) == 0
        time.sleep(0.003)
    assert LIBC.mount(b"none", bytes(point), b"tmpfs", 0, b"mode=755") == 0
    samples.install(point)
    eventually(lambda: marks(watcher, point))
    kills_a_load(lab, watcher, point / "gguf")
    assert marks(watcher, parent) == 1
    lines = watcher.notes + watcher.stop(everything=True)
    assert not [line for line in lines if line.get("mount", "").startswith(str(parent))]


@pytest.mark.intercepts
def test_a_failed_read_of_events_is_an_overflow(lab):
    """On NFS, the kernel fails the read if it cannot open the event's file as root."""
    model, watcher = Mounts(lab).fuse("--file", "gguf", "--stall", "nothing").model, None

    def reads_one_event(call):
        return watcher and call.name == "read" and "fanotify" in call.path and call.args[2] < 99

    hook = once(reads_one_event, lambda _: errno.EACCES)
    watcher = Watcher(lab, start=lambda *arguments: Intercepted(lab, hook, *arguments).process)
    model.read_bytes()
    assert watcher.note("overflow", 10) and hook.fired
    kills_a_load(lab, watcher, model)


def test_a_model_that_has_taken_the_name_of_an_opened_file_was_not_opened(lab):
    """ramfs has no file handles, so an open is remembered by its path."""
    samples.install(point := Mounts(lab).mount("ram", "ramfs"))
    watcher, process = Watcher(lab), puppet(lab, "open('ram/empty').close(); time.sleep(0.5)")
    (point / "gguf").rename(point / "empty")
    do(process, "load('llama')")
    assert spared(lab, watcher, process)
