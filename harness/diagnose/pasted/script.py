"""Splits shell text into the simple commands that it would run, each with its variables."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from harness.diagnose.pasted.words import GAP, QUOTED, Expander, Variables, source
from harness.util.errors import UsageError
from harness.util.text import is_c_string

MAX_CHARS = 2**16
MAX_DEPTH = 100
IN_TURN = ("program", "list", "pipeline", "subshell", "compound_statement", "negated_command")
ASSIGNING = ("variable_assignment", "variable_assignments", "declaration_command")

# What a terminal or a web page adds to a command, and what stands in its place.
PASTED = (
    (r"\A\ufeff", ""),
    (r"\r\n?", "\n"),
    (r"^[ \t]*(```|~~~)\w*[ \t]*$", ""),
    ("\N{NO-BREAK SPACE}", " "),
    (r"\\[ \t]+$", "\\\\"),
    (r"(?<=\s)\\[ \t]+(?=-)", ""),  # Continued lines that were joined into one.
    (r"(?<=\\\n)> +(?=-|\w+=|vllm )", ""),  # The prompt of a continued line.
    (r"^[ \t]*(\([\w.-]+\) +)*(\[?[\w.-]+@[\w.-]+[^\n$#%]{0,200}[$#%]|(ba)?sh-[\d.]+[$#]|[$%\u276f]) +", ""),
    (r"^!(?=\S)", ""),  # A notebook's.
    (r"\\\s*\Z", ""),
)


@dataclass(frozen=True)
class Command:
    """Holds a command with the variables that the text gives it. With a `flaw`, its words cannot be trusted."""

    words: tuple[str, ...]
    env: dict[str, str]
    line: int
    flaw: str | None = None


def _cleaned(text: str) -> str:
    if len(text) > MAX_CHARS:
        raise UsageError(f"--serve: longer than the limit of {MAX_CHARS:,} characters")
    if not is_c_string(text) or GAP in text or QUOTED in text:
        raise UsageError("--serve: it holds characters that are not text")
    for pattern, replacement in PASTED:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def _nodes(root: Node) -> Iterator[Node]:
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise UsageError(f"--serve: nested deeper than the limit of {MAX_DEPTH} levels")
        yield node
        pending += [(child, depth + 1) for child in node.children]


def _may_matter(node: Node) -> bool:
    """Says whether it might set a variable or start vLLM."""
    assigns = any(inner.type in ASSIGNING for inner in _nodes(node))
    return node.type != "comment" and (assigns or "vllm" in source(node))


class _Reader:
    def __init__(self, text: str, inherited: Mapping[str, str]) -> None:
        self.root = Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node
        self.errors = [node for node in _nodes(self.root) if node.is_error or node.is_missing]
        self.variables: Variables = dict(inherited)
        self.exported = set(inherited)
        self.assigned: set[str] = set()
        self.expander = Expander(self.variables)
        self.flaw: str | None = None  # It holds for all that follows.

    def commands(self, node: Node, redirects: tuple[Node, ...] = ()) -> Iterator[Command]:
        """Yields the node's commands. The `redirects` after it belong to the last one."""
        is_conditional = node.type == "list" and any(child.type == "test_command" for child in node.children)
        if node.type == "command":
            yield self._command(node, redirects)
        elif node.type == "redirected_statement":
            if body := node.child_by_field_name("body"):
                yield from self.commands(body, (*node.children_by_field_name("redirect"), *redirects))
        elif node.type in ASSIGNING:
            self._assign(node)
        elif node.type == "unset_command":
            for name in node.named_children:
                self.variables.pop(source(name), None)
        elif (node.type in IN_TURN and not is_conditional) or node.is_error:
            children = node.named_children
            for child in children:
                yield from self.commands(child, redirects if child == children[-1] else ())
        elif _may_matter(node):
            line = node.start_point.row + 1
            self.flaw = self.flaw or f"line {line} has a condition, a loop or a function, which is not followed"
            yield Command((), {}, line, self.flaw)

    def _assign(self, node: Node) -> None:
        exports = re.match(r"export\b|declare +-\w*x", source(node)) and node.type == "declaration_command"
        for child in [node] if node.type == "variable_assignment" else node.named_children:
            name = source(child.child_by_field_name("name") or child)
            if child.type == "variable_assignment":
                self.variables[name] = self._assigned_value(child, name)
                self.assigned.add(name)
            if exports:
                self.exported.add(name)

    def _assigned_value(self, node: Node, name: str) -> str | list[str]:
        value = node.child_by_field_name("value")
        before = self.variables.get(name, "") if node.children[1].type == "+=" else ""
        if value is None or value.type != "array":
            return "".join(before) + self.expander.value(value)
        items = [word for item in value.named_children if item.type != "comment" for word in self.expander.words(item)]
        return (before if isinstance(before, list) else []) + items

    def _command(self, node: Node, redirects: tuple[Node, ...]) -> Command:
        env = {}
        for name, value in self.variables.items():
            if name in self.assigned & self.exported and isinstance(value, str):
                env[name] = value
        word_nodes = []
        for child in node.named_children:
            if child.type == "variable_assignment":
                name = source(child.children[0])
                env[name] = Expander(self.variables | env).value(child.child_by_field_name("value"))
            elif not child.type.endswith("redirect") and child.type != "comment":
                word_nodes.append(child)
        # The parser takes the words after a redirection's file for more files.
        for redirect in redirects:
            word_nodes += redirect.children_by_field_name("destination")[1:]
        words = tuple(word for child in word_nodes for word in self.expander.words(child))
        return Command(words, env, node.start_point.row + 1, self.flaw or self._flaw_up_to((node, *redirects)))

    def _flaw_up_to(self, nodes: tuple[Node, ...]) -> str | None:
        """Looks for flaws only up to the command, since what follows is often its log."""
        lines = [error.start_point.row for error in self.errors if error.start_point.row <= nodes[-1].end_point.row]
        redirections = "".join(map(source, nodes[1:]))
        if placeholder := re.search(r"<[\w /.-]+>", redirections):
            return f"{placeholder[0]} is a placeholder; write the value in its place"
        return f"line {min(lines) + 1} is not valid shell text (is a quote left open?)" if lines else None


def commands_of(text: str, inherited: Mapping[str, str]) -> list[Command]:
    """Reads the text as a shell that starts with the `inherited` variables."""
    reader = _Reader(_cleaned(text), inherited)
    return list(reader.commands(reader.root))
