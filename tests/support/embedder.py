"""A host program that has vendored the top half of the file, which ends with `run`."""

import json
import textwrap

from lab import SCRIPT, python

OPENING = """
import json, pathlib, warnings
warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
sys.dont_write_bytecode = True
sys.path.insert(0, os.getcwd())
import eggcracker
def answer(value): print(json.dumps(value), flush=True)
def run(argv, **options):
    try:
        return eggcracker.run(argv, user=UID, **options)
    except eggcracker.Refused as refusal:
        return refusal.receipt
"""


def vendor(lab):
    """Copy the top half of the file into the lab's folder."""
    (lab.dir / SCRIPT.name).write_text(SCRIPT.read_text().partition("# ==== 4")[0])


def embedder(lab, code, *arguments):
    """The host's command. Its run() uses the lab's user, and returns a refusal's receipt too."""
    vendor(lab)
    return python(f"UID = {lab.uid}{OPENING}{textwrap.dedent(code)}", *arguments)


def embed(lab, code):
    """Run the host to its end, and return what it passed to answer()."""
    result = lab.tool(tool=embedder(lab, code))
    assert (result.status, result.err) == (0, ""), result
    return json.loads(result.out)
