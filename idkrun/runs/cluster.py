"""Task execution on a Dask cluster, with detection of a lost scheduler or lost workers."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

lazy from distributed import Client, Future, KilledWorker

from idkrun.errors import InputError, RunError
from idkrun.runs.experiment import Experiment, TaskKey

_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 2
_RESUME_PREFIX = "Finished tasks are saved. To resume,"


class ClusterError(InputError):
    """The Dask cluster is unusable. The run's settings and data are valid, so its finished tasks are kept."""


def run_batches[Result](
    scheduler: str,
    run_task: Callable[[Experiment[Any], TaskKey], Result],
    experiment: Experiment[Any],
    batches: list[list[TaskKey]],
) -> Iterator[Result]:
    """Yield `run_task(experiment, task)` for each task in `batches`, in order of completion.

    The tasks run on the Dask cluster at the address `scheduler`. A batch starts when the previous one has finished.
    """
    with _connect_client(scheduler) as client:
        try:
            # Dask recomputes a future's result if its worker dies, but scattered data would be lost.
            experiment_future = client.submit(_get_experiment, experiment, pure=False)
            for batch in batches:
                futures = [client.submit(run_task, experiment_future, task, pure=False) for task in batch]
                for future in _iterate_completed_futures(client, futures, scheduler):
                    yield future.result()
        except KilledWorker:
            raise RunError(
                "The Dask workers that ran one task were killed repeatedly, possibly for lack of memory. "
                f"{_RESUME_PREFIX} give the workers more memory and repeat the command."
            ) from None
        except Exception as error:
            is_connection_lost = client.status != "running" or isinstance(error, CancelledError | OSError)
            if not is_connection_lost:
                raise
            raise RunError(
                f"The connection to the Dask scheduler at {scheduler} was lost. "
                f"{_RESUME_PREFIX} restart the scheduler and repeat the command."
            ) from None


def _get_experiment(experiment: Experiment[Any]) -> Experiment[Any]:
    """Return `experiment` unchanged, so that it is sent to the cluster once and shared by all tasks."""
    return experiment


def _iterate_completed_futures(client: Client, futures: list[Future], scheduler: str) -> Iterator[Future]:
    """Yield `futures` as they complete. Unlike `distributed.as_completed`, raise `RunError` if no worker remains."""
    completed_futures: SimpleQueue[Future] = SimpleQueue()
    for future in futures:
        future.add_done_callback(completed_futures.put)
    pending_count = len(futures)
    while pending_count:
        try:
            yield completed_futures.get(timeout=_POLL_INTERVAL_SECONDS)
            pending_count -= 1
        except Empty:
            if not _wait_for_worker(client, scheduler):
                raise RunError(
                    f"No Dask worker remains. {_RESUME_PREFIX} start a worker and repeat the command."
                ) from None


def _wait_for_worker(client: Client, scheduler: str) -> bool:
    """Return whether the cluster has a worker, waiting up to `_WORKER_TIMEOUT_SECONDS` for one to join."""
    if client.status != "running":
        raise ConnectionError
    if client.nthreads():
        return True
    logging.getLogger(__name__).info(
        "Waiting up to %d s for a Dask worker. Start one: dask worker %s", _WORKER_TIMEOUT_SECONDS, scheduler
    )
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        return False
    return True


@contextmanager
def _connect_client(scheduler: str) -> Iterator[Client]:
    """Yield a client that is connected to the address `scheduler` and has at least one worker."""
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except ImportError:  # Raised by the lazy import of `Client`.
        raise ClusterError('--scheduler requires Dask. Install idkrun with its extra: pip install ".[dask]"') from None
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"--scheduler {scheduler}: {error}. Start one with `dask scheduler`, and pass the address that it prints."
        ) from None
    # Dask logs a long traceback when it loses the scheduler. `run_batches` reports that in one line.
    with _drop_logged_tracebacks(logging.getLogger("distributed.client")), client:
        if not _wait_for_worker(client, scheduler):
            raise ClusterError(f"--scheduler {scheduler} has no workers. Start one: dask worker {scheduler}")
        yield client


@contextmanager
def _drop_logged_tracebacks(logger: logging.Logger) -> Iterator[None]:
    """Drop the records of `logger` that have a traceback, within the context."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)
