"""`revoke` says REVOKED only when no run of that approval is alive, or can still begin."""

import errno
import os
import shutil
import signal

import pytest
from approving import STATE, approve, serve, start_run
from freezer import unkillable
from intercept import Intercepted, moves, once
from lab import SYSTEMD, assert_proven, eventually, in_mounts, mount_point, remove_cgroup

pytestmark = pytest.mark.usefixtures("files", "ends_its_runs")
CAT = ["sh", "-c", "echo ready; exec cat"]
REVOKE = ["revoke", "chat", *STATE]
RUN = ["run", "--approval", "chat", *STATE]


def revoked(lab, process):
    receipt = lab.tool(*REVOKE).receipt
    assert receipt["result"] == "REVOKED" and len(receipt["kills"]) == 1, receipt
    assert_proven(receipt["kills"][0])
    assert process.held.dead() and lab.result(process).status == 137


def blindfold(name):
    own_cgroups = in_mounts(f"umount -l {mount_point()} && mount -t cgroup2 none {mount_point()}")
    return {
        "no admin": ["setpriv", "--bounding-set", "-sys_admin"],
        "user namespace": ["unshare", "--user", "--map-root-user"],
        "cgroup namespace": ["unshare", "--cgroup", *own_cgroups],
        "no cgroup2": in_mounts(f"umount -l {mount_point()}"),
    }[name]


@pytest.mark.parametrize("name", ["no admin", "user namespace", "cgroup namespace", "no cgroup2"])
def test_where_it_cannot_see_the_runs_it_refuses_and_changes_nothing(lab, name):
    process = serve(lab, command=CAT)
    result = lab.tool(*REVOKE, prefix=blindfold(name), tool=lab.public_tool())
    result.failed(3, "cgroup2" if "cgroup" in name else "privilege")
    assert (lab.dir / "state/chat.json").exists() and process.held.running()


def test_from_another_pid_namespace_it_is_unproven(lab):
    process = serve(lab, command=CAT)
    prefix = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    lab.tool(*REVOKE, prefix=prefix).failed(1, "approval")
    assert process.held.running()
    revoked(lab, process)


@pytest.mark.skipif(SYSTEMD, reason="the container would find the host's systemd")
@pytest.mark.parametrize("record", ["whole", "emptied", "symlink"])
def test_from_a_container_it_is_unproven_while_a_run_outside_holds_the_record(lab, record):
    process, path = serve(lab, command=CAT), lab.dir / "state/chat.json"
    if record == "emptied":
        path.write_text("")
    if record == "symlink":
        path.symlink_to(path.rename(lab.dir / "moved"))
    prefix = [*blindfold("cgroup namespace"), "unshare", "--pid", "--fork", "--mount-proc"]
    assert "outside" in lab.tool(*REVOKE, prefix=prefix).failed(1, "approval")["reason"]
    assert process.held.running()
    revoked(lab, process)


@pytest.mark.skipif(SYSTEMD, reason="the container would find the host's systemd")
def test_from_a_container_it_succeeds_if_no_run_holds_the_record(lab):
    assert approve(lab, command=CAT).status == 0
    prefix = [*blindfold("cgroup namespace"), "unshare", "--pid", "--fork", "--mount-proc"]
    assert lab.tool(*REVOKE, prefix=prefix).receipt["result"] == "REVOKED"


@pytest.mark.intercepts
def test_without_the_record_a_failed_search_is_still_a_doubt(lab):
    process = serve(lab, command=CAT)
    (lab.dir / "state/chat.json").unlink()
    result = Intercepted(lab, lambda call: call.name == "getxattr" and errno.EIO, *REVOKE).result()
    assert result.failed(1, "approval") and process.held.running()


@pytest.mark.intercepts
def test_a_run_that_ends_by_itself_meanwhile_is_no_doubt(lab):
    process = serve(lab, command=CAT)
    hook = once(
        lambda call: call.name == "openat" and call.path.endswith("/cgroup.kill"),
        lambda _: lab.result(process).status,
    )
    receipt = Intercepted(lab, hook, *REVOKE).result().receipt
    assert (receipt["result"], receipt["kills"]) == ("REVOKED", [])


