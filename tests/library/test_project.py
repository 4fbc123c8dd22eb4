"""The shape of the file, and that the manual keeps up with it."""

import ast
import os
import re
import runpy
import subprocess
import sys

import pytest
from lab import PROBE, ROOT, SCRIPT, TOOL

import eggcracker

SOURCE, SPEC = SCRIPT.read_text(), (ROOT / "SPEC.md").read_text()


@pytest.mark.skipif(sys.version_info < (3, 10), reason="needs sys.stdlib_module_names")
def test_it_imports_only_the_standard_library():
    modules = set(re.findall(r"(?m)^ *(?:import|from) (\w+)", SOURCE))
    assert modules and modules <= sys.stdlib_module_names


def test_each_part_uses_only_the_parts_above_it():
    parts, below = re.split(r"(?m)^# ==== \d.*", SOURCE)[1:], set()
    assert len(parts) == 8
    for part in reversed(parts):
        names = {node.id for node in ast.walk(ast.parse(part)) if isinstance(node, ast.Name)}
        assert not names & below
        below |= set(re.findall(r"(?m)^(?:def |class )?(_[A-Za-z]\w*)[(: ]", part))


def test_recognition_neither_signals_nor_writes():
    part = SOURCE.partition("# ==== 4")[2].partition("# ==== 5")[0].partition("\n")[2]
    assert part and not re.search(r"signal|kill|write|O_WRONLY|O_RDWR|_libc|_LIBC", part)


def functions_with(tree, wanted):
    """The names of the top-level definitions that hold such a node."""
    return {getattr(top, "name", None) for top in tree.body if any(map(wanted, ast.walk(top)))}


def test_only_one_function_calls_a_kill_a_success():
    def is_success(node):
        return isinstance(node, ast.Constant) and re.search("TERMINATED|EXITED", str(node.value))

    assert functions_with(ast.parse(SOURCE), is_success) == {"_judge"}
    assert "def _judge(" in SOURCE.partition("# ==== 2")[0]


@pytest.mark.parametrize("report", [{"result": "NEW"}, {}])
def test_an_unknown_result_is_no_success(report):
    assert eggcracker._report(lambda: report) == 1
    assert eggcracker._Attempt("", "", "", "").receipt()["result"] == "REFUSED"


def test_every_signal_move_and_kill_is_above_part_3():
    def acts(node):
        if isinstance(node, ast.Constant):
            return bool(re.search(r"cgroup\.(kill|procs|threads|freeze)$|/tasks$", str(node.value)))
        if not isinstance(node, ast.Call):
            return False
        callee, first = ast.unparse(node.func), "".join(map(ast.unparse, node.args[:2]))
        if callee == "_libc":
            return bool(re.search(r"(?i)kill|sigqueue|send_signal", first))
        sends = r"(os|_LIBC)\.\w*kill\w*|signal\.(raise_signal|pthread_kill|pidfd_send_signal)"
        methods = r"(?!signal\.signal$).*\.(signal|owns_pid|send_signal|terminate)|_move|_signal"
        return bool(re.fullmatch(f"{sends}|{methods}", callee)) or "kill_fd" in first.split(".")

    above, _, below = SOURCE.partition("# ==== 3")
    assert {"_Process", "_Cgroup", "_Target", "_move_checked"} <= functions_with(
        ast.parse(above), acts
    )
    assert not functions_with(ast.parse(f"#{below}"), acts)


def test_only_the_observer_starts_threads():
    parts = re.split(r"(?m)^# ==== \d.*", SOURCE)
    starts = r"threading\.(Thread|Timer)\b|_thread\.|concurrent|multiprocessing"
    assert [number for number, part in enumerate(parts) if re.search(starts, part)] == [6]


def test_an_old_python_can_read_as_far_as_the_version_check():
    tree = ast.parse(SOURCE, feature_version=(3, 6))
    assert "__future__" not in {getattr(node, "module", None) for node in tree.body}


def test_an_old_python_gets_one_line():
    pretend = f"import runpy, sys; sys.hexversion = 0x030800F0; runpy.run_path({str(SCRIPT)!r})"
    result = subprocess.run([sys.executable, "-c", pretend], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (3, 1) and "3.9" in result.stderr


@pytest.mark.needs("make")
def test_part_1_is_a_tool_by_itself(lab):
    cut = lab.dir / "cut.py"
    subprocess.run(["make", "-s", "cut", f"CUT={cut}"], cwd=ROOT, check=True)
    assert "# ==== 2" not in cut.read_text()
    tool = [*TOOL[:-1], cut]
    lab.tool(PROBE, tool=tool).proven()
    assert lab.tool("--preflight-only", tool=tool).status == 0
    for words in (["kill", "--pid", lab.bystander.pid], ["run", "--", "true"], []):
        result = lab.tool(*words, tool=tool)
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("part", range(2, 9))
def test_a_copy_that_is_cut_short_fails_as_a_command(lab, part):
    (cut := lab.dir / "cut.py").write_text(SOURCE.partition(f"# ==== {part}")[0])
    for words in (["kill", "--pid", lab.bystander.pid], ["run", "--", "true"]):
        result = lab.tool(*words, tool=[*TOOL[:-1], cut])
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
        assert "use the whole file" in result.err


def test_the_tun_ioctls_have_powerpcs_numbers_there(monkeypatch):
    """They are from the kernel's headers for that architecture."""
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["", "", "", "", "ppc64le"]))
    names = runpy.run_path(str(SCRIPT))
    numbers = [names[f"_TUNSET{what}"] for what in ("IFF", "PERSIST", "LINK")]
    assert numbers == [0x800454CA, 0x800454CB, 0x800454CD]


def test_preflight_and_the_probe_run_no_line_below_part_1(lab):
    trapped = lab.dir / "trapped.py"
    trapped.write_text(SOURCE.replace("# ==== 2", "os._exit(99)\n# ==== 2"))
    tool = [*TOOL[:-1], trapped]
    lab.tool(PROBE, tool=tool).proven()
    assert lab.tool("--operator", "nobody", "--preflight-only", tool=tool).status == 0
    assert lab.tool("--version", tool=tool).status == 99


def test_the_readme_says_about_how_far_to_read():
    rows = re.findall(r"`(# ==== \d)` \| ([\d,]+) \|", (ROOT / "README.md").read_text())
    assert len(rows) == 3
    for banner, claimed in rows:
        lines = SOURCE.partition(banner)[0].count("\n")
        assert int(claimed.replace(",", "")) == pytest.approx(lines, rel=0.03)


def test_the_manual_has_every_reason_code_receipt_key_and_option():
    codes = {
        node.args[1].value
        for node in ast.walk(ast.parse(SOURCE))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Refused", "Unproven")
        if len(node.args) > 1 and isinstance(node.args[1], ast.Constant)
    }
    keys = {*eggcracker._Attempt("", "", "", "").receipt()}
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".note"):
            keys.update(keyword.arg for keyword in node.keywords if keyword.arg)
    assert len(codes) > 15 and not {name for name in codes | keys if f"`{name}`" not in SPEC}
    options = {name for command in eggcracker._COMMANDS.values() for name in command.options}
    assert not {name for name in options if name.startswith("--") and name not in SPEC}


def test_each_guarantee_names_real_tests():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    names = re.findall(r"`(test_\w+)`", (ROOT / "tests/README.md").read_text())
    assert names and not [name for name in names if f"def {name}(" not in tests]
