"""A built-in stage is keyed by its version number, so its results may change only with that number.

If a stage no longer matches its golden values, increment its version and replace its line here. If
the change could affect a user's learner, also increment `LIBRARY_VERSION`, which serves as the
version of `crr` (the example of a user's algorithm).

If only `test_the_source_is_sealed` fails, the source changed and the results did not: run
`make seal`, which updates the fingerprints in registry.json.
"""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from offsweep.algorithms.registry import BUILT_IN_ALGORITHMS
from offsweep.core.progress import run_to_completion
from offsweep.data.collection.rollout import collect_transitions
from offsweep.data.readers import hdf5
from offsweep.data.sources import resolve_source
from offsweep.planning import code_versions, stage_ids, stage_node
from offsweep.planning.analysis_planner import AnalysisPlanner
from offsweep.planning.fingerprint import SourceFingerprinter
from offsweep.planning.registry import load_fingerprint_cache, load_registry
from offsweep.planning.seal import build_registry
from offsweep.policy_evaluation.planner import OPESettings, plan_ope
from offsweep.simulation.environment import Environment
from offsweep.storage import parquet_logs
from offsweep.storage.artifact_names import EPISODES_FILENAME, TRAINING_LOG_FILENAME
from tests.support import (
    REPOSITORY_ROOT,
    compute_in_process,
    read_committed_files,
    run_analyses,
    run_in_process,
    tiny,
)

# (stage name, version) → the output of `summarise_stage`.
GOLDEN = {
    ("collection", 1): [60.3442, 61.5332, 87.4179],
    ("clone", 1): [27.2227, 0.81477],
    ("critic", 1): [100.779, 2.65246, 0.678569, 0.0958784],
    ("actor", 1): [81.4731, -2.30895, 0.19105],
    ("td3_bc", 1): [150.584, 2.54649, 0.498549, -2.14876, 0.344428],
    ("evaluation", 1): [46.9957, 46.6993],
    ("abm", 1): [183.743, 2.85684, 0.779396, 0.00358033, 0.946885, 0.906133, 1.0],
    ("awr", 1): [29.6454, 0.961769, 1.37678],
    ("bear", 1): [177.909, 3.46622, 0.75075, 0.0474314, 0.993527],
    ("behaviour", 1): [28.5262, 0.962204, 1.0],
    ("divergence", 1): [157.599, 3.01492, 0.686955, 0.00677256],
    ("ensemble", 1): [559.362, 9.6389, 0.618118, -0.143468],
    ("expectiles", 1): [124.157, 0.0223945, 3.23174, 0.574339],
    ("fqe", 1): [2519.43, 8.1646e-05, 27.0605],
    ("iql", 1): [28.904, 0.96263, 2.83697],
    ("pg_approximate", 1): [128.893, 2.62192, 0.584012],
    ("pg_weighted", 1): [54.4192, 0.0163817, 0.0014008],
    ("vae", 1): [49.0689, 0.36974],
    ("value", 1): [25.8793, 90.0123, 0.729606],
    ("awac", 1): [157.947, 3.55571, 0.48847, 126.643, 1.00102],
    ("cql", 1): [129.631, 3.83464, 0.396863, 10.9012, -1.97313, 1.99423, 0.96913],
    ("edac", 1): [505.307, 117.946, 0.119072, -0.56476, -2.05607, 2.04281, 0.969128],
    ("percent_bc", 1): [25.7434, 0.288384],
    ("rebrac", 1): [401.773, 2.46718, 0.587374, -0.901196, 0.935753],
    ("dynamics", 1): [98.2596, 0.992476, 0.541055, 0.635994, 0.000345779],
    ("model_based", 1): [161.348, 1.44878, 0.85043, 0.0171875, 10.9079, 3.51281e-05],
    ("crr", 1): [128.263, 2.81394, 0.571493, 0.578125],
}
# The same, for the last stage of each entry of `VARIANT_ENTRIES`.
GOLDEN_VARIANTS = {
    ("ensemble", 1): [553.935, 10.454, 0.487514, -0.0917223],
    ("iql", 1): [27.9933, 0.962572, 1.37142],
    ("pg_weighted", 1): [83.3714, 0.0160527, 0.00136984],
    ("pg_approximate", 1): [161.787, 2.78906, 0.587243],
    ("divergence", 1): [161.263, 2.77753, 0.587155, 0.0140561, 0.947044],
    ("td3_bc", 1): [528.486, 0.158365, 0.627542, -1.04289, 0.38522],
    ("gaussian_bc", 1): [442.539, 2.62637, 1.58108, -0.204333],
}
VARIANT_ENTRIES = {
    **{name: {} for name in ("ensemble", "iql", "pg_weighted", "pg_approximate")},
    "divergence": {"f": "tv"},
    "td3_bc": {"layer_norm": True, "activation": "gelu", "reward_shift": -1},
    "gaussian_bc": {"use": f"{REPOSITORY_ROOT}/examples/own_algorithm/gaussian_bc.py:GaussianBC"},
}
# The same for `diagnose`, `ope` and the default BC policy, but by (end of the stage id, version).
# `stage_ids` gives the analyses' ids descriptive names.
GOLDEN_ANALYSES = {
    ("analysis:held_out_dynamics", 1): [695.193, 0.934375, 0.675426, 0.799009, 0.000357658],
    ("analysis:identifiability", 1): [0.575832, 0.693646, 26.2015, 13.0112, 20.1884],
    ("analysis:jacobian_comparison", 1): [0.948806, 0.925558, 0.933166],
    ("analysis:model_rollout", 1): [11.7777, 0.381207, 0],
    ("analysis:reference_bc", 1): [183.477, 0.192957],
    ("analysis:rollout_calibration", 1): [-0.0288582, 11.77, 0, 11.77],
    ("measures:fitted", 2): [0.00314089, 0.00164411, 1.94052, 1.94879, 0.0311701, 0.692072,
                             1.94879],
    ("measures:held_out", 1): [-0.497407],
    ("measures:on_half", 1): [85.0761, -2.40707, 0.0929338],
    ("measures:truth", 1): [1.93082, 0.0016883, 1.93032, 0.00105704],
    ("measures:weighted", 1): [0.094, 1.22468, 0, 1.94057, 0.000606965, 1.05456, 0, 0, 0,
                               -0.513465, 0, 0, 1.93304, 0.000144959, 1.94629, 0.00683828],
    ("phased:clone", 1): [32.5562, 0.148481],
    ("refit:held_out", 1): [0.14103, 1.07872, 0.976738, 0.138618],
    ("refit:refit", 1): [86.9825, 0.66541, 0.530939],
    ("survey:agreement", 1): [0.937673],
    ("survey:logging_noise", 1): [0.053886],
    ("survey:stray", 1): [0.334686],
    ("survey:survey", 1): [0.11486, 0.477006, 1.84934, 0.92341, 0.328946, 0.164758],
    ("truth:compare", 1): [0.00021656, 0.022526, 1.0, 1.0, 0.0182401,
                           0.115152, 0.679012, -0.622642],
    ("truth:probe", 1): [0.401799, 77.5678, 2213.0],
}  # fmt: skip


