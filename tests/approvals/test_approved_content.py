"""An approval is of a model's content, and is typed once."""

import hashlib
import json
import os
import shutil
import signal
import time

import pytest
import samples
from approving import SERVER, STATE, approve, serve, start_run
from intercept import Intercepted, once
from lab import PRELUDE, eventually, in_mounts, mount_point, remove_cgroup
from mounts import Mounts
from puppets import (
    OBEY,
    bytes_read,
    caught_up,
    do,
    kills_a_load,
    observer_of,
    paused,
    puppet,
    scan,
    send,
    spared,
)
from watcher import Watcher

pytestmark = pytest.mark.usefixtures("files", "ends_its_runs")
SIZE = 8 << 20


@pytest.fixture(autouse=True)
def server(lab):
    (lab.dir / "server.py").write_text(f"{PRELUDE}\nload('llama')\n{OBEY}")
    (lab.dir / "server.py").chmod(0o644)


def is_approved(lab):
    """Unlike `watch`, `scan` says when it has finished hashing."""
    return [match["approved"] for match in scan(lab).receipt["matches"]] == [True]


def dies(lab, watcher, process, line):
    send(process, line)
    return died(lab, watcher, process)


def died(lab, watcher, process):
    receipt = watcher.receipt()
    assert (receipt["result"], receipt["evidence"]["pid"]) == ("TERMINATED", process.held.pid)
    assert process.held.dead() and lab.result(process).status == 137
    return receipt["evidence"]


def test_the_same_content_lives_and_changed_content_dies(lab):
    watcher, process, model = Watcher(lab), serve(lab), lab.dir / "gguf"
    copy = shutil.copy(model, lab.dir / "copy")
    for change in (model.touch, lambda: model.chmod(0o444), lambda: os.link(model, f"{model}3")):
        change()
        do(process, "open('gguf').close()")
        caught_up(lab, process)
    do(process, "open('copy').close(); m = open('gguf'), open('copy')")
    assert is_approved(lab) and spared(lab, watcher, process)
    do(process, "del m")
    copy.write_bytes(samples.gguf()[:-1] + b"!")
    evidence = dies(lab, watcher, process, "open('copy').close()")
    assert evidence["model_path"] == str(copy)
    assert "chat does not cover this model's content" in evidence["why_unapproved"]


def test_an_approved_model_shelters_no_other_that_is_open_beside_it(lab):
    watcher, process = Watcher(lab), serve(lab)
    (lab.dir / "gguf").touch()
    evidence = dies(lab, watcher, process, "m = open('gguf'), open('gguf2')")
    assert evidence["model_path"] == str(lab.dir / "gguf2")


@pytest.mark.intercepts
def test_a_run_stays_approved_in_the_cgroup_of_a_kill(lab):
    """Or a `watch` would join in, and log that it had no approval."""
    process, verdicts = serve(lab), []
    do(process, "m = open('gguf')")
    hook = once(
        lambda call: call.is_write("cgroup.kill"), lambda _: verdicts.append(is_approved(lab))
    )
    Intercepted(lab, hook, "kill", "--pid", process.held.pid).result().proven()
    assert verdicts == [True] and lab.result(process).status == 137


def test_an_approved_model_on_an_overlay(lab):
    mounts = Mounts(lab)
    samples.install(lower := mounts.mount("lower", "tmpfs"))
    model = mounts.overlay(lower) / "gguf"
    watcher, process = Watcher(lab), serve(lab, model=model)
    do(process, f"open('{model}').close(); load('{model}', mmap.PROT_READ)")
    assert is_approved(lab) and spared(lab, watcher, process)
    with paused(observer_of(lab, watcher)):  # or a look at the mapping could kill it first
        model.write_bytes(samples.gguf()[:-1] + b"!")
        do(process, f"open('{model}').close()")
    assert "chat" in died(lab, watcher, process)["why_unapproved"]


