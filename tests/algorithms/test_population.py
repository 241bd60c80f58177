"""A population trains several learners as one vectorised batch. Each must match a separate run."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pytest
import torch

from offsweep.algorithms import phased
from offsweep.algorithms.learner import Learner, Task
from offsweep.algorithms.population import Population, get_population_signature
from offsweep.algorithms.sampling import DeviceSampler, HostSampler, get_block_steps
from offsweep.algorithms.trainer import Trainer, flatten_state, skip_compilation
from offsweep.compilation import inductor
from tests.algorithms.test_learners import LEARNER_CASES, ROW_COUNT, STEP_COUNT, make_task
from tests.devices import DEVICES, needs_gpu
from tests.support import get_means


def make_trainers(build_learner, overrides) -> Iterator[Trainer]:
    """Yield three trainers with different weights, settings and parents, on two datasets."""
    base_task = make_task(**overrides)
    other_data = {name: column[: ROW_COUNT // 2].flip(0) for name, column in base_task.data.items()}
    for index, data in enumerate([base_task.data, base_task.data, other_data]):
        scaled_setting_names = ("alpha", "beta", "actor_lr", "tau")
        settings = base_task.settings | {
            name: base_task.settings[name] / (1 + index) for name in scaled_setting_names
        }
        task = Task(data, settings, {}, np.random.default_rng(10 + index))
        parents = {"clone": {"actor": task.new_actor()}, "critic": {"critic": task.new_critics()}}
        yield Trainer(build_learner(replace(task, parents=parents)), settings)


def make_rngs():
    return [np.random.default_rng(seed) for seed in range(3)]


def create_population(trainers, device, compiler=skip_compilation, sampler_class=HostSampler):
    return Population(trainers, sampler_class(trainers, make_rngs(), device), compiler)


def run_steps(population, step_count):
    """Return each member's mean metrics."""
    results = population.start_steps(step_count).wait_for_members()
    return [get_means(result.metrics) for result in results]


def assert_members_match_single_runs(build_learner, overrides, device, compiler):
    single_trainers = list(make_trainers(build_learner, overrides))
    members = list(make_trainers(build_learner, overrides))
    assert len(set(map(get_population_signature, members))) == 1
    population = create_population(members, device, compiler)
    single_rngs = make_rngs()
    # With `target_every` = 2, the first call ends one step after a target update, so the second
    # call must continue the schedule rather than restart it.
    for step_count in 3, STEP_COUNT - 3:
        expected = [
            get_means(trainer.run_steps(step_count, rng))
            for trainer, rng in zip(single_trainers, single_rngs, strict=True)
        ]
        actual = run_steps(population, step_count)
        assert actual == [pytest.approx(metrics, rel=1e-4) for metrics in expected]
    for trainer, member in zip(single_trainers, members, strict=True):
        assert member.step == STEP_COUNT
        torch.testing.assert_close(
            flatten_state(member.state), flatten_state(trainer.state), atol=3e-6, rtol=1e-4
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("build_learner", "overrides"), LEARNER_CASES.values(), ids=LEARNER_CASES)
def test_members_match_single_runs_over_ten_updates(build_learner, overrides, device):
    assert_members_match_single_runs(build_learner, overrides, device, skip_compilation)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["td3_bc", "penalised critic"])
def test_compiled_members_match_single_runs(case, device):
    assert_members_match_single_runs(*LEARNER_CASES[case], device, inductor.compile_step)


@pytest.mark.parametrize("device", DEVICES)
def test_a_diverging_member_leaves_the_others_bitwise_unchanged(device):
    def train_population(should_diverge):
        trainers = list(make_trainers(*LEARNER_CASES["td3_bc"]))
        if should_diverge:
            trainers[1].hyper["critic_lr"].fill_(1e30)
        results = create_population(trainers, device).start_steps(STEP_COUNT).wait_for_members()
        states = [flatten_state(trainer.state) for trainer in trainers]
        return states, [result.is_finite for result in results]

    baseline_states, _ = train_population(should_diverge=False)
    states, is_finite = train_population(should_diverge=True)
    assert is_finite == [True, False, True]
    torch.testing.assert_close(states[::2], baseline_states[::2], atol=0, rtol=0)


def test_updates_with_different_closures_or_partial_arguments_have_different_signatures():
    """Only trainers with equal signatures can be members of one population."""

    def build_closure_learner(task):
        learning_rate = torch.tensor(task.settings["actor_lr"])

        def update_with_captured_learning_rate(state, batch, noise, hyper):
            return phased.update_bc_policy(state, batch, noise, {"actor_lr": learning_rate})

        return replace(
            phased.build_bc_learner(task), schedule=[(1, update_with_captured_learning_rate)]
        )

    trainers = list(make_trainers(build_closure_learner, {}))
    assert len(set(map(get_population_signature, trainers))) == 3
    unpenalised, penalised = (
        next(make_trainers(phased.build_critic_learner, {"beta": beta})) for beta in (0.0, 1.0)
    )
    assert get_population_signature(unpenalised) != get_population_signature(penalised)


