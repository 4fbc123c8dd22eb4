"""Filesystems for one test, in a mount namespace of its own."""

import os
import subprocess
import sys

from lab import LIBC, ROOT, require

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

    def fuse(self, *flags, name="fuse"):
        """The server of stalled_fs.py. Its `model` is the path of the one file."""
        require(os.path.exists("/dev/fuse"), "needs FUSE")
        point = self.point(name)
        command = [sys.executable, "-I", "-S", ROOT / "tests/support/stalled_fs.py", point, *flags]
        server = self.lab.start(command, stdout=subprocess.PIPE)
        self.lab.undo.callback(server.kill)
        assert server.stdout.readline() == b"ready\n"
        server.model = point / "model"
        return server


def covered_by(watcher, point):
    """What the start line says of a mount, which is nothing if it is watched in the usual way."""
    listed = {each["mount"]: each["covered_by"] for each in watcher.start["coverage"]}
    return listed.get(str(point))


def stall(lab):
    """Start a runtime that names a file which hangs whoever reads it."""
    return lab.workload("load('llama'); ready(); idle()", Mounts(lab).fuse().model)