def test_another_attribute_on_a_run_is_not_taken_for_a_mark(lab):
    process = serve(lab, command=CAT)
    os.setxattr(lab.leftovers().pop() / "target", "user.note", b"no JSON")
    os.setxattr(lab.leftovers().pop() / "target", "trusted.note", b"no JSON")
    assert lab.tool("revoke", "other", *STATE).failed(3, "approval")["result"] == "REFUSED"
    revoked(lab, process)


FAILURES = {
    "reading a mark": (lambda call: call.name == "getxattr", errno.EIO),
    "the kill": (lambda call: call.name == "socketpair", errno.EMFILE),
}


@pytest.mark.intercepts
@pytest.mark.parametrize("step", FAILURES)
def test_it_can_be_repeated_after_a_failure(lab, step):
    process, (is_step, error) = serve(lab, command=CAT), FAILURES[step]
    result = Intercepted(lab, lambda call: is_step(call) and error, *REVOKE).result()
    assert "revoke it again" in result.failed(1, "approval")["reason"] and process.held.running()
    lab.tool(*RUN).failed(125, "approval")
    revoked(lab, process)
    lab.tool(*REVOKE).failed(3, "approval")


@pytest.mark.intercepts
@pytest.mark.parametrize("step", ["the record is gone", "the run is about to be moved"])
def test_it_can_be_repeated_after_a_crash(lab, step):
    def is_step(call):
        if step == "the record is gone":
            return not (lab.dir / "state/chat.json").exists()
        return moves(call)

    process = serve(lab, command=CAT)
    hook = once(is_step, lambda call: lab.hold(call.pid).signal(signal.SIGKILL) or errno.EIO)
    assert Intercepted(lab, hook, *REVOKE).result().status == -signal.SIGKILL
    assert not process.held.dead()
    revoked(lab, process)


STEPS = {
    "hashing": lambda call: call.name == "read" and call.path.endswith("/gguf"),
    "not yet marked": lambda call: call.name == "mkdir" and call.path.endswith("/target"),
    "marked": lambda call: call.name == "timerfd_create",
    "the last check is past": lambda call: call.name == "timerfd_settime",
}


@pytest.mark.intercepts
@pytest.mark.parametrize("step", STEPS)
def test_a_launch_that_is_under_way_is_never_released(lab, step):
    def revoke(_):
        assert lab.tool(*REVOKE).receipt["result"] == "REVOKED"

    assert approve(lab, command=["echo", "ran"]).status == 0
    hook = once(STEPS[step], revoke)
    result = Intercepted(lab, hook, *RUN).result()
    assert hook.fired and result.out == "" and result.status in (125, 137), result


@pytest.mark.intercepts
def test_a_new_approval_of_that_name_does_not_release_the_revoked_launch(lab):
    def replace(_):
        assert lab.tool(*REVOKE).receipt["result"] == "REVOKED"
        assert approve(lab, command=["echo", "other"]).status == 0

    assert approve(lab, command=["echo", "ran"]).status == 0
    result = Intercepted(lab, once(STEPS["hashing"], replace), *RUN).result()
    assert result.failed(125, "approval") and result.out == ""


def test_the_run_of_another_approval_lives(lab):
    assert approve(lab, name="other", command=CAT).status == 0
    other = start_run(lab, "--approval", "other")
    revoked(lab, serve(lab, command=CAT))
    assert other.held.running()


def test_the_same_name_in_another_state_folder_is_another_approval(lab):
    process = serve(lab, command=CAT)
    shutil.copytree(lab.dir / "state", lab.dir / "other")
    receipt = lab.tool("revoke", "chat", "--state-dir", "other").receipt
    assert (receipt["result"], receipt["kills"]) == ("REVOKED", []) and process.held.running()
    revoked(lab, process)


