"""Finding the files that a user's source code and settings name, without running the code.

A worker observes the files that Python opens, but not those opened by native code, such as MuJoCo,
h5py and Arrow. This module finds those. A `node` here is a syntax tree node.
"""

import ast
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

from offsweep.planning.module_index import DataFile, Module, ModuleIndex, is_docstring

MAX_PATH_LENGTH = 1024
MAX_SUBDIRECTORY_DEPTH = 3  # the depth is 2 in `base / "assets" / "meshes" / "arm.stl"`
XML_SUFFIXES = (".xml", ".mjcf", ".urdf")
NATIVE_READER_SUFFIXES = (
    *XML_SUFFIXES,
    *(".mjb", ".h5", ".hdf5", ".nc", ".parquet", ".feather", ".safetensors", ".onnx", ".so"),
)
WRITE_MODE = re.compile(r"[wax][bt+]*")
WRITE_FUNCTION = re.compile(r"(write|save|to_|FileHandler).*")


def find_referenced_files(
    modules: Sequence[Module], setting_strings: Iterable[str], index: ModuleIndex
) -> set[DataFile]:
    """Return the existing files that a string in `modules`, or one of `setting_strings`, names.

    A string is resolved against the working directory, each module's directory and its parent, and
    any subdirectory that another string names.
    """
    strings = {*setting_strings, *(text for module in modules for text in _find_strings(module))}
    files: dict[Path, DataFile] = {}  # by real path; a name relative to a package is preferred
    for module in modules:
        package = index.find_module(module.name.partition(".")[0])
        if package and module.path:
            directories = {module.path.parent, module.path.parent.parent, package.import_root}
            relative_strings = {text for text in strings if not text.startswith(("/", "~"))}
            for path in _find_files_following_xml(directories, relative_strings):
                files.setdefault(path.resolve(), DataFile.from_package(path, package))
    for path in _find_files_following_xml({Path()}, strings):
        files.setdefault(path.resolve(), DataFile(path=str(path)))
    module_paths = {module.path.resolve() for module in modules if module.path}
    return {file for path, file in files.items() if path not in module_paths}


def find_setting_strings(value: object) -> Iterator[str]:
    """Yield the strings in a setting, at any depth of lists and mappings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from find_setting_strings(item)


def _find_files_following_xml(directories: set[Path], strings: set[str]) -> list[Path]:
    """Return the files that `strings` name, and those that XML files among them refer to."""
    parsed_files: set[Path] = set()
    while True:
        files = _find_named_files(directories, strings)
        xml_files = {path for path in files - parsed_files if path.suffix in XML_SUFFIXES}
        if not xml_files:
            return sorted(files)
        parsed_files |= xml_files
        directories = directories | {path.parent for path in xml_files}
        strings = strings.union(*map(_find_xml_references, xml_files))


def _find_named_files(directories: set[Path], strings: set[str]) -> set[Path]:
    paths = {
        Path(os.path.expanduser(text))  # noqa: PTH111, since Path raises on an unknown `~user`
        for text in strings
        if len(text) <= MAX_PATH_LENGTH and text.isprintable() and text.strip("./")
    }
    directory_names = paths | {path.parent for path in paths}
    for _ in range(MAX_SUBDIRECTORY_DEPTH):
        directories = directories | _select_existing(directories, directory_names, is_file=False)
    files = _select_existing(directories, paths, is_file=True)
    # A name that is completed at run time, such as f"robot_{size}.xml", matches every *.xml file.
    for suffix in NATIVE_READER_SUFFIXES:
        if any(path.name.endswith(suffix) and _is_template(path.name) for path in paths):
            files |= {file for directory in directories for file in directory.glob(f"*{suffix}")}
    return files


def _select_existing(directories: set[Path], names: set[Path], is_file: bool) -> set[Path]:
    exists = os.path.isfile if is_file else os.path.isdir  # these never raise, unlike Path's
    candidates = {os.path.normpath(directory / name) for directory in directories for name in names}
    return set(map(Path, filter(exists, candidates)))


def _is_template(filename: str) -> bool:
    """Whether `filename` is only a suffix, a glob pattern or a format string."""
    return filename.startswith(".") or any(character in filename for character in "*{%")


def _find_xml_references(path: Path) -> set[str]:
    with suppress(ElementTree.ParseError, OSError):
        return {
            value
            for element in ElementTree.parse(path).iter()
            for name, value in element.attrib.items()
            if name.startswith("file") or name.endswith("dir")
        }
    return set()


@lru_cache(maxsize=4096)
def _find_strings(module: Module) -> set[str]:
    """Return the string literals, except in docstrings, output paths and the `__main__` block."""
    nodes = [
        node
        for statement in module.tree.body
        if not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test))
        for node in ast.walk(statement)
    ]
    excluded = _find_output_nodes(nodes)
    excluded.update(child for node in nodes if is_docstring(node) for child in ast.walk(node))
    strings = set()
    for node in set(nodes) - excluded:
        if isinstance(node, ast.JoinedStr):
            parts = [part.value if isinstance(part, ast.Constant) else "{}" for part in node.values]
            strings.add("".join(map(str, parts)))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.add(node.value)
    return strings


def _find_output_nodes(nodes: Sequence[ast.AST]) -> set[ast.AST]:
    """Return the nodes of the expressions for paths that the code only writes, such as a log's."""
    paths = [_get_written_path(node) for node in nodes if isinstance(node, ast.Call)]
    output_nodes = {node for path in paths if path for node in ast.walk(path)}
    variables = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
    variable_uses = [node for node in variables if isinstance(node.ctx, ast.Load)]
    use_counts = Counter(map(_get_variable_name, variable_uses))
    output_use_counts = Counter(
        _get_variable_name(node) for node in variable_uses if node in output_nodes
    )
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name | ast.Attribute):
            name = _get_variable_name(node.targets[0])
            # The variable is used, and every use is in the path argument of a write.
            if 0 < output_use_counts[name] == use_counts[name]:
                output_nodes.update(ast.walk(node.value))
    return output_nodes


def _get_written_path(call: ast.Call) -> ast.expr | None:
    """Return the expression of the path that `call` writes to, or None if it is not a write."""
    if not isinstance(call.func, ast.Name | ast.Attribute):
        return None
    function_name = _get_variable_name(call.func)
    receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
    if function_name in ("write_text", "write_bytes"):
        return receiver
    if function_name in ("open", "File"):  # h5py.File
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        for position, argument in enumerate(arguments):
            if isinstance(argument, ast.Constant) and WRITE_MODE.fullmatch(str(argument.value)):
                # open(path, "w"), or path.open("w")
                return arguments[0] if position > 0 else receiver
        return None
    return call.args[0] if call.args and WRITE_FUNCTION.fullmatch(function_name) else None


def _get_variable_name(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr
