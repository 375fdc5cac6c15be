"""File storage: atomic writes that never replace an input, text decoding and versioned JSON documents."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json, to_json
lazy from charset_normalizer import from_bytes

from idkrun.errors import InputError

TEMPORARY_FILE_SUFFIX = ".idkrun-partial"

_PRIVATE_FILE_MODE = 0o600
_DEFAULT_FILE_MODE = 0o666  # Reduced by the umask.
_UNCHANGED_ID = -1  # For `os.chown`.

type _FileId = tuple[int, int]  # The device and the inode, which all names of a file share.

_protected_inputs: ContextVar[Mapping[_FileId, Path]] = ContextVar("protected_inputs")


@contextmanager
def use_input_protection(paths: Iterable[Path]) -> Iterator[None]:
    """Within the context, reject any output that would replace one of `paths`, or write into one that is a directory.

    Files are identified by inode, so the protection covers symlinks, hard links and case-insensitive file systems.
    """
    input_by_id = dict(_protected_inputs.get({}))
    for path in paths:
        for entry in (path, *path.rglob("*")):
            if file_id := _get_file_id(entry):
                input_by_id[file_id] = entry
    with _protected_inputs.set(input_by_id):
        yield


def find_protected_input(path: Path) -> Path | None:
    """Return the protected input that is the same file as `path` or is a directory above it, or None."""
    input_by_id = _protected_inputs.get({})
    real_path = Path(os.path.realpath(path))
    file_ids = map(_get_file_id, (real_path, *real_path.parents))
    return next((input_by_id[file_id] for file_id in file_ids if file_id and file_id in input_by_id), None)


def check_inputs_preserved(output_paths: Iterable[Path]) -> None:
    """Raise `InputError` if writing one of `output_paths` would modify a protected input."""
    for output_path in output_paths:
        if input_path := find_protected_input(output_path):
            effect = "modify the input directory" if input_path.is_dir() else "replace the input file"
            raise InputError(
                f"The output {output_path} would {effect} {input_path}, which --force does not permit. "
                "Choose another output path."
            )


def _get_file_id(path: Path) -> _FileId | None:
    """Return the ID of the file or directory `path`. Return None if it is missing, or is a pipe or a device."""
    with suppress(OSError):
        if not is_pipe_or_device(path):
            file_stat = path.stat()
            return file_stat.st_dev, file_stat.st_ino
    return None


def check_output_path(path: str | os.PathLike[str], force: bool) -> None:
    """Raise `InputError` if `path` cannot be written, is a protected input, or exists and `force` is false.

    Call this before any computation, so that an invalid output path fails early.
    """
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a directory. Specify a file path.")
    check_inputs_preserved([path])
    if path.exists() and not force:
        raise InputError(f"{path} exists already. Choose another name, or pass --force to replace it.")
    directory = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
    is_writable_directory = directory.is_dir() and os.access(directory, os.W_OK)
    if not is_writable_directory and not is_pipe_or_device(path):
        raise InputError(f"{path}: {directory} is not a writable directory. Choose another output path.")


def write_file_atomically(path: str | os.PathLike[str], content: str | bytes, *, durable: bool = True) -> None:
    """Write `content` to `path` atomically, so that a crash or a full disk leaves the previous file intact.

    A replaced file keeps its permissions. If `path` is a symlink, its target is replaced. If `durable` is true, the
    file is synced to disk, so that it survives a power failure. Raise `InputError` if `path` is a protected input.
    """
    check_inputs_preserved([Path(path)])
    if isinstance(content, str):
        content = content.encode()
    try:
        if is_pipe_or_device(Path(path)):
            Path(path).write_bytes(content)
        else:
            _replace_file(Path(os.path.realpath(path)), content, durable)
    except OSError as error:
        # Report the requested path, not the temporary file's.
        raise OSError(error.errno, error.strerror, str(path)) from error


def is_pipe_or_device(path: Path) -> bool:
    """Return whether `path` is a pipe or a device such as /dev/null, which must be written to and never replaced."""
    return path.is_fifo() or path.is_char_device()


def _replace_file(path: Path, content: bytes, durable: bool) -> None:
    """Write `content` to a temporary file in the directory of `path`, then rename that file to `path`."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}{TEMPORARY_FILE_SUFFIX}")
    previous_stat = path.stat() if path.exists() else None
    # No other user may open the temporary file before it has the previous file's permissions.
    mode = _PRIVATE_FILE_MODE if previous_stat else _DEFAULT_FILE_MODE
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if previous_stat:
                _copy_permissions(previous_stat, temporary_path)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    if durable:
        _sync_directory(path.parent)


