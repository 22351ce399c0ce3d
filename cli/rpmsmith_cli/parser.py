"""Every command and option. `handler` is the "module:function", below `commands`, that runs a command."""

from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

STATES = ("pending", "starting", "running", "succeeded", "failed", "canceled", "skipped")
PATH_COMPLETERS = {"FILE": "file", "RPM": "file", "PATH": "file", "DIR": "directory"}  # shtab's, by metavar


class _VersionAction(Action):
    """Unlike argparse's own, it imports the slow `importlib.metadata` only if the option is given."""

    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"rpmsmith {version('rpmsmith')}")
        parser.exit()


def create_parser(arguments: Sequence[str] = ()) -> ArgumentParser:
    """If `arguments` run a frequent command, omit the other groups, whose parsers take time to create."""
    root = ArgumentParser(
        prog="rpmsmith", description="Build, sign and publish RPMs.", parents=[_get_global_parser()]
    )
    root.add_argument("--version", action=_VersionAction, nargs=0, help="print the version, and exit")
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    with suppress(ArgumentError):  # `root` reports it
        arguments = _get_global_parser().parse_known_args(arguments)[1]
    frequent_commands = {
        "add": _add_release_commands,
        "build": _add_build_command,
        "project": _add_project_commands,
        "repo": _add_repo_command,
    }
    if arguments and (add_command := frequent_commands.get(arguments[0])):
        add_command(commands)
        return root
    for add_commands in (
        _add_build_command,
        _add_chroot_commands,
        _add_status_commands,
        _add_control_commands,
        _add_debugging_commands,
        _add_signing_commands,
        _add_repo_command,
        _add_project_commands,
        _add_publish_command,
        _add_release_commands,
        _add_daemon_commands,
        _add_operator_commands,
        _add_setup_commands,
    ):
        add_commands(commands)
    return root


@cache
def _get_global_parser() -> ArgumentParser:
    """Return the options that are accepted both before and after the command."""
    parser = ArgumentParser(add_help=False, argument_default=SUPPRESS, exit_on_error=False)
    group = parser.add_argument_group("global options")
    state_help = "the state directory (default: $RPMSMITH_STATE_DIR, or ~/.local/state/rpmsmith)"
    _add_path(group, "--state-dir", metavar="DIR", help=state_help)
    _add_path(group, "--config", metavar="FILE", help="the configuration file (default: $RPMSMITH_CONFIG)")
    group.add_argument(
        "--url", help="a remote daemon (default: $RPMSMITH_URL), with the token $RPMSMITH_TOKEN"
    )
    return parser


def _add_command(
    commands: Any, name: str, handler: str, summary: str, *, json: bool = False, creates_state: bool = True
) -> ArgumentParser:
    """Pass `creates_state=False` if the command only reads, or has nothing to do in a new state directory."""
    parser: ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, parents=[_get_global_parser()]
    )
    parser.set_defaults(handler=handler, creates_state=creates_state)
    if json:
        parser.add_argument("--json", action="store_true", help="print one JSON value")
    return parser


def _add_command_group(commands: Any, name: str, summary: str) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary, parents=[_get_global_parser()])
    return parser.add_subparsers(title="commands", metavar="COMMAND", required=True)


def _add_path(parser: Any, *names: str, metavar: str, **options: Any) -> None:
    """Add an argument that the shell completes with file or directory names."""
    parser.add_argument(*names, metavar=metavar, **options).complete = PATH_COMPLETERS[metavar]