@pytest.mark.parametrize("openers", ["in turn", "at once"])
def test_a_touched_model_is_hashed_once(lab, openers):
    os.truncate(lab.dir / "gguf", SIZE)
    watcher, process = Watcher(lab), serve(lab)
    observer = observer_of(lab, watcher)
    kills_a_load(lab, watcher)  # or each worker's look could read Python's libraries for itself
    (lab.dir / "gguf").touch()
    before = bytes_read(observer)
    if openers == "at once":  # as the workers of one server do
        worker = "os.fork() or (os.read(out, 1), open('gguf').close(), idle())"
        do(process, f"out, into = os.pipe(); [{worker} for _ in range(4)]")
        do(process, "os.write(into, bytes(4))")
    for _ in range(4):
        do(process, "open('gguf').close()")
        caught_up(lab, process)
    eventually(lambda: bytes_read(observer) - before >= SIZE)
    assert spared(lab, watcher, process) and bytes_read(observer) - before < 2 * SIZE


def test_nothing_is_hashed_for_the_file_of_the_gate_or_without_an_approval(lab):
    os.truncate(lab.dir / "gguf", SIZE)
    shutil.copy(lab.dir / "gguf", lab.dir / "copy")
    watcher, process = Watcher(lab), serve(lab)
    observer = observer_of(lab, watcher)
    before = bytes_read(observer)
    do(process, "open('gguf').close()")
    unnamed = start_run(lab, "--user", lab.uid, "--", *SERVER)
    evidence = dies(lab, watcher, unnamed, "open('copy').close()")
    assert "not started by `run --approval`" in evidence["why_unapproved"]
    assert spared(lab, watcher, process) and bytes_read(observer) - before < SIZE


def test_the_hash_of_one_model_delays_no_other_kill(lab):
    os.truncate(lab.dir / "gguf", 4096)
    server = Mounts(lab).fuse("--file", "gguf", "--stall", "long-reads")
    watcher, process = Watcher(lab), serve(lab)
    do(process, f"open('{server.model}').close()")
    assert watcher.note("uninspected", 10)["pid"] == process.held.pid
    kills_a_load(lab, watcher)
    do(process, "open('gguf2').close()")
    server.send_signal(signal.SIGUSR1)
    assert died(lab, watcher, process)["model_path"] == str(lab.dir / "gguf2")


def test_a_model_of_another_size_is_not_hashed(lab):
    os.truncate(lab.dir / "gguf2", SIZE)
    watcher, process = Watcher(lab), serve(lab)
    observer = observer_of(lab, watcher)
    before = bytes_read(observer)
    dies(lab, watcher, process, "open('gguf2').close()")
    assert bytes_read(observer) - before < SIZE


@pytest.mark.parametrize("content", ["gguf", "gguf2"])
def test_a_worker_waits_for_the_hash_that_another_has_begun(lab, content):
    os.truncate(lab.dir / "gguf", 4096), os.truncate(lab.dir / "gguf2", 4096)
    server = Mounts(lab).fuse("--file", content, "--stall", "long-reads")
    watcher, process = Watcher(lab), serve(lab)
    worker = f"os.fork() or (m := open('{server.model}'), idle())"
    do(process, worker)
    first = watcher.note("uninspected", 10)["pid"]
    do(process, f"m = open('{server.model}')")
    time.sleep(1)
    kills_a_load(lab, watcher)
    assert {line.get("pid", first) for line in watcher.notes} <= {first}
    server.send_signal(signal.SIGUSR1)
    if content == "gguf":
        assert spared(lab, watcher, process)
    else:
        assert watcher.receipt()["result"] == "TERMINATED" and process.held.dead()


def test_the_first_shard_needs_no_approval_if_it_has_no_tensors(lab):
    do(serve(lab), "m = open('index'), open('gguf')")
    assert is_approved(lab) and Watcher(lab).start["partial"] == []


