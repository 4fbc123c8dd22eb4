"""What `run` makes of its options and its host: durations, output, environment and names."""

import errno
import json
import os
import re
import signal
import subprocess

import pytest
from embedder import embed
from intercept import Intercepted, once
from lab import SYSTEMD, assert_proven, in_mounts, mount_point, python
from network import IPV4, IPV6


def send(port, host=IPV4):
    family = "socket.AF_INET6" if ":" in host else "socket.AF_INET"
    return f"socket.socket({family}, socket.SOCK_DGRAM).sendto(b'x', ('{host}', {port})); idle()"


def test_its_help_has_a_line_for_each_option_and_an_example(lab):
    usage, _, rest = lab.tool("run", "--help").out.partition("\n\n")
    options = set(re.findall(r"--[a-z-]+", usage))
    assert {"--grace", "--quiet"} < options <= set(re.findall(r"(?m)^  (--[a-z-]+)", rest))
    assert "eggcracker run --" in rest


# ---- Durations ----

LONG = ["1e3", "1E+3s", "inf", "INFINITY", "infd", "1e400", "9" * 30 + "d", ".5h", "99.", " +99"]
LONG += ["0x63", "0x1.8p9m", "0", "0e9", "0x0", 1e300, 1e22, 10**30]
TINY = ["1e-9", "1e-400", "0." + "0" * 30 + "1", "1e-7d", "0x1p-30", 1e-7, 5e-324]
BAD = ["nan", "-1", "-1e-9", "-inf", "1e", "1ss", "1 s", "1S", "1_0", "\u0661", "s", "", -0.5]


def endings(lab, durations, argv, option="timeout"):
    """How a run ends with each duration, from one host process."""
    code = f"""
        durations = json.loads({json.dumps(durations)!r})
        receipts = [run({argv}, allow_network=True, {option}=each) for each in durations]
        answer([each.get("reason_code") or each["trigger"] for each in receipts])"""
    return dict(zip(map(repr, durations), embed(lab, code)))


def all_are(durations, ending):
    return dict.fromkeys(map(repr, durations), ending)


@pytest.mark.parametrize("option", ["timeout", "grace"])
def test_long_durations(lab, option):
    durations = [*LONG, float("inf")] if option == "timeout" else ["inf", "1e400", 1e300]
    argv = ["true"] if option == "timeout" else ["sh", "-c", "sleep 0.01 &"]
    assert endings(lab, durations, argv, option) == all_are(durations, "exit")


def test_tiny_durations_are_not_zero(lab):
    assert endings(lab, TINY, ["sleep", "5"]) == all_are(TINY, "timeout")


def test_hexadecimal_durations_beyond_the_range_of_a_float(lab):
    huge, tiny = ["0x1p9999", "0x" + "f" * 300], ["0x1p-9999", "0x0." + "0" * 300 + "1"]
    assert endings(lab, huge, ["true"]) == all_are(huge, "exit")
    assert endings(lab, tiny, ["sleep", "2"]) == all_are(tiny, "timeout")


@pytest.mark.parametrize("option", ["timeout", "grace"])
def test_what_is_no_duration_is_refused(lab, option):
    durations = [*BAD, float("nan"), float("-inf")]
    if option == "timeout":
        durations.remove("")  # the library has always taken it for no deadline
    assert endings(lab, durations, ["true"], option) == all_are(durations, "bad_value")


def test_the_command_line_takes_the_same_durations(lab):
    lab.run("--timeout", "inf", "--grace", "1e3", "--", "true").proven("EXITED")
    lab.run("--grace=-1s", "--", "true").failed(125, "bad_value")


# ---- --quiet ----


def test_quiet_leaves_standard_error_to_the_command(lab):
    result = lab.run("--quiet", "--journal", "journal", "--", "sh", "-c", "printf oops >&2; exit 3")
    assert (result.status, result.err) == (3, "oops")
    assert_proven(json.loads((lab.dir / "journal").read_text().splitlines()[-1]), "EXITED")


def test_quiet_at_a_deadline(lab):
    assert lab.run("--quiet", "--timeout", 0.01, "--", "sleep", 120) == (124, "", "")


