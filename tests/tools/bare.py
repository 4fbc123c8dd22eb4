"""The yardsticks of the benchmark: plain Python that makes only the kernel calls."""

import os
import signal
import time


def kill_cgroup(cgroup, since=None, pidfds=()):
    """Milliseconds from the first signal, or from `since`, to populated 0."""
    switch = os.open(cgroup / "cgroup.kill", os.O_WRONLY)
    events = os.open(cgroup / "cgroup.events", os.O_RDONLY)
    since = since() if since else time.monotonic()
    for fd in pidfds:
        signal.pidfd_send_signal(fd, signal.SIGSTOP)
    os.write(switch, b"1")
    while b"populated 1" in os.pread(events, 99, 0):
        time.sleep(0.00005)
    elapsed = time.monotonic() - since
    os.close(switch), os.close(events)
    return elapsed * 1000


def kill_tree(pid, cgroup):
    """Freeze, move and kill. Like the receipt's time, this leaves out the first listing."""
    (cgroup / "cgroup.freeze").write_text("1")
    pids, pidfds = [pid], []
    for each in pids:
        pidfds.append(os.pidfd_open(each))
        pids += children(each)
    procs = os.open(cgroup / "cgroup.procs", os.O_WRONLY)
    since = time.monotonic()
    for each in reversed(pids):
        os.write(procs, b"%d" % each)
    assert sum(len(children(each)) for each in pids) == len(pids) - 1  # No fork was missed.
    elapsed = kill_cgroup(cgroup, lambda: since, pidfds)
    for fd in (procs, *pidfds):
        os.close(fd)
    return elapsed


def children(pid):
    with open(f"/proc/{pid}/task/{pid}/children", "rb") as file:
        return [int(child) for child in file.read().split()]


def probe(cgroup):
    """A forked parent and child, like the probe's."""
    out, into = os.pipe()
    if (parent := os.fork()) == 0:
        try:
            (cgroup / "cgroup.procs").write_text("0")
            if os.fork() == 0:
                os.write(into, b"%d" % os.getpid())
            time.sleep(60)
        finally:
            os._exit(0)
    pidfds = [os.pidfd_open(parent), os.pidfd_open(int(os.read(out, 16)))]
    time.sleep(0.001)
    elapsed = kill_cgroup(cgroup, pidfds=pidfds)
    os.waitpid(parent, 0)
    for fd in (out, into, *pidfds):
        os.close(fd)
    return elapsed


def read_every_maps():
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/maps", "rb") as file:
                file.read()
        except OSError:
            pass
