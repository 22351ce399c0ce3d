"""One chroot's objects in Pulp, with copr-backend's names.

    OWNER/DIRNAME/CHROOT          the repository, and the public distribution
    OWNER/DIRNAME/CHROOT-devel    the devel distribution, which serves the repository's latest version
    OWNER/DIRNAME/CHROOT/pinned   a second repository, which copr-backend does not have

In devel mode the public distribution is pinned to a publication. A version cannot change, so a change to what
is pinned is a new version of the second repository, and releases no devel build.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from xml.etree import ElementTree

from rpmsmith_backend.projects.pulp_paths import DEVEL_SUFFIX
from rpmsmith_worker.results.pulp.client import MAX_POLL_INTERVAL, MIN_POLL_INTERVAL, PulpClient, PulpObject
from rpmsmith_worker.results.pulp.errors import PulpUnavailable

REPOSITORIES, DISTRIBUTIONS = "repositories/rpm/rpm/", "distributions/rpm/rpm/"
PUBLICATIONS = "publications/rpm/rpm/"
PINNED_SUFFIX = "/pinned"
SERVING_TIMEOUT = 10


@dataclass(frozen=True)
class ServedPublication:
    base_path: str
    publication: PulpObject

    def wait_until_served(self, client: PulpClient) -> None:
        """Wait for a cache between Pulp and its clients. `repomd.xml` has its creation time as revision."""
        created_at = int(datetime.fromisoformat(self.publication["pulp_created"]).timestamp())
        deadline, delay = time.monotonic() + SERVING_TIMEOUT, MIN_POLL_INTERVAL
        while (revision := fetch_revision(client, self.base_path)) is None or revision < created_at:
            if revision == 0 and self._is_empty(client):
                return
            if time.monotonic() > deadline:
                raise PulpUnavailable(f"its content URL does not serve the new metadata of {self.base_path}")
            time.sleep(delay := min(2 * delay, MAX_POLL_INTERVAL))

    def _is_empty(self, client: PulpClient) -> bool:
        version = client.get_object(self.publication["repository_version"], fields="content_summary")
        return not version["content_summary"]["present"]


class ChrootObjects:
    """The caller holds the chroot's lock for as long as it uses the instance."""

    def __init__(self, client: PulpClient, name: str) -> None:
        self._client, self.name, self.devel_name = client, name, name + DEVEL_SUFFIX
        self._load_repositories()
        hrefs = [repository["pulp_href"] for repository in self._repositories.values()]
        if hrefs and client.wait_for_earlier_tasks(hrefs):
            self._load_repositories()
        self._publications: dict[str, PulpObject] = {}  # by version or href

    @property
    def exists(self) -> bool:
        return self.name in self._repositories

    @property
    def latest_version(self) -> str:
        return str(self._repositories[self.name]["latest_version_href"])

    @property
    def pinned_version(self) -> str | None:
        publication = self._get_pinned_publication()
        return str(publication["repository_version"]) if publication else None

    def get_base_path(self, version: str) -> str:
        """Return the base path of a distribution that serves the latest or the pinned version."""
        return self.devel_name if self.pinned_version not in (None, version) else self.name

    def create(self, *, devel: bool) -> None:
        """Create what is missing. The first use of the devel distribution starts devel mode."""
        repository = self._ensure_repository(self.name)
        self._ensure_distribution(self.name, repository)
        if devel and not self._is_attached(self.devel_name):
            self.pin()
        if self.pinned_version or self.devel_name in self._distributions:
            self._ensure_distribution(self.devel_name, repository)

    def pin(self) -> None:
        """Keep the public distribution at the version that it serves."""
        if not self.pinned_version:
            self._update_distribution(self.name, self._ensure_publication(self.name))

    def release(self, *, unpin: bool) -> None:
        """Make the public distribution serve the latest version. With `unpin`, every later one too."""
        if self.pinned_version:
            self._update_distribution(self.name, None if unpin else self._ensure_publication(self.name))
        if repository := self._repositories.pop(self.name + PINNED_SUFFIX, None):
            self._client.run_task("DELETE", repository["pulp_href"], f"delete {repository['name']}")

    def modify_latest(self, added: Collection[str], removed: Collection[str]) -> None:
        if added or removed:
            self._modify(self.name, added, removed)

    def modify_pinned(self, added: Collection[str], removed: Collection[str]) -> None:
        if added or removed:
            self._ensure_repository(name := self.name + PINNED_SUFFIX)
            self._modify(name, added, removed, base_version=self.pinned_version)
            self._update_distribution(self.name, self._ensure_publication(name))

    def publish(self) -> list[ServedPublication]:
        """Publish the latest version unless it has a publication. Return what the distributions serve."""
        latest = self._ensure_publication(self.name)
        served = {self.name: self._get_pinned_publication() or latest, self.devel_name: latest}
        return [ServedPublication(name, served[name]) for name in self._distributions]

    @cached_property
    def _distributions(self) -> dict[str, PulpObject]:
        found = self._client.list_objects(DISTRIBUTIONS, name__in=f"{self.name},{self.devel_name}")
        return {distribution["name"]: distribution for distribution in found}

    def _load_repositories(self) -> None:
        query = {"name__in": f"{self.name},{self.name}{PINNED_SUFFIX}"}
        found = self._client.list_objects(REPOSITORIES, fields="name,pulp_href,latest_version_href", **query)
        self._repositories = {repository["name"]: repository for repository in found}

    def _is_attached(self, name: str) -> bool:
        """A distribution outlasts its repository, as when copr-backend deletes a chroot in devel mode."""
        distribution = self._distributions.get(name, {})
        return bool(distribution.get("repository") or distribution.get("publication"))

    def _get_pinned_publication(self) -> PulpObject | None:
        if not (href := self._distributions.get(self.name, {}).get("publication")):
            return None
        if href not in self._publications:
            self._publications[href] = self._client.get_object(href)
        return self._publications[href]

    def _ensure_repository(self, name: str) -> PulpObject:
        if name not in self._repositories:
            # With `autopublish`, a change and its publication are one task.
            body = {
                "name": name,
                "retain_repo_versions": 1,
                "retain_package_versions": 0,
                "autopublish": True,
            }
            self._repositories[name] = self._client.call("POST", REPOSITORIES, f"create {name}", json=body)
        return self._repositories[name]

    def _ensure_distribution(self, name: str, repository: PulpObject) -> None:
        if name not in self._distributions:
            body = {"name": name, "base_path": name, "repository": repository["pulp_href"]}
            if content_guard := self._client.config.content_guard:
                body["content_guard"] = content_guard
            (href,) = self._client.run_task("POST", DISTRIBUTIONS, f"distribute {name}", json=body)
            self._distributions[name] = {**body, "pulp_href": href}
        elif not self._is_attached(name):
            self._update_distribution(name, None)

    def _ensure_publication(self, name: str) -> PulpObject:
        version = self._repositories[name]["latest_version_href"]
        query = {"repository_version": version, "ordering": "-pulp_created", "limit": 1}
        if version not in self._publications:
            if publication := next(self._client.list_objects(PUBLICATIONS, **query), None):
                self._publications[version] = self._publications[publication["pulp_href"]] = publication
            else:
                body = {"repository": self._repositories[name]["pulp_href"]}
                href, *_ = self._client.run_task("POST", PUBLICATIONS, f"publish {name}", json=body)
                self._publications[version] = self._client.get_object(href)
        return self._publications[version]

    def _modify(self, name: str, added: Collection[str], removed: Collection[str], **options: object) -> None:
        body = {"add_content_units": sorted(added), "remove_content_units": sorted(removed), **options}
        href = self._repositories[name]["pulp_href"]
        for created in self._client.run_task("POST", f"{href}modify/", f"change {name}", json=body):
            if created.startswith(f"{href}versions/"):
                self._repositories[name]["latest_version_href"] = created

    def _update_distribution(self, name: str, publication: PulpObject | None) -> None:
        """Pin it to `publication`, or with None make it follow the repository."""
        distribution = self._distributions[name]
        body = {
            "publication": publication and publication["pulp_href"],
            "repository": None if publication else self._repositories[self.name]["pulp_href"],
        }
        if any(distribution.get(key) != body[key] for key in body):
            self._client.run_task("PATCH", distribution["pulp_href"], f"update {name}", json=body)
            distribution.update(body)


def fetch_revision(client: PulpClient, base_path: str) -> int | None:
    """Return the revision of the `repomd.xml` that clients get, or None if they get none."""
    with client.transport.open_content(f"{base_path}/repodata/repomd.xml") as response:
        try:
            return int(ElementTree.fromstring(response.content).findtext("{*}revision") or "")
        except ElementTree.ParseError, ValueError:
            return None


def delete_objects(client: PulpClient, name: str, *, is_prefix: bool) -> None:
    """Delete the objects of the chroot `name`, or of every chroot whose name starts with it."""
    for path, suffix in ((DISTRIBUTIONS, DEVEL_SUFFIX), (REPOSITORIES, PINNED_SUFFIX)):
        query = {"name__startswith": name} if is_prefix else {"name__in": f"{name},{name}{suffix}"}
        for found in list(client.list_objects(path, fields="name,pulp_href", **query)):
            client.run_task("DELETE", found["pulp_href"], f"delete {found['name']}")
