"""Creates results trees as copr-backend writes them, and inspects repositories."""

import hashlib
import os
import shutil
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import createrepo_c

from tests.support.clients import list_locations
from tests.support.specs import render_spec

DAY = 86_400
MARKER = ".rpmsmith-published"
COMPS = "<comps><group><id>tools</id><name>Nářadí</name></group></comps>".encode()


@cache
def build_rpms(name, version="1", days_old=0):
    """Return the content of the binary and the source RPM, by file name."""
    with tempfile.TemporaryDirectory() as top_dir:
        Path(top_dir, "a.spec").write_text(render_spec(name, version=version))
        macros = [
            f"-D_topdir {top_dir}",
            "-Duse_source_date_epoch_as_buildtime 1",
            "-D__os_install_post %{nil}",
        ]
        env = {**os.environ, "SOURCE_DATE_EPOCH": str(int(time.time() - days_old * DAY))}
        subprocess.run(
            ["rpmbuild", "-ba", *macros, f"{top_dir}/a.spec"], env=env, check=True, capture_output=True
        )
        return {path.name: path.read_bytes() for path in Path(top_dir).glob("*RPMS/**/*.rpm")}


def create_result_dir(chroot_dir, directory, version="1", days_old=0):
    """Create an unlisted result directory with unsigned RPMs, and return their hrefs."""
    build_id, name = directory.split("-", 1)
    files = {**build_rpms(name, version, days_old), "build.info": f"build_id={int(build_id)}".encode()}
    (chroot_dir / directory).mkdir(parents=True)
    for file, content in {**files, "backend.log.gz": b"log"}.items():
        (chroot_dir / directory / file).write_bytes(content)
        set_age(chroot_dir / directory / file, days_old)
    return sorted(f"{directory}/{file}" for file in files if file.endswith(".rpm"))


def write_repodata(chroot_dir, hrefs, devel=False):
    root = chroot_dir / "devel" if devel else chroot_dir
    shutil.rmtree(root / "repodata", ignore_errors=True)
    root.mkdir(parents=True, exist_ok=True)
    with createrepo_c.RepositoryWriter(str(root), num_packages=len(hrefs)) as writer:
        for href in hrefs:
            writer.add_pkg(createrepo_c.package_from_rpm(str(chroot_dir / href), location_href=href))


def publish_builds(chroot_dir, *directories):
    write_repodata(
        chroot_dir, [href for directory in directories for href in create_result_dir(chroot_dir, directory)]
    )
    return chroot_dir


def set_age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def list_published_directories(repo_dir):
    return sorted({href.removeprefix("../").partition("/")[0] for href in list_locations(repo_dir)})


def list_record_types(repo_dir):
    return {record.type for record in createrepo_c.Repomd(str(repo_dir / "repodata/repomd.xml")).records}


def take_snapshot(directory):
    """Map each path below `directory` to the file's SHA-256, or to False if it is not a file."""
    return {
        str(path.relative_to(directory)): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.rglob("*")
    }


def find_repo_file(repo_dir):
    (path,) = repo_dir.glob("rpmsmith:*.repo")
    return path
