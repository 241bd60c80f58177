"""Converting a spec to runs, and to the graph of stages that the runs share."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

from offsweep.algorithms.errors import DefinitionError
from offsweep.algorithms.stages import Stage
from offsweep.algorithms.step_schedule import STOP_STEP
from offsweep.core.errors import InputError, prefix_errors
from offsweep.core.import_paths import ImportDirectories, use_import_directories
from offsweep.planning.auto_precision import resolve_auto_precision
from offsweep.planning.code_versions import CodeResolver
from offsweep.planning.continuation import add_continuation_key
from offsweep.planning.cost_estimates import SECONDS_PER_EPISODE, estimate_training_seconds
from offsweep.planning.dataset_nodes import PlannedDataset, plan_dataset
from offsweep.planning.memory_limit import check_stage_memory
from offsweep.planning.module_index import DataFile
from offsweep.planning.stage_ids import EVALUATION
from offsweep.planning.stage_node import CodeVersion, StageNode, TrainingDetails, hash_json
from offsweep.spec import loader, schema
from offsweep.spec.grid import Configuration, Truncation
from offsweep.spec.schema import Spec
from offsweep.storage.manifest import Manifest, Run, SearchRecord, SeedRole, abbreviate_labels
from offsweep.storage.store import Store


@dataclass(frozen=True)
class ClusterInputs:
    """What a cluster needs from the user's machine to execute any run of a spec."""

    dataset_nodes: Sequence[StageNode]
    import_paths: Sequence[str]
    """The import paths of the algorithms, learners and environments."""
    environment_files: Sequence[str]
    """The files that are arguments of an environment."""
    data_files: Sequence[DataFile]
    """The files that the user's code names, or has read in an earlier run."""


@dataclass(frozen=True)
class Plan:
    nodes: Mapping[str, StageNode]
    """Stage key → stage, with parents before their children."""
    manifest: Manifest
    checkpoint_seconds: float
    """The interval between checkpoints."""
    inputs: ClusterInputs
    import_directories: ImportDirectories = field(default_factory=ImportDirectories)
    """The directories to put on `sys.path` while the plan is executed or uploaded to a cluster."""

    def prepare_for_job(self, import_paths: Sequence[str]) -> Self:
        """Return the plan for a Ray job, whose working directory will hold `import_paths`.

        The dataset sources and import directories are dropped, since they refer to this machine.
        """
        nodes = {key: node.without_source() for key, node in self.nodes.items()}
        dataset_nodes = [node.without_source() for node in self.inputs.dataset_nodes]
        inputs = ClusterInputs(
            dataset_nodes, import_paths, self.inputs.environment_files, self.inputs.data_files
        )
        return replace(self, nodes=nodes, inputs=inputs, import_directories=ImportDirectories())


def make_plan(
    spec: loader.SpecLike,
    overrides: Mapping[str, Any] | None = None,
    name: str | None = None,
    store: Store | None = None,
    device: str = "auto",
    is_on_cluster: bool = False,
) -> Plan:
    """Read and validate `spec`, and plan all its runs. Raises InputError if it is invalid.

    `name` is the sweep's name. Pass `store` if the plan will be executed: stage keys depend on its
    record of the files that user code has read. The other arguments resolve `precision: auto`.
    """
    raw_spec = loader.read_spec(spec, overrides or {})
    with prefix_errors(raw_spec.origin):
        validated_spec = resolve_auto_precision(
            schema.validate_spec(raw_spec), store, name or raw_spec.name, device, is_on_cluster
        )
        planner = Planner(validated_spec, store, name)
        planner.add_runs(validated_spec.configurations, validated_spec.seeds)
        return planner.build_plan()


