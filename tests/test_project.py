"""The shape of the file, and that the manual keeps up with it."""

import ast
import re
import sys

import pytest
from lab import ROOT, SCRIPT

SOURCE, SPEC = SCRIPT.read_text(), (ROOT / "SPEC.md").read_text()


@pytest.mark.skipif(sys.version_info < (3, 10), reason="needs sys.stdlib_module_names")
def test_it_imports_only_the_standard_library():
    modules = set(re.findall(r"(?m)^ *(?:import|from) (\w+)", SOURCE))
    assert modules and modules <= sys.stdlib_module_names


def test_each_part_uses_only_the_parts_above_it():
    parts, below = re.split(r"(?m)^# ==== \d.*", SOURCE)[1:], set()
    assert len(parts) == 6
    for part in reversed(parts):
        names = {node.id for node in ast.walk(ast.parse(part)) if isinstance(node, ast.Name)}
        assert not names & below
        below |= set(re.findall(r"(?m)^(?:def |class )?(_[A-Za-z]\w*)", part))


def test_recognition_neither_signals_nor_writes():
    part = SOURCE.partition("# ==== 4")[2].partition("# ==== 5")[0].partition("\n")[2]
    assert part and not re.search(r"signal|kill|write|O_WRONLY|O_RDWR|_libc|_LIBC", part)


def test_the_manual_has_every_reason_code_and_receipt_key():
    codes = re.findall(r'(?:Refused|Unproven|kind)\(.*", "(\w+)"[,)]', SOURCE)
    keys = re.findall(r'(?:receipt|seen)\["(\w+)"\] =', SOURCE)
    assert len(codes) > 30 and not {name for name in codes + keys if f"`{name}`" not in SPEC}


def test_each_invariant_names_real_tests():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
    names = re.findall(r"`(test_\w+)`", SPEC)
    assert names and not [name for name in names if f"def {name}(" not in tests]
