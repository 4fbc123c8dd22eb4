"""A pid that a member once had says nothing of the process that has it now."""

from pathlib import Path

import pytest
from intercept import Intercepted, moves, once
from lab import eventually
from puppets import OBEY, send

pytestmark = [pytest.mark.private, pytest.mark.intercepts]
# The kernel reaps its children, so that their pids are free at once.
PARENT = f"signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n{OBEY}"
BEAR = "os.fork() or (print(os.getpid(), flush=True), idle()); input()"


def bear(lab, parent, line=BEAR):
    send(parent, line)
    child = lab.hold(int(parent.stdout.readline()))
    send(parent, "")
    assert parent.stdout.readline() == b"ready\n"
    return child


def bear_as(lab, parent, pid):
    """Have this parent fork a child under a pid that is about to be free."""

    def attempt():
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
        child = bear(lab, parent)
        return child if child.pid == pid else child.signal(9)

    eventually(lambda: not Path(f"/proc/{pid}").exists())
    return eventually(attempt, 5)


def test_a_new_child_with_a_dead_members_pid_dies(lab):
    def recycle(_):
        first.signal(9)
        second.append(bear_as(lab, top, first.pid))

    top, second = lab.workload(PARENT), []
    first = bear(lab, top)
    other = bear(lab, top)  # It is moved first.
    hook = once(moves, recycle)
    result = Intercepted(lab, hook, "kill", "--pid", top.pid).result()
    assert result.proven() and second[0].dead() and other.dead()


@pytest.mark.parametrize("moment", ["before its list is read", "before its child is held"])
def test_the_child_of_a_stranger_with_a_members_pid_lives(lab, moment):
    def is_moment(call):
        if moment == "before its list is read":
            return call.path == f"/proc/{middle.pid}/task"
        return call.name == "pidfd_open" and call.args[0] == child.pid

    def recycle(_):
        child.signal(9), eventually(lambda: not Path(f"/proc/{child.pid}").exists())
        middle.signal(9)
        stranger = lab.inherit_pid(middle.pid, PARENT)
        strangers.extend([stranger.held, bear_as(lab, stranger, child.pid)])

    top, strangers = lab.workload(PARENT), []
    line = "os.fork() or (os.fork() or print(os.getpid(), flush=True), idle()); input()"
    child = bear(lab, top, line)
    middle = lab.hold(int(Path(f"/proc/{top.pid}/task/{top.pid}/children").read_text()))
    Intercepted(lab, once(is_moment, recycle), "kill", "--pid", top.pid).result().proven()
    assert top.held.dead() and [each.running() for each in strangers] == [True, True]
