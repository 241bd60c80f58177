"""Hashes of the source code that a stage depends on. Comments and layout do not count.

A user's modules are hashed whole, since a decorator, a subclass or a registry can reach any
definition. In offsweep's own source, only the top-level definitions that a stage refers to,
directly or not, are hashed, so that an edit to one built-in stage does not invalidate the other
stages in its file. Installed libraries are not hashed.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from offsweep.core.atomic_files import compute_file_sha256
from offsweep.core.errors import InputError
from offsweep.planning.module_index import (
    WILDCARD,
    Module,
    ModuleIndex,
    canonicalise_tree,
    is_docstring,
)
from offsweep.planning.registry import FingerprintCache, load_fingerprint_cache
from offsweep.planning.stage_node import hash_json


def is_built_in(import_path: str) -> bool:
    return import_path.replace(":", ".").partition(".")[0] == "offsweep"


@dataclass(frozen=True)
class _Namespace:
    """A module's top level."""

    definitions: dict[str, list[ast.stmt]]
    imports: dict[str, list[str]]
    """Local name → the dotted paths that it may refer to."""
    side_effects: list[ast.stmt]
    """Statements that can affect other definitions when the module is imported."""


class SourceFingerprinter:
    """Hashes the source behind import paths: `module:name`, or `module:*` for a whole module."""

    def __init__(self, use_cache: bool = True) -> None:
        """Without `use_cache`, built-in definitions are parsed even if they are sealed."""
        self.index = ModuleIndex()
        self._use_cache = use_cache
        self._get_namespace = cache(_build_namespace)
        self._hash_module = cache(_hash_module)

    @cached_property
    def _built_in_hashes(self) -> dict[str, str]:
        """By import path. It starts with the sealed hashes if their source is unchanged."""
        sealed = load_fingerprint_cache()
        is_valid = self._use_cache and self._hash_files(sealed.module_names) == sealed.checksum
        return dict(sealed.hashes) if is_valid else {}

    def build_cache(self) -> FingerprintCache:
        """Return the built-in hashes computed so far, with the checksum of their modules."""
        module_names = self.index.list_module_names()
        hashes = dict(sorted(self._built_in_hashes.items()))
        return FingerprintCache(module_names, self._hash_files(module_names), hashes)

    def compute_fingerprint(self, import_paths: Sequence[str]) -> str:
        """Hash the built-in definitions that `import_paths` reach, and the user modules."""
        built_in_paths = list(filter(is_built_in, import_paths))
        for import_path in built_in_paths:
            if import_path not in self._built_in_hashes:
                self._built_in_hashes[import_path] = self._hash_reachable_statements(import_path)
        built_in_hashes = [self._built_in_hashes[import_path] for import_path in built_in_paths]
        user_hashes = [self._hash_module(module) for module in self.find_user_modules(import_paths)]
        return hash_json([built_in_hashes, user_hashes])[:16]

    def find_user_modules(self, import_paths: Iterable[str]) -> list[Module]:
        """Return the user modules that importing `import_paths` can load, sorted by name.

        A package in site-packages is included only if one of `import_paths` is inside it.
        """
        pending = [
            import_path.partition(":")[0]
            for import_path in import_paths
            if not is_built_in(import_path)
        ]
        requested_packages = {name.partition(".")[0] for name in pending}
        for name in pending:
            self._require_module(name)
        modules: dict[str, Module] = {}
        while pending:
            dotted_path = pending.pop()
            package = self.index.find_module(dotted_path.partition(".")[0])
            if not package or is_built_in(dotted_path):
                continue
            if package.is_installed and package.name not in requested_packages:
                continue
            for module in self.index.find_modules_on_path(dotted_path):
                if module.name not in modules:
                    modules[module.name] = module
                    pending += [statement.imported_path for statement in module.imports]
        return [modules[name] for name in sorted(modules)]

    def _hash_files(self, module_names: Sequence[str]) -> str:
        modules = map(self.index.find_module, module_names)
        paths = [module.path if module else None for module in modules]
        return hash_json([path and compute_file_sha256(path) for path in paths])

    def _require_module(self, name: str) -> None:
        if not self.index.find_module(name):
            raise InputError(f"module {name} cannot be found, so workers cannot import it")

    def _hash_reachable_statements(self, import_path: str) -> str:
        """Hash the built-in definition at `import_path`, and all that it transitively refers to."""
        self._require_module(import_path.partition(":")[0])
        pending = [import_path.replace(":", ".")]
        visited_paths = set(pending)
        statements: dict[ast.stmt, str] = {}  # statement → the name of its module
        while pending:
            dotted_path = pending.pop()
            if not is_built_in(dotted_path):
                continue
            module = self.index.find_modules_on_path(dotted_path)[-1]
            namespace = self._get_namespace(module)
            attribute = dotted_path[len(module.name) + 1 :]
            reached_statements, references = _look_up_attribute(namespace, attribute)
            for statement in reached_statements:
                if statement not in statements:
                    statements[statement] = module.name
                    _, statement_references = _analyse_statement(statement)
                    references += statement_references
            targets = set(namespace.imports.get(WILDCARD, []))
            for reference in references:
                targets.update(_resolve_reference(module.name, namespace, reference))
            pending += targets - visited_paths
            visited_paths |= targets
        sorted_statements = sorted(statements, key=lambda node: (statements[node], node.lineno))
        hashes = [_analyse_statement(statement)[0] for statement in sorted_statements]
        return hash_json([hashes, sorted(visited_paths)])


