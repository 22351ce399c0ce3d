"""Several specs as one build."""

import json
import os
import re
import tarfile
from pathlib import Path

import pytest

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.validation import read_toml
from rpmsmith_cli.sources.manifest import Manifest
from rpmsmith_worker.builders import sandbox_process
from tests.support.clients import install_packages, list_locations, read_log
from tests.support.daemon import CHROOT, ROOT
from tests.support.fault_injection import configure_faulty_pool, inject_fault
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec


def write(directory, **specs):
    for name, text in specs.items():
        (directory / f"{name}.spec").write_text(text)
    return [directory / f"{name}.spec" for name in specs]


def list_states(task):
    return {variant["name"]: variant["state"] for variant in task["summary"]}


def test_the_example_installs_with_its_dotfiles_links_and_modes(daemon, project, tmp_path):
    build = daemon.run_json("build", "-p", project, ROOT / "examples/variants/compute.toml")
    task = daemon.assert_published_once(build["id"])
    assert (build["package"], build["version"]) == ("compute", "10.1.0~20260830-33282306313")
    assert [each["arch"] for each in task["packages"]] == 6 * [os.uname().machine]
    opt = install_packages(task["repo_file"], tmp_path, "compute") / "opt/compute"
    assert (opt / ".version").read_text() == "10.1.0\n"
    assert os.readlink(opt / "lib/libcompute.so.1") == "libcompute.so.1.0"
    assert os.access(opt / "bin/compute-info", os.X_OK)
    assert sorted(os.listdir(opt / "kernels")) == ["gfx1010.txt", "gfx1100.txt", "gfx1201.txt"]

    summary = {variant["name"]: variant for variant in task["summary"]}
    rpm = f"compute10.1-gfx1103-10.1.0~20260830-33282306313.{os.uname().machine}.rpm"
    assert (summary["gfx1103"]["rpms"], summary["gfx1103"]["warnings"]) == ([rpm], [f"{rpm} has no files"])
    assert (summary["host"]["phases"], summary["host"]["warnings"]) == (["install", "files"], [])
    assert json.loads(Path(task["result_dir"], "summary.json").read_text()) == {"variants": task["summary"]}
    assert f"{rpm} has no files" in daemon.run_cli("status", build["id"]).stdout

    ((upload,),) = daemon.execute_sql(f"SELECT upload FROM builds WHERE id = {build['id']}")
    with tarfile.open(daemon.state / f"uploads/{upload}.tar") as archive:
        assert sum(name.endswith("/.version") for name in archive.getnames()) == 1


def test_variants_run_in_parallel_each_with_its_own_state_and_log(daemon, project, tmp_path):
    output_script = "set +x; for n in 1 2 3; do echo %{name} says $n; sleep 0.1; done"
    files = write(
        tmp_path,
        slow=render_spec("slow", build=f"{output_script}; {GATED}"),
        quick=render_spec("quick", build=output_script),
    )
    build = daemon.run_json("build", "-p", project, "--nowait", *files)["id"]
    wait_until(lambda: list_states(daemon.get_task(build)) == {"slow": "running", "quick": "succeeded"})
    daemon.open_gate()
    task = daemon.assert_published_once(build)
    for name in ("slow", "quick"):
        own = Path(task["result_dir"], "variants", name, "build.log").read_text()
        assert f"{name} says 1\n{name} says 2\n{name} says 3\n" in own
        pieces = re.findall(
            rf"(?s)==> output of variant {name}\n(.*?)\n(?===> )", read_log(task, "builder-live.log")
        )
        assert "".join(pieces) == own


def test_a_finished_variant_frees_its_build_tree(daemon, project, tmp_path):
    observations = render_spec("slow", build=f"{GATED}; echo trees: $(ls %{{_topdir}}/..)")
    files = write(tmp_path, slow=observations, quick=render_spec("quick"))
    build = daemon.run_json("build", "-p", project, "--nowait", *files)["id"]
    wait_until(lambda: list_states(daemon.get_task(build)).get("quick") == "succeeded")
    daemon.open_gate()
    assert "\ntrees: slow\n" in read_log(daemon.assert_published_once(build), "builder-live.log")


