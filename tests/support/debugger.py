"""A debugger that was left at its prompt."""

CODE = """
for thread in os.listdir(f"/proc/{sys.argv[1]}/task"):
    assert ctypes.CDLL(None).ptrace(0x4206, int(thread), None, None) == 0  # PTRACE_SEIZE
ready(); idle()"""


def debug(lab, pid):
    """It never waits for its tracees, so they stay zombies once they are dead."""
    debugger = lab.workload(CODE, pid, cgroup=lab.cgroup / "aside", uid=0)
    lab.undo.callback(debugger.kill)
