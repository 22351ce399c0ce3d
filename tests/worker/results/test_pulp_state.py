"""The parts of the Pulp storage that need no server."""

import stat
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpmsmith_backend.config.settings import Pulp
from rpmsmith_backend.names import Project
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.results.pulp import client as pulp_client
from rpmsmith_worker.results.pulp import packages
from rpmsmith_worker.results.pulp.redirects import set_redirect
from rpmsmith_worker.results.pulp.references import Reference, plan_changes

REFERENCES = st.lists(
    st.builds(
        lambda build_id, file_name, content: Reference(build_id, file_name, f"{file_name}:{content}"),
        st.integers(1, 5),
        st.sampled_from("abc"),
        st.integers(1, 3),
    ),
    unique_by=lambda reference: reference[:2],
)


@settings(max_examples=50)
@given(REFERENCES, REFERENCES)
def test_a_plan_lists_the_newest_build_of_each_file_name(earlier, references):
    listed = {reference.prn for reference in earlier}
    added, removed = plan_changes([SimpleNamespace(prn=prn) for prn in listed], references)
    assert added.isdisjoint(listed)
    assert removed <= listed
    assert (listed - removed) | added == {
        max(each for each in references if each.file_name == file_name).prn
        for file_name in {reference.file_name for reference in references}
    }


@settings(max_examples=20)
@given(st.lists(st.text("a+:^ř", min_size=1, max_size=20).map(lambda text: text * 10), max_size=60))
def test_long_filters_are_split_into_requests_that_gunicorn_accepts(values):
    queries = []
    client = SimpleNamespace(list_objects=lambda _, **query: queries.append(query) or [])
    assert not list(packages.find_units(client, "prn", values))
    assert sorted(value for query in queries for value in query["prn__in"].split(",")) == sorted(set(values))
    assert all(len(urlencode(query)) < 3000 for query in queries)


def test_an_unwritable_redirect_list_is_an_outage(tmp_path):
    path, project = tmp_path / "redirects", Project("a", "b")
    path.mkdir()  # also root cannot write it
    with pytest.raises(DependencyUnavailable, match=r"pulp\.redirect_file"):
        set_redirect(path, project, is_listed=True)


def test_an_earlier_task_is_canceled_after_the_timeout(monkeypatch):
    def send(method, path, **options):
        if method == "PATCH":
            task.update(options["json"])
        assert next(request_counter) < 10
        body = {"results": [task], "next": None} if path == "tasks/" else task
        return SimpleNamespace(status_code=200, json=lambda: body)

    task, request_counter = {"pulp_href": "/task/", "state": "running"}, count()
    pulp = pulp_client.PulpClient(Pulp(url="http://127.0.0.1", content_url="http://127.0.0.1"))
    monkeypatch.setattr(pulp.transport, "send", send)
    monkeypatch.setattr(pulp_client, "TASK_TIMEOUT", 0)
    assert pulp.wait_for_earlier_tasks(["/repository/"])
    assert task["state"] == "canceled"


def test_concurrent_changes_of_the_redirect_list_keep_each_other_and_its_mode(tmp_path):
    path, projects = tmp_path / "redirects", [Project("@team", f"p{index}") for index in range(8)]
    set_redirect(path, projects[0], is_listed=True)
    assert not path.exists()
    path.write_text("other/project\n@team/p0\n@team/p00")
    path.chmod(0o604)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda each: set_redirect(path, each, is_listed=each.name != "p0"), projects * 2))
    assert sorted(path.read_text().splitlines()) == ["@team/p00", *map(str, projects[1:]), "other/project"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o604
