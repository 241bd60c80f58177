"""Planning the stages of `diagnose` and `ope` on a sweep's stored results, without its spec."""

import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import gymnasium as gym

from offsweep.core.errors import InputError
from offsweep.core.import_paths import ImportDirectories, use_import_directories
from offsweep.planning.code_versions import CodeResolver
from offsweep.planning.cost_estimates import estimate_training_seconds
from offsweep.planning.dataset_nodes import find_environment_import_paths
from offsweep.planning.fingerprint import SourceFingerprinter
from offsweep.planning.memory_limit import check_stage_memory
from offsweep.planning.planner import ClusterInputs, Plan
from offsweep.planning.stage_ids import EVALUATION, STAGES
from offsweep.planning.stage_node import CodeVersion, Dimensions, StageNode, TrainingDetails
from offsweep.simulation.environment import Environment
from offsweep.storage import parquet_logs
from offsweep.storage.artifact_names import TRAINING_LOG_FILENAME, get_uploaded_file_path
from offsweep.storage.attempt_resolution import CommitRecord
from offsweep.storage.manifest import Manifest
from offsweep.storage.stage_metadata import DatasetMetadata
from offsweep.storage.store import CorruptArtifactError, Store

CHECKPOINT_INTERVAL_SECONDS = 60
NORMALIZER_SETTINGS = "normalise", "std_epsilon"
"""The settings that determine how observations are normalised."""


class SimulatorConfig(NamedTuple):
    settings: dict[str, Any]
    """Has `environment`, `files` (argument name → SHA-256) and `simulator` (library versions)."""
    environment_import_paths: list[str]
    """The import paths of the source of a user-defined environment."""


class AnalysisPlanner:
    """Accumulates stages whose parents are a sweep's finished stages.

    A method raises InputError if the code or a file that it needs is unavailable.
    """

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store = store
        self.manifest = manifest
        self.committed_attempts = store.get_committed_attempts()
        stage_keys = {key for run in manifest.runs for key in run.stages.values()}
        records = store.read_selected_commit_records(stage_keys, self.committed_attempts)
        self.done_records = {
            key: record for key, record in records.items() if record.status == "done"
        }
        self.import_directories = _infer_import_directories(self.done_records.values())
        self._resolver = CodeResolver(store)
        self._nodes: dict[str, StageNode] = {}
        self._import_paths: set[str] = set()
        self._environment_files: set[str] = set()
        self._simulator_configs: dict[str, SimulatorConfig] = {}

    def build_plan(self) -> Plan:
        """Return the plan of the stages that have been added so far."""
        data_files = list(self._resolver.data_files)
        inputs = ClusterInputs(
            dataset_nodes=[],
            import_paths=sorted(self._import_paths),
            environment_files=sorted(self._environment_files),
            data_files=data_files,
        )
        return Plan(
            self._nodes,
            self.manifest,
            CHECKPOINT_INTERVAL_SECONDS,
            inputs,
            self.import_directories,
        )

    def add_stage(
        self,
        stage_id: str,
        settings: Mapping[str, Any],
        parents: Mapping[str, str],
        subject_title: str,
        *,
        environment_import_paths: Sequence[str] = (),
        learner_version: CodeVersion | None = None,
        seed: int | None = None,
        estimated_seconds: float = 1,
        training_details: TrainingDetails | None = None,
    ) -> str:
        """Add the stage `stage_id`, and return its key.

        Its title is "NAME of `subject_title`", where the subject is a run, a stage or a dataset.
        A training stage needs its `TrainingDetails`, which name the columns of its log.
        """
        name = stage_id.partition(":")[2]
        kind, _ = STAGES[stage_id]
        with use_import_directories(self.import_directories):
            code = self._resolver.resolve_stage_version(
                stage_id, settings, environment_import_paths, learner_version
            )
        stage_title = f"{_format_stage_name(stage_id)} of {subject_title}"
        node = StageNode(
            kind,
            name,
            code,
            settings,
            parents,
            seed,
            stage_title,
            estimated_seconds,
            training_details,
        )
        return self._nodes.setdefault(node.key, node).key

    def add_training_stage(
        self,
        stage_id: str,
        settings: Mapping[str, Any],
        parents: Mapping[str, str],
        subject_title: str,
        *,
        seed: int,
        metric_names: Sequence[str],
        matmuls_per_step: float,
    ) -> str:
        """Add a training stage as `add_stage` does. Raises InputError if it is too large."""
        dimensions = self.get_dimensions(parents["dataset"])
        title = f"{_format_stage_name(stage_id)} of {subject_title}"
        check_stage_memory(title, settings, matmuls_per_step, dimensions)
        return self.add_stage(
            stage_id,
            settings,
            parents,
            subject_title,
            seed=seed,
            estimated_seconds=estimate_training_seconds(settings, matmuls_per_step),
            training_details=TrainingDetails(list(metric_names), dimensions),
        )

    def resolve_learner_version(self, training_record: CommitRecord) -> CodeVersion:
        """Return a finished training stage's code version. Raises InputError if it has changed."""
        identity = training_record.identity
        # identity["code"] is str(CodeVersion): "vVERSION" or "vVERSION+HASH".
        version = int(identity["code"].removeprefix("v").partition("+")[0])
        with use_import_directories(self.import_directories):
            code = self._resolver.resolve_learner_version(
                identity["stage"], version, identity["settings"]
            )
        if str(code) != identity["code"]:
            raise InputError(
                f"{code.stage_id} has changed since the sweep ran: its code version was "
                f"{identity['code']}, and is now {code}"
            )
        self._import_paths.add(code.stage_id)
        return code

    def read_metric_names(self, training_record: CommitRecord) -> list[str]:
        """Return the columns of a finished stage's training log, without `step`."""
        try:
            encoded_log = self.store.read(training_record, TRAINING_LOG_FILENAME)
        except CorruptArtifactError as error:
            raise InputError(str(error)) from None
        return list(parquet_logs.decode_table(encoded_log).column_names[1:])

    def get_dimensions(self, dataset_key: str) -> Dimensions:
        """Return a dataset's dimensions, from the metadata (`facts`) in its commit record."""
        metadata = cast(DatasetMetadata, self.done_records[dataset_key].facts)
        return Dimensions(metadata["observation_size"], metadata["action_size"])

    def add_retraining_stage(
        self,
        stage_id: str,
        training_record: CommitRecord,
        settings: Mapping[str, Any],
        parents: Mapping[str, str],
        subject_title: str,
    ) -> str:
        """Add the stage `stage_id`, and return its key.

        It trains the learner of `training_record` again, with the same seed.
        """
        learner_version = self.resolve_learner_version(training_record)
        return self.add_stage(
            stage_id,
            {**settings, "learner": learner_version.stage_id},
            parents,
            subject_title,
            seed=training_record.identity["seed"],
            learner_version=learner_version,
            estimated_seconds=training_record.seconds,
            training_details=TrainingDetails(self.read_metric_names(training_record)),
        )

    def get_simulator_config(self, dataset_name: str) -> SimulatorConfig:
        """Read a dataset's simulator configuration from its first finished evaluation stage."""
        if dataset_name not in self._simulator_configs:
            self._simulator_configs[dataset_name] = self._read_simulator_config(dataset_name)
        return self._simulator_configs[dataset_name]

    def _read_simulator_config(self, dataset_name: str) -> SimulatorConfig:
        runs = [run for run in self.manifest.runs if run.dataset == dataset_name]
        evaluation_keys = [run.stages.get("evaluation", "") for run in runs]
        if not evaluation_keys[0]:
            raise InputError("the dataset has no simulator, since the spec gave it no env")
        records = [self.done_records[key] for key in evaluation_keys if key in self.done_records]
        if not records:
            raise InputError(f"no evaluation stage on the dataset {dataset_name} has finished")
        stored_settings = records[0].identity["settings"]
        environment = Environment(**stored_settings["environment"])
        with use_import_directories(self.import_directories):
            _check_environment_classes(environment)
            import_paths = find_environment_import_paths(environment)
        self._import_paths.update(import_paths)
        for argument, content_hash in stored_settings["files"].items():
            filename = environment.kwargs[argument]
            if Path(filename).is_file():
                self._environment_files.add(filename)
            # Inside a Ray job, the file is instead an uploaded copy in the working directory.
            elif not get_uploaded_file_path(Path(filename), content_hash).is_file():
                raise InputError(f"env.kwargs.{argument} is {filename}, but there is no such file")
        settings = {name: stored_settings[name] for name in ("environment", "files", "simulator")}
        return SimulatorConfig(settings, import_paths)


