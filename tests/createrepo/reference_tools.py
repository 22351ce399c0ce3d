"""Run other programs against a repository: createrepo_c, gpg, dnf and zypper."""

import hashlib
import os
import subprocess
import zlib
from pathlib import Path
from xml.etree import ElementTree

import createrepo_c

PROGRAMS = Path(createrepo_c.__file__).parent / "data/bin"
# Makes the caller root, and ends whatever the command leaves running, such as gpg-agent.
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]


def run_program(*command, check=True, stdin=None, **environment):
    result = subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "LANG": "C.UTF-8", **environment},
    )
    assert result.returncode == 0 or not check, (result.stdout + result.stderr).decode(errors="replace")
    return result


def run_createrepo(directory, *options):
    run_program(PROGRAMS / "createrepo_c", directory, *options)


def run_modifyrepo(directory, file, *options):
    run_program(PROGRAMS / "modifyrepo_c", *options, file, directory / "repodata")


def verify_records(directory, repomd=None):
    """Return the file of each record, after verifying its checksum and sizes."""
    files = {}
    for record in createrepo_c.Repomd(str(repomd or directory / "repodata/repomd.xml")).records:
        files[record.type] = directory / record.location_href
        content = files[record.type].read_bytes()
        assert hashlib.new(record.checksum_type, content).hexdigest() == record.checksum
        assert len(content) == record.size
        if record.location_href.endswith(".gz") and record.size_open > 0:
            assert len(gunzip(content)) == record.size_open
    return files


def gunzip(content):
    """Decompress `content`, which must be exactly one gzip member."""
    decoder = zlib.decompressobj(31)
    text = decoder.decompress(content)
    assert decoder.eof and not decoder.unused_data
    return text


def read_package_xml(directory):
    """Return each href's XML from primary, filelists and other."""
    files = verify_records(directory)
    columns = []
    for kind in "primary", "filelists", "other":
        root = ElementTree.fromstring(gunzip(files[kind].read_bytes()))
        assert int(root.get("packages")) == len(root)
        columns.append([ElementTree.tostring(package).strip() for package in root])
    hrefs = [package.location_href for package in parse_packages(directory)]
    assert len(set(hrefs)) == len(hrefs)
    return dict(zip(hrefs, zip(*columns, strict=True), strict=True))


def parse_packages(directory):
    return list(createrepo_c.RepositoryReader.from_path(directory).iter_packages())


def list_hrefs(directory):
    return sorted(read_package_xml(directory))


def assert_checksums_match_the_files(directory):
    for package in parse_packages(directory):
        assert package.pkgId == hashlib.sha256((directory / package.location_href).read_bytes()).hexdigest()


class GpgKey:
    def __init__(self, home_directory):
        self.home_directory = home_directory
        self.public = home_directory / "public.asc"
        self._run_gpg("--passphrase=", "--quick-generate-key", "Test <test@example.com>", "rsa2048", "sign")
        self.public.write_bytes(self._run_gpg("--armor", "--export"))

    def sign(self, text):
        return self._run_gpg("--armor", "--detach-sign", stdin=text)

    def sign_rpm(self, path):
        defines = "--define=_gpg_name test@example.com", "--define=__gpg /usr/bin/gpg"
        run_program(
            *UNSHARE_COMMAND,
            "rpmsign",
            "--resign",
            *defines,
            path,
            GNUPGHOME=self.home_directory,
            HOME=self.home_directory,
        )

    def _run_gpg(self, *arguments, stdin=None):
        return run_program(
            *UNSHARE_COMMAND, "gpg", "--batch", *arguments, stdin=stdin, GNUPGHOME=self.home_directory
        ).stdout


def _write_repo_file(path, url, key):
    checks = f"gpgcheck=1\nrepo_gpgcheck=1\ngpgkey={key.public.as_uri()}" if key else "gpgcheck=0"
    path.parent.mkdir(parents=True)
    path.write_text(f"[test]\nname=test\nbaseurl={url}\ntype=rpm-md\nskip_if_unavailable=0\n{checks}\n")


def run_dnf(root, url, *arguments, key=None, check=True):
    """Run dnf on a new system in `root` that knows only this repository."""
    _write_repo_file(root / "repos/test.repo", url, key)
    (root / "dnf.conf").write_text("[main]\nplugins=0\n")
    options = f"--config={root}/dnf.conf", f"--installroot={root}", "--releasever=1", "--assumeyes"
    reposdir = f"--setopt=reposdir={root}/repos"  # dnf5 would look for dnf.conf's below the installroot
    return run_program(*UNSHARE_COMMAND, "dnf", *options, reposdir, *arguments, check=check, HOME=root)


def run_zypper(root, url, *arguments, key):
    _write_repo_file(root / "etc/zypp/repos.d/test.repo", url, key)
    options = "--root", root, "--non-interactive", "--gpg-auto-import-keys"
    return run_program(*UNSHARE_COMMAND, "zypper", *options, *arguments, HOME=root)
