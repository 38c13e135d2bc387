"""A hash of a user's own code, which changes when they edit it, and not when a library is upgraded.

It covers the given classes and functions, and the user's classes, functions and constants that those refer to.
Comments, docstrings, layout and the rest of the file do not count.
"""

import ast
import copy
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from toughen.utils.process import is_library_file

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def code_digest(roots: Iterable[object], own_packages: Iterable[str] = ()) -> str:
    """Return the hash of the user's code behind `roots`. Those that belong to a library add nothing.

    Args:
        roots: Classes, functions, and objects of the user's classes, whose float attributes count.
        own_packages: Packages that count as the user's own, although they may be installed.
    """
    collector = _SourceCollector(set(own_packages))
    for root in roots:
        collector.visit(root)
        collector.visit_attributes(root)
    return hashlib.sha256("\n".join(sorted(collector.sources)).encode(errors="replace")).hexdigest()


class _SourceCollector:
    def __init__(self, own_packages: set[str]) -> None:
        self.sources: set[str] = set()
        self._own_packages = own_packages
        self._visited: set[object] = set()
        self._trees: dict[str, ast.Module] = {}

    def visit(self, value: object) -> None:
        """Collect the source of a class or function, and of what it refers to. Other values are passed over."""
        value = _unwrapped(value)
        if not isinstance(value, type | FunctionType) or value in self._visited:
            return
        self._visited.add(value)
        if not self._is_own(value.__module__):
            return
        if isinstance(value, type):
            self._visit_class(value)
        else:
            self._visit_function(value)

    def visit_attributes(self, value: object) -> None:
        """Collect the hyperparameters of an object of one of the user's classes, such as a rate of dropout."""
        if self._is_own(type(value).__module__):
            for name, attribute in getattr(value, "__dict__", {}).items():
                if isinstance(attribute, float):  # an integer may be a counter
                    self.sources.add(f"{type(value).__name__}.{name} = {attribute!r}")

    def _is_own(self, module_name: str | None) -> bool:
        package = str(module_name).partition(".")[0]
        if package == "toughen" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(str(module_name)), "__file__", None)
        return package in self._own_packages or package == "__main__" or not (file and is_library_file(file))

    def _visit_class(self, cls: type) -> None:
        namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        for node in self._nodes_at(namespace.get("__file__"), vars(cls).get("__firstlineno__"), cls.__name__):
            self._add(node, namespace)
        for member in [*cls.__bases__, *vars(cls).values()]:
            self.visit(member)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        nodes = self._nodes_at(code.co_filename, code.co_firstlineno, code.co_name)
        for node in nodes:
            self._add(node, function.__globals__, _closure(function))
        is_generated = code.co_name.startswith("__")  # as by a dataclass
        if not nodes and not is_generated:
            self.sources.add(_bytecode(code))

    def _add(self, node: ast.AST, namespace: Mapping[str, Any], closure: Mapping[str, Any] | None = None) -> None:
        """Collect the node's source, and follow each name in it."""
        self.sources.add(_without_docstrings(node))
        children = list(ast.walk(node))
        rebound = {
            name for child in children if isinstance(child, ast.Global | ast.Nonlocal) for name in child.names
        }
        attributes = {child.attr for child in children if isinstance(child, ast.Attribute)}
        for name in {child.id for child in children if isinstance(child, ast.Name)} - rebound:
            if closure and name in closure:
                self._visit_value(name, closure[name], constant_types=(float, int))
                continue
            self._visit_global(name, namespace)
            self._visit_members(namespace.get(name), attributes)

    def _visit_members(self, module: object, names: set[str]) -> None:
        """Follow these names in one of the user's modules, and on into its own, as in `package.helper.STEPS`."""
        if not (isinstance(module, ModuleType) and self._is_own(module.__name__)):
            return
        for name in names:
            self._visit_global(name, vars(module))
            self._visit_members(vars(module).get(name), names - {name})

    def _visit_global(self, name: str, namespace: Mapping[str, Any]) -> None:
        if name not in namespace or (id(namespace), name) in self._visited:
            return
        self._visited.add((id(namespace), name))
        tree = self._tree(namespace.get("__file__"))
        is_state = any(isinstance(node, ast.Global) and name in node.names for node in ast.walk(tree))
        self._visit_value(name, namespace[name], constant_types=() if is_state else (float,))
        for statement in _module_level_bindings(tree):
            if isinstance(statement, ast.ImportFrom):
                self._visit_import(statement, name, namespace)
            elif name in _assigned_names(statement):
                self._add(statement, namespace)

    def _visit_import(self, statement: ast.ImportFrom, name: str, namespace: Mapping[str, Any]) -> None:
        """Follow a name to the file that it is imported from, as a constant does not know where it is set."""
        written = "." * statement.level + (statement.module or "")
        for alias in statement.names:
            if (alias.asname or alias.name) not in (name, "*"):
                continue
            with suppress(ImportError):  # a relative import outside a package, which some scripts try first
                origin = resolve_name(written, namespace.get("__package__"))
                self._visit_members(sys.modules.get(origin), {name if alias.name == "*" else alias.name})

    def _visit_value(self, name: str, value: object, constant_types: tuple[type, ...]) -> None:
        # Other values, such as flags and lists, may be state that a run changes.
        if type(value) in constant_types:
            self.sources.add(f"{name} = {value!r}")
        self.visit(value)

    def _nodes_at(self, file: str | None, line: int | None, name: str) -> list[ast.AST]:
        """Return the definitions of that name that begin on that line. Lambdas may share one."""
        found: list[ast.AST] = []
        for node in ast.walk(self._tree(file)):
            if isinstance(node, ast.Lambda) and (node.lineno, "<lambda>") == (line, name):
                found.append(node)
            if isinstance(node, _DEFINITIONS) and node.name == name:
                first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                if first_line == line:
                    found.append(node)
        return found

    def _tree(self, file: str | None) -> ast.Module:
        """Return the parsed file or notebook cell. It is empty if Python has not kept the source."""
        file = file or ""
        if file not in self._trees:
            linecache.checkcache(file)
            try:
                self._trees[file] = ast.parse("".join(linecache.getlines(file)))
            except SyntaxError:  # it is being edited
                self._trees[file] = ast.parse("")
        return self._trees[file]


