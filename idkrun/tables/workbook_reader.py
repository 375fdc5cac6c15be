"""The reader of spreadsheet workbooks, through calamine."""

import io
import logging
import re
import zipfile
import zlib
from collections import defaultdict
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
lazy from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from idkrun.errors import InputError
from idkrun.labels import format_cell
from idkrun.tables.header import RequiredColumns
from idkrun.tables.raw_table import RawTable, RowBlock, extract_table, make_empty_file_error
from idkrun.tables.size_limits import check_byte_count, check_cell_count, compute_max_sparse_cells

# An xlsx cell with a formula <f> and an absent or empty cached value <v>. Group 1 is its reference, such as B2.
# A cell of type "str" is excluded, because its result may be the empty string.
_UNCACHED_FORMULA_CELL = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')
# An xlsx cell that has content. The groups are its column letters and its row number.
_NONEMPTY_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)([0-9]+)"[^>]*+(?<!/)>(?!</)')
_BYTES_PER_CELL = 56  # calamine's 32-byte cell, two list entries and an Arrow offset.

_logger = logging.getLogger(__name__)


def read_workbook(content: bytes, has_header: bool, required_columns: RequiredColumns, source_name: str) -> RawTable:
    """Return the table on the largest visible sheet of the workbook `content`, as text.

    An error cell is read as its code, such as "#REF!". `has_header` and `required_columns` are as in `read_table`.
    """
    try:
        sheet = _load_largest_sheet(content, source_name)
    except (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, KeyError) as error:
        raise InputError(
            f"{source_name} is not a readable workbook ({error}). Save the table as CSV, xlsx, Parquet or ARFF."
        ) from None

    rows = sheet.to_python(preserve_errors=True)
    merged_row_numbers = _fill_merged_cells(rows, sheet)
    columns = []
    for cells in zip(*rows, strict=True):
        texts = [cell.value if type(cell) is CellError else format_cell(cell) for cell in cells]
        columns.append(pa.chunked_array([texts], pa.string()))
    first_row_number = sheet.start[0] + 1
    block = RowBlock(columns, first_row_number + np.arange(len(rows)))
    raw_table = extract_table([block], has_header, required_columns, source_name, "row {}".format)
    return replace(raw_table, merged_row_numbers=merged_row_numbers)


def _load_largest_sheet(content: bytes, source_name: str) -> Any:
    """Return the visible `CalamineSheet` of `content` that has the most cells. Raise InputError if it is empty."""
    archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
    if archive is not None:
        check_byte_count(sum(member.file_size for member in archive.infolist()), source_name)
    xlsx_archive = archive if archive is not None and "xl/workbook.xml" in archive.namelist() else None

    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    nonempty_sheets = []
    for metadata in workbook.sheets_metadata:
        if metadata.visible != SheetVisibleEnum.Visible or metadata.typ != SheetTypeEnum.WorkSheet:
            continue
        if xlsx_archive is not None:
            _check_sheet_extent(xlsx_archive, metadata.name, source_name)
        sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
        if sheet.start is not None:
            nonempty_sheets.append(sheet)
    if not nonempty_sheets:
        raise make_empty_file_error(source_name)

    largest_sheet = max(nonempty_sheets, key=lambda sheet: sheet.height * sheet.width)
    if xlsx_archive is not None:
        _check_formulas_are_cached(xlsx_archive, largest_sheet.name, source_name)
    if len(nonempty_sheets) > 1:
        _logger.info("%s: reading its largest sheet, %r.", source_name, largest_sheet.name)
    return largest_sheet


def _fill_merged_cells(rows: list[list[Any]], sheet: Any) -> dict[int, list[int]]:
    """Copy the value of each merged cell of `sheet` down its first column in `rows`. Return `merged_row_numbers`.

    Other columns and blank rows are not filled, because a title or a header would then be repeated.
    """
    try:
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        return {}
    first_row, first_column = sheet.start
    merged_row_numbers = defaultdict(list)
    for (top_row, left_column), (bottom_row, _) in merged_ranges:
        column_index = left_column - first_column
        if top_row < first_row or not 0 <= column_index < sheet.width:
            continue
        for row_index in range(top_row + 1 - first_row, min(bottom_row + 1 - first_row, len(rows))):
            if any(cell != "" for cell in rows[row_index]):
                rows[row_index][column_index] = rows[top_row - first_row][column_index]
                merged_row_numbers[column_index].append(first_row + row_index + 1)
    return dict(merged_row_numbers)


def _check_sheet_extent(archive: zipfile.ZipFile, sheet_name: str, source_name: str) -> None:
    """Raise InputError if the sheet `sheet_name` of the xlsx `archive` spans too many cells.

    calamine allocates every cell up to the last one with content. The sheet's declared dimension is unreliable.
    """
    sheet_xml = archive.read(_find_sheet_path(archive, sheet_name))
    column_letters = {b"A"}
    row_count = 0
    for match in _NONEMPTY_CELL.finditer(sheet_xml):
        column_letters.add(match[1])
        row_count = max(row_count, int(match[2]))
    last_letters = max(column_letters, key=lambda letters: (len(letters), letters)).decode()
    column_count = 0
    for letter in last_letters:
        column_count = 26 * column_count + ord(letter) - ord("A") + 1
    check_cell_count(
        row_count,
        column_count,
        f"{source_name}, sheet {sheet_name!r}",
        compute_max_sparse_cells(len(sheet_xml), _BYTES_PER_CELL),
        f"Delete any stray cell in row {row_count} or column {last_letters}.",
    )


def _check_formulas_are_cached(archive: zipfile.ZipFile, sheet_name: str, source_name: str) -> None:
    """Raise InputError if a formula in the sheet `sheet_name` of the xlsx `archive` has no cached value.

    A script can write a formula without its value, and calamine reads such a cell as blank.
    """
    sheet_xml = archive.read(_find_sheet_path(archive, sheet_name))
    match = _UNCACHED_FORMULA_CELL.search(sheet_xml)
    if match:
        raise InputError(
            f"{source_name}, cell {match[1].decode()}: the formula has no saved value. "
            "Open the workbook in a spreadsheet application and save it, or replace the formulas with values."
        )


def _find_sheet_path(archive: zipfile.ZipFile, sheet_name: str) -> str:
    """Return the path in the xlsx `archive` of the XML for `sheet_name`. Raise KeyError if it is not listed."""
    workbook_xml = ElementTree.XML(archive.read("xl/workbook.xml"))
    relationships_xml = ElementTree.XML(archive.read("xl/_rels/workbook.xml.rels"))
    sheets_by_name = {sheet.get("name"): sheet for sheet in workbook_xml.iterfind(".//{*}sheet")}
    # ElementTree prefixes an attribute's name with "{namespace}", which differs between variants of the format.
    attributes = {name.rpartition("}")[2]: value for name, value in sheets_by_name[sheet_name].items()}
    targets_by_id = {relationship.get("Id"): relationship.attrib["Target"] for relationship in relationships_xml}
    target = targets_by_id[attributes["id"]]
    return "xl/" + target.removeprefix("/").removeprefix("xl/")
