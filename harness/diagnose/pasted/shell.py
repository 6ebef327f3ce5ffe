"""Splits shell text into the simple commands that it would run, with their words expanded."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from harness.util.errors import UsageError
from harness.util.text import is_c_string

# Characters that no accepted text holds.
UNKNOWN = "\0"  # On both sides of the reason why a part has no value. That matters only in a word that is used.
GAP = "\1"  # Where a word splits in two.
QUOTED = "\2"  # Keeps an empty word.
MAX_VALUE_CHARS = 2**17
# Scripts extend these whether or not they are set.
SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "CPATH", "PYTHONPATH")

Variables = dict[str, str | list[str]]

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


def source(node: Node) -> str:
    return (node.text or b"").decode()


def _unknown(reason: str) -> str:
    return f"{UNKNOWN}{reason}{UNKNOWN}"


def known(word: str) -> str:
    if UNKNOWN in word:
        raise UsageError(f"--serve: {word.split(UNKNOWN)[1]}")
    return word


def _unescaped(text: str) -> str:
    return re.sub(r"\\\n|\\(.)|(\s+)", lambda match: GAP if match[2] else match[1] or "", text)


def _unescaped_in_quotes(text: str) -> str:
    return re.sub(r'\\\n|\\([$`"\\])', lambda match: match[1] or "", text)


class Expander:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables

    def words(self, node: Node) -> list[str]:
        """Expands a word. JSON keeps its quotes, unlike in a shell: vLLM can use nothing else."""
        text = source(node)
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(re.sub(r"^-[\w.-]+=", "", text)), dict | list):
                return [text]
        return [word.replace(QUOTED, "") for word in self._expand(node, False).split(GAP) if word]

    def value(self, node: Node | None) -> str:
        """Expands the value of an assignment, which does not split."""
        return self._expand(node, False).replace(GAP, " ").replace(QUOTED, "") if node else ""

    def _expand(self, node: Node, in_quotes: bool) -> str:
        text = source(node)
        if node.type == "string":
            quoted = self._between(node, node.start_byte + 1, node.end_byte - 1, True)
            return quoted if re.fullmatch(r'"\$(\{\w+\[@\]\}|@|\{@\})"', text) else QUOTED + quoted
        if node.type == "raw_string":
            return text if in_quotes else QUOTED + text[1:-1]
        if node.type == "ansi_c_string":
            return QUOTED + codecs.decode(text[2:-1].encode("latin-1", "backslashreplace"), "unicode_escape")
        if node.type in ("simple_expansion", "expansion"):
            return self._variable(node, in_quotes)
        if node.type in ("command_substitution", "process_substitution", "arithmetic_expansion"):
            return _unknown("$(...) and `...` are never run; write the value in their place")
        expanded = self._between(node, node.start_byte, node.end_byte, in_quotes)
        starts_a_word = node.parent is not None and node.parent.type != "concatenation"
        if text.startswith("~") and starts_a_word and not in_quotes:
            return os.path.expanduser(expanded)  # noqa: PTH111
        return expanded

    def _between(self, node: Node, start: int, end: int, in_quotes: bool) -> str:
        """Returns the node's text from byte `start` to `end`, with its children expanded."""
        literal: Callable[[str], str] = _unescaped_in_quotes if in_quotes else _unescaped
        content = node.text or b""
        parts = []
        for child in node.named_children:
            if child.start_byte >= start and child.type != "string_content":
                # In quotes, the parser may count the space before a `$` to the expansion.
                child_start = child.end_byte - len((child.text or b"").lstrip()) if in_quotes else child.start_byte
                parts.append(literal(content[start - node.start_byte : child_start - node.start_byte].decode()))
                parts.append(self._expand(child, in_quotes))
                start = child.end_byte
        parts.append(literal(content[start - node.start_byte : end - node.start_byte].decode()))
        expanded = "".join(parts)
        if len(expanded) > MAX_VALUE_CHARS:
            raise UsageError(f"--serve: a word grows past the limit of {MAX_VALUE_CHARS:,} characters")
        return expanded

    def _variable(self, node: Node, in_quotes: bool) -> str:
        text = source(node).lstrip()
        form = re.fullmatch(r"\$(\w+|[@*])|\$\{(\w+|[@*])(\[[@*]\])?(?:(:?[-=+?]).*)?\}", text, re.DOTALL)
        if not form:
            return _unknown(f"{text.partition(chr(10))[0][:40]} is not worked out; write the value in its place")
        name = form[1] or form[2]
        operator = form[4] or ""
        value = [] if name in "@*" else self.variables.get(name)
        if isinstance(value, list) and form[3] == "[@]" and in_quotes and not operator:
            return GAP.join(QUOTED + item for item in value)
        if isinstance(value, list):
            value = " ".join(value if form[3] else value[:1])

        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator.endswith("+") and not is_set:
            return ""
        if operator.endswith("+") or (operator.endswith(("-", "=")) and not is_set):
            rest = text[form.end(4) : -1].encode()
            other = self._between(node, node.end_byte - 1 - len(rest), node.end_byte - 1, in_quotes)
            if operator.endswith("="):
                self.variables[name] = other.replace(GAP, " ").replace(QUOTED, "")
            return other
        if value is None and name in SEARCH_PATHS and not operator:
            return ""
        if value is None or not is_set:
            return _unknown(f"${name} is not set; export it, or write its value in its place")
        return value if in_quotes or UNKNOWN in value else re.sub(r"\s+", GAP, value)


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


class _ScriptReader:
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
        return (before if isinstance(before, list) else []) + self._words(value.named_children)

    def _words(self, nodes: list[Node]) -> list[str]:
        words = []
        for node in nodes:
            if node.type != "comment":
                words += self.expander.words(node)
        return words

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
            elif not child.type.endswith("redirect"):
                word_nodes.append(child)
        # The parser takes the words after a redirection's file for more files.
        for redirect in redirects:
            word_nodes += redirect.children_by_field_name("destination")[1:]
        words = tuple(self._words(word_nodes))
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
    reader = _ScriptReader(_cleaned(text), inherited)
    return list(reader.commands(reader.root))
