"""`scan`, on processes that map and open the small files of samples.py."""

import errno
import os
import shutil
import subprocess

import pytest
import samples
from intercept import Intercepted, once
from lab import eventually, state
from mounts import stall
from puppets import no_match, scan

import eggcracker

pytestmark = pytest.mark.usefixtures("files")


def the_match(lab):
    result = scan(lab)
    assert (result.status, result.receipt["result"]) == (4, "UNAPPROVED"), result
    (match,) = result.receipt["matches"]
    return match


@pytest.mark.parametrize(
    "runtimes, model, profile",
    [
        (["llama", "ggml"], "gguf", "content.gguf-llama"),
        (["ollama", "ggml"], "gguf", "content.gguf-ollama"),
        (["torch"], "gguf", "content.gguf-pytorch"),
        (["torch"], "tensors", "content.safetensors-pytorch"),
        (["torch", "vllm"], "tensors", "content.safetensors-vllm"),
    ],
)
def test_each_profile(lab, runtimes, model, profile):
    use = f"load('{model}', 1)" if profile == "content.gguf-pytorch" else f"m = open('{model}')"
    process = lab.workload(f"[*map(load, {runtimes})]; {use}; ready(); idle()")
    match = the_match(lab)
    assert (match["pid"], match["uid"], match["profile"]) == (process.pid, lab.uid, profile)
    assert (match["approved"], match["model_path"]) == (False, str(lab.dir / model))
    assert process.held.running()


@pytest.mark.parametrize(
    "code, arguments, how",
    [
        ("load('gguf', mmap.PROT_READ)", [], "mapped"),
        ("pass", ["-m", "gguf"], "argument"),
        ("pass", ["x" * 9000, "/etc/passwd/x", "--model={}/gguf"], "argument"),
    ],
)
def test_each_kind_of_evidence(lab, code, arguments, how):
    lab.workload(f"load('llama'); {code}; ready(); idle()", *(a.format(lab.dir) for a in arguments))
    assert the_match(lab)["model_seen"] == how


def test_deleted_files_still_match(lab):
    lab.workload("load('llama'); load('gguf', mmap.PROT_READ); ready(); idle()")
    (lab.dir / "llama").unlink(), (lab.dir / "gguf").unlink()
    assert the_match(lab)["profile"] == "content.gguf-llama"


def test_another_mount_namespace_makes_no_difference(lab):
    (lab.dir / "private").mkdir()
    code = f"""
        assert ctypes.CDLL(None).unshare(0x20000) == 0
        assert os.system("mount --make-rprivate / && mount -t tmpfs none private") == 0
        assert os.system("cp llama gguf private") == 0
        os.setuid({lab.uid}); load("private/llama"); ready(); idle()"""
    lab.workload(code, lab.dir / "private/gguf", uid=0)
    assert not os.listdir(lab.dir / "private") and the_match(lab)["model_seen"] == "argument"


def test_a_process_whose_main_thread_has_exited(lab):
    code = "load('llama'); m = open('gguf'); threading.Thread(target=idle).start(); ready()"
    process = lab.workload(f"{code}; ctypes.CDLL(None).pthread_exit(None)")
    eventually(lambda: state(process.pid) == "Z")
    assert the_match(lab)["pid"] == process.pid


def test_half_of_the_evidence_is_no_match(lab):
    partial = [
        "load('torch')",
        "load('llama'); m = open('tensors')",
        "load('llama'); m = open('empty')",
        "load('ollama'); m = open('gguf')",
    ]
    nothing = ["m = open('gguf')", "load('client'); m = open('gguf')"]
    nothing += [
        "load('llama', mmap.PROT_READ); m = open('gguf')",
        "r = open('llama'), open('gguf')",
    ]
    pids = [lab.workload(f"{code}; ready(); idle()").pid for code in partial + nothing]
    shutil.copy(shutil.which("tail"), lab.dir / "llama-server")
    lab.start([lab.dir / "llama-server", "-f", "gguf"], uid=lab.uid, stdout=subprocess.DEVNULL)
    lab.workload("load('llama'); m = open('gguf'); ready(); idle()", uid=lab.uid + 1)
    result = scan(lab)
    assert no_match(result)
    assert sorted(each["top_pid"] for each in result.receipt["partial"]) == sorted(pids[:4])


