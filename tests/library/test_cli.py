"""Usage. Nothing here gets as far as acting, so none of it needs root."""

import re
import subprocess
import sys

import pytest
from lab import PROBE, SCRIPT

import eggcracker

NO_PID = "99999999"  # above the kernel's largest


def tool(*arguments):
    command = [sys.executable, "-I", "-S", SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("words, status", [("", 2), ("--help", 0), ("run -h", 0)])
def test_help_has_examples(words, status):
    result = tool(*words.split())
    assert result.returncode == status and "examples" in result.stdout and PROBE in result.stdout


def test_version():
    assert tool("--version").stdout == f"eggcracker {eggcracker.__version__}\n"


@pytest.mark.parametrize(
    "words, hint",
    [
        ("explode", "explode"),
        ("--i-understand", "--i-understand"),
        (f"{PROBE} --preflight-only", "--preflight-only"),
        ("--operator nobody", "--operator"),
        ("kill", "(--pid PID | --cgroup PATH)"),
        (f"kill --pid {NO_PID} --cgroup /none", "(--pid PID | --cgroup PATH)"),
        (f"kill --pid {NO_PID} --pid {NO_PID}", "--pid"),
        (f"kill --pid {NO_PID} {NO_PID}", NO_PID),
        (f"kill --pid {NO_PID} --dry", "--dry"),
        (f"kill --pid {NO_PID} --dry-run=no", "--dry-run: ignored explicit argument 'no'"),
        (f"kill --pid {NO_PID} --journal --dry-run", "FILE"),
        (f"kill --pid {NO_PID} -- --dry-run", "--"),
        ("kill --pid", "PID"),
        ("kill --pid 99_999_999", "PID"),
        ("kill --pid 1e9", "PID"),
        ("kill --cgroup=", "PATH"),
        ("watch --dry-run", "(--user USER... | --all-users)"),
        ("scan --user", "USER"),
        ("approve x --user nobody -- true", "--model"),
        ("approve --user nobody --model m -- true", "NAME"),
        ("revoke", "NAME"),
        ("run true", "before --"),
        ("run --env A=b true", "before --"),
        ("revoke a b", "'b'"),
        ("run python3 --version", "before --"),
        ("run --grace -1s -- true", "--grace"),
        ("run --tasks many -- true", "many"),
        ("run --env =x -- true", "NAME=VALUE"),
        ("run --user a --user b -- true", "--user"),
    ],
)
def test_a_usage_error_is_one_line(words, hint):
    result = tool(*words.split())
    assert result.returncode == (125 if words.startswith("run") else 2)
    assert result.stdout == "" and result.stderr.count("\n") == 1
    assert hint in result.stderr.removesuffix("see --help\n")


@pytest.mark.parametrize("verb", eggcracker._COMMANDS)
def test_each_command_has_its_own_help(verb):
    text = subprocess.check_output([sys.executable, "-I", "-S", SCRIPT, verb, "--help"], text=True)
    assert f"sudo eggcracker {verb}" in text.partition("examples")[2]
    for option in re.findall(r"--[a-z][a-z-]+", text.partition("\n\n")[0]):
        assert re.search(rf"(?m)^  {option}\b.*\s\s+[a-z]+ ", text), option


def test_the_example_of_approve_gives_a_server_that_can_be_reached():
    assert "--allow-network" in tool("approve", "--help").stdout.partition("examples")[2]
