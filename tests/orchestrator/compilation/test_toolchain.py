"""The check for a working C++ compiler. Without one, training runs eagerly (uncompiled)."""

import shutil
from pathlib import Path

import pytest

import offsweep
from offsweep.compilation import toolchain
from tests.support import disable_ray, read_commit_records, tiny

requires_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


@pytest.fixture
def install_compiler(monkeypatch):
    """Return a function that writes a shell script, and sets CXX to it."""

    def install_script(script_body, interpreter="#!/bin/sh"):
        script = Path("cxx").absolute()
        script.write_text(f"{interpreter}\n{script_body}\n")
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    return install_script


@requires_gcc
def test_a_working_compiler_is_accepted_and_probed_once(install_compiler):
    install_compiler('echo call >> calls; exec g++ "$@"')
    assert [toolchain.find_toolchain_error(), toolchain.find_toolchain_error()] == [None, None]
    assert Path("calls").read_text() == "call\n"


@pytest.mark.parametrize(
    ("script_body", "expected"),
    [
        ("exit 3", "exit code 3"),
        ("exit 0", "probe.so"),  # writes no library, so loading it fails
        pytest.param('exec g++ "$@" -labsent', "absent", marks=requires_gcc),
        pytest.param('exec g++ -nostdinc++ "$@"', "new: No such file", marks=requires_gcc),
        pytest.param(
            'echo "#error no OpenMP" > omp.h; exec g++ -I. "$@"', "no OpenMP", marks=requires_gcc
        ),
    ],
)
def test_a_broken_compiler_is_reported_with_its_error(install_compiler, script_body, expected):
    install_compiler(script_body)
    assert expected in toolchain.find_toolchain_error()
    assert "training runs eager" in toolchain.find_toolchain_error()


def test_a_compiler_that_cannot_be_executed_is_reported(install_compiler):
    install_compiler("", "#!/absent")
    assert "training runs eager" in toolchain.find_toolchain_error()


def test_a_compiler_that_hangs_times_out(install_compiler, monkeypatch):
    monkeypatch.setattr(toolchain, "PROBE_TIMEOUT_SECONDS", 0.1)
    install_compiler("exec sleep 60")
    assert "no result within 0.1 s" in toolchain.find_toolchain_error()


def test_a_sweep_with_a_broken_compiler_warns_and_trains_eagerly(install_compiler, capsys):
    install_compiler("echo call >> calls; exit 1")
    spec = tiny(compile="always")
    offsweep.dry_run(spec, "store")
    assert not Path("calls").exists()  # a dry run does not probe the compiler
    with disable_ray():
        offsweep.sweep(spec, "store")
    assert capsys.readouterr().err.count("training runs eager") == 1
    stage_metadata = [record.facts for record in read_commit_records("store").values()]
    assert [metadata["mode"] for metadata in stage_metadata if "mode" in metadata] == ["eager"]
