from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_backend.scheduling.pending_queue import PendingQueue, QueueEntry, SubqueueKey, TaskRequirements


@given(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from("abcd"), st.sampled_from("xy"))), st.integers(0, 5)
)
def test_the_predicted_order_is_the_order_of_starting(tasks, started_count):
    def start_tasks(count):
        for _ in range(count):
            if entry := queue.pop_entry(lambda *_: True):
                queue.record_start(entry.owner)
                yield entry.id

    queue, requirements = PendingQueue(), TaskRequirements("native", "a-1-b", "b", (), False)
    for task_id, (rank, owner, sandbox) in enumerate(tasks):
        queue.add_entry(QueueEntry(task_id, requirements, rank, owner, SubqueueKey(owner, sandbox)))
    list(start_tasks(started_count))
    assert queue.predict_order(5) == list(start_tasks(5))
