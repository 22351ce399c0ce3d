"""Build the example, and print the command that installs it."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

RPMSMITH = Path(sys.executable).with_name("rpmsmith")
PROJECT = "demo/greeting"

command = ["build", "-p", PROJECT, "examples/greeting/greeting.spec"]
print("$ .venv/bin/rpmsmith", *command, flush=True)
if status := subprocess.call([RPMSMITH, *command]):
    sys.exit(status)

latest = subprocess.check_output([RPMSMITH, "status", "-p", PROJECT, "--limit=1", "--json"])
repo = json.loads(latest)["builds"][0]["tasks"][0]["repo_dir"]
dnf = [*["sudo"] * bool(os.geteuid()), "dnf", "--refresh", f"--setopt=reposdir={repo}"]
dnf.append(f"--repo=rpmsmith:{PROJECT.replace('/', ':')}")  # the directory has two .repo files for it
if subprocess.run(["rpm", "-q", "rpm"], capture_output=True).returncode:
    # This system does not use RPM, so the package is installed into a separate root directory.
    dnf += [f"--installroot={Path.home()}/greeting-root", "--releasever=1"]
print(
    f"\nThe signed repository is {repo}\nInstall from it with:\n  {shlex.join([*dnf, 'install', 'greeting'])}"
)
