"""Writing a policy as ONNX, as a `torch.export` program, or as safetensors."""

import json
import logging
import warnings
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from offsweep.algorithms.networks import Network, act, get_architecture
from offsweep.core.errors import InputError
from offsweep.core.observations import get_padding_action
from offsweep.policy import Array, Policy

RANGE_OUTPUT = "out_of_range"
HISTORY_OUTPUT = "next_history"

ExportMetadata = dict[str, Any]


def list_input_names(policy: Policy) -> list[str]:
    observation_names = [field.name for field in policy.observation_layout] or ["observation"]
    return observation_names + ["history", "is_first"] * (policy.history > 1)


def list_output_names(policy: Policy, has_range_output: bool) -> list[str]:
    return ["action"] + [RANGE_OUTPUT] * has_range_output + [HISTORY_OUTPUT] * (policy.history > 1)


class _ActorModule(nn.Module):
    """Maps raw observations (batch_size, obs_dim) to actions in [−1, 1]."""

    obs_mean: Tensor
    obs_scale: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.actor = nn.ParameterList(policy.network).requires_grad_(False)
        self._architecture = get_architecture(policy.network)
        _register_buffers(
            self, obs_mean=policy.normalizer.obs_mean, obs_scale=policy.normalizer.obs_scale
        )

    def forward(self, observation: Tensor) -> Tensor:
        normalized_observation = (observation - self.obs_mean) / self.obs_scale
        return act(Network(self.actor, self._architecture), normalized_observation)


class _PolicyModule(nn.Module):
    """One step of `Policy.start_episode`, with the outputs of `list_output_names`.

    With a history, the caller holds the state: `history` is the previous step's `next_history`, and
    is ignored in the rows where `is_first` is true.
    """

    action_low: Tensor
    action_high: Tensor
    obs_low: Tensor
    obs_high: Tensor
    max_deviation: Tensor

    def __init__(self, policy: Policy, has_range_output: bool) -> None:
        super().__init__()
        assert policy.obs_range
        self._has_range_output = has_range_output
        self._layout = policy.observation_layout
        self._past_step_count = policy.history - 1
        self.actor = _ActorModule(policy)
        self.bc_actor = None
        _register_buffers(
            self,
            action_low=policy.normalizer.action_low,
            action_high=policy.normalizer.action_high,
            obs_low=policy.obs_range[0],
            obs_high=policy.obs_range[1],
        )
        if limit := policy.deviation_limit:
            self.bc_actor = _ActorModule(limit.bc_policy)
            _register_buffers(self, max_deviation=limit.max_deviation)

    def forward(
        self, observation: Any, history: Tensor | None = None, is_first: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        if self._layout:
            fields = [
                field.select_value(observation).reshape(-1, field.size) for field in self._layout
            ]
            observation = torch.cat(fields, dim=1)
        inputs = observation
        if history is not None and is_first is not None:
            padding = get_padding_action(self.action_low, self.action_high)
            first_step = torch.cat([observation, padding.expand(observation.shape[0], -1)], dim=1)
            history = first_step.repeat(1, self._past_step_count).where(is_first[:, None], history)
            inputs = torch.cat([history, observation], dim=1)

        action = self._compute_action(inputs)
        outputs = [action]
        if self._has_range_output:
            # Both comparisons are false for NaN.
            outputs.append(~((self.obs_low <= inputs) & (inputs <= self.obs_high)).all(-1))
        if history is not None:
            outputs.append(torch.cat([inputs, action], dim=1)[:, -history.shape[1] :])
        return tuple(outputs) if len(outputs) > 1 else action

    def _compute_action(self, inputs: Tensor) -> Tensor:
        normalized_action = self.actor(inputs)
        if self.bc_actor:
            bc_action = self.bc_actor(inputs)
            normalized_action = normalized_action.maximum(bc_action - self.max_deviation)
            normalized_action = normalized_action.minimum(bc_action + self.max_deviation)
        low, high = self.action_low, self.action_high
        action: Tensor = (high + low) / 2 + (high - low) / 2 * normalized_action
        return action.maximum(low).minimum(high)


def _register_buffers(module: nn.Module, **arrays: Array) -> None:
    for name, array in arrays.items():
        module.register_buffer(name, torch.tensor(array))


def _create_example_inputs(policy: Policy) -> tuple[Any, ...]:
    batch_size = 2  # torch.export would make a batch size of 1 a constant
    fields: dict[str, Any] = {}
    for field in policy.observation_layout:
        *outer_keys, key = field.keys
        parent = reduce(lambda mapping, name: mapping.setdefault(name, {}), outer_keys, fields)
        parent[key] = torch.zeros(batch_size, *field.shape)
    observation = fields or torch.zeros(batch_size, policy.step_obs_dim)
    if policy.history == 1:
        return (observation,)
    history = torch.zeros(batch_size, policy.obs_dim - policy.step_obs_dim)
    return observation, history, torch.ones(batch_size, dtype=torch.bool)


def _trace_policy(policy: Policy, metadata: ExportMetadata) -> torch.export.ExportedProgram:
    module = _PolicyModule(policy, RANGE_OUTPUT in metadata["outputs"]).eval()
    example_inputs, batch_dim = _create_example_inputs(policy), torch.export.Dim("batch")
    dynamic_shapes = tree_map(lambda _: {0: batch_dim}, example_inputs)
    program = torch.export.export(module, example_inputs, dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would write this machine's paths into the file
    return program


def _write_pt2(policy: Policy, metadata: ExportMetadata, path: Path) -> None:
    program = _trace_policy(policy, metadata)
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={"offsweep.json": json.dumps(metadata)})


def _write_onnx(policy: Policy, metadata: ExportMetadata, path: Path) -> None:
    # The exporter warns about optional libraries that offsweep does not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = _trace_policy(policy, metadata)
        try:
            onnx_program = torch.onnx.export(
                program,
                output_names=metadata["outputs"],
                input_names=list_input_names(policy),
                dynamic_shapes=tree_map(lambda _: {0: "batch"}, _create_example_inputs(policy)),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            root_cause: BaseException = error
            while root_cause.__cause__:
                root_cause = root_cause.__cause__
            raise InputError(
                f"the policy's network cannot be converted to ONNX: {root_cause}; export it as "
                ".pt2 or .safetensors"
            ) from None
    assert onnx_program
    onnx_program.model.metadata_props["offsweep"] = json.dumps(metadata)
    path.write_bytes(onnx_program.model_proto.SerializeToString())


def _write_safetensors(policy: Policy, metadata: ExportMetadata, path: Path) -> None:
    path.write_bytes(policy.to_bytes(metadata))


WRITERS_BY_EXTENSION: dict[str, Callable[[Policy, ExportMetadata, Path], None]] = {
    ".onnx": _write_onnx,
    ".pt2": _write_pt2,
    ".safetensors": _write_safetensors,
}
