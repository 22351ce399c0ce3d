"""Checks that signing works, and that each project's key is usable. They change no key."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.names import Project
from rpmsmith_cli.doctor.check import Check
from rpmsmith_signer.errors import SignerError
from rpmsmith_signer.keys import EXTEND_WITHIN, check_creation_time
from rpmsmith_worker.builders.health import (
    CheckError,
    require_programs,
)
from rpmsmith_worker.results.results_tree import ResultsTree

MAX_LISTED_PROBLEMS = 5


def list_checks(installation: Installation) -> Iterator[Check]:
    if installation.config.signing.backend == "obs-sign":
        yield Check(
            "signer", partial(_check_signing_host, installation), "check the signing host, and /etc/sign.conf"
        )
    else:
        yield Check(
            "signer",
            partial(_check_local_signer, installation),
            "install GnuPG 2.2.17 or later, and make /tmp writable",
        )
    yield Check("keys", partial(_check_keys, installation), "restore the key directory from a backup")


def _check_local_signer(installation: Installation) -> str:
    require_programs("gpg", "gpg-agent")
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=installation.cache) as state_dir:
        config = dataclasses.replace(installation.config, shared_dir=None, results_dir=None)
        with ResultsTree(Installation(Path(state_dir), config)) as tree:
            tree.signer.sign_detached(tree.get_key(Project("doctor", "trial")), b"test data")
    return f"{installation.config.signing.backend} generated a temporary key, and signed with it"


def _check_signing_host(installation: Installation) -> str:
    program = installation.config.signing.sign_command[0]
    if not shutil.which(program):
        raise CheckError(f"{program} is not installed", "install obs-signd, or correct signing.sign_command")
    with ResultsTree(installation) as tree:
        for key in tree.signer.keys():  # noqa: SIM118
            if not key.expired:
                tree.signer.sign_detached(key, b"test data")
                return f"the signing host signed with the key of {key.project}"
    return f"{program} is installed; there is no key yet to test the signing host with"


def _check_keys(installation: Installation) -> str:
    with ResultsTree(installation) as tree:
        keys = {key.project: key for key in tree.signer.keys()}  # noqa: SIM118
        problems = [f"the key of {name} has expired" for name, key in keys.items() if key.expired]
        remedies = ["rpmsmith key extend -p PROJECT"] if problems else []
        for name, key in keys.items():
            try:
                check_creation_time(name, key.armored, key.signing_subkey)
            except SignerError as error:
                problems.append(str(error))
                remedies.append(f"rpmsmith key rotate -p {name}")
        invalid_key_count = len(problems)
        for name, key in keys.items():
            try:
                if not key.expires_within(EXTEND_WITHIN):  # get_key would extend such a key
                    tree.get_key(Project.parse(name), create=False)
            except SignerError as error:
                problems.append(str(error))
    if installation.config.signing.backend != "obs-sign":  # whose keys are fetched when first needed
        published = {
            f"{path.parts[-3]}/{path.parts[-2]}" for path in installation.layout.find_all_pubkey_files()
        }
        without_secret = {name.partition(":")[0] for name in published} - keys.keys()
        problems += [f"{name} has published a key whose secret is missing" for name in sorted(without_secret)]
    if not problems:
        return f"{len(keys)} in all, and none is missing or expired"
    if len(problems) > invalid_key_count:
        remedies.append("restore the key directory from a backup, or `rpmsmith key import -p PROJECT FILE`")
    suffix = f"; and {len(problems) - MAX_LISTED_PROBLEMS} more" * (len(problems) > MAX_LISTED_PROBLEMS)
    raise CheckError(
        "; ".join(problems[:MAX_LISTED_PROBLEMS]) + suffix, "; ".join(remedies[-MAX_LISTED_PROBLEMS:])
    )
