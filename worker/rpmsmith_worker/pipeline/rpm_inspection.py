"""The checks of a task's RPMs. They start after the download, while the files are being synced."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rpmsmith_backend.states import Stage
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.tasks.stages import list_stages
from rpmsmith_worker.results.file_conflicts import check_file_conflicts
from rpmsmith_worker.results.rpm_checks import RpmInfo, inspect_rpm
from rpmsmith_worker.results.rpm_parser_pool import RpmParserPool


def has_checked_rpms(task: Task) -> bool:
    return bool(task.record.get("scratch")) or Stage.SIGN in list_stages(task)


class RpmInspection:
    def __init__(self, rpm_parsers: RpmParserPool) -> None:
        self._rpm_parsers = rpm_parsers
        self._started: dict[tuple[Path, ...], Future[list[RpmInfo]]] = {}

    def start(self, directory: Path) -> None:
        """The RPMs of `directory` must not change until `get_result`, unless this is called again."""
        rpms, executor = sorted(directory.glob("*.rpm")), ThreadPoolExecutor(1, "rpm-inspection")
        self._started = {tuple(rpms): executor.submit(self._inspect_rpms, rpms)}
        executor.shutdown(wait=False)

    def get_result(self, rpms: list[Path]) -> list[RpmInfo]:
        """Raise BadRpm if one of `rpms` is corrupt or cannot be installed."""
        future = self._started.pop(tuple(rpms), None)
        return future.result() if future else self._inspect_rpms(rpms)

    def _inspect_rpms(self, rpms: list[Path]) -> list[RpmInfo]:
        infos = self._rpm_parsers.map(inspect_rpm, [(rpm,) for rpm in rpms])
        binary_rpms = [
            rpm for rpm, info in zip(rpms, infos, strict=True) if info.has_files and info.nevra.arch != "src"
        ]
        if len(binary_rpms) > 1:
            self._rpm_parsers.map(check_file_conflicts, [tuple(binary_rpms)])
        return infos
