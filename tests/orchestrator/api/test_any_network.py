"""Evaluation, export, `diagnose` and `ope` run the network that was trained, or refuse it."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from scipy.signal import lfilter

import offsweep
from examples.own_algorithm import gaussian_bc
from offsweep.algorithms.networks import act, serialize_architecture
from offsweep.api.export_formats import WRITERS_BY_EXTENSION
from offsweep.policy import Normalizer, Policy
from offsweep.storage import parquet_logs
from tests import glide
from tests.algorithms.test_networks import ElaborateActor, Faulty, create_task
from tests.support import (
    REPOSITORY_ROOT,
    read_committed_files,
    run_analyses,
    run_cli,
    run_in_process,
    save_spec,
    tiny,
)

MODULE_ENTRY = {"use": f"{REPOSITORY_ROOT}/examples/own_algorithm/gaussian_bc.py:GaussianBC"}
GLIDE_COLUMNS = glide.collect_dataset(100)
GLIDE_DATASET = {"name": "glide", "data": GLIDE_COLUMNS, "env": glide.ENV_SPEC}


def write_onnx(policy):
    bound = np.ones(policy.obs_dim, np.float32)
    policy = replace(policy, obs_range=(-bound, bound))
    WRITERS_BY_EXTENSION[".onnx"](policy, {"outputs": ["action"]}, Path("policy.onnx"))


def load_trained_actor(weights_bytes):
    """Return the example's own `Actor` module, with the stored weights."""
    weights = safetensors.torch.load(weights_bytes)
    module = gaussian_bc.Actor(obs_dim=2, action_dim=2, hidden=[32, 32])
    for index, param in enumerate(module.parameters()):
        param.data.copy_(weights[f"actor.{index}"].t())
    return module.requires_grad_(False)


def test_a_module_is_evaluated_and_exported_as_it_was_trained():
    spec = tiny(datasets=[GLIDE_DATASET], algorithms={"own": MODULE_ENTRY}, actor_lr=0.01)
    store, plan = run_in_process(spec)
    [run] = plan.manifest.runs
    files = read_committed_files(store)
    module = load_trained_actor(files[run.policy]["weights.safetensors"])
    dataset_obs = GLIDE_COLUMNS["obs"]

    def compute_expected_action(obs):
        normalized = (obs - dataset_obs.mean(0)) / (dataset_obs.std(0) + 1e-3)
        return 2 * module(torch.tensor(normalized, dtype=torch.float32))[0].numpy()

    for extension in "safetensors", "pt2", "onnx":
        offsweep.export("store", run.id, f"policy.{extension}")
    policy = Policy.from_bytes(Path("policy.safetensors").read_bytes())
    program = torch.export.load("policy.pt2").module()
    session = onnxruntime.InferenceSession("policy.onnx")
    for row_count in 1, 2, 37:
        obs = dataset_obs[:row_count].astype(np.float32)
        [onnx_actions] = session.run(["action"], {"observation": obs})
        for actions in policy(obs), program(torch.tensor(obs)).numpy(), onnx_actions:
            np.testing.assert_allclose(actions, compute_expected_action(obs), atol=1e-5)
    assert policy(dataset_obs[0]).shape == (2,)

    episodes = parquet_logs.decode_table(files[run.stages["evaluation"]]["episodes.parquet"])
    evaluation_seed = plan.nodes[run.stages["evaluation"]].rng_seed
    env = glide.Glide()
    obs, _ = env.reset(seed=int(np.random.default_rng([evaluation_seed, 0]).integers(2**32)))
    expected_return = 0
    for _ in range(glide.EPISODE_LENGTH):
        obs, reward, *_ = env.step(compute_expected_action(obs[None])[0])
        expected_return += reward
    first_final_episode = episodes.to_pandas().query("final and episode == 0")
    assert first_final_episode["return"].item() == pytest.approx(expected_return, abs=1e-4)


def create_policy(task, actor):
    normalizer = Normalizer.from_action_bounds(task.obs_dim, *np.float32([[-1] * 3, [1] * 3]))
    architecture = serialize_architecture(actor.architecture)
    return Policy([param.numpy() for param in actor], normalizer, architecture=architecture)


@pytest.mark.parametrize("module", [None, ElaborateActor])
def test_onnx_matches_layer_norm_mish_and_an_elaborate_module(module):
    task = create_task(layer_norm=True, activation="mish")
    actor, obs = task.new_actor(module), task.data["obs"]
    write_onnx(create_policy(task, actor))
    session = onnxruntime.InferenceSession("policy.onnx")
    for rows in obs, obs[:1]:
        [actions] = session.run(["action"], {"observation": rows.numpy()})
        np.testing.assert_allclose(actions, act(actor, rows), atol=1e-5)


