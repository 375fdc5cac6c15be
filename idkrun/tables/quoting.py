"""Detection of quotes in delimited text that a writer did not add, which would merge rows into one cell."""

import logging
import re
from typing import NamedTuple

from idkrun.errors import InputError
from idkrun.tables.file_content import FileContent

# Prose in a narrow table often has one comma for each line break, so fewer delimiters are no evidence of merged rows.
_MIN_MERGED_DELIMITERS = 4
_LINE_BREAKS = re.compile(rb"[\r\n]+")

_logger = logging.getLogger(__name__)


class IrregularCell(NamedTuple):
    """A cell that starts with a quote, and contains a line break or a tab, or does not end at its closing quote."""

    start: int  # The byte offset of the opening quote.
    text: bytes  # Up to the delimiter after the closing quote.
    is_closed: bool
    has_text_after_quote: bool

    @property
    def line_break_count(self) -> int:
        """The number of line breaks in the cell, not counting empty lines."""
        return len(_LINE_BREAKS.findall(self.text))


def find_irregular_cells(content: FileContent, delimiter: str) -> list[IrregularCell]:
    """Return the irregular cells of `content`, which ends in a line break, as Arrow would delimit them."""
    separators = rb"\r\n" + delimiter.encode()
    regular_cell = rb'"[^"\r\n\t]*+(?:""[^"\r\n\t]*+)*+"(?= *[' + separators + rb"])"
    quote_inside_cell = rb"(?<=[^" + separators + rb'])"'
    skipped_text = rb'[^"]*+(?:(?:' + quote_inside_cell + b"|" + regular_cell + rb')[^"]*+)*+'
    irregular_cell = rb'("(?:[^"]++|"")*+("?)([^' + separators + rb"]*))"
    return [
        IrregularCell(match.start(1), match[1], bool(match[2]), bool(match[3].strip()))
        for match in re.finditer(skipped_text + irregular_cell + b"?", content)
        if match[1]
    ]


def has_literal_quotes(content: FileContent, cells: list[IrregularCell], sample_lines: list[str]) -> bool:
    """Return whether the quotes in the tab-separated `content` are text, given its irregular `cells` and first lines.

    They are if the header is unquoted, and every line that those cells touch is a complete row without quoting.
    """
    if not cells or sample_lines[0].startswith('"'):
        return False
    first_line, *other_lines = sample_lines
    tab_count = max(line.count("\t") for line in [first_line, *(line for line in other_lines if '"' not in line)])
    line_start = 0
    for cell in cells:
        line_start = max(
            line_start, *(content.rfind(newline, line_start, cell.start) + 1 for newline in (b"\r", b"\n"))
        )
        line_break = _LINE_BREAKS.search(content, cell.start + len(cell.text))
        lines = content[line_start : line_break.start() if line_break else None].splitlines()
        if any(line.strip() and line.count(b"\t") != tab_count for line in lines):
            return False
    return True


def check_multiline_cells(
    content: FileContent, cells: list[IrregularCell], delimiter: str, column_count: int, source_name: str
) -> None:
    """Raise InputError if one of the irregular `cells` of `content` contains rows. Log any others that span lines."""

    def format_location(cell: IrregularCell) -> str:
        return f"{source_name}, line {len(content[: cell.start + 1].splitlines())}"

    multiline_cells = [cell for cell in cells if cell.line_break_count]
    delimiter_counts = [cell.text.count(delimiter.encode()) for cell in multiline_cells]
    are_all_rows = max(delimiter_counts, default=0) >= _MIN_MERGED_DELIMITERS and all(
        delimiter_count == cell.line_break_count * (column_count - 1)
        for cell, delimiter_count in zip(multiline_cells, delimiter_counts, strict=True)
    )
    for cell, delimiter_count in zip(multiline_cells, delimiter_counts, strict=True):
        if not cell.is_closed:
            raise InputError(f'{format_location(cell)}: a quote (") is never closed. Close or remove it.')
        if are_all_rows or (cell.has_text_after_quote and delimiter_count > 0):
            raise InputError(
                f'{format_location(cell)}: a quote (") is closed {cell.line_break_count:,} line(s) later, which would '
                'merge those rows into one value. Remove the quote, or write it as "" inside a quoted value.'
            )
    if multiline_cells:
        _logger.info(
            "%s: a quoted value spans several lines, which are read as one row (total such values: %s).",
            format_location(multiline_cells[0]),
            f"{len(multiline_cells):,}",
        )
