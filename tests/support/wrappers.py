"""su, sudo and nsenter stop themselves when they see their child stop."""

import time

from intercept import Intercepted, once
from lab import state


def kill_slowly(lab, wrapper, *target):
    """Give a wrapper time to stop between the capture and the kill, and see that it does not."""

    def wait(_):
        time.sleep(0.2)
        assert state(wrapper.pid) != "T"

    hook = once(lambda call: call.is_write("cgroup.kill"), wait)
    Intercepted(lab, hook, "kill", *target).result().proven()
    assert hook.fired
