"""Trees, paths and names that once led a kill to the wrong processes, or to a false success."""

import errno
import os
import shutil
import signal

import pytest
from intercept import Intercepted, moves, once
from lab import eventually, state, threads_in
from wrappers import kill_slowly

UNIT = "eggcracker-0123456789abcdef.scope"


@pytest.mark.parametrize("sigchld", ["SIG_DFL", "SIG_IGN"])
def test_a_chain_of_forks_that_outruns_each_listing(lab, sigchld):
    """The top adopts each link of the chain, so the chain never leaves the tree."""
    top = lab.workload(f"""
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
        signal.signal(signal.SIGCHLD, signal.{sigchld})
        os.fork() and idle()
        ready()
        for _ in range(400):
            os.fork() and os._exit(0)
            time.sleep(0.0005)
        idle()""")
    result = lab.tool("kill", "--pid", top.pid)
    assert top.held.dead() and result.status in (0, 1)
    assert result.status == 1 or "populated 0" in (lab.work / "cgroup.events").read_text()


def test_a_name_that_leaves_the_cgroup_namespace(lab):
    """There, /proc names an outside cgroup `/../job`, which is not the namespace's own `/job`."""
    (lab.home / "job").mkdir(), (lab.dir / "cgroups").mkdir()
    namesake = lab.workload("ready(); idle()", cgroup=lab.home / "job")
    inside = ["unshare", "-Cm", "sh", "-c", 'mount -t cgroup2 none cgroups && exec "$@"', "sh"]
    lab.tool("kill", "--cgroup", "0::/../job", prefix=inside).failed(3, "bad_cgroup")
    assert namesake.held.running()


@pytest.mark.intercepts
@pytest.mark.needs("su")
def test_su_above_a_unit_goes_on(lab):
    (unit := lab.work / "job.scope").mkdir()
    script = f"echo $$ >{unit}/cgroup.procs; exec sleep 60"
    wrapper = lab.start([shutil.which("su"), "root", "-s", "/bin/sh", "-c", script])
    eventually(lambda: threads_in(unit))
    kill_slowly(lab, wrapper, "--cgroup", unit)
    eventually(lambda: state(wrapper.pid) == "Z", 5)


def test_a_cgroup_named_like_a_keepers_neither_blocks_nor_widens_a_kill(lab):
    owned = lab.work / f"{UNIT}x" / UNIT
    (owned / "keeper").mkdir(parents=True), (owned / "other").mkdir()
    neighbour = lab.workload("ready(); idle()", cgroup=owned / "other")
    target = lab.workload("os.setsid(); ready(); idle()", cgroup=owned / "keeper")
    tool = lab.launch("kill", "--pid", target.pid)
    assert target.held.dead(10) and neighbour.held.running()
    neighbour.kill()
    lab.result(tool).proven()
    os.rmdir(owned.parent)


def test_a_fifo_beside_the_script_delays_nothing(lab):
    os.mkfifo(lab.dir / "pyproject.toml")
    target = lab.workload("ready(); idle()")
    receipt = lab.tool("kill", "--pid", target.pid, tool=lab.public_tool()).proven()
    assert receipt["source_commit"] is None


@pytest.mark.intercepts
def test_an_idle_target_is_proven_though_it_gains_a_sibling(lab):
    target = lab.workload("ready(); idle()")
    eventually(lambda: state(target.pid) == "S")  # until then it may fault in pages
    siblings = []
    hook = once(moves, lambda _: siblings.append(lab.workload("ready(); idle()")))
    Intercepted(lab, hook, "kill", "--pid", target.pid).result().proven()
    assert siblings[0].held.running()


@pytest.mark.intercepts
def test_a_round_in_which_every_newcomer_has_ended_is_not_the_last(lab):
    """A link of the chain forks and exits just as it is about to be held, and the top adopts."""
    top = lab.workload("""
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
        os.fork() and idle()
        ready()
        for _ in range(9):
            print(os.getpid(), flush=True); input()
            os.fork() and os._exit(0)""")
    links = [lab.hold(int(top.stdout.readline()))]

    def hop():
        top.stdin.write(b"\n")
        assert links[-1].dead(10)
        links.append(lab.hold(int(top.stdout.readline())))

    def hook(call):
        at_link = call.name == "pidfd_open" and call.args[0] == links[-1].pid
        return hop if at_link and len(links) < 4 else None

    Intercepted(lab, hook, "kill", "--pid", top.pid).result().proven()
    assert len(links) == 4 and links[-1].dead()


@pytest.mark.intercepts
def test_a_link_that_slips_away_in_two_rounds_running(lab):
    """The second link is listed while its parent ends, and itself ends as it is next to be held."""
    top = lab.workload("""
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
        os.fork() and idle()
        ready(); print(os.getpid(), flush=True)
        os.fork() and idle()
        print(os.getpid(), flush=True); input()
        os.fork() and os._exit(0)
        print(os.getpid(), flush=True); idle()""")
    links = [lab.hold(int(top.stdout.readline())) for _ in range(2)]
    tries = []

    def hop():
        top.stdin.write(b"\n")
        assert links[1].dead(10)
        links.append(lab.hold(int(top.stdout.readline())))

    def end_the_parent():
        assert links[0].dead(10)

    def hook(call):
        if call.name == "pidfd_open" and call.args[0] == links[0].pid:
            links[0].signal(signal.SIGKILL)
            return end_the_parent
        if call.name == "pidfd_open" and call.args[0] == links[1].pid:
            tries.append(call)
            return {1: lambda: errno.ESRCH, 2: hop}.get(len(tries))  # the first try misses it
        return None

    Intercepted(lab, hook, "kill", "--pid", top.pid).result().proven()
    assert len(links) == 3 and links[2].dead()


@pytest.mark.intercepts
@pytest.mark.needs("nsenter")
def test_a_namespaces_init_that_waits_for_a_wrapper(lab):
    """Until nsenter has reaped its child, init cannot finish exiting."""
    (unit := lab.work / "job.scope").mkdir()
    outer = lab.start(["unshare", "--pid", "--fork", "sleep", "120"], unit)
    (init,) = eventually(lambda: threads_in(unit) - {outer.pid})
    script = f"echo 0 >{unit}/cgroup.procs; exec sleep 120"
    wrapper = lab.start(["nsenter", "--pid", "--target", init, "sh", "-c", script])
    eventually(lambda: len(threads_in(unit)) == 3)
    kill_slowly(lab, wrapper, "--cgroup", unit)
    assert wrapper.wait(30) == -signal.SIGKILL


@pytest.mark.intercepts
def test_a_unit_whose_one_process_has_just_respawned_is_not_called_empty(lab):
    def respawn(_):
        process.stdin.write(b"\n")
        process.wait(30)

    (unit := lab.work / "job.service").mkdir()
    process = lab.workload("ready(); input(); os.fork() or idle()", cgroup=unit)
    hook = once(lambda call: call.name == "pidfd_open" and call.args[0] == process.pid, respawn)
    result = Intercepted(lab, hook, "kill", "--cgroup", unit, "--dry-run").result()
    assert hook.fired and result.receipt["result"] == "DRY_RUN"
