"""The lock that serializes the calls to a stateful policy, from threads and from coroutines."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakKeyDictionary

from idkrun.errors import InputError

_POLL_SECONDS = 0.001  # How often a coroutine retries while another thread holds the lock.


class StreamLock:
    """A mutex that a thread can wait for, and that a coroutine can await without blocking its event loop.

    Attributes:
        mutex: The underlying lock. A caller may try it before `wait_for_mutex`, and must release it.
    """

    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self._queue_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()
        self._coroutine_thread_id: int | None = None  # Of the coroutine that holds the mutex.

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamLock, ()

    def wait_for_mutex(self) -> None:
        """Block until this thread holds the mutex. Raise InputError if that would be a deadlock."""
        if self._coroutine_thread_id == threading.get_ident():
            raise InputError(
                "An async call to this stateful policy is in progress on this event loop, and a blocking call would "
                "deadlock with it. Use classify_async or classify_batch_async."
            )
        self.mutex.acquire()

    def __enter__(self) -> None:
        self.wait_for_mutex()

    def __exit__(self, *_: object) -> None:
        self.mutex.release()

    @asynccontextmanager
    async def lock_mutex_async(self) -> AsyncIterator[None]:
        """Hold the mutex in an `async with` block. The coroutines of one event loop enter in call order."""
        async with self._queue_by_loop.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            while not self.mutex.acquire(blocking=False):
                await asyncio.sleep(_POLL_SECONDS)
            self._coroutine_thread_id = threading.get_ident()
            try:
                yield
            finally:
                self._coroutine_thread_id = None
                self.mutex.release()