def test_a_repeat_finds_the_survivor_that_the_first_try_moved(lab):
    process = serve(lab, command=CAT)
    with unkillable(lab, process.held):
        for _ in range(2):
            kills = lab.tool(*REVOKE).failed(1, "approval")["kills"]
            assert [process.held.pid] in [kill.get("pids") for kill in kills]
    assert process.held.dead(10) and lab.result(process).status == 137
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())))


@pytest.mark.skipif(SYSTEMD, reason="systemd removes an empty scope")
def test_a_run_that_is_empty_is_skipped(lab):
    process = serve(lab, command=CAT)
    with unkillable(lab, process.held):
        lab.tool(*REVOKE).failed(1, "approval")
    assert lab.result(process).status == 137
    receipt = lab.tool(*REVOKE).receipt
    assert (receipt["result"], receipt["kills"]) == ("REVOKED", [])
    eventually(lambda: all(map(remove_cgroup, lab.leftovers())))


@pytest.mark.intercepts
def test_a_run_that_another_kill_takes_meanwhile_is_followed(lab):
    def take(_):
        lab.tool("kill", "--pid", process.held.pid).failed(1, "survivors")

    process = serve(lab, command=CAT)
    hook = once(lambda call: call.name == "openat" and call.path.endswith("/cgroup.kill"), take)
    with unkillable(lab, process.held):
        kills = Intercepted(lab, hook, *REVOKE).result().failed(1, "approval")["kills"]
        assert [kill["pids"] for kill in kills] == [[process.held.pid]]
    assert lab.result(process).status == 137
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())))


@pytest.mark.intercepts
def test_a_survivor_stays_where_it_is_if_its_mark_cannot_go_with_it(lab):
    process = serve(lab, command=CAT)
    with unkillable(lab, process.held):
        first = Intercepted(lab, lambda call: call.name == "setxattr" and errno.ENOMEM, *REVOKE)
        assert first.result().failed(1, "approval")["kills"][0]["result"] == "UNPROVEN"
        kills = lab.tool(*REVOKE).failed(1, "approval")["kills"]
        assert [process.held.pid] in [kill.get("pids") for kill in kills]
    assert process.held.dead(10) and lab.result(process).status == 137
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())))


@pytest.mark.parametrize("named", ["supervisor", "command", "scope"])
def test_it_finds_the_survivor_of_any_kill(lab, named):
    process = serve(lab, command=CAT)
    target = {
        "supervisor": ["--pid", process.pid],
        "command": ["--pid", process.held.pid],
        "scope": ["--cgroup", lab.leftovers().pop()],
    }[named]
    with unkillable(lab, process.held):
        lab.tool("kill", *target).failed(1, "survivors")
        kills = lab.tool(*REVOKE).failed(1, "approval")["kills"]
        assert [process.held.pid] in [kill.get("pids") for kill in kills]
    assert process.held.dead(10) and process.wait(30)
    eventually(lambda: SYSTEMD or all(map(remove_cgroup, lab.leftovers())))


@pytest.mark.parametrize("how", ["bound", "renamed"])
def test_the_state_folder_under_another_name_is_the_same(lab, how):
    process, prefix = serve(lab, command=CAT), ()
    if how == "bound":
        (lab.dir / "other").mkdir()
        prefix = in_mounts("mount --bind state other")
    else:
        (lab.dir / "state").rename(lab.dir / "other")
    receipt = lab.tool("revoke", "chat", "--state-dir", "other", prefix=prefix).receipt
    assert (receipt["result"], len(receipt["kills"])) == ("REVOKED", 1)
    assert process.held.dead() and lab.result(process).status == 137


def test_someone_elses_cgroup_with_too_long_a_name_is_no_doubt(lab):
    process, folder, name = (
        serve(lab, command=CAT),
        os.open(lab.cgroup / "aside", os.O_DIRECTORY),
        "d" * 200,
    )
    lab.undo.callback(os.close, folder)
    for _ in range(25):
        os.mkdir(name, dir_fd=folder)
        lab.undo.callback(os.rmdir, name, dir_fd=folder)
        folder = os.open(name, os.O_DIRECTORY, dir_fd=folder)
        lab.undo.callback(os.close, folder)
    revoked(lab, process)
