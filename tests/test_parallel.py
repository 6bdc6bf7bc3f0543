import threading

from unitbox.parallel import is_thread_pool_active, ordered_map


def test_a_lone_item_has_every_core_and_a_worker_has_one():
    assert list(ordered_map(lambda _: is_thread_pool_active(), [1], 2)) == [False]
    assert list(ordered_map(lambda _: is_thread_pool_active(), range(9), 2)) == [True] * 9


def test_the_caller_shares_the_cores_only_while_work_is_unfinished():
    go_on = threading.Event()
    results = ordered_map(lambda number: number and go_on.wait(60), range(20), 2)
    assert next(results) == 0
    assert is_thread_pool_active()
    go_on.set()
    results.close()
    assert not is_thread_pool_active()