def _unwrapped(value: object) -> object:
    """Return the function inside a method, a property or a decorator."""
    if isinstance(value, staticmethod | classmethod | MethodType):
        return _unwrapped(value.__func__)
    if isinstance(value, partial | cached_property):
        return _unwrapped(value.func)
    if isinstance(value, property):
        return _unwrapped(value.fget)
    return inspect.unwrap(value) if isinstance(value, FunctionType) else value


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def _module_level_bindings(node: ast.AST) -> Iterator[ast.Assign | ast.AnnAssign | ast.AugAssign | ast.ImportFrom]:
    """Yield the assignments and imports of names outside any function or class, also those under an `if`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.ImportFrom):
            yield child
        elif not isinstance(child, _DEFINITIONS):
            yield from _module_level_bindings(child)


def _assigned_names(statement: ast.Assign | ast.AnnAssign | ast.AugAssign) -> set[str]:
    """Return the names that the statement sets, or whose items or attributes it sets."""
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _without_docstrings(node: ast.AST) -> str:
    node = copy.deepcopy(node)
    for child in ast.walk(node):
        if isinstance(child, _DEFINITIONS) and ast.get_docstring(child) is not None:
            child.body = child.body[1:] or [ast.Pass()]
    return ast.unparse(node)


def _bytecode(code: CodeType) -> str:
    """Describe code that has no source, such as that of `exec`."""
    constants = [_bytecode(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return repr((code.co_code, code.co_names, constants))
