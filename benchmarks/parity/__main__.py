"""Compare ten updates of each algorithm with a peer's code, on the same weights, batches and noise.

Both sides compute in float64, on a D4RL file. The exit status is 1 if a difference exceeds the
tolerance, or if a control, a run with one of offsweep's settings 1% too small, does not exceed it.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import offsweep
from benchmarks.parity import authors, corl, datasets
from benchmarks.parity.recording import UPDATE_COUNT, Recording, Result, record_stage
from benchmarks.timing import run_on_one_core
from offsweep.algorithms.baselines import IQL
from offsweep.algorithms.d4rl_baselines import AWAC, CQL, EDAC, PercentBC, ReBRAC
from offsweep.algorithms.registry import TD3BC
from offsweep.algorithms.stages import Stage
from offsweep.algorithms.trainer import skip_compilation
from offsweep.compilation import inductor
from offsweep.runners.preprocessing import TrainingColumns, preprocess_dataset

TOLERANCE = 1e-7
CONTROL_FACTOR = 0.99
UNCOMPARED_ENTRIES = {"spread"}  # see `corl.run_iql_actor`
PATH_OPTIONS = {
    "dataset": "a D4RL HDF5 file of a locomotion task",
    "corl": "a checkout of github.com/corl-team/CORL",
    "cql": "a checkout of github.com/aviralkumar2907/CQL",
    "edac": "a checkout of github.com/snu-mllab/EDAC",
    "rebrac": "a checkout of github.com/tinkoff-ai/ReBRAC",
    "jax": "a Python interpreter that has JAX, Flax and Optax",
}


class Case(NamedTuple):
    stage: Stage
    run_peer: Callable[..., Result]
    """Called with offsweep's recording, and then the values of `path_options`."""
    path_options: Sequence[str]
    control_setting: str


IQL_STAGE = IQL(steps=UPDATE_COUNT).stages()  # `steps` is the length of the cosine schedule
CQL_STAGE = CQL(warmup_steps=corl.CQL_WARMUP_STEPS).stages()
REBRAC_STAGE = ReBRAC(actor_beta=0.05, critic_beta=0.1).stages()  # published for walker2d-medium
CASES = {
    "td3_bc": Case(TD3BC().stages(), corl.run_td3_bc, ["corl"], "alpha"),
    "iql_critics": Case(IQL_STAGE.parents[0], corl.run_iql_critics, ["corl"], "expectile"),
    "iql_actor": Case(IQL_STAGE, corl.run_iql_actor, ["corl"], "temperature"),
    "rebrac": Case(REBRAC_STAGE, authors.run_rebrac, ["rebrac", "jax"], "critic_beta"),
    "cql": Case(CQL_STAGE, corl.run_cql, ["corl", "cql"], "conservative_weight"),
    "edac": Case(EDAC().stages(), partial(authors.run_edac, eta=1.0), ["edac"], "eta"),
    "sac_n": Case(EDAC(eta=0).stages(), partial(authors.run_edac, eta=0.0), ["edac"], "gamma"),
    "awac": Case(AWAC(temperature=1 / 3).stages(), corl.run_awac, ["corl"], "temperature"),
    "percent_bc": Case(PercentBC().stages(), corl.run_percent_bc, ["corl"], "actor_lr"),
}
DATASET_CHECKS = {  # name → (function, path option)
    "iql: scaled rewards": (datasets.compare_scaled_rewards, "corl"),
    "percent_bc: selected rows": (datasets.compare_selected_rows, "corl"),
    "rebrac: next actions": (datasets.compare_next_actions, "rebrac"),
}


def compute_differences(recording: Recording, expected: Result) -> dict[str, float]:
    """Return the largest relative differences from `expected`, in `weights` and any `losses`.

    A loss's is max |actual − expected| / max |expected|, over the updates. A weight tensor's is
    max |actual − expected| / max |expected − initial|, over its elements.
    """
    actual = recording.result
    loss_differences = [
        abs(np.subtract(actual.losses[name], losses)).max() / np.abs(losses).max()
        for name, losses in expected.losses.items()
    ]
    weight_differences = []
    for name in actual.weights.keys() - UNCOMPARED_ENTRIES:
        tensors = actual.weights[name], expected.weights[name], recording.initial_weights[name]
        for param, peer_param, initial_param in zip(*tensors, strict=True):
            expected_param = peer_param.reshape(param.shape)
            change = (expected_param - initial_param).abs().max()
            weight_differences.append(((param - expected_param).abs().max() / change).item())
    differences = {"weights": weight_differences, "losses": loss_differences}
    return {kind: np.max(values) for kind, values in differences.items() if values}


def print_row(label: str, differences: Sequence[float], is_passed: bool) -> None:
    cells = "".join(f"{difference:10.1e}" for difference in differences)
    print(f"  {label:<42}{cells:<20}  {'ok' if is_passed else 'FAILED'}", flush=True)


def check_case(name: str, columns: TrainingColumns, paths: Sequence[Path], eager: bool) -> bool:
    """Print one row for each of offsweep's runs of the case `name`, and return whether all pass."""
    stage, run_peer, _, control_setting = CASES[name]
    recordings = {"eager": record_stage(stage, columns, skip_compilation)}
    expected = run_peer(recordings["eager"], *paths)
    if not eager:
        recordings["compiled"] = record_stage(stage, columns, inductor.compile_step)
    control_label = f"control: {control_setting}"
    control_value = CONTROL_FACTOR * stage.settings[control_setting]
    control_stage = replace(stage, settings={**stage.settings, control_setting: control_value})
    recordings[control_label] = record_stage(control_stage, columns, skip_compilation)

    outcomes = []
    for label, recording in recordings.items():
        differences = list(compute_differences(recording, expected).values())
        largest = np.max(differences)  # NaN fails both comparisons
        outcomes.append(largest > TOLERANCE if label == control_label else largest <= TOLERANCE)
        print_row(f"{name}, {label}", differences, outcomes[-1])
    return all(outcomes)


def load_columns(path: str) -> TrainingColumns:
    dataset = offsweep.data.load({"path": path, "action_bounds": [-1, 1]})
    columns, _ = preprocess_dataset(dataset, normalise=True, std_epsilon=TD3BC().std_epsilon)
    return {name: column.astype(np.float64) for name, column in columns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, description in PATH_OPTIONS.items():
        parser.add_argument(f"--{option}", help=description)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--eager", action="store_true", help="skip the compiled updates")
    args = parser.parse_args()
    if not args.dataset:
        print("Skipping the parity benchmark: --dataset was not given.")
        return
    columns = load_columns(args.dataset)
    torch.set_default_dtype(torch.float64)

    def get_paths(name: str, options: Sequence[str]) -> list[Path]:
        """Return the values of `options`, or an empty list if one is unset."""
        for option in options:
            if not getattr(args, option):
                print(f"  Skipping {name}: --{option} was not given.")
                return []
        return [Path(getattr(args, option)) for option in options]

    print(f"\nLargest relative differences in {UPDATE_COUNT} updates; tolerance {TOLERANCE:.0e}")
    print(f"  {'':<42}{'weights':>10}{'losses':>10}")
    outcomes = []
    for name in args.cases:
        if paths := get_paths(name, CASES[name].path_options):
            outcomes.append(check_case(name, columns, paths, args.eager))
    print("\nDifferences in the training data")
    for name, (compare, option) in DATASET_CHECKS.items():
        if paths := get_paths(name, [option]):
            difference = compare(columns, *paths)
            outcomes.append(difference <= TOLERANCE)
            print_row(name, [difference], outcomes[-1])
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    run_on_one_core(main)
