"""`approve`, `revoke`, `approvals` and `run --approval`."""

import errno
import json
import os
import shutil
import subprocess
from functools import partial

import approving
import pytest
import samples
from approving import STATE, serve, start_run
from intercept import Intercepted, once
from lab import PRELUDE, PYTHON, assert_proven
from puppets import observer_of, paused
from watcher import Watcher

pytestmark = pytest.mark.usefixtures("files")
SERVER = f"""{PRELUDE}
load("llama"); model = open("gguf"); ready()
for name in sys.stdin:
    open(name.strip()).close(); ready()
"""
COMMAND = [PYTHON, "-I", "-S", "server.py", "--config=config", "gguf"]
approve = partial(approving.approve, command=COMMAND)
# As release 1.0.0 wrote it. Every later release must open it.
FORMAT_1 = """{"format": 1, "name": "old", "binding": {"uid": 65534, "arguments": ["true"],
"env": {"A": "b"}, "allow_network": false, "executable": {"/usr/bin/true": "00"}, "files": {},
"models": {"/m": "11"}},
"seal": "12d8a4d3f24d2989454f701091362652a68fc379df0cb862b80240863519b7c2"}"""


@pytest.fixture(autouse=True)
def server(lab):
    for name, text in (("server.py", SERVER), ("config", "a")):
        (lab.dir / name).write_text(text)
        (lab.dir / name).chmod(0o644)


def launch(lab, *flags, command=COMMAND, user=None):
    words = ["run", "--user", user or lab.uid, "--approval", "chat", *STATE, *flags]
    return lab.launch(*words, "--", *command, stdin=subprocess.PIPE)


def ask(process, model):
    process.stdin.write(f"{model}\n"), process.stdin.flush()
    return process.stdout.readline()


def test_approve_list_and_revoke(lab):
    assert lab.tool("approvals", *STATE).receipt == {"approvals": [], "problems": []}
    record = approve(lab, "--model", "gguf2", "--env", "A=b").receipt
    assert record.pop("result") == "APPROVED" and record["format"] == 1
    assert sorted(record["binding"]["models"]) == [str(lab.dir / "gguf"), str(lab.dir / "gguf2")]
    assert lab.tool("approvals", *STATE).receipt == {"approvals": [record], "problems": []}
    assert os.listdir(lab.dir / "state") == ["chat.json"]
    assert (lab.dir / "state/chat.json").stat().st_mode & 0o777 == 0o600
    approve(lab).failed(3, "approval")
    assert json.loads((lab.dir / "state/chat.json").read_text()) == record
    assert lab.tool("revoke", "chat", *STATE).receipt["result"] == "REVOKED"
    lab.tool("revoke", "chat", *STATE).failed(3, "approval")
    lab.result(launch(lab)).failed(125, "approval")


def test_models_from_a_glob_and_a_name_after_the_flags(lab):
    record = approve(lab, "--model", "gguf2", "tensors").receipt
    assert len(record["binding"]["models"]) == 3
    assert lab.tool("revoke", *STATE, "chat").receipt["result"] == "REVOKED"


def test_a_record_of_format_1_opens(lab):
    (lab.dir / "state").mkdir(0o700)
    (lab.dir / "state/old.json").write_text(FORMAT_1)
    (lab.dir / "state/old.json").chmod(0o600)
    assert lab.tool("approvals", *STATE).receipt["approvals"] == [json.loads(FORMAT_1)]


def test_bad_input(lab):
    for name in ("../up", ".hidden", "a b", "x" * 200):
        approve(lab, name=name).failed(3, "bad_value")
    for model in ("config", "empty", "missing", "/dev/zero"):
        approve(lab, model=model).failed(3, "bad_value")
    approve(lab, tool=lab.public_tool(), uid=lab.uid).failed(3, "privilege")
    assert not (lab.dir / "state").exists()


@pytest.mark.parametrize(
    "flaw", ["owned", "writable", "folder", "open folder", "symlink", "script", "interpreter"]
)
def test_what_the_user_could_replace_is_refused(lab, flaw):
    (folder := lab.dir / "bin").mkdir(0o755)
    program = shutil.copy(shutil.which("true"), folder)
    command = [program, "server.py"]
    if flaw in ("owned", "folder", "script", "interpreter"):
        os.chown({"folder": folder, "script": lab.dir / "server.py"}.get(flaw, program), lab.uid, 0)
    if flaw == "writable":
        os.chmod(program, 0o757)
    if flaw == "open folder":
        folder.chmod(0o757)
    if flaw == "symlink":
        os.chown(folder, lab.uid, 0)
        (folder / "link").symlink_to(shutil.which("true"))
        (lab.dir / "link").symlink_to("bin/link")
        command = ["./link"]
    if flaw == "interpreter":
        (lab.dir / "server.py").write_text(f"#!{program} -x\n")
        command = ["./server.py"]
    approve(lab, command=command).failed(3, "replaceable")


def test_a_program_of_a_third_user_can_be_approved(lab):
    os.chown(program := shutil.copy(shutil.which("true"), lab.dir), lab.uid + 1, 0)
    assert approve(lab, command=[program]).status == 0


def test_it_binds_and_runs_the_first_program_in_path_that_can_be_executed(lab):
    (lab.dir / "a/echo").mkdir(parents=True), (lab.dir / "b").mkdir()
    (lab.dir / "b/echo").write_text("no program")
    result = approve(lab, "--env", f"PATH={lab.dir}/a:{lab.dir}/b:/bin", command=["echo", "ran"])
    assert [*result.receipt["binding"]["executable"]] == [os.path.realpath("/bin/echo")]
    assert lab.tool("run", "--approval", "chat", *STATE).out == "ran\n"


