"""The bytes of a file or a pipe, decompressed."""

import bz2
import gzip
import hashlib
import io
import lzma
import mmap
import re
import zipfile
import zlib
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from idkrun.errors import InputError
from idkrun.tables.size_limits import check_byte_count

type FileContent = bytes | mmap.mmap

ZIP_SIGNATURE = b"PK\x03\x04"
_READ_CHUNK_BYTES = 2**24
# The name, the signature and the `open` function of each format that compresses a single stream.
_COMPRESSION_FORMATS: list[tuple[str, bytes, Callable[..., Any]]] = [
    ("gzip", rb"\x1f\x8b", gzip.open),
    ("bzip2", rb"BZh[1-9]1AY&SY", bz2.open),
    ("xz", rb"\xfd7zXZ\x00", lzma.open),
    ("Zstandard", rb"\x28\xb5\x2f\xfd", zstd.open),
]
_WORKBOOK_MEMBER_NAMES = {"[Content_Types].xml", "xl/workbook.xml", "mimetype"}
_MAX_LISTED_MEMBERS = 3

# The SHA-256 of the last content that was read from each pipe. A run cannot read a pipe again to hash it.
digest_by_pipe: dict[Path, str] = {}


def read_file_content(path: Path) -> FileContent:
    """Return the bytes of `path`. A compressed file, or a zip archive of one file, is decompressed."""
    content = _read_bytes(path)
    for format_name, signature, open_decompressed in _COMPRESSION_FORMATS:
        if re.match(signature, content):
            try:
                with open_decompressed(io.BytesIO(content)) as file:
                    return _read_with_size_limit(file, str(path))
            except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise InputError(
                    f"{path} is a corrupt {format_name} file ({error}). Download or compress it again."
                ) from None
    if content[:4] == ZIP_SIGNATURE:
        return _extract_zip_member(content, str(path))
    return content


def is_metadata_path(path: Path) -> bool:
    """Return whether the relative `path` is hidden or holds a tool's metadata, as .DS_Store and _SUCCESS do."""
    return any(name.startswith((".", "_")) and "=" not in name for name in path.parts)


def _read_bytes(path: Path) -> FileContent:
    """Return the bytes of `path`, memory-mapped if possible."""
    try:
        check_byte_count(path.stat().st_size, str(path))
        with path.open("rb") as file:
            with suppress(OSError, ValueError):  # A pipe or an empty file cannot be mapped.
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            content = _read_with_size_limit(file, str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if not path.is_file():
        digest_by_pipe[path] = hashlib.sha256(content).hexdigest()
    return content


def _extract_zip_member(content: FileContent, source_name: str) -> FileContent:
    """Return the only file in the zip archive `content`, or `content` itself if it is a workbook."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        names = [member.filename for member in archive.infolist() if not member.is_dir()]
        if _WORKBOOK_MEMBER_NAMES.intersection(names):
            return content
        names = [name for name in names if not is_metadata_path(Path(name))] or names
        if len(names) == 1:
            with archive.open(names[0]) as file:
                return _read_with_size_limit(file, source_name)
    except (zipfile.BadZipFile, OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{source_name} is not a readable workbook or zip archive ({error}). Download or save it again."
        ) from None
    raise InputError(
        f"{source_name} is a zip archive of {len(names):,} files, such as {names[:_MAX_LISTED_MEMBERS]}. "
        "Extract it, and pass one table or the directory."
    )


def _read_with_size_limit(file: IO[bytes], source_name: str) -> bytes:
    """Read `file` to its end, and raise InputError as soon as it exceeds `MAX_BYTES`."""
    chunks = []
    byte_count = 0
    while chunk := file.read(_READ_CHUNK_BYTES):
        chunks.append(chunk)
        byte_count += len(chunk)
        check_byte_count(byte_count, source_name)
    return b"".join(chunks)
