"""Which packages go into which layer."""

import createrepo_c
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_buildroot import records
from rpmsmith_buildroot.errors import UnresolvableBaseError, UnresolvableError
from rpmsmith_osutil.fork_server import ForkServer
from tests.buildroot.plans import define_repository, list_installed, resolve
from tests.support.distribution import create_repository
from tests.support.distribution_repository import PackageSpec as Spec


@pytest.fixture(scope="module")
def distribution(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distribution")
    specs = [
        Spec("base", requires=["shell", "curl"]),
        Spec("shell", files={"/usr/bin/sh": ""}),
        Spec("curl", "1"),
        Spec("compiler", "11"),
        Spec("compiler", "12", requires=["libc-devel"], recommends=["docs"]),
        Spec("libc-devel", files={"/usr/include/a&b.h": "", "/usr/bin/getconf": ""}),
        Spec("needs-header", requires=["/usr/include/a&b.h"]),
        Spec("docs", supplements=["compiler"]),
        Spec("a-make-clone", provides=["make"]),
        Spec("make"),
        Spec("library", "1"),
        Spec("plugin", requires=["library"]),
        Spec("broken", requires=["absent >= 3"]),
    ]
    create_repository(directory, specs)
    return define_repository(directory)


@pytest.fixture
def create_untrusted(tmp_path):
    def create(*specs):
        create_repository(tmp_path / "untrusted", specs)
        return [define_repository(tmp_path / "untrusted")]

    return create


@pytest.mark.parametrize(
    ("requires", "expected"),
    [
        ([], []),
        (["compiler"], ["compiler-12", "libc-devel-1"]),
        (["compiler < 12"], ["compiler-11"]),
        (["compiler >= 11", "compiler <= 11"], ["compiler-11"]),
        (["make"], ["make-1"]),
        (["(absent or make)", "make"], ["make-1"]),
        (["(library if shell)", "(docs if absent)"], ["library-1"]),
        (["/usr/bin/getconf"], ["libc-devel-1"]),
        (["/usr/include/a&b.h"], ["libc-devel-1"]),
        (["needs-header"], ["libc-devel-1", "needs-header-1"]),
    ],
)
def test_only_required_packages_are_selected(session, distribution, requires, expected):
    plan = resolve(session, distribution, *requires)
    assert list_installed(plan.base) == ["base-1", "curl-1", "shell-1"]
    assert list_installed(plan.shared) == expected
    assert not any(plan.private)


def test_build_conflicts_select_another_provider(session, distribution):
    plan = resolve(session, distribution, "compiler", conflicts=("libc-devel",))
    assert list_installed(plan.shared) == ["compiler-11"]


def test_every_problem_is_explained(session, distribution):
    with pytest.raises(UnresolvableError) as raised:
        resolve(session, distribution, "broken", "compiler > 12", "/no/such/file", "(not valid", "make")
    assert sorted(raised.value.problems) == [
        "nothing provides (not valid needed by the spec",
        "nothing provides /no/such/file needed by the spec",
        "nothing provides absent >= 3 needed by broken-1-1.td1.noarch",
        "nothing provides compiler > 12 needed by the spec",
        "the spec requires broken, but none of the providers can be installed",
    ]


@pytest.mark.parametrize(
    ("name", "expected"), [("absent", "nothing provides absent"), ("@absent", "group @absent")]
)
def test_a_base_that_cannot_be_installed_is_not_the_specs_error(session, distribution, name, expected):
    with pytest.raises(UnresolvableBaseError, match=expected):
        resolve(session, distribution, base=(name,))


@pytest.mark.parametrize("kind", ["extra", "local"])
def test_untrusted_packages_and_their_dependents_are_private(session, distribution, create_untrusted, kind):
    untrusted = create_untrusted(Spec("library", "2", requires=["docs"]), Spec("shell", "2"), Spec("unused"))
    plan = resolve(session, distribution, "plugin", "compiler", **{kind: untrusted})
    assert list_installed(plan.base) == ["base-1", "curl-1", "shell-1"]
    assert list_installed(plan.shared) == ["compiler-12", "docs-1", "libc-devel-1"]
    assert list_installed(plan.private) == ["library-2", "plugin-1", "shell-2"]


def test_an_untrusted_package_wins_over_an_equal_version(session, distribution, create_untrusted):
    plan = resolve(session, distribution, "library", local=create_untrusted(Spec("library", "1")))
    assert (list_installed(plan.shared), list_installed(plan.private)) == ([], ["library-1"])


def test_an_older_version_does_not_replace_one_that_lacks_a_dependency(
    session, distribution, create_untrusted
):
    local = create_untrusted(
        Spec("library", "2", requires=["absent"]), Spec("make", "2", requires=["/usr/include/a&b.h"])
    )
    with pytest.raises(UnresolvableError, match=r"nothing provides absent needed by library-2"):
        resolve(session, distribution, "library", local=local)
    assert list_installed(resolve(session, distribution, "library < 2", local=local).shared) == ["library-1"]
    assert list_installed(resolve(session, distribution, "make", local=local).private) == ["make-2"]


def test_a_conflicting_base_package_is_erased(session, distribution, create_untrusted):
    untrusted = create_untrusted(Spec("curl-full", provides=["curl"], conflicts=["curl"]))
    plan = resolve(session, distribution, "curl-full", extra=untrusted)
    assert (list_installed(plan.private), plan.private.erase) == (["curl-full-1"], ["curl.noarch"])


def test_an_unrelated_project_package_does_not_run_the_solver(
    session, distribution, create_untrusted, monkeypatch
):
    expected = resolve(session, distribution, "compiler")
    monkeypatch.setattr(ForkServer, "run_function", None)
    local = create_untrusted(Spec("application", requires=["compiler", "shell"]))
    assert resolve(session, distribution, "compiler", local=local) == expected


def test_only_default_module_streams_are_visible(session, tmp_path):
    directory = tmp_path / "modular"
    versions = [("node", "16"), ("node", "22"), ("perl", "5.20"), ("perl", "5.30"), ("perl", "5.40")]
    create_repository(directory, [Spec("base"), *(Spec(*each) for each in versions)])
    documents = [
        {
            "document": "modulemd",
            "data": {
                "name": name,
                "stream": stream,
                "artifacts": {"rpms": [f"{name}-0:{stream}-1.td1.noarch"]},
            },
        }
        for name, stream in [("node", "22"), ("perl", "5.20"), ("perl", "5.30")]
    ]
    documents += [
        {"document": "modulemd-defaults", "data": {"module": "perl", "stream": "5.20"}},
        {"document": "modulemd-defaults", "data": {"module": "node"}},
    ]
    (directory / "repodata/modules.yaml").write_text(yaml.dump_all(documents).replace("'5.20'", "5.20", 1))
    repomd = createrepo_c.Repomd(str(directory / "repodata/repomd.xml"))
    record = createrepo_c.RepomdRecord("modules", str(directory / "repodata/modules.yaml"))
    record.fill(createrepo_c.SHA256)
    repomd.set_record(record)
    (directory / "repodata/repomd.xml").write_text(repomd.xml_dump())
    plan = resolve(session, define_repository(directory), "node", "perl")
    assert list_installed(plan.shared) == ["node-16", "perl-5.20"]


@given(
    st.lists(st.lists(st.sampled_from(["/a", "/a/b", "/b"]), unique=True), max_size=6), st.integers(1, 200)
)
def test_file_owners_do_not_depend_on_chunk_boundaries(file_lists, chunk_size):
    files = ("".join(f"<file>{path}</file>" for path in paths) for paths in file_lists)
    packages = (
        f'<package pkgid="{index}" name="p{index}">{each}</package>' for index, each in enumerate(files)
    )
    xml = "".join(packages).encode()
    chunks = (xml[offset : offset + chunk_size] for offset in range(0, len(xml), chunk_size))
    expected = [("/a", f"p{index}", str(index)) for index, paths in enumerate(file_lists) if "/a" in paths]
    assert records.find_file_owners(chunks, ["/a"]) == expected
