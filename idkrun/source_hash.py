"""The hash of the package's source, which identifies the code behind a cached kernel or a saved task result."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent


@cache
def hash_source_files(directory: Path) -> str:
    """Return the SHA-256 hex digest of all Python files under `directory`, as they were at the first call."""
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
