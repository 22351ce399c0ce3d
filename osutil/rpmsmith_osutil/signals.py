"""Signals as events, which are set even while the main thread is blocked."""

import os
import signal
import threading
from functools import cache

from rpmsmith_osutil.threads import start_thread

_events: dict[int, threading.Event] = {}


def create_signal_event(*signal_numbers: signal.Signals) -> threading.Event:
    """Return an event that each of the signals sets. Only the main thread can call this.

    A Python handler cannot set it: any thread may receive a signal, and the handler then does not run
    until the main thread wakes for another reason.
    """
    _start_signal_reader()
    event = threading.Event()
    for signal_number in signal_numbers:
        _events[signal_number] = event
        signal.signal(signal_number, lambda *_: None)
    return event


@cache
def _start_signal_reader() -> None:
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    signal.set_wakeup_fd(write_fd)

    def set_events() -> None:
        while data := os.read(read_fd, 1):
            if event := _events.get(data[0]):
                event.set()

    start_thread("signals", set_events)
