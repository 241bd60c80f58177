"""The state of one running training stage: its trainer, log, snapshots and checkpoints.

A snapshot is a copy of the actor network, which is evaluated for the learning curve. A
checkpoint is the whole state, from which an interrupted stage resumes.
"""

import json
import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch

from offsweep.algorithms.learner import State
from offsweep.algorithms.networks import (
    RELU_MLP,
    Network,
    Params,
    get_architecture,
    parse_architecture,
    serialize_architecture,
)
from offsweep.algorithms.population import MemberResult
from offsweep.algorithms.step_schedule import get_final_step, list_snapshot_steps
from offsweep.algorithms.tracked_settings import TrackedValue
from offsweep.algorithms.trainer import (
    Trainer,
    UpdateCompiler,
    flatten_state,
    restore_architectures,
    unflatten_state,
)
from offsweep.planning.stage_node import TrainingDetails
from offsweep.policy import Normalizer, Policy
from offsweep.runners import preprocessing
from offsweep.runners.context import StageContext, StageResult
from offsweep.runners.prefix_loading import load_longest_prefix
from offsweep.runners.training_log import TrainingLog
from offsweep.storage.artifact_names import (
    POLICY_FILENAME,
    TRAINER_STATE_FILENAME,
    TRAINING_LOG_FILENAME,
    WEIGHTS_FILENAME,
    format_snapshot_filename,
)
from offsweep.storage.stage_metadata import (
    DivergedTrainingMetadata,
    TrainingMetadata,
    TrainingSetup,
)

LOG_EVERY = 100  # steps


def load_parent_weights(context: StageContext, role: str) -> State:
    """Return the networks of the parent stage with that `role`."""
    state = unflatten_state(
        safetensors.torch.load(context.read_parent_file(role, WEIGHTS_FILENAME))
    )
    texts = context.parents[role].facts.get("architectures", {})
    return {
        name: Network(params, parse_architecture(texts[name]) if name in texts else RELU_MLP)
        for name, params in sorted(state.items())  # a file's order varies, and graphs depend on it
    }