def summarise_stage(record, files):
    """Reduce a stage's output files and metadata (`facts`) to a few numbers."""
    if "dataset.hdf5" in files:
        dataset = hdf5.read_dataset(io.BytesIO(files["dataset.hdf5"]))
        return [dataset.rewards.sum(), abs(dataset.actions).sum(), dataset.log_probs.sum()]
    if EPISODES_FILENAME in files:
        return parquet_logs.decode_table(files[EPISODES_FILENAME])["return"].to_pylist()
    if TRAINING_LOG_FILENAME in files:
        weights = safetensors.numpy.load(files["weights.safetensors"]).values()
        training_log = parquet_logs.decode_table(files[TRAINING_LOG_FILENAME])
        last_row = training_log.drop_columns("step").to_pylist()[-1]
        return [sum((tensor**2).sum() for tensor in weights), *filter(None, last_row.values())]
    arrays = [array for data in files.values() for array in safetensors.numpy.load(data).values()]
    scalars = [value for _, value in sorted(record["facts"].items()) if isinstance(value, float)]
    for name in sorted(record["facts"].keys() & {"disagreement", "jacobian_error"}):
        scalars += record["facts"][name]
    return [*scalars, *sorted(np.abs(array).sum() for array in arrays)]


def assert_golden(records, expected, tolerance):
    """`records` are commit records by (name, version); `expected` has their summaries."""
    files = read_committed_files("store")
    actual = {
        stage: [float(f"{value:.6g}") for value in summarise_stage(record, files[record["key"]])]
        for stage, record in records.items()
    }
    print(actual)
    assert actual == {
        stage: pytest.approx(values, rel=tolerance, abs=tolerance / 1000)
        for stage, values in expected.items()
    }


