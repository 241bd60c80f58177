"""Which changes to a spec or to offsweep's source change a stage's key.

A key is the hash of a stage's id, name, code version, settings, seed and parents' keys. Results are
stored by key, so a stage whose key changes is invalidated, and computed again.
"""

import os
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import offsweep
from offsweep.planning.planner import make_plan
from tests.support import run_cli, run_in_process, save_spec, tiny

ALGORITHMS = {"bc": {}, "td3_bc": {}, "phased": {}, "phased_gp": {}}
# "clone" is the stored name of the stage that trains the BC policy.
NON_DATASET_STAGES = {"clone", "td3_bc", "critic", "actor", "evaluation"}


def count_new_stages(old_spec, new_spec):
    old_nodes, new_nodes = make_plan(old_spec).nodes, make_plan(new_spec).nodes
    return Counter(node.name for key, node in new_nodes.items() if key not in old_nodes)


def test_a_grid_of_five_betas_and_four_alphas_shares_its_bc_policy_and_critics():
    grid = {"phased_gp": {"beta": [0, 0.01, 0.1, 1, 10], "alpha": [0.1, 0.25, 1, 2.5]}}
    nodes = make_plan(tiny(algorithms=grid)).nodes.values()
    stage_counts = Counter(node.name for node in nodes if node.kind == "train")
    assert stage_counts == {"clone": 1, "critic": 5, "actor": 20}


def test_phased_gp_with_beta_zero_shares_all_stages_with_phased():
    phased_spec = tiny(algorithms={"phased": {}})
    zero_beta_spec = tiny(algorithms={"phased_gp": {"beta": 0}})
    assert count_new_stages(phased_spec, zero_beta_spec) == {}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"seeds": 2}, {"clone": 1, "td3_bc": 1, "critic": 2, "actor": 2, "evaluation": 4}),
        ({"beta": [0.1, 1]}, {"critic": 1, "actor": 1, "evaluation": 1}),
        ({"alpha": 1}, {"td3_bc": 1, "actor": 2, "evaluation": 3}),
        ({"actor_steps": 3}, {"actor": 2, "evaluation": 2}),
        ({"evaluation": {"episodes": 7}}, {"evaluation": 4}),
        # These are the defaults, since `tiny` has steps=20 and actor_steps defaults to steps // 2.
        ({"clone_steps": 20, "critic_steps": 20, "actor_steps": 10}, {}),
        ({"checkpoint_seconds": 1}, {}),  # affects no result, so it is in no key
    ],
)
def test_a_change_recomputes_only_the_stages_that_depend_on_it(changes, expected):
    assert (
        count_new_stages(tiny(algorithms=ALGORITHMS), tiny(algorithms=ALGORITHMS, **changes))
        == expected
    )


def test_rng_seeds_depend_on_the_seed_dataset_and_stage_but_not_the_settings():
    datasets = ["det:hopper-medium", "det:walker2d-medium"]
    spec = tiny(
        datasets=datasets, seeds=2, algorithms={"phased_gp": {"alpha": [1, 2], "beta": [1, 2]}}
    )
    rng_seeds = defaultdict(set)
    for node in make_plan(spec).nodes.values():
        if node.parents:
            rng_seeds[node.name, node.seed, node.parents["dataset"]].add(node.rng_seed)
    assert [len(seeds) for seeds in rng_seeds.values()] == [1] * 16  # 4 stages, 2 seeds, 2 datasets
    assert len(set.union(*rng_seeds.values())) == 16


def test_dry_run_reports_how_each_missing_stage_differs_from_the_most_similar_stored_stage():
    store, _ = run_in_process(tiny(algorithms={"phased_gp": {}}))
    initial_files = store.directory.list_names(recursive=True)
    missing = offsweep.dry_run(tiny(algorithms={"phased_gp": {"beta": 3}}), "store").missing
    assert [stage.node.name for stage in missing] == ["critic", "actor", "evaluation"]
    assert missing[0].differences == ["beta 0.1 → 3.0"]
    assert [line.split()[:2] for line in missing[1].differences] == [["parent", "critic"]]
    assert store.directory.list_names(recursive=True) == initial_files


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("losses.py", "1 - batch", "0.5 - batch", {"td3_bc", "critic", "actor", "evaluation"}),
        ("phased.py", "beta = hyper[", "beta = 2 * hyper[", {"critic", "actor", "evaluation"}),
        # This edits `actor_init == "clone"` in the actor's code, not the stage called "clone".
        ("phased.py", '== "clone"', '!= "clone"', {"actor", "evaluation"}),
        ("optim.py", "0.999", "0.99", NON_DATASET_STAGES),
        # The dataset is collected in the simulator, and every other stage depends on the dataset.
        (
            "../simulation/simulator.py",
            "2**32",
            "2**31",
            {"collection", "clone", "td3_bc", "critic", "actor", "evaluation"},
        ),
        (
            "../runners/training_loop.py",
            "run_steps(step - ",
            "run_steps(1 + step - ",
            NON_DATASET_STAGES,
        ),
        ("../runners/training_state.py", "LOG_EVERY = 100", "LOG_EVERY = 50", NON_DATASET_STAGES),
        (
            "../compilation/inductor.py",
            '"size_asserts": False',
            '"size_asserts": True',
            NON_DATASET_STAGES,
        ),
        (
            "../compilation/matmul_rewrites.py",
            "NARROW_SIZE = 32",
            "NARROW_SIZE = 16",
            NON_DATASET_STAGES,
        ),
        ("../runners/evaluation.py", "rewards.sum()", "rewards.mean()", {"evaluation"}),
        # Nothing refers to the new function, but its decorator runs when the module is imported.
        (
            "td3_bc.py",
            "def build_td3_bc_learner(",
            "def patch(loss):\n    td3.LOSS = loss\n@patch\ndef unreferenced(): pass\n"
            "def build_td3_bc_learner(",
            {"td3_bc", "evaluation"},
        ),
        # Comments and docstrings of built-in stages are not hashed.
        ("phased.py", '"""Step 1:', '# A comment.\n\n    """First:', set()),
    ],
)
def test_a_source_edit_invalidates_only_the_dependent_stages(file, old, new, expected):
    """`file` is relative to `offsweep/algorithms`, and `expected` is a set of stage names."""
    spec = tiny(algorithms=ALGORITHMS)
    run_in_process(spec)
    shutil.copytree(Path(offsweep.__file__).parent, "copy/offsweep")
    path = Path("copy/offsweep/algorithms", file)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    env_vars = os.environ | {"PYTHONPATH": "copy"}
    result = run_cli("sweep", save_spec(spec), "--out", "store", "--dry-run", env=env_vars)
    lines = result.stdout.splitlines()
    # One line per missing stage, whose second word is its name, and then a summary of 4 lines.
    assert {line.split()[1] for line in lines[:-4]} == expected
    assert lines[-4] == "4 runs share 11 stages."
