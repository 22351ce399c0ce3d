"""`rpmsmith config import`."""

import subprocess
import tomllib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rpmsmith_backend.copr.bus_config import USED_NAMES, convert_buses
from rpmsmith_backend.copr.config_import import convert_config
from rpmsmith_backend.errors import BadRequest
from tests.backend.copr.frontend import CREATEREPO, Frontend
from tests.support.daemon import RPMSMITH, DaemonHarness
from tests.support.polling import find_free_port, wait_until

CONF = """\
# Our instance
[backend]
destdir=/srv/výsledky
results_baseurl = https://be.example.org/results
frontend_base_url: https://fe.example.org
frontend_auth=100%% "secret" # and this
sleeptime=5
resalloc_connection=http://pool.example.org:49100
build_user=builder
builds_max_workers=200
builds_max_workers_owner=40
builds_max_workers_arch=x86_64=100, ppc64le=12
builds_max_workers_arch_per_owner=s390x=1
builds_max_workers_tag=on_demand_powerful=4
blocked_owners=spammer,
    @group
do_sign=True
keygen_host=keygen.example.org:8080
sign_domain=example.org
prune_days=0
prune_workers=6
redis_host=redis.example.org
group0_name=PC
sleep_time=3

[builder]
timeout=3600

[ssh]
builder_config=/etc/copr/ssh
"""
STOMP_BUS = """\
bus_type = 'stomp'
hosts = [('a.example.org', '61613')]
host = 'b.example.org'
port = 61614
auth = {'username': 'copr', 'password': 'hunter2', 'cert_file': '/c.crt', 'ssl_key': '/ignored'}
cacert = '/ca.crt'
"""
MINIMAL = "[backend]\ndestdir=/srv/results\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "copr-be.conf"


def run_import(path, *options):
    return subprocess.run([RPMSMITH, "config", "import", path, *options], capture_output=True, text=True)


def test_every_key_is_imported_or_reported(path):
    path.write_text(CONF)
    result = run_import(path)
    assert tomllib.loads(result.stdout) == {
        "results_dir": "/srv/výsledky",
        "results_url": "https://be.example.org/results",
        "copr": {
            "frontend_url": "https://fe.example.org",
            "password": '100% "secret" # and this',
            "poll_seconds": 5,
        },
        "limits": {"timeout": 3600},
        "scheduling": {
            "total": 200,
            "per_owner": 40,
            "per_sandbox": 10,
            "user_ssh_per_owner": 2,
            "blocked_owners": ["spammer", "@group"],
            "per_arch": {"x86_64": 100, "ppc64le": 12},
            "per_arch_and_owner": {"s390x": 1},
            "per_tag": {"on_demand_powerful": 4},
        },
        "workers": {"action_slots": 16},
        "signing": {
            "backend": "obs-sign",
            "domain": "example.org",
            "keygen_url": "http://keygen.example.org:8080",
        },
        "prune": {"days": 0, "workers": 6},
        "pools": [
            {
                "name": "resalloc",
                "driver": "resalloc",
                "recipe": "copr-rpmbuild",
                "chroots": ["*"],
                "tags": ["*"],
                "url": "http://pool.example.org:49100",
                "ssh_config": "/etc/copr/ssh",
                "user": "builder",
                "capacity": 200,
            }
        ],
    }
    for expected in ("always signs", "redis_host", "group0_name", "sleep_time", "frontend_auth has"):
        assert expected in result.stderr
    assert "secret" not in result.stderr


def test_no_outside_host_and_no_pruning_come_from_coprs_defaults(path):
    path.write_text(MINIMAL + "do_sign=yes\n")
    tables, notes = convert_config(path, None)
    assert tables["signing"] == {"backend": "obs-sign", "domain": "fedorahosted.org"}
    assert "prune" not in tables
    assert any("signing.keygen_url" in note for note in notes)


