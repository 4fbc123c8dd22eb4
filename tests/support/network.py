"""An outer network namespace, so that even a broken boundary sends nothing off the machine."""

import contextlib
import subprocess

from lab import LIBC

IPV4, IPV6 = "192.0.2.1", "2001:db8::1"  # this namespace's own addresses on its test link
CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def private_network():
    """Put the calling thread, and all that it starts, in a namespace with one dead-end link."""
    with open("/proc/thread-self/ns/net") as home:
        assert LIBC.unshare(CLONE_NEWNET) == 0
        try:
            commands = f"""link set lo up
                tuntap add dev test0 mode tun
                address add {IPV4}/32 dev test0
                address add {IPV6}/128 dev test0 nodad
                link set test0 up
            """
            subprocess.run(["ip", "-batch", "-"], input=commands.strip(), text=True, check=True)
            yield
        finally:
            assert LIBC.setns(home.fileno(), CLONE_NEWNET) == 0
