"""The next state of a repository's package list, staged in the index under the repository's lock."""

import html
import logging
from collections.abc import Sequence
from contextlib import closing
from xml.etree.ElementTree import Element

from rpmsmith_createrepo import repodata_reader, rpm_reader, rpm_scanner
from rpmsmith_createrepo.change import Change, Settings
from rpmsmith_createrepo.chunks import KINDS
from rpmsmith_createrepo.errors import BadPackage, CorruptRepodataError
from rpmsmith_createrepo.index import Index, Layout
from rpmsmith_createrepo.package import Package, format_stamp, has_same_size_and_mtime
from rpmsmith_createrepo.repodata import Repodata
from rpmsmith_createrepo.repomd import Record, Repomd

_MARKED_TAG = "rpmsmith-marked"  # a tag in repomd.xml: every directory that it lists has a marker

log = logging.getLogger(__name__)


class UpdateTransaction:
    def __init__(self, settings: Settings, index: Index, *, trust_cache: bool) -> None:
        self.settings = settings
        self.index = index
        self.directory = settings.directory
        public, devel = Repodata(self.directory), Repodata(self.directory / "devel")
        self.repodata, self._sibling = (devel, public) if settings.devel else (public, devel)
        self.old_repomd = self.repodata.read_repomd()
        self.layout = index.read_layout()
        self.full = self.resign = False
        self.package_errors: list[BadPackage] = []
        self.removed_paths: set[str] = set()  # their markers are removed after the publish
        self.linked_names: set[str] = set()  # the top-level entries that devel needs a link to
        if not (trust_cache and self._is_cache_current()):
            self.layout = Layout()
            self._recover_index()
        if settings.marked_only and not _is_marked(self.old_repomd):
            rpm_scanner.add_markers(self.directory, index.get_stamps(), are_listed=True)
            self._mark_sibling()

    def identify_lists(self, repomd: Repomd) -> str:
        """Return a string that identifies the package list files and the format of their locations."""
        checksums = [record.checksum for record in _get_list_records(repomd)]
        # A cache from before the links existed must not match, so that every listed package gets its link.
        return " ".join([*checksums, self._location_prefix.decode(), *["linked"] * self.settings.devel])

    def get_tags(self) -> list[Element]:
        tags = [tag for tag in self.old_repomd.tags if tag.text != _MARKED_TAG]
        if self.settings.marked_only:
            tags.append(Element("repo"))
            tags[-1].text = _MARKED_TAG
        return tags

    def stage_change(self, change: Change) -> None:
        removed = {rpm_scanner.normalize_href(path) for path in change.remove}
        added = [
            path for path in map(rpm_scanner.normalize_href, change.add) if (self.directory / path).exists()
        ]
        with self.index.open_savepoint():
            for package in change.packages:
                self._put_described(package)
            if change.full:
                self._mark_sibling()
                self._reconcile_stamps(
                    self._scan_disk(), self.index.get_stamps(), removed | self.removed_paths
                )
            disk_stamps, cached_stamps = dict[str, str](), dict[str, str]()
            for path in added:  # one list for all paths, so that the child processes can share it
                disk_stamps |= self._scan_disk(path)
                cached_stamps |= self.index.get_stamps(path)
            self._reconcile_stamps(disk_stamps, cached_stamps, removed)
            for path in removed:
                self.index.remove_packages(path)
            if self.settings.marked_only:
                rpm_scanner.add_markers(self.directory, added)
        self.removed_paths -= {*added, *(package.href.partition("/")[0] for package in change.packages)}
        self.removed_paths |= removed
        self.full |= change.full
        self.resign |= change.resign or change.full

    def resolve_shadowing(self) -> None:
        while unshadowed_hrefs := self.index.resolve_shadowing():
            self._read_rpms(unshadowed_hrefs, strict=False)

    def _is_cache_current(self) -> bool:
        return self.layout.files == self.identify_lists(self.old_repomd) and all(
            self.repodata.get_path(record).exists() for record in _get_list_records(self.old_repomd)
        )

    def _recover_index(self) -> None:
        cached_stamps = self.index.get_stamps()
        self.index.clear()
        try:
            for package in repodata_reader.read_packages(self.directory, self.repodata, self.old_repomd):
                self._put_package(package)
            self.index.restore_shadowed(repodata_reader.read_shadowed(self.repodata, self.old_repomd))
        except CorruptRepodataError as error:
            if self.old_repomd.text:
                log.warning("%s; reading the RPMs again", error)
            self._rebuild_index(cached_stamps)

    def _rebuild_index(self, cached_stamps: dict[str, str]) -> None:
        """Index the RPMs on disk, except those that only the sibling repository (public or devel) lists."""
        self.index.clear()
        if self.settings.marked_only and not _is_marked(self.old_repomd):
            rpm_scanner.add_markers(
                self.directory, repodata_reader.read_hrefs(self.repodata), are_listed=True
            )
        disk_stamps = self._scan_disk()
        if not disk_stamps:
            return
        unchanged_hrefs = {
            href
            for href, stamp in disk_stamps.items()
            if has_same_size_and_mtime(stamp, cached_stamps.get(href, ""))
        }
        sibling_hrefs = (
            repodata_reader.read_hrefs(self._sibling)
            - unchanged_hrefs
            - repodata_reader.read_hrefs(self.repodata)
        )
        self._read_rpms(sorted(disk_stamps.keys() - sibling_hrefs), strict=False)

    def _mark_sibling(self) -> None:
        if (
            self.settings.marked_only
            and (repomd := self._sibling.read_repomd()).text
            and not _is_marked(repomd)
        ):
            rpm_scanner.add_markers(
                self.directory, repodata_reader.read_hrefs(self._sibling), are_listed=True
            )

    def _scan_disk(self, path: str = "") -> dict[str, str]:
        scan = rpm_scanner.scan_published_rpms if self.settings.marked_only else rpm_scanner.scan_rpms
        return scan(self.directory, path)

    def _reconcile_stamps(
        self, disk_stamps: dict[str, str], cached_stamps: dict[str, str], removed: set[str]
    ) -> None:
        for href in cached_stamps.keys() - disk_stamps.keys():
            self.index.remove_packages(href)
        changed = (href for href, stamp in disk_stamps.items() if cached_stamps.get(href) != stamp)
        self._read_rpms(
            sorted(href for href in changed if not rpm_scanner.is_below(href, removed)), strict=True
        )

    def _read_rpms(self, hrefs: Sequence[str], *, strict: bool) -> None:
        """Index `hrefs`. Without `strict`, an invalid file is omitted and does not fail the change."""
        with closing(rpm_reader.read_rpms(self.directory, hrefs, self.settings.describe_all)) as results:
            for result in results:
                if isinstance(result, Package):
                    self._put_package(result)
                elif strict:
                    raise result
                else:
                    self.package_errors.append(result)

    def _put_described(self, package: Package) -> None:
        if rpm_scanner.normalize_href(package.href) != package.href:
            raise BadPackage(
                f"cannot index {package.href}: write it as {rpm_scanner.normalize_href(package.href)}"
            )
        try:
            stamp = format_stamp((self.directory / package.href).stat())
        except FileNotFoundError:
            raise BadPackage(f"cannot index {package.href}: it is not in {self.directory}") from None
        if has_same_size_and_mtime(stamp, package.stamp):
            self._put_package(package._replace(stamp=stamp))
        else:
            self._read_rpms([package.href], strict=True)

    def _put_package(self, package: Package) -> None:
        if self.settings.devel:
            self.linked_names.add(package.href.partition("/")[0])
            primary = package.xml[0].replace(b'<location href="', self._location_prefix, 1)
            package = package._replace(xml=(primary, *package.xml[1:]))
        self.index.put_package(package)

    @property
    def _location_prefix(self) -> bytes:
        if not (self.settings.devel and (base := self.settings.baseurl)):
            return b'<location href="'
        return f'<location xml:base="{html.escape(base)}" href="'.encode()


def _get_list_records(repomd: Repomd) -> list[Record]:
    return [repomd.records[kind] for kind in (*KINDS, repodata_reader.SHADOWED) if kind in repomd.records]


def _is_marked(repomd: Repomd) -> bool:
    return any(tag.text == _MARKED_TAG for tag in repomd.tags)