def test_quiet_has_one_plain_line_for_a_trip(lab, network):
    result = lab.run("--quiet", "--", *python(send(4711)))
    (line,) = result.err.splitlines()
    assert result.status == 137 and line.startswith("eggcracker: ") and "{" not in line
    assert f"{IPV4}:4711" in line and "--allow-network" in line


def test_a_refusal_is_never_quiet(lab):
    assert lab.run("--quiet", "--", "no-such-command").failed(127, "not_found")


def test_an_unproven_ending_is_never_quiet(lab):
    process = lab.running("ready(); idle()", "--quiet")
    process.keeper.signal(signal.SIGKILL)
    result = lab.result(process)
    assert result.failed(125, result.receipt["reason_code"])["result"] == "UNPROVEN"


# ---- The environment, and the search for the command ----


def test_env_with_a_bare_name_passes_the_callers_value_if_it_has_one(lab):
    flags = [word for name in ("SET", "EMPTY", "UNSET", "HOME") for word in ("--env", name)]
    caller = {"SET": "secret=1", "EMPTY": "", "HOME": "/mine", "OTHER": "x"}
    result = lab.run(*flags, "--", "env", env=caller)
    env = dict(line.split("=", 1) for line in result.out.splitlines())
    assert [env.get(name) for name in [*caller, "UNSET"]] == ["secret=1", "", "/mine", None, None]
    assert result.proven("EXITED") and "secret" not in result.err


@pytest.mark.parametrize(
    "path, status",
    [
        ("missing:plain:roots:folder:closed:good:later", 0),
        ("plain:roots:missing", 126),
        ("missing:empty", 127),
    ],
)
def test_the_first_file_in_path_that_can_be_executed_is_the_command(lab, path, status):
    modes = {"plain": 0o644, "roots": 0o700, "closed": 0o755, "good": 0o755, "later": 0o755}
    for name, mode in modes.items():
        (lab.dir / name).mkdir(0o700 if name == "closed" else 0o755)
        (lab.dir / name / "job").write_text(f"#!/bin/sh\necho {name}\n")
        (lab.dir / name / "job").chmod(mode)
    (lab.dir / "folder" / "job").mkdir(parents=True), (lab.dir / "empty").mkdir()
    path = ":".join(str(lab.dir / name) for name in path.split(":"))
    result = lab.run("--env", f"PATH={path}", "--", "job")
    assert (result.status, result.out) == (status, "" if status else "good\n")
    assert result.receipt.get("reason_code") == {126: "not_executable", 127: "not_found"}.get(
        status
    )


def test_path_is_searched_with_the_rights_of_the_commands_user(lab):
    """Root without its two DAC capabilities stands for root on NFS with root_squash."""
    (folder := lab.dir / "home/bin").mkdir(parents=True)
    (folder / "id").write_text("#!/bin/sh\necho mine\n")
    (folder / "id").chmod(0o755)
    os.chown(folder.parent, lab.uid, lab.uid), folder.parent.chmod(0o750)
    squashed = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]
    flags = ["--allow-network", "--env", f"PATH={folder}:/usr/bin", "--"]
    assert lab.run(*flags, "id", prefix=squashed).out == "mine\n"
    lab.run(*flags, "missing", prefix=squashed).failed(127, "not_found")


# ---- Offline, for programs that stay local ----

# The caller's name is in no hosts file. It is printed again after the run.
NAMED = ["unshare", "--uts", "sh", "-c", 'hostname unlisted && "$@" && hostname', "sh"]


@pytest.mark.needs("hostname")
def test_offline_the_machines_own_name_is_loopback(lab, network):
    code = "print(socket.gethostbyname(socket.gethostname())); socket.getfqdn()"
    result = lab.run("--", *python(code), prefix=NAMED)
    assert result.proven("EXITED") and result.out == "127.0.0.1\nunlisted\n"


@pytest.mark.needs("hostname")
@pytest.mark.parametrize("flags", [[], ["--block-network"]])
@pytest.mark.parametrize(
    "line, name",
    [
        ("127.0.1.1\tbox.example Unlisted # ours", "unlisted"),
        ("192.0.2.7 unlisted", "localhost"),
        ("127.0.1.1 unlisted2 # unlisted", "localhost"),
    ],
)
def test_offline_it_keeps_a_name_that_is_on_loopback(lab, network, flags, line, name):
    (lab.dir / "hosts").write_text(f"127.0.0.1 localhost\n\n{line}\n")
    prefix = [*in_mounts("mount --bind hosts /etc/hosts"), *NAMED]
    assert lab.run(*flags, "--", "hostname", prefix=prefix).out == f"{name}\nunlisted\n"


