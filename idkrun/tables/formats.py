"""Format detection: reads a file with the reader that its content calls for, whatever its extension."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from idkrun.errors import InputError
from idkrun.storage import decode_text
from idkrun.tables.arff_reader import read_arff
from idkrun.tables.arrow_columns import convert_to_arrow_column
from idkrun.tables.delimited_reader import read_delimited
from idkrun.tables.file_content import ZIP_SIGNATURE, FileContent, read_file_content
from idkrun.tables.header import RequiredColumns
from idkrun.tables.json_lines_reader import read_json_lines
from idkrun.tables.parquet_reader import read_parquet
from idkrun.tables.raw_table import RawTable
from idkrun.tables.workbook_reader import read_workbook

_PARQUET_SIGNATURE = b"PAR1"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # An xls workbook.
_ARFF_SIGNATURE = re.compile(rb"(?:\s|%[^\n]*+)*+@relation\s", re.IGNORECASE)  # Comments may precede @relation.
# A comment or a Markdown fence is not valid JSON Lines, but that reader gives the accurate message.
_JSON_LINES_SIGNATURE = re.compile(rb'(?:\s|(?:#|//|```)[^\n]*+)*+\{[ \t]*"[^"\n]*"\s*:')
_UTF8_BOM = b"\xef\xbb\xbf"

_UNSUPPORTED_FORMAT_SIGNATURES = {
    "a JSON document": rb'\s*(\[\s*(\{|\[\s*["0-9-])|\{[ \t]*[\r\n]\s*")',
    "printed Python dictionaries": rb"\s*\{'",
    "HTML or XML": rb"(?i)\s*<(\?xml|!doctype|html|table)\b",
    "a PDF document": rb"%PDF-",
    "a Git LFS pointer to a file that was not downloaded": rb"version https://git-lfs",
    "a truncated Parquet file": rb"PAR1\x15",
    "an Arrow or Feather file": rb"ARROW1\x00|\xff\xff\xff\xff",
    "a NumPy array": rb"\x93NUMPY",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an HDF5 file": rb"\x89HDF",
    "a MATLAB file": rb"MATLAB [0-9.]+ MAT-file",
    "a Stata, SPSS or R data file": rb"<stata_dta>|\$FL[23]@|(RDX[23]\n)?X\n\x00\x00\x00",
    "an SQLite database": rb"SQLite format 3\x00",
    "a tar, 7z or RAR archive": rb"(?s).{257}ustar[\x00 ][0 ][0\x00]|7z\xbc\xaf|Rar!\x1a",
    "an image": rb"\x89PNG|\xff\xd8\xff",
}


def read_file(path: Path, has_header: bool, required_columns: RequiredColumns) -> RawTable:
    """Read `path`: delimited text, JSON Lines, ARFF, a workbook or Parquet, optionally compressed.

    `has_header` and `required_columns` are as in `read_table`. They do not apply to JSON Lines, ARFF and Parquet,
    which declare their columns.
    """
    source_name = str(path)
    content = read_file_content(path)
    if content[:4] == content[-4:] == _PARQUET_SIGNATURE:
        return read_parquet(content[:], source_name)
    if content[:4] in (ZIP_SIGNATURE, _OLE_SIGNATURE):
        return read_workbook(content[:], has_header, required_columns, source_name)
    for description, signature in _UNSUPPORTED_FORMAT_SIGNATURES.items():
        if re.match(signature, content[:1024].removeprefix(_UTF8_BOM)):
            raise InputError(
                f"{source_name} looks like {description}. Pass a table as CSV, TSV, JSON Lines (one object on each "
                "line), Parquet, xlsx or ARFF."
            )

    content = _convert_to_utf8(content, source_name)  # Rebinding frees the original, which may be just as large.
    if _JSON_LINES_SIGNATURE.match(content):
        return read_json_lines(content, source_name)
    if _ARFF_SIGNATURE.match(content):
        return read_arff(content[:].decode(), source_name)
    return read_delimited(content, has_header, required_columns, source_name)


def convert_frame_to_raw_table(frame: pd.DataFrame, source_name: str) -> RawTable:
    """Return the columns of `frame`, with rows numbered from 0. An index level becomes a column only if it is named."""
    named_levels = [name for name in frame.index.names if name and name not in frame]
    frame = frame.reset_index(named_levels)
    column_names = [str(name) for name in frame]
    columns = [convert_to_arrow_column(values, source_name, str(name)) for name, values in frame.items()]
    return RawTable(column_names, columns, np.arange(len(frame)))


def _convert_to_utf8(content: FileContent, source_name: str) -> FileContent:
    """Return `content` as UTF-8 with no byte order mark, transcoding it if necessary."""
    # Decoding and re-encoding would take as long as parsing, so Arrow validates the bytes in place, as one string.
    offsets = pa.py_buffer(np.array([0, len(content)], np.int64))
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(content)).validate(full=True)
    except pa.ArrowInvalid:
        return decode_text(content[:], source_name).encode()
    if content[: len(_UTF8_BOM)] == _UTF8_BOM:
        return content[len(_UTF8_BOM) :]
    return content
