"""The sandbox isolates a build, which is untrusted code."""

import json
import os
import pwd
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_worker.builders.base import (
    BuilderLost,
    BuilderRequirements,
    CancellationToken,
    CheckWarning,
    Database,
    Lease,
    create_pool,
)
from rpmsmith_worker.builders.sandbox_etc import build_trust_store_arguments
from tests.support.clients import is_signed, list_locations, read_log
from tests.support.daemon import ROOT, RPMSMITH
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec


def test_a_build_sees_nothing_of_the_host_and_is_not_root(daemon, project):
    neighbour = daemon.submit(render_spec("neighbour", build=f"touch /tmp/mine; {GATED}"), project)
    daemon.wait_for_gate(neighbour)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hidden = [daemon.state, Path.home(), "/home", "/etc/shadow", "/run", "/mnt", "/tmp/mine"]
        checks = [f"test ! -e {path}" for path in hidden]
        checks += [f"if touch {path}/x; then exit 1; fi" for path in ("", "/usr", "/etc", "/dev")]
        checks += [f"if : </dev/tcp/127.0.0.1/{listener.getsockname()[1]}; then exit 1; fi"]
        checks += ["if unshare -U true || grep -a 'neighbou[r].spec' /proc/*/cmdline; then exit 1; fi"]
        checks += ["if env | grep RPMSMITH; then exit 1; fi"]
        task = daemon.build(render_spec(build="\n".join(checks)), project)
    assert task["state"] == "succeeded", task["reason"]
    rpmbuild_processes = [
        process
        for process in psutil.process_iter(["cmdline"])
        if "neighbour.spec" in " ".join(process.info["cmdline"] or ())
    ]
    assert rpmbuild_processes
    assert all(0 not in (*process.uids(), *process.gids()) for process in rpmbuild_processes)
    daemon.open_gate()
    assert daemon.wait(neighbour)["state"] == "succeeded"


def test_the_sandbox_has_the_ca_certificates_of_etc_pki_and_no_private_key(tmp_path):
    bundle = "ca-trust/extracted/pem/tls-ca-bundle.pem"
    secrets = ("tls/private/server.key", "tls/certs/key-and-certificate.pem", "entitlement/1-key.pem")
    for name in (bundle, *secrets):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("certificate" if name == bundle else "secret")
    (tmp_path / "tls/certs/ca-bundle.crt").symlink_to(f"/etc/pki/{bundle}")
    (tmp_path / "tls/certs/server.pem").symlink_to("../private/server.key")
    command = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/etc", *build_trust_store_arguments(tmp_path)]
    result = subprocess.run([*command, "grep", "-R", ".", "/etc/pki"], capture_output=True, text=True)
    assert sorted(result.stdout.splitlines()) == [
        f"/etc/pki/{bundle}:certificate",
        "/etc/pki/tls/certs/ca-bundle.crt:certificate",
    ]


def test_the_sandbox_has_no_file_of_etc_that_can_hold_a_credential(create_daemon, tmp_path):
    """The daemon runs in a mount namespace of its own, whose /etc has a marker in each such file."""
    names = (
        "maven/settings.xml",
        "java-0-test/net.properties",
        "java-0-test/management/jmxremote.password",
        "java-0-test/security/server.keystore",
        "perl/CPAN/Config.pm",
        "python3.0/sitecustomize.py",
        "rpm/macros",
        "ssl/certs/key-and-certificate.pem",
        "ssl/openssl.cnf",
    )
    etc = tmp_path / "etc"
    prefix = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--bind", etc, "/etc"]
    for name in (*names, "java-0-test/security/java.security"):
        (etc / name).parent.mkdir(parents=True, exist_ok=True)
        (etc / name).write_text("# marker-of-a-password\n" if name in names else "")
    for path in Path("/etc").iterdir():
        if not (etc / path.name).exists():
            prefix += ["--ro-bind-try", path, path]
    script = "test -e /etc/java-0-test/security/java.security\n"
    script += "if grep -rs marker-of-a /etc | grep .; then exit 1; fi"
    task = create_daemon().start(prefix=prefix).build(render_spec(build=script))
    assert task["state"] == "succeeded", task["reason"]


