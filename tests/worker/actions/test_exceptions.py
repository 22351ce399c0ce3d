"""An exception at any step of an action fails it, and leaves every repository installable."""

import errno
import itertools
import os

import pytest

from rpmsmith_backend.projects import action_types
from rpmsmith_backend.states import State
from tests.support.daemon import CHROOT
from tests.support.results_trees import COMPS
from tests.worker.actions.action_harness import FORK, NEW, PROJECT, intercept_steps

pytestmark = pytest.mark.slow

ACTIONS = [
    action_types.Branch(PROJECT, CHROOT, "fedora-44-x86_64"),
    action_types.CreateKey(PROJECT),
    action_types.DeleteBuilds({PROJECT: {CHROOT: [NEW]}}, []),
    action_types.DeleteChroot(PROJECT, CHROOT),
    action_types.DeleteProject(None),
    action_types.ExtendKeys(),
    action_types.Fork(PROJECT, FORK),
    action_types.Prune(PROJECT, days=14, dry_run=False),
    action_types.PruneRound(PROJECT),
    action_types.Regenerate([PROJECT], None, devel=False, appstream=False),
    action_types.Resign(PROJECT, rotate=False),
    action_types.SetComps(PROJECT, CHROOT, COMPS),
]
ERRORS = {
    "ENOSPC": lambda: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
    "EIO": lambda: OSError(errno.EIO, os.strerror(errno.EIO)),
    "bug": lambda: ValueError("a bug"),
}


def run_with_fault(harness, arguments, step_index, error_name):
    """Return the action's row, or None if it has fewer steps. A full disk stays full for file operations."""
    counter, action_id = itertools.count(), harness.enqueue(arguments)

    def raise_error(operation):
        index = next(counter)
        if index == step_index or (index > step_index and error_name == "ENOSPC" and operation != "write"):
            raise ERRORS[error_name]()

    with intercept_steps(raise_error):
        action = harness.run_row(action_id)
    return action if next(counter) > step_index else None


def generate_faults(arguments):
    """Yield a step index and an error name for every step. The errors take turns, to limit the run time."""
    error_names = itertools.cycle(ERRORS)
    for step_index in itertools.count():
        if not isinstance(arguments, action_types.Resign):
            yield step_index, next(error_names)
            continue
        yield step_index, "ENOSPC"
        if step_index % 3 == 0 and (error_name := next(error_names)) != "ENOSPC":
            yield step_index, error_name


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("arguments", ACTIONS, ids=lambda arguments: arguments.kind)
def test_an_exception_at_any_step_fails_the_action_and_a_retry_succeeds(harness, caplog, arguments):
    if isinstance(arguments, action_types.Resign):
        harness.tree.signer.create_pending_key(str(PROJECT))  # a rotation, without creating a key per step
    files, before = harness.save_files(), harness.verify_repositories()
    assert harness.run(arguments).state is State.SUCCEEDED
    after = harness.verify_repositories()

    for step_index, error_name in generate_faults(arguments):
        harness.restore_files(files)
        caplog.clear()
        if not (action := run_with_fault(harness, arguments, step_index, error_name)):
            break
        if action.state is State.SUCCEEDED and "Cannot update" in caplog.text:  # the optional provided names
            assert harness.verify_repositories() == after, step_index
            continue
        assert (action.state, action.slot) == (State.FAILED, None), step_index
        assert ERRORS[error_name]().args[-1] in action.error
        assert f"{arguments.kind} failed" in caplog.text
        assert ("Traceback" in caplog.text) == (error_name == "bug")
        listed = harness.verify_repositories()
        for repository in {*before, *after, *listed}:
            assert listed.get(repository) in (before.get(repository), after.get(repository)), step_index

        if error_name != "ENOSPC":  # a full disk also fails the cleanup, so it leaves the most to repair
            continue
        assert harness.run(arguments).state is State.SUCCEEDED, step_index
        assert harness.verify_repositories() == after, step_index
        assert not [*harness.installation.staging.iterdir(), *harness.chroot_dir.glob("0*/*/")]
    assert step_index > 0


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"kind": "future"}, "unknown action kind"), ({"arguments": {}}, "Field required")],
)
def test_a_row_that_cannot_be_loaded_fails(harness, columns, message):
    action = harness.run_row(harness.enqueue(action_types.CreateKey(PROJECT)), **columns)
    assert action.state is State.FAILED
    assert message in action.error
