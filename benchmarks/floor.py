"""A build's necessary steps without a daemon: no HTTP, queue, SQL, detached job, log or provenance."""

import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.repodata import describe_rpms, get_rpm_parsers
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config, Limits
from rpmsmith_backend.store.database import Database
from rpmsmith_createrepo.repository import Change, Repository
from rpmsmith_osutil.files import remove_tree, sync_tree
from rpmsmith_signer.signer import open_signer
from rpmsmith_worker.builders.base import BuilderRequirements, CancellationToken, Lease, create_pool
from rpmsmith_worker.remote.ssh import SshConnection
from rpmsmith_worker.remote.transfer import download_directory, send_files
from rpmsmith_worker.results.rpm_checks import inspect_rpm
from tests.support.daemon import CHROOT

RPMBUILD_COMMAND = (
    'LANG=C.UTF-8 rpmbuild -ba --quiet --noclean --nodeps -D"_topdir $PWD" -D"_rpmdir $PWD/results" '
    '-D"_srcrpmdir $PWD/results" -D"_rpmfilename %%{NAME}.rpm" a.spec'
)


class MinimalPipeline:
    def __init__(self, directory: Path) -> None:
        self._installation = installation = Installation(directory, Config())
        self._pool = create_pool(installation.config.pools[0], Database(installation))
        self._signer = open_signer(installation.keys)
        self._key = self._signer.key("bench/floor", create=True)
        self._repository = Repository(
            directory / "repo",
            cache_dir=installation.cache,
            sign=partial(self._signer.sign_detached, self._key),
        )

    def close(self) -> None:
        self._signer.close()

    @contextmanager
    def open_sandbox(self) -> Iterator[SshConnection]:
        lease, cancellation = Lease(id=secrets.token_hex(8)), CancellationToken()
        get_rpm_parsers().start_parsers()
        try:
            self._pool.acquire(lease, BuilderRequirements(CHROOT, None, (), "owner", "sandbox"), cancellation)
            with self._pool.connect(lease, cancellation) as connection:
                yield connection
        finally:
            self._pool.release(lease)
            remove_tree(self._installation.builders / f"sandbox-{lease.id}")

    def build_rpms(self, connection: SshConnection, spec: str) -> list[Path]:
        send_files(connection, {"a.spec": spec}, then=RPMBUILD_COMMAND)
        result_dir = self._repository.directory / secrets.token_hex(8)
        download_directory(connection, "results", result_dir, Limits())
        return sorted(result_dir.iterdir())

    def publish_rpms(self, rpms: list[Path]) -> None:
        with ThreadPoolExecutor(1) as executor:
            sync = executor.submit(sync_tree, rpms[0].parent)
            get_rpm_parsers().map(inspect_rpm, [(rpm,) for rpm in rpms])
            sync.result()
        assert not self._signer.sign_rpms(self._key, rpms, check=False)
        self._repository.apply(Change(packages=describe_rpms(rpms)))
