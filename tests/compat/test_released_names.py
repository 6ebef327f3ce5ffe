"""Every public name of a release still imports from its old path, and takes the same arguments."""

import inspect
import subprocess
import sys
from importlib import import_module
from operator import attrgetter

import pytest

from harness.compat.finder import MOVED_NAMES
from tests.compat.public_names import public_names
from tests.conftest import FIXTURES

ROOT = FIXTURES.parents[1]
RELEASED = [line for path in sorted(FIXTURES.glob("names-*.txt")) for line in path.read_text().splitlines()]
INSIDE_VLLM = ("harness.plugin", "harness.kv.attention", "harness.kv.views", "harness.engine.transformers_reference")


def takes_the_same(old, new):
    """Both are lists as `public_names` writes them. New parameters need defaults, and positional ones go last."""
    old_positional = [name.rstrip("=") for name in old if name[0] != "*"]
    new_positional = [name.rstrip("=") for name in new if name[0] != "*"]
    has_default = {name.strip("*="): name.endswith("=") for name in new}
    required = {name.strip("*") for name in old if not name.endswith("=")}
    return (
        new_positional[: len(old_positional)] == old_positional
        and all(name.strip("*=") in has_default for name in old)
        and all(default or name in required for name, default in has_default.items())
    )


def split(line):
    module, _, rest = line.partition(" ")
    name, called, parameters = rest.partition("(")
    return module, name, [each for each in parameters.rstrip(")").split(",") if each] if called else None


def parameters_of(function):
    listed = []
    for parameter in inspect.signature(getattr(function, "__func__", function)).parameters.values():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            keyword = "*" * (parameter.kind == parameter.KEYWORD_ONLY)
            listed.append(keyword + parameter.name + "=" * (parameter.default is not parameter.empty))
    return listed


def test_every_released_name_is_there_and_takes_the_same_arguments():
    broken = []
    for line in RELEASED:
        module, name, parameters = split(line)
        if module.startswith(INSIDE_VLLM):
            continue
        try:
            today = attrgetter(name)(import_module(module)) if name else import_module(module)
        except (ImportError, AttributeError) as error:
            broken.append(f"{line}: {error}")
            continue
        if parameters is not None and not takes_the_same(parameters, parameters_of(today)):
            broken.append(f"{line} now takes {parameters_of(today)}")
    assert len(RELEASED) > 1000
    assert not broken, "\n".join(broken)


def test_what_imports_vllm_or_torch_has_them_in_its_source():
    today = {(module, name): parameters for module, name, parameters in map(split, public_names(ROOT))}
    for module, name, parameters in map(split, RELEASED):
        if module.startswith(INSIDE_VLLM):
            owner, dot, member = name.partition(".")
            if moved_to := MOVED_NAMES.get(module, {}).get(owner):
                module, name = (moved_to + dot + member).split(":")
            assert (module, name) in today
            assert parameters is None or takes_the_same(parameters, today[module, name]), (module, name)


@pytest.mark.parametrize(
    ("new", "same"), [("a,b=,c=", True), ("a,b=,*c=", True), ("b=,a", False), ("a,b", False), ("a,b=,*c", False)]
)
def test_the_rule_for_arguments(new, same):
    assert takes_the_same(["a", "b="], new.split(",")) == same


def test_every_form_of_import_gives_todays_module():
    script = (
        "import harness.scale.width, harness.core.cell; from harness import cell; from harness.sweep import overrides;"
        "assert cell is harness.core.cell and harness.scale.width.width and overrides.expand"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
