"""Signs a repository's units with another key. Each is downloaded, signed, and uploaded as a new unit."""

import tempfile
from functools import partial
from pathlib import Path

from rpmsmith_signer.signer import Key, Signer
from rpmsmith_signer.trusted_keys import TrustedKeys
from rpmsmith_worker.results.pulp import packages
from rpmsmith_worker.results.pulp.connection import PulpConnection
from rpmsmith_worker.results.pulp.packages import Unit
from rpmsmith_worker.results.pulp.references import Reference
from rpmsmith_worker.results.pulp.updates import References


class UnitResigner:
    def __init__(
        self, connection: PulpConnection, signer: Signer, key: Key, chroot: str, staging_dir: Path
    ) -> None:
        self._connection, self._signer, self._key = connection, signer, key
        self._chroot, self._staging_dir = chroot, staging_dir
        self._trusted = TrustedKeys(key.armored.encode())
        self._outcomes: dict[Unit, Unit | str] = {}  # the signed unit, or the signer's error
        self.rejections: dict[str, str] = {}  # by href

    def resign_units(self, references: References, base_path: str) -> References:
        """Return the references to the signed units, without those that the signer has rejected."""
        build_ids = {unit: each.build_id for each, unit in sorted(references.items(), key=lambda x: x[0])}
        pending = [item for item in build_ids.items() if item[0] not in self._outcomes]
        self._outcomes.update(self._connection.run_transfers(partial(self._resign_unit, base_path), pending))
        signed: References = {}
        for reference, unit in references.items():
            if isinstance(outcome := self._outcomes[unit], Unit):
                signed[Reference.create(reference.build_id, outcome)] = outcome
            else:
                self.rejections[f"{reference.build_id:08}/{reference.file_name}"] = outcome
        return signed

    def _resign_unit(self, base_path: str, item: tuple[Unit, int]) -> tuple[Unit, Unit | str]:
        client, (unit, build_id) = self._connection.client, item
        with tempfile.TemporaryDirectory(dir=self._staging_dir) as directory:
            rpm = packages.download_rpm(client, base_path, unit, Path(directory))
            if self._trusted.is_rpm_signed(rpm):
                return unit, unit
            for error in self._signer.sign_rpms(self._key, [rpm]).values():
                return unit, str(error).replace(directory, base_path)
            return unit, packages.upload_rpm(client, rpm, build_id, self._chroot)