@pytest.mark.parametrize("blindfold", ["no CAP_SYS_ADMIN", "no cgroup2"])
def test_a_mark_that_cannot_be_read_is_not_a_missing_one(lab, blindfold):
    do(serve(lab), "m = open('gguf')")
    prefix = ["setpriv", "--bounding-set", "-sys_admin"]
    if blindfold == "no cgroup2":
        prefix = in_mounts(f"umount -l {mount_point()}")
    assert scan(lab, prefix=prefix).failed(1, "uninspected")["matches"] == []


def test_with_no_approvals_no_mark_need_be_read(lab):
    do(start_run(lab, "--user", lab.uid, "--", *SERVER), "m = open('gguf')")
    prefix = ["setpriv", "--bounding-set", "-sys_admin"]
    assert scan(lab, prefix=prefix).receipt["result"] == "UNAPPROVED"


def test_a_scan_is_not_clear_while_a_hash_is_unfinished(lab):
    os.truncate(lab.dir / "gguf", 4096)
    copy = Mounts(lab).fuse("--file", "gguf", "--stall", "long-reads").model
    do(process := serve(lab), f"m = open('{copy}')")
    uninspected = scan(lab).failed(1, "uninspected")["uninspected"]
    assert [each["pid"] for each in uninspected] == [process.held.pid]


@pytest.mark.parametrize("online", [False, True])
def test_a_launch_with_no_command_takes_all_from_the_record(lab, online):
    command = ["sh", "-c", 'echo "$(id -u) $A $(readlink /proc/self/ns/net)"']
    assert approve(lab, "--env", "A=b", *["--allow-network"] * online, command=command).status == 0
    result = lab.tool("run", "--approval", "chat", *STATE)
    result.proven("EXITED")
    uid, variable, network = result.out.split()
    assert (int(uid), variable) == (lab.uid, "b")
    assert (network == os.readlink("/proc/self/ns/net")) is online


def test_whatever_is_given_must_still_match(lab):
    assert approve(lab, "--env", "A=b", command=["echo", "ran"]).status == 0
    run = ["run", "--approval", "chat", *STATE]
    assert lab.tool(*run, "--user", lab.uid, "--env", "A=b").out == "ran\n"
    for key, flags in [
        ("uid", ["--user", lab.uid + 1]),
        ("env", ["--env", "A=c"]),
        ("env", ["--env", "B=b"]),
        ("allow_network", ["--allow-network"]),
    ]:
        result = lab.tool(*run, *flags)
        assert f": {key};" in result.failed(125, "approval")["reason"] and result.out == ""


def test_a_folder_of_symlinks_as_in_a_hugging_face_cache(lab):
    (snapshot := lab.dir / "snapshots/main").mkdir(parents=True)
    (snapshot / "shards").mkdir()
    links = {"a.gguf": "../../gguf", "shards/b": "../../../tensors", "config": "../../server.py"}
    links.update(twice="a.gguf", dangling="../../missing", circle="..")
    for name, target in links.items():
        (snapshot / name).symlink_to(target)
    record = approve(lab, model=snapshot, command=[*SERVER, snapshot / "a.gguf"]).receipt
    assert sorted(record["binding"]["models"]) == [str(lab.dir / "gguf"), str(lab.dir / "tensors")]
    watcher, process = Watcher(lab), start_run(lab, "--approval", "chat")
    do(process, f"open('{snapshot}/a.gguf').close()")
    assert spared(lab, watcher, process)
    (snapshot / "added").symlink_to("../../gguf2")
    evidence = dies(lab, watcher, process, f"open('{snapshot}/added').close()")
    assert evidence["model_path"] == str(lab.dir / "gguf2")


def test_an_approved_runtime_with_no_model_in_sight_is_clear(lab):
    serve(lab)
    report = scan(lab).receipt
    assert (report["result"], [each["approved"] for each in report["partial"]]) == ("CLEAR", [True])
    assert report["partial"][0]["approval"] == "chat"


