"""The paging of the status page's lists."""

import pytest

from rpmsmith_backend.builds import submission, task_lists
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.states import State
from rpmsmith_backend.store.permissions import ANONYMOUS, LOCAL
from tests.support.scheduler import ARM, X86, SchedulerHarness


@pytest.mark.parametrize(("project", "max_match_count"), [("", 5), ("", 4), ("a/tools", 5)])
@pytest.mark.parametrize("state", [None, State.PENDING])
def test_a_page_has_whole_builds_and_a_bounded_number_of_tasks(
    tmp_path, monkeypatch, project, max_match_count, state
):
    monkeypatch.setattr(task_lists, "MAX_MATCH_COUNT", max_match_count)
    monkeypatch.setattr(task_lists, "MAX_TASK_COUNT", 5)
    with SchedulerHarness(tmp_path).database.begin_write() as session:
        for name in ["a/other", *["a/tools"] * 5]:
            request = BuildRequest(name, 32 * "0", [Variant("a.spec")], [X86, ARM])
            submission.submit_build(session, request, LOCAL)

        def list_page(**position):
            task_filter = task_lists.TaskFilter("TOOL", project, state)
            page = task_lists.list_page(session, ANONYMOUS, task_filter, 50, **position)
            return [task.build_id for task in page.tasks], page.older, page.newer

        assert list_page() == ([6, 6, 5, 5], 5, None)
        assert list_page(before=5) == list_page(after=2) == ([4, 4, 3, 3], 3, 4)
        assert list_page(before=3) == ([2, 2], None, 2)
        monkeypatch.setattr(task_lists, "MAX_TASK_COUNT", 1)
        assert list_page() == ([6, 6], 6, None)
