"""Derive from an expanded %prep section the top directory that the first source's archive must have."""

import re
import shlex
from argparse import ArgumentError, ArgumentParser
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

UNPACKERS = {"rpmuncompress", "tar", "gtar", "bsdtar", "unzip", "7za", "7z"}
UNPACKERS |= {"gzip", "gunzip", "zcat", "bzip2", "lbzip2", "xz", "zstd", "pigz"}  # before `| tar`
SEPARATORS = {";", "&&", "||", "|"}


def find_archive_prefix(prep: str, file_name: str, candidates: Sequence[str]) -> str:
    """Return the directory in which `prep` expects the files of the archive `file_name`, or "" for none.

    `candidates` are the conventional names of that directory, and the first is %setup's default.
    rpm 4.18 and later expand %setup into shell commands, and earlier versions leave it.
    """
    commands = list(_iter_commands(prep))
    for index, command in enumerate(commands):
        if command[0] == "%setup":
            if not (options := _parse_setup(command[1:])):
                continue
            is_in_new_directory, directory = options
            if not is_in_new_directory:
                return _normalize(directory or candidates[0]) or candidates[0]
        elif PurePosixPath(command[0]).name in UNPACKERS and _has_file(command, file_name):
            if any(word.startswith("--strip") for word in command):
                return candidates[0]
            is_in_new_directory = _is_in_new_directory(commands[:index]) or _has_destination(command)
            if not is_in_new_directory:
                return _find_entered_directory(commands[index + 1 :]) or candidates[0]
        else:
            continue
        # An archive that needs a directory made for it has no top directory, unless a later command uses one.
        used_names = {
            word.removeprefix("./").split("/")[0] for later in commands[index + 1 :] for word in later
        }
        return next((candidate for candidate in candidates if candidate in used_names), "")
    return candidates[0]


def _iter_commands(script: str) -> Iterator[list[str]]:
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|")
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:  # a quotation that continues on the next line
            continue
        command: list[str] = []
        for word in (*words, ";"):
            if word not in SEPARATORS:
                command.append(word)
            elif command:
                yield command
                command = []


def _parse_setup(arguments: list[str]) -> tuple[bool, str | None] | None:
    """Return the values of -c and -n, or None if this %setup does not unpack source 0."""
    parser = ArgumentParser(add_help=False, exit_on_error=False)
    for flag in "cDTq":
        parser.add_argument(f"-{flag}", action="store_true")
    parser.add_argument("-n")
    for flag in "ab":
        parser.add_argument(f"-{flag}", action="append", default=[])
    try:
        options, _ = parser.parse_known_args(arguments)
    except ArgumentError:
        return None
    if options.T and "0" not in options.a + options.b:
        return None
    return options.c or "0" in options.a, options.n


def _has_file(command: list[str], file_name: str) -> bool:
    """rpm does not always quote the path, so a space in `file_name` may have split it."""
    return bool(re.search(rf"[/ ]{re.escape(file_name)}( |$)", " ".join(command)))


def _has_destination(command: list[str]) -> bool:
    option = "-d" if command[0].endswith("unzip") else "-C" if command[0].endswith("tar") else None
    return option in command or any(word.startswith("--directory") for word in command)


def _is_in_new_directory(earlier_commands: list[list[str]]) -> bool:
    """Whether the working directory is below the build directory, as it is after an unexpanded %setup."""
    changes = [command for command in earlier_commands if command[0] in ("cd", "pushd", "%setup")]
    return bool(changes) and (changes[-1][0] == "%setup" or bool(_normalize(changes[-1][-1])))


def _find_entered_directory(commands: list[list[str]]) -> str | None:
    for command in commands:
        if command[0] in ("cd", "pushd", "mv") and len(command) > 1:
            operands = [word for word in command[1:] if not word.startswith("-")]
            if operands and (directory := _normalize(operands[0])):
                return directory
    return None


def _normalize(directory: str) -> str | None:
    """Return the first component: with `-n tool-1/python`, the project has the directory `python`."""
    path = PurePosixPath(directory)
    if path.is_absolute() or not path.parts or path.parts[0] == ".." or "$" in path.parts[0]:
        return None
    return re.sub(r"[*?]", "0", path.parts[0])  # a name that the pattern matches
