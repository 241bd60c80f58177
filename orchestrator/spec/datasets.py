"""Validating the entries under a spec's `datasets` key."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PrivateAttr, model_validator

from offsweep.algorithms.field_types import Count, FiniteFloat, NonNegative, Positive
from offsweep.core.errors import InputError, prefix_errors
from offsweep.core.import_paths import (
    ImportDirectories,
    find_import_directories,
    resolve_import_path,
)
from offsweep.core.names import normalize_unicode
from offsweep.core.validation import OneOrMore, check_no_duplicates, validate_model
from offsweep.spec.expressions import Expression
from offsweep.spec.grid import format_label
from offsweep.spec.minari_ids import MINARI_ID_PATTERN, resolve_minari_id

QUALITY_LEVEL_PATTERN = "medium-expert|medium-replay|full-replay|medium|expert|random|simple"
COLLECTION_KEYS = ("transitions", "noise")
TABLE_KEYS = ("columns", "reward_expression", "max_gap", "resets", "decimal", "encoding", "sheet")
MAX_HISTORY_LENGTH = 1000
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")

Name = Annotated[str, AfterValidator(normalize_unicode)]
Names = Annotated[list[Name], OneOrMore, Field(min_length=1)]
ActionBound = Annotated[
    list[FiniteFloat],
    BeforeValidator(lambda value: value if hasattr(value, "__len__") else [value]),
]


class ColumnRoles(BaseModel, frozen=True):
    """The names of the table columns that have each role; docs/datasets.md defines the roles.

    An omitted role is inferred from the table's column names. A role set to null has no column.
    """

    observation: Names | None = None
    action: Names | None = None
    reward: Names | None = None
    next_observation: Names | None = None
    episode: Names | None = None
    env_index: Names | None = None
    step: Names | None = None
    time: Names | None = None
    terminal: Names | None = None
    timeout: Names | None = None
    done: Names | None = None
    first: Names | None = None
    last: Names | None = None
    discount: Names | None = None
    log_prob: Names | None = None
    ignore: Names | None = None


class EnvEntry(BaseModel, frozen=True):
    id: str
    kwargs: dict[str, Any] = {}
    max_episode_steps: Count | None = None


class ReferenceEntry(BaseModel, frozen=True):
    """The returns that have the normalised scores 0 and 100."""

    random: FiniteFloat
    expert: FiniteFloat

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.expert <= self.random:
            raise ValueError("expert should be greater than random")
        return self


class DatasetEntry(BaseModel, frozen=True, coerce_numbers_to_str=True):
    """One item of `datasets`. The field names are the spec's keys; see docs/datasets.md."""

    ref: str | None = None
    """A dataset id, such as `det:hopper-medium`."""
    path: Annotated[list[Path], OneOrMore, Field(min_length=1)] | None = None
    """Files, directories and glob patterns."""
    data: Any = None
    """A DataFrame, or a mapping of arrays."""

    name: Name = ""
    group: str = ""
    """The label by which a report aggregates datasets. The default is from `infer_group`."""
    env: EnvEntry | None = None
    physics: Literal["current", "d4rl"] | None = None
    """`current`: Gymnasium's MuJoCo models. `d4rl`: with the body masses of MuJoCo before 2.1.1."""
    action_bounds: tuple[ActionBound, ActionBound] | None = None
    clip_actions: bool = False
    reference: ReferenceEntry | None = None
    history: Annotated[Count, Field(le=MAX_HISTORY_LENGTH)] = 1
    """The number of consecutive observations that a policy receives."""

    # COLLECTION_KEYS: only for `det:` datasets, which are collected in the simulator.
    transitions: Count = 1_000_000
    noise: NonNegative = 0.0
    """The standard deviation of the behaviour policy's action noise, for actions in [−1, 1]."""

    # TABLE_KEYS: only for `path` and `data`.
    columns: ColumnRoles = ColumnRoles()
    reward_expression: str | None = None
    """Arithmetic over the columns of a row, which gives that row's reward."""
    max_gap: Positive | None = None
    """An episode ends where consecutive `time` or `step` values differ by more than this."""
    resets: Literal["detect", "next_step", "marked"] = "detect"
    """How environment resets are found. `detect`: inferred from the observations. `next_step`: the
    row after each episode end is a reset. `marked`: only where a column marks an episode end."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator of a text file."""
    encoding: str | None = None
    """Of a text file. By default, the one that its byte-order mark states, or else UTF-8."""
    sheet: Names | None = None
    """The worksheets to read from a workbook."""

    # Private, since every field is a key that a spec may set.
    _import_directories: ImportDirectories = PrivateAttr(default_factory=ImportDirectories)

    @property
    def import_directories(self) -> ImportDirectories:
        """The directories that must be on `sys.path` while the entry's environment is used."""
        return self._import_directories

    def with_import_directories(self, directories: ImportDirectories) -> Self:
        entry = self.model_copy()
        # pydantic does not freeze private attributes, although mypy assumes so.
        entry._import_directories = directories  # type: ignore[misc]
        return entry

    def is_set(self, key: str) -> bool:
        """Whether the user set `key`, even to null or to its default."""
        return key in self.model_fields_set

    @model_validator(mode="after")
    def _check_key_combination(self) -> Self:
        if sum(source is not None for source in (self.ref, self.path, self.data)) != 1:
            raise ValueError("give one of ref and path (or, from Python, data)")
        for key in COLLECTION_KEYS:
            if self.is_set(key) and not (self.ref or "").startswith("det:"):
                raise ValueError(f"{key} is only for det: datasets")
        for key in TABLE_KEYS:
            if self.is_set(key) and self.ref:
                raise ValueError(
                    f"{key} is only for tables (path or data), not for ref: {self.ref}"
                )
        if self.history > 1 and (self.ref or "").startswith("det:"):
            raise ValueError("history is not for det: datasets, whose policies have no memory")
        if self.reward_expression is not None:
            if self.columns.reward:
                raise ValueError("give columns.reward or reward_expression, not both")
            with prefix_errors("reward_expression"):
                Expression(self.reward_expression)
        if self.group == "all":
            raise ValueError(
                "the group `all` is reserved: a report uses it for all datasets together"
            )
        return self


