"""An invalid configuration is rejected when it is loaded, with messages that name its TOML keys."""

import pytest

from rpmsmith_backend.config.settings import load_config
from rpmsmith_backend.errors import BadRequest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('listen = "localhost"', "listen: should be HOST:PORT"),
        ('database_url = "postgres://db"', "database_url: should begin with postgresql://"),
        ('results_dir = ""', "results_dir: is empty"),
        ("results_dir = 1", "results_dir: should be a path"),
        ('results_dir = "srv"\nshared_dir = "srv"', "results_dir: it is public"),
        ('results_dir = "srv"\nshared_dir = "other/../srv/shared"', "results_dir: it is public"),
        ('[pools]\nname = "local"', "pools: should be a list"),
        ("[[pools]]", "pools[0].name: this key is missing"),
        ("[[limits]]", "limits: should be a table"),
        ('limits.log_size = "lots"', "limits.log_size: should be a size"),
        ("limits.ssh_silence = inf", "limits.ssh_silence: Input should be a finite number"),
        ('publish = [{project = "a", destination = "x"}]', "publish[0]: 'a' is not a project name"),
        ('publish = [{project = "a/b"}]', "publish[0].destination: this key is missing"),
        ('publish = [{project = "a/b", destination = "s3://"}]', "publish[0]: the destination must be"),
        ('publish = [{project = "a/b", destination = "x", public_url = "x"}]', "publish[0]: the public URL"),
        (
            'publish = [{project = "a/b", destination = "x", grace_period = -1}]',
            "publish[0]: the grace period",
        ),
        (
            'publish = [{project = "a/b", destination = "x"}, {project = "a/c", destination = "x/"}]',
            "publish: two tables have the same destination",
        ),
        ("signing.sign_command = []", "signing.sign_command: "),
    ],
)
def test_an_error_names_its_file_and_key(tmp_path, text, message):
    (file := tmp_path / "rpmsmith.toml").write_text(text)
    with pytest.raises(BadRequest) as raised:
        load_config(file)
    assert str(raised.value).startswith(f"{file}: {message}")


def test_the_state_directory_may_not_be_inside_results_dir(create_daemon, tmp_path):
    daemon = create_daemon(results_dir=str(tmp_path))
    assert "cannot hold the state directory" in daemon.run_cli("serve", status=2, timeout=30).stderr
    assert not (daemon.state / "keys").exists()


@pytest.mark.parametrize(
    ("value", "expected"), [("srv", "etc/srv"), ("~/srv", "home/srv"), ("~no-such-user", "etc/~no-such-user")]
)
def test_a_path_is_expanded_and_is_relative_to_the_file(tmp_path, monkeypatch, value, expected):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "etc").mkdir()
    (file := tmp_path / "etc/rpmsmith.toml").write_text(
        f'shared_dir = "{value}"\nresults_dir = "{value}/www"'
    )
    assert load_config(file).shared_dir == tmp_path / expected
