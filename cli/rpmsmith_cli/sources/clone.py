"""Clone a git URL, with the user's own credentials."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.display import print_notice
from rpmsmith_cli.sources.git import TIMEOUT, Checkout, create_git_environment, run_git
from rpmsmith_osutil.urls import describe_url


def clone_repository(url: str, ref: str | None, directory: Path) -> None:
    """Check out `ref`, or the default branch, in the empty `directory`, with all history and submodules."""
    print_notice(f"Cloning {describe_url(url)}")
    _run_transfer(url, "clone", "--quiet", "--no-checkout", "--origin=origin", "--", url, directory)
    commit = _resolve_commit(directory, [f"refs/remotes/origin/{ref}", ref] if ref else ["HEAD"])
    if not commit and ref:  # a clone has only branches and tags, and not refs/pull/7/head
        _run_transfer(url, "-C", directory, "fetch", "--quiet", "--", "origin", ref)
        commit = _resolve_commit(directory, ["FETCH_HEAD"])
    if not commit:
        raise BadRequest(f"{describe_url(url)} has no {ref or 'default branch: name one, as in URL#main'}")
    _run_transfer(url, "-C", directory, "checkout", "--quiet", "--detach", commit)  # Git LFS downloads here
    if Path(url, ".git").exists() and (remote_urls := Checkout(Path(url)).remote_urls):
        # Relative submodule URLs and the lookaside cache follow from the local checkout's own remote.
        run_git(directory, "remote", "set-url", "--", "origin", remote_urls[0])
    if (directory / ".gitmodules").exists():
        _run_transfer(url, "-C", directory, "submodule", "--quiet", "update", "--init", "--recursive")


def _resolve_commit(directory: Path, names: list[str]) -> str | None:
    for name in names:
        with suppress(BadRequest):
            return run_git(directory, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    return None


def _run_transfer(url: str, *arguments: str | Path) -> None:
    """Unlike `run_git`, stay in the foreground process group, where git and ssh can prompt for a password."""
    try:
        result = subprocess.run(
            ["git", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=create_git_environment(),
            timeout=TIMEOUT,
        )
    except FileNotFoundError:
        raise BadRequest(f"cannot clone {describe_url(url)}: git is not installed") from None
    except subprocess.TimeoutExpired:
        raise BadRequest(f"cannot clone {describe_url(url)} within {TIMEOUT} seconds") from None
    if result.returncode:
        message = result.stderr.decode(errors="replace").replace(url, describe_url(url))
        message = re.sub(r"[a-z]+://[^\s']+", lambda match: describe_url(match[0]), message)
        raise BadRequest(f"cannot clone {describe_url(url)}: {' '.join(message.split())[-1000:]}")
