"""The checks of one built RPM: its digests, and the mistakes in a spec that keep it from installing."""

from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from rpmsmith_signer.digests import check_digests
from rpmsmith_signer.header import Nevra, RpmFile, open_package
from rpmsmith_worker.results.shell_scripts import find_macro_command, find_syntax_error

BASENAMES, OLD_FILENAMES = 1117, 1027
MAX_EPOCH = 2**31 - 1  # rpm stores 32 unsigned bits, but dnf 4 crashes on more than 31
# The tags of each kind of scriptlet: its text, its interpreter and its flags.
SCRIPTLET_TAGS = {
    "%pretrans": (1151, 1153, 5024),
    "%pre": (1023, 1085, 5020),
    "%post": (1024, 1086, 5021),
    "%posttrans": (1152, 1154, 5025),
    "%preuntrans": (5103, 5105, 5107),
    "%preun": (1025, 1087, 5022),
    "%postun": (1026, 1088, 5023),
    "%postuntrans": (5104, 5106, 5108),
    "trigger": (1065, 1092, 5027),
    "file trigger": (5066, 5067, 5068),
    "transaction file trigger": (5076, 5077, 5078),
}
EXPANDED_AT_INSTALL = 0b11  # the flags of the options -e and -q
SHELLS = (b"sh", b"bash", b"dash")


class RpmInfo(NamedTuple):
    nevra: Nevra
    has_files: bool


def inspect_rpm(path: Path) -> RpmInfo:
    """Raise BadRpm if the file is corrupt or cannot be installed."""
    check_digests(path)
    with open_package(path) as package:
        nevra = package.get_nevra()
        if (nevra.epoch or 0) > MAX_EPOCH:
            raise package.create_error(f"its epoch {nevra.epoch} is above {MAX_EPOCH}, the limit of dnf")
        _check_scriptlets(package)
        return RpmInfo(nevra, BASENAMES in package.header or OLD_FILENAMES in package.header)


def _check_scriptlets(package: RpmFile) -> None:
    header = package.header
    for kind, (text_tag, interpreter_tag, flags_tag) in SCRIPTLET_TAGS.items():
        for script, interpreter, flags in zip_longest(
            header.list_strings(text_tag),
            header.list_strings(interpreter_tag),
            header.list_integers(flags_tag),
        ):
            is_shell = (interpreter or b"sh").rpartition(b"/")[2] in SHELLS
            is_literal = not (flags or 0) & EXPANDED_AT_INSTALL
            if not (script and is_shell and is_literal):
                continue
            if macro := find_macro_command(script):
                raise package.create_error(
                    f"its {kind} scriptlet would run {macro} as a command, because the builder does not "
                    "define that macro. Add the package that defines it to BuildRequires, and build in a "
                    "clean root (-r)"
                )
            if error := find_syntax_error(script):
                raise package.create_error(
                    f"its {kind} scriptlet is not a valid shell script, for example because a macro "
                    f"expanded to nothing: {error}"
                )
