"""`record`: save a video of a run's final policy in its simulator."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from offsweep.api.stored_policies import find_run, read_final_policy
from offsweep.core.atomic_files import check_does_not_exist, replace_atomically
from offsweep.core.errors import InputError
from offsweep.core.import_paths import use_import_directories
from offsweep.core.validation import validate_arguments
from offsweep.planning.analysis_planner import AnalysisPlanner
from offsweep.planning.stage_node import derive_rng_seed
from offsweep.runners.evaluation import restore_environment
from offsweep.simulation.video import WRITERS_BY_EXTENSION, Recording, record_episode
from offsweep.storage.run_status import StoreSnapshot
from offsweep.storage.store import Store


@validate_arguments
def record(
    store: str | Path, run: str, out: str | Path, *, episode: Annotated[int, Field(ge=0)] = 0
) -> Recording:
    """Save a video of one episode of a run's final policy. No display is needed.

    Args:
        store: The directory or URI of the store.
        run: The run's id, or a unique prefix of it.
        out: The file to create: `.mp4` or `.gif`.
        episode: The index of the episode, which starts as that episode of the run's evaluation.

    Returns:
        The episode's `episode_return`, `steps` and `success`, and the video's `frames` and
        `frame_rate`.

    Raises:
        InputError: `out` exists or has an unsupported extension; `run` matches no run or several,
            or has no policy or no simulator; or a renderer or the `video` extra is missing.
    """
    opened_store = Store.open(store)
    out = Path(out).expanduser()
    suffix = out.suffix.lower()
    if suffix not in WRITERS_BY_EXTENSION:
        extensions = " or ".join(WRITERS_BY_EXTENSION)
        raise InputError(f"the output file {out} has an unsupported extension; use {extensions}")
    check_does_not_exist(out)
    manifest, matched_run = find_run(opened_store, run)
    policy = read_final_policy(StoreSnapshot(opened_store), matched_run)
    planner = AnalysisPlanner(opened_store, manifest)
    settings = planner.get_simulator_config(matched_run.dataset).settings
    rng_seed = derive_rng_seed(matched_run.seed, matched_run.stages["dataset"], "evaluation")
    with use_import_directories(planner.import_directories), replace_atomically(out) as path:
        environment = restore_environment(settings)
        return record_episode(environment, policy, rng_seed, episode, path, suffix)
