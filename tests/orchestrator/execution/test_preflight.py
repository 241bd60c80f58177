"""The preflight check's source hash does not depend on how offsweep is installed."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support import REPOSITORY_ROOT

BUILD_SCRIPT = """
from setuptools import build_meta
build_meta.{hook}({output!r}, {settings!r})
"""
# Runs under `python -S`, so that offsweep is imported from argv[1] only. argv[2], site-packages, is
# appended for the dependencies, without processing the .pth file of the installed offsweep.
PRINT_HASH_SCRIPT = """
import site, sys
site.addsitedir(sys.argv[1])
sys.path.append(sys.argv[2])
from offsweep.execution.preflight import get_software_versions
print(get_software_versions()["offsweep"])
"""
# Kind → the setuptools build hook, and its config settings.
INSTALL_KINDS = {
    "wheel": ("build_wheel", {}),
    "editable": ("build_editable", {}),
    "strict_editable": ("build_editable", {"editable_mode": "strict"}),
}


def install_package(kind):
    """Build a wheel from ./source, and unpack it into the directory named `kind`."""
    hook, settings = INSTALL_KINDS[kind]
    script = BUILD_SCRIPT.format(hook=hook, output=f"../{kind}", settings=settings)
    subprocess.run([sys.executable, "-c", script], cwd="source", check=True, capture_output=True)
    shutil.unpack_archive(next(Path(kind).glob("*.whl")), kind, "zip")


def get_source_hash(kind):
    command = [sys.executable, "-S", "-c", PRINT_HASH_SCRIPT, kind, sysconfig.get_path("purelib")]
    return subprocess.check_output(command, text=True)


def test_the_source_hash_is_equal_across_install_kinds_and_changes_with_an_algorithm_edit():
    for name in "orchestrator", "algorithms", "search_spaces":
        shutil.copytree(REPOSITORY_ROOT / name, Path("source", name))
    for name in "pyproject.toml", "README.md":
        shutil.copy(REPOSITORY_ROOT / name, "source")
    for kind in INSTALL_KINDS:
        install_package(kind)
    Path("source/algorithms/.#losses.py").symlink_to("absent")  # an Emacs lock file
    [original_hash] = set(map(get_source_hash, INSTALL_KINDS))  # fails unless all are equal

    with Path("source/algorithms/losses.py").open("a") as file:
        file.write("EDITED = True\n")
    assert get_source_hash("editable") == get_source_hash("strict_editable") != original_hash
