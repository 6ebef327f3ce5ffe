"""Works out a shell word's value: it removes quotes, and puts variables in."""

import codecs
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress

from tree_sitter import Node

from harness.util.errors import UsageError

# Characters that no accepted text holds.
UNKNOWN = "\0"  # On both sides of the reason why a part has no value. That matters only in a word that is used.
GAP = "\1"  # Where a word splits in two.
QUOTED = "\2"  # Keeps an empty word.
MAX_VALUE_CHARS = 2**17
# Scripts extend these whether or not they are set.
SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "CPATH", "PYTHONPATH")

Variables = dict[str, str | list[str]]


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
