"""The docs' links lead somewhere, and their lists agree with the code. tests/manual runs their snippets."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import left_to_3_13

import acmekit

ROOT = Path(__file__).parents[1]
PACKAGES = [*acmekit._PACKAGES, "replay.recipes", "settings", "trees", "types"]


@left_to_3_13
@pytest.mark.slow
def test_the_reference_for_subclassing_is_what_the_code_gives():
    made = subprocess.run([sys.executable, ROOT / "scripts/reference"], capture_output=True, text=True, check=True)
    assert made.stdout == (ROOT / "docs/subclassing.md").read_text(), "Run scripts/reference > docs/subclassing.md"


IMPORTS = """
import importlib, sys, acmekit
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
        print(name)
    except Exception:
        pass
"""


@pytest.mark.slow
def test_the_modules_of_acme_that_import_are_those_that_its_page_says():
    column = {10: 1, 11: 2}.get(sys.version_info.minor, 3)
    rows = re.findall(r"(?m)^\| (.*) \| (yes|no) \| (yes|no) \| (yes|no) \|$", (ROOT / "docs/from-acme.md").read_text())
    claims = {name: row[column] == "yes" for row in rows for name in re.findall(r"`(.*?)`", row[0])}
    tried = subprocess.run([sys.executable, "-c", IMPORTS, *claims], capture_output=True, text=True, check=True)
    assert len(claims) > 15 and set(tried.stdout.split()) == {name for name, imports in claims.items() if imports}


@pytest.mark.parametrize("package", ["", *PACKAGES])
def test_every_public_name_is_documented(package):
    words = set(re.findall(r"\w+", "".join((ROOT / f"docs/{page}.md").read_text() for page in ("api", "replay"))))
    assert not set(importlib.import_module(f"acmekit.{package}".rstrip(".")).__all__) - words


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, heading in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if heading else []
            assert not heading or heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
