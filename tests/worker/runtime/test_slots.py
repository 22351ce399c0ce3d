"""The assumption that the slots make about a private method of rq."""

import inspect

from rq import SimpleWorker


def test_rq_installs_its_signal_handlers_through_the_method_that_the_slots_override():
    assert "signal.signal(" in inspect.getsource(SimpleWorker._install_signal_handlers)
    assert "self._install_signal_handlers()" in inspect.getsource(SimpleWorker.work)
