"""Tests of the package's documented names and of its dependencies' version bounds."""

import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import REPOSITORY_ROOT

# Importing a submodule makes it an attribute of its package, so getattr can succeed only because of
# an earlier import. The script also checks dir(), which lists the names a lazy package declares.
RESOLVE_NAMES_SCRIPT = """
import sys
import offsweep
assert not {"torch", "ray", "numpy"} & sys.modules.keys()
for name in sys.argv[1:]:
    parent = offsweep
    for attribute in name.split(".")[1:]:
        assert attribute in dir(parent), name
        parent = getattr(parent, attribute)
"""


def test_every_documented_dotted_name_resolves_after_import_offsweep():
    page_paths = [REPOSITORY_ROOT / "README.md", *REPOSITORY_ROOT.glob("docs/*.md")]
    documentation = "\n".join(path.read_text() for path in page_paths)
    filenames = {"offsweep.json"}
    names = set(re.findall(r"\boffsweep(?:\.\w+)+", documentation)) - filenames
    assert {"offsweep.policy.Policy.from_bytes", "offsweep.algorithms.stages.Algorithm"} <= names
    command = [sys.executable, "-c", RESOLVE_NAMES_SCRIPT, *sorted(names)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("library", ["torch", "ray"])
def test_libraries_whose_private_apis_are_used_are_capped_at_the_tested_minor_version(library):
    pyproject = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    requirements = map(Requirement, pyproject["project"]["dependencies"])
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    constraints = (REPOSITORY_ROOT / "constraints.txt").read_text()
    pin = re.search(rf"^{library}==(.+)$", constraints, re.MULTILINE)
    tested_version = Version(pin[1])
    assert tested_version in specifiers[library]
    assert f"{tested_version.major}.{tested_version.minor + 1}" not in specifiers[library]