def _format_stage_name(stage_id: str) -> str:
    return stage_id.partition(":")[2].replace("_", " ")


def _infer_import_directories(records: Iterable[CommitRecord]) -> ImportDirectories:
    """Return the directories to search for the user's modules. A store has only module names.

    These are the directories of the modules in `records` that this process can already find, for
    example because it ran the sweep, followed by the working directory.
    """
    import_paths = set()
    for record in records:
        import_paths.add(record.identity["stage"])
        if record.identity["stage"] == EVALUATION:
            import_paths.add(record.identity["settings"]["environment"]["id"])
    fingerprinter = SourceFingerprinter()
    directories = []
    for import_path in sorted(path for path in import_paths if ":" in path):
        with suppress(ValueError, OSError):  # raised again if a stage needs the module
            for module in fingerprinter.find_user_modules([import_path]):
                if "." not in module.name and not module.is_installed:
                    directories += [str(location.parent) for location in module.locations]
    directories.append(str(Path.cwd()))
    return ImportDirectories(appended=tuple(dict.fromkeys(directories)))


def _check_environment_classes(environment: Environment) -> None:
    """Raise InputError unless each wrapper, and a `module:Class` id, is a subclass of `gym.Env`.

    These import paths come from the store, and `Environment.make` calls them. The check imports
    their modules, and does not cover the entry point of a registered id.
    """
    try:
        entry_point = environment.get_spec().entry_point
    except InputError as error:
        raise InputError(f"{error}; run this command in the module's directory") from None
    id_names_a_class = entry_point == environment.id
    import_paths = [environment.id] if id_names_a_class else []
    import_paths += [import_path for import_path, _ in environment.wrappers]
    for import_path in import_paths:
        target = pkgutil.resolve_name(import_path)
        if not (isinstance(target, type) and issubclass(target, gym.Env)):
            raise InputError(
                f"{import_path} is not a Gymnasium class (a subclass of gymnasium.Env)"
            )
