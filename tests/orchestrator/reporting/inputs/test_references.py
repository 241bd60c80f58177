"""Where reference returns come from, and which score scales are pooled.

The reference returns are those of a random and an expert policy, which score 0 and 100.
"""

import json
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from minari.data_collector import EpisodeBuffer

import offsweep
from benchmarks.synthetic import create_synthetic_store
from offsweep import InputError
from offsweep.data.sources import resolve_source
from offsweep.reporting.inputs.sources import load_runs, open_sweeps
from offsweep.reporting.sensitivity import compute_sensitivity_tables
from tests.support import run_in_process, tiny

DATASETS = ["hopper-medium-v2", "walker2d-medium-v2"]
HOPPER_RANDOM_RETURN, HOPPER_EXPERT_RETURN = -20.272305, 3234.3  # D4RL's reference returns


def create_minari_dataset(name, env_id, **references):
    env, rng = gym.make(env_id), np.random.default_rng(len(name))
    episode = EpisodeBuffer(
        observations=rng.random((6, *env.observation_space.shape)),
        actions=rng.random((5, *env.action_space.shape)),
        rewards=[1.0] * 5,
        terminations=[False] * 5,
        truncations=[False] * 4 + [True],
    )
    with warnings.catch_warnings(action="ignore"):  # Minari warns about omitted metadata
        minari.create_dataset_from_buffers(name, [episode], env, **references)
    return f"minari:{name}"


@pytest.fixture
def minari_id():
    return create_minari_dataset("D4RL/pen/a-v0", "Pendulum-v1", ref_min_score=0, ref_max_score=10)


def create_table(scores_by_algorithm, datasets=DATASETS):
    rows = [
        (algorithm, dataset, seed, score)
        for algorithm, scores in scores_by_algorithm.items()
        for dataset in datasets
        for seed, score in enumerate(scores)
    ]
    return pd.DataFrame(rows, columns=["algorithm", "dataset", "seed", "score"])


def read_scores(*tables, expert_score=None):
    return list(load_runs([], tables, expert_score, decimal=None).runs["score"])


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("hopper-medium-replay-v2", 100),
        ("d4rl:hopper-random-v0", 100),
        ("Hopper_medium_expert-v2", 100),
        ("det:hopper-expert", 100),
        ("det:d4rl:hopper-medium-v2", 100),
        ("Hopper-v4", 100),
        ("hopper-stand", np.nan),
        ("hopper-medium-v2-low-gravity", np.nan),
        ("hopper-medium", np.nan),
        ("ant-maze-v0", np.nan),
        ("minari:mujoco/hopper/medium-v0", np.nan),
    ],
)
def test_only_a_complete_dataset_or_environment_id_gets_d4rls_reference_returns(dataset, expected):
    table = create_table({"A": [HOPPER_EXPERT_RETURN]}, [dataset]).rename(
        columns={"score": "return"}
    )
    assert read_scores(table) == pytest.approx([expected], nan_ok=True)


def test_a_minari_datasets_reference_returns_apply_only_in_its_recorded_environment(minari_id):
    id_without_references = create_minari_dataset("mujoco/hopper/medium-v0", "Hopper-v5")
    assert offsweep.data.info(id_without_references)["score"] is None
    assert offsweep.data.info(minari_id)["score"] == 50  # a return of 5, with references 0 and 10
    assert resolve_source({"ref": minari_id, "env": "gymnasium:Pendulum-v1"}).reference_returns == (
        0,
        10,
    )
    for env in (
        {"id": "Pendulum-v1", "kwargs": {"g": 1.6}},
        {"id": "Pendulum-v1", "max_episode_steps": 9},
        "Hopper-v4",
    ):
        assert resolve_source({"ref": minari_id, "env": env}).reference_returns is None


def test_the_report_names_each_source_and_aggregates_minaris_scale_separately(minari_id):
    dataset_with_reference = {"ref": "det:hopper-expert", "reference": {"random": 1, "expert": 2}}
    scores = {"det:hopper-medium": 10, "det:hopper-expert": 20, minari_id: 90}
    create_synthetic_store(
        "store",
        tiny(datasets=["det:hopper-medium", dataset_with_reference, minari_id]),
        lambda run: scores[run.dataset],
    )
    create_table({"external": [30]}, scores).to_csv("external.csv", index=False)
    report = offsweep.report(["store", "external.csv"], "out", reps=100)

    means = report.summary.query("metric == 'mean' and algorithm == 'bc'").set_index("group")
    # `all` averages bc's scores of 10 and 20, and `external` scores 30 on both datasets.
    assert means["estimate"][["all", "Minari-scale"]].tolist() == pytest.approx([15, 90])
    assert report.pairs["iqm_difference"].tolist() == pytest.approx([30 - 15])
    references = pd.read_csv("out/tables/references.csv")
    assert references.dropna().to_numpy().tolist() == [
        ["det:hopper-expert", 1, 2, "the spec"],
        ["det:hopper-medium", HOPPER_RANDOM_RETURN, HOPPER_EXPERT_RETURN, "D4RL"],
        [minari_id, 0, 10, "Minari's metadata"],
    ]
    assert report.page_html.count("the table (external.csv)") == len(scores)


