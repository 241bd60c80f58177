"""Collecting datasets with behaviour policies, and training such a policy with online TD3.

Here, an "agent" is a behaviour policy saved as a Stable-Baselines3 zip file.
"""

import base64
import hashlib
import io
import json
import os
import pickle
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import nn
from typer.testing import CliRunner

import offsweep
from offsweep import InputError, RunError
from offsweep.cli.data import app
from offsweep.data.collection import online_td3
from offsweep.data.collection.policy_loader import (
    list_builtin_policies,
    load_policy,
    read_policy_metadata,
)
from offsweep.simulation.environment import Environment
from offsweep.simulation.simulator import Simulator
from tests.orchestrator.data.test_bad_files import PickleSentinel
from tests.support import require_shared_file, run_cli


def save_agent(weights, path="agent.zip", fields=None, **policy_kwargs):
    """Write an agent, and return its path. `fields` are added to the zip's `data` JSON."""
    buffer = io.BytesIO()
    torch.save(weights, buffer)
    with zipfile.ZipFile(path, "w") as archive:
        # "gASV" is a placeholder: the first bytes of a pickle, in base64.
        data = {"policy_kwargs": {":serialized:": "gASV", **policy_kwargs}, **(fields or {})}
        archive.writestr("data", json.dumps(data))
        archive.writestr("policy.pth", buffer.getvalue())
    return path


def make_agent(kind):
    """Return a Stable-Baselines3 state dict, and a function that computes its actions in [−1, 1].

    `kind` is "td3", "sac", or "gsde" (SAC with generalised state-dependent exploration).
    """
    torch.manual_seed(0)
    trunk = [nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU()]
    head = nn.Linear(8, 1)
    actor = nn.Module()
    head.weight.data *= 30  # so that some actions saturate the tanh
    if kind == "td3":
        actor.mu = network = nn.Sequential(*trunk, head, nn.Tanh())
    else:
        actor.latent_pi = nn.Sequential(*trunk)
        actor.mu = nn.Sequential(head, nn.Hardtanh(-2, 2)) if kind == "gsde" else head
        actor.log_std = nn.Parameter(torch.zeros(8, 1)) if kind == "gsde" else nn.Linear(8, 1)
        network = nn.Sequential(actor.latent_pi, actor.mu, nn.Tanh())

    def compute_actions(obs):
        return network(torch.from_numpy(obs)).detach().numpy()

    return actor.state_dict(prefix="actor."), compute_actions


def save_sac_agent(path="agent.zip", **options):
    weights, _ = make_agent("sac")
    return save_agent(weights, path, **options)


def assert_nothing_was_unpickled_or_written():
    assert not list(Path().glob("*unpickled*"))  # the file that a PickleSentinel creates
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize("kind", ["sac", "gsde", "td3"])
def test_an_agents_deterministic_action_is_scaled_to_the_bounds(kind):
    weights, compute_actions = make_agent(kind)
    dataset = offsweep.data.collect("Pendulum-v1", save_agent(weights), steps=450, out="out.hdf5")
    # Pendulum's action bounds are [−2, 2].
    np.testing.assert_allclose(
        dataset.actions, 2 * compute_actions(dataset.observations), atol=1e-5
    )
    assert abs(dataset.actions).max() > 1.9


def test_collected_file_has_d4rl_layout_and_the_requested_step_count():
    result = run_cli(
        "data",
        "collect",
        "--env",
        "Hopper-v4",
        "--policy",
        "hopper-medium",
        "--steps",
        1500,
        "--out",
        "a/b.hdf5",
    )
    assert result.returncode == 0
    with h5py.File("a/b.hdf5") as file:
        arrays = {key: file[key][()] for key in file}
    assert set(arrays) == {
        "observations",
        "next_observations",
        "actions",
        "rewards",
        "terminals",
        "timeouts",
    }
    ends = arrays["terminals"] | arrays["timeouts"]
    is_continuous = (arrays["next_observations"][:-1] == arrays["observations"][1:]).all(axis=1)
    assert np.array_equal(is_continuous, ~ends[:-1])

    summary = json.loads(run_cli("data", "info", "a/b.hdf5", "--json").stdout)
    # The last episode is cut off at step 1500: it is the one timeout, and mean_return omits it.
    finished_row_count = np.flatnonzero(ends)[-2] + 1
    assert (summary["transitions"], summary["episodes"], summary["timeouts"]) == (
        1500,
        ends.sum(),
        1,
    )
    assert summary["mean_return"] == pytest.approx(
        arrays["rewards"][:finished_row_count].sum() / summary["terminals"]
    )
    assert "no environment" in summary["notes"][0]
    det_dataset = offsweep.data.load({"ref": "det:hopper-medium", "transitions": 1500})
    assert summary["content_hash"] == det_dataset.content_hash()


