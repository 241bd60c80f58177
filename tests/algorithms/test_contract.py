"""Contract tests that every algorithm must pass, from a spec to an exported policy."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import offsweep
from offsweep.algorithms.registry import BUILT_IN_ALGORITHMS
from offsweep.algorithms.sampling import HostSampler
from offsweep.core.progress import run_to_completion
from offsweep.planning.planner import Planner
from offsweep.policy import Policy
from offsweep.spec.grid import Truncation
from offsweep.spec.loader import read_spec
from offsweep.spec.schema import validate_spec
from tests import glide
from tests.devices import DEVICES
from tests.support import (
    REPOSITORY_ROOT,
    compute_in_process,
    create_attempt,
    disable_ray,
    read_commit_records,
    read_committed_files,
    run_in_process,
    tiny,
)

ALGORITHM_ENTRIES = {name: {"use": name} for name in BUILT_IN_ALGORITHMS} | {
    # A few updates leave the ensemble unidentified, and `model_based` would then train nothing.
    "model_based": {
        "use": "model_based",
        "max_disagreement": 1e6,
        "dynamics_hidden": [32, 32],
        "dynamics_batch_size": 32,
    },
    "chi2 penalty": {"use": "divergence", "f": "chi2", "apply_as": "penalty"},
    "tv": {"use": "divergence", "f": "tv"},
    "ensemble minimum": {"use": "ensemble", "caution": "worst"},
    "example": {"use": f"{REPOSITORY_ROOT}/examples/own_algorithm/crr.py:CRR"},
    "example module": {
        "use": f"{REPOSITORY_ROOT}/examples/own_algorithm/gaussian_bc.py:GaussianBC"
    },
    "layer norm": {"use": "phased_gp", "layer_norm": True, "activation": "silu"},
    "bear layer norm": {"use": "bear", "layer_norm": True, "lr_schedule": "cosine"},
    "sac-n": {"use": "edac", "eta": 0},
}
QUICK_COMPILATION_NAMES = {*BUILT_IN_ALGORITHMS, "example module"}
parametrize_algorithms = pytest.mark.parametrize("name", ALGORITHM_ENTRIES)
EPISODE_COUNT = 300
DATASET_COLUMNS = glide.collect_dataset(EPISODE_COUNT)  # from the point-mass environment `Glide`


def make_spec(name, **overrides):
    dataset = {"name": "glide", "data": DATASET_COLUMNS, "action_bounds": [-2, 2]}
    return tiny(datasets=[dataset], algorithms={"under_test": ALGORITHM_ENTRIES[name]}, **overrides)


def get_step_count(name):
    """Return a few steps. `model_based` first fills its queue of 16."""
    return 20 if name == "model_based" else 6


def load_weights(store):
    """Return the weights by (stage name, seed), since `compile` changes the stage keys."""
    files = read_committed_files(store)
    return {
        (commit_record.identity["name"], commit_record.identity["seed"]): safetensors.torch.load(
            files[key]["weights.safetensors"]
        )
        for key, commit_record in read_commit_records(store).items()
        if "weights.safetensors" in commit_record.files
    }


def assert_weights_close(store, expected_store):
    # The tolerance is loose because Adam normalises gradients: where the true gradient is zero,
    # a difference in rounding error can change a weight by a fraction of the learning rate.
    torch.testing.assert_close(
        load_weights(store), load_weights(expected_store), atol=1e-4, rtol=1e-4
    )


@parametrize_algorithms
def test_training_is_bitwise_reproducible_across_a_resume(name, tmp_path):
    spec = make_spec(name, steps=2 * get_step_count(name), snapshots=3)
    uninterrupted_store, plan = run_in_process(spec, "uninterrupted")
    *_, final_node = plan.nodes.values()
    store, _ = run_in_process(spec, stop_before=lambda node: node.key == final_node.key)
    # Abandon the first attempt after it has written a checkpoint.
    next(create_attempt(store, [final_node], tmp_path, checkpoint_seconds=0))
    [commit_record] = run_to_completion(create_attempt(store, [final_node], tmp_path))
    assert commit_record.facts["resumed_from"] > 0  # the step of the checkpoint
    assert read_committed_files(store) == read_committed_files(uninterrupted_store)


@parametrize_algorithms
def test_a_truncated_run_continues_to_the_files_of_a_run_from_zero(name):
    """This holds also where a stage depends on `steps`, which truncation leaves unchanged."""
    spec = make_spec(name, steps=2 * get_step_count(name), snapshots=3)
    expected_store, plan = run_in_process(spec, "from_zero")
    [run] = plan.manifest.runs
    *parent_names, final_name = run.stages
    planner = Planner(validate_spec(read_spec(spec, {})), store=None)
    [configuration] = validate_spec(read_spec(spec, {})).configurations
    truncation = Truncation(Fraction(1, 2), frozenset(parent_names))
    planner.add_runs([replace(configuration, truncation=truncation)], seeds=[0])
    store, _ = run_in_process(spec, stop_before=lambda node: node.name == final_name)
    compute_in_process(store, [*planner.build_plan().nodes.values(), plan.nodes[run.policy]])

    facts = read_commit_records(store)[run.policy].facts
    assert facts["resumed_from"] == facts["steps"] // 2
    assert facts["reads_steps"] == (name in ("model_based", "example module"))
    assert read_committed_files(expected_store).items() <= read_committed_files(store).items()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK_COMPILATION_NAMES else pytest.mark.slow)
        for name in ALGORITHM_ENTRIES
    ],
)
def test_compiled_and_eager_training_give_the_same_weights(name):
    hopper = {"ref": "det:hopper-medium", "transitions": 100, "noise": 0.1}
    # Compiled graphs are cached by tensor shape, so using Hopper shares them with other tests.
    spec = make_spec(name, steps=get_step_count(name)) | {"datasets": [hopper]}
    eager, _ = run_in_process(spec, "eager")
    compiled, _ = run_in_process(spec | {"compile": "always"}, "compiled")
    modes = {
        commit_record.facts.get("mode") for commit_record in read_commit_records(compiled).values()
    }
    assert modes == {None, "compiled"}  # only a training stage records a mode
    assert_weights_close(compiled, eager)


@parametrize_algorithms
@pytest.mark.parametrize("device", DEVICES)
def test_population_training_gives_the_same_weights_as_single_runs(
    name, device, tmp_path, monkeypatch
):
    """A population is several stages that are trained as one vectorised batch."""
    if device == "cuda":  # use the CPU's random numbers
        monkeypatch.setattr("offsweep.runners.training_loop.DeviceSampler", HostSampler)
    single_run_store, _ = run_in_process(
        make_spec(name, steps=get_step_count(name), seeds=2), "single_runs"
    )
    spec = make_spec(
        name, steps=get_step_count(name), seeds=2, compile=device == "cuda" and "always"
    )
    store, plan = run_in_process(spec, stop_before=lambda node: node.kind == "train")
    _dataset_stage_name, *training_stage_names = plan.manifest.runs[0].stages
    for stage_name in training_stage_names:
        nodes = [plan.nodes[run.stages[stage_name]] for run in plan.manifest.runs]
        commit_records = run_to_completion(create_attempt(store, nodes, tmp_path, device=device))
        population_sizes = [commit_record.facts["population"] for commit_record in commit_records]
        assert population_sizes == [2, 2]
    assert_weights_close(store, single_run_store)


@parametrize_algorithms
def test_the_exported_policy_outperforms_the_behaviour_policy_except_for_bc(name):
    fast_settings = {"actor_lr": 2e-3, "critic_lr": 5e-3, "vae_lr": 3e-3, "gradient_lr": 5e-4}
    fast_settings |= {"gamma": 0.7, "tau": 0.05}
    # These two defaults suit the locomotion tasks, whose advantages are far larger than Glide's.
    fast_settings |= {"conservative_weight": 0.5} | ({"temperature": 0.3} if name == "awac" else {})
    fast_settings |= {"trust_radius": 0.6}
    # The example is not built in. It accepts those of `fast_settings` that IQL accepts.
    fields = BUILT_IN_ALGORITHMS.get(
        ALGORITHM_ENTRIES[name]["use"], BUILT_IN_ALGORITHMS["iql"]
    ).model_fields
    settings = {key: value for key, value in fast_settings.items() if key in fields}
    _, plan = run_in_process(make_spec(name, steps=400, snapshots=0, batch_size=128, **settings))
    offsweep.export("store", plan.manifest.runs[0].id, "policy.safetensors")
    policy_return = glide.compute_mean_return(
        Policy.from_bytes(Path("policy.safetensors").read_bytes())
    )

    behaviour_return = glide.compute_mean_return(glide.compute_behaviour_action)
    optimal_return = glide.compute_mean_return(lambda obs: np.clip(-obs / glide.TIME_STEP, -2, 2))
    # The baseline is the behaviour policy without action noise, which outperforms the dataset.
    assert behaviour_return > DATASET_COLUMNS["reward"].sum() / EPISODE_COUNT
    relative_gain = (policy_return - behaviour_return) / (optimal_return - behaviour_return)
    if name == "bc":
        assert abs(relative_gain) < 0.05
    else:
        assert relative_gain > 0.1


def test_a_dataset_without_log_probs_is_rejected_if_an_algorithm_needs_them():
    spec = tiny(algorithms={"bc": {}, "pg_weighted": {}})
    with pytest.raises(
        offsweep.InputError, match=r"pg_weighted needs .*log-probability.*det:hopper-medium"
    ):
        offsweep.sweep(spec, "store")
    assert not list(Path().iterdir())


def test_the_documented_example_is_short_and_runs_from_its_spec():
    example_directory = REPOSITORY_ROOT / "examples/own_algorithm"
    page = (REPOSITORY_ROOT / "docs/own-algorithm.md").read_text()
    code, spec = ((example_directory / name).read_text() for name in ("crr.py", "crr.yaml"))
    assert code in page and spec in page and len(code.splitlines()) < 60
    overrides = {
        "seeds": 1,
        "steps": 4,
        "snapshots": 0,
        "compile": False,
        "datasets.0.transitions": 300,
    }
    with disable_ray():
        runs = offsweep.sweep(
            example_directory / "crr.yaml", "store", overrides=overrides, quiet=True
        ).runs
    assert list(runs["algorithm"]) == ["bc", "crr(margin=0.0)", "crr(margin=0.1)"]
    assert runs["score"].notna().all()


def test_the_documented_module_example_is_the_file_that_these_tests_run():
    code = (REPOSITORY_ROOT / "examples/own_algorithm/gaussian_bc.py").read_text()
    assert code in (REPOSITORY_ROOT / "docs/own-algorithm.md").read_text()


def test_the_d4rl_spec_gives_each_dataset_its_published_settings():
    spec = validate_spec(read_spec("d4rl", {}))  # planning would download the datasets
    algorithms = {entry.label: entry.algorithms_by_dataset for entry in spec.configurations}
    assert {name: len(by_dataset) for name, by_dataset in algorithms.items()} == dict.fromkeys(
        ["td3_bc", "iql", "cql", "rebrac", "edac"], 9
    )
    rebrac = algorithms["rebrac"]["hopper-medium-replay-v2"]
    assert (rebrac.actor_beta, rebrac.critic_beta, rebrac.batch_size) == (0.05, 0.5, 1024)
    edac = algorithms["edac"]["hopper-medium-v2"]
    assert (edac.members, edac.eta, edac.steps) == (50, 1, 3_000_000)


def test_the_baselines_spec_omits_only_phased_gp_and_runs_pg_weighted_only_on_noisy_datasets():
    runs = offsweep.dry_run("baselines", "store", overrides={"seeds": 1}).plan.manifest.runs
    # Each dataset's name ends in "exact" (no action noise) or "noisy". `run.use` is the name of the
    # run's algorithm in `BUILT_IN_ALGORITHMS`.
    dataset_variants = {
        use: {run.dataset[-5:] for run in runs if run.use == use} for use in BUILT_IN_ALGORITHMS
    }
    assert dataset_variants.pop("pg_weighted") == {"noisy"}
    assert not dataset_variants.pop("phased_gp")
    assert all(variants == {"exact", "noisy"} for variants in dataset_variants.values())
