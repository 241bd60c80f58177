"""The fingerprint of user code: a hash of its module and of the user modules that it imports."""

import importlib
from pathlib import Path

import pytest

from offsweep.planning.fingerprint import SourceFingerprinter

FILES = {
    "mine.py": """
import numpy as np
import tools
import plugins
import pack.deep
from pack import table as lookup

SCALE = 2
RATES = {}
RATES["fast"] = 3

def helper(x):
    from late import bonus
    return SCALE * tools.used(x) + bonus

def start(x):
    '''Documented.'''
    return np.abs(helper(x)) + pack.deep.depth + lookup.ROWS + RATES["fast"]

def neighbour():
    return 4
""",
    "tools.py": "def used(x): return 5\ndef unused(x): return 6",
    "late.py": "bonus = 7",
    "plugins.py": "import tools\ntools.used = max",
    "pack/__init__.py": "VERSION = 'first'",
    "unimported.py": "name = 'irrelevant'",
    "pack/deep.py": "from .root import depth",
    "pack/root.py": "depth = 8",
    "pack/table.py": "from pack.rows import *",
    "pack/rows.py": "ROWS = 9",
}


def compute_fingerprint(old="", new=""):
    """Write FILES with `old` replaced by `new`, and return the fingerprint of `mine:start`."""
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text.replace(old, new))
    importlib.invalidate_caches()
    return SourceFingerprinter().compute_fingerprint(["mine:start"])


@pytest.fixture(autouse=True)
def add_directory_to_sys_path(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        # Each of the digits 2 to 9 occurs once in FILES, so this edits one definition at a time.
        *((digit, "0") for digit in "23456789"),
        ("numpy as np", "torch as np"),
        ("np.abs", "np.exp"),
        ("= max", "= min"),
        ("first", "second"),
        ("Documented", "Other"),  # in user code, docstrings are hashed too
    ],
)
def test_an_edit_anywhere_in_the_module_or_its_imports_changes_the_fingerprint(old, new):
    assert compute_fingerprint(old, new) != compute_fingerprint()


@pytest.mark.parametrize(
    ("old", "new"), [("irrelevant", "other"), ("SCALE = 2", "\nSCALE = (2)  # a comment")]
)
def test_comments_layout_and_unimported_modules_do_not_change_the_fingerprint(old, new):
    assert compute_fingerprint(old, new) == compute_fingerprint()