def test_the_stages_of_a_sweep_and_fqe_match_their_golden_values(monkeypatch):
    # Random seeds are derived from keys, which any source edit changes until `make seal`.
    monkeypatch.setattr(stage_node.CodeVersion, "__str__", lambda code: "fixed")
    dataset = {"ref": "det:hopper-medium", "transitions": 40, "noise": 0.1}
    settings = {"actor_lr": 0.003, "critic_lr": 0.003, "tau": 0.2}
    entries = {name: {} for name in BUILT_IN_ALGORITHMS.keys() - {"bc", "phased"}}
    entries["divergence"] = {"apply_as": "penalty"}
    entries["model_based"] = {"clone_loss": "norm", "max_disagreement": 100, "dynamics_hidden": [8]}
    entries["phased_gp"] = {"clone_loss": "norm"}
    # The defaults of these algorithms have their own golden values, in `GOLDEN_VARIANTS`.
    entries["ensemble"] = {"alpha": None}
    entries["iql"] = {"reward_scale": 1, "lr_schedule": "constant"}
    entries |= {name: {"kl_weight": 0} for name in ("pg_weighted", "pg_approximate")}
    entries["crr"] = {"use": f"{REPOSITORY_ROOT}/examples/own_algorithm/crr.py:CRR"}
    store, plan = run_in_process(
        tiny(datasets=[dataset], snapshots=0, algorithms=entries, **settings)
    )
    # For a selection run of `tune`, OPE plans only FQE.
    [phased_run] = [run for run in plan.manifest.runs if run.use == "phased_gp"]
    selection_run = phased_run.model_copy(update={"role": "selection"})
    analysis_planner = AnalysisPlanner(
        store, plan.manifest.model_copy(update={"runs": [selection_run]})
    )
    plan_ope(
        analysis_planner,
        OPESettings(steps=20, hidden=[32], batch_size=32),
        selection_estimator="fqe",
    )
    [fqe] = [
        stage for stage in analysis_planner.build_plan().nodes.values() if stage.kind == "train"
    ]
    compute_in_process(store, [fqe])
    records = {}
    for key, stage in {**plan.nodes, fqe.key: fqe}.items():
        version = code_versions.LIBRARY_VERSION if stage.name == "crr" else stage.code.version
        # Every run has an evaluation stage; check one.
        if stage.name != "evaluation" or key == phased_run.stages["evaluation"]:
            records[stage.name, version] = {"key": key}
    assert_golden(records, GOLDEN, tolerance=1e-3)


def test_other_settings_and_a_module_match_their_golden_values(monkeypatch):
    monkeypatch.setattr(stage_node.StageNode, "rng_seed", 0)
    dataset = {"ref": "det:hopper-medium", "transitions": 40, "noise": 0.1}
    settings = {"actor_lr": 0.003, "critic_lr": 0.003, "gradient_lr": 0.003, "tau": 0.2}
    _, plan = run_in_process(
        tiny(datasets=[dataset], snapshots=0, algorithms=VARIANT_ENTRIES, **settings)
    )
    records = {
        (run.entry, plan.nodes[run.policy].code.version): {"key": run.policy}
        for run in plan.manifest.runs
    }
    assert_golden(records, GOLDEN_VARIANTS, tolerance=1e-3)


def test_the_default_bc_policy_diagnose_and_ope_match_their_golden_values(monkeypatch):
    # Rounding differs between CPUs. Short episodes keep the differences in the data small, and a
    # constant `rng_seed` does not depend on the data's hash.
    monkeypatch.setattr(stage_node.StageNode, "rng_seed", 0)
    env = {"id": "Hopper-v4", "max_episode_steps": 12}
    rollout_config = resolve_source(
        {"ref": "det:hopper-medium", "transitions": 600, "noise": 0.1}
    ).rollout_config
    short_config = replace(rollout_config, environment=Environment(**env))
    hdf5.write_dataset(run_to_completion(collect_transitions(short_config)), Path("log.hdf5"))
    dataset = {"path": "log.hdf5", "env": env, "physics": "current"}
    settings = {"gamma": 0.5, "clone_steps": 70, "actor_lr": 0.003, "critic_lr": 0.003}
    spec = tiny(datasets=[dataset], snapshots=0, algorithms={"phased": settings})
    names_in_other_test = {name for name, _ in GOLDEN}
    records = {}
    for record in run_analyses(spec).values():
        identity = record["identity"]
        stage_id, stage_settings = identity["stage"], identity["settings"]
        is_checked = stage_id in stage_ids.STAGES and identity["name"] not in names_in_other_test
        # Where a stage has several instances, check one: the actor's held-out retraining
        # ("on_half"), and the critic that is retrained without actions ("blind").
        if identity["name"] == "on_half":
            is_checked = stage_settings["learner"].endswith(":actor")
        if (is_checked and stage_settings.get("blind", True)) or identity["name"] == "clone":
            # identity["code"] is "vVERSION" or "vVERSION+HASH".
            version = int(identity["code"][1:].partition("+")[0])
            records[stage_id.rpartition(".")[2], version] = record
    assert_golden(records, GOLDEN_ANALYSES, tolerance=1e-2)


def test_the_source_is_sealed():
    fingerprinter = SourceFingerprinter(use_cache=False)
    assert build_registry(fingerprinter) == load_registry()
    assert fingerprinter.build_cache() == load_fingerprint_cache()
