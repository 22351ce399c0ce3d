"""What lets a worker keep its lease while hundreds of tasks start."""

from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config, Workers
from rpmsmith_backend.system import supervisor
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import ClaimLost
from rpmsmith_worker.pipeline.start_limiter import StartLimiter
from tests.support.polling import wait_until
from tests.support.scheduler import SchedulerHarness


def take_permit(limiter, cancellation):
    with limiter.hold_permit(cancellation):
        pass


def test_a_start_waits_for_a_permit_unless_it_is_interrupted():
    limiter, tokens = StartLimiter(1, 1000), [CancellationToken() for _ in range(3)]
    with ThreadPoolExecutor() as executor:
        with limiter.hold_permit(tokens[0]):
            waiting, interrupted = (executor.submit(take_permit, limiter, token) for token in tokens[1:])
            tokens[2].interrupt(ClaimLost())
            interrupted.result(30)
            assert not waiting.done()
        waiting.result(30)


def test_permits_are_granted_in_the_order_of_arrival(monkeypatch):
    monkeypatch.setattr("rpmsmith_worker.pipeline.start_limiter.POLL_INTERVAL", 0.001)
    limiter, order = StartLimiter(1, 1000), []

    def start_task(index):
        with limiter.hold_permit(CancellationToken()):
            order.append(index)

    with ThreadPoolExecutor(8) as executor, limiter.hold_permit(CancellationToken()):
        for index in range(8):
            executor.submit(start_task, index)
            wait_until(lambda index=index: len(limiter._waiters) > index)
    assert order == list(range(8))


def test_a_permit_expires():
    with (limiter := StartLimiter(1, 0.01)).hold_permit(CancellationToken()):
        take_permit(limiter, CancellationToken())


def test_an_urgent_write_goes_ahead_of_the_queue(tmp_path):
    database, order = SchedulerHarness(tmp_path).database, []

    def write(is_urgent):
        database.write_with_retry(lambda _: order.append(is_urgent), is_urgent=is_urgent)

    with ThreadPoolExecutor(6) as executor, database.begin_write():
        for is_urgent in (*[False] * 5, True):
            wait([executor.submit(partial(write, is_urgent))], 0.1)
    assert len(order) == 6 and order.index(True) < 5


@pytest.mark.parametrize(
    ("cpu_count", "workers", "expected"),
    [
        (1, Workers(slots=0), []),
        (1, Workers(slots=501), [251, 250]),
        (3, Workers(slots=600), [200] * 3),
        (64, Workers(slots=150), [75, 75]),
        (1, Workers(slots=300, slots_per_process=100), [100] * 3),
    ],
)
def test_there_are_no_more_processes_than_cores_by_default(
    tmp_path, monkeypatch, cpu_count, workers, expected
):
    monkeypatch.setattr(supervisor, "CPU_COUNT", cpu_count)
    children = supervisor.define_worker_children(Installation(tmp_path, Config(workers=workers)), False)
    assert [child.settings.arguments[0] for child in children] == expected
