"""rpmkeys and gpg, which verify the signer's output. gpg also generates keys to import."""

import subprocess
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.signer.rpms import Rpm

PAYLOAD_DIGEST = 5092


def is_accepted_by_rpm(key, *paths):
    """Whether rpm, trusting only this key, finds a good signature on every file."""
    # By default rpm 6 refuses the weak digests of a package from before rpm 4.14.
    has_weak_digests = any(PAYLOAD_DIGEST not in Rpm.parse(Path(path).read_bytes()).header for path in paths)
    options = ["--define", "_pkgverify_flags 0"] if has_weak_digests else []
    with tempfile.TemporaryDirectory() as database:
        Path(database, "key").write_text(key.armored)
        subprocess.run(["rpmkeys", "--dbpath", database, "--import", f"{database}/key"], check=True)
        result = subprocess.run(
            ["rpmkeys", "--dbpath", database, *options, "-K", *paths], capture_output=True
        )
    return result.returncode == 0 and result.stdout.count(b"digests signatures OK\n") == len(paths)


@contextmanager
def open_gpg():
    with tempfile.TemporaryDirectory(dir="/tmp") as home_directory:

        def run_gpg(*arguments, data=b"", passphrase="", check=True):
            options = [
                "--homedir",
                home_directory,
                "--batch",
                "--pinentry-mode=loopback",
                "--passphrase",
                passphrase,
            ]
            return subprocess.run(["gpg", *options, *arguments], input=data, capture_output=True, check=check)

        Path(home_directory, "gpg-agent.conf").write_text("s2k-count 65536\n")
        try:
            yield run_gpg
        finally:
            subprocess.run(["gpgconf", "--homedir", home_directory, "--kill", "all"], check=True)


def is_accepted_by_gpg(key, data, signature):
    with open_gpg() as run_gpg, tempfile.NamedTemporaryFile() as signature_file:
        Path(signature_file.name).write_bytes(signature)
        run_gpg("--import", data=key.armored.encode())
        return (
            b"GOODSIG"
            in run_gpg("--status-fd=1", "--verify", signature_file.name, "-", data=data, check=False).stdout
        )


def format_future_time(**period):
    return f"{datetime.now(UTC) + timedelta(**period):%Y%m%dT%H%M%S}"


def generate_secret_key(
    user="Packager <packager@example.org>",
    algorithm="ed25519",
    expire="never",
    *,
    usage="sign",
    subkey=None,
    options=(),
    passphrase="",
):
    """Return an armoured secret key. Its creation date is in 2020, so it can be extended at once."""
    options = ["--faked-system-time=20200101T000000!", *options]
    with open_gpg() as run_gpg:
        result = run_gpg(
            *options,
            "--status-fd=1",
            "--quick-gen-key",
            user,
            algorithm,
            usage,
            expire,
            passphrase=passphrase,
        )
        if subkey:
            fingerprint = result.stdout.partition(b"KEY_CREATED P ")[2][:40].decode()
            run_gpg(*options, "--quick-add-key", fingerprint, algorithm, "sign", subkey)
        return run_gpg("--armor", "--export-secret-keys", passphrase=passphrase).stdout


def generate_key_with_subkeys(subkeys, *, usage="sign", export="--export-secret-keys", base=None):
    """Return a secret key and its fingerprints. Each of `subkeys` is an expiry, or "revoked".

    With `base`, the first subkey of that secret key is revoked, and `subkeys` are added to it.
    """
    with open_gpg() as run_gpg:

        def list_fingerprints():
            lines = run_gpg("--with-colons", "--list-keys").stdout.decode().splitlines()
            return [line.split(":")[9] for line in lines if line.startswith("fpr:")]

        def revoke_subkey(index):
            commands = f"key {index}\nrevkey\ny\n1\n\ny\nsave\n".encode()
            run_gpg("--command-fd=0", "--edit-key", primary, data=commands)

        run_gpg("--import", data=base or generate_secret_key(usage=usage))
        primary = list_fingerprints()[0]
        if base:
            revoke_subkey(1)
        for day, subkey in enumerate(subkeys, 10):
            expiry = "never" if subkey == "revoked" else subkey
            time_option = f"--faked-system-time=202001{day}T000000!"
            run_gpg(time_option, "--quick-add-key", primary, "ed25519", "sign", expiry)
            if subkey == "revoked":
                revoke_subkey(len(list_fingerprints()) - 1)
        return run_gpg("--armor", export).stdout, list_fingerprints()
