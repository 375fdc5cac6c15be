"""Compilation of hot loops with numba, and the on-disk cache of their machine code.

`numba.njit(cache=True)` is not sufficient, for three reasons:

- It invalidates a kernel only when the kernel's own file changes, although the machine code also contains the
  constants and kernels of other files.
- It raises an exception if the cache is corrupt or not writable.
- It imports the whole compiler before it loads a cached kernel, which takes longer than the load.

This module therefore subclasses two private numba classes, and pyproject.toml caps numba at the tested minor version.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, overload, override

import numba
from numba.core import event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys

from idkrun.source_hash import PACKAGE_DIRECTORY, hash_source_files

_DEFAULT_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


@overload
def compile_kernel[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@overload
def compile_kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]: ...
def compile_kernel(function: Any = None, /, **options: Any) -> Any:
    """Decorate `function` like `numba.njit(**options)`, with an on-disk cache and without the GIL.

    Kernels are serial. Parallelism comes from running tasks on threads or processes.
    """
    if function is None:
        return partial(compile_kernel, **options)
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    return _KernelDispatcher(function, _DEFAULT_OPTIONS | options)


class _KernelDispatcher(CPUDispatcher):
    """A dispatcher that uses `_KernelCache`.

    Calls from other kernels go to a second dispatcher, which compiles faster because it has no CPython wrapper and
    no cache file.
    """

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options)
        self._callee_dispatcher = CPUDispatcher(function, targetoptions=options | {"no_cpython_wrapper": True})
        # If no cache directory is writable, each process compiles the kernel itself.
        with suppress(RuntimeError, OSError):
            self._cache = _KernelCache(function)

    @property
    def _numba_type_(self) -> Any:
        return numba.typeof(self._callee_dispatcher)


class _KernelCache(FunctionCache):
    """A cache that any change to the package's source invalidates, and that treats every failure as a miss."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_stamp = (self._impl.locator.get_source_stamp(), hash_source_files(PACKAGE_DIRECTORY))
        self._cache_file = IndexDataCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    @override
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # This replaces the base class's import of the compiler. Only that import initializes the secret of
            # string hashing, so no kernel may hash a string.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception:  # Unpickling a corrupt file can raise any exception.
            with suppress(OSError):
                self.flush()  # A corrupt index would also make the next save fail.
            return None

    @override
    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


class _CompilationListener(event.Listener):
    """A listener that logs one message at the first compilation, to explain why that run is slow."""

    has_logged = False

    @override
    def on_start(self, _: event.Event) -> None:
        if not self.has_logged:
            self.has_logged = True
            logging.getLogger(__name__).info("Compiling for this machine; later runs start faster.")

    @override
    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())
