"""`make bench`: each speed target beside its yardstick, from one run. ARGS picks sections.

Times that end at "empty" are taken by this process, and a loader writes down its own last moment.
"""

import os
import resource
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import time
from pathlib import Path

import bare
import peers
import samples
from embedder import embedder
from lab import LIBC, PROBE, PYTHON, ROOT, Lab, assert_proven, eventually, python, threads_in
from mounts import Mounts
from network import IPV4, private_network
from puppets import start_workers
from watcher import Watcher

sys.path.insert(0, str(ROOT))
import eggcracker

median = statistics.median


def p95(values):
    return sorted(values)[int(0.95 * len(values)) - 1]


def show(what, value, unit, limit=None, beside=""):
    verdict = "" if limit is None else f"{'ok' if value <= limit else 'MISSED'} (at most {limit})"
    print(f"{what:<50} {value:8.2f} {unit:<3} {verdict:<22} {beside}", flush=True)


def ratio(what, ours, theirs, limit=None):
    ours, theirs = median(ours), median(theirs)
    show(what, ours / theirs, "x", limit, f"{ours:.2f} ms against {theirs:.2f} ms")


def timed(action, *arguments, **options):
    start = time.monotonic()
    action(*arguments, **options)
    return (time.monotonic() - start) * 1000


def command(*argv):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return timed(subprocess.run, list(map(str, argv)), check=True, **quiet)


def fresh(lab):
    (cgroup := lab.cgroup / os.urandom(4).hex()).mkdir()
    return cgroup


def sleepers(lab, count):
    """A shell and its sleeping children, in a cgroup of their own."""
    script = f"for i in $(seq {count - 1}); do sleep 600 & done; echo; wait"
    process = lab.start(["sh", "-c", script], cgroup := fresh(lab), lab.uid, stdout=subprocess.PIPE)
    process.stdout.readline()
    time.sleep(0.3)
    return process.pid, cgroup


def quiet_down(lab):
    """Wait until init has reaped the last tree."""
    eventually(lambda: not lab.pids or int((lab.pids / "pids.current").read_text()) < 99, 120)


def start_up(lab):
    tool = [PYTHON, "-I", "-S", ROOT / "eggcracker.py"]
    rows = {"whole probe": [*tool, PROBE], "run -- true": [*tool, "run", "--", "true"]}
    rows["timeout 9 true"] = ["timeout", 9, "true"]
    if shutil.which("bwrap"):
        rows["bwrap --unshare-all true"] = ["bwrap", "--bind", "/", "/", "--unshare-all", "true"]
    for name, argv in rows.items():
        pairs = [(command(*argv), command(*tool[:3], "-c", "pass")) for _ in range(30)]
        ratio(f"{name} / interpreter start", *zip(*pairs), 15 if argv[0] == PYTHON else None)
    pairs = [(eggcracker.probe()["trigger_to_empty_ms"], bare.probe(fresh(lab))) for _ in range(60)]
    ratio("probe trigger_to_empty_ms / bare", *zip(*pairs), 3)


def kill(lab):
    def ours(flag, count):
        quiet_down(lab)
        pid, cgroup = sleepers(lab, count)
        receipt = lab.tool("kill", flag, pid if flag == "--pid" else cgroup).proven()
        assert receipt["target_processes"] == count
        return receipt["trigger_to_empty_ms"]

    def theirs(flag, count):
        quiet_down(lab)
        pid, cgroup = sleepers(lab, count)
        return bare.kill_tree(pid, fresh(lab)) if flag == "--pid" else bare.kill_cgroup(cgroup)

    for flag, limit in (("--cgroup", 1.1), ("--pid", 1.3)):
        small, yardstick = zip(*((ours(flag, 1000), theirs(flag, 1000)) for _ in range(9)))
        ratio(f"kill {flag}, 1,000 processes / bare", small, yardstick, limit)
        large, large_yardstick = zip(
            *((ours(flag, 10_000), theirs(flag, 10_000)) for _ in range(3))
        )
        ratio(f"kill {flag}, 10,000 / 1,000", large, small, 12)
        ratio("  the bare loop, 10,000 / 1,000", large_yardstick, yardstick)
    quiet_down(lab)
    _, _, usage = os.wait4(lab.launch("kill", "--pid", sleepers(lab, 10_000)[0]).pid, 0)
    show("kill --pid, 10,000: peak memory", usage.ru_maxrss / 1024, "MB", 50)
    quiet_down(lab)