def test_an_operator_that_onnx_lacks_is_named():
    task = create_task()
    actor = task.new_actor(partial(Faulty, head=lambda x: x.digamma().tanh()))
    with pytest.raises(offsweep.InputError, match=r"converted to ONNX.*digamma.*\.pt2"):
        write_onnx(create_policy(task, actor))


def test_a_policy_with_another_activation_collects_its_own_actions():
    entries = {"bc": {"activation": ["elu", "tanh"], "layer_norm": True}}
    _, plan = run_in_process(tiny(algorithms=entries))
    for run in plan.manifest.runs:
        offsweep.export("store", run.id, f"{run.id}.safetensors")
        policy = Policy.from_bytes(Path(f"{run.id}.safetensors").read_bytes())
        dataset = offsweep.data.collect("Hopper-v4", f"{run.id}.safetensors", 30, f"{run.id}.hdf5")
        np.testing.assert_allclose(dataset.actions, policy(dataset.observations), atol=1e-5)
        # A release that knows only format 1 reads `clip`, and must fail rather than use ReLU.
        assert "clip" not in safetensors.torch.load_file(f"{run.id}.safetensors")


def test_a_policy_file_with_an_unknown_architecture_is_refused():
    normalizer = Normalizer.from_action_bounds(11, -np.ones(3, np.float32), np.ones(3, np.float32))
    params = [np.zeros((11, 3), np.float32), np.zeros(3, np.float32)]
    policy = Policy(params, normalizer, architecture='{"kind": "mlp", "dropout": 0.1}')
    Path("policy.safetensors").write_bytes(policy.to_bytes())
    with pytest.raises(offsweep.InputError, match=r"architecture is invalid.*dropout"):
        offsweep.data.collect("Hopper-v4", "policy.safetensors", 30, "dataset.hdf5")


@pytest.mark.parametrize(
    "entry",
    [
        MODULE_ENTRY,
        {"use": "phased_gp", "layer_norm": True, "activation": "elu", "beta": 0.01},
        {"use": "rebrac", "reward_scale": 3, "reward_shift": -1},
    ],
    ids=["module", "phased_gp", "rebrac"],
)
def test_diagnose_reports_the_q_that_training_logged_and_ope_values_the_policy(entry):
    # Every episode ends in a terminal state, so `diagnose` averages Q over all rows.
    is_last_row = np.diff(GLIDE_COLUMNS["episode"], append=-1) != 0
    dataset = GLIDE_DATASET | {"data": GLIDE_COLUMNS | {"terminal": is_last_row}}
    settings = {"steps": 300, "snapshots": 0, "gamma": 0.5, "tau": 0.2, "critic_lr": 0.003}
    settings |= {"lr_schedule": "cosine", "batch_size": 256}  # the last logged Q is then precise
    records = run_analyses(tiny(datasets=[dataset], algorithms={"entry": entry}, **settings))
    report = offsweep.report("store")
    [critic] = report.critics.to_dict("records")
    [critic_key] = [
        record["identity"]["parents"]["critic"]
        for record in records.values()
        if "mean_q" in record["facts"]
    ]
    log = parquet_logs.decode_table(read_committed_files("store")[critic_key]["log.parquet"])
    assert critic["mean_q"] == pytest.approx(log["q"][-1].as_py(), rel=0.05)
    scale, shift = entry.get("reward_scale", 1), entry.get("reward_shift", 0)
    rewards = GLIDE_COLUMNS["reward"].reshape(-1, glide.EPISODE_LENGTH) * scale + shift
    returns_to_go = lfilter([1], [1, -0.5], rewards[:, ::-1])
    assert critic["logged_return"] == pytest.approx(returns_to_go.mean(), rel=1e-4)
    assert critic["blind_error"] > 1.2 * critic["seeing_error"]
    assert {record["status"] for record in records.values()} == {"done"}

    # FQE's stage measures the policy's distance from the dataset with its own copy of the actor.
    offsweep.export("store", offsweep.status("store").rows[0].run, "policy.safetensors")
    policy = Policy.from_bytes(Path("policy.safetensors").read_bytes())
    actions = GLIDE_COLUMNS["action"]
    squared_errors = np.square(policy(GLIDE_COLUMNS["obs"]) - actions).mean(1)
    discounts = 0.5 ** (np.arange(len(actions)) % glide.EPISODE_LENGTH)
    [facts] = [record["facts"] for record in records.values() if "fqe" in record["facts"]]
    expected = np.average(squared_errors, weights=discounts) / actions.var(0).mean()
    assert facts["stray"] == pytest.approx(expected, rel=0.05)


