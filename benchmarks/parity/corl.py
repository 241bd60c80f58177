"""CORL's TD3+BC, IQL, CQL, AWAC and percentile BC, run on a recording.

No hyperparameter is read from offsweep: each is CORL's default, or a literal from the named source.
"""

from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Adam

from benchmarks.parity import replay
from benchmarks.parity.recording import UPDATE_COUNT, Recording, Result, Step
from benchmarks.parity.replay import get_transitions, get_views, inject_noise, replay_steps
from benchmarks.peers.checkouts import import_peer_module

LEARNING_RATE = 3e-4  # in CORL's `train` functions and configs
CQL_WARMUP_STEPS = UPDATE_COUNT // 2  # so that both of the actor's losses are compared


def import_corl_module(checkout: Path, name: str) -> ModuleType:
    return import_peer_module(checkout / "algorithms/offline", name)


def add_optimisers(*networks: nn.Module, lr: float = LEARNING_RATE) -> Iterator[object]:
    """Yield each network, followed by its optimiser."""
    for network in networks:
        yield network
        yield Adam(network.parameters(), lr)


def run_td3_bc(recording: Recording, checkout: Path) -> Result:
    corl = import_corl_module(checkout, "td3_bc")
    actor = corl.Actor(*recording.dims, max_action=1.0)
    critics = [corl.Critic(*recording.dims) for _ in range(2)]
    agent = corl.TD3_BC(1.0, *add_optimisers(actor, *critics))
    views = {
        "actor": get_views(actor),
        "actor_target": get_views(agent.actor_target),
        "critic": get_views(*critics),
        "critic_target": get_views(agent.critic_1_target, agent.critic_2_target),
    }

    def run_step(step: Step) -> dict[str, float]:
        with inject_noise(step.noise):
            log = agent.train(get_transitions(step))
        return {"td_loss": log.pop("critic_loss"), **log}

    return replay_steps(recording, views, run_step)


def create_iql_agent(recording: Recording, checkout: Path) -> tuple[Any, replay.WeightViews]:
    """Return CORL's IQL agent, and the views of its Q and V networks."""
    corl = import_corl_module(checkout, "iql")
    actor = corl.GaussianPolicy(*recording.dims, max_action=1.0).double()
    critics, value = corl.TwinQ(*recording.dims), corl.ValueFunction(recording.dims[0])
    arguments = add_optimisers(actor, critics, value)
    agent = corl.ImplicitQLearning(1.0, *arguments, max_steps=UPDATE_COUNT)
    return agent, {
        "value": get_views(value),
        "critic": get_views(critics.q1, critics.q2),
        "critic_target": get_views(agent.q_target.q1, agent.q_target.q2),
    }


def run_iql_critics(recording: Recording, checkout: Path) -> Result:
    """Call CORL's V and Q updates in the IQL authors' order, where Q's target has the new V.

    CORL averages the two critics' losses, which the authors add. Halving Adam's ε is equivalent.
    """
    agent, views = create_iql_agent(recording, checkout)
    agent.q_optimizer.param_groups[0]["eps"] /= 2

    def run_step(step: Step) -> dict[str, float]:
        obs, action, reward, next_obs, terminal = get_transitions(step)
        log: dict[str, float] = {}
        agent._update_v(obs, action, log)
        agent._update_q(agent.vf(next_obs), obs, action, reward[:, 0], terminal[:, 0], log)
        return {"value_loss": log["value_loss"], "td_loss": 2 * log["q_loss"]}

    return replay_steps(recording, views, run_step)


def run_iql_actor(recording: Recording, checkout: Path) -> Result:
    """Call CORL's actor update on the parent stage's frozen networks.

    offsweep does not learn the std by gradient descent, so CORL is given offsweep's at each step.
    offsweep logs no loss in this stage.
    """
    agent, critic_views = create_iql_agent(recording, checkout)
    replay.load_weights(critic_views, recording.parents["expectiles"])

    def run_step(step: Step) -> dict[str, float]:
        obs, action = step.batch["obs"], step.batch["action"]
        agent.actor.log_std.data.copy_(step.weights["spread"][0].log())
        agent._update_policy(agent.q_target(obs, action) - agent.vf(obs), obs, action, {})
        return {}

    return replay_steps(recording, {"actor": get_views(agent.actor)}, run_step)


