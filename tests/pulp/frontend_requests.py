"""What a frontend asks for in a project that is stored in Pulp."""

from tests.backend.copr import test_actions
from tests.backend.copr.frontend import CHROOT, DELETE, UPDATE_COMPS
from tests.backend.copr.test_actions import add_action
from tests.pulp.harness import BUILD_IDS
from tests.support.specs import render_spec

TOGGLED, REGENERATED = 3, 4  # reasons of a createrepo action


def submit_build(copr, project, name="hello", version="1", *, devel=False, spec=None, **fields):
    spec = spec or render_spec(name, version=version)
    return copr.frontend.submit(spec, project, id=next(BUILD_IDS), storage=1, uses_devel_repo=devel, **fields)


def publish_build(copr, *arguments, **options):
    """Return the name of the result directory."""
    job = submit_build(copr, *arguments, **options).job
    task = copr.wait_for_end(job)
    assert task["state"] == "succeeded", task["reason"]
    return job.result_dir


def add_createrepo_action(copr, project, **data):
    return test_actions.add_createrepo_action(copr, project, storage=1, **data)


def add_deletion_action(copr, project, *directory_names, chroot=CHROOT):
    data = {"project_dirname": project.partition("/")[2], "chroot_builddirs": {chroot: directory_names}}
    return add_action(copr, DELETE, "build", project.partition(":")[0], storage=1, **data)


def add_fork_action(copr, project, *directory_names, chroot=CHROOT):
    """Return the action, and the names of the copies in `PROJECT-fork`."""
    copies = {name: f"{next(BUILD_IDS):08}-{name.partition('-')[2]}" for name in directory_names}
    builds = {chroot: copies, "srpm-builds": {}}
    action = test_actions.add_fork_action(copr, project, f"{project}-fork", builds, storage=1)
    return action, list(copies.values())


def add_comps_action(copr, project, content, storage=1):
    copr.frontend.files[url_path := f"/comps/{project}"] = content
    data = {"chroot": CHROOT, "comps_present": bool(content), "url_path": url_path}
    return add_action(copr, UPDATE_COMPS, "copr_chroot", project, storage=storage, **data)