def test_tools_that_read_etc_work_without_the_hidden_files(daemon, project):
    script = """
openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out certificate.pem
openssl verify -CAfile certificate.pem certificate.pem
if command -v mvn; then mvn --version; fi
"""
    task = daemon.build(render_spec(build=script), project)
    assert task["state"] == "succeeded", task["reason"]


def test_only_real_outputs_are_kept_and_signed(daemon, project):
    inner_spec = render_spec("planted").replace("%", "%%")
    script = f"""
cat >inner.spec <<'END'
{inner_spec}
END
rpmbuild -bb --define "_topdir $TOP" --define "_builddir /tmp" --buildroot /tmp/root inner.spec
cd $OUT
cp $TOP/RPMS/noarch/planted-1-1.noarch.rpm copied-1-1.noarch.rpm
echo Wrote: $TOP/RPMS/noarch/copied-1-1.noarch.rpm
echo forged | tee backend.log builder-live.log .rpmsmith-published ../../build.info
ln -s /etc/passwd link.log; mkfifo fifo.log
echo kept > extra.log; chmod 6000 extra.log
echo 'echo hello' > ~/.bashrc
setsid -f sleep 1234567
""".replace("\n%%", "\n %%")
    script = script.replace("END\nrpmbuild", "END\nsed -i 's/^ //' inner.spec\nrpmbuild")
    task = daemon.assert_published_once(daemon.submit(render_spec(build=script), project))
    result_dir = Path(task["result_dir"])
    assert [Path(href).name for href in list_locations(task["repo_dir"])] == [
        "hello-1-1.noarch.rpm",
        "hello-1-1.src.rpm",
    ]
    assert read_log(task).splitlines()[0].endswith("Marking build as starting")
    assert "Executing(%build)" in read_log(task, "builder-live.log")
    assert (result_dir / "build.info").read_text().startswith("build_id=")
    assert (result_dir / "extra.log").read_text() == "kept\n"
    assert {path.lstat().st_mode for path in result_dir.iterdir()} == {0o100644}
    assert not [
        process
        for process in psutil.process_iter(["cmdline"])
        if process.info["cmdline"] == ["sleep", "1234567"]
    ]


def test_an_rpm_that_does_not_match_its_digests_is_rejected(daemon, project):
    """The build appends a step that truncates its RPMs to its own job script."""
    truncate_rpms = "for rpm in $OUT/*.rpm; do truncate -s -20 $rpm; done"
    hook = f"echo '{truncate_rpms}' >> /build/job/variants/hello"
    task = daemon.assert_nothing_published(daemon.submit(render_spec(build=hook), project), "bad_package")
    assert task["reason"]["message"].startswith("hello-1-1.noarch.rpm: ")


def test_the_log_warns_when_build_requires_are_not_checked(daemon, project):
    task = daemon.build(render_spec(tags="BuildRequires: no-such-package"), project)
    if subprocess.run(["rpm", "-q", "--quiet", "rpm"]).returncode == 0:
        assert task["reason"]["code"] == "missing_dependency"
    else:
        assert task["state"] == "succeeded"
        assert "BuildRequires are not checked" in read_log(task)


def test_a_deep_and_unreadable_tree_is_removed(create_daemon):
    daemon = create_daemon().start()
    script = "mkdir -p $(printf 'd/%%.0s' {1..1500}) locked/in; chmod 0 locked/in locked"
    assert daemon.build(render_spec(build=script))["state"] == "succeeded"
    daemon.wait_for_cleanup()


def list_symlinks(path):
    """Return every symlink that resolving `path` follows."""
    link = next((part for part in (*reversed(path.parents), path) if part.is_symlink()), None)
    if not link:
        return []
    target = Path(os.path.normpath(link.parent / link.readlink() / path.relative_to(link)))
    return [link, *list_symlinks(target)]


