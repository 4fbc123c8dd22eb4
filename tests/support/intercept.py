"""Stop the unmodified tool at each of its system calls, to fail one or to act at that moment.

A seccomp filter hands every listed call to the test. Run as a script, this file installs the
filter and executes its arguments.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import struct
import sys
import threading
import time
from typing import NamedTuple

LIBC = ctypes.CDLL(None, use_errno=True)
# Every call on the acting paths that can fail, by its number on x86-64.
NAMES = """0:read 1:write 3:close 4:stat 5:fstat 6:lstat 7:poll 13:rt_sigaction 16:ioctl 17:pread
    21:access 41:socket 44:sendto 45:recvfrom 46:sendmsg 47:recvmsg 48:shutdown 53:socketpair
    56:clone 59:execve 61:wait4 73:flock 74:fsync 83:mkdir 84:rmdir 87:unlink 89:readlink 105:setuid
    106:setgid 112:setsid 116:setgroups 126:capset 137:statfs 157:prctl 188:setxattr
    191:getxattr 194:listxattr 217:getdents 247:waitid 257:openat 262:newfstatat 269:faccessat
    272:unshare 283:timerfd_create 286:timerfd_settime 289:signalfd 300:fanotify_init
    301:fanotify_mark 302:prlimit 304:open_by_handle_at 424:pidfd_send_signal 434:pidfd_open
    435:clone3 439:faccessat2"""
CALLS = {int(number): name for number, name in (pair.split(":") for pair in NAMES.split())}
PATH_FIRST = {"stat", "lstat", "access", "execve", "mkdir", "rmdir", "readlink", "statfs"}
PATH_SECOND = {"openat", "newfstatat", "faccessat", "faccessat2"}
FD_FIRST = {"read", "write", "close", "fstat", "pread", "fsync", "getdents", "newfstatat"}
RECEIVE, SEND = 0xC0502100, 0xC0182101  # SECCOMP_IOCTL_NOTIF_*


class Call(NamedTuple):
    role: int  # 0 is the supervisor, and its children follow in order of appearance
    pid: int
    name: str
    path: str
    args: tuple

    def is_write(self, suffix):
        return self.name == "write" and self.path.endswith(suffix)


def describe(thread, name, args):
    path = ""
    if name in PATH_FIRST | PATH_SECOND:
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
            raw = os.pread(memory.fileno(), 256, args[name in PATH_SECOND])
        path = os.fsdecode(raw.partition(b"\0")[0])
    if not path and name in FD_FIRST:
        path = os.readlink(f"/proc/{thread}/fd/{args[0]}")
    return path


class Intercepted:
    """The tool under a hook, which sees each Call and returns an errno, "skip" or None."""

    def __init__(self, lab, hook, *arguments, **options):
        self.lab, self.hook, self.error = lab, hook, None
        self.roles, self.begun, self.over = {}, False, False
        self.process = lab.launch(
            *arguments, prefix=[sys.executable, "-I", "-S", __file__], **options
        )
        self.held = lab.hold(self.process.pid)
        while (listener := LIBC.syscall(438, self.held.fd, 99, 0)) < 0:  # pidfd_getfd
            assert not self.held.dead()
            time.sleep(0.002)
        self.server = threading.Thread(target=self.serve, args=(listener,), daemon=True)
        self.server.start()
        lab.undo.callback(self.stop)

    def serve(self, listener):
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while not self.over:
            if not any(event & select.POLLIN for _, event in poller.poll(20)):
                time.sleep(0.002)
                continue
            with contextlib.suppress(OSError):  # the caller was killed meanwhile
                notice = fcntl.ioctl(listener, RECEIVE, bytes(80))
                key, thread, number, *args = struct.unpack("QI4xi12x6Q", notice)
                verdict = self.decide(thread, CALLS[number], args)
                if callable(verdict):  # other processes go on while this one waits for the action
                    threading.Thread(target=self.reply, args=(listener, key, verdict)).start()
                else:
                    self.reply(listener, key, lambda verdict=verdict: verdict)
        os.close(listener)

    def reply(self, listener, key, action):
        verdict = None
        try:
            verdict = action()
        except Exception as error:
            self.error = error
        code = 0 if verdict == "skip" else verdict or 0
        with contextlib.suppress(OSError):
            fcntl.ioctl(listener, SEND, struct.pack("QqiI", key, 0, -code, not verdict))

    def decide(self, thread, name, args):
        if name == "rt_sigaction":  # the command resets SIGCHLD once the interpreter has started
            self.begun = self.begun or (args[0] == 17 and args[1] != 0)
            return None
        try:
            with open(f"/proc/{thread}/cmdline", "rb") as file:
                if not self.begun or b"/eggcracker.py\0" not in file.read():
                    return None  # the workload inherits the filter
            with open(f"/proc/{thread}/status") as file:
                pid = int(file.read().partition("Tgid:")[2].split()[0])
            path = describe(thread, name, args)
        except OSError:
            return None
        try:
            return self.hook(
                Call(self.roles.setdefault(pid, len(self.roles)), pid, name, path, args)
            )
        except Exception as error:
            self.error = error
            return None

    def stop(self):
        self.over = True
        self.server.join()

    def result(self):
        result = self.lab.result(self.process)
        if self.error:
            raise self.error
        return result


def once(condition, action):
    """A hook that acts at the first call that meets the condition."""

    def hook(call):
        if not hook.fired and condition(call):
            hook.fired = True
            return lambda: action(call)
        return None

    hook.fired = False
    return hook


def moves(call):
    """A capture's first move comes once it has listed the tree."""
    return call.role == 0 and call.is_write("target/cgroup.procs")


def install():
    load, equal, give = 0x20, 0x15, 0x06
    program = [(load, 0, 0, 0)]
    program += [(equal, len(CALLS) - index, 0, number) for index, number in enumerate(CALLS)]
    program += [(give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x7FC00000)]  # allow, notify
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    listener = LIBC.syscall(317, 1, 8, struct.pack("HP", len(program), ctypes.addressof(code)))
    os.dup2(listener, 99, inheritable=False)  # where the test fetches it while execve waits


if __name__ == "__main__":
    install()
    os.execv(sys.argv[1], sys.argv[1:])
