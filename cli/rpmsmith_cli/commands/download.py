"""`download`."""

import sys
from argparse import Namespace
from collections.abc import Buffer, Iterable, Iterator
from pathlib import Path, PurePosixPath

from rpmsmith_backend.errors import Conflict, NotFound, RpmsmithError, Unavailable
from rpmsmith_backend.responses import TaskInfo
from rpmsmith_backend.states import FINAL, State
from rpmsmith_backend.system.tarstream import ForwardStream, InvalidArchiveError, iter_members
from rpmsmith_cli.arguments import select_tasks
from rpmsmith_cli.client import Client
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json, track_progress
from rpmsmith_cli.transport import CONNECTION_ERRORS
from rpmsmith_osutil.files import write_atomically


def download_results(options: Namespace) -> None:
    client = create_client(options)
    tasks = select_tasks(client.build(options.id), options.chroot)
    if any(task["state"] not in FINAL for task in tasks):
        raise Conflict(
            f"build {options.id} has not ended: `rpmsmith status --wait {options.id}` waits for it"
        )
    paths = []
    for task in tasks:
        chroot = task["chroot"]
        directory = Path(options.output, _check_name(chroot) if len(tasks) > 1 else "")
        if task["state"] != State.SUCCEEDED:
            print(
                f"Build {options.id} has no RPMs for {chroot}: its state is {task['state']}", file=sys.stderr
            )
        for path in _download_task(client, options, task, directory):
            paths.append(path)
            if not options.json:
                print(path, flush=True)
    if not paths:
        raise NotFound(f"build {options.id} has no files: it never started, or they were pruned")
    if options.json:
        print_json(list(map(str, paths)))


def _download_task(client: Client, options: Namespace, task: TaskInfo, directory: Path) -> Iterator[Path]:
    """Yield each finished path. The spec is never copied, since it would replace the user's own."""
    chroot = task["chroot"]
    files = client.list_result_files(options.id, chroot)
    try:
        if rpm_size := sum(file["size"] for file in files if file["name"].endswith(".rpm")):
            chunks = track_progress(client.read_rpm_archive(options.id, chroot), rpm_size, chroot)
            yield from list(_extract_rpms(chunks, directory))  # no path is printed beside the progress bar
        for file in files if options.logs or task["state"] != State.SUCCEEDED else ():
            if (name := file["name"].removesuffix(".gz")).endswith(".log"):
                path = directory / _check_name(name)
                _save_file(
                    track_progress(client.read_result_file(options.id, chroot, name), None, name), path
                )
                yield path
    except (*CONNECTION_ERRORS, InvalidArchiveError) as error:
        raise Unavailable(f"the download for {chroot} failed: {error}") from None


def _check_name(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or not name.isprintable() or any(part.startswith(".") for part in path.parts):
        raise RpmsmithError(f"the daemon sent the invalid file name {name!r}")
    return path


def _extract_rpms(chunks: Iterator[bytes], directory: Path) -> Iterator[Path]:
    stream = ForwardStream(lambda _: next(chunks, b""))

    def read_content(size: int) -> Iterator[memoryview]:
        while size:
            if not (data := stream.read_available(size)):
                raise InvalidArchiveError("it is truncated")
            size -= len(data)
            yield data

    for member in iter_members(stream):
        if member.isreg() and member.name.endswith(".rpm"):
            _save_file(read_content(member.size), path := directory / _check_name(member.name).name)
            yield path


def _save_file(chunks: Iterable[Buffer], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as output:
        output.writelines(chunks)
