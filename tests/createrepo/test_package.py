import os
import pickle
import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpmsmith_createrepo.errors import BadPackage
from rpmsmith_createrepo.package import describe
from rpmsmith_createrepo.repository import Change
from tests.createrepo import reference_tools
from tests.signer import rpms

CHANGELOG = "%changelog\n" + "".join(
    f"* Mon Jan 01 2024 Zoë <z@example.com> - 1-{n}\n- fix #{n} & </package>\n" for n in range(12)
)


def test_xml_equals_createrepo_c(repo, rpmbuild, tmp_path):
    relations = "Requires: (a or b), c >= 1:2-3\nRecommends: d\nObsoletes: e < 2\nProvides: f"
    repo.copy_rpms("a b/é+~^", *rpmbuild("rich", preamble=relations, more=CHANGELOG, source=True))
    repo.copy_rpms("latin", *rpmbuild("latin", description="caf\udce9", files=(("/usr/bin/a & <b>", ""),)))
    repo.copy_rpms("large", *rpmbuild("large", content=random.Random(1).randbytes(300_000)))
    repo.open_repository().apply(Change(full=True))
    reference_tools.run_createrepo(repo.directory, "--general-compress-type=gz", "--outputdir", tmp_path)
    assert len(repo.list_hrefs()) == 4
    assert reference_tools.read_package_xml(repo.directory) == reference_tools.read_package_xml(tmp_path)


@pytest.mark.parametrize(
    ("tag", "code", "spec"),
    [
        ("description", "0xFFFF", {"description": "not a \uffff character"}),
        ("files", "0xFFFE", {"files": (("/usr/share/a\ufffeb", ""),)}),
        ("changelogs", "0xFFFF", {"more": "%changelog\n* Mon Jan 01 2024 A <a@example.com>\n- a \uffff"}),
    ],
)
def test_forbidden_character_is_rejected_with_its_tag(rpmbuild, tag, code, spec):
    (rpm,) = rpmbuild("odd", **spec)
    with pytest.raises(BadPackage, match=f"1-odd/odd.rpm: its {tag} tag .*{code}") as error:
        describe(rpm, "1-odd/odd.rpm")
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def test_control_character_is_replaced(rpmbuild):
    (rpm,) = rpmbuild("odd", description="an \x1b escape")
    assert (
        "an \ufffd escape"
        in reference_tools.ElementTree.fromstring(
            b'<all xmlns:rpm="rpm">' + describe(rpm, "odd.rpm").xml[0] + b"</all>"
        ).itertext()
    )


def test_truncated_format_6_package_is_rejected(tmp_path):
    """Its size is in the main header, and not in the signature header."""
    path = tmp_path / "v6.rpm"
    content = rpms.convert_rpm("v6", rpms.build_rpms(tmp_path)[0])
    path.write_bytes(content)
    assert describe(path, "v6.rpm").name == "hello"
    path.write_bytes(content[:-1])
    with pytest.raises(BadPackage, match=r"v6\.rpm: it is truncated"):
        describe(path, "v6.rpm")


def test_macro_files_of_the_host_are_not_parsed(sample_rpms, tmp_path):
    """The librpm in createrepo_c's wheel rejects the syntax of rpm 6's."""
    (tmp_path / "rpmrc").touch()
    (tmp_path / "macros").write_text("%unterminated %{lua:\n")
    code = (
        "import os, sys; from rpmsmith_createrepo.package import describe; "
        "describe(sys.argv[1], 'a.rpm'); os.system('echo $RPM_CONFIGDIR')"
    )
    result = reference_tools.run_program(sys.executable, "-c", code, sample_rpms[0], RPM_CONFIGDIR=tmp_path)
    assert (result.stdout, result.stderr) == (bytes(tmp_path) + b"\n", b"")


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda rpm: b"", "not an RPM"),
        (lambda rpm: b"<html>404</html>", "not an RPM"),
        (lambda rpm: rpm[:100], "truncated"),
        (lambda rpm: rpm[:5000], "truncated"),
        (lambda rpm: rpm[:-1], "truncated"),
        (lambda rpm: rpm[:96] + b"oops" + rpm[100:], "corrupt"),
        (lambda rpm: rpm[:104] + b"\x7f" + rpm[105:], "larger than 64 MiB"),
    ],
)
def test_corrupt_file_is_rejected_by_name(sample_rpms, tmp_path, corrupt, reason):
    (tmp_path / "x.rpm").write_bytes(corrupt(sample_rpms[0].read_bytes()))
    with pytest.raises(BadPackage, match=f"directory/x.rpm: .*{reason}"):
        describe(tmp_path / "x.rpm", "directory/x.rpm")


def test_special_file_or_invalid_name_is_rejected(sample_rpms, tmp_path):
    os.mkfifo(tmp_path / "pipe.rpm")
    for path, href, reason in [
        (tmp_path / "pipe.rpm", "a.rpm", "not a regular file"),
        (tmp_path / "absent.rpm", "a.rpm", "No such file"),
        (tmp_path, "a.rpm", "not a regular file"),
        (sample_rpms[0], "caf\udce9.rpm", "not UTF-8"),
        (sample_rpms[0], "a\x1b.rpm", r"a\\x1b.rpm.*location_href"),
    ]:
        with pytest.raises(BadPackage, match=reason):
            describe(path, href)


def test_value_too_long_for_dnf_is_rejected(rpmbuild):
    (rpm,) = rpmbuild("long", description="\n".join(["<" * 1000] * 2200))
    with pytest.raises(BadPackage, match="longer than 8 MiB"):
        describe(rpm, "long.rpm")


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(text=st.binary(min_size=8, max_size=8) | st.text(max_size=2).map(lambda t: t.encode().ljust(8)))
def test_any_header_text_gives_valid_xml_or_an_error(rpmbuild, text):
    (rpm,) = rpmbuild("any", preamble="Provides: aTEMPLATEz\nURL: TEMPLATE", description="TEMPLATE")
    assert describe(rpm, "any.rpm").name == "any"
    changed = rpm.parent / "changed"
    changed.write_bytes(rpm.read_bytes().replace(b"TEMPLATE", text.replace(b"\0", b" ")))
    try:
        package = describe(changed, "any.rpm")
    except BadPackage as error:
        assert "any.rpm" in str(error)
    else:
        root = reference_tools.ElementTree.fromstring(
            b'<all xmlns:rpm="rpm">' + b"".join(package.xml) + b"</all>"
        )
        assert len(root) == 3
