"""A fake mock, which neither Debian nor PyPI packages: its options, configuration, logs and statuses.

The real dnf installs the BuildRequires, and the real rpmbuild runs in a bubblewrap chroot.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path.home()  # also replaces /etc/mock, and holds the roots
BUILD = "/builddir/build"
TRACEBACK = """Child return code was: 1
EXCEPTION: [Error('Command failed: ', 1)]
Traceback (most recent call last):
    raise exception.Error("Command failed: \\n # %s\\n%s" % (cmd_pretty(command, env), output), returncode)
mockbuild.exception.Error: Command failed:
 # bash --login -c rpmbuild
"""

parser = argparse.ArgumentParser(allow_abbrev=False)
for option in (
    "-r",
    "--resultdir",
    "--spec",
    "--sources",
    "--rebuild",
    "--scrub",
    "--isolation",
    "--uniqueext",
    "--shell",
):
    parser.add_argument(option)
for option in (
    "-q",
    "--buildsrpm",
    "--no-clean",
    "--no-cleanup-after",
    "--debug-config",
    "--chroot",
    "--unpriv",
    "--clean",
):
    parser.add_argument(option, action="store_true")
for option in ("--define", "--with", "--without", "--config-opts", "--enable-plugin", "--disable-plugin"):
    parser.add_argument(option, action="append", default=[])
parser.add_argument("command", nargs="*")
options = parser.parse_args()


def read_config(path):
    if not path.exists():
        sys.exit(f"ERROR: Could not find required config file: {path}")
    text, include = path.read_text(), re.compile(r"(?m)^include\('(.*)'\)")
    for name in include.findall(text):
        text = include.sub(read_config(HOME / name), text, count=1)  # expands backslashes, as mock does
    return text


config_file = Path(options.r if options.r.endswith(".cfg") else HOME / f".config/mock/{options.r}.cfg")
if not config_file.exists():
    config_file = HOME / config_file.name
config_opts = {"plugin_conf": {"bind_mount_opts": {"dirs": []}}, "rpmbuild_command": "/usr/bin/rpmbuild"}
for path in (config_file, *HOME.glob(".config/mock.cfg")):
    exec(read_config(path))
for name, value in (option.split("=") for option in options.config_opts):
    config_opts[name] = value == "True"
root = HOME / "roots" / (config_opts["root"] + (options.uniqueext or ""))
top = root / "builddir/build"


def create_sandbox_command():
    box = shlex.split("bwrap --ro-bind /usr /usr --ro-bind /etc /etc --dev /dev --proc /proc --tmpfs /tmp")
    (root / "var/tmp").mkdir(parents=True, exist_ok=True)
    box += ["--ro-bind", "/bin/bash", os.path.realpath("/bin/sh")]  # as in every rpm distribution
    for name in ("bin", "lib", "lib64"):
        box += ["--symlink", f"usr/{name}", f"/{name}"]
    for source, mount_point in [
        (root / "opt", "/opt"),
        (root / "var/tmp", "/var/tmp"),
        (top, BUILD),
        *config_opts["plugin_conf"]["bind_mount_opts"]["dirs"],
    ]:
        box += ["--bind-try", source, mount_point]
    if not config_opts["rpmbuild_networking"] and (options.isolation or config_opts["isolation"]) == "nspawn":
        box += ["--unshare-net"]
    return box


def run_rpmbuild(mode, spec):
    box = create_sandbox_command()
    words = [mode, "--nodeps", f"{BUILD}/SPECS/{spec}", "--define", f"_topdir {BUILD}"]
    words += [
        "--define",
        "_rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm",
        "--define",
        f"dist {config_opts['dist']}",
    ]
    words += [
        word
        for name in ("define", "with", "without")
        for value in vars(options)[name]
        for word in (f"--{name}", value)
    ]
    command = f"{config_opts['rpmbuild_command']} {shlex.join(words)}"
    with (
        subprocess.Popen([*box, "bash", "-c", command], stdout=subprocess.PIPE, text=True) as process,
        Path(options.resultdir, "build.log").open("a") as log,
    ):
        log.write(f"Mock Version: 6.7\nENTER ['do_with_status']()\nExecuting command: {command!r}\n")
        for line in process.stdout:
            print(line, end="", flush=True)
            log.write(line.lstrip("\n"))
        log.write(TRACEBACK if process.wait() else "Child return code was: 0\n")
    if process.returncode:
        sys.exit("Finish: clean chroot\nERROR: Command failed:")
    for rpm in top.glob("*RPMS/*.rpm"):
        shutil.copy(rpm, options.resultdir)


def install_requirements(srpm):
    needs = subprocess.check_output(["rpm", "-qpR", srpm], text=True).splitlines()
    if needs := [requirements for requirements in needs if not requirements.startswith("rpmlib(")]:
        (root / "dnf.conf").write_text(config_opts["dnf.conf"])
        dnf = [
            "dnf",
            "-y",
            "--noplugins",
            f"--config={root}/dnf.conf",
            f"--installroot={root}",
            "--releasever=1",
        ]
        as_root = ["unshare", "--map-root-user"] if os.geteuid() else []
        if subprocess.run([*as_root, *dnf, "install", *needs]).returncode:
            sys.exit(30)


if options.debug_config:
    print(f"config_opts['config_file'] = {str(config_file)!r}")
    print(f"config_opts['isolation'] = {config_opts['isolation']!r}")
elif options.shell:
    sys.exit(subprocess.run([*create_sandbox_command(), "sh", "-c", options.shell]).returncode)
elif options.chroot:
    sys.exit(subprocess.run([*create_sandbox_command(), *options.command]).returncode)
elif options.scrub or options.clean:
    shutil.rmtree(root, ignore_errors=True)
else:
    for directory in (top / "SPECS", top / "SOURCES", Path(options.resultdir)):
        directory.mkdir(parents=True, exist_ok=True)
    Path(options.resultdir, "root.log").write_text("DEBUG buildroot.py: rootdir\n")
    if options.buildsrpm:
        shutil.copy(options.spec, top / "SPECS")
        shutil.copytree(options.sources, top / "SOURCES", dirs_exist_ok=True)
    else:
        unpack = [
            "rpm",
            "-i",
            "--nodeps",
            f"--dbpath={root}/db",
            "--define",
            f"_topdir {top}",
            options.rebuild,
        ]
        subprocess.run(unpack, check=True, capture_output=True)
    (spec,) = os.listdir(top / "SPECS")
    run_rpmbuild("-bs", spec)
    if options.rebuild:
        install_requirements(options.rebuild)
        Path(options.resultdir, "installed_pkgs.log").write_text(
            "bash-5.3.0-2.fc43.x86_64 1753200000 8824000 0f3c installed\n"
            "gpg-pubkey-31645531-66b6dccf 1723260000 0 (none) installed\n"
        )
        run_rpmbuild("-bb", spec)
