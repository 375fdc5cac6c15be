"""Fixtures for the tests of table reading."""

import pytest

from idkrun.tables.table import read_table


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    """A function that writes text or bytes to a file and calls `read_table` on it.

    It has module scope because Hypothesis does not accept function-scoped fixtures.
    """
    path = tmp_path_factory.mktemp("tables") / "t.csv"

    def write_and_read(content, header=True, required_columns=()):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, header, required_columns)

    return write_and_read
