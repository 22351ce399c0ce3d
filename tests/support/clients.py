"""The client programs that verify what was published."""

import gzip
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import createrepo_c


def run_dnf(repo_file, root, *arguments, refresh=True):
    """Run dnf in `root` with only `repo_file`, whose settings check every signature."""
    root = Path(root)
    (root / "repos").mkdir(parents=True, exist_ok=True)
    (root / "repos/test.repo").write_text(Path(repo_file).read_text())
    # dnf5 ignores --refresh within one second.
    for repodata in root.glob("var/cache/libdnf5/*/repodata") if refresh else ():
        shutil.rmtree(repodata)
    as_root = [] if os.geteuid() == 0 else ["unshare", "--map-root-user"]
    options = [f"--installroot={root}", "--releasever=1", f"--setopt=reposdir={root}/repos"]
    options.append("--refresh" if refresh else "--setopt=*.metadata_expire=-1")
    strict_options = ["--setopt=skip_if_unavailable=0", "--noplugins"]
    result = subprocess.run(
        [*as_root, "dnf", "-y", *options, *strict_options, *arguments], capture_output=True, text=True
    )
    for keyring in root.glob("var/cache/dnf/*/pubring"):  # dnf leaves an agent running for each
        subprocess.run([*as_root, "gpgconf", "--homedir", keyring, "--kill", "all"])
    return result


def install_packages(repo_file, root, *packages):
    result = run_dnf(repo_file, root, "install", *packages)
    assert result.returncode == 0, result.stdout + result.stderr
    return Path(root)


def is_signed(pubkey, *rpms):
    with tempfile.TemporaryDirectory() as database:
        subprocess.run(["rpmkeys", "--dbpath", database, "--import", pubkey], check=True)
        output = subprocess.run(
            ["rpmkeys", "--dbpath", database, "-K", *rpms], capture_output=True, text=True
        ).stdout
    return len(rpms) > 0 and output.count("digests signatures OK") == len(rpms)


def list_locations(repo_dir):
    """Return the locations in the repodata, as createrepo_c's parser reads them."""
    if not (Path(repo_dir) / "repodata/repomd.xml").exists():
        return []
    return sorted(
        each.location_href for each in createrepo_c.RepositoryReader.from_path(str(repo_dir)).iter_packages()
    )


def read_log(task, name="backend.log"):
    path = Path(task["result_dir"], name)
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        data = gzip.decompress(Path(f"{path}.gz").read_bytes()) if Path(f"{path}.gz").exists() else b""
    return data.decode(errors="replace")