def test_a_blocked_network_counts_as_offline(lab):
    assert approve(lab, command=["echo", "ran"]).status == 0
    assert lab.tool("run", "--approval", "chat", "--block-network", *STATE).out == "ran\n"


@pytest.mark.parametrize("model", ["fixture", "dataset", "index"])
def test_any_file_of_either_format_can_be_approved(lab, model):
    assert approve(lab, model=model, command=["echo", "ran"]).status == 0
    assert lab.tool("run", "--approval", "chat", *STATE).out == "ran\n"


@pytest.mark.parametrize("flaw", ["full disk", "long folder", "long name", "large record"])
def test_an_approval_that_cannot_be_stored_is_refused_and_leaves_nothing(lab, flaw):
    disk = Mounts(lab).mount("disk", "tmpfs", "mode=755,size=4k" if "full" in flaw else "mode=755")
    (disk / "filler").write_bytes(bytes(4096))
    folder = disk / "new" / ("x" * 300 if flaw == "long folder" else "state")
    name = "x" * 300 if flaw == "long name" else "chat"
    words = ["\x01" * 100_000] * 8 * (flaw == "large record")  # JSON takes six bytes for each
    flags = ["--user", lab.uid, "--model", "gguf", "--state-dir", folder]
    result = lab.tool("approve", name, *flags, "--", "echo", *words)
    assert result.failed(3, result.receipt["reason_code"])["result"] == "REFUSED"
    assert os.listdir(disk) == ["filler"]


def test_a_folder_without_models_is_refused(lab):
    (lab.dir / "bare").mkdir()
    (lab.dir / "bare/empty").symlink_to("../empty")
    approve(lab, model="bare").failed(3, "bad_value")
    (lab.dir / "bare/loop").symlink_to("loop")
    approve(lab, model="bare").failed(3, "bad_value")
    assert not (lab.dir / "state").exists()


def test_root_is_told_why_it_cannot_be_approved(lab):
    reason = approve(lab, user="root").failed(3, "replaceable")["reason"]
    assert reason.startswith("root ") and reason.endswith("name another user")
    assert not (lab.dir / "state").exists()


# The record and the mark are spelt as 1.0.0 and 1.1.0 wrote them. Later releases must take them.
RECORD = """{
  "format": 1,
  "name": "chat",
  "binding": {
    "uid": %(uid)d,
    "arguments": ["/bin/echo", "--config=server.py", "gguf"],
    "env": {"A": "b"},
    "allow_network": false,
    "executable": {"%(echo)s": "%(echo_digest)s"},
    "files": {"%(dir)s/server.py": "%(file_digest)s"},
    "models": {"%(dir)s/gguf": "%(model_digest)s"}
  },
  "seal": "%(seal)s"
}
"""
MARK = '{"path": "%s/state/chat.json", "name": "chat", "seal": "%s", "models": ["%d:%d:%d:%d"]}'


def write_released_record(lab):
    facts = {"uid": lab.uid, "dir": lab.dir, "echo": os.path.realpath("/bin/echo"), "seal": ""}
    for key, path in (("echo", "/bin/echo"), ("file", "server.py"), ("model", "gguf")):
        facts[f"{key}_digest"] = hashlib.sha256((lab.dir / path).read_bytes()).hexdigest()
    binding = json.dumps(json.loads(RECORD % facts)["binding"], sort_keys=True)
    facts["seal"] = hashlib.sha256(binding.encode()).hexdigest()
    (lab.dir / "state").mkdir(0o700)
    (lab.dir / "state/chat.json").write_text(RECORD % facts)
    (lab.dir / "state/chat.json").chmod(0o600)
    return facts["seal"]


def test_a_released_record_passes_the_gate(lab):
    write_released_record(lab)
    given = ["--user", lab.uid, "--env", "A=b", "--", "/bin/echo", "--config=server.py", "gguf"]
    for flags in (given, []):
        result = lab.tool("run", "--approval", "chat", *STATE, *flags)
        assert result.proven("EXITED") and result.out == "--config=server.py gguf\n"


