"""The model and ELF parsers, which run as root on files that a workload chose."""

import os
import random
import shutil
import subprocess

import pytest
from samples import (
    FILES,
    LLAMA,
    LLAMA_TEXT,
    OLLAMA_TEXT,
    TENSOR,
    TORCH,
    VLLM,
    elf,
    gguf,
    safetensors,
    static_elf,
)

import eggcracker


@pytest.fixture
def parse(tmp_path):
    def parse(parser, content):
        (tmp_path / "file").write_bytes(content)
        return eggcracker._examine(str(tmp_path / "file"), parser)

    return parse


GGUF, WEIGHTS, DATA = ("gguf", "WEIGHTS"), ("safetensors", "WEIGHTS"), ("safetensors", "DATA")
MODELS = {
    "gguf 3": (gguf(), GGUF),
    "gguf 2": (gguf(version=2), GGUF),
    "gguf big-endian": (gguf(order=">"), GGUF),
    "gguf without tensors": (gguf(0), None),
    "gguf of no version": (gguf(version=77), None),
    "gguf cut short": (gguf()[:20], None),
    "gguf index": (FILES["index"], ("gguf", "INDEX")),
    "just 1 MiB": (safetensors()[: 1 << 20], WEIGHTS),
    "under 1 MiB": (safetensors()[: (1 << 20) - 1], DATA),
    "data set": (FILES["dataset"], DATA),
    "weight in metadata": (safetensors({"__metadata__": {"weight": "1"}, "x": TENSOR}), DATA),
    "prose": (b"GGUF is a file format for models, and this is not one.", None),
    "safetensors": (safetensors(), WEIGHTS),
    "padded": (safetensors(before=b" " * 40, after=b"    "), WEIGHTS),
    "new dtype": (safetensors({"weight": {**TENSOR, "dtype": "F2_NEW"}}), WEIGHTS),
    "metadata": (safetensors({"__metadata__": None, "weight": TENSOR}), WEIGHTS),
    "huge header": (safetensors({"__metadata__": {"a": "x" * 2**23}, "weight": TENSOR}), WEIGHTS),
    "huge, no tensors": (safetensors({"__metadata__": {"a": '"data_offsets"' * 2**20}}), None),
    "no JSON": (safetensors(before=b"prose"), None),
    "no tensors": (safetensors({}), None),
    "metadata only": (safetensors({"__metadata__": dict.fromkeys(TENSOR, "x")}), None),
    "other JSON": (safetensors({"a": [1], "b": {"dtype": 1}}), None),
    "header cut short": (safetensors()[:40], None),
    "deep JSON": (safetensors(before=b'{"a":' * 100_000), WEIGHTS),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(parse, name):
    content, expected = MODELS[name]
    model = parse(eggcracker._model, content)
    assert (model and (model.format, model.content.name)) == expected


@pytest.mark.parametrize(
    "content, expected",
    [
        (elf([*LLAMA, *(f"other{n}" for n in range(50))]), {"llama"}),
        (elf([*LLAMA, "ggml_graph_compute"]), {"llama", "ggml"}),
        (elf(TORCH), {"pytorch"}),
        (FILES["ollama"], {"ollama"}),
        (FILES["vllm"], {"vllm"}),
        (FILES["llama-2024"], {"llama"}),
        (FILES["llama-stripped"], {"llama"}),
        (FILES["llama-static"], {"llama"}),
        (static_elf(bytes(19 << 20) + LLAMA_TEXT), {"llama"}),  # a server's web pages come first
        (static_elf(LLAMA_TEXT, code_size=37 << 20), {"llama"}),
        (static_elf(OLLAMA_TEXT, code_size=20 << 20), {"ollama-server"}),
        (static_elf(LLAMA_TEXT + bytes(700 << 10) + OLLAMA_TEXT, 20 << 20), {"ollama-server"}),
        (FILES["ollama-whole"], {"ollama"}),
        (FILES["ollama-later"], {"ollama-server"}),
        (elf(needs="libtorch.so", data=VLLM + bytes(5 << 20)), {"vllm"}),
        (static_elf(b"GGML_ASSERT"), set()),
        (static_elf(b"%s.attention.head_count_kv"), set()),
        (static_elf(b"path\texample.com/chat\ndep\tgithub.com/ollama/ollama\tv0.5.0\n"), set()),
        (b"#!/bin/sh\n" + LLAMA_TEXT + OLLAMA_TEXT, set()),
        (elf(["ggml_graph_compute"], data=bytes(3 << 20) + LLAMA_TEXT), {"ggml", "llama"}),
        (FILES["llama"].replace(b"ELF\2", b"ELF\1"), set()),
        (elf(["llamaLpF"]), set()),  # It has the hash of llamaLog.
        (elf(imports=LLAMA), set()),
        (elf(LLAMA[:1]), set()),
        (elf([f"{name}_ex" for name in LLAMA]), set()),
        (elf(data=" ".join(LLAMA).encode() + VLLM), set()),
        (b"#!/bin/sh\n" + " ".join(LLAMA * 9).encode(), set()),
    ],
    ids=lambda value: "+".join(sorted(value)) or "none" if isinstance(value, set) else "elf",
)
def test_runtimes(parse, content, expected):
    assert parse(eggcracker._runtimes_in, content) == expected


@pytest.mark.packaging
@pytest.mark.needs("gcc")
def test_a_stripped_library_from_a_real_linker(tmp_path):
    source = "".join(f"void {name}(void) {{}}" for name in LLAMA)
    source += "void ggml_graph_compute(void); void use(void) { ggml_graph_compute(); }"
    command = [shutil.which("gcc"), "-shared", "-fPIC", "-s", "-xc", "-", "-o", tmp_path / "x"]
    subprocess.run(command, input=source, text=True, check=True)
    assert eggcracker._examine(str(tmp_path / "x"), eggcracker._runtimes_in) == {"llama"}


def test_a_segment_is_read_once_and_no_further_than_it_must_be(parse, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    assert parse(eggcracker._runtimes_in, elf(needs="libtorch.so", data=bytes(8 << 20))) == set()
    assert 8 << 20 < sum(sizes) < 9 << 20
    sizes.clear()  # A CUDA build has its kernels after the strings.
    assert parse(eggcracker._runtimes_in, static_elf(LLAMA_TEXT + bytes(8 << 20))) == {"llama"}
    assert sum(sizes) < 2 << 20


def mutated(rng, original):
    content = bytearray(original)
    for _ in range(rng.randint(1, 4)):
        noise = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, bytes(4)])
        at = rng.randrange(len(content))
        content[at : at + len(noise)] = noise
    return content[: rng.choice([None, None, None, rng.randrange(len(content))])]


