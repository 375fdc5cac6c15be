"""The rows that a benchmark yields, and their formatting as Markdown tables."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

COMPARISON_TITLE = "Speed against a baseline"
TIMING_TITLE = "Time and memory"

type BenchmarkRow = TableRow | SpeedComparison | Timing


@dataclass(frozen=True)
class TableRow:
    """Formatted `cells`, keyed by column header. Rows with the same `title` form one table."""

    title: str
    cells: dict[str, str]

    def to_table_row(self) -> Self:
        return self


@dataclass(frozen=True)
class SpeedComparison:
    """The times of idkrun and of a baseline on one workload, both measured in the same run."""

    workload: str
    seconds: float
    baseline: str
    baseline_seconds: float
    note: str = ""

    def to_table_row(self) -> TableRow:
        cells = {
            "Workload": self.workload,
            "idkrun": format_duration(self.seconds),
            "Baseline": self.baseline,
            "Baseline time": format_duration(self.baseline_seconds),
            "Speedup": f"{self.baseline_seconds / self.seconds:.1f}x",
            "Note": self.note,
        }
        return TableRow(COMPARISON_TITLE, cells)


@dataclass(frozen=True)
class Timing:
    """The time of one workload at one size and, if measured, the peak memory of its largest process."""

    workload: str
    size: str
    seconds: float
    peak_megabytes: float | None = None

    def to_table_row(self) -> TableRow:
        cells = {
            "Workload": self.workload,
            "Size": self.size,
            "Time": format_duration(self.seconds),
            "Peak memory": f"{self.peak_megabytes:,.0f} MB" if self.peak_megabytes else "",
        }
        return TableRow(TIMING_TITLE, cells)


def format_duration(seconds: float) -> str:
    """Format `seconds` to three significant digits, in s, ms or µs."""
    if seconds >= 0.1:
        return f"{_round_to_three_digits(seconds):g} s"
    if seconds >= 1e-3:
        return f"{_round_to_three_digits(seconds * 1e3):g} ms"
    return f"{_round_to_three_digits(seconds * 1e6):g} µs"


def _round_to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def format_markdown_tables(rows: list[TableRow]) -> str:
    """Format `rows` as one table per title, with speed comparisons first and timings last.

    The first row of a table defines its columns. A cell that a later row lacks is left empty.
    """
    cells_by_title = defaultdict(list)
    for row in rows:
        cells_by_title[row.title].append(row.cells)

    rank_by_title = {COMPARISON_TITLE: -1, TIMING_TITLE: 1}
    lines = []
    for title in sorted(cells_by_title, key=lambda title: rank_by_title.get(title, 0)):
        headers = list(cells_by_title[title][0])
        lines += ["", f"**{title}**", ""]
        lines.append(_format_line(headers))
        lines.append(_format_line(["---"] * len(headers)))
        for cells in cells_by_title[title]:
            lines.append(_format_line([cells.get(header, "") for header in headers]))
    return "\n".join(lines) + "\n\n"


def _format_line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
