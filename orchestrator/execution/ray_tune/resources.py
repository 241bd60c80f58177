"""Counts the CPUs and GPUs that a cluster has or can add, and selects the training device."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import ray
from ruamel.yaml import YAML

from offsweep.core.errors import InputError
from offsweep.execution.options import ExecutionOptions
from offsweep.planning.stage_node import StageNode

AUTOSCALER_CONFIG_PATH = "~/ray_bootstrap_config.yaml"  # `ray up` writes it on the head node
MIN_PARALLEL_COLLECTION_SECONDS = 15
NODE_JOIN_TIMEOUT_SECONDS = 30  # manually started nodes may still be joining


def get_current_resources() -> Counter[str]:
    """Return resource name → total count over the cluster's live nodes."""
    return Counter({name: int(count) for name, count in ray.cluster_resources().items()})


def count_collection_cpus(stage_nodes: Sequence[StageNode], options: ExecutionOptions) -> int:
    """Return the CPUs of each collection trial: an equal share, which any live machine can hold."""
    machine_cpus = [
        int(machine["Resources"]["CPU"])
        for machine in ray.nodes()
        if machine["Alive"] and machine["Resources"].get("CPU")
    ]
    total_cpus = min(sum(machine_cpus), options.cpus or sum(machine_cpus))
    collections = [node for node in stage_nodes if node.kind == "collect"]
    # A trial with another number of CPUs cannot reuse a Ray actor, and starting one takes seconds.
    if sum(node.estimated_seconds for node in collections) < MIN_PARALLEL_COLLECTION_SECONDS:
        return 1
    return max(1, min([total_cpus // len(collections), *machine_cpus]))


def get_autoscaler_resources() -> Counter[str]:
    """Return the total CPUs and GPUs of the autoscaler's node types, each at its `max_workers`.

    A node type that declares no CPU count is assumed to have one CPU.
    """
    total: Counter[str] = Counter()
    config_path = Path(AUTOSCALER_CONFIG_PATH).expanduser()
    if config_path.is_file():
        config = YAML(typ="safe").load(config_path)
        for node_type in config.get("available_node_types", {}).values():
            worker_count = min(node_type.get("max_workers", 0), config.get("max_workers", 0))
            resources = {"CPU": 1} | node_type.get("resources", {})
            for name in ("CPU", "GPU"):
                total[name] += worker_count * int(resources.get(name, 0))
    return total


def should_use_gpu(
    options: ExecutionOptions, stage_nodes: Sequence[StageNode], autoscaler_resources: Counter[str]
) -> bool:
    """Return whether to train on GPUs. Raise `InputError` if a required resource is unavailable."""
    uses_tf32 = any(node.settings.get("precision") == "tf32" for node in stage_nodes)
    if uses_tf32 and options.device == "cpu":
        raise InputError("precision is tf32, which requires a GPU, but device is cpu")
    requires_gpu = uses_tf32 or options.device == "gpu"
    # KubeRay writes no AUTOSCALER_CONFIG_PATH, so assume that its autoscaler can add any resource.
    is_on_kubernetes = options.address and "KUBERNETES_SERVICE_HOST" in os.environ
    if not is_on_kubernetes:
        required = ["CPU", "GPU"] if requires_gpu else ["CPU"]
        _wait_for_resources(required, autoscaler_resources, options, uses_tf32)
    if requires_gpu:
        return True
    if options.device == "cpu" or not (get_current_resources() + autoscaler_resources)["GPU"]:
        return False
    if options.address:
        return True
    import torch

    return torch.cuda.is_available()  # a machine with a GPU may have a CPU-only torch build


def _wait_for_resources(
    required: Sequence[str],
    autoscaler_resources: Counter[str],
    options: ExecutionOptions,
    uses_tf32: bool,
) -> None:
    """Wait until the cluster has or can add each `required` resource, or raise `InputError`.

    `uses_tf32` affects only the error message.
    """
    deadline = time.monotonic() + (NODE_JOIN_TIMEOUT_SECONDS if options.address else 0)
    while True:
        available = get_current_resources() + autoscaler_resources
        missing = [name for name in required if not available[name]]
        if not missing:
            return
        if time.monotonic() >= deadline:
            break
        time.sleep(1)
    explanation = ", which precision tf32 requires" if uses_tf32 and missing[0] == "GPU" else ""
    if not options.address:
        raise InputError(f"this machine has no {missing[0]}{explanation}")
    raise InputError(
        f"no node of the cluster has a {missing[0]}{explanation}, and the autoscaler cannot add "
        "one; check the node types' resources and max_workers"
    )