def test_an_ordinary_user_can_build(tmp_path):
    launcher = []
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(tmp_path, nobody.pw_uid, nobody.pw_gid)
        # The checkout and Python may be below directories that only root can enter.
        needed_paths = sorted(
            {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT, tmp_path)}
        )
        paths = (*needed_paths, *list_symlinks(Path(sys.executable)))
        private_directories = sorted(
            {parent for path in paths for parent in path.parents if not parent.stat().st_mode & 1}
        )
        launcher = [
            "bwrap",
            "--dev-bind",
            "/",
            "/",
            *(argument for path in private_directories for argument in ("--tmpfs", path)),
        ]
        launcher += [argument for path in needed_paths for argument in ("--dir", path, "--bind", path, path)]
        # .venv's Python may be a chain of symlinks through them, as with pyenv.
        launcher += [
            argument
            for link in list_symlinks(Path(sys.executable))
            if not set(private_directories).isdisjoint(link.parents)
            and set(needed_paths).isdisjoint(link.parents)
            for argument in ("--dir", link.parent, "--symlink", link.resolve(), link)
        ]
        launcher += ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"]
        # As in the systemd unit, whose capability makes bwrap refuse to start.
        launcher += ["--no-new-privs", "--inh-caps=+net_bind_service", "--ambient-caps=+net_bind_service"]
    command = [*launcher, RPMSMITH, "build", "-p", "a/b", "--json", ROOT / "examples/greeting/greeting.spec"]
    (tmp_path / "rpmsmith.toml").write_text('[[pools]]\nname = "local"\ndisk = "10 MiB"')
    script = "mkdir d; exec 3>d/big; chmod 0 d; head -c 20M /dev/zero >&3; sleep 1000"
    (tmp_path / "big.spec").write_text(render_spec(build=script))
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "RPMSMITH_CONFIG": "rpmsmith.toml"}
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, umask=0o077)
    assert result.returncode == 0, result.stdout + result.stderr
    too_large = subprocess.run([*command[:-1], "big.spec"], env=env, cwd=tmp_path, capture_output=True)
    assert json.loads(too_large.stdout)["tasks"][0]["reason"]["code"] == "disk_limit"
    state = tmp_path / ".local/state/rpmsmith"
    daemon = psutil.Process(int((state / "run/daemon.lock").read_text().split()[0]))
    wait_until(lambda: not any(state.glob("builders/sandbox-*")))
    daemon.terminate()
    if launcher:
        as_root = subprocess.run(
            [RPMSMITH, f"--state-dir={state}", "key", "list"], capture_output=True, text=True
        )
        assert "belongs to another user" in as_root.stderr
    rpms = list(Path(json.loads(result.stdout)["tasks"][0]["result_dir"]).glob("*.rpm"))
    assert is_signed(state / "results/a/b/pubkey.gpg", *rpms)
    assert {(rpm.stat().st_uid != 0, rpm.stat().st_mode & 0o777) for rpm in rpms} == {(True, 0o644)}
    assert {
        (state / name).stat().st_mode & 0o077 for name in ("keys", "db", "run", "uploads", "api-token")
    } == {0}


def test_a_launcher_that_hangs_is_killed_at_its_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("rpmsmith_worker.builders.bubblewrap.build_command", lambda *_: ["/bin/sleep", "600"])
    monkeypatch.setattr("rpmsmith_worker.builders.sandbox.LAUNCH_TIMEOUT", 0.1)
    installation = Installation(tmp_path, Config())
    pool = create_pool(installation.config.pools[0], Database(installation))
    requirements = BuilderRequirements("a-1-x86_64", None, (), "owner", "sandbox")
    with pytest.raises(BuilderLost, match=r"launcher did not finish within timeout=0\.1 s"):
        pool.acquire(Lease(id="0"), requirements, CancellationToken())


def test_a_warning_names_a_program_that_the_scripts_of_rpm_lack(daemon, project):
    hide_xargs = "mkdir /tmp/bin; ln -s /usr/bin/* /tmp/bin; rm /tmp/bin/xargs; export PATH=/tmp/bin"
    spec = render_spec().replace("BuildArch: noarch", "").replace("%files", f"{hide_xargs}\n%files")
    (variant,) = daemon.build(spec, project)["summary"]
    assert [warning for warning in variant["warnings"] if "has no xargs" in warning]


def test_the_health_check_names_a_missing_helper_of_rpmbuild(tmp_path, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda name, **options: None if name == "xz" else which(name, **options)
    )
    installation = Installation(tmp_path, Config())
    with pytest.raises(CheckWarning) as caught:
        create_pool(installation.config.pools[0], Database(installation)).check_health("")
    assert "but not xz," in caught.value.problem and " install xz" in caught.value.remedy
