"""The runner of training stages, which trains one stage or a population of them.

A population is several stages, its members, that are trained as one vectorised batch. It is
unrelated to Population Based Training.
"""

from collections import defaultdict
from collections.abc import Generator, Sequence

import torch

from offsweep.algorithms.population import get_population_signature
from offsweep.algorithms.stages import REWARD_SETTINGS
from offsweep.algorithms.step_schedule import should_compile
from offsweep.algorithms.trainer import skip_compilation
from offsweep.compilation import inductor, toolchain
from offsweep.core import hardware
from offsweep.core.errors import InputError
from offsweep.policy import Normalizer
from offsweep.runners.context import StageContext, StageResult
from offsweep.runners.dataset_cache import load_shared_columns
from offsweep.runners.preprocessing import TrainingColumns
from offsweep.runners.training_loop import train_members
from offsweep.runners.training_state import TrainingState
from offsweep.runners.update_cache import get_update_cache
from offsweep.storage.stage_metadata import TrainingSetup


def run_training(contexts: Sequence[StageContext]) -> Generator[float, None, list[StageResult]]:
    """Train stages that differ only in their seeds, datasets, parents and float-valued settings.

    Yield the completed fraction, and return one result per item of `contexts`, in order.
    """
    settings, device = contexts[0].node.settings, contexts[0].device
    _check_hardware(settings.get("precision", "fp32"), device)
    torch.set_num_threads(hardware.THREADS_PER_TRIAL)
    is_compiled = should_compile(settings) and not toolchain.find_toolchain_error()
    wrap_update = inductor.compile_step if is_compiled else skip_compilation
    datasets: dict[tuple[object, ...], tuple[TrainingColumns, Normalizer]] = {}
    update_cache = get_update_cache(contexts[0].node.population_key, settings["steps"])
    tracked_steps = update_cache.tracked_steps
    members = []
    for context in contexts:
        preprocessing_settings = map(context.node.settings.get, ["std_epsilon", *REWARD_SETTINGS])
        cache_key = context.node.parents["dataset"], *preprocessing_settings
        if cache_key not in datasets:
            datasets[cache_key] = load_shared_columns(context)
        members.append(TrainingState(context, *datasets[cache_key], wrap_update, tracked_steps))
    if is_compiled and len(members) == 1 and device == "cpu":
        update_cache.share_updates(members[0].trainer)

    # A user's learner may choose its update functions by a setting's value. Only members with the
    # same functions can be vectorised together.
    groups = defaultdict(list)
    for member in members:
        groups[get_population_signature(member.trainer)].append(member)
    for group_index, group in enumerate(groups.values()):
        for fraction in train_members(group, device, wrap_update):
            yield (group_index + fraction) / len(groups)

    results: dict[TrainingState, StageResult] = {}
    for group in groups.values():
        setup = TrainingSetup(
            mode="compiled" if is_compiled else "eager",
            threads=torch.get_num_threads(),
            population=len(group),
        )
        if device == "cuda":
            setup["gpu"] = torch.cuda.get_device_name()
        results |= {member: member.build_result(setup) for member in group}
    return [results[member] for member in members]


def _check_hardware(precision: str, device: str) -> None:
    """Raise InputError unless `device` is usable and supports `precision`.

    Without this check, torch would emulate an unsupported precision slowly, or use fp32 although
    the stage's key records another precision.
    """
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"torch {torch.__version__} cannot use this machine's GPU; "
            "install torch's CUDA build and the NVIDIA driver on it, or give --device cpu"
        )
    if device == "cuda":
        is_supported = (
            precision == "fp32" or torch.cuda.get_device_capability() >= hardware.AMPERE_CAPABILITY
        )
    else:
        is_supported = precision == "fp32" or (precision == "bf16" and hardware.has_bf16())
    if not is_supported:
        processor = (
            torch.cuda.get_device_name()
            if device == "cuda"
            else hardware.get_hardware_info()["cpu"]
        )
        raise InputError(f"precision is {precision}, which {processor} does not support; use fp32")
