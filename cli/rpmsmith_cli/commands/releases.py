"""`promote` and `project check`."""

import sys
from argparse import Namespace

from rpmsmith_backend.formatting import format_nevra, format_uninstallable
from rpmsmith_backend.responses import ChrootCheck
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json


def promote_builds(options: Namespace) -> None:
    result = create_client(options).promote(
        options.ids, options.to, force=options.force, public=options.public
    )
    if options.json:
        print_json(result)
        return
    for build in result["builds"]:
        verb = "is now" if build["new"] else "was already"
        chroots = ", ".join(build["chroots"])
        print(f"Build {build['source']} {verb} build {build['id']} in {result['project']}: {chroots}")
    for chroot, packages in result["uninstallable"].items():
        for package in packages:
            print(f"rpmsmith: warning: {chroot}: {format_uninstallable(package)}", file=sys.stderr)


def check_project(options: Namespace) -> int:
    check = create_client(options).check_project(options.project, options.chroot, devel=options.devel)
    if options.json:
        print_json(check)
    else:
        for chroot in check["chroots"]:
            _print_check(chroot)
        if not check["chroots"]:
            print(f"{check['project']} has no {'devel ' * check['devel']}repository")
    return int(any(each["uninstallable"] or each["error"] for each in check["chroots"]))


def _print_check(check: ChrootCheck) -> None:
    if check["error"]:
        print(f"{check['chroot']}: cannot be checked: {check['error']}")
        return
    scope = "" if check["chroot_known"] else " (checked only against the project's own packages)"
    if failure_count := len(check["uninstallable"]):
        print(
            f"{check['chroot']}: {failure_count} of {check['packages']} packages cannot be installed{scope}"
        )
    else:
        print(
            f"{check['chroot']}: {check['packages']} of {check['packages']} packages can be installed{scope}"
        )
    for package in check["uninstallable"]:
        print(f"  {format_nevra(package)}", *(f"    {line}" for line in package["problems"]), sep="\n")
