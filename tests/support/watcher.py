"""A running `watch`, scoped to the lab's own uid."""

import json
import queue
import signal
import threading
import time

from lab import SLOW


class Watcher:
    def __init__(self, lab, *flags, scope=None, start=None, **options):
        scope = scope or ["--user", lab.uid]
        arguments = ["watch", *scope, "--state-dir", lab.dir / "state", *flags]
        self.process = start(*arguments) if start else lab.launch(*arguments, **options)
        self.lines = queue.Queue()
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()
        self.notes = []  # the lines that are not receipts
        self.start = self.note("start")

    def read(self):
        for line in self.process.stdout:
            self.lines.put(json.loads(line))
        self.lines.put(None)

    def until(self, wanted, seconds):
        while True:
            line = self.lines.get(timeout=seconds * SLOW)
            assert line, self.process.stderr.read()
            assert time.strptime(line["time"], "%Y-%m-%dT%H:%M:%SZ")  # Every line can be dated.
            if wanted(line):
                return line
            assert "event" in line, f"an unexpected receipt: {line}"
            self.notes.append(line)

    def note(self, event, seconds=60):
        return self.until(lambda line: line.get("event") == event, seconds)

    def receipt(self, seconds=10):
        """The default is shorter than the time between sweeps, which must not be what finds it."""
        return self.until(lambda line: "result" in line, seconds)

    def stop(self, everything=False):
        """End it as a service manager would, and return the receipts, or lines, not yet taken."""
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0
        assert "Traceback" not in self.process.stderr.read()
        return [line for line in iter(self.lines.get, None) if everything or "result" in line]
