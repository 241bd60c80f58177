"""Configures and runs Tune, with one trial per stage or vectorised batch of stages."""

import logging
import os
import pickle
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from ray import tune
from ray.tune.experiment import Trial

from offsweep.execution.messages import DriverMessage, ExecutionRequest, StageEvent
from offsweep.execution.ray_tune.searcher import StageSearcher
from offsweep.execution.ray_tune.trainable import StageTrainable
from offsweep.execution.ray_tune.trial_types import TrialConfig

MAX_PENDING_TRIALS = 256
"""Pending trials are the demand that an autoscaler sees. Tune's default would be one."""


def run_trials(
    request: ExecutionRequest,
    temporary_directory: Path,
    send_message: Callable[[DriverMessage], None],
) -> None:
    """Run `request.nodes` as Tune trials, and report their progress through `send_message`."""
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(MAX_PENDING_TRIALS)
    # This logger would warn, for every trial, that Tune's own log files are absent.
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)
    searcher = StageSearcher(request, send_message)
    user_callbacks = [_resolve_callback(callback) for callback in pickle.loads(request.callbacks)]
    tune.Tuner(
        StageTrainable,
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=_CriticalPathScheduler(),
            num_samples=-1,  # unlimited: the searcher ends the run
            reuse_actors=True,
            trial_name_creator=lambda trial: _get_config(trial)["title"],
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="stages",
            storage_path=str(temporary_directory),
            verbose=0,
            callbacks=[_TrialStartCallback(send_message), *user_callbacks],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()


def _get_config(trial: Trial) -> TrialConfig:
    return cast(TrialConfig, trial.config)


def _resolve_callback(callback: tune.Callback | str) -> tune.Callback:
    """Return a callback instance. An import path may name an instance, a class or a factory."""
    resolved = pkgutil.resolve_name(callback) if isinstance(callback, str) else callback
    return resolved if isinstance(resolved, tune.Callback) else resolved()


class _CriticalPathScheduler(tune.schedulers.FIFOScheduler):
    """Assigns an idle Ray actor to the pending trial with the longest critical path.

    That trial has the lowest `priority` (see `Priority`). Only unfinished trials are considered,
    whereas `FIFOScheduler` scans all past trials on every event.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        live_trials = tune_controller.get_live_trials()
        pending_trials = [trial for trial in live_trials if trial.status == Trial.PENDING]
        return min(pending_trials, key=lambda trial: _get_config(trial)["priority"], default=None)


class _TrialStartCallback(tune.Callback):
    """Reports a trial's stages as running when the trial starts."""

    def __init__(self, send_message: Callable[[DriverMessage], None]) -> None:
        self._send_message = send_message

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        for node in _get_config(trial)["assignment"].nodes:
            self._send_message(StageEvent(node.key, "running"))
