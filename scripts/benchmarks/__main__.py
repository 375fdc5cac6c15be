"""Run benchmarks and rewrite their tables in the manual: `python -m scripts.benchmarks [AREA ...]`.

An area is a module of this package whose `run_benchmark()` yields rows. Its tables replace the text between
`<!-- bench AREA -->` and `<!-- end -->` in docs/. Without arguments, every area that has such a block is run.

An area is skipped, and keeps its tables, if a requirement that it declares is not satisfied:

- `REQUIRES_DATA = True`: the environment variable `DATA` must name the directory of public datasets.
- `REQUIRED_PACKAGE = (module_name, install_command)`: that module must be installed.
"""

import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from scripts.benchmarks.rows import format_markdown_tables

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
BLOCK_PATTERN = re.compile(r"<!-- bench (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def find_pages_by_area() -> dict[str, Path]:
    """Return the page of the manual that contains each area's block."""
    pages_by_area = {}
    for page in sorted(DOCS_DIRECTORY.glob("*.md")):
        for area in BLOCK_PATTERN.findall(page.read_text(encoding="utf-8")):
            pages_by_area[area] = page
    return pages_by_area


def find_skip_reason(module: ModuleType) -> str | None:
    """Describe the first unsatisfied requirement of the area `module`, or return None if it can run."""
    if getattr(module, "REQUIRES_DATA", False) and not os.environ.get("DATA"):
        return "DATA is not set. Set it to the directory of public datasets."
    if hasattr(module, "REQUIRED_PACKAGE"):
        module_name, install_command = module.REQUIRED_PACKAGE
        if find_spec(module_name) is None:
            return f"{module_name} is not installed. Run `{install_command}`."
    return None


def replace_block(page: Path, area: str, markdown: str) -> None:
    """Replace the text between the markers of `area` in `page` with `markdown`."""
    prefix, start_marker, remainder = page.read_text(encoding="utf-8").partition(f"<!-- bench {area} -->\n")
    suffix = remainder[remainder.index("<!-- end -->") :]
    page.write_text(prefix + start_marker + markdown + suffix, encoding="utf-8")


def main(areas: list[str]) -> None:
    """Run `areas`, or all areas if it is empty, and print each row to standard error as it is measured."""
    pages_by_area = find_pages_by_area()
    for area in areas or pages_by_area:
        module = import_module(f"scripts.benchmarks.{area}")
        skip_reason = find_skip_reason(module)
        if skip_reason is not None:
            print(f"Skipped {area}: {skip_reason}", file=sys.stderr)
            continue
        table_rows = []
        for row in module.run_benchmark():
            table_row = row.to_table_row()
            print(" | ".join(table_row.cells.values()), file=sys.stderr)
            table_rows.append(table_row)
        if area in pages_by_area:
            replace_block(pages_by_area[area], area, format_markdown_tables(table_rows))


if __name__ == "__main__":
    main(sys.argv[1:])
