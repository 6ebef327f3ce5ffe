"""Templates in which every value is escaped, and a missing one is an error."""

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def templates_of(package: str) -> Environment:
    """A package also finds the report's templates, such as its theme."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("harness.report")])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
