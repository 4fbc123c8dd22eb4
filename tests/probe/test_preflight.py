import os
import subprocess

import pytest
from intercept import Intercepted
from lab import eventually, in_mounts, mount_point, state

REQUIRED = ["proc", "pidfd", "cgroup2", "cgroup_kill", "privilege", "service_manager"]
OPTIONAL = ["offline_boundary", "task_limit", "fanotify"]


def verdicts(receipt):
    assert receipt["changes_made"] is False
    for check in receipt["checks"]:
        assert check["seen"] and bool(check["fix"]) == (check["ok"] is False)
        assert check["required"] == (check["name"] not in OPTIONAL)
    return {check["name"]: check["ok"] for check in receipt["checks"]}


def test_a_capable_host_passes(lab):
    result = lab.tool("--preflight-only", "--operator", "nobody")
    assert (result.status, result.receipt["result"], result.err) == (0, "PREFLIGHT_PASSED", "")
    assert verdicts(result.receipt) == dict.fromkeys([*REQUIRED, "operator", *OPTIONAL], True)


@pytest.mark.intercepts
def test_it_changes_nothing(lab):
    calls = []
    assert Intercepted(lab, calls.append, "--preflight-only").result().status == 0
    writing = os.O_WRONLY | os.O_RDWR | os.O_CREAT
    assert not [call for call in calls if call.name == "openat" and call.args[2] & writing]
    assert not {call.name for call in calls} & {"mkdir", "clone", "clone3", "execve", "unshare"}
    assert [call.args[1] for call in calls if call.name == "pidfd_send_signal"] == [0]


@pytest.mark.parametrize("operator", ["root", "0", "no-such-user", "3999999"])
def test_the_operator_is_a_real_account_other_than_root(lab, operator):
    receipt = lab.tool("--operator", operator, "--preflight-only").failed(3, "operator")
    assert receipt["result"] == "PREFLIGHT_BLOCKED"


def test_every_failure_is_reported(lab):
    prefix = [*in_mounts(f"umount {mount_point()}"), "setpriv", "--reuid", lab.uid]
    result = lab.tool(
        "--preflight-only", "--operator", "root", prefix=prefix, tool=lab.public_tool()
    )
    found = verdicts(result.failed(3, "cgroup2"))
    assert [found[name] for name in ("cgroup2", "privilege", "operator", "fanotify")] == [False] * 4
    assert found["pidfd"] is True and found["cgroup_kill"] is None


def test_an_optional_feature_does_not_block(lab):
    prefix = in_mounts("mount -t tmpfs none /dev/net")
    result = lab.tool("--preflight-only", prefix=prefix)
    assert result.status == 0 and verdicts(result.receipt)["offline_boundary"] is False


@pytest.mark.parametrize("name", ["pyproject.toml", ".git/HEAD", "named-by-head"])
def test_it_opens_no_fifo_or_device_that_lies_beside_the_script(lab, name):
    """In /tmp anyone can put one there. A FIFO shows an open, because that wakes its writer."""
    (lab.dir / ".git").mkdir()
    (lab.dir / ".git/HEAD").write_text("ref: ../named-by-head\n")
    (lab.dir / "pyproject.toml").write_text('[project]\nname = "eggcracker"\n')
    (lab.dir / name).unlink(missing_ok=True)
    os.mkfifo(lab.dir / name), (lab.dir / name).chmod(0o666)
    writer = lab.workload(f"ready(); os.open({name!r}, os.O_WRONLY)")
    eventually(lambda: state(writer.pid) == "S")
    result = lab.tool("--preflight-only", tool=lab.public_tool())
    assert (result.status, result.receipt["source_commit"]) == (0, None)
    with pytest.raises(subprocess.TimeoutExpired):
        writer.wait(0.5)