def test_seeds_give_distinct_episodes_and_existing_file_is_not_overwritten():
    zip_path = save_sac_agent()
    datasets = [
        offsweep.data.collect("Pendulum-v1", zip_path, 1000, f"{seed}.h5", seed=seed)
        for seed in (0, 1)
    ]
    # Each dataset has 5 episodes of 200 steps.
    initial_observations = [dataset.observations[::200, 0] for dataset in datasets]
    assert len(np.unique(initial_observations)) == 10
    with pytest.raises(InputError, match="already exists"):
        offsweep.data.collect("Pendulum-v1", zip_path, 10, "0.h5")


def test_noise_is_gaussian_and_its_log_probabilities_are_recorded():
    weights, compute_actions = make_agent("gsde")
    offsweep.data.collect("Pendulum-v1", save_agent(weights), 4000, "noisy.hdf5", noise=0.2)
    dataset = offsweep.data.load("noisy.hdf5")
    # Pendulum's bounds, [−2, 2], scale the action and the noise by 2.
    distribution = norm(2 * compute_actions(dataset.observations)[:, 0], 2 * 0.2)
    actions = dataset.actions[:, 0]
    # A clipped action has the probability mass of the tail beyond its bound.
    expected = np.select(
        [actions == -2, actions == 2],
        [distribution.logcdf(-2), distribution.logsf(2)],
        distribution.logpdf(actions),
    )
    np.testing.assert_allclose(dataset.log_probs, expected, atol=1e-3)
    expected_clipped_fraction = (distribution.cdf(-2) + distribution.sf(2)).mean()
    assert (abs(actions) == 2).mean() == pytest.approx(expected_clipped_fraction, abs=0.03)


@pytest.mark.parametrize(
    ("make_policy", "message"),
    [
        (
            lambda: save_agent({"actor.mu.weight": PickleSentinel()}),
            "pickled objects other than tensors",
        ),
        (
            lambda: save_agent({"action_net.weight": torch.ones(1, 3)}),
            "not a SAC, TQC or TD3 agent",
        ),
        (lambda: save_sac_agent(activation_fn="<class 'Tanh'>"), "only ReLU"),
        (lambda: save_agent({}, "agent.pt"), "neither an offsweep policy nor"),
        (
            lambda: "hopper-medium",
            "observation size 11 and action size 3, but Pendulum-v1 has 3 and 1",
        ),
        (lambda: "hoper-medium", "did you mean hopper-medium"),
    ],
)
def test_an_unusable_policy_is_rejected(make_policy, message):
    with pytest.raises(InputError, match=message):
        offsweep.data.collect("Pendulum-v1", make_policy(), 10, "out.hdf5")
    assert_nothing_was_unpickled_or_written()


def write_run_directory(*filenames):
    """Write run/agent.zip, and a pickle that must not be loaded under each of `filenames`."""
    for filename in filenames:
        path = Path("run", filename)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(PickleSentinel()))
    return save_sac_agent("run/agent.zip")


@pytest.mark.parametrize(
    "filename",
    [
        "vecnormalize.pkl",
        "vec_normalize.pkl",
        "Pendulum-v1/vecnormalize.pkl",
        "Pendulum-v1/obs_rms.pkl",
        "rl_model_vecnormalize_1000_steps.pkl",
    ],
)
def test_an_agent_with_normalisation_statistics_is_rejected(filename):
    Path("links").mkdir()
    zip_path = Path(write_run_directory(filename)).absolute()
    Path("links/agent.zip").symlink_to(zip_path)
    for path in "run/agent.zip", "links/agent.zip":
        with pytest.raises(InputError, match=f"{filename} shows .* VecNormalize"):
            offsweep.data.collect("Pendulum-v1", path, 10, "out.hdf5")
    assert_nothing_was_unpickled_or_written()


