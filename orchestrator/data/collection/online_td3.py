"""Online TD3, for training a behaviour policy to collect datasets with."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import safetensors
import safetensors.torch
import torch

from offsweep.algorithms.field_types import Count, FiniteFloat, NonNegativeInt
from offsweep.algorithms.learner import Task
from offsweep.algorithms.td3 import build_td3_learner
from offsweep.algorithms.trainer import Trainer, flatten_state, skip_compilation, unflatten_state
from offsweep.compilation import inductor, toolchain
from offsweep.core import hardware
from offsweep.core.atomic_files import check_does_not_exist, replace_atomically
from offsweep.core.errors import InputError, RunError
from offsweep.core.import_paths import use_import_directory_of
from offsweep.core.validation import validate_arguments
from offsweep.policy import Normalizer, Policy
from offsweep.simulation.environment import Environment, Physics
from offsweep.simulation.simulator import Simulator

TD3_SETTINGS = {
    "hidden": (256, 256),
    "batch_size": 256,
    "actor_lr": 1e-3,
    "critic_lr": 1e-3,
    "gamma": 0.99,
    "tau": 0.01,
    "target_every": 2,
    "policy_noise": 0.2,
    "noise_clip": 0.5,
}
ENV_STEPS_PER_UPDATE = 4  # an update costs about as much as 30 environment steps
EXPLORATION_NOISE_STD = 0.1  # for actions scaled to [−1, 1]
REPLAY_BUFFER_SIZE = 1_000_000  # transitions
WARMUP_ENV_STEPS = 10_000  # with uniformly random actions, before the first update
ENV_STEPS_PER_EVALUATION = 10_000
EPISODE_RNG_STREAM = 1  # in each episode's seed, to keep it distinct from the initial weights' seed
# Training stops only if the stopping condition holds in a short evaluation (screening), and then
# in a longer one (confirmation).
SCREENING_EPISODE_COUNT = 10
CONFIRMATION_EPISODE_COUNT = 50


@dataclass(frozen=True)
class EvaluationResult:
    """The policy's mean return over `episodes` episodes, after `steps` environment steps.

    The field names are keys in a policy file's metadata, so renaming one changes the format.
    """

    steps: int
    mean_return: float
    score: float | None
    """The normalised score, or None if the environment has no reference returns."""
    episodes: int


@validate_arguments
@hardware.limit_threads()
@use_import_directory_of("env")
def train_policy(
    env: str,
    out: Path | str,
    *,
    steps: Count = 1_000_000,
    score: tuple[FiniteFloat, FiniteFloat] | None = None,
    seed: NonNegativeInt = 0,
    physics: Physics = "current",
    compile: bool = True,
    on_evaluation: Callable[[EvaluationResult], None] = lambda evaluation: None,
) -> EvaluationResult:
    """Train a policy with online TD3, and write it to a policy file.

    The training state is saved to `{out}.checkpoint`. Repeating the call resumes from that
    checkpoint, and may use a larger `steps` or a higher `score`.

    Args:
        env: A Gymnasium id, `module:id`, `module:Class` or `file.py:Class`.
        out: The path of the policy file, which must not exist unless its checkpoint does.
        steps: The budget of environment steps. The episode in progress is always completed.
        score: A (low, high) range of normalised scores, within which training stops. If None,
            training uses the whole budget.
        seed: The seed for the initial weights, the episodes and the batches.
        physics: "current" for the installed MuJoCo's masses and inertias, or "d4rl" for those of
            MuJoCo before 2.1.1, with which D4RL's datasets were collected.
        compile: Whether to compile the update step, if a C++ toolchain is available.
        on_evaluation: Called with the result of every evaluation.

    Returns:
        The final policy's `EvaluationResult`, over CONFIRMATION_EPISODE_COUNT episodes.

    Raises:
        InputError: If an argument is invalid, `out` exists without a checkpoint, or the checkpoint
            is corrupt or has a different environment, seed or physics.
        RunError: If the normalised score is outside the range `score` when the budget runs out.
    """
    output_path = Path(out).expanduser()
    environment = Environment.from_name(env, physics)
    reference_returns = environment.reference_returns
    use_compiler = compile and not toolchain.find_toolchain_error()
    agent = _TD3Agent(environment, seed, use_compiler)
    if score and not reference_returns:
        raise InputError(
            f"{env} has no reference returns, so it has no normalised score; "
            "omit score, and set the training length with steps"
        )
    if score and score[0] > score[1]:
        raise InputError(f"score should be (low, high), but {score[0]:g} exceeds {score[1]:g}")
    checkpoint_path = output_path.with_name(f"{output_path.name}.checkpoint")
    simulator = Simulator(environment)
    if checkpoint_path.exists():
        agent.load_checkpoint(checkpoint_path)
    else:
        check_does_not_exist(output_path)
        agent.save_checkpoint(checkpoint_path)

    def evaluate_policy(episode_count: int) -> EvaluationResult:
        # Screening and confirmation differ in `episode_count`, so using it as the seed gives them
        # different episodes.
        rng_seed = episode_count
        mean_return = fmean(simulator.compute_returns(agent.get_policy(), rng_seed, episode_count))
        normalized_score = (
            reference_returns.compute_score(mean_return) if reference_returns else None
        )
        evaluation = EvaluationResult(
            agent.step_count, mean_return, normalized_score, episode_count
        )
        on_evaluation(evaluation)
        return evaluation

    def meets_stopping_condition(evaluation: EvaluationResult) -> bool:
        if score is None or evaluation.score is None:
            return evaluation.steps >= steps
        return score[0] <= evaluation.score <= score[1]

    while True:
        screening = evaluate_policy(SCREENING_EPISODE_COUNT)
        if meets_stopping_condition(screening):
            confirmation = evaluate_policy(CONFIRMATION_EPISODE_COUNT)
            if meets_stopping_condition(confirmation):
                break
        if agent.step_count >= steps:
            raise RunError(
                f"the score range {score} was not reached in {agent.step_count:,} environment "
                "steps; increase steps to resume training"
            )
        agent.train_until(min(steps, agent.step_count + ENV_STEPS_PER_EVALUATION))
        agent.save_checkpoint(checkpoint_path)

    metadata = agent.config | {"env": env, **vars(confirmation)}
    with replace_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(agent.get_policy().to_bytes(metadata))
    return confirmation


class _TD3Agent:
    """A TD3 trainer, with its replay buffer and environment.

    Training pauses only between episodes, so a checkpoint needs no environment state.
    """

    def __init__(self, environment: Environment, seed: int, use_compiler: bool) -> None:
        spaces = environment.get_spaces()
        self.config = {"env": environment.id, "seed": seed, "physics": environment.physics}
        self.step_count = 0
        self._env = environment.make()
        self._seed = seed
        self._normalizer = Normalizer.from_action_bounds(
            spaces.obs_dim, spaces.action_low, spaces.action_high
        )
        self._replay_buffer = {
            "obs": torch.empty(REPLAY_BUFFER_SIZE, spaces.obs_dim),
            "action": torch.empty(REPLAY_BUFFER_SIZE, spaces.action_dim),
            "reward": torch.empty(REPLAY_BUFFER_SIZE),
            "next_obs": torch.empty(REPLAY_BUFFER_SIZE, spaces.obs_dim),
            "terminal": torch.empty(REPLAY_BUFFER_SIZE),
        }
        learner = build_td3_learner(
            Task(self._replay_buffer, TD3_SETTINGS, {}, np.random.default_rng(seed))
        )
        # `skip_compilation` returns the update step unchanged, so that it runs eagerly.
        self._trainer = Trainer(
            learner, TD3_SETTINGS, inductor.compile_step if use_compiler else skip_compilation
        )

    def get_policy(self) -> Policy:
        return Policy([param.numpy() for param in self._trainer.state["actor"]], self._normalizer)

    def train_until(self, min_step_count: int) -> None:
        """Train on complete episodes until `step_count` reaches `min_step_count`."""
        while self.step_count < min_step_count:
            rng = np.random.default_rng([self._seed, EPISODE_RNG_STREAM, self.step_count])
            self._train_episode(rng)

    def _train_episode(self, rng: np.random.Generator) -> None:
        columns = [column.numpy() for column in self._replay_buffer.values()]
        obs, _ = self._env.reset(seed=int(rng.integers(2**32)))
        policy = self.get_policy()
        action_dim = len(self._normalizer.action_low)
        done = False
        while not done:
            if self.step_count < WARMUP_ENV_STEPS:
                action = rng.uniform(-1, 1, action_dim).astype(np.float32)
            else:
                noise = EXPLORATION_NOISE_STD * rng.standard_normal(action_dim, np.float32)
                action = (policy.compute_normalized_action(obs) + noise).clip(-1, 1)
            env_action = self._normalizer.denormalize_action(action)
            next_obs, reward, terminated, truncated, _ = self._env.step(env_action)
            transition = [obs, action, reward, next_obs, terminated]
            for column, value in zip(columns, transition, strict=True):
                column[self.step_count % REPLAY_BUFFER_SIZE] = value
            obs = next_obs
            done = terminated or truncated
            self.step_count += 1
            if self.step_count >= WARMUP_ENV_STEPS and self.step_count % ENV_STEPS_PER_UPDATE == 0:
                self._trainer.run_steps(1, rng, row_count=min(self.step_count, REPLAY_BUFFER_SIZE))
                policy = self.get_policy()

    def save_checkpoint(self, path: Path) -> None:
        replay_state = {
            f"replay/{name}": [column[: self.step_count]]
            for name, column in self._replay_buffer.items()
        }
        # "recipe" is the checkpoint format's key for `config`.
        header = {"recipe": self.config, "steps": self.step_count, "updates": self._trainer.step}
        with replace_atomically(path) as temporary_path:
            tensors = flatten_state(self._trainer.state | replay_state)
            safetensors.torch.save_file(tensors, temporary_path, {"offsweep": json.dumps(header)})

    def load_checkpoint(self, path: Path) -> None:
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["offsweep"])
                # Checkpoints from offsweep 0.3 have no physics key.
                saved_config = {"physics": "current", **header["recipe"]}
                state = unflatten_state(file.get_tensors())
        except (safetensors.SafetensorError, KeyError, TypeError):
            raise InputError(f"{path} is not a checkpoint; remove it to restart training") from None
        if saved_config != self.config:
            raise InputError(
                f"{path} is a checkpoint for {saved_config['env']} with seed "
                f"{saved_config['seed']}, in {saved_config['physics']} physics; "
                "remove it, or choose another output file"
            )
        self.step_count = header["steps"]
        self._trainer.step = header["updates"]
        for name, column in self._replay_buffer.items():
            column[: self.step_count] = state.pop(f"replay/{name}")[0]
        self._trainer.state = state
