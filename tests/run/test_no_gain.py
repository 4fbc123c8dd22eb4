"""A job gets nothing from root. Each act is tried under `setpriv`, and then under `run`."""

import json
import os
import socket

import pytest
from lab import in_mounts, python
from terminal import Terminal

TRY_EACH = r"""
import fcntl, json, resource, struct, termios
def libc(name, *arguments):
    if getattr(ctypes.CDLL(None), name)(*arguments) < 0:
        raise OSError
def require(condition):
    if not condition:
        raise OSError
def reopen(fd, flags):
    os.close(os.open(f"/proc/self/fd/{fd}", flags | os.O_NONBLOCK | os.O_NOCTTY))
def status(key, pid="self"):
    return open(f"/proc/{pid}/status").read().split(f"\n{key}:")[1].split("\n")[0].split()
def cgroups():
    rows = [row.split() for row in open("/proc/mounts")]
    for row in open("/proc/self/cgroup").read().splitlines():
        _, controller, name = row.split(":", 2)
        for _, point, kind, options, *_ in rows:
            if controller in options.split(",") if controller else kind == "cgroup2":
                yield from (point + name, os.path.dirname(point + name))
def may_write_in(folder):
    return any(os.access(path, os.W_OK) for path in [folder, *(e.path for e in os.scandir(folder))])
def attach_tun():
    with open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, 0x400454CA, struct.pack("16sH22x", b"offline", 0x1001))
keeper = os.getppid()
supervisor = int(status("PPid", keeper)[0])
allowed = []
for name, act in json.loads(sys.argv[1]).items():
    try:
        exec(act)
        allowed.append(name)
    except (OSError, ValueError, termios.error):
        pass
with open("allowed", "w") as file:
    json.dump(allowed, file)
"""
ACTS = {
    "nothing": "pass",
    "hold another descriptor": "require(len(os.listdir('/proc/self/fd')) > 4)",
    "have a capability": "require(int(status('CapInh')[0] + status('CapPrm')[0], 16))",
    "have another group": "require({os.getgid(), *os.getgroups()} != {os.getuid()})",
    "become root": "os.seteuid(0)",
    "join root's group": "os.setegid(0)",
    "have a real-time priority": "require(os.sched_getparam(0).sched_priority)",
    "have a better nice value": f"require(os.nice(0) < {os.nice(0)})",
    "have more descriptors": "require(resource.getrlimit(resource.RLIMIT_NOFILE) != (200, 400))",
    "read the journal": "open('journal').close()",
    "write the journal": "open('journal', 'a').close()",
    "change its cgroups": "require(any(map(may_write_in, cgroups())))",
    "open /dev/tty": "open('/dev/tty').close()",
    "rename the host": "socket.sethostname(socket.gethostname())",
    "bind a low port": "socket.socket().bind(('127.0.0.1', 80))",
    "send raw packets": "socket.socket(socket.AF_INET, socket.SOCK_RAW, 1).close()",
    "change a network sysctl": "open('/proc/sys/net/ipv4/ping_group_range', 'w').close()",
    "take over the TUN device": "attach_tun()",
}
for who in ("keeper", "supervisor"):
    ACTS[f"signal the {who}"] = f"os.kill({who}, 0)"
    ACTS[f"read the {who}'s environment"] = f"open(f'/proc/{{{who}}}/environ').close()"
    ACTS[f"list the {who}'s descriptors"] = f"os.listdir(f'/proc/{{{who}}}/fd')"
for fd in range(3):
    ACTS[f"read {fd}"] = f"os.read({fd}, 0)"
    ACTS[f"write {fd}"] = f"os.write({fd}, b'')"
    ACTS[f"reopen to read {fd}"] = f"reopen({fd}, os.O_RDONLY)"
    ACTS[f"reopen to write {fd}"] = f"reopen({fd}, os.O_WRONLY)"
    ACTS[f"reopen to do both to {fd}"] = f"reopen({fd}, os.O_RDWR)"
    ACTS[f"change the mode of {fd}"] = f"os.fchmod({fd}, os.fstat({fd}).st_mode)"
    ACTS[f"type into {fd}"] = f"fcntl.ioctl({fd}, termios.TIOCSTI, b'x')"


def pipes(lab):
    (script, _), (_, output), (_, errors) = ends = [os.pipe() for _ in range(3)]
    for end in (end for pair in ends for end in pair):
        lab.undo.callback(os.close, end)
    return script, output, errors


def opened(lab, path):
    """One file of root's, for reading as the first stream and for writing as the others."""
    flags = (os.O_RDONLY | os.O_NONBLOCK, os.O_WRONLY, os.O_WRONLY)
    fds = [os.open(path, each | os.O_NOCTTY) for each in flags]
    for fd in fds:
        lab.undo.callback(os.close, fd)
    return fds


def node(lab, kind):
    os.mknod(path := lab.dir / os.urandom(4).hex(), kind | 0o600)
    return opened(lab, path)


STREAMS = {
    "pipes": pipes,
    "a file": lambda lab: node(lab, 0o100000),
    "a FIFO": lambda lab: node(lab, 0o010000),
    "a socket": lambda lab: [*map(lab.undo.enter_context, socket.socketpair())][:1] * 3,
    "a terminal": lambda lab: [Terminal(lab).device] * 3,
    "a terminal, one way each": lambda lab: opened(lab, os.ttyname(Terminal(lab).device)),
}


def allowed(lab, wrapper, streams, is_sudo_caller):
    (report := lab.dir / "allowed").write_text("")
    os.chown(report, lab.uid, 0)
    extra = opened(lab, os.devnull) if wrapper[0] != "setpriv" else []  # sudo would close these.
    process = lab.launch(
        *python(TRY_EACH, json.dumps(ACTS)),
        tool=["prlimit", "--nofile=200:400", *wrapper],
        prefix=in_mounts("mount -t tmpfs none /dev/net && mknod -m 666 /dev/net/tun c 10 200"),
        **dict(zip(("stdin", "stdout", "stderr"), STREAMS[streams](lab))),
        env={"SUDO_UID": str(lab.uid)} if is_sudo_caller else {},
        pass_fds=extra,
        start_new_session=True,
        umask=0,
    )
    assert process.wait(60) == 0
    return set(json.loads(report.read_text()))


@pytest.mark.parametrize(
    "streams, is_sudo_caller, flags",
    [
        *((streams, False, []) for streams in STREAMS),
        *((streams, True, []) for streams in STREAMS),
        ("pipes", False, ["--allow-network"]),
        ("pipes", False, ["--block-network", "--tasks", 9]),
    ],
)
def test_run_allows_no_more_than_setpriv(lab, network, streams, is_sudo_caller, flags):
    run = [*lab.public_tool(), "run", "--user", lab.uid, "--quiet", "--journal", "journal", *flags]
    setpriv = ["setpriv", "--reuid", lab.uid, "--regid", lab.uid, "--clear-groups"]
    ours = allowed(lab, [*run, "--"], streams, is_sudo_caller)
    theirs = allowed(lab, setpriv, streams, is_sudo_caller)
    assert {"nothing", "read 0", "write 1"} <= ours & theirs

    # The one exception is to reopen a stream in a direction that the job has already.
    gains = ours - theirs - {f"reopen to {act}" for act in theirs}
    if (streams, is_sudo_caller) == ("a terminal", True):
        # To that end the caller is lent the terminal, as `sudo -u` gives its command one to own.
        lent = ("reopen to do both to", "change the mode of")
        gains -= {f"{act} {fd}" for act in lent for fd in range(3)}
    assert not gains
