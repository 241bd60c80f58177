"""`precision: auto` is resolved before stages are keyed."""

import os
from pathlib import Path

import pytest

import offsweep
from offsweep.core import hardware
from offsweep.storage.store import Store
from tests.support import disable_ray, run_in_process, tiny


def set_hardware(monkeypatch, cpu_has_bf16, gpu_capability=None):
    monkeypatch.setattr(hardware, "has_bf16", lambda: cpu_has_bf16)
    monkeypatch.setattr(hardware, "get_gpu_capability", lambda: gpu_capability)


def plan_sweep(precision, **options):
    return offsweep.dry_run(tiny(precision=precision), "store", **options).plan


@pytest.mark.parametrize(
    ("cpu_has_bf16", "gpu_capability", "options", "expected"),
    [
        (False, None, {}, "fp32"),
        (True, None, {}, "bf16"),
        (False, (9, 0), {}, "bf16"),
        (True, (7, 5), {}, "fp32"),
        (False, (9, 0), {"device": "cpu"}, "fp32"),
        (True, (9, 0), {"address": "auto"}, "fp32"),
        (False, None, {"address": "auto", "device": "gpu"}, "bf16"),
    ],
)
def test_auto_has_the_keys_of_the_fastest_precision(
    cpu_has_bf16, gpu_capability, options, expected, monkeypatch
):
    set_hardware(monkeypatch, cpu_has_bf16, gpu_capability)
    plan = plan_sweep("auto", **options)
    assert plan.nodes.keys() == plan_sweep(expected).nodes.keys()
    assert plan.manifest.runs[0].settings["precision"] == expected


@pytest.mark.parametrize("first_precision", ["auto", "fp32"])
def test_a_sweep_keeps_its_precision_on_other_hardware(first_precision, monkeypatch):
    set_hardware(monkeypatch, cpu_has_bf16=False)
    store = Store.open("store")
    store.create_if_missing()
    store.append_manifest(plan_sweep(first_precision).manifest)
    set_hardware(monkeypatch, cpu_has_bf16=True)
    assert plan_sweep("auto").manifest.auto_precision == "fp32"
    assert plan_sweep("auto", name="other").manifest.auto_precision == "bf16"


def test_a_corrupt_manifest_does_not_prevent_running_its_sweep_again(monkeypatch):
    set_hardware(monkeypatch, cpu_has_bf16=False)
    run_in_process(tiny(precision="auto"), stop_before=lambda node: True)
    [path] = Path("store/sweeps").rglob("*.json")
    path.write_text("{")
    assert plan_sweep("auto").manifest.auto_precision == "fp32"


def test_tune_resolves_auto(monkeypatch):
    set_hardware(monkeypatch, cpu_has_bf16=False)
    spec = tiny(precision="auto", steps=2, snapshots=0, tune={"confirmation_seeds": 6})
    with disable_ray():
        offsweep.tune(spec | {"algorithms": {"td3_bc": {"alpha": [1, 2]}}}, "store", quiet=True)
    runs = Store.open("store").read_manifest().runs
    assert {run.settings["precision"] for run in runs} == {"fp32"}


@pytest.mark.parametrize(
    ("output", "visible_devices", "expected"),
    [
        ("9.0\n7.5", "0,1", (7, 5)),
        ("10.0", "0", (10, 0)),
        ("No devices were found", "0", None),
        ("9.0", "", None),
    ],
)
def test_the_gpu_capability_is_the_lowest_that_nvidia_smi_prints(
    output, visible_devices, expected, monkeypatch
):
    script = Path("nvidia-smi")
    script.write_text(f"#!/bin/sh\necho '{output}'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(hardware, "version", lambda package: "2.13.0")
    assert hardware.get_gpu_capability() == expected