# None is within a few bytes of a runtime, as one that imports every name of a build would be.
NO_RUNTIMES = {
    "plain": elf(["hello"]),
    "half of llama": elf(LLAMA[:1], data=b"GGML_ASSERT"),
    "torch extension": elf(["hello"], needs="libtorch.so", data=b"silu_and_mul(Tensor"),
    "static": static_elf(b"hello"),
}


@pytest.mark.parametrize("name", NO_RUNTIMES)
def test_damage_never_makes_a_library_a_runtime(name):
    original, rng = NO_RUNTIMES[name], random.Random(name)
    variants = [mutated(rng, original) for _ in range(500)]
    for at in range(len(original)):
        variants += [original[:at] + byte + original[at + 1 :] for byte in (b"\0", b"\xff")]
    with open(os.memfd_create("library"), "wb") as file:
        for content in variants:
            file.truncate(os.pwrite(file.fileno(), content, 0))
            assert eggcracker._runtimes_in(file.fileno()) == set(), content.hex()


@pytest.mark.parametrize("name", ["llama", "vllm", "gguf", "index", "fixture"])
def test_mutated_files_never_raise_or_read_much(parse, monkeypatch, name):
    sizes, pread, rng = [], os.pread, random.Random(name)
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    outcomes = set()
    for _ in range(600):
        content = mutated(rng, FILES[name])
        sizes.clear()
        model = parse(eggcracker._model, content)
        runtimes = parse(eggcracker._runtimes_in, content)
        outcomes.add(bool(model or runtimes))
        assert len(sizes) < 5000 and max(sizes, default=0) <= 4 << 20
    assert outcomes == {True, False}


def test_a_fifo_or_a_device_is_never_opened(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path / "fifo", "/dev/zero", "/proc/self/status", tmp_path):
        assert not eggcracker._examine(str(path), lambda _: pytest.fail("opened"))
