import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpmsmith_osutil.threads import map_bounded


@pytest.mark.parametrize(("expression", "expected_status"), [("1 / 0", 1), ("None", 0)])
def test_only_an_exception_exits_the_process(expression, expected_status):
    program = f"from rpmsmith_osutil.threads import *; start_thread('poller', lambda: {expression}).join()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == expected_status
    assert ("Thread poller failed" in result.stderr) is bool(expected_status)


def test_a_slow_call_does_not_delay_the_items_after_it():
    last_item_done = threading.Event()

    def double(item):
        if item == 9:
            last_item_done.set()
        assert item or last_item_done.wait(10)
        return 2 * item

    with ThreadPoolExecutor(4) as executor:
        assert map_bounded(executor, double, range(10), 2) == list(range(0, 20, 2))


def test_an_error_stops_the_submission_and_waits_for_the_running_calls():
    finished_items = []

    def fail_or_sleep(item):
        time.sleep(0.1 / item)
        finished_items.append(item)

    with ThreadPoolExecutor(4) as executor:
        with pytest.raises(ZeroDivisionError):
            map_bounded(executor, fail_or_sleep, range(10), 2)
        assert finished_items == [1]
