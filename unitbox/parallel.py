"""Ordered work on threads. The heavy libraries release the interpreter lock, so threads fill the cores."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from unitbox.errors import UnitBoxError

_WORKER = "unitbox-worker"
_unfinished: set[Future[Any]] = set()


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_thread_pool_active() -> bool:
    """Return whether a pool has unfinished tasks. A multithreaded network would then spin-wait for a free core."""
    return bool(_unfinished) or _is_worker_thread()


def _is_worker_thread() -> bool:
    return threading.current_thread().name.startswith(_WORKER)


def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Like `map`, on threads, and never more than 2 × `workers` items ahead of the caller.

    A single item stays on the caller's thread, where the network may use every core.
    """
    if workers == 1 or _is_worker_thread():
        yield from map(function, items)
        return
    remaining = iter(items)
    first = list(itertools.islice(remaining, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers, _WORKER)
    try:
        for item in itertools.chain((first.pop(0) for _ in range(2)), remaining):
            pending.append(future := pool.submit(function, item))
            _unfinished.add(future)
            future.add_done_callback(_unfinished.discard)
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def batches[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def batched_map[Item, Result](
    function: Callable[[list[Item]], list[Result]], items: Iterable[Item], batch_size: int, workers: int
) -> Iterator[Result | UnitBoxError]:
    """`ordered_map` for a function of a batch. A failed item yields its error, and the rest of its batch succeeds."""

    def run_batch(batch: list[Item]) -> list[Result | UnitBoxError]:
        try:
            return list(function(batch))
        except UnitBoxError as error:
            return [error] if len(batch) == 1 else [run_batch([item])[0] for item in batch]

    for results in ordered_map(run_batch, batches(items, batch_size), workers):
        yield from results


def raise_if_error[Result](result: Result | UnitBoxError) -> Result:
    if isinstance(result, UnitBoxError):
        raise result
    return result
