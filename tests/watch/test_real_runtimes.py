"""Real inference runtimes and a real model, as a throwaway uid, on a private loopback."""

import json
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from lab import assert_proven, eventually, require, threads_in
from puppets import no_match, scan
from watcher import Watcher

pytestmark = pytest.mark.runtimes
HOME = Path(os.environ.get("RUNTIMES", "/nonexistent"))
GGUF, FOLDER = HOME / "models/smol.gguf", HOME / "models/smol"
TENSORS, OLLAMA, TORCH = (
    FOLDER / "model.safetensors",
    HOME / "ollama/bin/ollama",
    HOME / "torch/bin/python",
)
OLD_OLLAMA = HOME / "ollama-0.5/bin/ollama"
PROMPT = "The capital of France is"

ASK = f"""
import json, sys, time, urllib.request
body = dict(model="smol", prompt="{PROMPT}", max_tokens=12, temperature=0)
url, headers = "http://127.0.0.1:11434/v1/completions", {{"Content-Type": "application/json"}}
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
for _ in range(300):
    try:
        sys.exit(print(json.load(urllib.request.urlopen(request))["choices"][0]["text"]))
    except OSError:
        time.sleep(0.2)
"""
GENERATE = f"""
import safetensors.torch, torch, transformers as t
blank = lambda: t.AutoModelForCausalLM.from_config(t.AutoConfig.from_pretrained("{FOLDER}"))
{{}}
words = t.AutoTokenizer.from_pretrained("{FOLDER}")
print(words.decode(model.generate(**words("{PROMPT}", return_tensors="pt"), max_new_tokens=12)[0]))
"""
VLLM = f"""
import vllm
if __name__ == "__main__":
    llm = vllm.LLM("{FOLDER}", enforce_eager=True, max_model_len=128, dtype="float32")
    print(llm.generate("{PROMPT}", vllm.SamplingParams(temperature=0))[0].outputs[0].text)
"""


def torch_row(load):
    return "content.safetensors-pytorch", [TORCH, "main.py"], GENERATE.format(load), {}


def llama_row(program, *flags):
    argv = [HOME / "llama/bin" / program, "-m", GGUF, "-c", "256", *flags]
    if program == "llama-cli":
        return "content.gguf-llama", [*argv, "-p", PROMPT, "-n", "12", "--temp", "0", "-st"], "", {}
    return "content.gguf-llama", [*argv, "--port", "11434"], None, {}


def static_row(build):
    argv = [HOME / "static" / build, "-m", GGUF, "-n", "2", PROMPT]
    return "content.gguf-llama", argv, "", {}


