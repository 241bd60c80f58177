"""Measure the effect of bf16 and tf32 on scores, against fp32 runs with the same seeds.

Paired runs have the same initial weights and batches. tf32 is measured only on a GPU.
"""

import argparse
from pathlib import Path

from scipy import stats

import offsweep
from offsweep.core import hardware


def list_reduced_precisions() -> list[str]:
    if (hardware.get_gpu_capability() or ()) >= hardware.AMPERE_CAPABILITY:
        return ["tf32", "bf16"]
    return ["bf16"] if hardware.has_bf16() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--steps", type=int, default=30_000)
    args = parser.parse_args()
    precisions = list_reduced_precisions()
    if not precisions:
        print("\nSkipping the precision benchmark: this machine has neither bf16 nor tf32.")
        return
    spec = {
        "environments": ["hopper", "walker2d", "halfcheetah"],
        "datasets": [
            {"ref": f"det:{{env}}-{level}", "transitions": 200_000}
            for level in ("medium", "expert")
        ],
        "seeds": 5,
        "steps": args.steps,
        "snapshots": 0,
        "precision": ["fp32", *precisions],
        "algorithms": {"bc": {}, "td3_bc": {}, "phased_gp": {}},
    }
    runs = offsweep.sweep(spec, args.store, name="precision").runs
    scores = runs.pivot(index=["entry", "dataset", "seed"], columns="precision", values="score")
    print("\nScore minus the score in fp32, over paired runs, with a 95% t interval")
    for precision in precisions:
        all_differences = scores[precision] - scores["fp32"]
        for entry, differences in [*all_differences.groupby("entry"), ("all", all_differences)]:
            low, high = stats.ttest_1samp(differences, 0).confidence_interval()
            print(
                f"  {precision}  {entry:<10}{len(differences):>4} pairs "
                f"{differences.mean():+6.1f}  ({low:+.1f} to {high:+.1f})"
            )


if __name__ == "__main__":
    main()
