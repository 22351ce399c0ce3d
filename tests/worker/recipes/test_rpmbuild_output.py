from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_worker.recipes import rpmbuild_output
from rpmsmith_worker.recipes.rpmbuild_output import extract_error_lines, read_output

RUN = """\
Executing(%mkbuilddir): /bin/bash -e /var/tmp/rpm-tmp.0
Executing(%prep): /bin/bash -e /var/tmp/rpm-tmp.1
+ echo 'Wrote: /fake.rpm'
Executing(%install): /bin/bash -e /var/tmp/rpm-tmp.2
Processing files: gpu{n}-10.1.0~20260830-33282306313.x86_64
warning: Missing build-id in /top/{n}/BUILDROOT/gpu{n}-10.1.0~20260830-33282306313.x86_64/opt/lib/a.so
warning: Missing build-id in /top/{n}/BUILD/gpu{n}-1-build/BUILDROOT/opt/lib/b.so
Wrote: /top/{n}/RPMS/x86_64/gpu{n}-10.1.0~20260830-33282306313.x86_64.rpm

RPM build warnings:
    Missing build-id in /top/{n}/BUILDROOT/gpu{n}-10.1.0~20260830-33282306313.x86_64/opt/lib/a.so
"""


def test_a_log_of_many_runs_gives_every_rpm_and_each_warning_once(tmp_path):
    (tmp_path / "log").write_text("".join(RUN.format(n=n) for n in range(31)))
    found = read_output(tmp_path / "log")
    assert len(found.written) == 31
    assert found.packaged == ["/top/30/RPMS/x86_64/gpu30-10.1.0~20260830-33282306313.x86_64.rpm"]
    assert found.warnings == ["Missing build-id in /opt/lib/a.so", "Missing build-id in /opt/lib/b.so"]
    assert found.phases == ["prep", "install", "files"]


def test_the_explanation_has_the_first_errors_and_the_last_lines(tmp_path):
    noise = [f"cc -Werror=format -c file{n}.c" for n in range(30)]
    lines = ["Executing(%build): sh", "+ umask 022", "a.c:1: error: oops", *noise, "error: Bad exit status"]
    (tmp_path / "log").write_text("\n".join([*lines, "", "RPM build errors:", "    Bad exit status", ""]))
    assert extract_error_lines(tmp_path / "log") == [
        "a.c:1: error: oops",
        "...",
        *noise[-11:],
        "error: Bad exit status",
    ]


def test_a_long_line_keeps_its_start_and_its_error(tmp_path):
    lines = ["a.c:1: error: " + "x" * 600, "b/" * 300 + "b.c:2: error: late", *["ok"] * 30]
    (tmp_path / "log").write_text("\n".join(lines))
    first, second, *_ = extract_error_lines(tmp_path / "log")
    assert (first, second) == (lines[0][:397] + "...", "b/" * 100 + " ... error: late")


pieces = st.sampled_from([line.encode() for line in RUN.splitlines(keepends=True)]) | st.binary(max_size=30)


@given(st.lists(pieces, max_size=40), st.integers(1, 200))
def test_any_log_reads_the_same_in_blocks_of_any_size(tmp_path, monkeypatch, pieces, block):
    (tmp_path / "log").write_bytes(b"".join(pieces))
    monkeypatch.setattr(rpmbuild_output, "BLOCK", 2**20)
    whole = read_output(tmp_path / "log")
    monkeypatch.setattr(rpmbuild_output, "BLOCK", block)
    assert read_output(tmp_path / "log") == whole
    assert not set("".join(whole.warnings + extract_error_lines(tmp_path / "log"))) & set("\0\x1b\r\n")


def test_a_program_that_find_debuginfo_lacks_is_a_warning(tmp_path):
    (log := tmp_path / "log").write_text("\n/usr/bin/find-debuginfo: line 610: cpio: command not found\n")
    (warning,) = read_output(log, 0).warnings
    assert "has no cpio" in warning
