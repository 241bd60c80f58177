"""`lr_schedule`, `reward_scale`, `reward_shift` and the step, which every learner gets."""

import numpy as np
import pandas as pd
import pytest
import torch

import offsweep
from offsweep.algorithms.learner import Learner
from offsweep.algorithms.population import Population
from offsweep.algorithms.sampling import HostSampler
from offsweep.algorithms.stages import Algorithm
from offsweep.algorithms.trainer import Trainer, skip_compilation
from offsweep.compilation import inductor
from offsweep.core.progress import run_to_completion
from offsweep.runners.preprocessing import transform_rewards
from offsweep.storage.parquet_logs import decode_table
from tests import glide
from tests.support import create_attempt, get_means, run_in_process, tiny


def log_schedule(state, batch, noise, hyper):
    fraction = hyper["step"] / hyper["steps"]
    return {}, {"lr": hyper["actor_lr"] * 1, "gamma": hyper["gamma"] * 1, "fraction": fraction}


@pytest.mark.parametrize("compiler", [skip_compilation, inductor.compile_step])
@pytest.mark.parametrize("is_population", [False, True])
def test_the_cosine_schedule_matches_torchs_and_updates_read_their_step(compiler, is_population):
    settings = {"steps": 6, "batch_size": 1, "lr_schedule": "cosine", "actor_lr": 0.1, "gamma": 0.9}
    learner = Learner({"x": [torch.zeros(())]}, {"obs": torch.zeros(1, 1)}, [(1, log_schedule)])
    trainer, rng = Trainer(learner, settings, compiler), np.random.default_rng(0)
    population = (
        Population([trainer], HostSampler([trainer], [rng], "cpu"), compiler)
        if is_population
        else None
    )
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=6)
    for step in range(1, 7):
        metrics = (
            population.start_steps(1).wait_for_members()[0].metrics
            if population
            else trainer.run_steps(1, rng)
        )
        expected = {"lr": scheduler.get_last_lr()[0], "gamma": 0.9, "fraction": step / 6}
        assert get_means(metrics) == pytest.approx(expected, rel=1e-5)
        optimiser.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("settings", "ends", "expected"),
    [
        ({}, [0, 1, 0, 1], [1, 2, 3, 4]),
        ({"reward_scale": 2.0, "reward_shift": -1.0}, [0, 1, 0, 1], [1, 3, 5, 7]),
        ({"reward_scale": "return_range"}, [0, 1, 0, 1], [250, 500, 750, 1000]),  # 1000 / (7 − 3)
        ({"reward_scale": "return_range"}, [0, 0, 0, 1], [1, 2, 3, 4]),  # one episode has no range
    ],
)
def test_rewards_are_scaled_and_then_shifted(settings, ends, expected):
    columns = {"reward": np.float32([1, 2, 3, 4]), "end": np.float32(ends)}
    rewards = transform_rewards(columns, settings)["reward"]
    assert (rewards.tolist(), rewards.dtype) == (expected, np.float32)


def test_each_member_of_a_population_trains_as_on_a_dataset_with_its_scaled_rewards(tmp_path):
    columns = glide.collect_dataset(20)
    dataset = {"name": "glide", "data": columns, "action_bounds": [-2, 2]}
    entries = {"td3_bc": {"reward_scale": [2, 50]}}
    spec = tiny(datasets=[dataset], algorithms=entries, steps=1, snapshots=0, gamma=0)
    store, plan = run_in_process(spec, stop_before=lambda node: node.kind == "train")
    nodes = [plan.nodes[run.policy] for run in plan.manifest.runs]
    records = run_to_completion(create_attempt(store, nodes, tmp_path))
    assert [record.facts["population"] for record in records] == [2, 2]
    # With γ = 0 and Q ≈ 0, the two critics' losses add up to about 2 · mean reward².
    for record, scale in zip(records, [2, 50], strict=True):
        [td_loss] = decode_table(store.read(record, "log.parquet"))["td_loss"].to_pylist()
        assert td_loss == pytest.approx(2 * np.square(scale * columns["reward"]).mean(), rel=0.4)


def test_settings_that_cannot_affect_a_stage_leave_its_key_unchanged():
    def get_keys(name, **settings):
        plan = offsweep.dry_run(tiny(algorithms={name: settings}), "store").plan
        return plan.manifest.runs[0].stages

    keys = get_keys("phased")
    for settings in {"reward_scale": 2}, {"reward_shift": 1}, {"layer_norm": "critic"}:
        new_keys = get_keys("phased", **settings)
        assert new_keys["clone"] == keys["clone"] and new_keys["critic"] != keys["critic"]
    assert get_keys("phased", reward_scale=1, activation="relu") == keys
    assert get_keys("phased", layer_norm=True)["clone"] != keys["clone"]
    assert get_keys("iql", lr_schedule="constant")["expectiles"] == get_keys("iql")["expectiles"]


class ScalesItsOwnRewards(Algorithm):
    reward_scale: float = 5.0

    def stages(self):
        return self.stage("own", f"{__name__}:log_schedule", uses=["reward_scale"])


def test_an_algorithms_own_reward_scale_is_refused_instead_of_applied_twice():
    spec = tiny(algorithms={"own": {"use": f"{__name__}:ScalesItsOwnRewards"}})
    with pytest.raises(offsweep.InputError, match=r"lists reward_scale in `uses`.*rename"):
        offsweep.dry_run(spec, "store")


def test_a_report_stores_settings_whose_values_have_mixed_types():
    entries = {"iql": {"reward_scale": [2, "return_range"]}, "rebrac": {}}
    run_in_process(tiny(algorithms=entries, steps=2, snapshots=0))
    offsweep.report("store", "report", reps=100)
    runs = pd.read_parquet("report/runs.parquet")
    assert list(runs["reward_scale"]) == ["2.0", "return_range", "1.0"]
    assert list(runs["layer_norm"]) == ["false", "false", "critic"]
