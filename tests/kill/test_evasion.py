"""Trees, paths and names that once led a kill to the wrong processes, or to a false success."""

import errno
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from intercept import Intercepted, once
from lab import eventually, state, threads_in

UNIT = "eggcracker-0123456789abcdef.scope"


def is_stop(call):
    return call.name == "pidfd_send_signal" and call.args[1] == signal.SIGSTOP


def nudge(top):
    top.stdin.write(b"\n")
    assert top.stdout.readline() == b"ready\n"


def assert_lost(lab, result):
    """The receipt lists all that is left."""
    assert set(result.failed(1, "capture_incomplete")["pids"]) == threads_in(lab.work) != set()


DOUBLE_FORK = """
def work(first=lambda: None):
    ready(); os.read(0, 1)
    if os.fork() == 0:
        first(); os.fork() or idle()
        os._exit(0)
    os.wait(); ready(); idle()
"""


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
def test_su_above_a_unit_is_woken(lab):
    (unit := lab.work / "job.scope").mkdir()
    script = f"echo $$ >{unit}/cgroup.procs; exec sleep 60"
    wrapper = lab.start([shutil.which("su"), "root", "-s", "/bin/sh", "-c", script])
    eventually(lambda: threads_in(unit))

    def let_it_stop(_):
        eventually(lambda: state(wrapper.pid) == "T")

    hook = once(lambda call: call.is_write("cgroup.kill"), let_it_stop)
    Intercepted(lab, hook, "kill", "--cgroup", unit).result().proven()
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


@pytest.mark.intercepts
def test_a_double_fork_that_is_reaped_between_two_listings(lab):
    """No member is seen to come or go: only the reaper's count of page faults has changed."""
    top = lab.workload(f"{DOUBLE_FORK}work()")
    hook = once(is_stop, lambda _: nudge(top))
    assert_lost(lab, Intercepted(lab, hook, "kill", "--pid", top.pid).result())


HOP = "for _ in range(999): os.fork() and os._exit(0); time.sleep(0.003)"
NO_ZOMBIES = "ctypes.CDLL(None).sigaction(17, (ctypes.c_int * 38)(*[0] * 34, 2), None)"
ORPHAN = """
def orphan():
    parent = os.getpid()
    os.fork() and os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    ready()
"""
# name: what the member does first, and then between the listing and its stop
LOSSES = {
    "an orphan that hops": ("", f"orphan()\n{HOP}"),
    "the only member of its user": ("os.setuid(uid + 1)", "orphan()"),
    "SA_NOCLDWAIT": (NO_ZOMBIES, "os.fork() and idle(); orphan()"),
}


@pytest.mark.intercepts
@pytest.mark.parametrize("loss", LOSSES)
def test_orphans_that_are_hard_to_see(lab, loss):
    first, then = LOSSES[loss]
    code = f"{ORPHAN}uid = {lab.uid}\nif os.fork(): os.setuid(uid); idle()\n{first}\n"
    code += f"os.getuid() or os.setuid(uid); ready(); input()\n{then}\nidle()"
    top = lab.workload(code, uid=0)
    eventually(lambda: os.stat(f"/proc/{top.pid}").st_uid == lab.uid)
    hook = once(is_stop, lambda _: nudge(top))
    Intercepted(lab, hook, "kill", "--pid", top.pid).result().failed(1, "capture_incomplete")


VFORKER = r"""
#include <signal.h>
#include <unistd.h>
int main(void) {
    char byte;
    alarm(60);
    signal(SIGCHLD, SIG_IGN);
    while (read(0, &byte, 1) == 1)
        if (vfork() == 0) {
            execl("/bin/sh", "sh", "-c", "sleep 60 & echo $$ $!", (char *)0);
            _exit(1);
        }
}"""


