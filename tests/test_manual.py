"""The manual is correct: its commands and code run, its links resolve, and its generated pages are current."""

import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.build_command_reference import PAGE_PATH, render_page

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def find_code_blocks(page):
    """Return the language and the code of each `sh` or `python` block in the Markdown file `page`."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.manual
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run_in_order(page, tmp_path):
    statements = [
        code if language == "python" else f"__import__('subprocess').run(['bash', '-euc', {code!r}], check=True)"
        for language, code in find_code_blocks(page)
    ]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(statements)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in list_anchors(path)


def test_command_reference_is_current():
    assert PAGE_PATH.read_text(encoding="utf-8") == render_page(), "Run `make docs`."


def test_architecture_page_names_existing_functions():
    text = (REPOSITORY_ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    names = re.findall(r"`((?:cascades|learners|stages|streams|runs|validation)\.[\w.]+)`", text)
    assert len(names) > 20
    for name in names:
        assert callable(pkgutil.resolve_name(f"idkrun.{name}")), name