@pytest.mark.parametrize(
    "text", [f"\ufeff{CONF}", CONF.replace("\n", "\r\n"), CONF.replace("destdir", "DestDir")]
)
def test_a_bom_crlf_and_key_case_are_ignored(path, text):
    path.write_text(CONF)
    expected = convert_config(path, None)
    path.write_bytes(text.encode())
    assert convert_config(path, None) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no destdir"),
        ("frontend_auth=hunter2", "line 1"),
        (MINIMAL + "frontend_auth hunter2", "line 3"),
        (MINIMAL + "frontend_auth=5%hunter2", "frontend_auth: write a % as %%"),
        (MINIMAL + "destdir=/again", "already exists"),
        (MINIMAL + "sleeptime=soon", "sleeptime: 'soon'"),
        (MINIMAL + "builds_max_workers=0", "at least 1"),
        (MINIMAL + "builds_max_workers_arch=a=1,a=2", "each name once"),
        (MINIMAL + "do_sign=maybe", "do_sign"),
        (MINIMAL + "frontend_base_url=fe.example.org", "copr.frontend_url"),
        pytest.param(MINIMAL + "#" * 2**20, "1 MiB", id="huge"),
    ],
)
def test_an_error_is_reported_without_the_password(path, text, message):
    path.write_text(text)
    with pytest.raises(BadRequest, match=message) as raised:
        convert_config(path, None)
    assert "hunter2" not in str(raised.value)


VALID_LINES = ["sleeptime=5"]


