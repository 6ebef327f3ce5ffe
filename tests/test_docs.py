import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_one_place(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchors_of(target).count(anchor) == 1, f"{path}#{anchor}"
