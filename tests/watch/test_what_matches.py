"""What counts as loading a model, which processes then die, and what the reports say of it."""

import os
import shutil
import signal
import subprocess
import time

import pytest
import samples
from intercept import Intercepted, moves, once
from lab import (
    PRELUDE,
    PYTHON,
    assert_proven,
    mount_point,
    python,
)
from mounts import Mounts, stall
from puppets import (
    IDLE_RUNTIME,
    OBEY,
    caught_up,
    do,
    killed,
    kills_a_load,
    no_match,
    pause,
    puppet,
    scan,
    send,
    spared,
)
from watcher import Watcher

pytestmark = pytest.mark.usefixtures("files")
TENSORS = f"{samples.safetensors(data=0)} + bytes(1 << 20)"  # as code
NOISE = {"overflow", "coverage"}  # what the rest of the machine can cause


@pytest.fixture(autouse=True)
def output_folder(lab):
    (lab.dir / "out").mkdir()
    os.chown(lab.dir / "out", lab.uid, lab.uid)


def ollama(lab, build, verb, code, *arguments):
    """A puppet whose first argument is the verb, as Python runs a script of that name."""
    (lab.dir / verb).write_text(f"{PRELUDE}\nload({build!r}); {code}\n{OBEY}")
    (lab.dir / verb).chmod(0o644)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    process = lab.start([PYTHON, verb, *arguments], uid=lab.uid, **pipes)
    process.held = lab.hold(process.pid)
    return process


def test_writing_a_model_is_no_load(lab):
    watcher, writers = Watcher(lab), []
    for runtime, content in (("torch", TENSORS), ("llama", samples.gguf())):
        for mode in ("wb", "ab", "w+b"):
            writers.append(writer := puppet(lab, f"load('{runtime}')"))
            do(writer, f"f = open('out/{writer.pid}', '{mode}', 0); f.write({content})")
            do(writer, f"again = open(f.name, '{mode}', 0); again.write({content})")
            caught_up(lab, writer)
    assert no_match(scan(lab))
    for writer in writers:
        do(writer, "f.close(); again.close(); os.rename(f.name, f.name + '.done')")
    assert spared(lab, watcher, *writers)


def test_a_trainer_and_its_workers_may_name_the_model_that_it_saves(lab):
    watcher = Watcher(lab)
    trainer = puppet(lab, "load('torch'); os.fork() or idle()", "--output=out/model")
    do(trainer, "time.sleep(0.03)")  # a process's start is known only to the clock tick
    do(trainer, f"with open('out/model', 'wb') as f: f.write({TENSORS})")
    do(trainer, "time.sleep(0.03); os.fork() or idle(); open('out/model', 'ab').close()")
    report = scan(lab).receipt
    assert (report["result"], len(report["partial"])) == ("INCONCLUSIVE", 3)
    assert spared(lab, watcher, trainer)
    send(trainer, "open('out/model').close()")
    assert killed(watcher, trainer)["model_path"] == str(lab.dir / "out/model")


def test_a_named_model_is_output_only_if_the_process_wrote_it(lab):
    writer, server = (puppet(lab, "load('llama')", name) for name in ("out/model", "gguf2"))
    do(writer, "time.sleep(0.03)")
    do(writer, f"with open('out/model', 'wb') as f: f.write({samples.gguf()})")
    (lab.dir / "gguf2").touch()
    assert [match["pid"] for match in scan(lab).receipt["matches"]] == [server.pid]


@pytest.mark.parametrize("writer", ["itself, still", "a trainer", "its launcher", "none"])
def test_a_named_model_that_is_newer_than_the_command(lab, writer):
    """It is output if the process has it open for writing, or has PyTorch. A worker's command line
    is as old as that of the launcher whose arguments it has."""
    runtime, model = ("llama", "gguf") if writer == "itself, still" else ("torch", "tensors")
    first = "x" if writer == "none" else "out/model"
    process = puppet(lab, "time.sleep(0.03)", first)
    os.chown(shutil.copy(lab.dir / model, lab.dir / "out/model"), lab.uid, 0)
    time.sleep(0.03)
    worker = python(f"load('{runtime}'); ready(); idle()", "out/model")
    if writer == "itself, still":
        do(process, "load('llama'); f = open('out/model', 'ab')")
    elif writer == "a trainer":
        do(process, "load('torch')")
    else:
        do(process, f"os.spawnv(os.P_WAIT, sys.executable, {worker})")
    assert scan(lab).receipt["result"] == ("UNAPPROVED" if writer == "none" else "INCONCLUSIVE")


