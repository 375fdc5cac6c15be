"""The reader of Weka's ARFF format, through liac-arff."""

import io
import re

import numpy as np
import pyarrow as pa
lazy import arff

from idkrun.errors import InputError
from idkrun.labels import format_cell
from idkrun.tables.raw_table import RawTable
from idkrun.tables.size_limits import check_cell_count, compute_max_sparse_cells

_QUOTED_STRING_PATTERN = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# Group 1 is a quoted string, in which "%" and tabs are literal.
_QUOTED_STRING_OR_COMMENT_OR_TAB_PATTERN = rf"({_QUOTED_STRING_PATTERN})|(?<!\S)%.*|\t"
# Group 1 is an attribute's declaration up to its type.
_DECLARATION_PATTERN = rf"(?i)^(@attribute +(?:{_QUOTED_STRING_PATTERN}|\S+) +)"
_ROW_WEIGHT_PATTERN = r", *\{[^{},]*\}$"
_BYTES_PER_CELL = 14  # A list entry in liac-arff, and an Arrow offset and text.


def read_arff(text: str, source_name: str) -> RawTable:
    """Parse the ARFF document `text`. A nominal attribute becomes a dictionary-encoded column."""
    lines = [
        _normalize_line(line, f"{source_name}, line {line_number}")
        for line_number, line in enumerate(io.StringIO(text, newline=None), 1)
    ]
    attribute_count = sum(line[:10].lower() == "@attribute" for line in lines)
    row_count = sum(line[:1] not in ("", "@") for line in lines)
    check_cell_count(row_count, attribute_count, source_name, compute_max_sparse_cells(len(text), _BYTES_PER_CELL))
    try:
        relation = arff.load(lines)
    except (arff.ArffException, ValueError, IndexError) as error:
        raise InputError(
            f"{source_name} is not valid ARFF: {_format_parse_error(error)} Fix it, or save the table as CSV."
        ) from None

    column_names = []
    columns = []
    for index, (name, attribute_type) in enumerate(relation["attributes"]):
        cells = ["?" if row[index] is None else format_cell(row[index]) for row in relation["data"]]
        column = pa.array(cells, pa.string())
        is_nominal = isinstance(attribute_type, list)
        column_names.append(name)
        columns.append(pa.chunked_array([column.dictionary_encode() if is_nominal else column]))
    row_numbers = np.arange(1, len(columns[0]) + 1)
    return RawTable(column_names, columns, row_numbers, format_location="data row {}".format)


def _format_parse_error(error: Exception) -> str:
    """Return the message of a liac-arff `error`, with the line number substituted for its last "%d".

    The library's own `__str__` applies %-formatting to the whole message, which fails if a value in it contains "%".
    """
    template = getattr(error, "message", repr(error))
    line_number = str(getattr(error, "line", ""))
    return line_number.join(template.rsplit("%d", 1))


def _normalize_line(line: str, location: str) -> str:
    """Rewrite the syntax in `line` that liac-arff does not support or misreads.

    Inline comments and tabs become spaces, an integer attribute becomes numeric, and a date attribute becomes a string.

    Raises:
        InputError: `line` has a relational attribute or a row weight. The message starts with `location`.
    """
    if "%" in line or "\t" in line:
        line = re.sub(_QUOTED_STRING_OR_COMMENT_OR_TAB_PATTERN, lambda match: match[1] or " ", line)
    line = line.strip()
    if line.startswith("@"):
        if re.match(_DECLARATION_PATTERN + "relational$", line):
            raise InputError(f"{location}: ARFF relational attributes are not supported. Save a flat table.")
        line = re.sub(_DECLARATION_PATTERN + "integer$", r"\1numeric", line)
        return re.sub(_DECLARATION_PATTERN + r"date\b.*", r"\1string", line)
    if line.endswith("}") and re.search(_ROW_WEIGHT_PATTERN, line):
        raise InputError(f"{location}: ARFF row weights are not supported. Remove them, or repeat the rows.")
    return line
