"""Which packages of a repository can be installed."""

from html import escape
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpmsmith_buildroot.closure import ClosureProblem, find_uninstallable
from rpmsmith_buildroot.dependency_names import list_names, split_conjunction
from rpmsmith_buildroot.local_repository import LocalRepository
from rpmsmith_buildroot.needed_packages import find_needed
from rpmsmith_buildroot.pool_input import create_pool_input

FLAGS = {"=": "EQ", "<": "LT", ">": "GT", ">=": "GE", "<=": "LE"}


def render_entry(dependency):
    if dependency.startswith("(") or " " not in dependency:
        return f'<rpm:entry name="{escape(dependency)}"/>'
    name, operator, version = dependency.split()
    return f'<rpm:entry name="{name}" flags="{FLAGS[operator]}" epoch="0" ver="{version}"/>'


def render_package(name, version=1, arch="noarch", files=(), provides=(), **dependencies):
    checksum = f"{name}-{version}".encode().hex().zfill(64)
    sections = "".join(
        f"<rpm:{kind}>{''.join(map(render_entry, entries))}</rpm:{kind}>"
        for kind, entries in {**dependencies, "provides": provides}.items()
    )
    primary = (
        f'<package type="rpm"><name>{name}</name><arch>{arch}</arch>'
        f'<version epoch="0" ver="{version}" rel="1"/>'
        f'<checksum type="sha256" pkgid="YES">{checksum}</checksum><location href="{name}-{version}.rpm"/>'
        f"<format>{sections}</format></package>"
    )
    paths = "".join(f"<file>{path}</file>" for path in files)
    return primary.encode(), f'<package pkgid="{checksum}" name="{name}">{paths}</package>'.encode()


def create_problem(packages, others=(), arch="x86_64", **options):
    return ClosureProblem(
        LocalRepository.from_fragments(packages),
        [LocalRepository.from_fragments(others)],
        create_pool_input(arch, [], []),
        **options,
    )


def check_packages(*arguments, **options):
    report = find_uninstallable(create_problem(*arguments, **options))
    return {f"{each.name}-{each.evr.removesuffix('-1')}": each.problems for each in report.uninstallable}


@pytest.mark.parametrize(
    ("requirement", "is_reported"),
    [
        ("lib = 2", True),
        ("lib >= 1", False),
        ("gone", True),
        ("unknown >= 3", False),
        ("/bin/sh", False),
        ("libc.so.6()(64bit)", False),
        ("/opt/lib/data", False),
        ("/opt/other/data", False),
        ("(lib = 2 or unknown)", False),
        ("(lib = 2 or gone)", True),
        ("(lib = 2 if unknown)", False),
        ("(lib >= 2 with lib < 3)", True),
        ("(lib with unknown)", False),
        ("(unknown and (lib = 2 or gone) and lib)", True),
        ("(unknown(a) >= 1 and lib)", False),
    ],
)
def test_an_unknown_distribution_may_provide_any_other_name(requirement, is_reported):
    packages = [render_package("app", requires=[requirement]), render_package("lib", files=["/opt/lib/data"])]
    known_names = frozenset(("gone", "/bin/sh", "libc.so.6()(64bit)"))
    assert list(check_packages(packages, known_names=known_names)) == ["app-1"] * is_reported


def test_every_missing_dependency_is_named_with_the_chain_that_leads_to_it():
    packages = [render_package("app", requires=["lib"]), render_package("lib", requires=["a", "b > 1"])]
    problems = check_packages(packages, known_names=frozenset("ab"))
    assert problems["lib-1"] == [
        f"nothing provides {name} needed by lib-1-1.noarch" for name in ("a", "b > 1")
    ]
    assert (
        problems["app-1"][:2] == problems["lib-1"] and "app-1-1.noarch requires lib" in problems["app-1"][2]
    )


def test_only_binary_packages_of_a_compatible_architecture_can_be_installed():
    packages = [render_package(arch, arch=arch) for arch in ("x86_64", "i686", "aarch64")]
    packages.append(render_package("source", arch="src", requires=["x86_64 > 1"]))
    assert list(check_packages(packages)) == ["aarch64-1"]


def test_a_path_that_only_an_origin_has_is_missing():
    origins = [LocalRepository.from_fragments([render_package("lib", files=["/opt/lib/data"])])]
    assert list(check_packages([render_package("app", requires=["/opt/lib/data"])], origins=origins)) == [
        "app-1"
    ]


def test_a_replaced_package_is_not_available_and_its_dependents_are_reported():
    others = [
        render_package("lib", provides=["abi"]),
        render_package("app", requires=["abi"]),
        render_package("broken", requires=["lib > 1"]),
    ]
    assert list(check_packages([render_package("lib")], others, includes_regressions=True)) == ["app-1"]