class TrainingState:
    """One training stage. It starts from its latest checkpoint or its longest stored prefix."""

    def __init__(
        self,
        context: StageContext,
        columns: preprocessing.TrainingColumns,
        normalizer: Normalizer,
        wrap_update: UpdateCompiler,
        tracked_steps: TrackedValue,
    ) -> None:
        node, settings = context.node, context.node.settings
        assert isinstance(node.details, TrainingDetails)
        parents = {
            role: load_parent_weights(context, role)
            for role in context.parents
            if role != "dataset"
        }
        learner, self.batch_rng = preprocessing.create_learner(
            node.code.stage_id,
            columns,
            settings,
            parents,
            node.rng_seed,
            context.device,
            tracked_steps,
        )
        self.trainer = Trainer(learner, settings, wrap_update, tracked_steps)
        self.checkpoints = context.checkpoints
        self.divergence_reason: str | None = None
        self.snapshot_steps = set(list_snapshot_steps(settings))
        final_step = get_final_step(settings)
        periodic_steps = range(LOG_EVERY, final_step, LOG_EVERY)
        self.log_steps = sorted({*periodic_steps, *self.snapshot_steps, final_step})
        """The steps at which `record_steps` must be called."""
        self._context = context
        self._normalizer = normalizer
        self._tracked_steps = tracked_steps
        self._may_have_read_steps = False  # before this attempt
        self._metric_names = set(node.details.metric_names)
        self._log = TrainingLog(node.details.metric_names, self.log_steps)
        # "@STEP" → the actor's parameters. In a checkpoint, "@" marks what is not trainer state.
        self._snapshots: State = {}

        checkpoint = context.checkpoints.read_latest_checkpoint()
        entries = unflatten_state(safetensors.torch.load(checkpoint)) if checkpoint else None
        checkpoint_step = _decode_json(entries["@json"])[0] if entries else 0
        if entries := load_longest_prefix(context, checkpoint_step) or entries:
            self._restore_entries(entries)
        self._resumed_from_step = self.trainer.step

    @property
    def _reads_steps(self) -> bool:
        return self._may_have_read_steps or self._tracked_steps.was_read

    def record_steps(self, step: int, result: MemberResult) -> None:
        """Log the steps up to `step`. At a snapshot's step, `result` must include the state."""
        stage_name = self._context.node.name
        if self.divergence_reason:
            return
        if undeclared_names := result.metrics.keys() - self._metric_names:
            raise ValueError(
                f"{stage_name} logs {sorted(undeclared_names)}, which are not in its metrics"
            )
        self._log.add_metrics(step, result.metrics)
        means = {name: metric.mean for name, metric in result.metrics.items()}
        if not (result.is_finite and all(map(math.isfinite, means.values()))):
            row_step = self.log_steps[bisect_left(self.log_steps, step)]
            self.divergence_reason = (
                f"the {stage_name} stage's numbers were not finite by step {row_step:,}"
            )
            return
        self._context.log_metrics(step, means)
        if step in self.snapshot_steps:
            # `flatten_state` copies the tensors, which training updates in place.
            self._snapshots |= unflatten_state(flatten_state({f"@{step}": result.state["actor"]}))

    def prepare_checkpoint(self, step: int, state: State) -> Callable[[], None]:
        """Return a function that saves `state`, that of `step`. Another thread may call it."""
        entries = state | self._snapshots | self._encode_progress(step)
        return lambda: self.checkpoints.save_checkpoint(
            step, safetensors.torch.save(flatten_state(entries))
        )

    def build_result(self, setup: TrainingSetup) -> StageResult:
        """Return the training log and, unless the stage diverged, its weights and policies."""
        files = {TRAINING_LOG_FILENAME: self._log.to_parquet()}
        base_metadata: DivergedTrainingMetadata = {**setup, "resumed_from": self._resumed_from_step}
        if self.divergence_reason:
            return StageResult(files, base_metadata, self.divergence_reason)
        # A name with a slash is auxiliary state, such as an optimiser's moments.
        networks = {name: params for name, params in self.trainer.state.items() if "/" not in name}
        files[WEIGHTS_FILENAME] = safetensors.torch.save(flatten_state(networks))
        if self._context.node.continuation_key:
            entries = {name: params for name, params in self.trainer.state.items() if "/" in name}
            entries |= self._encode_progress(self.trainer.step)
            files[TRAINER_STATE_FILENAME] = safetensors.torch.save(flatten_state(entries))
        actors_by_filename = {
            format_snapshot_filename(step): self._snapshots[f"@{step}"]
            for step in self.snapshot_steps
        }
        if "snapshots" in self._context.node.settings:  # only a stage that trains a policy has it
            actors_by_filename[POLICY_FILENAME] = networks["actor"]
        architectures = {
            name: serialize_architecture(get_architecture(params))
            for name, params in networks.items()
            if get_architecture(params) != RELU_MLP
        }
        for filename, actor in actors_by_filename.items():
            arrays = [param.cpu().numpy() for param in actor]
            policy = Policy(arrays, self._normalizer, architecture=architectures.get("actor"))
            files[filename] = policy.to_bytes()
        metadata: TrainingMetadata = {
            **base_metadata,
            "steps": self.trainer.step,
            "reads_steps": self._reads_steps,
            "snapshots": sorted(self.snapshot_steps),
            "networks": sorted(networks),
            "architectures": architectures,
        }
        return StageResult(files, metadata)

    def _encode_progress(self, step: int) -> State:
        """Return what a checkpoint needs besides the learner's state and the snapshots."""
        values = [step, self.batch_rng.bit_generator.state, self._reads_steps]
        # Stored as a uint8 tensor, so that the checkpoint is one safetensors file.
        json_tensor = torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8)
        return {"@json": [json_tensor], "@log": self._log.to_tensors()}

    def _restore_entries(self, entries: State) -> None:
        trainer = self.trainer
        trainer.step, self.batch_rng.bit_generator.state, third_value = _decode_json(
            entries.pop("@json")
        )
        if "@log" in entries:
            self._log.add_tensors(entries.pop("@log"))
            self._may_have_read_steps = third_value
        else:  # offsweep 0.6 and earlier stored the log's rows there, and did not track `steps`
            self._log.add_mean_rows(third_value)
            self._may_have_read_steps = True
        trainer.state = restore_architectures(entries, trainer.state)
        self._snapshots = {name: entries[name] for name in entries if name not in trainer.state}


def _decode_json(entry: Params) -> Any:
    return json.loads(entry[0].numpy().tobytes())
