"""The stage that measures the behaviour policy's action noise, for `diagnose` and `ope`."""

from offsweep.data.quality.action_noise import estimate_action_noise
from offsweep.data.readers import hdf5
from offsweep.runners.context import StageContext, StageGenerator, StageResult
from offsweep.runners.dataset_cache import fetch_dataset_file


def measure_behaviour_noise(context: StageContext) -> StageGenerator:
    """Estimate `noise`: the fraction of the action variance that observations do not explain."""
    dataset = hdf5.read_dataset(fetch_dataset_file(context))
    estimate = estimate_action_noise(dataset)
    yield 1  # the completed fraction
    noise_fraction = estimate.noise_fraction if estimate else None
    has_log_probs = dataset.log_probs is not None
    return StageResult(metadata={"noise": noise_fraction, "has_log_probs": has_log_probs})