def test_the_library_returns_an_inconclusive_scan(lab):
    assert eggcracker.scan(lab.uid, state_dir=lab.dir / "state")["result"] == "CLEAR"
    lab.workload("load('torch'); open('tensors').close(); ready(); idle()")
    assert eggcracker.scan(lab.uid, state_dir=lab.dir / "state")["result"] == "INCONCLUSIVE"


def test_it_consumes_nothing(lab):
    os.mkfifo(lab.dir / "fifo", 0o644)
    code = f"""
        load("llama"); out, into = os.pipe(); os.write(into, {samples.gguf()})
        ready(); input(); print(len(os.read(out, 999)))"""
    process = lab.workload(code, "fifo", "/dev/zero", "/dev/stdin")
    assert no_match(scan(lab))
    assert int(process.communicate(b"\n")[0]) == len(samples.gguf())


def test_a_process_that_hangs_is_reported_and_stalls_nothing(lab):
    stuck = stall(lab)
    assert scan(lab).failed(1, "uninspected")["uninspected"][0]["pid"] == stuck.pid
    process = lab.workload("load('llama'); m = open('gguf'); ready(); idle()")
    assert the_match(lab)["pid"] == process.pid


@pytest.mark.intercepts
def test_an_ancestor_that_exits_meanwhile_hides_nothing(lab):
    def is_climbing(call):
        climbed.append(call.path == f"/proc/{child}/fd")
        return any(climbed) and call.path == f"/proc/{parent.pid}"

    code = "os.fork() and idle(); load('llama'); m = open('gguf'); ready()"
    parent, climbed = lab.workload(f"{code}; print(os.getpid(), flush=True); idle()"), []
    child = int(parent.stdout.readline())
    hook = once(is_climbing, lambda _: parent.kill() or (parent.wait() and None))
    result = Intercepted(lab, hook, "scan", "--user", lab.uid).result()
    assert hook.fired and [match["pid"] for match in result.receipt["matches"]] == [child]


@pytest.mark.private
@pytest.mark.intercepts
@pytest.mark.parametrize("whose, file", [("match", "cgroup"), ("parent", "maps")])
def test_a_stranger_that_gets_a_pid_during_a_look_is_not_named(lab, whose, file):
    """It has the same user and runtime, and no model."""

    def is_moment(call):
        has_read_model.append(call.path == str(lab.dir / "gguf"))
        return any(has_read_model) and call.path == f"/proc/{leaver.pid}/{file}"

    def recycle(_):
        leaver.signal(9), whose == "parent" and parent.wait()
        lab.inherit_pid(leaver.pid, "load('llama'); ready(); idle()")

    code = "signal.signal(signal.SIGCHLD, signal.SIG_IGN); load('llama'); os.fork() and idle()"
    parent = lab.workload(f"{code}; m = open('gguf'); ready(); idle()")
    (child,) = (each for each in lab.hold_all() if each.pid != parent.pid)
    leaver, has_read_model = child if whose == "match" else parent.held, []
    hook = once(is_moment, recycle)
    matches = Intercepted(lab, hook, "scan", "--user", lab.uid).result().receipt["matches"]
    assert hook.fired and [each["top_pid"] for each in matches] == [child.pid] * (whose != "match")


@pytest.mark.intercepts
def test_it_waits_for_a_look_that_is_to_be_tried_again(lab):
    def spoil(call):
        if (call.name, call.path) == ("openat", f"/proc/{process.pid}/fd") and len(spoilt) < 7:
            return spoilt.append(call) or errno.EIO
        return None

    process, spoilt = lab.workload("load('llama'); m = open('gguf'); ready(); idle()"), []
    result = Intercepted(lab, spoil, "scan", "--user", lab.uid).result()
    assert (result.receipt["result"], len(spoilt)) == ("UNAPPROVED", 7)


def test_an_interrupted_scan_is_not_clear(lab):
    prefix = ["env", "--block-signal=TERM", "sh", "-c", 'kill -TERM $$; exec "$@"', "sh"]
    assert lab.tool("scan", "--user", lab.uid, prefix=prefix).status == -15


def test_it_needs_root(lab):
    lab.tool("scan", "--user", lab.uid, tool=lab.public_tool(), uid=lab.uid).failed(3, "privilege")


def test_the_top_is_never_another_users(lab):
    child = f"os.setuid({lab.uid}); m = open('gguf'); ready()"
    lab.workload(f"load('llama'); os.fork() and idle(); {child}; idle()", uid=0)
    match = the_match(lab)
    assert match["top_pid"] == match["pid"]
