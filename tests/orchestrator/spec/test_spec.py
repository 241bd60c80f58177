"""Parsing and validating a spec (a sweep's YAML file), and expanding its grids into runs."""

from pathlib import Path

import pytest

from offsweep import InputError
from offsweep.planning.planner import make_plan
from offsweep.spec.loader import parse_overrides
from tests.support import tiny

SPEC_HEADER = "datasets: [det:hopper-medium]\nseeds: 1\n"


def plan_runs(text, *assignments):
    """Return the runs of the spec `text`, with each of `assignments` applied as a `--set`."""
    Path("spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return make_plan("spec.yaml", parse_overrides(assignments)).manifest.runs


def test_lists_are_grid_axes_and_labels_show_only_what_differs():
    runs = plan_runs(
        SPEC_HEADER + "algorithms:\n  bc:\n  phased_gp: {alpha: [1, 2.5], beta: [0.1], tau: 0.1}"
    )
    assert [run.algorithm for run in runs] == ["bc", "phased_gp(alpha=1.0)", "phased_gp(alpha=2.5)"]


def test_exponents_and_underscores_are_numbers():
    [run] = plan_runs(
        SPEC_HEADER + "steps: 1e6\nalgorithms: {phased_gp: {beta: 1e-3, actor_steps: 2_000}}"
    )
    assert [run.settings[name] for name in ("steps", "beta", "actor_steps")] == [10**6, 0.001, 2000]


def test_hidden_is_a_grid_axis_only_if_it_is_a_list_of_lists():
    assert len(plan_runs(SPEC_HEADER + "algorithms: {bc: {hidden: [8, 16]}}")) == 1
    runs = plan_runs(SPEC_HEADER + "algorithms: {bc: {hidden: [[8], [8, 16]]}}")
    assert [run.algorithm for run in runs] == ["bc(hidden=[8])", "bc(hidden=[8, 16])"]


def test_an_entry_can_choose_its_datasets_and_override_settings_on_them():
    runs = plan_runs("""
        environments: [hopper, walker2d]
        datasets: ["det:{env}-medium"]
        seeds: [7]
        alpha: 1
        algorithms:
          mine: {use: phased, per_dataset: {"det:hopper-medium": {alpha: 9}}}
          td3_bc: {datasets: "det:walker2d-medium", alpha: 3}
    """)
    assert [(run.algorithm, run.dataset, run.seed, run.settings["alpha"]) for run in runs] == [
        ("mine", "det:hopper-medium", 7, 9),
        ("mine", "det:walker2d-medium", 7, 1),
        ("td3_bc", "det:walker2d-medium", 7, 3),
    ]


def test_an_override_can_target_a_list_item_a_key_with_dots_or_an_aliased_mapping():
    text = SPEC_HEADER + "algorithms: {v1.2: &same {use: phased}, other: *same, bc: }"
    runs = plan_runs(
        text,
        "algorithms.v1.2.alpha=[1e-1, 1]",
        "datasets.0=det:walker2d-medium",
        "algorithms.bc.steps=5",
    )
    assert [run.algorithm for run in runs] == ["v1.2(alpha=0.1)", "v1.2(alpha=1.0)", "other", "bc"]
    # `other` keeps the default alpha, although it is an alias of the overridden entry.
    assert (runs[2].settings["alpha"], runs[3].settings["steps"]) == (2.5, 5)
    assert runs[0].dataset == "det:walker2d-medium"


def test_two_variants_of_one_dataset_get_distinct_names():
    entries = ["det:hopper-medium", {"ref": "det:hopper-medium", "noise": 0.1}]
    datasets = make_plan(tiny(datasets=entries)).manifest.datasets
    assert [(dataset.name, dataset.group) for dataset in datasets] == [
        ("det:hopper-medium", "medium"),
        ("det:hopper-medium(noise=0.1)", "medium"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_line_endings_do_not_change_the_runs(encoding):
    text = SPEC_HEADER + "algorithms:  # α and β\n  bc: {}\n"
    assert plan_runs(text.replace("\n", "\r\n").encode(encoding)) == plan_runs(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "algorithms: {phased: {alpah: 1}}",
            "spec.yaml: algorithms.phased.alpah is not a setting of phased; did you mean alpha?",
        ),
        ("algorithms: {td3bc: {}}", "td3bc is not an algorithm; did you mean td3_bc?"),
        ("algorithms: {dql: {}}", "dql is not an algorithm; choose from bc, td3_bc"),
        ("algorithms: {bcq: {}}", "bcq is not an algorithm; choose from bc, td3_bc"),
        ("algorithms: {rebrak: {}}", "rebrak is not an algorithm; did you mean rebrac?"),
        ("algorithms: {iql: {reward_scale: auto}}", "a valid number, or 'return_range'"),
        ("algorithms: {bc: {layer_norm: critics}}", "a valid boolean, or 'actor' or 'critic'"),
        ("algoritms: {bc: {}}", "algoritms is not a key of a spec; did you mean algorithms?"),
        ("stepz: 1\nalgorithms: {bc: {}}", "did you mean steps?"),
        ("evaluation: {episode: 1}\nalgorithms: {bc: {}}", "evaluation.episode is not a setting"),
        ("algorithms: {phased: {beta: 1}}", "algorithms.phased.beta is not a setting of phased"),
        ("algorithms: {phased: {alpha: []}}", "algorithms.phased.alpha is an empty grid"),
        ("algorithms: {}", "algorithms is empty"),
        ("algorithms: &loop {bc: *loop}", "aliases that expand to more than 1,000,000 values"),
        ("algorithms: [bc]", "algorithms is ['bc'], but should be a valid dictionary"),
        ("algorithms: {phased_gp: {beta: [1, -1]}}", "phased_gp.beta is -1, but should be greater"),
        ("algorithms: {phased: {alpha: .nan}}", "should be a finite number"),
        ("algorithms: {phased: {alpha: true}}", "alpha is True, but should be a number"),
        ("algorithms: {phased: {alpha: [1, 1.0]}}", "has phased(alpha=1.0) twice"),
        # A misspelling of `printed`, one of the two values of `actor_loss`.
        ("algorithms: {phased: {actor_loss: print}}", "should be 'reference' or 'printed'"),
        ("steps: 0.5\nalgorithms: {bc: {}}", "spec.yaml: steps is 0.5"),
        # Line numbers include the two lines of SPEC_HEADER.
        ("algorithms:\n  bc: {}\n  bc: {}", 'line 5: found duplicate key "bc"'),
        ("algorithms: {x: {use: mine.py:X}}", "there is no file"),
        ("algorithms: {x: {use: 'json:loads'}}", "is not a subclass"),
        ("algorithms: {bc: {datasets: [det:hoper-medium]}}", "did you mean det:hopper-medium?"),
        (
            "algorithms: {phased: {alpha: [1, 2], per_dataset: {'det:hopper-medium': {alpha: 3}}}}",
            "overrides a grid axis",
        ),
        ("algorithms: !!python/object/apply:os.getcwd []", "line 3: could not determine"),
    ],
)
def test_an_invalid_spec_is_rejected_with_a_specific_message(text, message):
    with pytest.raises(InputError) as error_info:
        plan_runs(SPEC_HEADER + text)
    assert message in str(error_info.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seeds": 0}, "seeds is 0, but should be a count"),
        ({"seeds": [1, 1]}, "seeds has 1 twice"),
        ({"seeds": 10**9}, "should be a count from 1 to 200,000"),
        ({"seeds": 10**5, "steps": [1, 2, 3]}, "300,000 runs, and the limit is 200,000"),
        ({"steps": [*range(1, 1000)], "batch_size": [*range(1, 1000)]}, "the limit is 200,000"),
        ({"datasets": ["det:hoper-medium"]}, "did you mean det:hopper-medium?"),
        ({"datasets": ["det:{env}-medium"]}, "but the spec lists no environments"),
        ({"datasets": ["det:hopper-medium"] * 2}, "two entries named det:hopper-medium"),
        (
            {"datasets": ["det:hopper-medium", {"ref": "det:hopper-medium", "name": "x"}]},
            "same data",
        ),
        ({"datasets": [{"path": "no.hdf5", "env": "Hopper-v4"}]}, "no.hdf5: there is no such file"),
        (
            {"datasets": [{"pth": "x"}]},
            "datasets.0.pth is not a key of a dataset; did you mean path?",
        ),
        ({"datasets": [{"path": "x", "noise": 1}]}, "noise is only for det: datasets"),
        (
            {"datasets": [{"ref": "det:hopper-medium", "transitions": 1e10}]},
            "the limit for a dataset",
        ),
    ],
)
def test_invalid_seeds_sizes_and_datasets_are_rejected(overrides, message):
    with pytest.raises(InputError) as error_info:
        make_plan(tiny(**overrides))
    assert message in str(error_info.value)


def test_a_missing_spec_suggests_the_most_similar_name():
    with pytest.raises(InputError, match=r"did you mean quickstart\?"):
        make_plan("quikstart")


@pytest.mark.parametrize(
    ("name", "run_count"), [("quickstart", 40), ("figure4", 90), ("figure5", 90)]
)
def test_the_bundled_search_spaces_have_the_expected_run_counts(name, run_count):
    assert len(make_plan(name).manifest.runs) == run_count
