"""`export`: an exported policy's actions and metadata, and the runs that cannot be exported."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

import offsweep
from examples.pendulum.record import record_episodes
from offsweep import InputError
from offsweep.algorithms import networks
from offsweep.algorithms.trainer import unflatten_state
from offsweep.policy import Policy
from tests import glide
from tests.support import read_committed_files, run_cli, run_in_process, tiny

OBSERVATION_COLUMNS = ["speed", "cos", "sin"]


def run_with_onnxruntime(path, observations):
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map["offsweep"]
    return session.run(["action"], {"observation": observations})[0], metadata


def run_with_torch(path, observations):
    extra_files = {"offsweep.json": ""}
    program = torch.export.load(path, extra_files=extra_files)
    actions = program.module()(torch.from_numpy(observations))
    return actions.detach().numpy(), extra_files["offsweep.json"]


def run_with_numpy(path, observations):
    policy = Policy.from_bytes(Path(path).read_bytes())
    with safetensors.safe_open(path, "np") as file:
        return policy(observations), file.metadata()["offsweep"]


@pytest.mark.parametrize(
    ("out", "run_policy"),
    [
        ("p.onnx", run_with_onnxruntime),
        ("p.pt2", run_with_torch),
        ("p.safetensors", run_with_numpy),
    ],
)
def test_an_exported_policy_matches_the_trained_actor_on_raw_observations(out, run_policy):
    # `speed` is far from standardised, so a policy that omitted the normaliser would not match.
    transitions = record_episodes(3).assign(speed=lambda rows: 300 + 40 * rows["speed"])
    columns = {"observation": OBSERVATION_COLUMNS, "action": "torque", "episode": "trial"}
    entry = {"data": transitions, "columns": columns, "action_bounds": [-2, 3]}
    store, plan = run_in_process(
        tiny(datasets=[entry], steps=200, hidden=[256, 256], algorithms={"phased": {}})
    )
    [run] = plan.manifest.runs
    result = run_cli("export", "store", run.id[:5], "--out", out)
    assert (result.returncode, result.stderr) == (0, "")

    observations = offsweep.data.load(entry).observations
    float64_observations = observations.astype(np.float64)
    mean, std = float64_observations.mean(0), float64_observations.std(0)
    std_epsilon = 1e-3  # the setting's default
    normalized = torch.tensor(
        (float64_observations - mean) / (std + std_epsilon), dtype=torch.float32
    )
    weights_file = read_committed_files(store)[run.policy]["weights.safetensors"]
    weights = unflatten_state(safetensors.torch.load(weights_file))
    # 0.5 and 2.5 are the centre and the half-width of the action bounds.
    expected = 0.5 + 2.5 * networks.act(weights["actor"], normalized).numpy()
    # The batch size is dynamic: check all rows, then a batch of one.
    for row_slice in slice(None), slice(1):
        actions, metadata_json = run_policy(out, observations[row_slice])
        np.testing.assert_allclose(actions, expected[row_slice], atol=1e-5, rtol=0)
    metadata = json.loads(metadata_json)
    assert metadata["observation_columns"] == OBSERVATION_COLUMNS
    assert metadata["action_high"] == [3]
    assert b"api/export.py" not in Path(out).read_bytes()  # no stack trace with local paths


def test_export_rejects_an_unusable_run_an_ambiguous_id_and_an_unknown_extension():
    spec = tiny(algorithms={"phased": {"critic_lr": 1e30}, "td3_bc": {}})
    _, plan = run_in_process(spec, stop_before=lambda node: node.name == "td3_bc")
    diverged_id, unfinished_id = (run.id for run in plan.manifest.runs)
    for run_id, out, message in [
        (diverged_id, "p.onnx", "diverged"),
        (unfinished_id, "p.onnx", "has no policy yet"),
        ("zzz", "p.onnx", "has no run zzz"),
        ("", "p.onnx", "2 runs have ids that start"),
        (unfinished_id, "p.pkl", r"unsupported extension; use one of \.onnx"),
    ]:
        with pytest.raises(InputError, match=message):
            offsweep.export("store", run_id, out)
    assert not list(Path().glob("*p.*"))  # no output file, and no temporary file


def run_guarded_onnx(path, observations):
    session = onnxruntime.InferenceSession(path)
    return session.run(["action", "out_of_range"], {"observation": observations})


def run_guarded_torch(path, observations):
    outputs = torch.export.load(path).module()(torch.from_numpy(observations))
    return [output.detach().numpy() for output in outputs]


def run_guarded_numpy(path, observations):
    policy = Policy.from_bytes(Path(path).read_bytes())
    with np.errstate(invalid="ignore"):
        return policy(observations), policy.is_out_of_range(observations)


@pytest.mark.parametrize(
    ("out", "run_policy"),
    [
        ("p.onnx", run_guarded_onnx),
        ("p.pt2", run_guarded_torch),
        ("p.safetensors", run_guarded_numpy),
    ],
)
def test_guards_limit_the_deviation_from_bc_and_flag_unseen_observations(out, run_policy):
    data = glide.collect_dataset(20)
    # The policies differ in their normaliser and architecture too.
    algorithms = {"bc": {}, "td3_bc": {"actor_lr": 0.01, "normalise": False, "activation": "elu"}}
    entry = {"data": data, "action_bounds": [-2, 3]}
    _, plan = run_in_process(tiny(datasets=[entry], algorithms=algorithms))
    observations = data["obs"].astype(np.float32)
    for run in plan.manifest.runs:
        offsweep.export("store", run.id, f"{run.algorithm}.safetensors")
    (bc_actions, _), (free_actions, _) = (
        run_with_numpy(f"{name}.safetensors", observations) for name in algorithms
    )
    limits = np.median(abs(free_actions - bc_actions), axis=0)  # so half of the actions are clipped
    metadata = offsweep.export(
        "store", run.id, out, max_deviation=limits.tolist(), range_output=True
    )
    actions, flags = run_policy(out, observations)
    expected = free_actions.clip(bc_actions - limits, bc_actions + limits)
    np.testing.assert_allclose(actions, expected, atol=1e-5, rtol=0)
    assert not flags.any()
    unseen = np.float32([[0, 0], [0, 9], [-9, 0], [np.nan, 0], [0, np.inf]])
    assert run_policy(out, unseen)[1].tolist() == [False, True, True, True, True]
    assert "has not been evaluated" in metadata["warnings"][0]


def test_export_warns_of_a_low_return_and_rejects_an_unusable_deviation_limit():
    _, plan = run_in_process(tiny(algorithms={"td3_bc": {}}))
    run_id = plan.manifest.runs[0].id
    for max_deviation, message in [
        (0.1, "needs a BC policy"),
        ([0.1, 0.2], "has 2 values, but the action has 3"),
        (-1, "max_deviation"),
        (float("nan"), "max_deviation"),
    ]:
        with pytest.raises(InputError, match=message):
            offsweep.export("store", run_id, "p.onnx", max_deviation=max_deviation)
    result = run_cli("export", "store", run_id, "--out", "p.safetensors")
    assert "Warning: Its return in the simulator" in result.stdout