def test_a_model_that_is_opened_read_write_and_then_mapped_is_loaded(lab):
    os.chown(lab.dir / "tensors", lab.uid, lab.uid)
    watcher, process = Watcher(lab), puppet(lab, "load('torch')")
    do(process, "f = open('tensors', 'r+b')")
    caught_up(lab, process)
    send(process, "m = mmap.mmap(f.fileno(), 0)")
    assert killed(watcher, process)["model_seen"] == "mapped"


def test_a_model_that_is_mapped_a_while_after_its_open(lab):
    watcher, process = Watcher(lab), puppet(lab, "load('torch')")
    send(process, "f = open('gguf'); time.sleep(0.7); m = mmap.mmap(f.fileno(), 0, prot=1)")
    assert killed(watcher, process)["model_seen"] == "mapped"


def test_a_child_that_drops_an_inherited_model_as_it_execs_has_not_loaded_it(lab):
    """As Ollama's probe for GPUs does, if it is started while the server lists its models."""
    watcher = Watcher(lab)
    runner = python(f"load('ollama'); load('ggml')\n{OBEY}")
    code = f"""
model, (closed, tell) = open('gguf'), os.pipe()
if os.fork():
    model.close(); os.write(tell, b'.'); idle()
os.read(closed, 1); os.execv(sys.executable, {runner})"""
    server = lab.workload(code)
    assert spared(lab, watcher, server) and len(lab.hold_all()) == 2


@pytest.mark.intercepts
def test_a_descriptor_that_is_reused_to_write_a_model(lab):
    process = puppet(lab, "load('torch'); f = open('empty')")
    line = f"f.close(); f = open('out/model', 'wb', 0); f.write({TENSORS})"
    hook = once(
        lambda call: (call.name, call.path) == ("openat", f"/proc/{process.pid}/fd/3"),
        lambda _: do(process, line),
    )
    result = Intercepted(lab, hook, "scan", "--user", lab.uid, "--state-dir", "state").result()
    assert hook.fired and no_match(result)


@pytest.mark.intercepts
def test_a_mapping_that_is_replaced_under_a_look_is_not_blamed_on_others(lab):
    """They map the file that the first one had at that address."""
    code = """
libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p
def place(name, at=None):
    with open(name) as file:
        flags = mmap.MAP_PRIVATE | (0x10 if at else 0)  # MAP_FIXED
        return libc.mmap(ctypes.c_void_p(at), 4096, 5, flags, file.fileno(), None)
at = place('client')"""
    first, second = sorted((puppet(lab, code) for _ in range(2)), key=lambda each: each.pid)
    do(second, "m = open('gguf')")
    send(first, "print(f'/proc/{os.getpid()}/map_files/{at:x}-{at + 4096:x}')")
    mapping = first.stdout.readline().decode().strip()
    assert first.stdout.readline() == b"ready\n"
    hook = once(lambda call: call.path == mapping, lambda _: do(first, "place('llama', at)"))
    result = Intercepted(lab, hook, "scan", "--user", lab.uid, "--state-dir", "state").result()
    assert hook.fired and not result.receipt["matches"]
    assert second.pid not in [each["pid"] for each in result.receipt["partial"]]


@pytest.mark.intercepts
def test_the_runtime_before_an_exec_and_the_model_after_it_are_no_match(lab):
    """As when a trainer's child becomes `cp`, to back up a checkpoint."""
    process = puppet(lab, "load('torch')")
    line = f"os.execv(sys.executable, {python(OBEY, 'tensors')})"
    hook = once(
        lambda call: call.path == f"/proc/{process.pid}/cmdline", lambda _: do(process, line)
    )
    result = Intercepted(lab, hook, "scan", "--user", lab.uid, "--state-dir", "state").result()
    assert hook.fired and (result.receipt["result"], result.receipt["partial"]) == ("CLEAR", [])


