"""The manual's links, and the pages that the rest of the project names."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, origin):
    name, _, anchor = link.partition("#")
    target = origin.parent / name if name else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_leads_to_a_file_and_its_heading(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert {f"docs/{page.name}" for page in pages} - set(links(readme)) == set()


def test_every_page_that_another_file_names_exists():
    # .typing/opledger links every folder that is installed, apart from api/.
    folders = [path.resolve() for path in (CHECKOUT / ".typing/opledger").iterdir() if path.is_dir()]
    folders += [CHECKOUT / name for name in ("api", "benchmarks", "examples", "tests", ".ci")]
    files = [*CHECKOUT.iterdir(), *(path for folder in folders for path in folder.rglob("*"))]
    named = {
        (link.decode(), str(path))
        for path in files
        if path.is_file() and path.suffix != ".pyc"
        for link in re.findall(rb"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", path.read_bytes())
    }
    assert named
    assert [(link, path) for link, path in sorted(named) if not leads_somewhere(link, PAGES[0])] == []