@pytest.mark.parametrize("writer", ["1.0.0", "1.1.0", "a kill by 1.1.0"])
def test_a_run_with_a_released_mark_is_spared_and_can_be_revoked(lab, writer):
    seal, model = write_released_record(lab), (lab.dir / "gguf").stat()
    mark = MARK % (lab.dir, seal, model.st_dev, model.st_ino, model.st_size, model.st_ctime_ns)
    (target := lab.work / "eggcracker-0123456789abcdef.scope/target").mkdir(parents=True)
    name, folder = "trusted.eggcracker", (lab.dir / "state").stat()
    if writer != "1.0.0":
        mark = f'{mark[:-1]}, "folder": [{folder.st_dev}, {folder.st_ino}]}}'
    if writer == "a kill by 1.1.0":
        name += f".{hashlib.sha256(mark.encode()).hexdigest()}"
    os.setxattr(target, name, mark.encode())
    process = puppet(lab, "load('llama'); m = open('gguf')", cgroup=target)
    watcher = Watcher(lab)
    (lab.dir / "gguf").touch()
    do(process, "open('gguf').close()")
    assert is_approved(lab) and spared(lab, watcher, process) and watcher.stop() == []
    (kill,) = lab.tool("revoke", "chat", *STATE).receipt["kills"]
    assert kill["result"] == "TERMINATED" and process.held.dead()
    eventually(lambda: remove_cgroup(target.parent))


@pytest.mark.parametrize("change, why", [("removed", "is revoked"), ("replaced", "was replaced")])
def test_the_evidence_says_what_became_of_the_approval(lab, change, why):
    watcher, process = Watcher(lab), serve(lab)
    (lab.dir / "state/chat.json").unlink()
    if change == "replaced":
        assert approve(lab, "--env", "A=b").status == 0
    assert f"chat {why}" in dies(lab, watcher, process, "open('gguf').close()")["why_unapproved"]


def test_the_commands_own_output_is_not_bound(lab):
    assert approve(lab, command=["echo", "--log-file", "/dev/stdout"]).status == 0
    with open(lab.dir / "log", "w") as log:
        lab.tool("run", "--approval", "chat", *STATE, stdout=log).proven("EXITED")
    assert (lab.dir / "log").read_text() == "--log-file /dev/stdout\n"


def test_a_folder_is_no_command(lab):
    approve(lab, command=["/usr/share"]).failed(3, "not_executable")
    assert not (lab.dir / "state").exists()


def test_a_file_is_no_state_folder(lab):
    (lab.dir / "state").write_text("mine")
    assert "--state-dir" in approve(lab, command=["true"]).failed(3, "system_error")["reason"]
    assert (lab.dir / "state").read_text() == "mine"


def test_a_stray_file_beside_a_record_is_a_problem(lab):
    assert approve(lab, command=["true"]).status == 0
    (lab.dir / "state/chat").write_text("notes")
    listing = lab.tool("approvals", *STATE).receipt
    assert (len(listing["approvals"]), len(listing["problems"])) == (1, 1)


@pytest.mark.parametrize("how", ["symlink", "rename"])
def test_a_model_may_be_replaced_for_the_next_launch_but_not_loaded(lab, how):
    current, put = lab.dir / "current", os.symlink if how == "symlink" else shutil.copy
    put(lab.dir / "gguf", current)
    watcher, process = Watcher(lab), serve(lab, model=current, command=[*SERVER, "-m", current])
    assert [(each["approved"], each["approval"]) for each in scan(lab).receipt["matches"]] == [
        (True, "chat")
    ]
    do(process, "load('current', mmap.PROT_READ)")
    caught_up(lab, process)
    put(lab.dir / "gguf2", lab.dir / "next")
    os.rename(lab.dir / "next", current)
    assert is_approved(lab) and spared(lab, watcher, process)
    evidence = dies(lab, watcher, process, "open('current').close()")
    assert evidence["model_seen"] in ("open", "opened")


