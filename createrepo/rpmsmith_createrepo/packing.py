"""Write the next primary, filelists and other files: the unchanged chunks, then new chunks.

The remaining packages of a changed chunk are repacked with the new packages. Therefore only the last chunk is
small, and the compression ratio does not degrade over many updates.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from rpmsmith_createrepo import chunks
from rpmsmith_createrepo.chunks import KINDS, Chunk, ChunkWriter
from rpmsmith_createrepo.index import Index
from rpmsmith_createrepo.repodata import Repodata
from rpmsmith_createrepo.repomd import Record

PackageXml = tuple[str, Sequence[bytes]]

_MAX_QUEUED = 16 * len(KINDS)  # segments that wait for compression


def write_package_lists(
    index: Index, repodata: Repodata, old_chunks: Sequence[Chunk], old_records: Mapping[str, Record]
) -> tuple[list[Record], list[Chunk]]:
    sources = [repodata.get_path(old_records[kind]) for kind in KINDS] if old_chunks else []
    reused_chunks = [chunk for chunk in old_chunks if chunk.is_full and chunk.id not in index.stale_chunks]
    reused_ids = {chunk.id for chunk in reused_chunks}
    repacked_chunks = [
        (chunk, index.list_chunk_members(chunk)) for chunk in old_chunks if chunk.id not in reused_ids
    ]
    unassigned_hrefs = index.list_unassigned()
    package_counts = {chunk.id: chunk.package_count for chunk in reused_chunks}
    total_count = (
        sum(package_counts.values())
        + sum(len(members) for _, members in repacked_chunks)
        + len(unassigned_hrefs)
    )

    def iterate_unpacked() -> Iterator[PackageXml]:
        for chunk, members in repacked_chunks:
            yield from _read_remaining_packages(sources, chunk, members)
        for href in unassigned_hrefs:
            yield href, index.get_xml(href)

    with ExitStack() as stack:
        paths = [repodata.create_temporary_path() for _ in KINDS]
        writers = [
            ChunkWriter(kind, stack.enter_context(path.open("xb")), total_count)
            for kind, path in zip(KINDS, paths, strict=True)
        ]
        # One per file preserves the order.
        executors = [stack.enter_context(ThreadPoolExecutor(1)) for _ in KINDS]
        futures: list[Future[None]] = [
            executors[n].submit(
                writers[n].copy_segments, source, [chunk.segments[n] for chunk in reused_chunks]
            )
            for n, source in enumerate(sources)
        ]
        first_id = max((chunk.id for chunk in old_chunks), default=0) + 1
        for chunk_id, group in enumerate(_group_into_chunks(iterate_unpacked()), first_id):
            futures += [
                executor.submit(writers[n].append_segment, [xml[n] for _, xml in group])
                for n, executor in enumerate(executors)
            ]
            index.assign_chunk(chunk_id, [href for href, _ in group])
            package_counts[chunk_id] = len(group)
            while len(futures) > _MAX_QUEUED:
                futures.pop(0).result()
        futures += [
            executor.submit(writer.finish) for executor, writer in zip(executors, writers, strict=True)
        ]
        for future in futures:
            future.result()

    records = [
        repodata.store_file(
            path, writer.kind, f"{writer.kind}.xml.gz", writer.sha256.hexdigest(), writer.open_size
        )
        for path, writer in zip(paths, writers, strict=True)
    ]
    segments = zip(*(writer.segments for writer in writers), strict=True)
    return records, [
        Chunk(*id_and_count, chunk_segments)
        for id_and_count, chunk_segments in zip(package_counts.items(), segments, strict=True)
    ]


def _read_remaining_packages(
    sources: Sequence[Path], chunk: Chunk, members: list[tuple[str, int]]
) -> Iterator[PackageXml]:
    xml = list(zip(*map(chunks.decompress_packages, sources, chunk.segments, strict=False), strict=True))
    return ((href, xml[position]) for href, position in members)


def _group_into_chunks(packages: Iterable[PackageXml]) -> Iterator[list[PackageXml]]:
    group: list[PackageXml] = []
    size = 0
    for package in packages:
        group.append(package)
        size += sum(map(len, package[1]))
        if size >= chunks.CHUNK_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
