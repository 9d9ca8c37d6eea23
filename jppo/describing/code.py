"""A function's code, without its comments, docstrings, layout, name and place."""

import ast
import dis
import functools
import hashlib
import linecache
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

# These are libraries however they were installed.
_STACK = {"jppo", "jax", "jaxlib", "flax", "optax", "equinox", "chex", "numpy", "gymnasium"}
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = Path(sysconfig.get_path("stdlib"))
# What only the layout, or an import elsewhere in the file, decides.
_INCIDENTAL = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN"}
_NOT_CODE = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Key(NamedTuple):
    """A step `[value]` of a chain. Its other steps are the names of attributes."""

    value: Any


Chain = tuple[str | Key, ...]


class Uses(NamedTuple):
    """What a function and those within it do with names.

    Attributes:
        reads: For each variable, the chains by which it is read, as in `config.sizes["x"]`.
        imports: The modules that it imports, each with the names that it takes from them.
        outer_writes: The global and nonlocal variables that it assigns to.
        attribute_writes: The attributes that it assigns to.
        words: All its names and its constant text.
    """

    reads: dict[tuple[str, bool], dict[Chain, None]]  # by the name, and whether it is a global
    imports: list[tuple[str, tuple[str, ...]]]
    outer_writes: set[str]
    attribute_writes: set[str]
    words: set[str]


def digest(text: object) -> str:
    return hashlib.sha256(repr(text).encode(errors="backslashreplace")).hexdigest()[:12]


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_library(module: Any) -> bool:
    """Whether the module of that name is jppo's, Python's, or one from a package index."""
    if package_of(module) in _STACK:
        return True
    if (file := getattr(sys.modules.get(module), "__file__", None)) is None:
        return package_of(module) in sys.stdlib_module_names
    return _is_library_file(file, package_of(module))


@functools.cache
def _is_library_file(file: str, package: str) -> bool:
    path = Path(file)
    if site := next((folder for folder in path.parents if folder.name in _INSTALLED), None):
        return package not in _installed_from_source(site)
    return path.is_relative_to(_STANDARD)


@functools.cache
def _installed_from_source(site: Path) -> set[str]:
    """A project that was installed by its path or its repository is still the user's code."""
    found = [metadata.Distribution.at(path.parent) for path in site.glob("*/direct_url.json")]
    return {
        file.parts[0].removesuffix(".py")
        for project in found
        if "conda" not in (project.read_text("INSTALLER") or "")
        for file in project.files or ()
    }


def digests(code: CodeType) -> list[str | None]:
    """Those of its instructions and of its syntax. If either is equal, so is the code.

    The instructions differ between versions of Python, and the syntax is known only if the file
    still holds the code that was loaded.
    """
    compiled = digest(_instructions(code))
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    return [compiled, _syntax_by_instructions(source).get(compiled)]


@functools.lru_cache(1024)
def _instructions(code: CodeType) -> Any:
    steps = [x for x in dis.get_instructions(code) if x.opname not in _INCIDENTAL]

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return sum(other.offset < step.argval for other in steps)
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(value, CodeType):
            return _instructions(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return arguments, [(x.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(x)) for x in steps]


@functools.lru_cache(64)
def _syntax_by_instructions(source: str) -> dict[str, str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            # A function's first line is all that ties it to its syntax, so each gets its own.
            kinds = (ast.FunctionDef, ast.Lambda)
            nodes = dict(enumerate((x for x in ast.walk(tree) if isinstance(x, kinds)), 10**7))
            for line, node in nodes.items():
                for start in (node, *getattr(node, "decorator_list", ())[:1]):
                    start.lineno, start.end_lineno = line, line + 1
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    return {
        digest(_instructions(code)): digest(_function_syntax(nodes[code.co_firstlineno]))
        for code in _within(module)
        if code.co_firstlineno in nodes and code.co_name == _name_of(nodes[code.co_firstlineno])
    }


def _name_of(node: ast.AST) -> str:
    return getattr(node, "name", "<lambda>")


def _function_syntax(node: Any) -> Any:
    """Its defaults and its decorators have become values, which are described as such."""
    arguments = [x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)]
    return arguments, _syntax(node.body)


def _syntax(node: Any) -> Any:
    if isinstance(node, list):
        return [_syntax(x) for x in node if not _is_docstring(x)]
    if isinstance(node, ast.JoinedStr):  # some versions of Python put empty text into an f-string
        return "f", _syntax([x for x in node.values if getattr(x, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return node
    fields = {name: x for name, x in ast.iter_fields(node) if x not in (None, [])}
    return type(node).__name__, [(x, _syntax(fields[x])) for x in sorted(fields.keys() - _NOT_CODE)]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


@functools.lru_cache(1024)
def uses(code: CodeType) -> Uses:
    found = Uses({}, [], set(), set(), set())
    for inner in _within(code):
        steps = [x for x in dis.get_instructions(inner) if x.opname not in _INCIDENTAL]
        cells = inner.co_cellvars + inner.co_freevars
        constants = (x for c in inner.co_consts for x in (c if isinstance(c, tuple) else (c,)))
        found.words.update(inner.co_names, (x for x in constants if isinstance(x, str)))
        found.words.update(inner.co_varnames[: inner.co_argcount + inner.co_kwonlyargcount])
        for i, step in enumerate(steps):
            kind, name = step.opname, step.argval
            if kind in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
                key = name, kind != "LOAD_DEREF"
                found.reads.setdefault(key, {})[_chain(steps[i + 1 : i + 20])] = None
            elif "LOAD_FAST" in kind and inner is code:  # newer versions join two in one
                *first, last = name if isinstance(name, tuple) else (name,)
                chains = {**dict.fromkeys(first, ()), last: _chain(steps[i + 1 : i + 20])}
                for local in chains.keys() - cells:  # a cell is loaded so only to be handed on
                    found.reads.setdefault((local, False), {})[chains[local]] = None
            elif kind == "IMPORT_NAME":
                level, taken = steps[i - 2].argval, steps[i - 1].argval
                found.imports.append(("." * level + name, taken or ()))
            elif kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in code.co_freevars):
                found.outer_writes.add(name)
            elif kind == "STORE_ATTR":
                found.attribute_writes.add(name)
    return found


def _chain(steps: list[dis.Instruction]) -> Chain:
    """The attributes and the constant keys that `steps` begin by taking."""
    if len(steps) < 2:
        return ()
    first, second = steps[:2]
    is_subscript = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
    if first.opname in _CONSTANTS and is_subscript:
        return Key(first.argval), *_chain(steps[2:])
    if first.opname == "COPY":  # as in `x.count += 1`
        return _chain(steps[1:])[:1]
    if first.opname == "STORE_ATTR":
        return (first.argval,)
    if first.opname not in _ATTRIBUTES:
        return ()
    if first.argval == "get" and second.opname in _CONSTANTS:
        return (Key(second.argval),)
    return first.argval, *_chain(steps[1:])
