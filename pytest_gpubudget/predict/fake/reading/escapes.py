"""Following a plain float that stands for an unknown value, through the caller's source.

Python makes a true float of whatever `float(loss)` is answered with, and that cannot refuse a
comparison when it comes. So the source is searched for one beforehand: through arithmetic,
variables, lists and dictionaries, the attributes and functions of that file, and through `return`
into the callers. Where the search loses it, the number is NaN.
"""

import ast
import itertools
import linecache
import traceback
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType

from pytest_gpubudget.tracking import frames

_CHECKS = {"isnan", "isinf", "isfinite"}
_COMPARISONS = {"isclose", "allclose", "approx", "array_equal"}
#: These give a number or an array that depends on their argument.
_NUMERIC = {
    *("float", "int", "abs", "round", "sum", "fsum", "min", "max", "mean", "fmean", "median"),
    *("average", "nanmean", "std", "var", "exp", "log", "log2", "log10", "sqrt", "pow", "item"),
    *("array", "asarray", "diff", "tolist", "float32", "float64"),
}
_COPYING = {"list", "tuple", "sorted", "reversed"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)
_DEEPEST = 4

#: The keys under which a container holds the number. None is any key, and no keys is the number.
Path = tuple[object, ...]


@dataclass
class Fate:
    """What the code goes on to do with the number."""

    #: `file:line: source` of a decision by it.
    decided_at: str | None = None
    is_checked_for_nan: bool = False
    returned: set[Path] = field(default_factory=set)


def fate_in(frame: FrameType | None) -> Fate:
    """Of the number that this frame is about to get."""
    whole, paths = Fate(), {Path()}
    names = (each.f_code.co_name for each, _ in traceback.walk_stack(frame))
    tests = frozenset(name for name in names if name.startswith("test"))
    while frame is not None and paths and whole.decided_at is None:
        at = frame.f_code, frame.f_lasti, frame.f_lineno
        fates = [_fate_at(*at, path, tests) for path in paths]
        whole.decided_at = next((fate.decided_at for fate in fates if fate.decided_at), None)
        whole.is_checked_for_nan |= any(fate.is_checked_for_nan for fate in fates)
        paths = {path for fate in fates for path in fate.returned}
        while frame.f_back and frame.f_code.co_name.endswith(("comp>", "genexpr>")):
            frame = frame.f_back  # The search has covered the function around it.
        frame = frame.f_back
        if frame is not None and not frames.is_users(frame.f_code.co_filename):
            break
    return whole


@lru_cache(maxsize=1024)
def _fate_at(code: CodeType, offset: int, line: int, path: Path, tests: frozenset[str]) -> Fate:
    parents = _parents_in("".join(linecache.getlines(code.co_filename)))
    search = _Search(code, parents, tests)
    calls = [node for node in parents if isinstance(node, ast.Call) and node.lineno == line]
    if hasattr(code, "co_positions"):
        _, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        ending = [c for c in calls if (c.end_lineno, c.end_col_offset) == (last, end)]
        calls = [call for call in ending if call.col_offset == column] or ending or calls
    if len(calls) > 1:  # Python 3.10 knows only the line.
        calls = [call for call in calls if _name_of(call.func) in _NUMERIC | _CHECKS]
    for call in calls:
        if _name_of(call.func) in _CHECKS | _COMPARISONS:
            search.passed_to(call, path)
        else:
            search.follow(call, path)
    return search.fate


