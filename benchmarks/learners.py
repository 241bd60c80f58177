"""Workloads for the update benchmarks: updates on random data, and only their matmuls."""

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import Workload
from offsweep.algorithms.registry import BC
from offsweep.algorithms.stages import Stage
from offsweep.algorithms.trainer import Trainer, UpdateCompiler, skip_compilation
from offsweep.compilation.matmul_rewrites import (
    NARROW_SIZE,
    matmul_with_onednn,
    should_use_onednn,
)
from offsweep.planning.stage_ids import FQE, STAGES
from offsweep.policy_evaluation.planner import OPESettings
from offsweep.runners import learner_preflight, preprocessing

Dimensions = tuple[int, int]
"""(obs_dim, action_dim)."""

TRANSITION_COUNT = 1_000_000
HALFCHEETAH_DIMS: Dimensions = (17, 6)
FQE_GAMMA = 0.99


@cache
def create_random_columns(obs_dim: int, action_dim: int) -> preprocessing.TrainingColumns:
    """Return uniform random transitions in [−1, 1), in episodes of 1,000 steps."""
    max_obs_elements = 50 * TRANSITION_COUNT  # 200 MB per float32 observation column
    row_count = min(TRANSITION_COUNT, max_obs_elements // obs_dim)
    return learner_preflight.create_random_columns(obs_dim, action_dim, row_count, 1000)


def create_fqe_stage(**overrides: Any) -> Stage:
    """Return the FQE stage that `ope` runs, with a BC policy as the policy to evaluate."""
    settings = OPESettings(gamma=FQE_GAMMA, **overrides).model_dump()
    policy_stage = replace(BC().stages(), name="policy")
    _, version = STAGES[FQE]
    return Stage(
        "fqe", FQE, version, settings, metrics=[], parents=[policy_stage], matmuls_per_step=4
    )


def create_trainer(
    stage: Stage, compiler: UpdateCompiler, dims: Dimensions = HALFCHEETAH_DIMS, seed: int = 0
) -> Trainer:
    """Return a trainer for `stage` on random data. Its parents' networks are left untrained."""
    columns = create_random_columns(*dims)
    parent_states = {
        parent.name: create_trainer(parent, skip_compilation, dims, seed).state
        for parent in stage.parents
    }
    learner, _ = preprocessing.create_learner(
        stage.learner, columns, stage.settings, parent_states, seed
    )
    return Trainer(learner, stage.settings, compiler)


def create_update_workload(
    stage: Stage, update_count: int, compiler: UpdateCompiler, dims: Dimensions = HALFCHEETAH_DIMS
) -> Workload:
    """Return a workload of `update_count` updates of `stage`, including batch sampling."""
    trainer = create_trainer(stage, compiler, dims)
    return partial(trainer.run_steps, update_count, np.random.default_rng(0))


@cache
def create_matmul(m: int, k: int, n: int) -> Workload:
    """Return one (m, k) × (k, n) matmul, on the backend that a compiled update would use."""
    left, right, output = torch.randn(m, k), torch.randn(k, n), torch.randn(m, n)
    if should_use_onednn(left, right):
        return partial(matmul_with_onednn, left, right)
    return partial(torch.mm, left, right, out=output)


def create_matmul_workload(
    stage: Stage, update_count: int, dims: Dimensions = HALFCHEETAH_DIMS
) -> Workload:
    """Return a workload of only the matmuls in `update_count` updates of `stage`.

    This is a lower bound on the updates' time: the operands stay in the CPU cache, and a matmul
    with fewer than `NARROW_SIZE` output columns is transposed, which is faster.
    """
    shapes: list[tuple[int, int, int]] = []
    trainer = create_trainer(stage, skip_compilation, dims)

    class MatmulRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__ in ("mm", "bmm"):
                *batch_shape, m, k = args[0].shape
                n = args[1].shape[-1]
                shape = (n, k, m) if n < NARROW_SIZE else (m, k, n)
                shapes.extend([shape] * math.prod(batch_shape))
            return function(*args, **(kwargs or {}))

    schedule_period = 2  # in steps: the delayed policy and target updates run on every second step
    with MatmulRecorder():
        trainer.run_steps(schedule_period, np.random.default_rng(0))

    matmuls = [create_matmul(*shape) for shape in sorted(shapes)]

    def run_matmuls() -> None:
        for matmul in matmuls * (update_count // schedule_period):
            matmul()

    return run_matmuls
