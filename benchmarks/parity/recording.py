"""Running offsweep's learners in float64, and recording their inputs and results."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from torch import Tensor

from offsweep.algorithms.learner import Batch, Hyperparameters, Metrics, State
from offsweep.algorithms.networks import replace_params
from offsweep.algorithms.stages import Stage
from offsweep.algorithms.trainer import InPlaceUpdate, Trainer, UpdateCompiler
from offsweep.runners import preprocessing

UPDATE_COUNT = 10


@dataclass(frozen=True)
class Result:
    """What one implementation computed, under the names of offsweep's metrics and state entries."""

    losses: dict[str, list[float]]
    """Each metric's value at each update that logs it."""
    weights: State
    """The weights after the last update."""


@dataclass(frozen=True)
class Step:
    batch: Batch
    noise: Tensor
    weights: State
    """The weights before the step."""


@dataclass
class Recording:
    """One stage's run in offsweep. A peer repeats `steps`, starting from `initial_weights`."""

    parents: dict[str, State]
    steps: list[Step] = field(default_factory=list)
    result: Result = field(default_factory=lambda: Result(defaultdict(list), {}))

    @property
    def initial_weights(self) -> State:
        return self.steps[0].weights

    @property
    def dims(self) -> tuple[int, int]:
        """(obs_dim, action_dim)."""
        batch = self.steps[0].batch
        return batch["obs"].shape[1], batch["action"].shape[1]


def copy_weights(state: State) -> State:
    """Return a copy of `state` without Adam's moments, whose names contain a slash."""
    return {
        name: replace_params(params, (param.clone() for param in params))
        for name, params in state.items()
        if "/" not in name
    }


def record_stage(
    stage: Stage, columns: preprocessing.TrainingColumns, compiler: UpdateCompiler
) -> Recording:
    """Train each of `stage`'s ancestors and then `stage` for `UPDATE_COUNT` steps.

    `columns` must be float64, and so must torch's default dtype, which the float settings get.
    """
    parents = {
        parent.name: record_stage(parent, columns, compiler).result.weights
        for parent in stage.parents
    }
    columns = preprocessing.transform_rewards(columns, stage.settings)
    learner, rng = preprocessing.create_learner(stage.learner, columns, stage.settings, parents, 0)
    float64_state = {
        name: replace_params(params, map(Tensor.double, params))
        for name, params in learner.state.items()
    }
    recording = Recording(parents)

    def compile_and_record(update: InPlaceUpdate) -> InPlaceUpdate:
        compiled_update = compiler(update)

        def run_update(
            state: State, batch: Batch, noise: Tensor, hyper: Hyperparameters
        ) -> Metrics:
            noise = noise.double()
            if len(recording.steps) < hyper["step"]:  # the step's first update
                recording.steps.append(Step(batch, noise, copy_weights(state)))
            metrics = compiled_update(state, batch, noise, hyper)
            for name, metric in metrics.items():
                recording.result.losses[name].append(metric.item())
            return metrics

        return run_update

    trainer = Trainer(replace(learner, state=float64_state), stage.settings, compile_and_record)
    trainer.run_steps(UPDATE_COUNT, rng)
    recording.result.weights.update(copy_weights(trainer.state))
    return recording
