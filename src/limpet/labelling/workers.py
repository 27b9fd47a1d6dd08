"""Spreading jobs over local processes, or over a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from threading import Event
from typing import Any

from limpet.errors import LimpetError, require
from limpet.labelling.jobs import Job, Limits, Method, Outcome
from limpet.labelling.processes import cores
from limpet.labelling.store import Store, checked, execute

DASK_WINDOW = 10_000  # jobs that the scheduler knows of at a time

Done = Callable[[str], None]  # takes a job's key


def run_here(method: Method, jobs: Iterable[Job], store: Store, done: Done) -> None:
    for job in jobs:
        store.save(job.key, checked(method.compute(job), job))
        done(job.key)


def collect_finished(method: Method, jobs: Iterable[Job], store: Store, done: Done) -> None:
    """From their folders. A job that looks failed may still be running, so it is left alone."""
    for job in jobs:
        if (outcome := method.collect(job, store.folder(job.key))) and outcome.steps:
            store.save(job.key, checked(outcome, job))
            done(job.key)


def run_locally(
    method: Method,
    jobs: Iterable[Job],
    store: Store,
    workers: int,
    timeout: float | None,
    done: Done,
) -> None:
    """Each of these threads only waits for a process."""
    stop = Event()
    limits = Limits(timeout, max(cores() // workers, 1), stop)
    with closing(method):
        pool = ThreadPoolExecutor(workers)
        try:
            futures = ((job.key, pool.submit(execute, method, job, store, limits)) for job in jobs)
            for key, future in _as_completed(futures, 2 * workers):
                future.result()
                done(key)
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


def run_on_dask(
    method: Method,
    jobs: Iterable[Job],
    store: Store,
    address: str,
    timeout: float | None,
    done: Done,
    report: Callable[[str], None],
) -> None:
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise LimpetError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        if not client.nthreads():
            report("Waiting for the cluster's first worker")
        # As a task's result, it is sent to a worker once, and made again if that worker dies.
        shared = client.submit(_identity, method, pure=False)
        limits = Limits(timeout, None)
        futures = (
            (job.key, client.submit(execute, shared, job, store, limits, pure=False))
            for job in jobs
        )
        for key, future in _as_completed(futures, DASK_WINDOW):
            try:
                outcome = future.result()
            except distributed.KilledWorker:
                outcome = Outcome(failure="crash", reason="every worker that tried it died")
            except (distributed.CancelledError, OSError) as error:
                raise LimpetError(f"the Dask cluster failed: {error}") from None
            if outcome and store.load(key) != outcome:  # the worker may see another disk
                store.save(key, outcome)
            done(key)


def _identity(method: Method) -> Method:
    return method


def _as_completed(futures: Iterable[tuple[str, Any]], window: int) -> Iterator[tuple[str, Any]]:
    """Draws from `futures`, which submits them, only while fewer than `window` are open."""
    finished: SimpleQueue[str] = SimpleQueue()
    open_: dict[str, Any] = {}
    for key, future in futures:
        open_[key] = future
        future.add_done_callback(lambda _, key=key: finished.put(key))
        while len(open_) >= window or not finished.empty():
            yield (key := finished.get()), open_.pop(key)
    while open_:
        yield (key := finished.get()), open_.pop(key)
