"""One poll serves all subscribers."""

import asyncio
from contextlib import ExitStack

from rpmsmith_backend.api.change_poller import ChangePoller


def test_only_the_subscribers_of_a_changed_key_wake_and_an_error_wakes_all():
    values, calls = {"a": 1, "b": 1}, []

    def read_values(keys):
        calls.append(keys)
        return {key: values[key] for key in keys}

    async def list_woken_keys(events):
        call_count = len(calls)
        while len(calls) < call_count + 2:
            await asyncio.sleep(0.001)
        keys = [key for key, event in events if event.is_set()]
        for _, event in events:
            event.clear()
        return keys

    async def run_subscribers():
        poller, events = ChangePoller(read_values, 0.001), [(key, asyncio.Event()) for key in "aab"]
        with ExitStack() as stack:
            for key, event in events:
                stack.enter_context(poller.subscribe(key, event))
            await list_woken_keys(events)
            assert await list_woken_keys(events) == []
            values["a"] = 2
            assert await list_woken_keys(events) == ["a", "a"]
            del values["b"]
            assert await list_woken_keys(events) == ["a", "a", "b"]
            assert calls == [["a", "b"]] * len(calls)

    asyncio.run(run_subscribers())
