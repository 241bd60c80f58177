"""Run a phased_gp sweep as in Ray Tune's tutorials: one eager torch trial per configuration.

phased_gp is TD3+BC-Phased with a gradient penalty on the critics. Only dataset loading and
preprocessing, the default settings, and the `Policy` and `Simulator` for rollouts come from
offsweep. The BC policy minimises mean ‖a − π(s)‖₂ without weight averaging, which is offsweep's
`clone_loss: norm`.

Usage: plain_tune.py SPEC_JSON TEMPORARY_DIRECTORY
"""

import copy
import json
import sys
from itertools import pairwise, product
from typing import Any

import ray
import torch
from ray import tune
from torch import nn

import offsweep
from offsweep.algorithms.registry import PhasedGP
from offsweep.policy import Policy
from offsweep.runners.preprocessing import preprocess_dataset
from offsweep.simulation.environment import Environment
from offsweep.simulation.simulator import Simulator


def create_mlp(*layer_sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(layer_sizes):
        layers += [nn.Linear(input_size, output_size), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def take_gradient_step(optimiser: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def run_trial(config: dict[str, Any]) -> dict[str, float]:
    """Train the BC policy, the critics and the actor in turn, and return the final mean return."""
    torch.set_num_threads(1)
    spec = config["spec"]
    settings = PhasedGP(**config["settings"])
    dataset = offsweep.data.load(spec["datasets"][0])
    columns, normalizer = preprocess_dataset(
        dataset, normalise=True, std_epsilon=settings.std_epsilon
    )
    data = {name: torch.from_numpy(column) for name, column in columns.items()}
    obs_dim, action_dim = data["obs"].shape[1], data["action"].shape[1]

    def sample_batches(batch_count: int, *column_names: str):
        for _ in range(batch_count):
            indices = torch.randint(len(data["obs"]), (settings.batch_size,))
            yield [data[name][indices] for name in column_names]

    # Phase 1: behaviour cloning.
    actor = create_mlp(obs_dim, *settings.hidden, action_dim).append(nn.Tanh())
    optimiser = torch.optim.Adam(actor.parameters(), settings.actor_lr)
    for obs, action in sample_batches(settings.steps, "obs", "action"):
        bc_loss = (action - actor(obs)).norm(dim=1).mean()
        take_gradient_step(optimiser, bc_loss)

    # Phase 2: TD learning of the BC policy's Q, with the gradient penalty.
    with torch.no_grad():
        data["next_input"] = torch.hstack([data["next_obs"], actor(data["next_obs"])])
    critics = nn.ModuleList(create_mlp(obs_dim + action_dim, *settings.hidden, 1) for _ in range(2))
    target_critics = copy.deepcopy(critics)
    optimiser = torch.optim.Adam(critics.parameters(), settings.critic_lr)
    batches = sample_batches(settings.steps, "obs", "action", "reward", "terminal", "next_input")
    for step, (obs, action, reward, terminal, next_input) in enumerate(batches, 1):
        with torch.no_grad():
            next_q = torch.minimum(*(target(next_input)[:, 0] for target in target_critics))
            td_target = reward + settings.gamma * (1 - terminal) * next_q
        critic_input = torch.hstack([obs, action]).requires_grad_()
        critic_loss: Any = 0
        for critic in critics:
            q = critic(critic_input)[:, 0]
            [gradient] = torch.autograd.grad(q.sum(), critic_input, create_graph=True)
            obs_penalty = gradient[:, :obs_dim].norm(dim=1) / obs_dim
            action_penalty = gradient[:, obs_dim:].norm(dim=1) / action_dim
            penalty = (obs_penalty + action_penalty).mean()
            td_loss = nn.functional.mse_loss(q, td_target)
            critic_loss = critic_loss + td_loss + settings.beta * penalty
        take_gradient_step(optimiser, critic_loss)
        if step % settings.target_every == 0:
            for target_param, param in zip(
                target_critics.parameters(), critics.parameters(), strict=True
            ):
                target_param.data.lerp_(param.data, settings.tau)

    simulator = Simulator(Environment(spec["datasets"][0]["env"]))

    def evaluate_actor(episode_count: int) -> float:
        params = [param.detach().t().contiguous().numpy() for param in actor.parameters()]
        policy = Policy(params, normalizer)
        returns = simulator.compute_returns(policy, rng_seed=0, episode_count=episode_count)
        return sum(returns) / episode_count

    # Phase 3: policy improvement against the frozen first critic.
    critics.requires_grad_(False)
    optimiser = torch.optim.Adam(actor.parameters(), settings.actor_lr)
    actor_steps = settings.steps // 2
    evaluation_interval = actor_steps // settings.snapshots  # steps between learning curve points
    for step, (obs, action) in enumerate(sample_batches(actor_steps, "obs", "action"), 1):
        policy_action = actor(obs)
        q = critics[0](torch.hstack([obs, policy_action]))
        q_weight = settings.alpha / q.abs().mean().detach()
        actor_loss = nn.functional.mse_loss(policy_action, action) - q_weight * q.mean()
        take_gradient_step(optimiser, actor_loss)
        if step % evaluation_interval == 0:
            tune.report({"curve_return": evaluate_actor(spec["evaluation"]["curve_episodes"])})
    return {"return": evaluate_actor(spec["evaluation"]["episodes"])}


def main(spec: dict[str, Any], temporary_directory: str) -> None:
    ray.init(address="local", include_dashboard=False, _temp_dir=temporary_directory)
    grid = spec["algorithms"]["phased_gp"]
    configurations = [
        {"alpha": alpha, "beta": beta, "steps": spec["steps"]}
        for alpha, beta in product(grid["alpha"], grid["beta"])
    ]
    results = tune.Tuner(
        run_trial,
        param_space={"spec": spec, "settings": tune.grid_search(configurations)},
        run_config=tune.RunConfig(storage_path=temporary_directory, verbose=0),
    ).fit()
    print(json.dumps([result.metrics["return"] for result in results]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