def test_a_damaged_library_is_no_runtime(lab):
    damaged = bytearray(samples.elf(["hello"]))
    damaged[272] = 0  # the hash table's count of buckets
    (lab.dir / "client").write_bytes(damaged)
    watcher = Watcher(lab)
    code = f"{IDLE_RUNTIME}; load('client'); m = open('gguf'), open('tensors')"
    assert spared(lab, watcher, puppet(lab, code))


def test_data_is_no_model(lab):
    watcher = Watcher(lab)
    code = "load('torch'); m = open(sys.argv[1]); open(m.name).close(); load(m.name, 1)"
    readers = [puppet(lab, code, name) for name in ("fixture", "dataset", "table")]
    assert no_match(scan(lab)) and spared(lab, watcher, *readers)


def test_the_first_shard_of_a_split_model_counts_though_it_has_no_tensors(lab):
    process = puppet(lab, "load('llama')", "--model", "index")
    assert [match["pid"] for match in scan(lab).receipt["matches"]] == [process.pid]
    assert killed(Watcher(lab), process)["model_path"] == str(lab.dir / "index")


def test_a_load_after_many_opens(lab):
    """There are more of them than the kernel's queue holds."""
    folder = Mounts(lab).mount("data", "tmpfs")
    for number in range(20_000):
        os.mknod(folder / str(number), 0o644)
    watcher, process = Watcher(lab), puppet(lab, "load('torch')")
    for start in range(0, 20_000, 5000):  # in steps, since other tests fill that queue too
        do(process, f"for n in range({start}, {start} + 5000): os.close(os.open(f'data/{{n}}', 0))")
        do(puppet(lab, "pass"), "pass")
    send(process, "open('tensors').close()")
    assert killed(watcher, process)["model_seen"] in ("open", "opened")


def test_an_ordinary_days_log_holds_the_start_line_and_real_kills(lab):
    """Loaders end by themselves at every stage of a look and a kill, and files come and go."""
    watcher = Watcher(lab)
    churn = """
        ready()
        for n in range(3000):
            with open(f"out/{n % 7}", "w") as file: file.write("x" * 99)
            os.unlink(file.name)"""
    churner = lab.workload(churn)
    for step in range(20):
        code = f"load('llama'); open('gguf').close(); time.sleep({step / 4000}); os._exit(0)"
        lab.start(python(code), uid=lab.uid).wait()
    assert churner.wait(60) == 0
    lines = watcher.stop(everything=True)
    assert {line.get("result") or line["event"] for line in lines} <= {"TERMINATED", *NOISE}


def test_each_build_of_llama(lab):
    watcher = Watcher(lab)
    for build in ("llama-2024", "llama-stripped", "llama-static"):
        process = lab.workload(f"load('{build}'); ready(); open('gguf').close(); idle()")
        assert killed(watcher, process)["runtimes"] == ["llama"], build


@pytest.mark.parametrize(
    "code, arguments, how",
    [("open('gguf').close()", ["--model", "gguf"], "argument"), ("load('gguf', 1)", [], "mapped")],
)
def test_the_runner_of_an_ollama_with_ggml_inside(lab, code, arguments, how):
    watcher = Watcher(lab)
    evidence = killed(watcher, ollama(lab, "ollama-whole", "runner", code, *arguments))
    assert (evidence["runtimes"], evidence["model_seen"]) == (["ollama"], how)


@pytest.mark.parametrize("build", ["ollama-whole", "ollama-later"])
def test_ollama_may_handle_models_while_it_runs_none(lab, build):
    watcher, code = Watcher(lab), "open('gguf2').close(); m = open('gguf'); load('gguf', 1)"
    idlers = [
        ollama(lab, build, verb, code, "gguf") for verb in ("serve", "create", "show", "pull")
    ]
    assert [each.stdout.readline() for each in idlers] == [b"ready\n"] * 4
    assert scan(lab).receipt["result"] == "CLEAR"
    assert spared(lab, watcher, *idlers)


@pytest.mark.parametrize("parent, dies", [("ollama-later", True), ("torch", False)])
def test_an_ollama_that_would_start_llama_server_again_dies_with_it(lab, parent, dies):
    watcher, top = Watcher(lab), puppet(lab, f"load('{parent}')")
    send(top, "os.fork() or (load('llama'), open('gguf').close(), idle())")
    assert_proven(receipt := watcher.receipt())
    assert (receipt["profile"], receipt["target_processes"]) == ("content.gguf-llama", 1 + dies)
    assert (receipt["evidence"]["top_pid"] == top.pid) is dies
    assert top.held.dead() if dies else top.held.running()


