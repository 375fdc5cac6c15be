"""Tests of atomic writes, versioned documents and the conversion to built-in types."""

import errno
import json
import os
import stat
from typing import ClassVar

import numpy as np
import pytest

from idkrun.errors import InputError
from idkrun.storage import Document, check_output_path, convert_to_builtin_types, write_file_atomically

MAX_FILE_NAME_LENGTH = 255


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o755])
def test_atomic_write_keeps_mode_of_replaced_file(tmp_path, mode):
    path = tmp_path / "model.json"
    path.write_text("old")
    path.chmod(mode)
    write_file_atomically(path, "new")
    assert path.read_text() == "new"
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_atomic_write_uses_default_mode_and_supports_longest_file_name(tmp_path):
    (tmp_path / "reference").touch()
    write_file_atomically(tmp_path / ("n" * MAX_FILE_NAME_LENGTH), "new")
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("has_target", [True, False])
def test_atomic_write_replaces_symlink_target(tmp_path, has_target):
    target_path = tmp_path / "releases" / "2.json"
    target_path.parent.mkdir()
    if has_target:
        target_path.write_text("old")
    symlink_path = tmp_path / "current.json"
    symlink_path.symlink_to("releases/2.json")
    write_file_atomically(symlink_path, "new")
    assert symlink_path.is_symlink()
    assert target_path.read_text() == "new"


def test_check_output_path_rejects_symlink_into_missing_directory(tmp_path):
    (tmp_path / "current.json").symlink_to("missing/2.json")
    with pytest.raises(InputError, match="missing is not a writable directory"):
        check_output_path(tmp_path / "current.json", force=True)


def test_atomic_write_writes_to_pipe_without_replacing_it(tmp_path):
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    with os.fdopen(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file_atomically(pipe_path, "rows")
        assert reader.read() == b"rows"


def test_atomic_write_syncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    path = tmp_path / "model.json"
    path.write_text("old")
    sync_calls = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sync_calls.append((os.fstat(descriptor), path.read_text())))
    write_file_atomically(path, "longer")
    [(file_stat, content_at_file_sync), (directory_stat, content_at_directory_sync)] = sync_calls
    assert file_stat.st_size == len("longer")
    assert content_at_file_sync == "old"
    assert directory_stat.st_ino == tmp_path.stat().st_ino
    assert content_at_directory_sync == "longer"


def test_failed_atomic_write_names_file_and_keeps_old_content(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "model.json").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*model\.json"):
        write_file_atomically(tmp_path / "model.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_convert_to_builtin_types_converts_nested_values():
    value = {"array": np.array([[0.5]]), "tuple": (np.int64(1), range(2)), "text": np.str_("a"), "none": None}
    expected = {"array": [[0.5]], "tuple": [1, [0, 1]], "text": "a", "none": None}
    assert repr(convert_to_builtin_types(value)) == repr(expected)  # NumPy scalars would compare equal.


class PriceDocument(Document):
    """A document that stored `dollars` in format version 1."""

    FORMAT: ClassVar[str] = "idkrun price"
    VERSION: ClassVar[int] = 2

    cents: int

    @classmethod
    def migrate(cls, content, version):
        return {"cents": 100 * content["dollars"]}


def load_price_document(directory, version, **content):
    path = directory / "price.json"
    path.write_text(json.dumps({"format": PriceDocument.FORMAT, "format_version": version, **content}))
    return PriceDocument.load(path)


def test_document_load_migrates_only_older_versions(tmp_path):
    expected = PriceDocument(cents=300)
    assert load_price_document(tmp_path, 1, dollars=3) == expected
    assert load_price_document(tmp_path, 2, cents=300) == expected


@pytest.mark.parametrize(("version", "content"), [(1, {}), (1, {"dollars": "x"}), (0, {}), ("2", {"cents": 1})])
def test_document_load_reports_corruption_in_any_version(tmp_path, version, content):
    with pytest.raises(InputError, match="is corrupt"):
        load_price_document(tmp_path, version, **content)
