"""The kernel cache never serves stale machine code, and never causes a failure."""

import runpy
import shutil

import numba
import pytest

from idkrun import jit
from idkrun.jit import compile_kernel
from idkrun.source_hash import hash_source_files


def multiply_by_two(value):
    return 2 * value


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    directory = tmp_path / "cache"
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(directory))
    return directory


def is_cache_hit():
    """Run the kernel as a new process would, and return whether it was loaded from the cache."""
    kernel = compile_kernel(multiply_by_two)
    assert kernel(2) == 4
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("truncated_size", [0, 40])
def test_corrupt_cache_is_rebuilt(cache_directory, pattern, truncated_size):
    assert not is_cache_hit()
    [path] = cache_directory.rglob(pattern)
    path.write_bytes(path.read_bytes()[:truncated_size])
    assert not is_cache_hit()
    assert is_cache_hit()


@pytest.mark.parametrize(
    ("dependency_source", "expression"),
    [
        ("FACTOR = {factor}", "FACTOR * value"),
        ("@compile_kernel\ndef scale_value(value): return {factor} * value", "scale_value(value)"),
    ],
    ids=["constant", "kernel"],
)
def test_cache_is_invalidated_by_change_in_another_file(tmp_path, monkeypatch, dependency_source, expression):
    monkeypatch.setattr(jit, "PACKAGE_DIRECTORY", tmp_path)
    header = "from idkrun.jit import compile_kernel\n"
    dependency_path = tmp_path / "dependency.py"
    kernel_path = tmp_path / "kernel.py"
    kernel_path.write_text(f"{header}@compile_kernel\ndef apply_factor(value): return {expression}")

    for factor in (2, 30):
        dependency_path.write_text(header + dependency_source.format(factor=factor))
        hash_source_files.cache_clear()  # As in a new process.
        dependency_globals = runpy.run_path(str(dependency_path), run_name=__name__)
        kernel = runpy.run_path(str(kernel_path), dependency_globals, __name__)["apply_factor"]
        assert kernel(1) == factor


def test_kernel_runs_when_cache_is_inaccessible(cache_directory):
    kernel = compile_kernel(multiply_by_two)
    shutil.rmtree(cache_directory)
    cache_directory.write_text("not a directory")
    assert kernel(2) == 4
