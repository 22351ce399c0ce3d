"""What a consumer of `rpmsmith.repository.changed` knows, and what the repositories really list."""

from collections import defaultdict

import createrepo_c

from rpmsmith_backend.message_schemas import RepositoryChangedV1
from rpmsmith_backend.tasks.outbox import REPOSITORY_CHANGED


def select_bodies(events, topic=REPOSITORY_CHANGED):
    return [event["body"] for event in events if event["topic"] == topic]


def replay_changes(bodies):
    """Return the checksum of each URL by project, chroot and devel. Fail unless each change is exact."""
    lists = defaultdict(dict)
    for body in bodies:
        RepositoryChangedV1(body=body).validate()
        packages = lists[body["project"], body["chroot"], body["devel"]]
        if body["reset"]:
            packages.clear()
        for rpm in () if body["reset"] else body["removed"]:
            assert packages.pop(rpm["url"]) == rpm["sha256"], body
        for rpm in body["added"]:
            assert rpm["url"] not in packages, body
            packages[rpm["url"]] = rpm["sha256"]
    return {repository: packages for repository, packages in lists.items() if packages}


def read_repositories(base_urls):
    """Return the same from the repodata, by createrepo_c's parser. `base_urls` maps each tree to its URL."""
    lists = defaultdict(dict)
    for root, base_url in base_urls.items():
        for repomd in (
            *root.glob("[!.]*/*/*/repodata/repomd.xml"),
            *root.glob("*/*/*/devel/repodata/repomd.xml"),
        ):
            owner, name, chroot, directory, *_ = repomd.relative_to(root).parts
            for rpm in createrepo_c.RepositoryReader.from_path(str(repomd.parents[1])).iter_packages():
                url = f"{base_url}/{owner}/{name}/{chroot}/{rpm.location_href.removeprefix('../')}"
                lists[f"{owner}/{name}", chroot, directory == "devel"][url] = rpm.pkgId
    return dict(lists)


def read_local_repositories(state_dir):
    """For an installation without `results_url`."""
    return read_repositories(
        {root: f"file://{root}" for root in (state_dir / "results", state_dir / "private")}
    )
