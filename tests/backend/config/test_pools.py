"""The keys of a pool, and the arguments of `rpmsmith image`."""

import inspect
import typing

import pytest
import tomli_w

from rpmsmith_backend.config.pools import DRIVERS, load_pool_class
from rpmsmith_backend.config.settings import load_config
from rpmsmith_backend.errors import BadRequest
from rpmsmith_worker.builders import base
from tests.support.daemon import CHROOT
from tests.support.specs import render_spec

SSH = {"driver": "ssh", "hosts": ["a", "b", "c"], "chroots": ["fedora-43-x86_64"]}
QEMU = {"driver": "qemu", "image": "image", "chroots": ["fedora-43-x86_64"]}
CUSTOM = {"driver": "tests.support.custom_driver:CloudPool", "region": "north", "chroots": ["a-1-x86_64"]}


def load_pool(tmp_path, keys):
    (tmp_path / "config.toml").write_text(tomli_w.dumps({"pools": [{"name": "pool", **keys}]}))
    return load_config(tmp_path / "config.toml").pools[0]


def test_defaults(tmp_path):
    assert load_pool(tmp_path, SSH).capacity == 3
    assert load_pool(tmp_path, QEMU).image == tmp_path / "image"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({**SSH, "hosts": []}, "driver ssh needs the key hosts"),
        ({**SSH, "hosts": ["a", "a"]}, "names a host twice"),
        ({**SSH, "hosts": ["-oOption"]}, r"hosts\[0\]"),
        ({**SSH, "hosts": ["me@a"]}, "its user goes in the key user"),
        ({**SSH, "capacity": 0}, "capacity"),
        ({**SSH, "work_dir": "a b"}, "work_dir"),
        ({"memory": 2048}, "memory is 2048 bytes; give it a unit"),
        ({**SSH, "memory": "1 GiB"}, "driver ssh does not accept the key memory"),
        ({**SSH, "host_owners": {"d": "ann"}}, "host_owners names d"),
        ({**SSH, "recipe": "copr-rpmbuild", "capacity": 4}, "one build on a host"),
        ({**QEMU, "recipe": "mock"}, "need allow_network = true"),
        (
            {"driver": "resalloc", "chroots": ["*"], "recipe": "copr-rpmbuild"},
            r"pools\[0\].url: this key is missing",
        ),
        ({"recipe": "mock"}, "mock cannot run in a sandbox"),
        ({**QEMU, "cpu": 4}, r"pools\[0\].cpu: unknown key; did you mean pools.cpus\?"),
        ({"driver": 1}, r"pools\[0\].driver: Input should be a valid string"),
        ({**CUSTOM, "region": 1}, r"pools\[0\].region: Input should be a valid string"),
        ({**CUSTOM, "regoin": "a"}, r"pools\[0\].regoin: unknown key"),
    ],
)
def test_an_invalid_key_is_reported(tmp_path, keys, message):
    with pytest.raises(BadRequest, match=message):
        load_pool(tmp_path, keys)


def test_another_drivers_key_is_ignored_at_its_default_or_in_a_custom_pool(tmp_path):
    defaults = {"cpus": 2, "hosts": [], "host_owners": {}, "share_hosts": False, "work_dir": "/var/tmp"}
    assert load_pool(tmp_path, defaults) == load_pool(tmp_path, {})
    assert load_pool(tmp_path, {**CUSTOM, "cpus": 8}) == load_pool(tmp_path, CUSTOM)


def test_a_host_without_the_custom_driver_can_load_the_configuration(tmp_path):
    assert load_pool(tmp_path, {**CUSTOM, "driver": "missing_module:Pool", "capacity": 7}).capacity == 7


@pytest.mark.slow
def test_a_custom_driver_receives_its_own_keys(create_daemon):
    daemon = create_daemon(pools=[{"name": "cloud", **CUSTOM, "chroots": [CHROOT], "token_file": "token"}])
    expected = f"region north, with {daemon.dir}/token"
    assert f"pool cloud: {expected}" in daemon.run_cli("doctor").stdout
    build_id = daemon.start().submit(render_spec())
    assert daemon.wait(build_id)["state"] == "succeeded"
    assert expected in daemon.run_cli("logs", build_id).stdout


@pytest.mark.parametrize("driver", DRIVERS)
def test_each_pool_class_declares_its_registered_config_class(driver):
    assert typing.get_type_hints(load_pool_class(driver))["config"] is DRIVERS[driver].config_class


def test_base_exports_every_type_in_the_signatures_of_pool():
    methods = [method for _, method in inspect.getmembers(base.Pool, inspect.isfunction)]
    hints = [hint for method in methods for hint in typing.get_type_hints(method).values()]
    types = {argument for hint in hints for argument in typing.get_args(hint) or (hint,)}
    own_types = {cls for cls in types if cls.__module__.startswith("rpmsmith_")}
    assert base.Lease in own_types
    assert own_types <= {getattr(base, name) for name in base.__all__}


def test_image_replaces_only_an_image_and_needs_a_valid_size(create_daemon, tmp_path):
    daemon = create_daemon()
    assert "exists and is not an image" in daemon.run_cli("image", tmp_path, status=2).stderr
    assert "is not a size" in daemon.run_cli("image", tmp_path / "new", "--size", "big", status=2).stderr
    assert "at least 2 GiB" in daemon.run_cli("image", tmp_path / "new", "--size", "20", status=2).stderr
