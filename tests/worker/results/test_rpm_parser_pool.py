"""Calls that are sent to the RPM parsers in batches."""

import os
import time
from pathlib import Path

import psutil
import pytest

from rpmsmith_createrepo.errors import BadPackage
from rpmsmith_worker.results.rpm_parser_pool import RpmParserPool
from tests.support.daemon import ROOT, is_alive
from tests.support.polling import wait_until

pytestmark = pytest.mark.slow


class ExitOnUnpickling(str):
    def __reduce__(self):
        return os._exit, (1,)


def test_results_keep_their_order_and_a_crash_names_its_own_file():
    pool, names = RpmParserPool(1), [f"{index}.rpm" for index in range(100)]
    assert pool.map(Path, [(name,) for name in names]) == list(map(Path, names))
    names[7] = ExitOnUnpickling("7.rpm")
    with pytest.raises(BadPackage, match=r"reading 7\.rpm crashes"):
        pool.map(Path, [(name,) for name in names])


def exit_once(marker):
    if not marker.exists():
        marker.touch()
        os._exit(1)
    return "parsed"


def test_a_child_that_was_killed_while_idle_does_not_count_as_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pool = RpmParserPool(1)
    child = psutil.Process(pool.call(os.getpid))
    child.kill()
    wait_until(lambda: not is_alive(child))
    assert pool.map(exit_once, [(tmp_path / "marker",)]) == ["parsed"]


def test_an_idle_child_is_stopped_and_started_again():
    pool = RpmParserPool(1, idle_timeout=0.2)
    child = psutil.Process(pool.call(os.getpid))
    pool.call(time.sleep, 0.6)
    assert pool.call(os.getpid) == child.pid
    wait_until(lambda: not child.is_running())
    assert pool.call(os.getpid) != child.pid


def test_a_child_that_hangs_is_killed(monkeypatch):
    monkeypatch.setattr("rpmsmith_worker.results.rpm_parser_pool.CALL_TIMEOUT", 0.3)
    with pytest.raises(BadPackage, match="crashes or hangs"):
        RpmParserPool(1, idle_timeout=0.2).call(time.sleep, 100)