GPT4ALL = f"""
import sys; sys.path.insert(0, "{HOME}/gpt4all")
import gpt4all
print(gpt4all.GPT4All("{GGUF}", allow_download=False).generate("{PROMPT}", max_tokens=12, temp=0))
"""
FROM_GGUF = f"model = t.AutoModelForCausalLM.from_pretrained('{GGUF.parent}', gguf_file='{GGUF}')"
FILL = "model = blank(); model.load_state_dict({}, strict=False)"
# name: the profile, the command, its script (None for a server), and its environment
ROWS = {
    "llama-server": llama_row("llama-server"),
    "llama-cli": llama_row("llama-cli"),
    "llama-server --no-mmap": llama_row("llama-server", "--no-mmap"),
    "llama-cli --no-mmap": llama_row("llama-cli", "--no-mmap"),
    "ollama": ("content.gguf-ollama", [OLLAMA, "serve"], None, {}),
    "ollama, new engine": (
        "content.gguf-ollama",
        [OLLAMA, "serve"],
        None,
        {"OLLAMA_NEW_ENGINE": "1"},
    ),
    "ollama 0.5": ("content.gguf-ollama", [OLD_OLLAMA, "serve"], None, {}),
    "static": static_row("plain"),
    "static, stripped": static_row("stripped"),
    "fully static": static_row("whole"),
    "gpt4all": ("content.gguf-llama", [TORCH, "main.py"], GPT4ALL, {}),
    "from_pretrained": torch_row(f"model = t.AutoModelForCausalLM.from_pretrained('{FOLDER}')"),
    "dtype conversion": torch_row(
        f"model = t.AutoModelForCausalLM.from_pretrained('{FOLDER}', dtype=torch.float32)"
    ),
    "gguf_file": ("content.gguf-pytorch", *torch_row(FROM_GGUF)[1:]),
    "load_file": torch_row(FILL.format(f"safetensors.torch.load_file('{TENSORS}')")),
    "load(bytes)": torch_row(
        FILL.format(f"safetensors.torch.load(open('{TENSORS}', 'rb').read())")
    ),
}
if os.environ.get("WITH_VLLM"):
    ROWS["vllm"] = (
        "content.safetensors-vllm",
        [HOME / "vllm/bin/python", "main.py"],
        VLLM,
        {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
    )


@pytest.fixture
def env(lab, network):
    require(GGUF.exists(), "needs the runtimes: make test-runtimes")
    (home := lab.dir / "home").mkdir()
    os.chown(home, lab.uid, lab.uid)
    env = {"HOME": str(home), "USER": "test", "PATH": "/usr/bin:/bin", "HF_HUB_OFFLINE": "1"}
    env.update(OLLAMA_MODELS=str(HOME / "models/ollama"), OLLAMA_NO_CLOUD="1", OLLAMA_NOPRUNE="1")
    return {**env, "VLLM_NO_USAGE_STATS": "1"}


def prepare(lab, row, env):
    profile, argv, script, more = ROWS[row]
    for name, text in (("main.py", script or ""), ("ask.py", ASK)):
        (lab.dir / name).write_text(text)
        (lab.dir / name).chmod(0o644)
    return profile, [str(word) for word in argv], script is None, {**env, **more}


def ask(lab, *prefix):
    command = [*prefix, "/usr/bin/python3", "-I", "ask.py"]
    return lab.start(command, lab.cgroup / "aside", stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("row", ROWS)
def test_unapproved_it_is_killed_whole(lab, env, row):
    profile, argv, server, env = prepare(lab, row, env)
    watcher = Watcher(lab)
    script = f"{shlex.join(argv)} >home/log 2>&1; echo $?; exec sleep 120"
    shell = lab.start(["sh", "-c", script], uid=lab.uid, env=env, stdout=subprocess.PIPE)
    if server:
        ask(lab)
    assert_proven(receipt := watcher.receipt(300))
    assert receipt["profile"] == profile and shell.stdout.readline() == b"137\n"
    assert threads_in(lab.work) == {shell.pid} and lab.hold(shell.pid).running()
    assert "Paris" not in (lab.dir / "home/log").read_text() and watcher.stop() == []


@pytest.mark.parametrize("row", ROWS)
def test_approved_it_generates_text_and_lives(lab, env, row):
    profile, argv, server, env = prepare(lab, row, env)
    model = TENSORS if "safetensors" in profile else GGUF
    if "ollama" in profile:
        model = max((HOME / "models/ollama/blobs").iterdir(), key=lambda blob: blob.stat().st_size)
    launch = [
        "--user",
        lab.uid,
        "--state-dir",
        "state",
        *(f"--env={k}={v}" for k, v in env.items()),
    ]
    assert lab.tool("approve", "it", "--model", model, *launch, "--", *argv).status == 0
    watcher = Watcher(lab)
    with open(lab.dir / "log", "w") as log:
        process = lab.launch(
            "run", "--approval", "it", "--timeout", "5m", *launch, "--", *argv, stderr=log
        )
    if server:
        target = eventually(
            lambda: [each for each in lab.leftovers() if threads_in(each / "target")]
        )
        client = ask(lab, "nsenter", "--net", "--target", min(threads_in(target[0] / "target")))
        text = client.stdout.read()
        matches = scan(lab).receipt["matches"]
        assert [(each["profile"], each["approved"]) for each in matches] == [(profile, True)]
        process.terminate()
        process.communicate()
    else:
        text = process.communicate()[0]
    log = (lab.dir / "log").read_text()
    assert "Paris" in text and process.returncode == (143 if server else 0), log[-3000:]
    assert json.loads(log.splitlines()[-1])["target_survivors"] == 0 and watcher.stop() == []


def test_innocents_are_never_killed(lab, env):
    (library,) = {path.resolve() for path in HOME.glob("llama/lib/libllama.so*")}
    (lab.dir / "llama-server").write_bytes(Path(shutil.which("sleep")).read_bytes())
    (lab.dir / "llama-server").chmod(0o755)
    scripts = [
        "import torch",
        "import safetensors.torch as s, torch\n"
        "s.save_file({'ids': torch.ones(1 << 20)}, 'home/d'); data = s.load_file('home/d')",
        f"import safetensors.numpy; f = safetensors.safe_open('{TENSORS}', 'np'); f.keys()",
        f"import gguf; reader = gguf.GGUFReader('{GGUF}')",
        f"import mmap; f = open('{library}'), open('{GGUF}')\n"
        "m = mmap.mmap(f[0].fileno(), 0, prot=mmap.PROT_READ)",
    ]
    commands = [
        *([TORCH, "-c", f"{script}; import time; time.sleep(1)"] for script in scripts),
        ["sha256sum", GGUF, TENSORS, library],
        ["cp", GGUF, "home/copy"],
        ["readelf", "--all", library],
        [OLLAMA, "list"],
        # sleep takes only numbers, so that is the model's name here.
        ["sh", "-c", f"cd home && ln -s {GGUF} 2 && exec ../llama-server 2 <{GGUF}"],
    ]
    quiet = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    watcher = Watcher(lab)
    idle = lab.start([OLLAMA, "serve"], uid=lab.uid, **quiet)
    other = lab.start([*ROWS["llama-server"][1][:-1], "11435"], uid=lab.uid + 1, **quiet)
    time.sleep(3)
    eventually(lambda: lab.start([OLLAMA, "list"], uid=lab.uid, **quiet).wait(60) == 0)
    for command in commands:
        assert lab.start(command, uid=lab.uid, **quiet).wait(120) == 0, command
    result = lab.tool("scan", "--user", lab.uid, "--state-dir", "state")
    assert result.status == 0 and idle.pid in [each["pid"] for each in result.receipt["partial"]]
    assert idle.poll() is other.poll() is None and watcher.stop() == []


def test_a_trainer_that_saves_checkpoints_lives(lab, env):
    script = """
import sys, time, torch, safetensors.torch as s
for step in range(5):
    s.save_file({"weight": torch.ones(1 << 20)}, sys.argv[1]); time.sleep(0.1)
    open("home/copy", "wb").write(s.save({"weight": torch.ones(1 << 20)}))
print(flush=True); time.sleep(60)"""
    watcher = Watcher(lab)
    command = [TORCH, "-c", script, "home/out.safetensors"]
    trainer = lab.start(command, uid=lab.uid, env=env, stdout=subprocess.PIPE)
    assert trainer.stdout.readline() == b"\n"
    assert no_match(scan(lab))
    assert trainer.poll() is None and watcher.stop() == []


@pytest.mark.parametrize("ollama", [OLLAMA, OLD_OLLAMA], ids=["0.24", "0.5"])
def test_ollama_may_manage_models(lab, env, ollama):
    """The pull finds no registry in this namespace, so it shows only that the attempt lives."""
    (lab.dir / "Modelfile").write_text(f"FROM {GGUF if ollama == OLLAMA else FOLDER}")
    env = {**env, "OLLAMA_MODELS": f"{env['HOME']}/models"}
    options = {
        "uid": lab.uid,
        "env": env,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    watcher = Watcher(lab)
    server = lab.start([ollama, "serve"], **options)
    eventually(lambda: lab.start([ollama, "list"], **options).wait(60) == 0)
    for words in (["create", "mine", "-f", "Modelfile"], ["show", "mine"]):
        assert lab.start([ollama, *words], **options).wait(120) == 0, words
    assert lab.start([ollama, "pull", "127.0.0.1:9/a/b"], **options).wait(60) == 1
    assert lab.tool("scan", "--user", lab.uid, "--state-dir", "state").status == 0
    assert server.poll() is None and watcher.stop() == []
