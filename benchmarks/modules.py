"""Time one compiled TD3+BC update with `torch.nn.Module` networks against the built-in networks.

The modules have the built-in networks' default shapes, at HalfCheetah's dimensions, on one core.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.learners import create_update_workload
from benchmarks.timing import print_timings, run_on_one_core, time_interleaved
from offsweep.algorithms import td3_bc
from offsweep.algorithms.learner import Learner, Task
from offsweep.algorithms.optim import with_target
from offsweep.algorithms.registry import TD3BC
from offsweep.compilation import inductor

UPDATE_COUNT = 100
REPEATS = 15
HIDDEN_SIZE = 256


def create_mlp(input_dim: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_dim, HIDDEN_SIZE),
        nn.ReLU(),
        nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
        nn.ReLU(),
        nn.Linear(HIDDEN_SIZE, output_dim),
    )


class Actor(nn.Module):
    def __init__(self, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.mlp = create_mlp(obs_dim, action_dim)

    def forward(self, obs: Tensor) -> Tensor:
        return self.mlp(obs).tanh()


class Critic(nn.Module):
    def __init__(self, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.mlp = create_mlp(obs_dim + action_dim, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.mlp(torch.cat([obs, action], dim=-1))


def build_module_learner(task: Task) -> Learner:
    state = with_target("actor", task.new_actor(Actor))
    state |= with_target("critic", task.new_critics(2, Critic))
    return replace(td3_bc.build_td3_bc_learner(task), state=state)


def main() -> None:
    built_in_stage = TD3BC().stages()
    module_stage = replace(built_in_stage, learner="benchmarks.modules:build_module_learner")
    stages = {"built-in networks": built_in_stage, "torch.nn.Module networks": module_stage}
    workloads = {
        name: create_update_workload(stage, UPDATE_COUNT, inductor.compile_step)
        for name, stage in stages.items()
    }
    timings = time_interleaved(workloads, REPEATS)
    print_timings("One td3_bc update", timings, scale=1000 / UPDATE_COUNT, unit="ms")


if __name__ == "__main__":
    run_on_one_core(main)