def test_the_gate_names_a_model_that_is_gone(lab):
    assert approve(lab, "--model", "gguf2").status == 0
    (lab.dir / "gguf2").unlink()
    assert "gguf2" in lab.result(launch(lab)).failed(125, "approval")["reason"]


def test_a_blocked_network_is_not_the_approved_one(lab):
    assert approve(lab, "--allow-network").status == 0
    result = lab.tool("run", "--approval", "chat", "--block-network", *STATE)
    assert ": allow_network;" in result.failed(125, "approval")["reason"]


@pytest.mark.parametrize(
    "key", ["uid", "arguments", "env", "allow_network", "executable", "files", "models"]
)
def test_the_gate_names_what_differs(lab, key):
    command = [shutil.copy(shutil.which("echo"), lab.dir), "--config=config", "gguf"]
    assert approve(lab, command=command).status == 0
    assert lab.result(launch(lab, command=command)).proven("EXITED")
    flags = {"env": ["--env", "A=b"], "allow_network": ["--allow-network"]}.get(key, [])
    if name := {"executable": "echo", "files": "config", "models": "gguf"}.get(key):
        with open(lab.dir / name, "ab") as file:
            file.write(b"\0")
    command += ["more"] * (key == "arguments")
    result = lab.result(launch(lab, *flags, command=command, user=lab.uid + (key == "uid")))
    assert f": {key};" in result.failed(125, "approval")["reason"] and result.out == ""


def test_only_that_launch_is_spared(lab):
    watcher = Watcher(lab)
    assert approve(lab).status == 0
    process = start_run(lab, "--user", lab.uid, "--approval", "chat", "--", *COMMAND)
    direct = lab.start(COMMAND, uid=lab.uid, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert watcher.receipt()["evidence"]["pid"] == direct.pid and direct.wait(10) == -9
    unnamed = lab.launch("run", "--user", lab.uid, "--", *COMMAND, stdin=subprocess.PIPE)
    assert unnamed.wait(30) == 137 and watcher.receipt()["result"] == "TERMINATED"
    assert ask(process, "gguf") == "ready\n" and process.held.running()
    result = lab.tool("scan", "--user", lab.uid, *STATE)
    assert result.status == 0 and [each["approved"] for each in result.receipt["matches"]] == [True]
    assert lab.result(process).proven("EXITED") and watcher.stop() == []


@pytest.mark.parametrize("model", ["gguf2", "gguf"])
def test_an_approved_run_that_loads_another_model_dies(lab, model):
    watcher = Watcher(lab)
    observer, process = observer_of(lab, watcher), serve(lab, command=COMMAND)
    before = (lab.dir / model).stat()
    with paused(observer):  # or a look at the model that it holds could kill it before it is asked
        (lab.dir / model).write_bytes(samples.gguf()[:-1] + b"!")
        os.utime(lab.dir / model, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert ask(process, model) == "ready\n"
    assert_proven(watcher.receipt())
    assert process.held.dead() and lab.result(process).status == 137


def test_revoke_kills_what_is_running_even_without_a_watch(lab):
    process, other = (
        serve(lab, command=COMMAND),
        lab.launch("run", "--", "cat", stdin=subprocess.PIPE),
    )
    (kill,) = lab.tool("revoke", "chat", *STATE).receipt["kills"]
    assert_proven(kill)
    assert process.held.dead() and lab.result(process).status == 137
    assert lab.result(other, "alive").out == "alive"


@pytest.mark.intercepts
def test_one_failed_kill_does_not_spare_the_other_revoked_runs(lab):
    processes = [serve(lab, command=COMMAND), launch(lab)]
    assert processes[1].stdout.readline() == "ready\n"
    hook = once(lambda call: call.name == "socketpair", lambda _: errno.EMFILE)
    receipt = Intercepted(lab, hook, "revoke", "chat", *STATE).result().failed(1, "approval")
    assert [kill["result"] for kill in receipt["kills"]] == ["REFUSED", "TERMINATED"]
    assert sorted(lab.result(process).status for process in processes) == [0, 137]


DAMAGE = {
    "cut short": lambda path: path.write_text(path.read_text()[:99]),
    "edited": lambda path: path.write_text(path.read_text().replace("false", "true")),
    "later format": lambda path: path.write_text(path.read_text().replace(": 1,", ": 2,")),
    "not an object": lambda path: path.write_text("[1]"),
    "a FIFO": lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
    "writable": lambda path: path.chmod(0o620),
    "another's": lambda path: os.chown(path, 1, 0),
    "open folder": lambda path: path.parent.chmod(0o1777),
    "no folder": lambda path: (shutil.rmtree(path.parent), path.parent.touch()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_approves_nothing_and_is_reported(lab, damage):
    process = serve(lab, command=COMMAND)
    DAMAGE[damage](lab.dir / "state/chat.json")
    listing = lab.tool("approvals", *STATE).receipt
    assert listing["approvals"] == [] and len(listing["problems"]) == 1
    assert lab.result(launch(lab)).status == 125
    watcher = Watcher(lab)
    assert watcher.start["problems"] == listing["problems"]
    assert_proven(watcher.receipt())
    assert process.held.dead() and lab.result(process).status == 137
