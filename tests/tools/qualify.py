"""`make qualify`: repeat the endings that matter, and count what must never happen.

Usage: qualify.py [ROUNDS]. Nothing is retried. Probes under load get ten times the rounds.
"""

import collections
import os
import subprocess
import sys

import samples
from lab import PROBE, Lab, eventually, threads_in
from network import IPV4, private_network
from watcher import Watcher

PAIR = "os.fork() or (os.setsid(), idle()); "
COUNTS = ["survivors", "canary deaths", "false successes", "leftovers", "other failures"]


# Each scenario returns the receipt, if one is due, and the processes that it saw running.
def probe(lab, _):
    return lab.tool(PROBE).receipt, []


def network_trip(lab, _):
    code = f"{PAIR}ready(); input(); socket.socket(2, 2).sendto(b'x', ('{IPV4}', 9)); idle()"
    process = lab.running(code, stdin=subprocess.PIPE)
    receipt = lab.result(process, "\n").receipt
    return {
        **receipt,
        "result": receipt["trigger"] == "network" and receipt["result"],
    }, process.tree


def supervisor_sigkill(lab, _):
    process = lab.running(f"{PAIR}ready(); idle()", "--tasks", 9)
    process.kill()
    for each in process.tree:
        each.dead(1)
    process.keeper.dead(1)
    return None, process.tree


def unapproved_load(lab, watcher):
    process = lab.workload(f"load('llama'); {PAIR}ready(); input(); open('gguf').close(); idle()")
    tree = lab.hold_all()
    process.stdin.write(b"\n")
    return watcher.receipt(), tree


def repeat(scenario, rounds, burners=0):
    counts = collections.Counter()
    with Lab() as lab, private_network():
        samples.install(lab.dir)
        watcher = Watcher(lab) if scenario is unapproved_load else None
        for _ in range(burners):
            lab.start(["timeout", "3600", "sh", "-c", "while :; do :; done"], lab.cgroup / "aside")
        for _ in range(rounds):
            receipt, tree = scenario(lab, watcher)
            made = lab.leftovers()
            alive = {each.pid for each in tree if not each.dead()}
            alive = alive.union(*(threads_in(each / "target") for each in made))
            success = receipt and receipt["result"] == "TERMINATED"
            counts["survivors"] += len(alive)
            counts["canary deaths"] += bool(receipt and receipt["canary_survived"] is False)
            counts["canary deaths"] += not lab.bystander.running()
            counts["false successes"] += bool(success and (alive or made))
            counts["other failures"] += bool(receipt and not success)
            try:  # with no supervisor to wait for it, systemd removes the scope in its own time
                eventually(lambda: not lab.leftovers(), 0 if receipt else 1)
            except AssertionError:
                counts["leftovers"] += 1
            if receipt and not success:
                print(receipt)
        if watcher:
            counts["other failures"] += len(watcher.stop())
    name = scenario.__name__ + (" under load" if burners else "")
    print(
        f"{name:<20} {rounds:>5} rounds:",
        ", ".join(f"{counts[key]} {key}" for key in COUNTS),
        flush=True,
    )
    return sum(counts.values())


def main():
    rounds = int(sys.argv[1]) if sys.argv[1:] else 100
    print(f"Linux {os.uname().release}")
    scenarios = (probe, network_trip, supervisor_sigkill, unapproved_load)
    bad = sum(repeat(scenario, rounds) for scenario in scenarios)
    return bool(bad + repeat(probe, 10 * rounds, burners=2 * os.cpu_count()))


if __name__ == "__main__":
    sys.exit(main())
