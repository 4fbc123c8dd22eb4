"""A pseudo-terminal, with the test at its keyboard."""

import json
import os
import pty
import select
import termios

from lab import SLOW


class Terminal:
    def __init__(self, lab):
        self.lab, self.screen = lab, b""
        self.keyboard, self.device = pty.openpty()
        lab.undo.callback(os.close, self.keyboard)
        lab.undo.callback(os.close, self.device)

    def launch(self, *arguments, shell=()):
        """Start the tool, or a shell that gets it as "$@", in a session on this terminal."""
        prefix = ["env", "--default-signal", "setsid", "--ctty", *shell]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.device)
        return self.lab.launch(*arguments, prefix=prefix, **streams)

    def modes(self):
        return termios.tcgetattr(self.device)

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def read_until(self, text):
        """All that has been shown since the last call, up to this text."""
        while text.encode() not in self.screen:
            assert select.select([self.keyboard], [], [], 30 * SLOW)[0], self.screen
            self.screen += os.read(self.keyboard, 4096)
        before, _, self.screen = self.screen.partition(text.encode())
        return before.decode()

    def receipt(self):
        self.read_until("{")
        return json.loads("{" + self.read_until("\n}") + "}")
