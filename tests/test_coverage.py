"""`watch` hears of opens on each kind of filesystem, and bystanders notice nothing of it."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import samples
from conftest import require
from intercept import Intercepted, once
from lab import LIBC, ROOT, eventually, state
from test_loads import do, kills_a_load, pause, puppet, scan, send, spared
from watcher import Watcher

CLONE_FS, CLONE_NEWNS, MNT_DETACH = 0x200, 0x20000, 2


class Mounts:
    """Mounts in the lab's folder. The test has a mount namespace of its own meanwhile, so that
    nothing else on the machine pins them or hangs on them."""

    def __init__(self, lab):
        self.lab = lab
        lab.undo.callback(self.leave, os.open("/proc/self/ns/mnt", os.O_RDONLY), os.getcwd())
        assert LIBC.unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)

    def leave(self, namespace, cwd):
        assert LIBC.unshare(CLONE_FS) == 0  # or setns refuses, once there are threads
        assert LIBC.setns(namespace, CLONE_NEWNS) == 0
        os.close(namespace)
        os.chdir(cwd)

    def point(self, name):
        (point := self.lab.dir / name).mkdir(0o755)
        self.lab.undo.callback(LIBC.umount2, os.fsencode(point), MNT_DETACH)
        return point

    def mount(self, name, kind, options="mode=755", source="none"):
        point = self.point(name)
        subprocess.run(["mount", "-t", kind, "-o", options, source, point], check=True)
        return point

    def overlay(self, lower):
        for name in ("upper", "scratch"):
            (self.lab.dir / name).mkdir(0o755)
        options = f"lowerdir={lower},upperdir={self.lab.dir}/upper,workdir={self.lab.dir}/scratch"
        return self.mount("overlay", "overlay", options)

    def fuse(self, *flags):
        """The server of stalled_fs.py. Its `model` is the path of the one file."""
        require(os.path.exists("/dev/fuse"), "needs FUSE")
        point = self.point("fuse")
        command = [sys.executable, "-I", "-S", ROOT / "tests/support/stalled_fs.py", point, *flags]
        server = self.lab.start(command, stdout=subprocess.PIPE)
        self.lab.undo.callback(server.kill)
        assert server.stdout.readline() == b"ready\n"
        server.model = point / "model"
        return server


@pytest.fixture(autouse=True)
def files(lab):
    samples.install(lab.dir)


def observer_of(lab, watcher):
    """The children that mark filesystems end soon after the start, and the observer is left."""

    def only_child():
        pids = set(map(int, (lab.home / "cgroup.procs").read_text().split()))
        pids.discard(watcher.process.pid)
        return len(pids) == 1 and pids.pop()

    return lab.hold(eventually(only_child))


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


def covered_by(watcher, point):
    """What the start line says of a mount, which is nothing if it is watched in the usual way."""
    listed = {each["mount"]: each["covered_by"] for each in watcher.start["coverage"]}
    return listed.get(str(point))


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
        return any(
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