NAMES = st.sampled_from("abcd")
DEPENDENCIES = st.lists(st.tuples(NAMES, st.sampled_from(("=", "<", ">=")), st.integers(1, 3)), max_size=2)
REPOSITORIES = st.dictionaries(
    st.tuples(NAMES, st.integers(1, 3)), st.tuples(DEPENDENCIES, DEPENDENCIES), min_size=1, max_size=8
)


def render_repository(repository):
    """`repository` maps each name and version to its requirements and its conflicts."""
    return [
        render_package(
            *key,
            requires=["{} {} {}".format(*each) for each in requires],
            conflicts=["{} {} {}".format(*each) for each in conflicts],
        )
        for key, (requires, conflicts) in repository.items()
    ]


def search_installable(repository):
    """Return the packages that are in any consistent subset."""

    def is_provided(dependency, packages):
        name, operator, limit = dependency
        versions = (version for each, version in packages if each == name)
        return any(
            {"=": each == limit, "<": each < limit, ">=": each >= limit}[operator] for each in versions
        )

    return {
        package
        for size in range(1, 5)
        for subset in combinations(repository, size)
        if len(dict(subset)) == size
        and all(is_provided(each, subset) for key in subset for each in repository[key][0])
        and not any(is_provided(each, {*subset} - {key}) for key in subset for each in repository[key][1])
        for package in subset
    }


@settings(max_examples=100)
@given(REPOSITORIES)
def test_the_result_is_that_of_an_exhaustive_search(repository):
    expected = {f"{name}-{version}" for name, version in repository.keys() - search_installable(repository)}
    assert set(check_packages(render_repository(repository), known_names=frozenset("abcd"))) == expected


def list_needed(packages, candidates, **options):
    report = find_needed(create_problem(packages, **options), {f"{name}.rpm" for name in candidates})
    return {href.removesuffix(".rpm") for href in report.needed_hrefs}


@settings(max_examples=150)
@given(REPOSITORIES)
def test_what_stays_after_removing_the_unneeded_old_versions_still_installs(repository):
    highest = dict(sorted(repository))
    old = {f"{name}-{version}" for name, version in repository if version < highest[name]}
    removed = old - list_needed(render_repository(repository), old, known_names=frozenset("abcd"))
    remaining = {key: value for key, value in repository.items() if "{}-{}".format(*key) not in removed}
    assert search_installable(remaining) == search_installable(repository) & remaining.keys()


@pytest.mark.parametrize(
    ("dependencies", "expected"),
    [
        ({"requires": ["lib"]}, set()),
        ({"recommends": ["lib = 1"]}, set()),
        ({"requires": ["lib = 1"]}, {"lib-1", "base-1"}),
        ({"requires": ["lib < 3"]}, {"lib-2"}),
        ({"requires": ["lib.so.1"]}, {"lib-1", "base-1"}),
        ({"requires": ["/opt/lib/2"]}, {"lib-2"}),
        ({"requires": ["lib > 1", "lib < 3"]}, {"lib-2"}),
        ({"requires": ["lib"], "conflicts": ["lib > 2"]}, {"lib-2"}),
        ({"requires": ["(lib = 2 or unknown)"]}, {"lib-2"}),
        ({"requires": ["(lib = 2 if unknown)"]}, {"lib-2"}),
        ({"requires": ["(lib = 2 and base)"]}, {"lib-2"}),
        ({"requires": ["lib = 2", "base = 9"]}, {"lib-2"}),
    ],
)
def test_only_the_needed_old_versions_stay(dependencies, expected):
    packages = [
        render_package("app", **dependencies),
        render_package("lib", 1, provides=["lib.so.1"], requires=["base = 1"]),
        *(render_package("lib", version, files=[f"/opt/lib/{version}"]) for version in (2, 3)),
        *(render_package("base", version) for version in (1, 2)),
    ]
    assert list_needed(packages, ("lib-1", "lib-2", "base-1")) == expected


def test_an_old_version_stays_if_the_new_one_cannot_be_installed():
    packages = [
        render_package("app", requires=["lib"]),
        render_package("lib"),
        render_package("lib", 2, requires=["gone"]),
    ]
    assert list_needed(packages, ["lib-1"], known_names=frozenset(["gone"])) == {"lib-1"}


OPERANDS = st.sampled_from(("a", "perl(A::B) >= 1:2-3", "lib.so.1()(64bit)", "/opt/a", "(b or c(d) < 2)"))


@settings(max_examples=30)
@given(st.lists(OPERANDS, min_size=1, max_size=4))
def test_a_conjunction_has_its_operands_and_their_names(operands):
    text = " and ".join(operands)
    assert split_conjunction(f"({text})") == operands
    assert split_conjunction(f"(x or ({text}))") == [f"(x or ({text}))"]
    expected = (["b", "c(d)"] if each.startswith("(") else each.split()[:1] for each in operands)
    assert list_names(f"({text} and x)") == [*(name for names in expected for name in names), "x"]