class Planner:
    """Accumulates runs on a spec's datasets, and the stages that they need."""

    def __init__(
        self,
        spec: Spec,
        store: Store | None,
        name: str | None = None,
        datasets: Sequence[PlannedDataset] = (),
    ) -> None:
        """Pass an earlier planner's `datasets` where the data cannot be read, as in a Ray job."""
        self._spec = spec
        self._name = name or spec.raw_spec.name
        self._resolver = CodeResolver(store)
        self._nodes: dict[str, StageNode] = {}
        self._runs: dict[tuple[str, str, int], Run] = {}  # by label, dataset name and seed
        self._caveats: dict[str, set[str]] = defaultdict(set)  # caveat → labels
        self.datasets = datasets or self._plan_datasets()
        _check_distinct_datasets(self.datasets)

    def add_runs(
        self,
        configurations: Sequence[Configuration],
        seeds: Sequence[int],
        role: SeedRole = "sweep",
    ) -> None:
        """Add a run for each configuration, each of its datasets, and each seed."""
        with use_import_directories(self._spec.import_directories):
            for configuration, dataset in product(configurations, self.datasets):
                if algorithm := configuration.algorithms_by_dataset.get(dataset.name):
                    for caveat in algorithm.get_caveats():
                        self._caveats[caveat].add(configuration.label)
                    for seed in seeds:
                        run = self._plan_run(configuration, dataset, seed, role)
                        self._runs[run.algorithm, run.dataset, seed] = run

    def build_plan(self, search: SearchRecord | None = None) -> Plan:
        """Return the plan of the runs that have been added so far."""
        spec = self._spec
        manifest = Manifest(
            name=self._name,
            spec=loader.convert_to_json(spec.raw_spec.content),
            datasets=[dataset.record for dataset in self.datasets],
            runs=list(self._runs.values()),
            caveats=sorted(self._caveats),
            caveat_algorithms={
                caveat: abbreviate_labels(labels, self._runs.values())
                for caveat, labels in sorted(self._caveats.items())
            },
            display_names=spec.display_names,
            search=search,
            auto_precision=spec.auto_precision,
        )
        with use_import_directories(spec.import_directories):
            inputs = self._collect_inputs()
        nodes = dict(self._nodes)
        return Plan(nodes, manifest, spec.checkpoint_seconds, inputs, spec.import_directories)

    def _plan_datasets(self) -> list[PlannedDataset]:
        spec = self._spec
        used_names = {
            name
            for configuration in spec.configurations
            for name in configuration.algorithms_by_dataset
        }
        used_entries = [entry for entry in spec.datasets if entry.name in used_names]
        with use_import_directories(spec.import_directories):
            return [plan_dataset(entry, self._resolver) for entry in used_entries]

    def _collect_inputs(self) -> ClusterInputs:
        import_paths: set[str] = set()
        for configuration in self._spec.configurations:
            for algorithm in configuration.algorithms_by_dataset.values():
                module_name = type(algorithm).__module__
                if module_name != "__main__":
                    import_paths.add(f"{module_name}:*")
                for stage in algorithm.stages().get_lineage():
                    import_paths.add(self._resolve_learner_version(stage).stage_id)
        environment_files = []
        for dataset in self.datasets:
            # Called for its side effect: it adds the environment's data files to the resolver.
            self._resolve_evaluation_version(dataset)
            import_paths.update(dataset.environment_import_paths)
            settings = dataset.simulator_settings
            for argument in settings.get("files", []):
                environment_files.append(settings["environment"]["kwargs"][argument])
        dataset_nodes = [dataset.node for dataset in self.datasets]
        data_files = list(self._resolver.data_files)
        return ClusterInputs(dataset_nodes, sorted(import_paths), environment_files, data_files)

    def _resolve_learner_version(self, stage: Stage) -> CodeVersion:
        return self._resolver.resolve_learner_version(stage.learner, stage.version, stage.settings)

    def _resolve_evaluation_version(self, dataset: PlannedDataset) -> CodeVersion:
        return self._resolver.resolve_stage_version(
            EVALUATION, dataset.simulator_settings, dataset.environment_import_paths
        )

    def _plan_run(
        self, configuration: Configuration, dataset: PlannedDataset, seed: int, role: SeedRole
    ) -> Run:
        algorithm = configuration.algorithms_by_dataset[dataset.name]
        if algorithm.precision == "auto":
            algorithm = algorithm.model_copy(update={"precision": self._spec.auto_precision})
        stage_keys = {"dataset": self._add_node(dataset.node).key}
        run_title = f"{configuration.label}, {dataset.name}, seed {seed}"
        try:
            final_stage = algorithm.stages()
        except DefinitionError as error:
            raise InputError(f"{configuration.use}: {error}") from None
        if "snapshots" not in final_stage.settings:  # only a stage with policy=True has it
            raise InputError(
                f"the final stage of {configuration.use}, {final_stage.name}, saves no policy; "
                "declare it with policy=True"
            )

        def add_training_node(stage: Stage) -> StageNode:
            if stage.needs_log_probs and not dataset.has_log_probs:
                raise InputError(
                    f"{configuration.label} needs the behaviour policy's log-probability of each "
                    f"action, which {dataset.name} does not have; use a dataset with a log_prob "
                    "column or a det: dataset with noise > 0, or list only such "
                    f"datasets under algorithms.{configuration.entry}.datasets"
                )
            parents = {parent.name: add_training_node(parent).key for parent in stage.parents}
            settings = _truncate_settings(stage, configuration.truncation)
            settings = {**settings, **dataset.record.stage_settings}
            node = StageNode(
                kind="train",
                name=stage.name,
                code=self._resolve_learner_version(stage),
                settings=settings,
                parents={"dataset": dataset.node.key, **parents},
                seed=seed,
                title=f"{stage.name} for {run_title}",
                estimated_seconds=estimate_training_seconds(settings, stage.matmuls_per_step),
                details=TrainingDetails(list(stage.metrics), dataset.dimensions),
            )
            check_stage_memory(
                node.title, stage.settings, stage.matmuls_per_step, dataset.dimensions
            )
            if stage_keys.setdefault(stage.name, node.key) != node.key:
                raise InputError(f"{configuration.use} has two stages called {stage.name}")
            return self._nodes.get(node.key) or self._add_node(
                add_continuation_key(node, self._nodes)
            )

        policy_node = add_training_node(final_stage)
        if dataset.simulator_settings:
            evaluation_node = self._create_evaluation_node(policy_node, dataset, run_title)
            stage_keys["evaluation"] = self._add_node(evaluation_node).key
        identities = [self._nodes[key].identity for key in stage_keys.values()]
        seedless_identities = [
            [identity["stage"], identity["code"], identity["settings"]] for identity in identities
        ]
        return Run(
            id=hash_json([configuration.label, dataset.name, policy_node.key])[:10],
            algorithm=configuration.label,
            entry=configuration.entry,
            use=configuration.use,
            is_clone=algorithm.is_clone,
            recipe=hash_json(seedless_identities),  # equal for runs that differ only in seed
            role=role,
            settings=algorithm.model_dump(mode="json"),
            dataset=dataset.name,
            seed=seed,
            policy=policy_node.key,
            stages=stage_keys,
        )

    def _create_evaluation_node(
        self, policy_node: StageNode, dataset: PlannedDataset, run_title: str
    ) -> StageNode:
        evaluation = self._spec.evaluation
        if STOP_STEP in policy_node.settings:  # a rung ranks only the final policies
            evaluation = evaluation.model_copy(update={"curve_episodes": 0})
        snapshot_count = policy_node.settings["snapshots"]
        episode_count = evaluation.episodes + evaluation.curve_episodes * snapshot_count
        return StageNode(
            kind="evaluate",
            name="evaluation",
            code=self._resolve_evaluation_version(dataset),
            settings={**dataset.simulator_settings, **evaluation.model_dump()},
            parents={"dataset": dataset.node.key, "policy": policy_node.key},
            seed=policy_node.seed,
            title=f"evaluation of {run_title}",
            estimated_seconds=episode_count * SECONDS_PER_EPISODE,
        )

    def _add_node(self, node: StageNode) -> StageNode:
        """Add `node` unless its key is already present, and return the node under that key."""
        return self._nodes.setdefault(node.key, node)


def _truncate_settings(stage: Stage, truncation: Truncation | None) -> Mapping[str, Any]:
    if not truncation or stage.name in truncation.full_stage_names:
        return stage.settings
    return {**stage.settings, STOP_STEP: math.ceil(truncation.fraction * stage.settings["steps"])}


def _check_distinct_datasets(datasets: Sequence[PlannedDataset]) -> None:
    names_by_hash: dict[str, str] = {}
    for dataset in datasets:
        dataset_hash = hash_json([dataset.node.key, dataset.simulator_settings])
        first_name = names_by_hash.setdefault(dataset_hash, dataset.name)
        if first_name != dataset.name:
            raise InputError(
                f"the datasets {first_name} and {dataset.name} have the same data and env, so "
                "their runs would count twice; remove one"
            )
