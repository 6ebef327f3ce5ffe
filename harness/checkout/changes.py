"""Finds the statements that a change adds or touches. Comments, docstrings and formatting are no change."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from harness.util.errors import UsageError

Function = ast.FunctionDef | ast.AsyncFunctionDef
BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
ONLY_REPORTS = re.compile(r"raise\b|logger\.\w+\(|warnings\.warn\(")


@dataclass(frozen=True)
class Statement:
    """Holds a simple statement, or the head of a compound one. Equal statements may stand on other lines."""

    scope: str  # The dotted name of its function or class, which is empty at a module's top.
    in_function: bool
    blocks: tuple[str, ...]  # Those around it in its scope, such as ("body", "orelse").
    text: str
    lines: range = field(compare=False)  # It has run if any of these has.
    reads: frozenset[str] = field(compare=False, default=frozenset())
    binds: frozenset[str] = field(compare=False, default=frozenset())


IMPORT = Statement("", False, (), "", range(0))  # This stands for the import of a file that has no functions.


@dataclass(frozen=True, eq=False)
class Target:
    """Names a statement that should run. `like` are those of the base that ran when it would have."""

    file: str
    statement: Statement
    like: tuple[Statement, ...] = ()
    is_changed: bool = True  # If not, it stands in for a change that has no line of its own to run.

    @property
    def only_reports(self) -> bool:
        return bool(ONLY_REPORTS.match(self.statement.text))


@dataclass(frozen=True)
class Change:
    """Holds a changed function, or the changed top of a class or a module."""

    file: str
    scope: str
    targets: tuple[Target, ...]
    affected: tuple[Statement, ...] = ()  # Those of the base that it removes, leads to or feeds.

    @property
    def deciding(self) -> list[Target]:
        """Lists the targets of which one has to run. Sound code never gets to those that raise or warn."""
        return [target for target in self.targets if not target.only_reports]

    @property
    def name(self) -> str:
        return f"{self.file}: {self.scope}" if self.scope else self.file


def _does_nothing(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return ast.unparse(node.test).endswith("TYPE_CHECKING") and not node.orelse
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _head(node: ast.AST) -> ast.AST:
    """Copies a node without its blocks."""
    head = type(node)(**{name: [] if name in BLOCKS else value for name, value in ast.iter_fields(node)})
    return ast.copy_location(head, node)


def _statement(node: ast.AST, scope: str, in_function: bool, blocks: tuple[str, ...]) -> Statement:
    head = _head(node)
    reads: set[str] = set()
    binds: set[str] = set()
    lines = []
    for part in ast.walk(head):
        if isinstance(part, ast.Name):
            (binds if isinstance(part.ctx, ast.Store) else reads).add(part.id)
        elif isinstance(part, ast.Attribute):
            reads.add(part.attr)
        elif isinstance(part, ast.alias):
            binds.add(part.asname or part.name.partition(".")[0])
        if hasattr(part, "lineno"):
            lines.append(part.lineno)
    span = range(min(lines), max(lines) + 1)
    return Statement(scope, in_function, blocks, ast.unparse(head), span, frozenset(reads), frozenset(binds))


def _function(node: Function, scope: str) -> Iterator[Statement]:
    """Starts with the signature, which has run once any line of the body has."""
    body = range(max(node.body[0].lineno, node.lineno), (node.end_lineno or node.lineno) + 1)
    yield Statement(scope, True, (), ast.unparse(_head(node)), body, _statement(node, scope, True, ()).reads)
    yield from _statements(node.body, scope, True, ("body",))


def _statements(nodes: list, scope: str, in_function: bool, blocks: tuple[str, ...]) -> Iterator[Statement]:
    for node in nodes:
        if _does_nothing(node):
            continue
        if isinstance(node, Function):
            yield from _function(node, f"{scope}.{node.name}".lstrip("."))
        elif isinstance(node, ast.ClassDef):
            name = f"{scope}.{node.name}".lstrip(".")
            yield _statement(node, name, False, ())
            yield from _statements(node.body, name, False, ("body",))
        elif isinstance(node, ast.ImportFrom):  # One by one, so that a new name leaves the others unchanged.
            for alias in node.names:
                single = ast.copy_location(ast.ImportFrom(node.module, [alias], node.level), node)
                yield _statement(single, scope, in_function, blocks)
        else:
            yield _statement(node, scope, in_function, blocks)
            for block in BLOCKS:
                yield from _statements(getattr(node, block, []), scope, in_function, (*blocks, block))


def statements_by_scope(source: bytes) -> dict[str, list[Statement]]:
    scopes = defaultdict(list)
    for statement in _statements(ast.parse(source).body, "", False, ()):
        scopes[statement.scope].append(statement)
    return dict(scopes)


def _has_no_code(statement: Statement) -> bool:
    """Recognises `global`, `nonlocal` and an annotation without a value, whose lines never run."""
    return bool(re.fullmatch(r"(global|nonlocal) .*|[\w.]+: [^=]*", statement.text))


def _changed_function(file: str, old: list[Statement], new: list[Statement]) -> Change:
    targets = []
    affected = []
    for kind, old_start, old_end, start, end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "equal":
            continue
        replaced = old[old_start:old_end]
        affected += old[old_start : old_end + 1]
        for statement in (*replaced, *new[start:end]):
            affected += [later for later in old[old_end:] if later.reads & statement.binds]
        if kind == "delete":  # What follows in its block shows that its place was reached, or else what came before.
            following = [each for each in new[start : start + 1] if each.blocks == replaced[0].blocks]
            neighbour = (following or [new[max(start - 1, 0)]])[0]
            targets.append(Target(file, neighbour, (replaced[0],), is_changed=False))
            continue
        neighbours = old[max(old_start - 1, 0) : old_start + 1]
        like = replaced or [each for each in neighbours if each.blocks == new[start].blocks]
        for statement in new[start:end]:
            if statement.blocks and not _has_no_code(statement):
                targets.append(Target(file, statement, tuple(like)))
    if all(target.only_reports for target in targets):
        targets.append(Target(file, new[0], is_changed=False))
    return Change(file, new[0].scope, tuple(targets), tuple(affected))


def _is_abstract(function: list[Statement]) -> bool:
    return all(statement.text.startswith("raise NotImplementedError") for statement in function[1:])


def _stand_ins(file: str, scope: str, names: set[str], scopes: dict[str, list[Statement]]) -> tuple[Target, ...]:
    """Returns the statements of this file that read one of the names, or else the functions in the scope."""
    while scope and scope not in scopes:  # It was deleted, and what it overrode may now run.
        scope = scope.rpartition(".")[0]
    readers = []
    entries = []
    for name, statements in scopes.items():
        if not statements[0].in_function or _is_abstract(statements):
            continue
        for each in statements:
            if each.reads & names and not _has_no_code(each) and not ONLY_REPORTS.match(each.text):
                readers.append(each)
        if not scope or f"{name}.".startswith(f"{scope}."):
            entries.append(statements[0])
    return tuple(Target(file, each, is_changed=False) for each in readers or entries or [IMPORT])


def _parsed(file: str, source: bytes) -> dict[str, list[Statement]]:
    try:
        compile(source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        place = f"{file}, line {error.lineno}" if getattr(error, "lineno", None) else file  # type: ignore[union-attr]
        raise UsageError(f"{place}: {getattr(error, 'msg', error)}") from error
    return statements_by_scope(source)


def changes_in(file: str, old_source: bytes | None, new_source: bytes | None) -> list[Change]:
    """Lists a file's changes. Raises UsageError if the new source is not valid Python."""
    new = _parsed(file, new_source or b"")
    try:
        old = _parsed(file, old_source or b"")
    except UsageError:  # The change mends it.
        old = {}
    if new_source is None:
        entries = tuple(statements[0] for statements in old.values())
        return [Change(file, "", (Target(file, IMPORT, is_changed=False),), entries)]

    changes = []
    for scope in dict.fromkeys([*new, *old]):
        before = old.get(scope, [])
        after = new.get(scope, [])
        if before == after:
            continue
        if not after or not after[0].in_function:
            names: set[str] = set()
            for statement in set(before) ^ set(after):
                names |= statement.binds
            changes.append(Change(file, scope, _stand_ins(file, scope, names, new), tuple(before[:1])))
        elif before or not _is_abstract(after):
            changes.append(_changed_function(file, before, after))
    return changes