def test_another_agents_statistics_and_other_pickles_are_ignored():
    path = write_run_directory("other/agent.zip", "other/vecnormalize.pkl", "replay_buffer.pkl")
    assert len(offsweep.data.collect("Pendulum-v1", path, 10, "out.hdf5")) == 10


def test_a_zip_whose_last_observation_was_normalised_is_rejected():
    def save_with_dtypes(agent_dtype, environment_dtype):
        fields = {}
        for key, dtype in ("_last_obs", agent_dtype), ("_last_original_obs", environment_dtype):
            serialised = pickle.dumps([PickleSentinel(), np.zeros((1, 3), dtype)])
            fields[key] = {":serialized:": base64.b64encode(serialised).decode()}
        return save_sac_agent(fields=fields)

    for dtype in "f4", "f8":
        offsweep.data.collect("Pendulum-v1", save_with_dtypes(dtype, dtype), 10, f"{dtype}.h5")
    with pytest.raises(InputError, match="trained under VecNormalize"):
        offsweep.data.collect("Pendulum-v1", save_with_dtypes("f4", "f8"), 10, "out.hdf5")
    assert not list(Path().glob("*unpickled*"))


@pytest.mark.parametrize(
    "command",
    [
        ["collect", "--policy", "hopper-medium", "--steps", "9", "--out", "out.h5"],
        ["train-policy", "--steps", "1", "--out", "policy"],
        ["info", "dataset.h5"],
        ["check", "dataset.h5"],
    ],
)
def test_every_command_accepts_the_options_suggested_for_a_mujoco_py_id(command, small_td3):
    offsweep.data.collect("Hopper-v4", "hopper-medium", 9, "dataset.h5")
    # Hopper-v3 needs mujoco-py, so the error suggests the equivalent options for Hopper-v4.
    error = CliRunner().invoke(app, [*command, "--env", "Hopper-v3"]).exception
    assert isinstance(error, InputError)
    options = re.search(r"--env Hopper-v4 --physics d4rl", str(error))[0].split()
    with mock.patch(
        "offsweep.simulation.d4rl_physics.apply_legacy_capsule_inertia"
    ) as apply_legacy_inertia:
        assert CliRunner().invoke(app, [*command, *options]).exit_code == 0
    apply_legacy_inertia.assert_called()


class FakeHubHandler(BaseHTTPRequestHandler):
    """Serves the three Hugging Face Hub requests that downloading one file needs."""

    def do_HEAD(self, commit="0" * 40):
        files = self.server.files
        tree = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in files]
        body = (
            json.dumps(tree).encode()
            if "/tree/" in self.path
            else files.get(self.path.split("/")[-1])
        )
        self.send_response(404 if body is None else 200)
        body = body or b""
        for name, value in (
            ("X-Repo-Commit", commit),
            ("ETag", hashlib.md5(body).hexdigest()),
            ("Content-Length", len(body)),
        ):
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.mark.parametrize(
    ("extra_filename", "exit_code"),
    [("train_eval_metrics.zip", 0), ("vec_normalize.pkl", 2), ("a/VecNormalize.pkl", 2)],
)
def test_hub_agent_is_downloaded_unless_it_has_normalisation_statistics(extra_filename, exit_code):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.files = {"sac.zip": Path(save_sac_agent()).read_bytes(), extra_filename: b"x"}
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        env_vars = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env_vars |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": "hf",
        }
        env_vars |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        result = run_cli(
            "data",
            "collect",
            "--env",
            "Pendulum-v1",
            "--policy",
            "hf:me/sac",
            "--steps",
            9,
            "--out",
            "o.h5",
            env=env_vars,
        )
        server.shutdown()
    assert (result.returncode, Path("o.h5").exists()) == (exit_code, not exit_code), result.stderr