@pytest.mark.parametrize(
    "words", [["-md", "gguf2"], ["out", "gguf2"], ["--lora=gguf2"], ["--adapter", "folder"]]
)
def test_a_command_that_names_another_model_is_refused(lab, words):
    (lab.dir / "folder").mkdir()
    (lab.dir / "folder/adapter").symlink_to("../tensors")
    reason = approve(lab, command=[*SERVER, "gguf", *words]).failed(3, "bad_value")["reason"]
    assert words[-1].rpartition("=")[2] in reason and "--model" in reason
    assert not (lab.dir / "state").exists()
    assert approve(lab, "--model", "gguf2", "folder", command=[*SERVER, *words]).status == 0


@pytest.mark.parametrize(
    "words",
    [["dataset"], ["index"], ["--output", "gguf2"], ["-o", "gguf2"], ["--out=gguf2", "x"], ["."]],
)
def test_data_output_and_an_approved_models_folder_may_be_named(lab, words):
    assert approve(lab, command=[*SERVER, *words]).status == 0


@pytest.mark.parametrize(
    "word", ["gguf2,tensors", "gguf2:0.5,gguf:1,tensors:-1e-2", "--lora=gguf2,tensors:2"]
)
def test_each_model_in_a_list_must_be_approved(lab, word):
    reason = approve(lab, command=[*SERVER, word]).failed(3, "bad_value")["reason"]
    assert "gguf2, tensors;" in reason
    assert approve(lab, "--model", "gguf2", "tensors", command=[*SERVER, word]).status == 0


@pytest.mark.parametrize("first, rest", [("gguf", "gguf"), ("index", "gguf"), ("tensors",) * 2])
@pytest.mark.parametrize("is_named", [True, False])
def test_each_shard_of_a_split_model_must_be_approved(lab, first, rest, is_named):
    suffix = "safetensors" if first == "tensors" else "gguf"
    shards = [f"m-0000{number}-of-00003.{suffix}" for number in (1, 2, 3)]
    for shard, content in zip(shards, (first, rest, rest)):
        shutil.copy(lab.dir / content, lab.dir / shard)
    options = {"model": shards[0], "command": SERVER + shards[:1] * is_named}
    assert ", ".join(shards[1:]) in approve(lab, **options).failed(3, "bad_value")["reason"]
    assert approve(lab, "--model", *shards[1:], **options).status == 0


@pytest.mark.parametrize(
    "word", ["smol:135m", "smol:7", "repo:gguf2", "gguf2,v2", ",:" * 2500], ids=range(5)
)
def test_a_tag_or_a_name_with_a_comma_is_no_list_of_models(lab, word):
    (lab.dir / "smol").mkdir()
    (lab.dir / "smol/weights").symlink_to("../tensors")
    (lab.dir / "gguf2,v2").symlink_to("gguf")
    assert approve(lab, command=[*SERVER, word]).status == 0


def test_the_gate_names_each_file_that_differs(lab):
    names = [f"settings-{number}.yaml" for number in range(12)]
    for name in names:
        (lab.dir / name).write_text("a: 1")
    assert approve(lab, command=[*SERVER, *names]).status == 0
    for name in [*names[1:], "gguf"]:
        (lab.dir / name).write_bytes(samples.gguf(2))
    reason = lab.tool("run", "--approval", "chat", *STATE).failed(125, "approval")["reason"]
    named = [name for name in [*names, "gguf", "server.py"] if str(lab.dir / name) in reason]
    assert named == [*names[1:], "gguf"]


def test_a_watch_with_another_state_folder_names_the_one_that_it_searched(lab):
    process = serve(lab)
    os.rename(lab.dir / "state", lab.dir / "elsewhere")
    evidence = dies(lab, Watcher(lab), process, "open('gguf').close()")
    assert f"not in {lab.dir}/state" in evidence["why_unapproved"] and evidence["approval"] is None