@needs_gpu
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_gpu_rounds_matmuls_to_the_requested_precision(precision):
    def train_population(precision):
        trainers = list(
            make_trainers(phased.build_critic_learner, {"beta": 2.0, "precision": precision})
        )
        return run_steps(create_population(trainers, "cuda", inductor.compile_step), STEP_COUNT)

    fp32_metrics, low_precision_metrics = train_population("fp32"), train_population(precision)
    assert low_precision_metrics == [pytest.approx(metrics, rel=0.03) for metrics in fp32_metrics]
    assert low_precision_metrics != [pytest.approx(metrics, rel=1e-6) for metrics in fp32_metrics]
    assert train_population("fp32") == fp32_metrics


@needs_gpu
def test_starting_steps_does_not_synchronise_with_the_gpu():
    trainers = list(make_trainers(*LEARNER_CASES["td3_bc"]))
    population = create_population(trainers, "cuda", inductor.compile_step, DeviceSampler)
    run_steps(population, 100)  # compiles, and captures the graph
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending_result = population.start_steps(250, copies_state=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert pending_result.wait_for_members()[0].metrics["q"].step_count == 250


@pytest.mark.parametrize("device", DEVICES)
def test_a_pending_result_is_unchanged_by_later_steps(device):
    def get_result_of_step_5(later_step_count):
        population = create_population(list(make_trainers(*LEARNER_CASES["td3_bc"])), device)
        pending_result = population.start_steps(5, copies_state=True)
        population.start_steps(later_step_count)
        return [(result.metrics, result.state) for result in pending_result.wait_for_members()]

    torch.testing.assert_close(get_result_of_step_5(7), get_result_of_step_5(0), atol=0, rtol=0)


def accumulate_inputs(state, batch, noise, hyper):
    """Add a value that depends on the step, and on every row and noise value of its batch."""
    increment = hyper["step"] * (batch["row"].sum() + noise.sum())
    metrics = {"row": batch["row"].mean(), "variance": noise.square().mean()}
    return {"total": [state["total"][0] + increment]}, metrics


def create_accumulator(row_count=1000, batch_size=64):
    state = {"total": [torch.zeros((), dtype=torch.float64)]}
    data = {"row": torch.arange(float(row_count))}
    schedule = [(1, accumulate_inputs), (7, accumulate_inputs)]
    return Trainer(Learner(state, data, schedule, noise=3), {"batch_size": batch_size})


def run_accumulators(seeds, step_counts, device):
    """Return the result of each seed's member after the last of `step_counts`."""
    trainers = [create_accumulator(row_count=1000 * (1 + seed)) for seed in seeds]
    rngs = [np.random.default_rng(seed) for seed in seeds]
    population = Population(trainers, DeviceSampler(trainers, rngs, device))
    pending_results = [population.start_steps(count, copies_state=True) for count in step_counts]
    return dict(zip(seeds, pending_results[-1].wait_for_members(), strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_device_samples_depend_only_on_the_members_seed_and_the_step(device):
    # 1,000 steps repeat the schedule's pattern of 700, so a GPU replays three of its graphs.
    results = run_accumulators([0, 1], [1000], device)
    regrouped_results = run_accumulators([2, 1], [1, 98, 251, 650], device)
    torch.testing.assert_close(regrouped_results[1].state, results[1].state, rtol=1e-6, atol=0)
    for seed, result in results.items():
        # Rows are uniform over the member's own dataset, and the noise is standard normal.
        expected = {"row": 500 * (1 + seed), "variance": 1}
        assert get_means(result.metrics) == pytest.approx(expected, rel=0.02)
        assert result.metrics["row"].step_count == 1000 + 1000 // 7


def test_each_member_and_block_has_its_own_device_samples():
    sampler = DeviceSampler([create_accumulator() for _ in range(3)], make_rngs(), "cpu")
    first_values = set()
    for block_index in range(4):
        sampler.sample_block(block_index, range(sampler.block_steps))
        first_values |= set(sampler.noise[:, 0, 0, 0].tolist())
    assert len(first_values) == 3 * 4


@pytest.mark.parametrize(("batch_size", "expected"), [(256, 100), (2**14, 25), (2**20, 1)])
def test_a_block_is_shorter_if_its_batches_are_large(batch_size, expected):
    assert get_block_steps(create_accumulator(batch_size=batch_size)) == expected
