"""The docs' links work, and their lists agree with the code. tests/manual runs their snippets."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import acmekit

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PUBLIC_MODULES = [f"acmekit.{name}" for name in [*acmekit._PACKAGES, "replay.recipes", "settings", "trees", "types"]]

PRINT_IMPORTABLE_MODULES = """
import importlib, sys, acmekit
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
        print(name)
    except Exception:
        pass
"""


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def links_of(page):
    """Each relative link, as the file that it leads to and the anchor in it, which may be empty."""
    for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", text_of(page)):
        yield ((page.parent / path).resolve() if path else page), anchor


def anchors_of(page):
    """The anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"(?sm)^```.*?^```", "", text_of(page))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)} -> {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_every_page_is_in_an_index():
    indexes = [page for page in PAGES if page.name == "README.md"]
    listed = {target for index in indexes for target, _ in links_of(index)}
    assert set(ROOT.glob("docs/**/*.md")) <= listed


@pytest.mark.parametrize("module", ["acmekit", *PUBLIC_MODULES])
def test_every_public_name_is_on_the_api_page(module):
    words = set(re.findall(r"\w+", text_of("docs/api.md")))
    assert set(importlib.import_module(module).__all__) - words == set()


@pytest.mark.long
def test_the_page_of_builder_methods_is_up_to_date():
    script = ROOT / "scripts/reference"
    generated = subprocess.run([sys.executable, script], capture_output=True, encoding="utf-8", check=True).stdout
    assert generated == text_of("docs/subclassing.md"), "Run scripts/reference > docs/subclassing.md"


@pytest.mark.long
@pytest.mark.stack
def test_the_acme_modules_that_import_are_those_that_the_docs_list():
    column = {10: 1, 11: 2}.get(sys.version_info.minor, 3)
    rows = re.findall(r"(?m)^\| (.*) \| (yes|no) \| (yes|no) \| (yes|no) \|$", text_of("docs/from-acme.md"))
    should_import = {name: row[column] == "yes" for row in rows for name in re.findall(r"`(.*?)`", row[0])}
    assert len(should_import) > 15

    command = [sys.executable, "-c", PRINT_IMPORTABLE_MODULES, *should_import]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert set(imported) == {name for name, expected in should_import.items() if expected}
