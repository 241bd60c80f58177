"""Resolving `precision: auto` before stages are keyed, without importing torch or Ray."""

from dataclasses import replace

from offsweep.algorithms.field_types import Precision
from offsweep.core import hardware
from offsweep.spec.schema import Spec
from offsweep.storage.manifest import Manifest
from offsweep.storage.record_history import CorruptRecordError
from offsweep.storage.store import Store


def resolve_auto_precision(
    spec: Spec, store: Store | None, sweep_name: str, device: str, is_on_cluster: bool
) -> Spec:
    """Return `spec` with its `auto_precision` set, if one of its algorithms needs it.

    A sweep keeps the precision of its stored runs, so that resuming it on another machine retrains
    nothing. A cluster's workers may not exist yet, so only `device` describes them.
    """
    if not any(
        algorithm.precision == "auto"
        for configuration in spec.configurations
        for algorithm in configuration.algorithms_by_dataset.values()
    ):
        return spec
    if store and (stored_precision := _read_stored_precision(store, sweep_name)):
        return replace(spec, auto_precision=stored_precision)
    if is_on_cluster:
        has_bf16 = device == "gpu"
    elif device != "cpu" and (capability := hardware.get_gpu_capability()):
        has_bf16 = capability >= hardware.AMPERE_CAPABILITY
    else:
        has_bf16 = hardware.has_bf16()
    return replace(spec, auto_precision="bf16" if has_bf16 else "fp32")


def _read_stored_precision(store: Store, sweep_name: str) -> Precision | None:
    """Return what `auto` meant in the sweep's latest manifest, or else its runs' only precision."""
    try:
        manifest = store.read_latest_record(sweep_name, Manifest)
    except CorruptRecordError:  # running the sweep again is what replaces that manifest
        return None
    if not manifest:
        return None
    if manifest.auto_precision:
        return manifest.auto_precision
    precisions = {run.settings.get("precision", "fp32") for run in manifest.runs}
    return precisions.pop() if len(precisions) == 1 else None
