"""Whether a value that a script reads from the GPU can decide a size or a branch.

`print(loss.item())` cannot, and `x[:count.item()]` can. The value is followed through the source:
through arithmetic, variables, containers and the functions of its file, and on to the caller if it
is returned. An integer or a truth value that is lost from sight is taken to decide. A real number
is not, until it is compared or rounded.
"""

import ast
import linecache
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

_REPORTS = re.compile(
    r"p?print.*|.*_print|log|log_.*|_?save.*|info|debug|warn|warning|error|write.*|format|str|repr"
    r"|dumps?|add_(scalars?|images?|text|batch|histogram)|set_(postfix|description).*|exit|len"
    r"|isnan|isinf|isfinite|(batch_)?decode|.*_score|compute|state_dict|makedirs|join|plot|imshow"
    r"|copyfile|unlink|rmtree"
)
"""Functions that show, store or score a value, and allocate nothing for it."""
_ROUNDS = re.compile(r"int|bool|ceil|floor|long|astype|arg(max|min|sort)|where|nonzero|any|all")
_KEEPS = re.compile(
    r"item|tolist|cpu|to|numpy|float|round|abs|sum|mean|max|min|exp|sqrt|list|tuple|dict|zip"
    r"|enumerate|sorted|(as)?array|tensor|cat|concatenate|stack"
)
_STORES = ("append", "extend", "add", "update")
_CHECKS_FINITE = re.compile(r"\b(isnan|isinf|isfinite)\(")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

Position = tuple[int | None, int | None, int | None, int | None]
"""As `co_positions` has it: the first and last line, and the first and last column."""


class Use(NamedTuple):
    decides: bool
    returns: frozenset[bool] = frozenset()
    """If the function returns the value: whether it is then an integer or a truth value."""


@cache
def use_at(path: str, position: Position, is_discrete: bool, is_returned: bool = False) -> Use:
    """What becomes of the value that the code at a position reads, or gets back from a call."""
    source = _source(path)
    node = source.node_at(position)
    if node is None:
        return Use(is_discrete)
    flow = _Flow(source, source.scope_of(node))
    decides = flow.follow(node, is_discrete) if is_returned else flow.start(node, is_discrete)
    return Use(decides, frozenset(flow.returns))


class _Source:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents = {c: node for node in ast.walk(tree) for c in ast.iter_child_nodes(node)}

    def node_at(self, position: Position) -> ast.AST | None:
        """A method's call that spans lines is said to start at the method's name."""
        line, last_line, column, last_column = position
        ending = [
            node
            for node in self.parents
            if isinstance(node, ast.expr | ast.stmt) and not isinstance(node, ast.Expr)
            if (node.end_lineno, node.end_col_offset) == (last_line, last_column)
        ]
        exact = [node for node in ending if (node.lineno, node.col_offset) == (line, column)]
        return next(iter(exact or [node for node in ending if isinstance(node, ast.Call)]), None)

    def scope_of(self, node: ast.AST) -> ast.AST:
        while node in self.parents and not isinstance(node, _FUNCTIONS):
            node = self.parents[node]
        return node