class RlkitActor(nn.Module):
    """The CQL authors' policy, with the call signatures of CORL's."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy
        self.log_prob = policy.log_prob

    def forward(self, obs: Tensor, repeat: int | None = None) -> tuple[Tensor, Tensor]:
        batch_shape = (len(obs), repeat) if repeat else (len(obs),)
        rows = obs.repeat_interleave(repeat or 1, dim=0)
        action, _, _, log_prob, *_ = self.policy(rows, return_log_prob=True)
        return action.unflatten(0, batch_shape), log_prob.view(batch_shape)


def run_cql(recording: Recording, checkout: Path, authors_checkout: Path) -> Result:
    """Run CORL's update with the authors' policy, since CORL's `log_prob` ignores its actions."""
    corl = import_corl_module(checkout, "cql")
    policies = import_peer_module(
        authors_checkout / "d4rl", "rlkit.torch.sac.policies", "rlkit.core"
    )
    _, action_dim = recording.dims
    policy = policies.TanhGaussianPolicy([256] * 3, *recording.dims)
    critics = [corl.FullyConnectedQFunction(*recording.dims) for _ in range(2)]
    policy_lr = 1e-4  # the authors'
    agent = corl.ContinuousCQL(
        *add_optimisers(*critics),
        *add_optimisers(RlkitActor(policy), lr=policy_lr),
        target_entropy=-action_dim,
        policy_lr=policy_lr,
        bc_steps=CQL_WARMUP_STEPS,
    )
    views = {
        **replay.get_rlkit_policy_views(policy),
        "critic": get_views(*critics),
        "critic_target": get_views(agent.target_critic_1, agent.target_critic_2),
        "log_multiplier": [[agent.log_alpha.double().constant.data]],
    }

    def run_step(step: Step) -> dict[str, float]:
        sample_counts = [1, 1, *[agent.cql_n_actions] * 3]
        with inject_noise(*step.noise.unflatten(1, (-1, action_dim)).split(sample_counts, dim=1)):
            log = agent.train(get_transitions(step))
        return {
            "td_loss": log["qf1_loss"] + log["qf2_loss"],
            "penalty": log["cql_qf1_diff"] + log["cql_qf2_diff"],
            "actor_loss": log["policy_loss"],
            "entropy": -log["log_pi"],
        }

    return replay_steps(recording, views, run_step)


def run_awac(recording: Recording, checkout: Path) -> Result:
    """Run CORL's update, with the AWAC authors' tanh mean and bounds on the log std."""
    corl = import_corl_module(checkout, "awac")
    actor = corl.Actor(*recording.dims, hidden_dim=256, min_log_std=-6, max_log_std=0).double()
    actor._mlp.append(nn.Tanh())
    critics = [corl.Critic(*recording.dims, hidden_dim=256) for _ in range(2)]
    # CORL's configs round `awac_lambda` to 0.3333.
    agent = corl.AdvantageWeightedActorCritic(*add_optimisers(actor, *critics), awac_lambda=1 / 3)
    views = {
        "actor": get_views(actor),
        "log_std": [[actor._log_std.data]],
        "critic": get_views(*critics),
        "critic_target": get_views(agent._target_critic_1, agent._target_critic_2),
    }

    def run_step(step: Step) -> dict[str, float]:
        with inject_noise(*step.noise.chunk(2, dim=1)):
            log = agent.update(get_transitions(step))
        return {"td_loss": log["critic_loss"], "actor_loss": log["actor_loss"]}

    return replay_steps(recording, views, run_step)


def run_percent_bc(recording: Recording, checkout: Path) -> Result:
    corl = import_corl_module(checkout, "any_percent_bc")
    actor = corl.Actor(*recording.dims, max_action=1.0)
    agent = corl.BC(1.0, *add_optimisers(actor))

    def run_step(step: Step) -> dict[str, float]:
        log = agent.train([step.batch["obs"], step.batch["action"], None, None, None])
        return {"clone_loss": log["actor_loss"]}

    return replay_steps(recording, {"actor": get_views(actor)}, run_step)