def test_a_named_folder_of_models_is_evidence_for_vllm_alone(lab):
    (lab.dir / "out/model.safetensors").symlink_to("../tensors")
    (lab.dir / "bare").mkdir(0o755)
    server = puppet(lab, "load('torch'); load('vllm')", "serve", "out")
    trainer = puppet(lab, "load('torch')", "--output_dir", "out", "--resume", "out")
    idler = puppet(lab, "load('torch'); load('vllm')", "serve", "bare")
    report = scan(lab).receipt
    (match,) = report["matches"]
    assert (match["pid"], match["profile"]) == (server.pid, "content.safetensors-vllm")
    assert (match["model_seen"], match["model_path"]) == ("argument", str(lab.dir / "tensors"))
    assert {each["pid"] for each in report["partial"]} == {trainer.pid, idler.pid}


@pytest.mark.parametrize(
    "words, is_match",
    [
        ("/opt/bin/vllm bench serve --tokenizer chat", False),
        ("-m vllm.entrypoints.cli.main bench serve --model=chat", False),
        ("vllm chat --model-name chat", False),
        ("vllm complete --model-name chat", False),
        ("vllm serve chat", True),
        ("vllm bench latency --model chat", True),
        ("vllm bench throughput --model chat", True),
        ("vllm serve ./chat --served-model-name vllm complete", True),
    ],
)
def test_vllms_clients_name_a_model_and_are_no_match(lab, words, is_match):
    (lab.dir / "chat").mkdir()
    (lab.dir / "chat/model.safetensors").symlink_to("../tensors")
    process = puppet(lab, "load('torch'); load('vllm')", *words.split())
    assert [match["pid"] for match in scan(lab).receipt["matches"]] == [process.pid] * is_match
    do(process, "m = open('chat/model.safetensors')")
    assert scan(lab).receipt["result"] == "UNAPPROVED"


@pytest.mark.parametrize("build", ["ollama-whole", "ollama-later"])
def test_an_ollama_runner_with_no_model_in_sight_is_not_clear(lab, build):
    runner = ollama(lab, build, "runner", "pass", "--mlx-engine", "--model", "qwen:27b")
    assert runner.stdout.readline() == b"ready\n" and no_match(scan(lab))


def test_runtimes_with_no_model_in_sight_are_named(lab):
    clear = scan(lab).receipt["conclusion"]
    assert clear.startswith("Unapproved matches: none;")
    assert "only llama.cpp, Ollama, PyTorch and vLLM" in clear
    torch = puppet(lab, "load('torch'); open('tensors').close()")
    llama = puppet(lab, "load('llama')")
    result = scan(lab)
    assert no_match(result) and "no model in sight" in result.receipt["conclusion"]
    assert "llama, pytorch" in result.receipt["conclusion"]
    partial = {each["pid"]: each["runtimes"] for each in Watcher(lab).start["partial"]}
    assert partial == {torch.pid: ["pytorch"], llama.pid: ["llama"]}


@pytest.mark.parametrize("what", ["partial", "match", "unread"])
def test_only_a_clear_scan_concludes_as_one(lab, what):
    if what == "unread":
        stall(lab)
    else:
        puppet(lab, "load('llama')", "gguf" if what == "match" else "empty")
    conclusion = scan(lab).receipt["conclusion"]
    assert "knows only" not in conclusion
    assert ("could not be read: " in conclusion) == (what == "unread")
    assert ("no model in sight" in conclusion) == (what == "partial")


def test_the_evidence_says_whose_job_died_and_what_to_do(lab):
    evidence = kills_a_load(lab, Watcher(lab))
    assert (evidence["uid"], evidence["executable"]) == (lab.uid, os.path.realpath(PYTHON))
    assert evidence["origin_cgroup"] == f"/{lab.work.relative_to(mount_point())}"
    cause, fix = evidence["why_unapproved"].split("; ")
    assert "run --approval" in cause and "approve" in fix


def chain(lab):
    """Three generations with a runtime. Only the last takes orders, through the first's pipes."""
    code = "load('llama'); os.fork() and idle(); os.fork() and idle()"
    top = puppet(lab, code)
    send(top, "print(os.getppid(), os.getpid())")
    between, match = (lab.hold(int(pid)) for pid in top.stdout.readline().split())
    assert top.stdout.readline() == b"ready\n"
    return top, {"top": top.held, "between": between, "match": match}


