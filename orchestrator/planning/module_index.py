"""Locating and parsing Python modules without importing them."""

import ast
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from offsweep.core.errors import InputError

WILDCARD = "*"
LIBRARY_DIRECTORIES = frozenset({"site-packages", "dist-packages"})


@dataclass(frozen=True)
class Import:
    """One name that an import statement binds: `from a import b, c` has two."""

    local_name: str
    bound_path: str
    """The dotted path that `local_name` refers to: `a` for `import a.b`."""
    imported_path: str
    """The dotted path that the statement loads: `a.b` for `import a.b`."""


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    path: Path | None
    """None for a namespace package."""
    package_directories: tuple[Path, ...]
    """Empty unless the module is a package."""

    @property
    def locations(self) -> tuple[Path, ...]:
        """The package's directories, or else the module's file."""
        return self.package_directories or ((self.path,) if self.path else ())

    @property
    def import_root(self) -> Path:
        """For a top-level module, the entry of `sys.path` that holds it."""
        return self.locations[0].parent

    @property
    def is_installed(self) -> bool:
        return any(LIBRARY_DIRECTORIES.intersection(path.parts) for path in self.locations)

    @cached_property
    def tree(self) -> ast.Module:
        """The syntax tree, which is empty for a namespace package or an extension module."""
        if not self.path or self.path.suffix != ".py":
            return ast.Module(body=[], type_ignores=[])
        try:
            return ast.parse(self.path.read_bytes(), self.path)
        except SyntaxError as error:
            raise InputError(f"{self.path}, line {error.lineno}: {error.msg}") from None

    @cached_property
    def imports(self) -> list[Import]:
        """The module's imports at any depth, including those inside functions."""
        package = self.name if self.package_directories else self.name.rpartition(".")[0]
        imports = []
        for statement in _walk_statements(self.tree):
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    bound_path = alias.name if alias.asname else alias.name.partition(".")[0]
                    imports.append(Import(alias.asname or bound_path, bound_path, alias.name))
            elif isinstance(statement, ast.ImportFrom) and (package or not statement.level):
                source = resolve_name("." * statement.level + (statement.module or ""), package)
                for alias in statement.names:
                    path = source if alias.name == WILDCARD else f"{source}.{alias.name}"
                    imports.append(Import(alias.asname or alias.name, path, path))
        return imports


class ModuleIndex:
    """Reads each module once, so that all results describe one state of the source files."""

    def __init__(self) -> None:
        self._modules: dict[str, Module | None] = {}

    def find_module(self, name: str) -> Module | None:
        """Return the module with that dotted name, or None if it is absent or in the stdlib."""
        if name not in self._modules:
            self._modules[name] = _create_module(name, self._find_spec(name))
        return self._modules[name]

    def list_module_names(self) -> list[str]:
        """Return the names of the modules that have been found so far, sorted."""
        return sorted(name for name, module in self._modules.items() if module)

    def find_modules_on_path(self, dotted_path: str) -> list[Module]:
        """Return the modules among the prefixes of `dotted_path`, outermost first."""
        modules, parts = [], dotted_path.split(".")
        for length in range(1, len(parts) + 1):
            module = self.find_module(".".join(parts[:length]))
            if not module:
                break
            modules.append(module)
        return modules

    def _find_spec(self, name: str) -> ModuleSpec | None:
        parent_name, _, last_name = name.rpartition(".")
        if name == "__main__" or name in sys.stdlib_module_names:
            return None
        # `find_spec` imports the parent package, which must not happen to a user's code. For
        # offsweep it is necessary: in an editable install, `offsweep.algorithms` is outside the
        # directory of `offsweep`, and only an import hook can find it.
        if parent_name in ("", "offsweep"):
            return find_spec(name)
        parent = self.find_module(parent_name)
        directories = [str(path) for path in parent.package_directories] if parent else []
        return PathFinder.find_spec(last_name, directories)


class DataFile(NamedTuple):
    """A file or directory, named so that it is still found after the project has moved."""

    path: str
    package: str | None = None
    """If set, `path` is relative to the import root of this top-level module."""

    @classmethod
    def from_package(cls, path: Path, package: Module) -> "DataFile":
        return cls(os.path.relpath(path, package.import_root), package.name)

    def resolve_path(self, index: ModuleIndex) -> Path:
        package = index.find_module(self.package) if self.package else None
        return package.import_root / self.path if package else Path(self.path)


def canonicalise_tree(node: Any, keep_docstrings: bool) -> Any:
    """Convert a syntax tree to nested tuples that are equal on every Python version."""
    if isinstance(node, list):
        children = [child for child in node if keep_docstrings or not is_docstring(child)]
        return [canonicalise_tree(child, keep_docstrings) for child in children]
    if not isinstance(node, ast.AST):
        return node
    return type(node).__name__, [
        (name, canonicalise_tree(value, keep_docstrings))
        for name, value in ast.iter_fields(node)
        if value is not None and value != []
    ]


def resolve_parent(path: Path) -> Path:
    """Resolve `path` like `Path.resolve`, but do not follow a symbolic link in its last part."""
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _create_module(name: str, spec: ModuleSpec | None) -> Module | None:
    if not spec:
        return None
    path = resolve_parent(Path(spec.origin)) if spec.origin and spec.has_location else None
    directories = spec.submodule_search_locations or []
    return Module(name, path, tuple(resolve_parent(Path(directory)) for directory in directories))


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield all nested statements. Skipping expressions makes this faster than `ast.walk`."""
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for statement in getattr(node, block, []):
            yield statement
            yield from _walk_statements(statement)