def parse_dataset_entry(content: Any, key_prefix: str, base_directory: Path) -> DatasetEntry:
    """Validate one entry, resolve its paths, and fill in its default name and group.

    `key_prefix` locates the entry in error messages, as in `datasets.0.`.
    """
    if isinstance(content, str | Path):
        content = {"ref" if is_dataset_id(str(content)) else "path": content}
    if isinstance(content, Mapping):
        content = dict(content)
        if isinstance(content.get("env"), str):
            content["env"] = {"id": content["env"]}
        for key, model in (
            ("columns", ColumnRoles),
            ("env", EnvEntry),
            ("reference", ReferenceEntry),
        ):
            if content.get(key) is not None:
                format_key_path = partial("{}{}.{}".format, key_prefix, key)
                content[key] = validate_model(
                    model, content[key], format_key_path, f"a key of {key}"
                )
    format_key_path = partial("{}{}".format, key_prefix)
    entry = validate_model(DatasetEntry, content, format_key_path, "a key of a dataset")
    ref = entry.ref and resolve_minari_id(entry.ref)
    paths = entry.path and [base_directory / path.expanduser() for path in entry.path]
    name = entry.name or ref or (_infer_name(paths) if paths else "data")
    updates: dict[str, Any] = {
        "ref": ref,
        "path": paths,
        "name": name,
        "group": entry.group or infer_group(name),
    }
    if entry.env:
        with prefix_errors(f"{key_prefix}env"):
            environment_id = resolve_import_path(entry.env.id, base_directory)
        updates["env"] = entry.env.model_copy(update={"id": environment_id})
        directories = find_import_directories([entry.env.id], base_directory)
        entry = entry.with_import_directories(directories)
    return entry.model_copy(update=updates)


def _infer_name(paths: Sequence[Path]) -> str:
    """Return the name of the file without its extensions, or of the directory of several files."""
    path = Path(os.path.commonpath([os.path.normpath(path.absolute()) for path in paths]))
    while not path.exists() and re.search(r"[*?[]", str(path)):
        path = path.parent
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return normalize_unicode(path.name if path.is_dir() else path.stem) or "data"


def parse_dataset_entries(
    templates: Sequence[Any], environments: Sequence[str], base_directory: Path
) -> list[DatasetEntry]:
    """Expand `{env}` in each of `templates`, and return validated entries with unique names."""
    check_no_duplicates(environments, "environments")
    entries = [
        parse_dataset_entry(content, f"datasets.{index}.", base_directory)
        for index, template in enumerate(templates)
        for content in expand_environments(template, environments, f"datasets.{index}")
    ]
    # Entries with the same name get their collection settings appended, as in `NAME(noise=0.1)`.
    name_counts = Counter(entry.name for entry in entries)
    for index, entry in enumerate(entries):
        if name_counts[entry.name] > 1:
            settings = {key: getattr(entry, key) for key in COLLECTION_KEYS if entry.is_set(key)}
            entries[index] = entry.model_copy(update={"name": format_label(entry.name, settings)})
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise InputError(f"datasets has two entries named {name}; remove or rename one")
    return entries


def expand_environments(template: Any, environments: Sequence[str], key_path: str) -> list[Any]:
    """Return one copy of `template`, a string or mapping, per environment, with `{env}` replaced.

    A template without `{env}` is returned once, unchanged.
    """

    def substitute_environment(value: Any, environment: str) -> Any:
        if isinstance(value, list):
            return [substitute_environment(item, environment) for item in value]
        return value.replace("{env}", environment) if isinstance(value, str) else value

    is_mapping = isinstance(template, Mapping)
    values = list(template.values()) if is_mapping else [template]
    values += [item for value in values if isinstance(value, list) for item in value]
    if not any(isinstance(value, str) and "{env}" in value for value in values):
        return [template]
    if not environments:
        raise InputError(f"{key_path} contains {{env}}, but the spec lists no environments")
    if is_mapping:
        return [
            {key: substitute_environment(value, environment) for key, value in template.items()}
            for environment in environments
        ]
    return [substitute_environment(template, environment) for environment in environments]


def infer_group(dataset_name: str) -> str:
    """Return the quality level in `dataset_name`, such as `medium`, or else `other`."""
    normalised_name = dataset_name.lower().replace("_", "-")
    match = re.search(rf"(?<![a-z])({QUALITY_LEVEL_PATTERN})(?![a-z])", normalised_name)
    return match[1] if match else "other"


def is_dataset_id(text: str) -> bool:
    """Whether `text` has the form of a dataset id, as opposed to a path."""
    return bool(re.fullmatch(rf"\w{{2,}}:.+|[\w-]+-v\d+|{MINARI_ID_PATTERN}", text))
