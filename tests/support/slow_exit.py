"""A process that takes many seconds to exit, as one with tens of GiB does on an idle host."""

import contextlib
import os
from pathlib import Path

from lab import GUEST

SIZE = (400 if GUEST else 1000) << 20
LARGE = f"""
os.setsid()
memory = mmap.mmap(-1, {SIZE}, flags=mmap.MAP_SHARED | 0x8000)  # MAP_POPULATE
ready(); idle()"""
BUSY = "signal.alarm(60); os.sched_setaffinity(0, [0]); ready()\nwhile True: pass"


def has_begun_to_exit(held):
    """Reading its status would borrow its memory, and the last holder of that has to free it."""
    return not os.path.exists(f"/proc/{held.pid}/exe")


def renice(held, value):
    with contextlib.suppress(OSError):  # It may be gone, and the kernel may have no autogroups.
        if not held.dead():
            os.setpriority(os.PRIO_PROCESS, held.pid, value)
            Path(f"/proc/{held.pid}/autogroup").write_text(str(value))


@contextlib.contextmanager
def starved(lab, held):
    """Meanwhile a process that runs LARGE gets about a seventieth of a CPU."""
    os.sched_setaffinity(held.pid, [0])
    if (weight := lab.cgroup / "cpu.weight").exists():  # The run is then a scope, outside the lab.
        weight.write_text("5000")
    else:
        renice(held, 19)
    busy = lab.workload(BUSY, cgroup=lab.cgroup / "aside", start_new_session=True)
    try:
        yield
    finally:
        busy.kill()
        renice(held, 0)
