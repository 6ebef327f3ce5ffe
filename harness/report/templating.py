"""Loads templates in which every value is escaped, and a missing one is an error."""

from html import escape

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from harness.util import text

FILTERS = ("change", "clip", "clip_start", "log_end", "number", "percent", "points", "size", "visible")


def templates_of(package: str) -> Environment:
    """Finds the package's templates, and the report's, such as its theme."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("harness.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({name: getattr(text, name) for name in FILTERS})
    environment.globals.update(count=text.count, GLYPHS=text.GLYPHS, MISSING=text.MISSING)
    return environment


def with_history_link(page: bytes, address: str) -> bytes:
    """Puts a link to the history at the top of a run's page, also of one that was kept long ago."""
    link = f'<main><p class="aside"><a href="{escape(address)}">← History of all runs</a></p>'
    return page.replace(b"<main>", link.encode(), 1)
