"""The guest's systemd."""

import subprocess

from lab import eventually, mount_point

TESTER = 1000


def systemctl(*words):
    return subprocess.run(["systemctl", *words], capture_output=True, text=True).stdout.strip()


def pair_in(lab, cgroup):
    return eventually(lambda: len(held := lab.hold_all(mount_point() / cgroup[1:])) == 2 and held)