@pytest.mark.parametrize(
    ("name", "physics", "expected_mean", "return_std"),
    [
        ("sac-Hopper", "current", 1159, 317),
        ("tqc-Hopper", "current", 3274, 534),
        ("sac-Walker2d", "current", 3759, 336),
        ("tqc-Walker2d", "current", 4009, 654),
        ("sac-HalfCheetah", "current", 9424, 99),
        ("tqc-HalfCheetah", "current", 11922, 996),
        ("tqc-Hopper", "d4rl", 3750, 50),
    ],
)
def test_published_agents_achieve_their_mean_returns(name, physics, expected_mean, return_std):
    environment = Environment(f"{name.partition('-')[2]}-v4", physics=physics)
    policy = load_policy(str(require_shared_file(f"policies/{name}-v3.zip")), environment)
    returns = Simulator(environment).compute_returns(policy, 0, 20)
    standard_error = return_std / np.sqrt(len(returns))
    assert np.mean(returns) == pytest.approx(expected_mean, abs=3.5 * standard_error)


@pytest.mark.parametrize("task", ["hopper", "walker2d", "halfcheetah"])
@pytest.mark.parametrize("level", ["medium", "expert"])
def test_builtin_policy_scores_within_the_range_of_its_level(task, level):
    name = f"{task}-{level}"
    metadata = read_policy_metadata(list_builtin_policies()[name])
    environment = Environment(metadata["env"])
    policy = load_policy(name, environment)
    returns = Simulator(environment).compute_returns(policy, 0, 30)
    min_expert_score = 75 if task == "halfcheetah" else 85
    low, high = (30, 50) if level == "medium" else (min_expert_score, np.inf)
    assert low <= environment.reference_returns.compute_score(np.mean(returns)) <= high


@pytest.fixture
def small_td3(monkeypatch):
    monkeypatch.setattr(online_td3, "WARMUP_ENV_STEPS", 400)
    monkeypatch.setattr(online_td3, "ENV_STEPS_PER_EVALUATION", 400)
    monkeypatch.setattr(online_td3, "SCREENING_EPISODE_COUNT", 1)
    monkeypatch.setattr(online_td3, "CONFIRMATION_EPISODE_COUNT", 10)
    monkeypatch.setattr(
        online_td3,
        "TD3_SETTINGS",
        online_td3.TD3_SETTINGS | {"hidden": (64, 64), "batch_size": 128},
    )


def test_resumed_online_training_is_bitwise_identical(small_td3):
    def interrupt_at_step_800(evaluation):
        if evaluation.steps == 800:
            raise KeyboardInterrupt

    options = {"steps": 1200, "compile": False}
    online_td3.train_policy("Pendulum-v1", "uninterrupted", **options)
    with pytest.raises(KeyboardInterrupt):
        online_td3.train_policy(
            "Pendulum-v1", "resumed", on_evaluation=interrupt_at_step_800, **options
        )
    evaluations = []
    online_td3.train_policy("Pendulum-v1", "resumed", on_evaluation=evaluations.append, **options)
    assert evaluations[0].steps == 800
    assert Path("resumed").read_bytes() == Path("uninterrupted").read_bytes()
    with pytest.raises(InputError, match="with seed 0"):
        online_td3.train_policy("Pendulum-v1", "uninterrupted", seed=1)


def test_checkpoint_with_different_physics_is_rejected(small_td3):
    online_td3.train_policy("Hopper-v4", "policy", steps=1, physics="d4rl", compile=False)
    with pytest.raises(InputError, match="in d4rl physics"):
        online_td3.train_policy("Hopper-v4", "policy", steps=1, compile=False)


@pytest.mark.slow
def test_online_training_solves_pendulum(small_td3):
    evaluation = online_td3.train_policy("Pendulum-v1", "policy", steps=30_000, compile=False)
    assert evaluation.mean_return > -400  # a random policy's return is about −1,200


def test_no_policy_is_written_if_the_score_range_is_not_reached(small_td3):
    with pytest.raises(RunError, match="not reached"):
        online_td3.train_policy("Hopper-v4", "policy", steps=100, score=(90, 100), compile=False)
    assert not Path("policy").exists()