@pytest.mark.parametrize("leaver", ["top", "between"])
def test_the_match_dies_if_an_ancestor_exits_before_the_kill(lab, leaver):
    watcher, (process, held) = Watcher(lab), chain(lab)
    pause(supervisor := lab.hold(watcher.process.pid))
    do(process, "open('gguf').close()")
    caught_up(lab, process)
    held[leaver].signal(signal.SIGKILL)
    assert held[leaver].dead(10)
    supervisor.signal(signal.SIGCONT)
    assert_proven(receipt := watcher.receipt())
    assert receipt["evidence"]["pid"] == held["match"].pid
    assert held["match"].dead() and held["top"].dead()


@pytest.mark.private
def test_a_stranger_that_has_got_the_tops_pid_lives(lab):
    watcher, (process, held) = Watcher(lab), chain(lab)
    pause(supervisor := lab.hold(watcher.process.pid))
    do(process, "open('gguf').close()")
    caught_up(lab, process)
    process.kill(), process.wait()
    stranger = lab.inherit_pid(process.pid, "ready(); idle()")
    supervisor.signal(signal.SIGCONT)
    assert_proven(receipt := watcher.receipt())
    assert receipt["evidence"]["top_pid"] == stranger.pid
    assert held["match"].dead() and stranger.held.running()


@pytest.mark.intercepts
@pytest.mark.parametrize("leaver", ["top", "between"])
def test_the_match_dies_if_an_ancestor_exits_during_the_kill(lab, leaver):
    def leave(_):
        held[leaver].signal(signal.SIGKILL)
        assert held[leaver].dead(10)

    process, held = chain(lab)
    hook = once(moves, leave)
    watcher = Watcher(lab, start=lambda *arguments: Intercepted(lab, hook, *arguments).process)
    send(process, "open('gguf').close()")
    receipt = watcher.receipt()
    assert hook.fired and held["match"].dead() and held["top"].dead(), receipt


def test_pytorch_may_hash_a_gguf_but_not_map_it(lab):
    watcher = Watcher(lab)
    process = puppet(lab, "load('torch'); open('gguf', 'rb').read(); m = open('gguf')", "gguf")
    assert no_match(scan(lab)) and spared(lab, watcher, process)
    send(process, "load('gguf', mmap.PROT_READ)")
    assert killed(watcher, process)["model_seen"] == "mapped"


@pytest.mark.parametrize("name", ["weight", "layer.0.weight"])
def test_a_tensor_named_weight_makes_a_model(lab, name):
    (lab.dir / "tensors").write_bytes(samples.safetensors({name: samples.TENSOR}))
    process = puppet(lab, "load('torch'); m = open('tensors')")
    assert [match["pid"] for match in scan(lab).receipt["matches"]] == [process.pid]


def test_an_orphan_in_the_session_that_a_match_leads_lives(lab):
    """As a `nohup` job of a notebook's kernel does."""
    watcher = Watcher(lab)
    code = "os.fork() or (os.fork() or idle(), os._exit(0)); os.wait(); os.fork() or idle()"
    process = puppet(lab, code, start_new_session=True)
    everyone = lab.hold_all()
    send(process, "load('llama'); m = open('gguf')")
    assert_proven(receipt := watcher.receipt())
    dead = sorted(each.pid for each in everyone if each.dead())
    assert receipt["target_pids"] == dead and len(dead) == 2 and process.pid in dead
    assert sum(each.running() for each in everyone) == 1 and "session" not in receipt["conclusion"]


@pytest.mark.parametrize("dry_run", [False, True])
def test_the_start_line_says_when_whom_and_how(lab, dry_run):
    puppet(lab, "load('torch')")
    start = Watcher(lab, *["--dry-run"] * dry_run).start
    assert (start["uids"], start["dry_run"]) == ([lab.uid], dry_run)
    assert time.strptime(start["time"], "%Y-%m-%dT%H:%M:%SZ").tm_year >= 2026
    (entry,) = start["partial"]
    assert (entry["executable"], entry["approval"]) == (os.path.realpath(PYTHON), None)
