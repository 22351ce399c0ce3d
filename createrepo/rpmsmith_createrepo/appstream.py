"""AppStream catalogues for software centres, made by appstream-builder."""

import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from rpmsmith_createrepo.repodata import Repodata
from rpmsmith_createrepo.repomd import Record

FILES = {"appstream": "appstream.xml.gz", "appstream-icons": "appstream-icons.tar.gz"}
TIMEOUT = 180

log = logging.getLogger(__name__)


def is_enabled(directory: Path) -> bool:
    return not (directory.parent / ".disable-appstream").exists() and bool(shutil.which("appstream-builder"))


def store(repodata: Repodata, hrefs: Collection[str], origin: str) -> list[Record]:
    """No records when the builder fails: one odd package must not stop a project from publishing."""
    import subprocess
    import tempfile

    if not hrefs:
        return []
    with tempfile.TemporaryDirectory(prefix="rpmsmith-appstream-") as name:
        work = Path(name).resolve()
        for number, href in enumerate(hrefs):
            copy = work / "packages" / str(number) / Path(href).name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(repodata.root / href, copy)
        command = [
            *_confined(Path(str(shutil.which("appstream-builder"))).resolve(), work),
            *(f"--{folder}-dir={work / folder}" for folder in ("temp", "cache", "packages", "output", "log")),
            *("--basename=appstream", "--include-failed", "--min-icon-size=48"),
            *("--veto-ignore=missing-parents", "--enable-hidpi", f"--origin={origin}"),
        ]
        try:
            subprocess.run(
                command, cwd=work, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT, check=True
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            output = (error.stderr or error.stdout or b"")[-500:].decode(errors="replace")
            log.warning("%s is published without AppStream data: %s %r", repodata.root, error, output)
            return []
        made = {kind: work / "output" / file for kind, file in FILES.items()}
        return [
            repodata.store(kind, path.name, path.read_bytes())
            for kind, path in made.items()
            if path.is_file() and path.resolve() == path
        ]


def _confined(program: Path, work: Path) -> list[str]:
    """It unpacks strangers' RPMs, so it sees the system's programs and its own folder, and no key."""
    system = ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/fonts", "/etc/ld.so.cache"]
    system += [str(program), str(program.parents[1] / "lib")]
    return [
        *(
            "bwrap",
            "--unshare-all",
            "--unshare-user",
            "--cap-drop",
            "ALL",
            "--die-with-parent",
            "--new-session",
        ),
        *("--clearenv", "--setenv", "PATH", "/usr/bin:/bin", "--dev", "/dev", "--tmpfs", "/tmp"),
        *(word for path in system for word in ("--ro-bind-try", path, path)),
        *("--bind", str(work), str(work), str(program)),
    ]