def small_tree(lab):
    def kills():
        tops = (sleepers(lab, 3)[0] for _ in range(15))
        return [timed(eggcracker.kill_tree, top) for top in tops]

    alone, (_, cgroup) = kills(), sleepers(lab, 10_000)
    ratio("kill_tree of 3, beside 10,000 others / alone", kills(), alone, 1.2)
    bare.kill_cgroup(cgroup), quiet_down(lab)


def installed(lab):
    source, venv = lab.dir / "source", lab.dir / "venv"
    source.mkdir()
    for name in ("eggcracker.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([PYTHON, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "-q", "install", source], check=True)
    script = [PYTHON, "-I", "-S", ROOT / "eggcracker.py"]
    for words in ([PROBE], ["run", "--", "true"]):
        pairs = [
            (command(venv / "bin/eggcracker", *words), command(*script, *words)) for _ in range(30)
        ]
        ratio(f"pip's command / the script: {words[0][:14]}", *zip(*pairs), 1.6)


def hosted(lab):
    """Twenty runs of sleep in a host that keeps changing its heap of 100 MB."""
    code = """
        heap, (cancel, button) = bytearray(100 << 20), os.pipe()
        for number in range(20):
            heap[::4096] = bytes([number + 1]) * (len(heap) // 4096)
            threading.Thread(target=run, args=[["sleep", "60"]], kwargs={"cancel": cancel}).start()
            time.sleep(0.1)
        time.sleep(2); ready(); input(); os.write(button, b"x")"""
    host = lab.launch(tool=embedder(lab, code), stdin=subprocess.PIPE)
    host.stdout.readline()
    keepers = [pid for owned in lab.leftovers() for pid in threads_in(owned / "keeper")]
    memory = sum(field(pid, "smaps_rollup", "Pss") for pid in keepers) / 1024
    show("memory of each waiting run's keeper (PSS)", memory / 20, "MB")
    lab.result(host, "\n")
    times = [timed(eggcracker.run, ["true"], user=lab.uid) for _ in range(100)]
    show("run(['true']) in a host, median", median(times), "ms")


def overload(lab):
    """The whole command beside a target of 64 busy loops, which end by themselves."""

    def beside_loops(argv):
        script = "for i in $(seq 64); do (while :; do :; done) & done; echo; wait"
        hogs = ["timeout", "-sKILL", 30, "sh", "-c", script]
        process = lab.start(hogs, cgroup := fresh(lab), lab.uid, stdout=subprocess.PIPE)
        process.stdout.readline()
        time.sleep(0.3)
        elapsed = command(*argv(process.pid))
        bare.kill_cgroup(cgroup)
        return elapsed

    tool = [PYTHON, "-I", "-S", ROOT / "eggcracker.py"]
    compiles = [*tool[:3], "-c", f"compile(open({str(tool[3])!r}, 'rb').read(), '', 'exec')"]
    pairs = [
        (beside_loops(lambda pid: [*tool, "kill", "--pid", pid]), beside_loops(lambda _: compiles))
        for _ in range(5)
    ]
    ratio("kill --pid under load / start and compile", *zip(*pairs), 1.7)


def emptied(cgroup):
    """The time at which a cgroup is first seen empty, or gone."""
    events = os.open(cgroup / "cgroup.events", os.O_RDONLY)

    def when():
        try:
            while b"populated 1" in os.pread(events, 99, 0):
                time.sleep(0.0001)
        except OSError:
            pass
        os.close(events)
        return time.monotonic()

    return when


def endings(lab):
    # The workload reports the time just before it sends.
    send = "s = socket.socket(2, 2); os.fork() or idle(); ready(); input(); "
    send += f"print(time.monotonic(), flush=True); s.sendto(b'x', ('{IPV4}', 9)); idle()"
    ours, theirs = [], []
    with private_network(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind((IPV4, 9))
        for _ in range(60):
            process = lab.running(send, stdin=subprocess.PIPE)
            when = emptied(process.owned / "target")
            process.stdin.write("\n"), process.stdin.flush()
            ours.append((when() - float(process.stdout.readline())) * 1000)
            lab.result(process).proven(status=137)
            process = lab.workload(send, cgroup=(cgroup := fresh(lab)))
            process.stdin.write(b"\n")
            sent = process.stdout.readline
            theirs.append(
                bare.kill_cgroup(cgroup, lambda at=sent: listener.recv(1) and float(at()))
            )
    show("packet to empty, p95", p95(ours), "ms", 5, f"bare {p95(theirs):.2f} ms")

    ours, theirs = [], []
    for _ in range(40):
        process = lab.running("os.fork() or idle(); ready(); idle()", "--timeout", 0.3)
        when, deadline = emptied(process.owned / "target"), timer_deadline(process.pid)
        time.sleep(deadline - time.monotonic() - 0.002)
        ours.append((when() - deadline) * 1000)
        lab.result(process).proven(status=124)
        lab.workload("os.fork() or idle(); ready(); idle()", cgroup=(cgroup := fresh(lab)))
        deadline = time.monotonic() + 0.1
        theirs.append(
            bare.kill_cgroup(cgroup, lambda at=deadline: time.sleep(at - time.monotonic()) or at)
        )
    show("deadline to empty, p95", p95(ours), "ms", 5, f"bare {p95(theirs):.2f} ms")

    process = lab.running("ready(); idle()", "--timeout", "1h", "--allow-network")
    time.sleep(0.1)
    before = field(process.pid, "status", "voluntary_ctxt_switches")
    time.sleep(5)
    show(
        "wake-ups of a waiting supervisor in 5 s",
        field(process.pid, "status", "voluntary_ctxt_switches") - before,
        "",
        0,
    )
    process.terminate(), lab.result(process)


def timer_deadline(pid):
    """When a process's timerfd will fire, or a little earlier."""
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        now, text = time.monotonic(), info.read_text()
        if "it_value" in text:
            seconds, nanoseconds = text.partition("it_value: (")[2].partition(")")[0].split(",")
            return now + int(seconds) + int(nanoseconds) / 1e9
    raise AssertionError("no timer")


def field(pid, file, name):
    return int(Path(f"/proc/{pid}/{file}").read_text().partition(f"\n{name}:")[2].split()[0])


def scan(lab):
    times = {}
    for count in (1000, 10_000):
        _, cgroup = sleepers(lab, count)
        pairs = [(timed(eggcracker.scan, [lab.uid]), timed(bare.read_every_maps)) for _ in range(9)]
        times[count], yardstick = zip(*pairs)
        ratio(f"scan, {count:,} processes / bare", times[count], yardstick, 2)
        bare.kill_cgroup(cgroup), quiet_down(lab)
    ratio("scan, 10,000 / 1,000", times[10_000], times[1000], 12)
    samples.install(lab.dir)
    chain = (
        "load('llama'); m = open('gguf')\nfor _ in range({}): os.fork() and idle()\nready(); idle()"
    )
    for count in (50, 400):
        lab.workload(chain.format(count - 1), cgroup=(cgroup := fresh(lab)))
        times[count] = [timed(eggcracker.scan, [lab.uid]) for _ in range(3)]
        bare.kill_cgroup(cgroup), quiet_down(lab)
    ratio("scan, a chain of 400 matching forks / 50", times[400], times[50], 10)


LOADER = "load('llama'); ready(); input(); f = open('gguf'); time.sleep(0.001); f.close(); idle()"
# It writes the time of its open, and then the time again and again, to memory that we share.
TIMED_LOADER = """
    import struct
    with open("clock", "r+b") as file: clock = mmap.mmap(file.fileno(), 16)
    load("llama"); ready(); input()
    began = now = time.monotonic()
    f = open("gguf"); time.sleep(0.001); f.close()
    while now < began + 5:
        now = time.monotonic(); struct.pack_into("2d", clock, 0, began, now); time.sleep(0.0002)"""


def stopped_after(lab, watcher, just_before=lambda: None):
    """Milliseconds from opening a model for one millisecond to the loader's last instruction."""
    (clock := lab.dir / "clock").write_bytes(struct.pack("2d", 0, 0.001))
    clock.chmod(0o666)
    process = lab.workload(TIMED_LOADER)
    just_before()
    process.communicate(b"\n"), os.close(lab.held.pop().fd)
    if process.returncode:
        assert_proven(watcher.receipt())
    began, last = struct.unpack("2d", clock.read_bytes())
    return (last - began) * 1000


def cpu_ms(cgroup):
    return int((cgroup / "cpu.stat").read_text().split()[1]) / 1000


def busy_host(lab):
    samples.install(lab.dir)
    mounts = Mounts(lab)
    data = mounts.mount("data", "tmpfs")
    for number in range(60_000):
        (data / str(number)).write_text("x" * 40)
    watcher = Watcher(lab)
    code = """
        load("llama")
        for number in range(60_000): open(f"data/{number}", "rb").read()
        open("gguf", "rb").read(); time.sleep(2)"""
    missed = sum(lab.start(python(code), uid=lab.uid).wait() != -9 for _ in range(100))
    show("loads missed after 60,000 opens, of 100", missed, "", 0)
    watcher.stop()

    watcher, ours, theirs = Watcher(lab), [], []
    for _ in range(5):
        before, job = cpu_ms(lab.home), fresh(lab)
        script = "find data /usr/share /usr/include -type f -print0 | xargs -0 cat >/dev/null 2>&1"
        lab.start(["sh", "-c", script], job, lab.uid, stderr=subprocess.DEVNULL).wait()
        time.sleep(1)
        ours.append(cpu_ms(lab.home) - before), theirs.append(cpu_ms(job))
    ratio("CPU of watch / a watched find | xargs cat", ours, theirs, 0.3)

    def mount_150():
        points = [mounts.point(os.urandom(6).hex()) for _ in range(150)]
        for point in points:
            assert LIBC.mount(b"none", bytes(point), b"tmpfs", 0, None) == 0

    times = [stopped_after(lab, watcher, mount_150) for _ in range(8)]
    show("open to last instruction after 150 mounts, worst", max(times), "ms", 100)
    watcher.stop()


def many_libraries(lab):
    """Beside workers that have no runtime, map 200 libraries and open ten files a second."""
    samples.install(lab.dir)
    start_workers(lab, 1)
    watcher = Watcher(lab)
    time.sleep(2)
    before = cpu_ms(lab.home)
    time.sleep(20)
    show("CPU of watch beside one worker", (cpu_ms(lab.home) - before) / 200, "%", 5)
    start_workers(lab, 15)
    load = python("load('llama'); open('gguf').close(); time.sleep(0.3)")
    caught = sum(lab.start(load, uid=lab.uid).wait() == -9 for _ in range(100))
    show("loads of 0.3 s missed beside 16 workers, of 100", 100 - caught, "", 0)
    watcher.stop()
    watcher = Watcher(lab)
    times = [stopped_after(lab, watcher) for _ in range(100)]
    beside = f"median {median(times):.2f} ms"
    show("open to last instruction there, p95", p95(times), "ms", 100, beside)
    watcher.stop()
    sleepers(lab, 600)
    times = []
    for _ in range(5):
        began, watcher = time.monotonic(), Watcher(lab)
        times.append(time.monotonic() - began)
        watcher.stop()
    show("the start line, beside those and 600 idle", median(times), "s", 2)


def watch(lab):
    def load():
        return stopped_after(lab, watcher)

    def usage():
        pids = [pid for pid in threads_in(lab.home) if field(pid, "status", "Tgid") == pid]
        memory = sum(field(pid, "smaps_rollup", "Pss") for pid in pids) / 1024
        return memory, sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)

    def opens():
        code = "for _ in range(200_000): os.close(os.open('client', 0))"
        return [timed(lambda: lab.start(python(code), uid=lab.uid).wait()) for _ in range(5)]

    samples.install(lab.dir)
    alone = opens()
    _, cgroup = sleepers(lab, 1000)
    watcher = Watcher(lab)
    time.sleep(1)
    before = cpu_ms(lab.home)
    time.sleep(45)
    show("idle watch, 1,000 processes: CPU", (cpu_ms(lab.home) - before) / 450, "%", 0.7)
    show("idle watch, 1,000 processes: memory (PSS)", usage()[0], "MB")
    times = [load() for _ in range(100)]
    show(
        "model open to last instruction, p95",
        p95(times),
        "ms",
        25,
        f"median {median(times):.2f} ms",
    )
    show("one-millisecond loads missed, of 100", sum(each > 1000 for each in times), "", 0)
    (lab.dir / "many").mkdir()
    for number in range(2000):
        (lab.dir / f"many/{number}").write_text("x" * 99)
    busy = "ready()\nwhile True:\n for n in range(2000): os.close(os.open(f'many/{n}', 0))"
    for whose, uid in (("in scope", lab.uid), ("out of scope", lab.uid + 1)):
        job = lab.workload(busy, uid=uid)
        times = [load() for _ in range(100)]
        job.kill(), job.wait()
        beside = f"median {median(times):.2f} ms"
        show(f"  beside ceaseless opens {whose}, p95", p95(times), "ms", 100, beside)
    bare.kill_cgroup(cgroup), quiet_down(lab)
    readers = "for _ in range(1000): os.fork() or (open('gguf'), idle())\nready(); idle()"
    lab.workload(readers, cgroup=(cgroup := fresh(lab)))
    times = [load() for _ in range(100)]
    show("  beside 1,000 idle readers, p95", p95(times), "ms", 100, f"worst {max(times):.2f} ms")
    bare.kill_cgroup(cgroup), quiet_down(lab)

    for name, limit in (("first", None), ("second", 1)):
        before = usage()
        for _ in range(1000):
            load()
        time.sleep(16)  # a sweep forgets the dead
        show(f"growth over the {name} 1,000 kills: memory", usage()[0] - before[0], "MB", limit)
        show(f"growth over the {name} 1,000 kills: descriptors", usage()[1] - before[1], "", 0)

    crowd = [lab.workload(LOADER) for _ in range(64)]
    start = time.monotonic()
    for process in crowd:
        process.stdin.write(b"\n")
    for _ in crowd:
        assert_proven(watcher.receipt())
    elapsed, alive = time.monotonic() - start, sum(not each.held.dead() for each in crowd)
    show("64 simultaneous matches: survivors", alive, "", 0, f"all dead after {elapsed:.2f} s")
    ratio("200,000 opens beside a watch / alone", opens(), alone)
    watcher.stop()


def main():
    everything = start_up, installed, hosted, kill, small_tree, overload, endings, scan, watch
    sections = {each.__name__: each for each in (*everything, busy_host, many_libraries)}
    sections["peers"] = peers.compare
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    print(f"Linux {os.uname().release}, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for name in sys.argv[1:] or sections:
        with Lab() as lab:
            sections[name](lab)


if __name__ == "__main__":
    main()
