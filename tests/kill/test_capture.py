"""A kill stays true when its target changes, nests or cannot be read in mid-capture."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from intercept import Intercepted, moves, once
from lab import SYSTEMD, eventually, mount_point, remove_cgroup, threads_in

IDLE = "ready(); idle()"
DAEMON = """
if (middle := os.fork()) == 0:
    os.setsid()
    os.fork() and os._exit(0)
    idle()
os.waitpid(middle, 0); ready(); idle()"""
# A line of processes, each the child of the one before. SIGUSR1 makes one of them do its deed.
LINE = """
def announce(): os.write(1, b"%d\\n" % os.getpid())  # print() cannot be re-entered by a deed
def leave(): os._exit(0)
def bear(session=False):
    if os.fork() == 0:
        session and os.setsid()
        announce(); idle()
def daemonize():
    if (middle := os.fork()) == 0:
        bear(); leave()
    os.waitpid(middle, 0); print("reaped", flush=True)
signal.signal(signal.SIGUSR1, lambda *_: exec(sys.argv[2]))
ready()
for _ in range(int(sys.argv[1]) - 1):
    announce()
    os.fork() and idle()
announce(); idle()"""


def line(lab, length, deed, leader=True):
    process = lab.workload(LINE, length, deed, start_new_session=leader)
    return process, [lab.hold(int(process.stdout.readline())) for _ in range(length)]


def opens(held):
    return lambda call: call.name == "pidfd_open" and call.args[0] == held.pid


def kill_under(lab, hook, *arguments):
    return Intercepted(lab, hook, "kill", *arguments).result()


# ---- A tree is what was seen ----


@pytest.mark.intercepts
@pytest.mark.parametrize("leaver", [0, 1], ids=["top", "middle"])
def test_a_descendant_that_was_seen_dies_though_it_is_orphaned_since(lab, leaver):
    def leave(_):
        tree[leaver].signal(signal.SIGUSR1)
        assert tree[leaver].dead(30)

    _, tree = line(lab, 3, "leave()", leader=False)
    kill_under(lab, once(moves, leave), "--pid", tree[0].pid).proven()
    assert all(each.dead() for each in tree) and lab.tidy()


@pytest.mark.intercepts
@pytest.mark.parametrize("leaves", [False, True], ids=["same session", "new session"])
def test_an_orphan_that_was_never_seen_is_a_member_only_by_its_session(lab, leaves):
    def bear_and_leave(_):
        parent.signal(signal.SIGUSR1)
        born.append(lab.hold(int(process.stdout.readline())))
        assert parent.dead(30)

    born, (process, (top, parent)) = [], line(lab, 2, f"bear({leaves}); leave()")
    receipt = kill_under(lab, once(moves, bear_and_leave), "--pid", top.pid).proven()
    assert top.dead() and (born[0].running() if leaves else born[0].dead())
    assert "but not what had left those" in receipt["conclusion"] and "pids" not in receipt


def test_a_server_that_was_left_in_a_members_session_dies(lab):
    """The session's leader is not the top, and its start script is long gone."""
    script = "setsid sh -c 'sh -c \"sleep 120 &\"; echo; exec sleep 120'; exit"
    process = lab.start(["sh", "-c", script], uid=lab.uid, stdout=subprocess.PIPE)
    process.stdout.readline()
    held = lab.hold_all()
    assert lab.tool("kill", "--pid", process.pid).proven()["target_processes"] == len(held) == 3
    assert all(each.dead() for each in held)


def test_the_rest_of_a_process_group_lives(lab):
    """As the other commands of a pipeline, which join the first one's group."""
    first = lab.workload(f"os.setpgid(0, 0); {IDLE}")
    second = lab.workload(f"os.setpgid(0, {first.pid}); {IDLE}")
    assert lab.tool("kill", "--pid", first.pid).proven()["target_processes"] == 1
    assert first.held.dead() and second.held.running()


@pytest.mark.private
def test_a_session_that_holds_the_tool_is_refused(lab):
    """The tool has been orphaned, so the leader is no ancestor of it."""
    script = '(sleep 0.2 && exec "$@" $$ &); exec sleep 120'
    leader = lab.launch("kill", "--pid", prefix=["setsid", "sh", "-c", script, "sh"])
    assert json.loads(leader.stdout.readline())["reason_code"] == "contains_self"
    assert lab.hold(leader.pid).running()


def test_a_busy_job_beside_a_busy_runner_is_proven_every_time(lab):
    busy = "while :; do sleep 0.003; done"
    for _ in range(5):
        script = f"sh -c '{busy}' & echo $!; {busy}"
        runner = lab.start(["sh", "-c", script], uid=lab.uid, stdout=subprocess.PIPE)
        job = lab.hold(int(runner.stdout.readline()))
        assert "pids" not in lab.tool("kill", "--pid", job.pid).proven()
        assert job.dead() and lab.hold(runner.pid).running()
        runner.kill()


