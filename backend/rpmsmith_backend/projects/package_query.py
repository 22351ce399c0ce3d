"""Pages through the stored package lists of a project directory."""

from urllib.parse import quote, unquote

from sqlalchemy import exists, select, tuple_
from sqlalchemy.orm import Session, aliased

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.projects.package_lists import RPM_COLUMNS
from rpmsmith_backend.projects.published_repodata import Rpm
from rpmsmith_backend.projects.repository_messages import describe_package
from rpmsmith_backend.responses import PackagePage, ProjectPackage
from rpmsmith_backend.store.search import match_substring
from rpmsmith_backend.store.tables import ListedPackage, PackageListRow

ORDER = (ListedPackage.name, ListedPackage.arch, ListedPackage.version_key, ListedPackage.href)


def list_packages(
    session: Session,
    lists: list[PackageListRow],
    *,
    name: str | None,
    search: str,
    latest: bool,
    after: str | None,
    limit: int,
) -> PackagePage:
    """`lists` are of different chroots. `after` is a chroot and the values of ORDER."""
    first_chroot, *position = _parse_cursor(after) if after else [""]
    query = select(ListedPackage.version_key, *RPM_COLUMNS).order_by(*ORDER)
    if name is not None:
        query = query.where(ListedPackage.name == name)
    if search:
        query = query.where(match_substring(ListedPackage.name, search))
    if latest:
        other = aliased(ListedPackage)
        has_successor = exists().where(
            other.list_id == ListedPackage.list_id,
            other.name == ListedPackage.name,
            other.arch == ListedPackage.arch,
            tuple_(other.version_key, other.href) > tuple_(ListedPackage.version_key, ListedPackage.href),
        )
        query = query.where(~has_successor)
    packages: list[ProjectPackage] = []
    cursor: tuple[str, ...] = ()
    for row in sorted((row for row in lists if row.chroot >= first_chroot), key=lambda row: row.chroot):
        page = query.where(ListedPackage.list_id == row.id).limit(limit + 1 - len(packages))
        if row.chroot == first_chroot:
            page = page.where(tuple_(*ORDER) > tuple(position))
        for version_key, *values in session.connection().execute(page).all():
            if len(packages) == limit:
                return PackagePage(packages=packages, next_after="/".join(quote(each, "") for each in cursor))
            rpm = Rpm(*values)
            packages.append(
                {"chroot": row.chroot, "devel": row.devel, **describe_package(row.chroot_url, rpm)}
            )
            cursor = (row.chroot, rpm.name, rpm.arch, version_key, rpm.href)
    return PackagePage(packages=packages, next_after=None)


def _parse_cursor(text: str) -> list[str]:
    values = [unquote(each) for each in text.split("/")]
    if len(values) != 1 + len(ORDER) or "\0" in "".join(values):
        raise BadRequest("after: should be the next_after of a page")
    return values