@pytest.mark.intercepts
@pytest.mark.needs("gcc")
def test_an_orphan_of_a_vfork_that_leaves_no_zombie(lab):
    """Neither of the top's counts of page faults changes."""

    def serve(_):
        top.stdin.write(b"\n")
        shell, orphan = map(int, top.stdout.readline().split())
        born.append(lab.hold(orphan))
        eventually(lambda: not os.path.exists(f"/proc/{shell}"))

    subprocess.run(["gcc", "-xc", "-", "-o", lab.dir / "top"], input=VFORKER, text=True, check=True)
    born, top = [], lab.start([lab.dir / "top"], uid=lab.uid, stdin=-1, stdout=-1, bufsize=0)
    serve("once before, so that no page is new")
    result = Intercepted(lab, once(is_stop, serve), "kill", "--pid", top.pid).result()
    assert result.failed(1, "capture_incomplete")["pids"] == [born[1].pid]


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
    hook = once(is_stop, lambda _: siblings.append(lab.workload("ready(); idle()")))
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
def test_a_double_fork_by_a_process_whose_main_thread_has_exited(lab):
    top = lab.workload(
        f"{DOUBLE_FORK}threading.Thread(target=work).start(); ctypes.CDLL(None).syscall(60, 0)"
    )
    eventually(lambda: state(top.pid) == "Z")
    hook = once(is_stop, lambda _: nudge(top))
    assert_lost(lab, Intercepted(lab, hook, "kill", "--pid", top.pid).result())


@pytest.mark.intercepts
def test_a_daemon_that_drops_root_in_a_user_namespace(lab):
    top = lab.workload(f"""{DOUBLE_FORK}
assert ctypes.CDLL(None).unshare(0x10000000) == 0  # CLONE_NEWUSER
work(lambda: os.setuid(1))""")
    Path(f"/proc/{top.pid}/uid_map").write_text(f"0 {lab.uid} 2")
    hook = once(is_stop, lambda _: nudge(top))
    assert_lost(lab, Intercepted(lab, hook, "kill", "--pid", top.pid).result())


@pytest.mark.intercepts
@pytest.mark.parametrize("then", [NO_ZOMBIES, "os.setsid()"], ids=["SA_NOCLDWAIT", "setsid"])
def test_a_child_that_is_born_during_the_first_listing(lab, then):
    """It is born after /proc is listed and before its parent is read, and later orphans its own."""
    top = lab.workload(f"""{ORPHAN}
ready(); os.read(0, 1)
if os.fork() == 0:
    os.read(0, 1); orphan(); idle()
{then}; ready(); idle()""")

    def bear(_):
        nudge(top)
        eventually(lambda: state(top.pid) == "S")

    def hook(call):
        if call.name == "getdents" and call.path == "/proc":
            listings.append(call)
        return born(call) or orphaned(call)

    listings, orphaned = [], once(is_stop, lambda _: nudge(top))
    born = once(lambda call: listings and call.path == f"/proc/{top.pid}/stat", bear)
    assert_lost(lab, Intercepted(lab, hook, "kill", "--pid", top.pid).result())


@pytest.mark.intercepts
def test_a_chain_that_no_listing_catches_below_a_top_that_keeps_no_zombies(lab):
    """The top adopts each link. Each forks and is gone just as it is about to be read."""
    top = lab.workload(f"""
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
        {NO_ZOMBIES}
        os.fork() and idle()
        ready()
        for _ in range(20):
            print(os.getpid(), flush=True); input()
            os.fork() and os._exit(0)""")
    links, moves = [int(top.stdout.readline())], []
    eventually(lambda: state(top.pid) == "S")

    def hop():
        top.stdin.write(b"\n")
        eventually(lambda: not os.path.exists(f"/proc/{links[-1]}"))
        links.append(int(top.stdout.readline()))

    def hook(call):
        if call.is_write("target/cgroup.procs"):
            moves.append(call)
        if moves and call.path == f"/proc/{top.pid}/status":  # the rounds are over
            moves.append(None)
        return hop if None not in moves and call.path == f"/proc/{links[-1]}/stat" else None

    assert_lost(lab, Intercepted(lab, hook, "kill", "--pid", top.pid).result())


@pytest.mark.intercepts
@pytest.mark.needs("nsenter")
def test_a_namespaces_init_that_waits_for_a_stopped_wrapper(lab):
    """nsenter stops with its child, and until it has reaped that, init cannot finish exiting."""
    (unit := lab.work / "job.scope").mkdir()
    outer = lab.start(["unshare", "--pid", "--fork", "sleep", "120"], unit)
    (init,) = eventually(lambda: threads_in(unit) - {outer.pid})
    script = f"echo 0 >{unit}/cgroup.procs; exec sleep 120"
    wrapper = lab.start(["nsenter", "--pid", "--target", init, "sh", "-c", script])
    eventually(lambda: len(threads_in(unit)) == 3)
    hook = once(
        lambda call: call.is_write("cgroup.kill"),
        lambda _: eventually(lambda: state(wrapper.pid) == "T") and None,
    )
    assert Intercepted(lab, hook, "kill", "--cgroup", unit).result().proven()
    assert wrapper.wait(30) == -signal.SIGKILL