def test_a_variant_that_hangs_has_its_output_in_the_log(daemon, project, tmp_path):
    files = write(tmp_path, good=render_spec("good"), hung=render_spec("hung", build=GATED))
    build = daemon.run_json("build", "-p", project, "--nowait", *files)["id"]
    daemon.wait_for_gate(build)
    assert "\nat the gate\n" in read_log(daemon.run_json("cancel", build)["tasks"][0], "builder-live.log")


def test_a_source_that_variants_share_is_sent_once_and_a_linked_spec_is_found(daemon, project, tmp_path):
    first, second = write(
        tmp_path, a=render_spec("a", tags="Source: big"), b=render_spec("b", tags="Source: big")
    )
    (tmp_path / "big").write_bytes(bytes(10**6))
    (tmp_path / "link.spec").hardlink_to(first)
    build = daemon.run_json("build", first, "-p", project, second)["id"]
    ((upload,),) = daemon.execute_sql(f"SELECT upload FROM builds WHERE id = {build}")
    assert (daemon.state / f"uploads/{upload}.tar").stat().st_size < 1.1 * 10**6
    daemon.run_cli("build", "-p", project, "--sources", tmp_path, tmp_path / "link.spec")


def test_one_failed_variant_publishes_nothing(daemon, project, tmp_path):
    files = write(tmp_path, good=render_spec("good"), bad=render_spec("bad", build="echo it broke; false"))
    build = daemon.run_json("build", "-p", project, *files, status=1)["id"]
    task = daemon.assert_nothing_published(build, "build_failed")
    assert task["reason"]["message"].startswith("Variant bad failed in %build:")
    assert list_states(task) == {"good": "succeeded", "bad": "failed"}
    assert task["summary"][1]["failed_in"] == "build"
    assert "it broke" in task["summary"][1]["explanation"]


def test_two_variants_that_write_one_rpm_are_both_named(daemon, project, tmp_path):
    build = daemon.run_json(
        "build", "-p", project, *write(tmp_path, one=render_spec(), two=render_spec()), status=1
    )["id"]
    message = daemon.assert_nothing_published(build, "duplicate_package")["reason"]["message"]
    assert message == "Variants one and two both wrote hello-1-1.noarch.rpm"


def test_variants_may_share_a_source_rpm_and_one_may_be_for_another_architecture(daemon, project, tmp_path):
    only_part = (
        render_spec().split("%install")[0]
        + "%package %part\nSummary: x\n%description %part\nx\n%files %part\n"
    )
    write(tmp_path, part=only_part, alien=render_spec("alien", tags="ExclusiveArch: s390"))
    manifest = '\ufeff[[variants]]\nspec = "alien.spec"\n'
    manifest += "".join(f'[[variants]]\nspec = "part.spec"\ndefines.part = "{part}"\n' for part in "ab")
    (tmp_path / "m.toml").write_bytes(manifest.replace("\n", "\r\n").encode())
    task = daemon.assert_published_once(
        daemon.run_json("build", "-p", project, "--name", "parts", tmp_path / "m.toml")["id"]
    )
    assert list_states(task) == {"alien": "skipped", "part": "succeeded", "part-2": "succeeded"}
    assert [each["name"] for each in task["packages"]] == ["hello", "hello-a", "hello-b"]


@pytest.mark.parametrize(
    ("variants", "fault"),
    [
        ("[]", "variants: list at least one"),
        ('[{ spec = "a.spec", inputs = [{ path = "x" }] }]', "variants[0].inputs[0]: set `macro`"),
    ],
)
def test_a_manifest_error_is_reported_once_with_the_manifests_keys(tmp_path, variants, fault):
    (path := tmp_path / "m.toml").write_text(f"variants = {variants}")
    with pytest.raises(BadRequest) as error_output:
        read_toml(path, Manifest)
    (line,) = str(error_output.value).splitlines()
    assert line.startswith(f"{path}: {fault}")