@lru_cache(maxsize=32)
def _parents_in(source: str) -> dict[ast.AST, ast.AST]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has changed since it was imported.
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _name_of(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


class _Search:
    """Follows the number through one file, from the function that gets it."""

    def __init__(
        self, start: CodeType, parents: dict[ast.AST, ast.AST], tests: frozenset[str]
    ) -> None:
        self.fate = Fate()
        #: Those that are running. The file's other tests have numbers of their own.
        self._tests = tests
        self._file, self._start, self._parents = start.co_filename, start.co_name, parents
        self._seen: set[tuple[ast.AST, Path]] = set()

    def follow(self, node: ast.expr, path: Path) -> None:
        """The expression `node` holds the number, at `path`."""
        if (node, path) in self._seen or len(path) > _DEEPEST:
            return
        self._seen.add((node, path))
        match parent := self._parents[node]:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                pass
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
                self._decide(node, path)
            case ast.If() | ast.While() | ast.Assert() | ast.IfExp() if parent.test is node:
                self._decide(node, path)
            case ast.BinOp(left=ast.Constant(value=str())):  # It is only formatted.
                pass
            case ast.BinOp() | ast.UnaryOp() | ast.IfExp():
                self.follow(parent, path)
            case ast.Call() if node is not parent.func:
                self.passed_to(parent, path)
                self._enter(parent, node, path)
            case ast.Attribute(attr=method) if method in _NUMERIC:
                if isinstance(call := self._parents[parent], ast.Call):
                    self.follow(call, ())
            case ast.keyword():
                self._enter(self._parents[parent], node, path)
            case ast.Return() | ast.Lambda():
                self._return(self._scope_of(node), path)
            case _:
                self._move(node, parent, path)

    def _move(self, node: ast.expr, parent: ast.AST, path: Path) -> None:
        """Into and out of variables and containers."""
        match parent:
            case ast.Assign(targets=targets):
                for target in targets:
                    self._store(target, path)
            case ast.AugAssign() | ast.AnnAssign():
                self._store(parent.target, path)
            case ast.NamedExpr():
                self._store(parent.target, path)
                self.follow(parent, path)
            case ast.For() | ast.comprehension() if parent.iter is node:
                self._store(parent.target, path[1:])
            case ast.Tuple() | ast.List():
                self.follow(parent, (parent.elts.index(node), *path))
            case ast.ListComp() | ast.GeneratorExp():
                self.follow(parent, (None, *path))
            case ast.Dict() if node in parent.values:
                self.follow(parent, (_key_of(parent.keys[parent.values.index(node)]), *path))
            case ast.Subscript(slice=ast.Slice(), ctx=ast.Load()) if parent.value is node:
                self.follow(parent, path)
            case ast.Subscript(ctx=ast.Load()) if parent.value is node:
                if not path or path[0] in (None, _key_of(parent.slice)):
                    self.follow(parent, path[1:])

    def passed_to(self, call: ast.Call, path: Path) -> None:
        name = _name_of(call.func)
        if name in _CHECKS:
            self.fate.is_checked_for_nan = True
        elif name in _COMPARISONS or name.startswith("assert"):
            self._decide(call, path)
        elif name in _NUMERIC:
            self.follow(call, ())
        elif name in _COPYING:
            self.follow(call, path)
        elif name == "map" and _name_of(call.args[0]) in _CHECKS:
            self.fate.is_checked_for_nan = True
        elif name in ("append", "extend") and isinstance(call.func, ast.Attribute):
            self._store(call.func.value, (None, *path) if name == "append" else path)

    def _enter(self, call: ast.AST, argument: ast.expr, path: Path) -> None:
        """Into each function of this file that has the name of the one called."""
        if not isinstance(call, ast.Call):
            return
        for function in self._parents:
            if isinstance(function, ast.FunctionDef) and function.name == _name_of(call.func):
                names = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
                given = [*zip(names, call.args, strict=False)]
                given += [(each.arg or "", each.value) for each in call.keywords]
                holders = {name for name, value in given if value is argument}
                for use in ast.walk(function):
                    if _is_read(use) and isinstance(use, ast.Name) and use.id in holders:
                        self.follow(use, path)

    def _return(self, function: ast.AST, path: Path) -> None:
        """The callers of the first function are known from the stack."""
        if not isinstance(function, ast.FunctionDef) or function.name == self._start:
            self.fate.returned.add(path)
            return
        for node in self._parents:
            if isinstance(node, ast.Call) and _name_of(node.func) == function.name:
                self.follow(node, path)

    def _scope_of(self, node: ast.AST) -> ast.AST:
        return node if isinstance(node, _SCOPES) else self._scope_of(self._parents[node])

    def _decide(self, node: ast.expr, path: Path) -> None:
        """Whether a container is empty says nothing of the numbers in it."""
        function = getattr(self._scope_of(node), "name", "")
        is_running = function in self._tests or not function.startswith("test")
        if not path and is_running and self.fate.decided_at is None:
            where = self._file, node.lineno
            self.fate.decided_at = f"{frames.place(*where)}: {frames.source(*where)}"

    def _store(self, target: ast.expr, path: Path) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for index, part in enumerate(target.elts):
                if path and path[0] in (None, index):
                    self._store(part, path[1:])
        elif isinstance(target, ast.Subscript):
            self._store(target.value, (_key_of(target.slice), *path))
        else:
            for use in self._later_uses(target):
                self.follow(use, path)

    def _later_uses(self, target: ast.expr) -> list[ast.expr]:
        """In a loop, an earlier line comes later too. An attribute outlives its function."""
        if isinstance(target, ast.Attribute):
            attributes = (node for node in self._parents if isinstance(node, ast.Attribute))
            return [node for node in attributes if node.attr == target.attr and _is_read(node)]
        scope: ast.AST = target
        first = target.lineno + 1
        while not isinstance(scope, _SCOPES):
            scope = self._parents[scope]
            first = scope.lineno if isinstance(scope, _LOOPS) else first
        variable = ast.unparse(target)
        return [
            node
            for node in ast.walk(scope)
            if isinstance(node, ast.Name)
            and _is_read(node)
            and (node.lineno >= first or _follows(node, target))
            and ast.unparse(node) == variable
        ]


def _is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _follows(node: ast.expr, target: ast.expr) -> bool:
    return node.lineno == target.lineno and node.col_offset > target.col_offset


def _key_of(key: ast.expr | None) -> object:
    return key.value if isinstance(key, ast.Constant) else None
