"""`tune` with real training: selection on the spec's seeds, then confirmation on unused seeds."""

from collections import Counter
from pathlib import Path

import pytest

import offsweep
from offsweep import InputError, RunError
from offsweep.execution.messages import StageEvent
from tests.support import (
    disable_ray,
    read_commit_records,
    record_pendulum_table,
    run_in_process,
    save_spec,
    tiny,
)


def make_search_spec(**settings):
    short_run = {"evaluation": {"episodes": 2, "curve_episodes": 0}, "steps": 4, "snapshots": 0}
    return tiny(algorithms={"phased_gp": settings}, tune={"confirmation_seeds": 6}, **short_run)


def run_tune(spec):
    with disable_ray():
        return offsweep.tune(spec, "store", quiet=True)


def get_seeds(report, role):
    return sorted(set(report.runs.loc[report.runs["role"] == role, "seed"]))


def count_manifests():
    return len(list(Path("store").glob("sweeps/*/*")))


def test_confirmation_seeds_are_unused_and_change_only_if_the_search_changes():
    run_in_process(make_search_spec() | {"seeds": [0, 1001]}, name="earlier")
    commits_before = read_commit_records("store")
    report = run_tune(make_search_spec(beta=[0.1, 9]))
    assert commits_before.items() <= read_commit_records("store").items()
    assert get_seeds(report, "selection") == [0]
    # Confirmation seeds start at 1000, and skip 1001, which the earlier sweep used.
    assert get_seeds(report, "confirmation") == [1000, *range(1002, 1007)]
    assert set(report.datasets["runs"]) == {6}  # only the confirmation runs are counted
    # Each run has 2 episodes. Selection runs 2 candidates and their shared baseline on 1 seed.
    # Confirmation runs the winner, the baseline and BC on 6 seeds.
    assert (
        report.conclusion[1]
        == "Selection used 6 simulator episodes, and confirmation used 36 more."
    )

    commits_before = read_commit_records("store")
    manifest_count = count_manifests()
    assert run_tune(make_search_spec(beta=[0.1, 9])).conclusion == report.conclusion
    assert read_commit_records("store") == commits_before
    assert count_manifests() == manifest_count

    changed_report = run_tune(make_search_spec(beta=[0.1, 9, 3]))
    assert get_seeds(changed_report, "confirmation") == list(range(1007, 1013))


@pytest.mark.parametrize("per_dataset", [False, True])
def test_the_winning_spec_gives_the_confirmed_scores_from_any_directory(per_dataset):
    Path("project").mkdir()
    for episode_count in 1, 2:
        record_pendulum_table(episode_count).to_csv(f"project/{episode_count}.csv")
    reference = {} if per_dataset else {"reference": {"random": -1500, "expert": 0}}
    datasets = [{"path": f"{name}.csv", "env": "Pendulum-v1"} | reference for name in (1, 2)]
    spec = make_search_spec(alpha=[1, 99]) | {"datasets": datasets, "actor_lr": 0.01}
    # The fewest seeds that can give a significant result on two datasets.
    spec["tune"] = {"per_dataset": per_dataset, "confirmation_seeds": 7 if per_dataset else 3}
    report = run_tune(save_spec(spec, "project/search.yaml"))
    verdict_count = len(datasets) if per_dataset else 1
    assert len(report.conclusion) == verdict_count + 1  # the last line has the episode counts

    best_spec_path = f"{report.output_directory}/best.yaml"
    assert offsweep.dry_run(best_spec_path, "store").missing == []
    confirmed_returns = report.runs.query("role == 'confirmation'")["return"]
    sweep_returns = offsweep.sweep(best_spec_path, "store", quiet=True).runs["return"]
    # The confirmation runs are those of the winner, its baseline and BC, in that order.
    assert list(sweep_returns) == list(confirmed_returns[: len(confirmed_returns) // 3])


def test_halving_27_candidates_computes_under_a_third_of_the_updates_and_replays():
    spec = make_search_spec(beta=list(range(1, 28))) | {"steps": 18, "snapshots": 4}
    report = run_tune(spec)
    records, manifest_count = read_commit_records("store"), count_manifests()
    updates = Counter()
    for record in records.values():
        if record.identity["seed"] == 0 and "steps" in record.facts:
            updates[record.identity["name"]] += record.facts["steps"] - record.facts["resumed_from"]
    # With the baseline, the rungs have 28, 10 and 4 runs. A critic stops at 2, 6 and 18 steps, and
    # continues. An actor stops at 1, 3 and 9, and starts again, since its critic has changed.
    assert updates == {
        "clone": 18,
        "critic": 28 * 2 + 10 * 4 + 4 * 12,
        "actor": 28 + 10 * 3 + 4 * 9,
    }
    assert updates.total() <= (18 + 28 * (18 + 9)) / 3
    assert "the best of 27" in report.conclusion[0]
    titles = [table.title for table in report.tables if table.section == "settings"]
    assert [title.partition(" on ")[0] for title in titles] == [
        "phased_gp at 11% of its steps",
        "phased_gp at 33% of its steps",
        "phased_gp",
    ]
    assert offsweep.dry_run(f"{report.output_directory}/best.yaml", "store").missing == []

    assert run_tune(spec).conclusion == report.conclusion
    assert (read_commit_records("store"), count_manifests()) == (records, manifest_count)


def test_a_failed_run_stops_the_selection(monkeypatch):
    def fail_first_stage(request, temporary_directory, on_message):
        on_message(StageEvent(request.nodes[0].key, "failed"))

    monkeypatch.setattr("offsweep.execution.executor.run_driver", fail_first_stage)
    with pytest.raises(RunError, match="cannot select a winner because some selection runs failed"):
        offsweep.tune(make_search_spec(beta=[1, 2]), "store", quiet=True)


def test_a_diverged_candidate_is_not_selected():
    report = run_tune(make_search_spec(critic_lr=[1e30, 0.001]))
    assert "Selected phased_gp(critic_lr=0.001)" in report.conclusion[0]
    assert "diverged" in report.problems[0]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"action_bounds": [-2, 2]}, "no score to tune by; set its env, or tune.by: fqe"),
        ({"env": "Pendulum-v1"}, "cannot be pooled"),
    ],
)
def test_a_search_without_comparable_scores_is_rejected_before_any_training(entry, message):
    datasets = ["det:hopper-medium", {"data": record_pendulum_table(1)} | entry]
    with pytest.raises(InputError, match=message):
        offsweep.tune(make_search_spec(beta=[1, 2]) | {"datasets": datasets}, "store")
    assert not Path("store").exists()


def test_a_range_in_a_sweep_raises_an_error_that_suggests_tune():
    with pytest.raises(InputError, match="beta is a range, which only `offsweep tune` searches"):
        offsweep.dry_run("tune_beta", "store")
