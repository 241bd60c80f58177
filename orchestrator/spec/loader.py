"""Locating a spec, reading and writing its YAML, and applying `--set`."""

import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from itertools import chain
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from offsweep.core.errors import InputError, format_suggestion

MAX_SPEC_BYTES = 1_000_000
# The limit on YAML values after aliases are expanded. A spec without aliases is within it, since
# each value takes at least one byte.
MAX_VALUE_COUNT = MAX_SPEC_BYTES
CHARACTERS_PER_VALUE = 100  # every 100 characters of scalar text count as one additional value

SpecLike = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class RawSpec:
    """A spec that has been parsed but not validated."""

    content: dict[str, Any]
    origin: str
    """The prefix of its error messages: its path, its name, or `spec` for a mapping."""
    name: str
    """The default name of the sweep."""
    base_directory: Path
    """The directory that its relative paths are resolved against."""


def read_spec(spec: SpecLike, overrides: Mapping[str, Any]) -> RawSpec:
    """Read a mapping, a YAML file or a bundled spec such as `quickstart`, and apply `overrides`."""
    if isinstance(spec, Mapping):
        raw_spec = RawSpec(dict(spec), "spec", "sweep", Path())
    else:
        path, base_directory = _locate_spec(str(spec))
        if path.stat().st_size > MAX_SPEC_BYTES:
            raise InputError(
                f"{spec} is larger than {MAX_SPEC_BYTES:,} bytes, the limit for a spec"
            )
        content = _parse_yaml(path.read_bytes(), str(spec))
        if not isinstance(content, dict):
            raise InputError(f"{spec} should be a YAML mapping with datasets and algorithms")
        raw_spec = RawSpec(content, str(spec), path.stem, base_directory)
    return replace(raw_spec, content=apply_overrides(raw_spec.content, overrides))


def apply_overrides(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `content` with each dotted key path in `overrides` set."""
    for key_path, value in overrides.items():
        content = _replace_value(content, key_path, value, full_path=key_path)
    return content


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `a.b=value` assignments, in which each value is YAML, to key path → value."""
    overrides = {}
    for assignment in assignments:
        key_path, separator, value = assignment.partition("=")
        if not (key_path.strip() and separator):
            raise InputError(f"--set {assignment} should look like --set a.b=value")
        overrides[key_path.strip()] = _parse_yaml(value, f"--set {assignment}")
    return overrides


def _locate_spec(spec: str) -> tuple[Path, Path]:
    """Return the spec's file, and the base directory of its relative paths."""
    path = Path(spec).expanduser()
    if path.is_file():
        return path, path.parent
    bundled_directory = Path(str(resources.files("offsweep.search_spaces")))
    bundled_files = {file.stem: file for file in sorted(bundled_directory.glob("*.yaml"))}
    if bundled_file := bundled_files.get(spec.removesuffix(".yaml")):
        return bundled_file, Path()
    sibling_files = [str(file) for file in sorted(path.parent.glob("*.y*ml"))]
    suggestion = format_suggestion(spec, [*bundled_files, *sibling_files])
    raise InputError(f"{spec} is neither a file nor a bundled search space; {suggestion}")


def _parse_yaml(text: bytes | str, origin: str) -> Any:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2, in which 1e-3 is a number
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        # Check the size before constructing objects, which copies every mapping merged with `<<`.
        for node in _list_nodes(root, origin):
            _check_duplicate_keys(node, origin)
        return yaml.constructor.construct_document(root)
    except InputError:
        raise
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{origin} is not YAML in UTF-8: {error}") from None


def _list_nodes(root: Node, origin: str) -> list[Node]:
    """Return the distinct YAML nodes. Raise InputError if they expand to over MAX_VALUE_COUNT.

    Each use of an alias is counted, so a cycle also reaches the limit.
    """
    nodes, character_count = [root], 0
    for node in nodes:  # a breadth-first traversal: the loop appends to `nodes`
        if isinstance(node, ScalarNode):
            character_count += len(node.value)
        else:
            nodes += chain(*node.value) if isinstance(node, MappingNode) else node.value
        if len(nodes) + character_count // CHARACTERS_PER_VALUE > MAX_VALUE_COUNT:
            raise InputError(
                f"{origin} has merge keys or aliases that expand to more than "
                f"{MAX_VALUE_COUNT:,} values"
            )
    return list(dict.fromkeys(nodes))


def _check_duplicate_keys(node: Node, origin: str) -> None:
    """Reject a repeated key, which ruamel.yaml accepts in a mapping that has a merge key (`<<`)."""
    if not isinstance(node, MappingNode):
        return
    earlier_keys = set()
    for key, _ in node.value:
        if isinstance(key, ScalarNode):
            if (key.tag, key.value) in earlier_keys:
                line = key.start_mark.line + 1
                raise InputError(f'{origin}, line {line}: found duplicate key "{key.value}"')
            earlier_keys.add((key.tag, key.value))


def _replace_value(tree: Any, key_path: str, value: Any, full_path: str) -> Any:
    """Return a copy of `tree` with `value` at `key_path`.

    `tree` is not modified, because YAML aliases may share its subtrees.
    """
    if isinstance(tree, list):
        index_text, _, subpath = key_path.partition(".")
        if not (index_text.isdecimal() and int(index_text) < len(tree)):
            raise InputError(
                f"--set {full_path}: {index_text} should be a list index below {len(tree)}"
            )
        index = int(index_text)
        item = _replace_value(tree[index], subpath, value, full_path) if subpath else value
        return [*tree[:index], item, *tree[index + 1 :]]
    if not isinstance(tree, dict | None):
        raise InputError(f"--set {full_path}: {tree!r} is a scalar, so it has no key {key_path}")
    tree = tree or {}
    # Match the longest key, since the name of an algorithm entry or a dataset may contain dots.
    matching_keys = [key for key in map(str, tree) if f"{key_path}.".startswith(f"{key}.")]
    key = max(matching_keys, key=len, default=key_path.partition(".")[0])
    subpath = key_path[len(key) + 1 :]
    item = _replace_value(tree.get(key), subpath, value, full_path) if subpath else value
    return tree | {key: item}


def dump_yaml(content: Mapping[str, Any]) -> str:
    """Serialise `content` with its keys in their original order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 100
    buffer = io.StringIO()
    yaml.dump(dict(content), buffer)
    return buffer.getvalue()


def convert_to_json(content: Any) -> Any:
    """Convert a spec's content to JSON values. In-memory data is replaced by its type's name."""

    def format_value(value: object) -> str:
        return str(value) if isinstance(value, PathLike | Number) else f"<{type(value).__name__}>"

    return json.loads(json.dumps(content, default=format_value))
