"""Real virtual machines, from an image that `rpmsmith image` created."""

import os
import shutil
import socket
from pathlib import Path

import psutil
import pytest

from rpmsmith_worker.builders.vm import DISK, INITRD, KERNEL, Vm
from rpmsmith_worker.claims.cancellation import CancellationToken
from tests.support.clients import install_packages, is_signed, read_log
from tests.support.daemon import is_alive
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

pytestmark = pytest.mark.timeout(1800)  # the first test creates the image, and there may be no KVM
VM_TIMEOUT = 300


def list_vms(daemon):
    return [Vm(directory) for directory in daemon.state.glob("builders/vm-*")]


def wait_for_spare(daemon):
    return wait_until(lambda: [vm for vm in list_vms(daemon) if vm.is_warm and not vm.lease_id], VM_TIMEOUT)[
        0
    ]


def wait_for_gate(daemon, build_id, count=1):
    task = daemon.get_task(build_id)
    wait_until(lambda: read_log(task, "builder-live.log").count("\nat the gate\n") >= count, VM_TIMEOUT)
    return next(vm for vm in list_vms(daemon) if vm.lease_id and vm.is_running)


def open_gate(vm):
    with vm.connect("builder", CancellationToken(), 30) as connection:
        connection.run("touch /tmp/gate")


def list_vm_processes(daemon):
    candidates = psutil.process_iter(["cwd"])
    return [
        item
        for item in candidates
        if f"{daemon.state}/builders" in (item.info["cwd"] or "") and is_alive(item)
    ]


def test_each_build_gets_a_fresh_vm_and_the_first_is_booted_ahead(create_vm_daemon, image, tmp_path):
    daemon, modified_at = create_vm_daemon(), (image / DISK).stat().st_mtime_ns
    spare = wait_for_spare(daemon)
    build = "test $(id -un) = builder; test ! -e /var/tmp/seen; touch /var/tmp/seen"
    first = daemon.build(render_spec("first", build=build, content="$(uname -r)"))
    assert first["state"] == "succeeded", first["reason"]
    assert "booted ahead" in read_log(first)
    assert not spare.directory.exists()
    project = Path(first["repo_dir"]).parent
    assert is_signed(project / "pubkey.gpg", *Path(first["result_dir"]).glob("*.rpm"))
    root = install_packages(first["repo_file"], tmp_path / "root", "first")
    assert "cloud" in (root / "opt/first/content").read_text()

    second = daemon.build(render_spec("second", build=build))
    assert second["state"] == "succeeded", second["reason"]
    assert (image / DISK).stat().st_mtime_ns == modified_at


def test_a_vm_has_a_network_only_if_the_pool_allows_it_and_the_build_requests_it(create_vm_daemon):
    daemon = create_vm_daemon(allow_network=True, booted_ahead=0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # From inside, this address is the test's own listener.
        connecting_spec = render_spec(
            build=f"timeout 10 bash -c 'echo >/dev/tcp/10.0.2.2/{listener.getsockname()[1]}'"
        )
        assert daemon.build(connecting_spec)["reason"]["message"].startswith("The build failed in %build")
        assert daemon.build(connecting_spec, network=True)["state"] == "succeeded"


def test_variants_find_their_inputs_at_a_macro_and_at_a_path(create_vm_daemon, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/.hidden").write_text("prebuilt\n")
    for name, input_path in {"one": "%{tree}", "two": "/usr/local/pre built"}.items():
        (tmp_path / f"{name}.spec").write_text(
            render_spec(name, build=f"grep prebuilt '{input_path}/.hidden'")
        )
    manifest = tmp_path / "build.toml"
    text = (
        'inputs = [{path = "tree", macro = "tree", at = "%s"}]\n'
        'variants = [{spec = "one.spec"}, {spec = "two.spec"}]\n'
    )
    daemon = create_vm_daemon()
    manifest.write_text(text % "/usr/local/pre built")
    task = daemon.run_json("build", "-p", "acme/tools", manifest)["tasks"][0]
    assert {package["name"] for package in task["packages"]} == {"one", "two"}

    manifest.write_text(text % "/usr/bin")
    reason = daemon.run_json("build", "-p", "acme/tools", manifest, status=1)["tasks"][0]["reason"]
    assert reason["code"] == "unsupported" and "/usr/bin, which the VM itself uses" in reason["message"]


def test_a_killed_daemon_loses_its_spares_and_keeps_its_builds(create_vm_daemon):
    daemon = create_vm_daemon()
    build_id = daemon.submit(render_spec(build=GATED))
    vm, spare = wait_for_gate(daemon, build_id), wait_for_spare(daemon)
    daemon.kill()
    wait_until(lambda: not spare.directory.exists())
    assert vm.is_running
    open_gate(vm)
    task = daemon.start().wait(build_id)
    assert task["state"] == "succeeded"
    assert read_log(task, "builder-live.log").count("\nat the gate\n") == 1
    wait_until(lambda: [vm for vm in list_vms(daemon) if vm.is_running and not vm.lease_id])
    daemon.stop()
    wait_until(lambda: not list_vm_processes(daemon) and not list_vms(daemon))


def test_a_dead_vm_is_replaced_and_a_cancel_ends_the_next(create_vm_daemon):
    daemon = create_vm_daemon(booted_ahead=0)
    build_id = daemon.submit(render_spec(build=GATED))
    wait_for_gate(daemon, build_id)
    next(item for item in list_vm_processes(daemon) if item.name().startswith("qemu")).kill()
    wait_for_gate(daemon, build_id, 2)
    daemon.run_cli("cancel", build_id)
    task = daemon.wait(build_id)
    assert task["state"] == "canceled" and "the VM has exited" in read_log(task)
    assert not list_vm_processes(daemon) and not list_vms(daemon)


def test_a_cancel_during_the_boot_ends_the_vm(create_vm_daemon):
    daemon = create_vm_daemon(booted_ahead=0)
    build_id = daemon.submit(render_spec())
    wait_until(lambda: list_vm_processes(daemon))
    daemon.run_cli("cancel", build_id)
    assert daemon.wait(build_id)["state"] == "canceled"
    assert not list_vm_processes(daemon) and not list_vms(daemon)


def test_a_new_image_replaces_the_spares_and_a_broken_one_is_reported(create_vm_daemon, image, tmp_path):
    copy = tmp_path / "an image, with a comma"
    copy.mkdir()
    (copy / DISK).symlink_to(image / DISK)
    for name in (KERNEL, INITRD):
        shutil.copy(image / name, copy)
    daemon = create_vm_daemon(image=str(copy))
    spare = wait_for_spare(daemon)
    os.truncate(copy / KERNEL, 0)
    wait_until(lambda: not spare.directory.exists() and "exited while booting" in daemon.read_daemon_log())
    reason = daemon.build(render_spec())["reason"]
    assert reason["blame"] == "infrastructure" and "kernel" in reason["message"]


def test_doctor_warns_exactly_when_vms_are_emulated(create_vm_daemon):
    daemon = create_vm_daemon()
    wait_for_spare(daemon)
    is_emulated = any("tcg" in item.cmdline() for item in list_vm_processes(daemon))
    (result,) = (item for item in daemon.run_json("doctor") if item["check"] == "pool vms")
    assert result["detail"].startswith("booted a VM")
    assert result["verdict"] == ("warning" if is_emulated else "ok")
