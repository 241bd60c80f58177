"""The evaluation stage, which runs a final policy and its snapshots in the simulator.

A snapshot is the policy at an intermediate training step. Its mean return, logged as
`curve_return`, is one point of the learning curve.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, cast

from offsweep.core.atomic_files import compute_file_sha256
from offsweep.policy import Policy
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.simulation.environment import Environment
from offsweep.simulation.simulator import Simulator
from offsweep.storage import parquet_logs
from offsweep.storage.artifact_names import (
    EPISODES_FILENAME,
    POLICY_FILENAME,
    format_snapshot_filename,
    get_uploaded_file_path,
)
from offsweep.storage.stage_metadata import TrainingMetadata


class _EvaluatedPolicy(NamedTuple):
    step: int
    filename: str
    episode_count: int


def run_evaluation(context: StageContext) -> StageGenerator:
    """Evaluate each policy, and return a table with one row per episode.

    Resumes from the latest checkpoint. The stage diverges if the final policy has a non-finite
    return.
    """
    evaluated_policies = _list_evaluated_policies(context)
    total_episodes = sum(evaluated.episode_count for evaluated in evaluated_policies)
    schema, checkpoints = parquet_logs.EPISODES_SCHEMA, context.checkpoints

    checkpoint = checkpoints.read_latest_checkpoint()
    rows = parquet_logs.decode_table(checkpoint).to_pylist() if checkpoint else []
    end_row = 0
    with Simulator(restore_environment(context.node.settings)) as simulator:
        for step, filename, episode_count in evaluated_policies:
            start_row, end_row = end_row, end_row + episode_count
            if len(rows) >= end_row:  # the checkpoint has all of this policy's episodes
                continue
            is_final = filename == POLICY_FILENAME
            policy = Policy.from_bytes(context.read_parent_file("policy", filename))
            completed_count = len(rows) - start_row
            episodes = simulator.generate_episodes(
                policy, context.node.rng_seed, episode_count, start_index=completed_count
            )
            for episode_index, episode in enumerate(episodes, start=completed_count):
                episode_return = float(episode.rewards.sum())
                if is_final and not math.isfinite(episode_return):
                    return StageResult(
                        divergence_reason="its return in the simulator was not finite"
                    )
                row = step, is_final, episode_index, episode_return, len(episode.rewards)
                rows.append(dict(zip(schema.names, row, strict=True), success=episode.success))
                if checkpoints.is_due:
                    checkpoints.save_checkpoint(len(rows), parquet_logs.encode_episodes(rows))
                yield len(rows) / total_episodes
            mean_return = fmean(row["return"] for row in rows[start_row:])
            context.log_metrics(step, {"return" if is_final else "curve_return": mean_return})
    return StageResult({EPISODES_FILENAME: parquet_logs.encode_episodes(rows)})


def _list_evaluated_policies(context: StageContext) -> list[_EvaluatedPolicy]:
    """Return the snapshots for the learning curve, followed by the final policy."""
    settings = context.node.settings
    metadata = cast(TrainingMetadata, context.parents["policy"].facts)
    curve_episodes = settings["curve_episodes"]
    snapshot_steps = metadata["snapshots"] if curve_episodes else []
    snapshots = [
        _EvaluatedPolicy(step, format_snapshot_filename(step), curve_episodes)
        for step in snapshot_steps
    ]
    return [*snapshots, _EvaluatedPolicy(metadata["steps"], POLICY_FILENAME, settings["episodes"])]


def restore_environment(settings: Mapping[str, Any]) -> Environment:
    """Build the `Environment` from `settings["environment"]`, and verify its file arguments.

    `settings["files"]` maps an argument name to its file's SHA-256 at planning time. If the file is
    missing or has another hash, the argument is set to the path of the copy that was uploaded to
    the cluster's working directory. Raises RuntimeError if there is no such copy.
    """
    environment = Environment(**settings["environment"])
    kwargs = dict(environment.kwargs)
    for argument, planned_hash in settings["files"].items():
        path = Path(kwargs[argument])
        if path.is_file() and compute_file_sha256(path) == planned_hash:
            continue
        uploaded_path = get_uploaded_file_path(path, planned_hash).absolute()
        if not uploaded_path.is_file():
            raise RuntimeError(
                f"{path} was edited after the sweep was planned, or is missing "
                f"(env.kwargs.{argument}); restore it, or rerun the same offsweep command to plan "
                "with the edited file"
            )
        kwargs[argument] = str(uploaded_path)
    return replace(environment, kwargs=kwargs)