def _hash_module(module: Module) -> str:
    is_extension = module.path and module.path.suffix != ".py"
    if module.path and is_extension:
        return hash_json([module.name, compute_file_sha256(module.path)])
    return hash_json([module.name, repr(canonicalise_tree(module.tree, keep_docstrings=True))])


def _build_namespace(module: Module) -> _Namespace:
    namespace = _Namespace(defaultdict(list), defaultdict(list), [])
    for imported in module.imports:
        namespace.imports[imported.local_name].append(imported.bound_path)
    for statement in module.tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom) or is_docstring(statement):
            continue
        match statement:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                namespace.definitions[name].append(statement)
            case _:
                namespace.side_effects.append(statement)
    for statements in namespace.definitions.values():
        namespace.side_effects.extend(
            statement for statement in statements if _calls_built_in_code(statement, namespace)
        )
    return namespace


def _calls_built_in_code(definition: ast.stmt, namespace: _Namespace) -> bool:
    """Whether executing `definition` calls offsweep's code, which may have side effects."""
    callables: list[ast.AST]
    if isinstance(definition, ast.ClassDef):
        callables = [*definition.decorator_list, *definition.bases, *definition.keywords]
    elif isinstance(definition, ast.FunctionDef):
        callables = [*definition.decorator_list]
    else:
        callables = [node.func for node in ast.walk(definition) if isinstance(node, ast.Call)]
    # The module name "offsweep" makes a definition of the same module count as built-in.
    return any(
        is_built_in(target)
        for node in callables
        for reference in _find_references(node)
        for target in _resolve_reference("offsweep", namespace, reference)
    )


def _look_up_attribute(namespace: _Namespace, attribute: str) -> tuple[list[ast.stmt], list[str]]:
    """Return the statements that `attribute` depends on, and the local names to resolve next.

    If the module neither defines nor imports `attribute`, return all its statements and imports.
    """
    name = attribute.partition(".")[0]
    if name in namespace.definitions or name in namespace.imports:
        return [*namespace.definitions.get(name, []), *namespace.side_effects], [attribute]
    definitions = [node for statements in namespace.definitions.values() for node in statements]
    return [*definitions, *namespace.side_effects], list(namespace.imports)


def _resolve_reference(module_name: str, namespace: _Namespace, reference: str) -> list[str]:
    """Return the dotted paths that `reference` may mean; none for a local variable."""
    name, dot, attributes = reference.partition(".")
    if name in ("globals", "eval"):  # these can reach any definition in the module
        return [module_name]
    targets = [f"{path}{dot}{attributes}" for path in namespace.imports.get(name, [])]
    return [*targets, f"{module_name}.{name}"] if name in namespace.definitions else targets


@lru_cache(maxsize=4096)  # the stages of a sweep reach mostly the same definitions
def _analyse_statement(statement: ast.stmt) -> tuple[str, set[str]]:
    """Return the statement's hash, and the dotted names that it refers to."""
    canonical_text = repr(canonicalise_tree(statement, keep_docstrings=False))
    return hash_json(canonical_text), set(_find_references(statement))


def _find_references(node: ast.AST) -> Iterator[str]:
    """Yield every dotted name in `node`, such as `losses.td_target`."""
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield ".".join([node.id, *reversed(attributes)])
    for child in ast.iter_child_nodes(node):
        yield from _find_references(child)