def _copy_permissions(source_stat: os.stat_result, path: Path) -> None:
    """Give `path` the group, owner and mode in `source_stat`, as far as the operating system permits."""
    if os.name == "posix":
        # Two calls, because a group's member may change the group, but only root may change the owner.
        with suppress(OSError):
            os.chown(path, _UNCHANGED_ID, source_stat.st_gid)
        with suppress(OSError):
            os.chown(path, source_stat.st_uid, _UNCHANGED_ID)
    with suppress(PermissionError):  # Some file systems do not support modes.
        path.chmod(stat.S_IMODE(source_stat.st_mode))


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable. Windows and some network file systems do not support this."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def decode_text(content: bytes, source: str) -> str:
    """Decode `content` as UTF-8, UTF-16 or Windows-1252. `source` names the file in the error message."""
    # Without a list of candidates, the detector mistakes short Western texts for rarer code pages.
    matches = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    if not matches:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    # The detector can rank Windows-1252 above valid UTF-8, which turns "−1" into "âˆ’1".
    best_match = max(matches, key=lambda match: match.encoding == "utf_8")
    return str(best_match)


def convert_to_builtin_types(value: Any) -> Any:
    """Return `value` as the built-in types that a JSON or YAML parser produces.

    NumPy scalars become Python scalars. Arrays, tuples and ranges become lists. Dictionary values and list items are
    converted recursively, and any other value is returned unchanged.
    """
    if isinstance(value, dict):
        return {key: convert_to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [convert_to_builtin_types(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def check_format_version(source: object, version: object, max_version: int) -> None:
    """Raise `InputError` if the file `source` has a format `version` above `max_version`."""
    if isinstance(version, int) and version > max_version:
        raise InputError(
            f"{source} has format version {version}, but this idkrun supports versions up to {max_version}. "
            "Upgrade idkrun to open it."
        )


class StoredModel(BaseModel):
    """The base of every pydantic model in a document: immutable data that is validated on loading."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        ser_json_inf_nan="strings",
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Document(StoredModel):
    """A JSON file with the keys `format` and `format_version`. Loading one never executes code."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def get_format_version(self) -> int:
        """Return the format version to save. A subclass may return an older one that can hold its content."""
        return self.VERSION

    def to_json(self, indent: int | None = None) -> str:
        """Return the document as JSON text, with infinities and NaN as strings."""
        content = {"format": self.FORMAT, "format_version": self.get_format_version(), **self.model_dump(mode="json")}
        return to_json(content, indent=indent, inf_nan_mode="strings").decode() + "\n"

    def save(self, path: str | os.PathLike[str], indent: int | None = None) -> None:
        """Write the document to `path` atomically."""
        write_file_atomically(path, self.to_json(indent))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read and validate the document at `path`, migrating it first if it has an older format version."""
        content = cls._read_content(Path(path))
        version = content.pop("format_version", 1)
        check_format_version(path, version, cls.VERSION)
        if version not in range(1, cls.VERSION + 1):
            raise InputError(f"{path} is corrupt at format_version: {version!r} is invalid. Regenerate the file.")
        try:
            if version != cls.VERSION:
                content = cls._run_migration(path, content, version)
            return cls.model_validate(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "the top level"
            raise InputError(f"{path} is corrupt at {location}: {first_error['msg']}. Regenerate the file.") from None

    @classmethod
    def migrate(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        """Convert the JSON `content` of an older format `version` to the current one. `load` validates the result."""
        return content

    @classmethod
    def _run_migration(cls, path: object, content: dict[str, Any], version: int) -> dict[str, Any]:
        """Call `migrate`, and report the exceptions that malformed `content` causes as `InputError`."""
        try:
            return cls.migrate(content, version)
        except InputError, ValidationError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is corrupt ({type(error).__name__}: {error}). Regenerate the file.") from None

    @classmethod
    def _read_content(cls, path: Path) -> dict[str, Any]:
        """Parse the JSON at `path`, check its `format` key against `FORMAT`, and return the remaining keys."""
        try:
            content = from_json(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check the path.") from None
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}). Specify an {cls.FORMAT} file.") from None
        file_format = content.pop("format", None) if isinstance(content, dict) else None
        if file_format == cls.FORMAT:
            return content
        if str(file_format).startswith("idkrun"):
            raise InputError(f"{path} is an {file_format} file. Specify an {cls.FORMAT} file.")
        raise InputError(f"{path} is not a file that idkrun saved. Specify an {cls.FORMAT} file.")
