import dataclasses
from contextlib import closing

import pytest

from rpmsmith_backend.config.settings import Signing
from rpmsmith_worker.actions import keys
from tests.worker.actions.action_harness import ActionHarness


@pytest.fixture(scope="module")
def initial_state(tmp_path_factory):
    with closing(ActionHarness(tmp_path_factory.mktemp("actions"))) as harness:
        yield harness, harness.save_files()


@pytest.fixture
def harness(initial_state):
    harness, files = initial_state
    harness.restore_files(files)
    return harness


@pytest.fixture
def grace_period(harness, monkeypatch):
    """Give the harness the default grace period."""
    config = dataclasses.replace(harness.installation.config, signing=Signing())
    installation = dataclasses.replace(harness.installation, config=config)
    for owner in (harness, harness.tree, harness.database):
        monkeypatch.setattr(owner, "installation", installation)
    monkeypatch.setattr(keys, "ACTIVATION_DELAY", 0)
    return config.signing.grace_period