@cache
def _source(path: str) -> _Source:
    try:
        return _Source(ast.parse("".join(linecache.getlines(path))))
    except SyntaxError:
        return _Source(ast.Module([], []))


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class _Flow:
    """Each method gives whether the value decides something."""

    def __init__(self, source: _Source, function: ast.AST) -> None:
        self._source, self._function = source, function
        self._seen: set[tuple[ast.AST, bool]] = set()
        self.returns: set[bool] = set()

    def start(self, node: ast.AST, is_discrete: bool) -> bool:
        match node:
            case ast.If() | ast.IfExp() | ast.While() | ast.Assert():
                return self.follow(node.test, True)
            case ast.Call():
                return self._passed(node, None, is_discrete)
            case ast.Subscript() | ast.ListComp() | ast.GeneratorExp():
                return True
            case ast.expr():
                return self.follow(node, is_discrete)
        return is_discrete

    def follow(self, node: ast.AST, is_discrete: bool) -> bool:
        if (node, is_discrete) in self._seen:
            return False
        self._seen.add((node, is_discrete))
        match parent := self._source.parents[node]:
            case ast.Expr() | ast.FormattedValue() | ast.Assert() | ast.Raise():
                return False
            case ast.If() | ast.IfExp() | ast.While() if node is parent.test:
                return is_discrete and self._branches(parent)  # `if losses:` asks for any at all.
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return False
            case ast.Subscript() if node is parent.slice:
                return True
            case ast.Attribute(attr="shape" | "size" | "dtype"):
                return False
            case ast.Compare() | ast.BinOp(op=ast.FloorDiv()):
                return self.follow(parent, True)
            case ast.BinOp(op=ast.Div()):
                return self.follow(parent, False)
            case ast.Call():
                return self._passed(parent, node, is_discrete)
            case ast.keyword():
                call = self._source.parents[parent]
                return not isinstance(call, ast.Call) or self._passed(call, parent, is_discrete)
            case ast.Assign():
                return self._stored(parent.targets, is_discrete)
            case ast.AugAssign() | ast.AnnAssign():
                return self._stored([parent.target], is_discrete)
            case ast.NamedExpr():
                return self._stored([parent.target], is_discrete) or self.follow(
                    parent, is_discrete
                )
            case ast.For() | ast.comprehension():
                return node is not parent.iter or self._stored([parent.target], is_discrete)
            case ast.Return() if self._source.scope_of(parent) is self._function:
                self.returns.add(is_discrete)
                return False
            case ast.Return():
                return self._returned(self._source.scope_of(parent), is_discrete)
            case ast.expr():
                return self.follow(parent, is_discrete)
        return is_discrete

    def _passed(self, call: ast.Call, argument: ast.AST | None, is_discrete: bool) -> bool:
        name = _callee(call)
        is_own = isinstance(call.func, ast.Name) or not _REPORTS.fullmatch(name)
        if is_own and (function := self._defined(name)):
            names = [parameter.arg for parameter in function.args.args if parameter.arg != "self"]
            given = dict[ast.AST | None, str | None](zip(call.args, names))
            given.update({keyword: keyword.arg for keyword in call.keywords})
            if parameter := given.get(argument):
                return self._read(function, parameter, is_discrete)
        if _REPORTS.fullmatch(name):
            return False
        if _ROUNDS.fullmatch(name) or (name == "round" and len(call.args) == 1):
            return self.follow(call, True)
        if _KEEPS.fullmatch(name) or argument is call.func:
            return self.follow(call, is_discrete)
        if name in _STORES and isinstance(call.func, ast.Attribute):
            return self._stored([call.func.value], is_discrete)
        return is_discrete

    def _defined(self, name: str) -> ast.FunctionDef | None:
        functions = (n for n in self._source.parents if isinstance(n, ast.FunctionDef))
        return next((function for function in functions if function.name == name), None)

    def _returned(self, function: ast.AST, is_discrete: bool) -> bool:
        name = getattr(function, "name", None)
        calls = [n for n in self._source.parents if isinstance(n, ast.Call) and _callee(n) == name]
        return any(self.follow(call, is_discrete) for call in calls) if calls else is_discrete

    def _stored(self, targets: Iterable[ast.AST], is_discrete: bool) -> bool:
        return any(self._stored_in(target, is_discrete) for target in targets)

    def _stored_in(self, target: ast.AST, is_discrete: bool) -> bool:
        match target:
            case ast.Name():
                return self._read(self._source.scope_of(target), target.id, is_discrete)
            case ast.Attribute(attr="_metrics" | "_logs"):  # TRL's trainers collect what they log.
                return False
            case ast.Attribute():
                return self._read(self._source.tree, target.attr, is_discrete, "attr")
            case ast.Subscript() | ast.Starred():
                return self._stored_in(target.value, is_discrete)
            case ast.Tuple() | ast.List():
                return self._stored(target.elts, is_discrete)
        return is_discrete

    def _read(self, scope: ast.AST, name: str, is_discrete: bool, field: str = "id") -> bool:
        uses = (node for node in ast.walk(scope) if getattr(node, field, None) == name)
        loads = (node for node in uses if isinstance(getattr(node, "ctx", None), ast.Load))
        return any(self.follow(node, is_discrete) for node in loads)

    def _branches(self, branch: ast.If | ast.IfExp | ast.While) -> bool:
        """Numbers are taken to be finite, so a test of that goes as it would in a healthy run."""
        if _CHECKS_FINITE.search(ast.unparse(branch.test)):
            return False
        if isinstance(branch, ast.IfExp):
            return _computes(branch.body) or _computes(branch.orelse) or self.follow(branch, True)
        return isinstance(branch, ast.While) or any(map(self._matters, branch.body + branch.orelse))

    def _matters(self, statement: ast.stmt) -> bool:
        """Whether the run can differ in memory for executing a statement or not."""
        match statement:
            case ast.Pass() | ast.Raise():
                return False
            case ast.Expr():
                return _computes(statement.value)
            case ast.Assign():
                return _computes(statement.value) or self._stored(statement.targets, True)
            case ast.AugAssign():
                return _computes(statement.value) or self._stored([statement.target], True)
            case ast.If():
                return any(map(self._matters, statement.body + statement.orelse))
        return True


def _computes(node: ast.AST) -> bool:
    """Whether an expression may make a tensor."""
    if isinstance(node, ast.Call):
        return not _REPORTS.fullmatch(_callee(node))
    return isinstance(node, ast.BinOp) or any(map(_computes, ast.iter_child_nodes(node)))