@pytest.mark.intercepts
def test_without_lists_of_children_a_tree_is_not_called_dead(lab):
    """As on a kernel without CONFIG_PROC_CHILDREN."""
    _, tree = line(lab, 2, "")
    hook = lambda call: call.path.endswith("/children") and errno.ENOENT  # noqa: E731
    kill_under(lab, hook, "--pid", tree[0].pid).failed(3, "capture_incomplete")
    assert all(each.running() for each in tree)


@pytest.mark.intercepts
@pytest.mark.parametrize("moved", [0, 1, 3])
def test_a_repeat_after_a_crash_in_mid_capture_finds_the_rest(lab, moved):
    def crash(call):
        lab.hold(call.pid).signal(signal.SIGKILL)
        return errno.EIO

    _, tree = line(lab, 4, "", leader=False)
    counter = itertools.count()
    hook = once(lambda call: moves(call) and next(counter) == moved, crash)
    assert kill_under(lab, hook, "--pid", tree[0].pid).status == -signal.SIGKILL
    eventually(lab.tidy)
    assert all(each.running() or each.dead(10) for each in tree)
    lab.tool("kill", "--pid", tree[0].pid).proven()
    assert all(each.dead() for each in tree)


@pytest.mark.intercepts
def test_a_daemon_that_a_living_member_starts_in_mid_capture(lab):
    """The process in between is born and reaped between two listings, and no member ends."""

    def daemonize(_):
        member.signal(signal.SIGUSR1)
        said = b""
        while said.count(b"\n") < 2:
            said += process.stdout.readline()
        born.append(lab.hold(int(said.replace(b"reaped", b""))))

    born, (process, (top, member)) = [], line(lab, 2, "daemonize()")
    kill_under(lab, once(moves, daemonize), "--pid", top.pid).proven()
    assert born[0].dead() and top.dead() and member.dead()


@pytest.mark.intercepts
@pytest.mark.parametrize("moment", ["open", "move"])
def test_a_child_that_merely_ends_spoils_nothing(lab, moment):
    def end_it_as_strangers_are_born(_):
        child.signal(signal.SIGKILL)
        assert child.dead(30)
        neighbour.held.signal(signal.SIGUSR1)
        strangers.append(lab.hold(int(neighbour.stdout.readline())))
        strangers.append(lab.workload(IDLE, uid=lab.uid + 1, start_new_session=True).held)

    strangers, (neighbour, _) = [], line(lab, 1, "bear(True)")
    _, (top, child) = line(lab, 2, "")
    hook = once(opens(child) if moment == "open" else moves, end_it_as_strangers_are_born)
    assert "pids" not in kill_under(lab, hook, "--pid", top.pid).proven()
    assert top.dead() and len(strangers) == 2 and all(each.running() for each in strangers)


# ---- A run as the target ----


@pytest.mark.parametrize("flags", [[], ["--tasks", 9]], ids=["plain", "tasks"])
def test_the_kill_of_a_supervisor_ends_its_whole_run(lab, flags):
    process = lab.running(DAEMON, *flags)
    lab.tool("kill", "--pid", process.pid).proven()
    assert len(process.tree) == 2 and all(each.dead() for each in [*process.tree, process.keeper])
    assert process.poll() == -signal.SIGKILL and lab.tidy()


def test_the_kill_of_a_script_ends_its_run_and_no_other(lab):
    process = lab.running(DAEMON, prefix=["sh", "-c", '"$@"; exit', "sh"])
    other = lab.launch("run", "--user", lab.uid, "--", "sh", "-c", "echo; exec sleep 120")
    other.stdout.readline()
    listed = lab.tool("kill", "--pid", process.pid, "--dry-run").receipt["pids"]
    assert {each.pid for each in process.tree} < set(listed) and other.pid not in listed
    assert lab.tool("kill", "--pid", process.pid).proven()["target_processes"] == len(listed)
    assert all(each.dead() for each in process.tree) and not process.owned.exists()
    other.terminate()
    assert lab.result(other).proven(status=143)["target_processes"] == 1


@pytest.mark.intercepts
def test_a_run_is_cleared_away_though_the_kill_is_unproven(lab):
    process = lab.running(IDLE, "--tasks", 9)
    result = kill_under(lab, once(moves, lambda _: errno.EIO), "--pid", process.pid)
    receipt = result.failed(1, "system_error")
    assert receipt["cleanup_complete"] and process.tree[0].dead() and not lab.leftovers()


# ---- Deep cgroups ----