def _add_project_option(parser: ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("-p", "--project", required=required, metavar="OWNER/PROJECT")


def _add_wait_options(parser: ArgumentParser) -> None:
    waiting = parser.add_mutually_exclusive_group()
    waiting.add_argument("--nowait", action="store_true", help="return once the build is accepted")
    parser.add_argument("-q", "--quiet", action="store_true", help="do not show the logs while waiting")
    waiting.add_argument(
        "--cancel-on-exit", action="store_true", help="cancel the build if this command is interrupted"
    )


def _add_build_command(commands: Any) -> None:
    build = _add_command(
        commands,
        "build",
        "build:submit_build",
        "build specs, source RPMs or checkouts, and publish them",
        json=True,
    )
    _add_project_option(build)
    _add_wait_options(build)
    add = build.add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    _add_path(
        build,
        "files",
        nargs="+",
        metavar="FILE",
        help="a spec, a source RPM or the URL of one, a directory, a git URL[#REF[:DIR]] "
        "or a .toml manifest; several are variants of one build",
    )
    add(
        "-r",
        "--chroot",
        dest="chroots",
        metavar="CHROOT",
        **repeatable,
        help="see `chroot list` (default: the host's own)",
    )
    _add_path(build, "--sources", metavar="DIR", help="the sources (default: from each spec's directory)")
    _add_path(
        build, "--spec", metavar="PATH", help="the spec in each directory or git URL (default: the nearest)"
    )
    add(
        "--archive",
        choices=("auto", "always", "never"),
        default="auto",
        help="whether a checkout is archived as its spec's first source (default: if it has the project)",
    )
    add("--keep-release", action="store_true", help="do not add a checkout's commit to its Release")
    add("--lookaside", metavar="URL", help="dist-git's lookaside cache: fedora, centos-stream or a URL")
    add("-D", "--define", dest="defines", metavar="'NAME VALUE'", **repeatable, help="define an rpm macro")
    add("--with", dest="with_options", metavar="OPTION", **repeatable, help="enable a %%bcond")
    add("--without", dest="without_options", metavar="OPTION", **repeatable, help="disable a %%bcond")
    add(
        "--input",
        dest="inputs",
        metavar="MACRO=DIR|/PATH=DIR",
        **repeatable,
        help="upload DIR, and expose it to the specs at %%{MACRO} or /PATH",
    )
    add("--chain", action="store_true", help="the packages may need each other; they can be in any order")
    add("--binary-only", action="store_true", help="write no source RPM")
    add("--name", help="the build's name (default: the first package's)")
    add("--repo", dest="repos", metavar="URL|DIR", **repeatable, help="another repository for BuildRequires")
    add("--network", action="store_true", help="let the build reach the network")
    add("--devel", action="store_true", help="publish in the devel/ repository only")
    add("--tag", dest="tags", metavar="TAG", **repeatable, help="use a pool that has this tag")
    add("--timeout", type=int, metavar="SECONDS", help="the time limit (default: limits.timeout)")
    add("--priority", type=int, default=0, metavar="N", help="from -100 to 100; higher starts first")
    add("--background", action="store_true", help="start only when no normal build can start")
    add("--after", type=int, metavar="ID", help="wait until that build has succeeded")
    add("--label", dest="labels", metavar="KEY=VALUE", **repeatable, help="attach a label to the build")
    _add_debugging_options(build)


def _add_debugging_options(build: ArgumentParser) -> None:
    add = build.add_argument_group("debugging").add_argument
    add("--scratch", action="store_true", help="build, but sign and publish nothing")
    add("--keep", action="store_true", help="keep a failed build's builder, for `shell`")
    add("--keep-for", type=int, metavar="SECONDS", help="keep it this long (default: limits.keep_time)")
    add("--nocheck", action="store_true", help="skip %%check")
    add(
        "--env",
        dest="variables",
        metavar="NAME[=VALUE]",
        action="append",
        default=[],
        help="set an environment variable for the spec (default VALUE: this shell's)",
    )


def _add_chroot_commands(commands: Any) -> None:
    chroots = _add_command_group(commands, "chroot", "manage the distributions that builds can target")
    _add_command(chroots, "list", "chroots:list_chroots", "list the chroots", json=True, creates_state=False)
    add_chroot = _add_command(chroots, "add", "chroots:add_chroot", "define a chroot with a clean build root")
    add = add_chroot.add_argument
    repeatable: dict[str, Any] = {"action": "append", "required": True}
    add("name", metavar="NAME", help="NAME-RELEASE-ARCH, such as acme-1-x86_64")
    add("--repo", dest="repos", metavar="URL", **repeatable, help="also metalink=URL, mirrorlist=URL or DIR")
    _add_path(
        add_chroot, "--gpgkey", dest="gpgkeys", metavar="FILE", **repeatable, help="an armoured public key"
    )
    add("--base", metavar="PACKAGE", **repeatable, help="a package or @GROUP to install in every build root")
    add(
        "-D",
        "--define",
        dest="defines",
        metavar="'NAME VALUE'",
        action="append",
        default=[],
        help="define an rpm macro in every build",
    )
    remove = _add_command(
        chroots, "remove", "chroots:remove_chroot", "remove an added chroot's definition", creates_state=False
    )
    remove.add_argument("name", metavar="NAME")


def _add_status_commands(commands: Any) -> None:
    status = _add_command(
        commands,
        "status",
        "status:show_status",
        "show a build, or the queue and the latest builds",
        json=True,
        creates_state=False,
    )
    status.add_argument("id", nargs="?", type=int, metavar="ID")
    status.add_argument("--wait", action="store_true", help="wait until the build, or every build, has ended")
    _add_project_option(status, required=False)
    status.add_argument("--state", choices=STATES)
    status.add_argument("--owner")
    status.add_argument("--package", metavar="NAME")
    status.add_argument("--label", dest="labels", metavar="KEY=VALUE", action="append", default=[])
    status.add_argument("--limit", type=int, default=20, metavar="N", help="number of builds (default: 20)")

    logs = _add_command(
        commands,
        "logs",
        "logs:show_logs",
        "show a build's backend.log, or the daemon's log",
        creates_state=False,
    )
    logs.add_argument("id", nargs="?", type=int, metavar="ID")
    logs.add_argument("-f", "--follow", action="store_true", help="keep printing new lines")
    logs.add_argument("--builder", action="store_true", help="show builder-live.log")
    logs.add_argument("--json", action="store_true", help="print the daemon's log as JSON lines")
    logs.add_argument("-r", "--chroot", help="only this chroot")
    _add_project_option(logs, required=False)
    logs.add_argument(
        "--level", choices=("info", "warning", "error"), default="info", help="the daemon log's minimum level"
    )

    events = _add_command(
        commands,
        "events",
        "events:list_events",
        "list the recorded bus messages",
        json=True,
        creates_state=False,
    )
    events.add_argument(
        "-f", "--follow", action="store_true", help="keep printing; with --json, one object per line"
    )
    events.add_argument("--build", type=int, metavar="ID")
    events.add_argument("--after", type=int, default=0, metavar="SEQUENCE")
    events.add_argument("--resend", action="store_true", help="send them again, and retry parked updates")
    events.add_argument("--broker", metavar="NAME", help="with --resend: only to this broker")


def _add_control_commands(commands: Any) -> None:
    cancel = _add_command(
        commands, "cancel", "control:cancel_build", "stop a build", json=True, creates_state=False
    )
    retry = _add_command(
        commands,
        "retry",
        "build:retry_build",
        "submit a finished build again, as a new one",
        json=True,
        creates_state=False,
    )
    retry.add_argument("--failed", action="store_true", help="reuse the chroots and variants that succeeded")
    delete = _add_command(
        commands,
        "delete",
        "control:delete_build",
        "remove a build from the repodata and the disk",
        creates_state=False,
    )
    for parser in (cancel, retry, delete):
        parser.add_argument("id", type=int, metavar="ID")
    _add_wait_options(retry)


def _add_debugging_commands(commands: Any) -> None:
    add_command = partial(_add_command, commands, creates_state=False)
    shell = add_command("shell", "shell:open_shell", "open a terminal on a failed build's kept builder")
    release = add_command("release", "shell:release_builders", "release a failed build's kept builders")
    download = add_command("download", "download:download_results", "copy a build's RPMs", json=True)
    provenance = add_command(
        "provenance", "provenance:show_provenance", "show what a build was made from", json=True
    )
    for parser in (shell, release, download, provenance):
        parser.add_argument("id", type=int, metavar="ID")
        parser.add_argument("-r", "--chroot", help="only this chroot")
    shell.add_argument("--variant", metavar="NAME", help="(default: the first that failed)")
    shell.add_argument("command", nargs="*", metavar="COMMAND", help="after --: run this instead of a shell")
    _add_path(download, "-o", "--output", metavar="DIR", default=".", help="(default: the current directory)")
    download.add_argument("--logs", action="store_true", help="copy the logs too, as for a failed build")


def _add_signing_commands(commands: Any) -> None:
    sign = _add_command(commands, "sign", "keys:sign_rpms", "sign RPM files with a project's key")
    _add_project_option(sign)
    _add_path(sign, "rpms", nargs="+", metavar="RPM")

    keys = _add_command_group(commands, "key", "manage signing keys")
    _add_command(keys, "list", "keys:list_keys", "list the projects' keys", json=True, creates_state=False)
    _add_project_option(
        _add_command(keys, "export", "keys:export_key", "print the armoured public key", creates_state=False)
    )
    _add_project_option(
        _add_command(keys, "extend", "keys:extend_key", "move the key's expiry five years ahead")
    )
    _add_project_option(
        _add_command(
            keys, "rotate", "keys:rotate_key", "create a new key, and sign the project's RPMs with it"
        )
    )
    _add_project_option(
        _add_command(
            keys, "resign", "keys:resign_project", "sign the project's RPMs again with its current key"
        )
    )
    import_key = _add_command(
        keys, "import", "keys:import_key", "use an existing secret key, and sign the project's RPMs with it"
    )
    _add_project_option(import_key)
    _add_path(import_key, "file", metavar="FILE", help="the secret key, or - for standard input")


def _add_repo_command(commands: Any) -> None:
    repo = _add_command(
        commands,
        "repo",
        "repo:update_repository",
        "update a repository; a full run unless options name the changes",
    )
    add = repo.add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    _add_path(repo, "directory", metavar="DIR")
    add("--add", metavar="SUBDIR", **repeatable, help="index the RPMs below it")
    add("--delete", metavar="SUBDIR", **repeatable, help="unlist it, then remove it")
    _add_path(repo, "--rpms-to-remove", metavar="PATH", **repeatable, help="unlist one file, then remove it")
    add("--devel", action="store_true", help="write devel/repodata")
    add("--no-appstream-metadata", action="store_true", help="keep the AppStream records as they are")
    for flag in ("--do-stat", "--batched", "--log-to-stdout"):
        add(flag, action="store_true", help="accepted for compatibility with copr-repo; has no effect")


def _add_publish_command(commands: Any) -> None:
    summary = "copy a project's repositories to a directory or to S3"
    publish = _add_command(
        commands, "publish", "publish:publish_project", summary, json=True, creates_state=False
    )
    _add_project_option(publish)
    add = publish.add_argument
    add("destination", nargs="?", metavar="DIR|s3://BUCKET/PREFIX", help="(default: the configured ones)")
    add("--public-url", metavar="URL", help="where clients see the destination")
    add("--grace-period", type=float, metavar="SECONDS", help="how long old files are kept (default: a day)")
    add("--allow-private", action="store_true", help="publish the project even if it is private")
    add("--repair", action="store_true", help="list the destination, and send again what it has lost")


def _add_daemon_commands(commands: Any) -> None:
    serve = _add_command(commands, "serve", "daemon:run_daemon", "run the whole daemon in the foreground")
    serve.add_argument(
        "--listen", metavar="HOST:PORT", help="also serve HTTP on this address; :PORT is loopback"
    )
    serve.add_argument("--on-demand", action="store_true", help=SUPPRESS)
    _add_command(commands, "worker", "daemon:run_workers", "run more slots, on this or another host")
    drain = _add_command(
        commands, "drain", "control:start_drain", "start no new task; builds are still accepted"
    )
    drain.add_argument("--wait", action="store_true", help="wait until no task is running")
    _add_command(commands, "resume", "control:end_drain", "end a drain", creates_state=False)

    tokens = _add_command_group(commands, "token", "manage API tokens")
    create = _add_command(tokens, "create", "tokens:create_token", "create a token, and print it")
    create.add_argument("name")
    create.add_argument(
        "--owner", dest="owners", action="append", default=[], help="limit it to these owners"
    )
    create.add_argument(
        "--read-only", action="store_true", help="let it read private projects, and change nothing"
    )
    _add_command(tokens, "list", "tokens:list_tokens", "list the tokens", json=True, creates_state=False)
    _add_command(tokens, "revoke", "tokens:revoke_token", "revoke a token", creates_state=False).add_argument(
        "name"
    )

    completion = _add_command(
        commands, "completion", "completion:print_completion", "print a shell's completion script"
    )
    completion.add_argument("shell", choices=("bash", "zsh", "tcsh"))


def _add_operator_commands(commands: Any) -> None:
    add_command = partial(_add_command, json=True, creates_state=False)
    builders = add_command(
        commands, "builders", "builders:list_builders", "show each host's health, tasks and last error"
    )
    changes = builders.add_subparsers(title="commands", metavar="COMMAND")
    for parser in (
        add_command(changes, "disable", "builders:disable_builder", "give a host no new task", json=False),
        add_command(
            changes, "enable", "builders:enable_builder", "give a disabled host tasks again", json=False
        ),
    ):
        parser.add_argument("host", metavar="HOST")
        # Without a default, so that `builders --json disable HOST` works too.
        parser.add_argument("--json", action="store_true", default=SUPPRESS, help="print one JSON value")
    add_command(commands, "tickets", "builders:list_tickets", "list the resalloc tickets that are held")
    actions = _add_command_group(commands, "action", "manage the operations on projects")
    add_command(actions, "list", "actions:list_actions", "list the unfinished and the failed actions")
    retry = add_command(actions, "retry", "actions:retry_action", "run a failed action again")
    retry.add_argument("id", type=int, metavar="ID")
    retry.add_argument("--frontend", action="store_true", help="ID is the Copr frontend's id of any action")
    add_command(commands, "reload", "control:reload_config", "apply the configuration file, as SIGHUP does")
    usage = add_command(commands, "usage", "usage:show_usage", "show disk space and builder time")
    usage.add_argument("--by", choices=("owner", "project"), default="owner", help="(default: owner)")
    audit = add_command(commands, "audit", "audit:list_entries", "show who changed what")
    _add_project_option(audit, required=False)
    audit.add_argument(
        "--limit", type=int, default=100, metavar="N", help="the newest N entries (default: 100)"
    )


def _add_project_commands(commands: Any) -> None:
    projects = _add_command_group(commands, "project", "manage whole projects")
    _add_command(
        projects, "list", "projects:list_projects", "list the projects", json=True, creates_state=False
    )
    fork = _add_command(
        projects, "fork", "projects:fork_project", "copy a project's packages, signed with the copy's key"
    )
    delete = _add_command(
        projects, "delete", "projects:delete_project", "remove a project and its builds; its key is kept"
    )
    regenerate = _add_command(
        projects,
        "regenerate",
        "projects:regenerate_repositories",
        "rebuild the repodata, and publish the builds in devel/",
    )
    comps = _add_command(projects, "comps", "projects:set_comps", "set or remove a chroot's package groups")
    branch = _add_command(
        projects, "branch", "projects:branch_chroot", "start a chroot with another chroot's packages"
    )
    show = _add_command(
        projects,
        "show",
        "projects:show_project",
        "show a project's repositories",
        json=True,
        creates_state=False,
    )
    update = _add_command(projects, "set", "projects:set_visibility", "make a project private or public")
    packages = _add_command(
        projects,
        "packages",
        "projects:list_packages",
        "list a project's RPMs",
        json=True,
        creates_state=False,
    )
    check = _add_command(
        projects,
        "check",
        "releases:check_project",
        "list the packages that cannot be installed",
        json=True,
        creates_state=False,
    )
    check.add_argument("-r", "--chroot", help="only this chroot")
    check.add_argument("--devel", action="store_true", help="the devel/ repositories instead")
    for parser in (fork, delete, regenerate, comps, branch, show, update, packages, check):
        parser.add_argument("project", metavar="OWNER/PROJECT")
    packages.add_argument("-r", "--chroot", help="only this chroot")
    packages.add_argument("--name", help="only the RPMs with this name")
    packages.add_argument("--latest", action="store_true", help="only the highest version of each")
    packages.add_argument("--devel", action="store_true", help="the devel/ repositories instead")
    visibility = update.add_mutually_exclusive_group(required=True)
    visibility.add_argument("--private", action="store_true", help="require a token for its owner")
    visibility.add_argument("--public", action="store_true", help="let everyone read it")
    fork.add_argument("destination", metavar="NEW_OWNER/PROJECT")
    fork.add_argument("--public", action="store_true", help="let the fork of a private project be public")
    delete.add_argument("-r", "--chroot", help="only this chroot")
    regenerate.add_argument("-r", "--chroot", help="only this chroot")
    regenerate.add_argument("--devel", action="store_true", help="the devel/ repository instead")
    regenerate.add_argument("--appstream", action="store_true", help="generate AppStream data too")
    comps.add_argument("-r", "--chroot", required=True)
    groups = comps.add_mutually_exclusive_group(required=True)
    _add_path(groups, "--file", metavar="FILE", help="publish this comps.xml")
    groups.add_argument("--remove", action="store_true", help="remove the groups")
    branch.add_argument("source", metavar="CHROOT")
    branch.add_argument("destination", metavar="NEW_CHROOT")

    prune = _add_command(
        commands, "prune", "projects:prune_projects", "remove superseded packages and old builds", json=True
    )
    _add_project_option(prune, required=False)
    prune.add_argument("--days", type=float, help="keep builds younger than this (default: prune.days)")
    prune.add_argument("--dry-run", action="store_true", help="only list what would be removed")
    prune.add_argument(
        "--finalized", action="store_true", help="also a frontend's chroots that have had their final pruning"
    )
    prune.add_argument("-j", "--jobs", type=int, default=4, metavar="N", help="projects at once (default: 4)")


def _add_release_commands(commands: Any) -> None:
    add_rpms = _add_command(
        commands, "add", "build:add_rpms", "sign and publish ready RPMs, as a build", json=True
    )
    _add_project_option(add_rpms)
    _add_wait_options(add_rpms)
    _add_path(add_rpms, "rpms", nargs="+", metavar="RPM", help="a file, or a directory of them")
    add = add_rpms.add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    add("-r", "--chroot", dest="chroots", metavar="CHROOT", **repeatable, help="(default: as for `build`)")
    add("--name", help="the build's name (default: that of the RPMs' source package)")
    add("--devel", action="store_true", help="publish in the devel/ repository only")
    add("--after", type=int, metavar="ID", help="wait until that build has succeeded")
    add("--label", dest="labels", metavar="KEY=VALUE", **repeatable, help="attach a label to the build")

    promote = _add_command(
        commands,
        "promote",
        "releases:promote_builds",
        "copy builds to another project, signed with its key",
        json=True,
        creates_state=False,
    )
    promote.add_argument("ids", nargs="+", type=int, metavar="ID")
    promote.add_argument("--to", required=True, metavar="OWNER/PROJECT")
    promote.add_argument("--force", action="store_true", help="even if they cannot be installed there")
    promote.add_argument("--public", action="store_true", help="let a private project's builds become public")


def _add_setup_commands(commands: Any) -> None:
    _add_command(
        commands,
        "doctor",
        "doctor:run_doctor",
        "check this installation, and suggest fixes",
        json=True,
        creates_state=False,
    )
    backup = _add_command(
        commands, "backup", "backup:create_backup", "save the database and the keys", creates_state=False
    )
    restore = _add_command(
        commands, "restore", "backup:restore_backup", "restore a backup into a new state directory"
    )
    for parser in (backup, restore):
        _add_path(parser, "file", metavar="FILE")

    configs = _add_command_group(commands, "config", "work with configuration files")
    convert = _add_command(configs, "import", "config:import_config", "convert a copr-be.conf to TOML")
    _add_path(convert, "file", metavar="FILE")
    _add_path(convert, "--msgbuses", metavar="DIR", help="Copr's bus files (default: msgbuses, beside FILE)")
    _add_path(convert, "--pulp-config", metavar="FILE", help="Copr's cli.toml (default: in ~/.config/pulp)")

    image = _add_command(
        commands,
        "image",
        "image:create_image",
        "create an image for a qemu pool from this host's repositories",
    )
    _add_path(image, "file", metavar="PATH", help="the directory to create")
    image.add_argument(
        "--package", dest="packages", action="append", default=[], help="also install this package"
    )
    image.add_argument("--size", default="20 GiB", help="the size of its sparse disk")