@example(VALID_LINES)
@given(st.lists(st.sampled_from(CONF.splitlines()) | st.text("[]=:%(),\n\0 ab1")))
def test_any_file_is_converted_or_rejected(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "any.conf"
    path.write_text(MINIMAL + "\n".join(lines))
    try:
        tables, _ = convert_config(path, None)
    except BadRequest:
        assert lines != VALID_LINES
    else:
        assert tables["results_dir"].startswith("/srv/results")


def test_bus_files_are_read_and_never_run(path, tmp_path):
    path.write_text(MINIMAL)
    marker, messaging = tmp_path / "ran", "bus_type = 'fedora-messaging'\n"
    buses = {
        "1-computed": f"{messaging}toml_config = '/a'\ntoml_config += str(open({str(marker)!r}, 'w'))",
        "2-stomp": "bus_type = 'stomp'\nauth = {'password': 'hunter2'}",
        "3-broken": "bus_type = (",
        "4-good": f'"""A bus."""\n{messaging}toml_config = "/etc/fedora-messaging/copr.toml"',
        "5-second": f"{messaging}toml_config = '/b'",
        "6-stomp": STOMP_BUS,
        "7-changed": STOMP_BUS + "auth['password'] = open('/p').read()",
        "8-kafka": "bus_type = 'kafka'",
    }
    (tmp_path / "msgbuses").mkdir()
    for name, text in buses.items():
        (tmp_path / f"msgbuses/{name}.conf").write_text(text)
    result = run_import(path)
    assert tomllib.loads(result.stdout)["bus"] == {
        "config": "/etc/fedora-messaging/copr.toml",
        "amqp": [{"name": "5-second", "config": "/b"}],
        "stomp": [
            {
                "name": "6-stomp",
                "topics": "copr",
                "hosts": ["a.example.org:61613", "b.example.org:61614"],
                "destination": "/default",
                "username": "copr",
                "password": "hunter2",
                "cert_file": "/c.crt",
                "ca_file": "/ca.crt",
            }
        ],
    }
    imported = [name for name in buses if f"{name}.conf (" not in result.stderr]
    assert imported == ["4-good", "5-second", "6-stomp"]
    assert "ignores ssl_key" in result.stderr and "hunter2" not in result.stderr
    assert not marker.exists()
    assert run_import(path, "--msgbuses", tmp_path / "absent").returncode == 2


LITERALS = [
    "None",
    "1",
    "1e999",
    "'a'",
    "b'a'",
    "[]",
    "[1]",
    "['ab']",
    "[('a', 70000)]",
    "{'password': 1}",
    "{[]}",
]


@given(st.dictionaries(st.sampled_from(USED_NAMES), st.sampled_from(LITERALS), max_size=2))
def test_any_stomp_file_is_imported_or_reported(tmp_path_factory, values):
    (directory := tmp_path_factory.getbasetemp() / "any-buses").mkdir(exist_ok=True)
    (directory / "a.conf").write_text(
        STOMP_BUS + "".join(f"{name} = {text}\n" for name, text in values.items())
    )
    table = convert_buses(directory, directory, notes := [])
    assert bool(table) != any("not imported" in note for note in notes)
    assert "hunter2" not in str(notes)


def test_the_daemon_serves_a_frontend_with_the_output(path, tmp_path):
    (tmp_path / "ssh").touch()
    with Frontend() as frontend, DaemonHarness(tmp_path / "daemon") as daemon:
        path.write_text(
            f"[backend]\ndestdir={tmp_path}/results\nfrontend_base_url={frontend.url}\nsleeptime=1\n"
            f"frontend_auth={frontend.password}\nresults_baseurl={frontend.url}/results\n"
            f"resalloc_connection=http://127.0.0.1:{find_free_port()}\n[ssh]\nbuilder_config={tmp_path}/ssh\n"
        )
        (daemon.dir / "rpmsmith.toml").write_text(run_import(path).stdout)
        data = {"ownername": "a", "projectname": "b", "project_dirnames": ["b"], "chroots": ["epel-9-x86_64"]}
        action = frontend.add_action(CREATEREPO, "repository", data)
        daemon.start()
        assert wait_until(lambda: action["result"]) == 1
    assert (tmp_path / "results/a/b/epel-9-x86_64/repodata/repomd.xml").exists()


PULP_PROFILE = """\
[cli]
base_url = "https://pulp.example.org"
api_root = "/api/pulp/"
username = "copr"
password = "pulp secret"
"""


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ('domain = "default"\ncert = ""\nkey = ""', {"username": "copr", "password": "pulp secret"}),
        ('domain = "d"\ncert = "/c"\nkey = "/k"', {"domain": "d", "cert": "/c", "key": "/k"}),
    ],
)
def test_the_pulp_settings_are_imported(path, monkeypatch, more, expected):
    path.write_text(
        f"{MINIMAL}pulp_content_url=https://cdn.example.org/content\npulp_content_guard=/guard/\n"
    )
    monkeypatch.setenv("HOME", str(path.parent))
    tables, notes = convert_config(path, None)
    assert "pulp" not in tables
    assert any("--pulp-config" in note for note in notes)
    (profile := path.parent / ".config/pulp/cli.toml").parent.mkdir(parents=True)
    profile.write_text(PULP_PROFILE + more)
    tables, notes = convert_config(path, None)
    assert tables["pulp"] == {
        "url": "https://pulp.example.org",
        "content_url": "https://cdn.example.org/content",
        "api_root": "/api/pulp/",
        "content_guard": "/guard/",
        "redirect_file": "/var/lib/copr/public_html/pulp-redirect.txt",
        **expected,
    }
    assert not [note for note in notes if "pulp_content" in note]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[cli]", "has no base_url"),
        ("cli = 1", "has no base_url"),
        ("[cli", "cli.toml: Expected"),
        ('[cli]\nbase_url = "https://copr:secret@pulp"', "pulp.url: should be an http or https URL without"),
        ('[cli]\nbase_url = "https://pulp"\npassword = "secret"', "both username and password"),
    ],
)
def test_an_invalid_pulp_profile_is_rejected_without_its_password(path, text, words):
    path.write_text(MINIMAL)
    (profile := path.with_name("cli.toml")).write_text(text)
    with pytest.raises(BadRequest, match=words) as raised:
        convert_config(path, None, profile)
    assert "secret" not in str(raised.value)