@pytest.fixture
def nest(lab):
    """Make a chain of cgroups, and return a short path to the last. The lab cannot remove one."""
    levels, names = [], []

    def nest(top, name, depth):
        levels.append(os.open(top, os.O_DIRECTORY))
        for _ in range(depth):
            os.mkdir(name, dir_fd=levels[-1])
            names.append(name)
            levels.append(os.open(name, os.O_DIRECTORY, dir_fd=levels[-1]))
        return Path(f"/proc/{os.getpid()}/fd/{levels[-1]}")

    def removed(name):
        try:
            os.rmdir(name, dir_fd=levels[-1])
        except OSError as error:
            return error.errno == errno.ENOENT
        return True

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    lab.undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    yield nest
    for each in lab.held:
        if each is not lab.bystander:
            each.signal(signal.SIGKILL)
    while levels:
        os.close(levels.pop())
        assert not names or eventually(lambda: removed(names[-1]))
        del names[-1:]


SHAPES = {"1100 deep": ("d", 1100), "past PATH_MAX": ("d" * 200, 30)}


@pytest.mark.parametrize("name", ["job", "job.service"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_cgroup_with_a_process_at_the_bottom_of_a_long_chain(lab, nest, name, shape):
    """What has too long a name to be listed dies all the same, but that is no proof."""
    (top := lab.work / name).mkdir()
    bottom = nest(top, *SHAPES[shape])
    process = lab.workload(IDLE, cgroup=bottom)
    result = lab.tool("kill", "--cgroup", top)
    if shape == "past PATH_MAX":
        assert result.failed(1, "system_error")["result"] == "UNPROVEN" and process.held.dead(10)
    else:
        assert result.proven()["target_processes"] == 1 and process.held.dead()


def test_a_session_leader_whose_cgroup_has_too_long_a_name(lab, nest):
    bottom = nest(lab.work, *SHAPES["past PATH_MAX"])
    process = lab.workload(IDLE, cgroup=bottom, start_new_session=True)
    lab.tool("kill", "--pid", process.pid).proven()
    assert process.held.dead()


def test_a_run_that_has_nested_deeply_is_killed_and_removed(lab, nest):
    process = lab.running(IDLE)
    bottom = nest(process.owned / "target", *SHAPES["1100 deep"])
    (bottom / "cgroup.procs").write_text(str(process.tree[0].pid))
    process.terminate()
    assert lab.result(process).proven(status=143)["descendant_cgroups_checked"] == 1100
    assert process.tree[0].dead() and not process.owned.exists()


@pytest.mark.intercepts
def test_a_child_that_is_orphaned_between_its_listing_and_its_pidfd_dies(lab):
    def orphan(_):
        middle.signal(signal.SIGKILL)
        assert middle.dead(10)

    process, (_, middle, child) = line(lab, 3, "pass", leader=False)
    time.sleep(0.03)  # A process's start is known only to the clock tick.
    result = kill_under(lab, once(opens(child), orphan), "--pid", process.pid)
    assert result.proven() and child.dead()


# ---- An error is not "gone", and spares nothing ----


@pytest.mark.intercepts
@pytest.mark.parametrize("name, failing", [("job", "getdents"), ("job.service", "read")])
def test_a_listing_that_fails_does_not_spare_a_cgroup(lab, name, failing):
    def hook(call):
        armed.append(call.name == "clone")  # before the keeper, a listing is part of a guard
        listing = call.path in (str(cgroup), f"{cgroup}/cgroup.procs")
        return any(armed) and call.name == failing and listing and errno.EIO

    (cgroup := lab.work / name).mkdir()
    armed, process = [], lab.workload(IDLE, cgroup=cgroup)
    result = kill_under(lab, hook, "--cgroup", cgroup)
    assert result.failed(1, "system_error")["result"] == "UNPROVEN"
    assert process.held.dead(10)


@pytest.mark.intercepts
@pytest.mark.parametrize("flags", [[], ["--grace", "1h"]], ids=["plain", "grace"])
def test_a_listing_that_fails_does_not_spare_a_run(lab, flags):
    def hook(call):
        listing = call.name == "read" and call.path.endswith("target/cgroup.procs")
        return bool(held) and listing and errno.EIO

    held, command = [], ["sh", "-c", "echo $$; exec sleep 120"]
    tool = Intercepted(lab, hook, "run", "--user", lab.uid, *flags, "--", *command)
    held.append(lab.hold(int(tool.process.stdout.readline())))
    tool.process.terminate()
    assert tool.result().failed(125, "system_error")["result"] == "UNPROVEN"
    assert held[0].dead() and lab.tidy()


@pytest.mark.intercepts
def test_a_move_that_fails_with_enoent_is_not_a_process_that_has_ended(lab):
    _, tree = line(lab, 2, "")
    result = kill_under(lab, lambda call: moves(call) and errno.ENOENT, "--pid", tree[0].pid)
    assert result.failed(1, "system_error")["result"] == "UNPROVEN"
    assert all(each.dead(10) for each in tree)


@pytest.mark.intercepts
def test_einval_for_a_session_leader_that_has_just_ended(lab):
    """Linux 6.1 and 6.12 answer so while the pid still names a session."""

    def end_it(_):
        leader.signal(signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{leader.pid}").exists())
        return errno.EINVAL

    top = lab.workload("""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps, even while we are frozen
        leader = os.fork() or (os.setsid(), idle())
        sibling = os.fork() or idle()
        ready(); print(leader, sibling, flush=True); idle()""")
    leader, sibling = (lab.hold(int(pid)) for pid in top.stdout.readline().split())
    hook = once(opens(leader), end_it)
    assert kill_under(lab, hook, "--pid", top.pid).proven()["target_processes"] == 2
    assert hook.fired and top.held.dead() and sibling.dead()


@pytest.mark.intercepts
def test_einval_for_a_living_child_is_not_gone(lab):
    def hook(call):
        return opens(child)(call) and errno.EINVAL

    _, (top, child) = line(lab, 2, "")
    assert kill_under(lab, hook, "--pid", top.pid).failed(3, "system_error")["result"] == "REFUSED"
    assert top.running() and child.running()


@pytest.mark.intercepts
@pytest.mark.skipif(SYSTEMD, reason="systemd removes the scope itself")
def test_a_cgroup_that_cannot_be_looked_for_is_not_cleaned_up(lab):
    def hook(call):
        struck.append(call.is_write("cgroup.kill"))
        looks = call.name in ("rmdir", "stat") or (call.name == "newfstatat" and not call.args[3])
        return any(struck) and looks and call.path.endswith(".scope") and errno.EIO

    struck, process = [], lab.workload(IDLE)
    receipt = kill_under(lab, hook, "--pid", process.pid).failed(1, "system_error")
    assert (receipt["result"], receipt["cleanup_complete"]) == ("UNPROVEN", False)
    assert process.held.dead() and lab.leftovers()
    eventually(lambda: all(map(remove_cgroup, lab.leftovers())))


@pytest.mark.intercepts
def test_a_failed_search_for_a_mount_never_leads_to_a_write_elsewhere(lab):
    def hook(call):
        if (call.role, call.name) == (0, "openat") and call.path.endswith("/mountinfo"):
            return next(searches) == failing and errno.EIO
        writes = call.name == "mkdir" or (call.name == "openat" and call.args[2] & os.O_WRONLY)
        if writes and call.path.startswith("/") and not call.path.startswith(allowed):
            astray.append(call.path)
            return errno.EPERM
        return None

    allowed = ("/proc/self/", "/proc/sys/net/ipv4/ping_group_range")  # the run's own namespace's
    allowed += tuple(f"{top}/" for top in (mount_point(), lab.pids) if top)
    command, astray = ["run", "--user", lab.uid, "--tasks", 9, "--", "echo", "ran"], []
    for failing in itertools.count():
        searches = itertools.count()
        result = Intercepted(lab, hook, *command).result()
        assert not astray
        if next(searches) <= failing:
            break
        assert (result.status, result.receipt["result"], result.out) == (125, "REFUSED", "")
    assert failing > 0 and result.proven("EXITED")


# ---- Without root, a dry run decides as the kill does ----


def delegate(lab):
    for path in (lab.home, lab.home / "cgroup.procs"):
        os.chown(path, lab.uid, lab.uid)


@pytest.mark.parametrize("bar", ["other user", "other cgroup", "cgroup of root"])
def test_a_dry_run_is_refused_where_the_kill_is(lab, bar):
    delegate(lab)
    where = {"cgroup": lab.home, "uid": lab.uid + 1} if bar == "other user" else {}
    victim = lab.workload(IDLE, **where)
    target = ["--cgroup", lab.work] if bar == "cgroup of root" else ["--pid", victim.pid]
    for flags in (["--dry-run"], []):
        result = lab.tool("kill", *target, *flags, tool=lab.public_tool(), uid=lab.uid)
        assert result.failed(3, "privilege")["result"] == "REFUSED"
    assert victim.held.running() and threads_in(lab.work) | threads_in(lab.home) == {victim.pid}


@pytest.mark.skipif(SYSTEMD, reason="there, only a user manager delegates")
def test_a_dry_run_is_allowed_where_the_kill_is(lab):
    delegate(lab)
    victim = lab.workload(IDLE, cgroup=lab.home)
    command, options = ["kill", "--pid", victim.pid], {"tool": lab.public_tool(), "uid": lab.uid}
    assert lab.tool(*command, "--dry-run", **options).receipt["pids"] == [victim.pid]
    assert lab.tool(*command, **options).proven()["authority"] == "shared"
    assert victim.held.dead()
