"""Small models and runtimes, built to the published formats."""

import json
import struct

LLAMA = ["llama_decode", "llama_model_load_from_file"]
LLAMA_2024 = ["llama_decode", "llama_load_model_from_file"]
LLAMA_TEXT = b"%s.attention.head_count_kv\0GGML_ASSERT(%s) failed\0"
OLLAMA_TEXT = b"path\tgithub.com/ollama/ollama\nmod\tgithub.com/ollama/ollama\t(devel)\t\n"
TORCH = ["_ZN2at4_ops6matmul4callERKNS_6TensorES4_"]
VLLM = b"silu_and_mul(Tensor! out) fused_add_rms_norm(Tensor! input)"
TENSOR = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}


def gguf(tensors=1, version=3, order="<"):
    table = struct.pack(f"{order}Q1sIQIQ", 1, b"w", 1, 1, 0, 0) * tensors
    return b"GGUF" + struct.pack(f"{order}IQQ", version, tensors, 0) + table + bytes(64)


def gguf_index():
    """The first shard of a split model, when it holds only metadata."""
    entries = {
        b"split.count": struct.pack("<IH", 2, 2),
        b"split.tensors.count": b"\5\0\0\0\1\0\0\0",
    }
    table = b"".join(struct.pack("<Q", len(key)) + key + value for key, value in entries.items())
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(entries)) + table


def safetensors(header=None, before=b"", after=b"", data=1 << 20):
    text = before + json.dumps({"a.weight": TENSOR} if header is None else header).encode() + after
    return struct.pack("<Q", len(text)) + text + bytes(data)


def gnu_hash(name):
    code = 5381
    for byte in name.encode():
        code = (code * 33 + byte) & 0xFFFFFFFF
    return code


def elf(defines=(), imports=(), needs="libc.so.6", data=b""):
    """A shared object with a GNU hash table and no section headers. Imports are hashed too."""
    names = sorted(["filler", *defines, *imports], key=lambda name: gnu_hash(name) % 3)
    strings = "\0".join(["", needs, *names, ""]).encode()
    symbols, buckets, chain = bytes(24), [0, 0, 0], []
    for index, name in enumerate(names, 1):
        offset = strings.index(f"\0{name}\0".encode()) + 1
        symbols += struct.pack("<IBBHQQ", offset, 0x12, 0, name not in imports, 0, 0)
        bucket = gnu_hash(name) % 3
        buckets[bucket] = buckets[bucket] or index
        last = index == len(names) or gnu_hash(names[index]) % 3 != bucket
        chain.append(gnu_hash(name) & ~1 | last)
    table = struct.pack(f"<4Iq3I{len(chain)}I", 3, 1, 1, 6, -1, *buckets, *chain)

    base, dynamic_at, table_at = 0x10000, 176, 272
    symbols_at = table_at + len(table)
    strings_at = symbols_at + len(symbols)
    size = strings_at + len(strings) + len(data)
    header = struct.pack(
        "<16sHHI3QI6H", b"\x7fELF\2\1\1", 3, 62, 1, 0, 64, 0, 0, 64, 56, 2, 0, 0, 0
    )
    header += struct.pack("<II6Q", 1, 5, 0, base, base, size, size, 4096)
    header += struct.pack("<II6Q", 2, 4, dynamic_at, base + dynamic_at, 0, 96, 96, 8)
    tags = [1, 1, 0x6FFFFEF5, base + table_at, 6, base + symbols_at, 5, base + strings_at]
    dynamic = struct.pack("<12Q", *tags, 10, len(strings), 0, 0)
    return header + dynamic + table + symbols + strings + data


def static_elf(data, code_size=None):
    """A fully static, stripped executable: segments of headers, code and constants, no more.
    With a size for the code it is laid out as on arm64, where the constants share that segment."""
    flags_of_last, data = (4, data) if code_size is None else (5, bytes(code_size) + data)
    header = struct.pack(
        "<16sHHI3QI6H", b"\x7fELF\2\1\1", 2, 62, 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0
    )
    for flags, at, size in ((4, 0, 256), (5, 256, 256), (flags_of_last, 512, len(data))):
        header += struct.pack("<II6Q", 1, flags, at, 0x400000 + at, 0, size, size, 1)
    return header.ljust(512, b"\0") + data


FILES = {
    "llama": elf(LLAMA),
    "llama-2024": elf(LLAMA_2024),
    "llama-stripped": elf(data=LLAMA_TEXT),
    "llama-static": static_elf(LLAMA_TEXT),
    "ggml": elf(["ggml_graph_compute"]),
    "ollama": elf(["llamaLog"]),
    "ollama-whole": elf(["llamaLog"], data=LLAMA_TEXT + OLLAMA_TEXT),  # with ggml inside
    "ollama-later": elf(data=OLLAMA_TEXT),  # which starts llama-server
    "torch": elf(TORCH),
    "vllm": elf(needs="libtorch.so", data=VLLM),
    "client": elf(imports=LLAMA),
    "gguf": gguf(),
    "gguf2": gguf(2),
    "empty": gguf(0),
    "index": gguf_index(),
    "tensors": safetensors(),
    "fixture": safetensors(data=32),
    "dataset": safetensors({"input_ids": TENSOR, "weights_seen": TENSOR}),
    "table": safetensors({"features": TENSOR, "sample_weight": TENSOR}),
}


def install(folder):
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o644)