LEARNER_SOURCE = """
import torch
from torch import nn
from torch.nn.functional import layer_norm
from offsweep.algorithms.learner import Learner
from offsweep.algorithms.networks import act, apply_mlp, init_mlp, replace_params, value
from offsweep.algorithms.optim import descend, trainable
from offsweep.algorithms.stages import Algorithm

class Own(Algorithm):
    def stages(self):
        return self.stage("own", "own:build_learner")

class Noisy(nn.Sequential):
    def __init__(self, obs_dim, action_dim):
        super().__init__(nn.Linear(obs_dim, action_dim), nn.Dropout(), nn.Tanh())

def apply_by_hand(params, x):
    for weight, bias in zip(params[:-2:2], params[1:-2:2]):
        x = layer_norm(x @ weight + bias[..., None, :], bias.shape[-1:]).relu()
    return x @ params[-2] + params[-1][..., None, :]

def build_learner(task):
    state = trainable("actor", {actor}) | trainable("critic", task.new_critics())
    return Learner(state, task.data, [(1, update_critic), (7, update_actor)])

def update_critic(state, batch, noise, hyper):
    obs, action = batch["obs"], batch["action"]
    return descend(state, "critic", lambda critic: (({q}).square().mean(), {{}}), 1e-3)

def update_actor(state, batch, noise, hyper):
    obs = batch["obs"]
    loss = lambda actor: ((({action}) - batch["action"]).square().mean() + {penalty}, {{}})
    return descend(state, "actor", loss, 1e-3)
"""
DECLARED_PARTS = {
    "actor": "task.new_actor()",
    "action": "act(actor, obs)",
    "q": "value(critic, obs, action)",
    "penalty": "0",
}


def write_learner(settings=None, **parts):
    Path("own.py").write_text(LEARNER_SOURCE.format(**DECLARED_PARTS | parts))
    return tiny(algorithms={"bc": {}, "own": {"use": "own.py:Own", **(settings or {})}})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"action": "apply_by_hand(actor, obs).tanh()"},
            "trains `actor` .*not declared.*new_actor",
        ),
        ({"action": "apply_mlp(actor, obs).clamp(-1, 1)"}, "trains `actor` .*not declared"),
        ({"action": "act(actor, obs) + apply_by_hand(actor, obs) / 99"}, "trains `actor`"),
        (
            {"q": "apply_by_hand(critic, torch.cat([obs, action], -1))"},
            "trains `critic` .*not declared.*new_critics",
        ),
        (
            {"actor": "init_mlp(task.rng, [11, 8, 6])", "action": "act(actor, obs)[:, :3]"},
            r"returns the shape \(5, 6\).*Gaussian head",
        ),
        (
            {"action": "act([*actor], obs)", "settings": {"activation": "elu"}},
            "plain list.*replace_params",
        ),
        ({"actor": "task.new_actor(Noisy)"}, "module Noisy has hidden randomness"),
    ],
)
def test_an_invalid_learner_is_refused(parts, message, monkeypatch):
    monkeypatch.delitem(sys.modules, "own", raising=False)
    with pytest.raises(offsweep.InputError, match=f"own:build_learner: .*{message}"):
        run_in_process(write_learner(**parts))


@pytest.mark.parametrize(
    "parts",
    [
        {"penalty": "0.1 * sum(param.square().sum() for param in actor)"},
        {"q": "value([param[0] for param in critic], obs, action)"},
        {"action": "act(replace_params(actor, [*actor]), obs)", "settings": {"activation": "elu"}},
    ],
)
def test_weight_decay_and_derived_networks_are_accepted(parts, monkeypatch):
    monkeypatch.delitem(sys.modules, "own", raising=False)
    run_in_process(write_learner(**parts))
    assert [row.status for row in offsweep.status("store").rows] == ["done", "done"]


def test_the_command_exits_with_2_before_any_training():
    result = run_cli(
        "sweep", save_spec(write_learner(actor="task.new_actor(Noisy)")), "--out", "store"
    )
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "the module Noisy has hidden randomness" in result.stderr
    assert not Path("store").exists()
