"""Lists a release's public names from its source: `python -m tests.compat.public_names CHECKOUT > FILE`.

Each line is a module, a name, and for a function or a method its parameters. `=` marks one that has a default.
"""

import ast
import sys
from pathlib import Path


def _parameters(function):
    arguments = function.args
    positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    required = len(positional) - len(arguments.defaults)
    names = [name + "=" * (at >= required) for at, name in enumerate(positional)]
    keywords = [f"*{a.arg}" + "=" * bool(d) for a, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    return f"({','.join(names + keywords)})"


def _names(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
            if node.name == "__init__" or not node.name.startswith("_"):
                yield prefix + node.name + ("" if is_property else _parameters(node))
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield prefix + node.name
            yield from _names(node.body, f"{node.name}.")
            if any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list) and not node.bases:
                fields = [line for line in node.body if isinstance(line, ast.AnnAssign)]
                named = [("*" * ("kw_only" in ast.unparse(f))) + f.target.id + "=" * bool(f.value) for f in fields]
                yield f"{node.name}.__init__({','.join(['self', *named])})"
        elif isinstance(node, ast.Assign | ast.AnnAssign) and not prefix:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names = [name.id for name in ast.walk(target) if isinstance(name, ast.Name)]
            yield from ast.literal_eval(node.value) if names == ["__all__"] else (n for n in names if n[0] != "_")
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if alias.asname == alias.name)


def public_names(checkout):
    for path in sorted(Path(checkout, "harness").rglob("*.py")):
        module = ".".join(path.relative_to(checkout).with_suffix("").parts).removesuffix(".__init__")
        if path.name != "__main__.py":
            yield module
            yield from (f"{module} {name}" for name in dict.fromkeys(_names(ast.parse(path.read_text()).body)))


if __name__ == "__main__":
    print("\n".join(public_names(sys.argv[1])))