def test_a_manifest_beside_a_spec_names_the_build_and_must_agree_on_source_rpms(daemon, project, tmp_path):
    first, _ = write(tmp_path, a=render_spec("a"), b=render_spec("b"))
    (manifest := tmp_path / "m.toml").write_text(
        'name = "kit"\nbinary_only = true\nvariants = [{spec = "b.spec"}]'
    )
    assert "add --binary-only" in daemon.run_cli("build", "-p", project, first, manifest, status=2).stderr
    assert daemon.run_json("build", "-p", project, "--binary-only", first, manifest)["package"] == "kit"


def test_an_input_cannot_cover_the_sandbox_s_own_directories(daemon, project, tmp_path):
    build = daemon.run_json(
        "build", "-p", project, f"--input=/usr/x={tmp_path}", *write(tmp_path, a=render_spec()), status=1
    )
    assert "/usr/x" in daemon.assert_nothing_published(build["id"], "unsupported")["reason"]["message"]


@pytest.mark.slow
def test_clients_see_none_or_all_of_31_variants(create_daemon, tmp_path):
    daemon = create_daemon(pools=[configure_faulty_pool()]).start()
    files = write(tmp_path, **{f"v{number}": render_spec(f"v{number}") for number in range(31)})
    hang = inject_fault(daemon, "hang after createrepo")
    build = daemon.run_json("build", "-p", "acme/tools", "--binary-only", "--nowait", *files)["id"]
    wait_until(lambda: hang.read_text() == "hanging", timeout=120)
    task = daemon.get_task(build)
    daemon.kill()
    hang.unlink()
    for rpm in sorted(daemon.state.glob("staging/*/*.rpm"))[:15]:  # the states that the worker had stored
        rpm.rename(Path(task["result_dir"], rpm.name))
    daemon.run_cli("repo", task["repo_dir"])
    assert list_locations(task["repo_dir"]) == []
    assert len(daemon.start().assert_published_once(build)["packages"]) == 31


@pytest.mark.slow
def test_each_chroot_is_a_task_with_a_result_of_its_own(create_daemon):
    other = CHROOT.replace("-", "x-", 1)
    daemon = create_daemon(pools=[configure_faulty_pool(chroots=[CHROOT, other])]).start()
    default_build = daemon.run_json("build", "-p", "a/b", ROOT / "examples/greeting/greeting.spec")
    assert [task["chroot"] for task in default_build["tasks"]] == [CHROOT]
    build = daemon.submit(render_spec(build=f"{GATED}; false"), chroots=[CHROOT, other])
    wait_until(
        lambda: all(
            "\nat the gate" in read_log(task, "builder-live.log")
            for task in daemon.client.build(build)["tasks"]
        )
    )
    (daemon.list_sandboxes()[0] / "box/tmp/gate").touch()
    wait_until(lambda: "failed" in [task["state"] for task in daemon.client.build(build)["tasks"]])
    tasks = daemon.run_json("cancel", build)["tasks"]
    assert sorted(task["state"] for task in tasks) == ["canceled", "failed"]
    ends = {event["body"]["chroot"]: event["body"]["status"] for event in daemon.list_copr_events(build)}
    (finished,) = (
        event["body"] for event in daemon.run_json("events", "--build", build) if "tasks" in event["body"]
    )
    assert finished["tasks"] == [{key: task[key] for key in ("chroot", "state", "reason")} for task in tasks]
    assert ends == {task["chroot"]: {"failed": 0, "canceled": 2}[task["state"]] for task in tasks}
    assert not any(map(sandbox_process.find_init_pid, daemon.state.glob("builders/sandbox-*")))