def test_a_grid_and_a_search_do_not_pool_minaris_scale_with_d4rls(minari_id):
    spec = tiny(datasets=["det:hopper-medium", minari_id], algorithms={"phased": {"alpha": [1, 2]}})
    with pytest.raises(InputError, match="is scored on Minari's scale"):
        offsweep.tune(spec, "store")
    create_synthetic_store("store", spec, lambda run: 10)
    sweeps = open_sweeps(["store"], sweep_name=None, all_sweeps=False)
    run_tables = load_runs(sweeps, score_tables=[], expert_score=None, decimal=None)
    tables = compute_sensitivity_tables(run_tables, per_dataset=False)
    assert [table.dataset for table in tables] == ["det:hopper-medium", minari_id]


def test_a_manifest_without_reference_sources_gets_them_inferred(minari_id):
    id_without_references = create_minari_dataset("mujoco/hopper/medium-v0", "Hopper-v5")
    dataset_with_reference = {"ref": "det:hopper-expert", "reference": {"random": 1, "expert": 2}}
    datasets = [
        "det:hopper-medium",
        dataset_with_reference,
        minari_id,
        {"ref": id_without_references, "name": "hop"},
    ]
    run_in_process(tiny(datasets=datasets), stop_before=lambda node: True)
    [path] = Path("store/sweeps").rglob("*.json")
    content = json.loads(path.read_text())
    for record in content["datasets"]:
        del record["reference_source"]
    # offsweep 0.3.1 recorded D4RL's reference returns for a Minari dataset in Hopper.
    content["datasets"][3]["reference"] = [HOPPER_RANDOM_RETURN, HOPPER_EXPERT_RETURN]
    path.write_text(json.dumps(content))

    [(_, manifest)] = open_sweeps(["store"], sweep_name=None, all_sweeps=False)
    assert [(record.reference_source, record.reference) for record in manifest.datasets] == [
        ("d4rl", (HOPPER_RANDOM_RETURN, HOPPER_EXPERT_RETURN)),
        ("spec", (1, 2)),
        ("minari", (0, 10)),
        (None, None),
    ]


PERCENTAGES, FRACTIONS = create_table({"weak": [40, 44]}), create_table({"strong": [0.9, 0.94]})
MIXED_BY_DATASET = [
    create_table({"A": [0.4], "B": [0.9]}, DATASETS[:1]),
    create_table({"A": [40], "B": [90]}, DATASETS[1:]),
]
# Both rows have an expert's return, but one scores it as 100 and the other as 1.
MIXED_WITH_EQUAL_RETURNS = create_table({"A": [100, 1]}, DATASETS[:1]).assign(
    **{"return": HOPPER_EXPERT_RETURN}
)


@pytest.mark.parametrize(
    ("tables", "expert_score", "message"),
    [
        ([pd.concat([PERCENTAGES, FRACTIONS])], None, "every score of the algorithm strong"),
        ([pd.concat(MIXED_BY_DATASET)], None, "every score of the dataset hopper-medium-v2"),
        ([pd.concat([PERCENTAGES, FRACTIONS])], 1, "score is 40 in row .*an expert's is 1;"),
        ([PERCENTAGES, FRACTIONS], None, "table 2: no score is above 1.5"),
        ([PERCENTAGES, FRACTIONS], 1, "table 1: score is 40"),
        ([PERCENTAGES, FRACTIONS], 100, "every score in table 2 is at most 1.5"),
        ([MIXED_WITH_EQUAL_RETURNS], 100, "score is 1 in row .*the return 3234.3 gives 100.0"),
        ([create_table({"A": [40], "B": [3100]})], None, "put raw returns in a column"),
    ],
)
def test_mixed_scales_are_rejected(tables, expert_score, message):
    with pytest.raises(InputError, match=message):
        read_scores(*tables, expert_score=expert_score)


@pytest.mark.parametrize(
    "low_score_table",
    [
        create_table({"low": [0, 0, 0]}),
        create_table({"low": [0, 0, 0, 0, 1]}),  # the upper quartile is 0
        create_table({"low": [-0.4, 0.7, 1.2]}),  # -0.4 < MIN_FRACTION
        create_table({"low": [0.7, 0.8, 2.1]}),  # 2.1 > MAX_FRACTION
        pd.concat([create_table({"low": [0.7]}, DATASETS[:1]), create_table({"low": [60]}, ["x"])]),
    ],
)
def test_an_algorithm_with_low_scores_is_not_mistaken_for_another_scale(low_score_table):
    table = pd.concat([low_score_table, create_table({"weak": [40, 44]}, [*DATASETS, "x"])])
    assert sorted(read_scores(table)) == sorted(table["score"])


def test_returns_or_an_explicit_scale_disambiguate_low_scores():
    table = create_table({"low": [0.7, 0.8], "weak": [40, 44]}, DATASETS[:1])
    assert read_scores(table, expert_score=100) == [0.7, 0.8, 40, 44]
    table["return"] = [2.5, 5.8, 1281.6, 1411.7]  # the Hopper returns that give those scores
    assert read_scores(table) == [0.7, 0.8, 40, 44]
