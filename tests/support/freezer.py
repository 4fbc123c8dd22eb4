"""A process that will not die."""

import contextlib
import os
import signal

from lab import GUEST, eventually, mount_point, remove_cgroup, require


@contextlib.contextmanager
def unkillable(lab, held):
    """The v1 freezer holds back even SIGKILL."""
    freezer = (mount_point("freezer") or lab.dir / "freezer") / lab.cgroup.name
    if not mount_point("freezer"):
        require(GUEST, "needs the cgroup v1 freezer")
        freezer.parent.mkdir()
        assert os.system(f"mount -t cgroup -o freezer none {freezer.parent}") == 0
        lab.undo.callback(os.system, f"umount {freezer.parent}")
    freezer.mkdir()
    lab.undo.callback(eventually, lambda: remove_cgroup(freezer))
    (freezer / "cgroup.procs").write_text(str(held.pid))
    (freezer / "freezer.state").write_text("FROZEN")
    try:
        eventually(lambda: (freezer / "freezer.state").read_text() == "FROZEN\n")
        yield
        assert not held.dead()
    finally:
        (freezer / "freezer.state").write_text("THAWED")
        held.signal(signal.SIGKILL)
