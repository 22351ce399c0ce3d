"""Repodata for a large number of packages that do not exist, with a distribution's mix of dependencies."""

import hashlib
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import createrepo_c

from tests.support.distribution_packages import ARCH

WORDS = re.findall(r"[a-z]{3,}", " ".join(topics.values()))
NAME_PREFIXES = ("", "", "", "lib", "python3-", "perl-", "rust-", "golang-", "texlive-", "ghc-")
GLIBC_REQUIREMENTS = ("libc.so.6()(64bit)", "libm.so.6()(64bit)", "rtld(GNU_HASH)")


def write_generated_repodata(directory: Path, package_count: int) -> None:
    """Write zstd-compressed primary, filelists and other. The content is the same in every run."""
    generator = random.Random(0)
    names = [
        f"{generator.choice(NAME_PREFIXES)}{generator.choice(WORDS)}{index}" for index in range(package_count)
    ]
    with createrepo_c.RepositoryWriter(directory, package_count) as writer:
        for index in range(package_count):
            writer.add_pkg(_generate_package(generator, names, index))


def _generate_package(generator: random.Random, names: list[str], index: int) -> createrepo_c.Package:
    def generate_text(word_count: int) -> str:
        start = generator.randrange(len(WORDS) - word_count)
        return " ".join(WORDS[start : start + word_count])

    def choose_dependency() -> str:
        """An earlier package. Low indexes are the likeliest, as core libraries are in a distribution."""
        return names[int(index * generator.random() ** 3)]

    def generate_count(mean: int) -> int:
        return int(generator.expovariate(1 / mean))

    package, name = createrepo_c.Package(), names[index]
    package.name, package.arch, package.epoch = name, generator.choice((ARCH, "noarch")), "0"
    package.version = f"{generator.randrange(9)}.{generator.randrange(40)}.{generator.randrange(20)}"
    package.release = f"{generator.randrange(1, 20)}.td1"
    package.checksum_type, package.pkgId = "sha256", hashlib.sha256(name.encode()).hexdigest()
    package.summary, package.description = generate_text(7), generate_text(40)
    package.url, package.rpm_license, package.rpm_group = f"https://example.org/{name}", "MIT", "Unspecified"
    package.rpm_vendor = package.rpm_packager = "Test Distribution"
    package.rpm_buildhost = f"builder-{generator.randrange(40)}.example.org"
    package.time_build = package.time_file = 1_700_000_000 + generator.randrange(10**7)
    package.size_package = generator.randrange(10**4, 10**6)
    package.size_installed = package.size_archive = 3 * package.size_package
    file_stem = f"{name}-{package.version}-{package.release}"
    package.rpm_sourcerpm = f"{file_stem}.src.rpm"
    package.location_href = f"Packages/{name[0]}/{file_stem}.{package.arch}.rpm"

    modules = [f"module({name}/{word})" for word in generator.choices(WORDS, k=generate_count(5))]
    package.provides = [
        *((each, "EQ", "0", package.version, package.release, False) for each in (name, *modules)),
        *_create_unversioned([f"{name}.so.1()(64bit)"]),
    ]
    requirements = [
        *(GLIBC_REQUIREMENTS if package.arch == ARCH else ()),
        *(f"{choose_dependency()}.so.1()(64bit)" for _ in range(generate_count(5))),
        *(choose_dependency() for _ in range(generate_count(3))),
    ]
    if index % 10 == 0:
        requirements += ["/bin/sh", f"/usr/bin/{names[index // 50 * 5]}"]
    if index % 8 == 0:
        requirements.append("({0} >= 0 with {0} < 10)".format(choose_dependency()))
    package.requires = _create_unversioned(requirements)
    if index % 20 == 0:
        package.recommends = _create_unversioned([choose_dependency()])
        package.obsoletes = [(f"{name}-compat", "LT", "0", package.version, None, False)]

    file_names = [
        f"{word}.{generator.randrange(99)}" for word in generator.choices(WORDS, k=generate_count(40))
    ]
    package.files = [
        *([("", "/usr/bin/", name), ("", "/etc/", f"{name}.conf")] if index % 5 == 0 else []),
        ("dir", "/usr/share/", name),
        *(("", f"/usr/share/{name}/", file_name) for file_name in file_names),
    ]
    return package


def _create_unversioned(capabilities: list[str]) -> list[tuple]:
    return [(capability, None, None, None, None, False) for capability in dict.fromkeys(capabilities)]