@pytest.mark.parametrize("flags", [[], ["--block-network"]])
def test_offline_localhost_resolves_and_every_interface_has_an_address(lab, network, flags):
    code = """
        print(socket.getaddrinfo("localhost", 80, socket.AF_INET, flags=socket.AI_ADDRCONFIG)[0][4])
        entry = ctypes.c_void_p()
        assert ctypes.CDLL(None).getifaddrs(ctypes.byref(entry)) == 0
        entry = entry.value
        while entry:
            entry, _name, _flags, address = (ctypes.c_void_p * 4).from_address(entry)
            assert address"""
    result = lab.run(*flags, "--", *python(code))
    assert result.proven("EXITED") and result.out == "('127.0.0.1', 80)\n"


@pytest.mark.needs("hostname")
def test_online_the_machine_keeps_its_name(lab, network):
    assert lab.run("--allow-network", "--", "hostname", prefix=NAMED).out == "unlisted\n" * 2


@pytest.mark.parametrize("host, port", [(IPV4, 53), (IPV6, 5353)])
def test_the_hint_names_a_lookup_only_for_port_53(lab, network, host, port):
    hint = lab.run("--", *python(send(port, host))).proven(status=137)["hint"]
    assert ("name lookup" in hint) == (port == 53) and "--allow-network" in hint


@pytest.mark.intercepts
@pytest.mark.needs("nsenter")
def test_the_boundary_holds_where_ipv6_is_disabled(lab, network):
    def disable(call):
        """A new namespace starts so under ipv6.disable_ipv6=1, or by inheriting the sysctl."""
        script = "cd /proc/sys/net/ipv6/conf && echo 1 | tee all/disable_ipv6 default/disable_ipv6"
        inside = ["nsenter", f"--net=/proc/{call.pid}/ns/net", "sh", "-c", script]
        subprocess.run(inside, check=True, capture_output=True)

    code = f"""
        print(repr(open("/proc/net/if_inet6").read()), flush=True)
        socket.create_connection((server := socket.create_server(("localhost", 0))).getsockname())
        {send(4711)}"""
    hook = once(lambda call: call.name == "openat" and call.path == "/dev/net/tun", disable)
    result = Intercepted(lab, hook, "run", "--user", lab.uid, "--", *python(code)).result()
    assert result.proven(status=137)["network_destination"] == f"{IPV4}:4711"
    assert result.out == "''\n"


@pytest.mark.intercepts
@pytest.mark.skipif(SYSTEMD, reason="there, only a user manager delegates")
@pytest.mark.parametrize("bar", ["unprivileged_userns_clone", "max_user_namespaces", "apparmor"])
def test_forbidden_user_namespaces_are_named_with_the_ways_out(lab, network, bar):
    def forbid(call):
        if bar == "apparmor":  # it allows the namespace, and denies every capability in it
            return call.name == "openat" and call.path.endswith("/setgroups") and errno.EACCES
        return call.name == "unshare" and (errno.ENOSPC if "max" in bar else errno.EPERM)

    for path in (lab.home, lab.home / "cgroup.procs"):
        os.chown(path, lab.uid, lab.uid)
    user = ["setpriv", "--reuid", lab.uid, "--regid", lab.uid, "--clear-groups"]
    tool = ["/usr/bin/env", *user, *lab.public_tool()]
    result = Intercepted(lab, forbid, "run", "--", "echo", "ran", tool=tool).result()
    reason = result.failed(125, "admission")["reason"]
    assert all(words in reason for words in ("user namespaces", "sudo", "--allow-network", bar))
    assert result.out == ""


# ---- Placement ----


@pytest.mark.skipif(SYSTEMD, reason="there, it depends on the caller's unit")
def test_without_systemd_a_run_is_nested_in_the_callers_cgroup(lab):
    result = lab.run("--", "grep", "^0::", "/proc/self/cgroup")
    assert result.proven("EXITED")["placement"] == "nested"
    assert result.out.startswith(f"0::/{lab.home.relative_to(mount_point())}/eggcracker-")
