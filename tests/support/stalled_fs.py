"""A FUSE filesystem whose one file opens, and then never answers a read or a flush.

Usage: stalled_fs.py MOUNT_POINT. Killing it releases whatever waits on it.
"""

import ctypes
import os
import signal
import struct
import sys

LOOKUP, FORGET, GETATTR, OPEN, READ, FLUSH, INIT, INTERRUPT = 1, 2, 3, 14, 15, 25, 26, 36


def attributes(node):
    mode = 0o40755 if node == 1 else 0o100644
    return struct.pack("6Q10I", node, 4096, 8, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 4096, 0)


def main():
    signal.alarm(120)
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    assert ctypes.CDLL(None).mount(b"stalled", os.fsencode(sys.argv[1]), b"fuse", 0, options) == 0
    print("ready", flush=True)
    while True:
        operation, key, node = struct.unpack_from("4xIQQ", os.read(device, 1 << 20))
        if operation in (READ, FLUSH, FORGET, INTERRUPT):
            continue
        body = {
            INIT: struct.pack("4I2HI40x", 7, 31, 0, 0, 1, 1, 4096),
            LOOKUP: struct.pack("4Q8x", 2, 0, 60, 60) + attributes(2),
            GETATTR: struct.pack("Q8x", 60) + attributes(node),
            OPEN: struct.pack("QI4x", 0, 3),  # FOPEN_DIRECT_IO | FOPEN_KEEP_CACHE
        }.get(operation, b"")
        os.write(device, struct.pack("IiQ", 16 + len(body), 0 if body else -38, key) + body)


main()
