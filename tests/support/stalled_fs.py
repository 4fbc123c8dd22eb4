"""A FUSE filesystem with one file, under any name. By default it never answers a read or a flush.

SIGUSR1 makes it answer all that it has held back, and all that follows. SIGUSR2 makes it answer
nothing. Killing it releases whatever waits on it.
"""

import argparse
import ctypes
import errno
import os
import signal
import struct
import time
from pathlib import Path

LOOKUP, FORGET, GETATTR, OPEN, READ, STATFS, FLUSH = 1, 2, 3, 14, 15, 17, 25
INIT, INTERRUPT, BATCH_FORGET = 26, 36, 42
HEADER = struct.Struct("4xIQQI12x")  # fuse_in_header: operation, key, node and uid
EXTENT = struct.Struct("8xQI")  # fuse_read_in: offset and size
STALLS = {
    "reads": lambda operation, uid, size: operation in (READ, FLUSH),
    "long-reads": lambda operation, uid, size: size >= 4096,  # so a header can still be read
    "roots-opens": lambda operation, uid, size: operation == OPEN and uid == 0,
    "everything": lambda operation, uid, size: operation != INIT,
    "nothing": lambda operation, uid, size: False,
}


def attributes(node, size):
    mode = 0o40755 if node == 1 else 0o100644
    return struct.pack("6Q10I", node, size, 8, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)


def answer(device, request, content):
    operation, key, node, _ = HEADER.unpack_from(request)
    body = {
        INIT: struct.pack("4I2HI40x", 7, 31, 0, 0, 1, 1, 4096),
        LOOKUP: struct.pack("4Q8x", 2, 0, 60, 60) + attributes(2, len(content)),
        GETATTR: struct.pack("Q8x", 60) + attributes(node, len(content)),
        OPEN: struct.pack("QI4x", 0, 3),  # FOPEN_DIRECT_IO | FOPEN_KEEP_CACHE
        STATFS: bytes(80),
    }.get(operation)
    if operation == READ:
        offset, size = EXTENT.unpack_from(request, HEADER.size)
        body = content[offset : offset + size]
    error, body = (-errno.ENOSYS, b"") if body is None else (0, body)
    os.write(device, struct.pack("IiQ", 16 + len(body), error, key) + body)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("point")
    parser.add_argument("--file", type=Path, help="serve this content, and not zeros")
    parser.add_argument("--stall", choices=STALLS, default="reads")
    parser.add_argument("--owner", type=int, help="let only this user in, and not even root")
    parser.add_argument("--delay", type=float, default=0, help="take this long over root's reads")
    given = parser.parse_args()
    content = given.file.read_bytes() if given.file else bytes(4096)
    held = []

    def recover(*_):
        given.stall = "nothing"
        while held:
            answer(device, held.pop(0), content)

    signal.alarm(120)
    signal.signal(signal.SIGUSR1, recover)
    signal.signal(signal.SIGUSR2, lambda *_: setattr(given, "stall", "everything"))
    device = os.open("/dev/fuse", os.O_RDWR)
    owner = given.owner or 0
    options = f"fd={device},rootmode=40000,user_id={owner},group_id={owner}"
    options += "" if owner else ",allow_other"
    point = os.fsencode(given.point)
    assert ctypes.CDLL(None).mount(b"stalled", point, b"fuse", 0, options.encode()) == 0
    print("ready", flush=True)
    while True:
        request = os.read(device, 1 << 20)
        operation, _, _, uid = HEADER.unpack_from(request)
        if operation in (FORGET, INTERRUPT, BATCH_FORGET):
            continue
        _, size = EXTENT.unpack_from(request, HEADER.size) if operation == READ else (0, 0)
        if STALLS[given.stall](operation, uid, size):
            held.append(request)
        else:
            time.sleep(given.delay * (operation == READ and uid == 0))
            answer(device, request, content)


main()
