"""The bodies of API requests."""

from dataclasses import dataclass, field
from typing import Annotated

from rpmsmith_backend.names import OWNER, WORD
from rpmsmith_backend.validation import Constraint, Strict

MAX_BODY_SIZE = 8 * 2**20  # except that of an upload
SNAPSHOT_MACRO = "rpmsmith_snapshot"  # replaces the build's id in an %autorelease that has no git history

Id = Annotated[int, Constraint(strict=True, ge=0, le=2**62)]
Flag = Annotated[bool, Constraint(strict=True)]
Word = Annotated[
    str, Constraint(pattern=f"^{WORD}$", message="should be at most 100 ASCII letters, digits and _.+-")
]
Owner = Annotated[str, Constraint(pattern=f"^{OWNER}$", message="should be a user or @group")]
Line = Annotated[str, Constraint(pattern=r"^[^\x00-\x1f\x7f]*$", min_length=1, max_length=1000)]
Macro = Annotated[
    str,
    Constraint(
        pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,99}$", message="should be a macro's name: letters, digits and _"
    ),
]
Macros = Annotated[list[Macro], Constraint(max_length=200)]
Defines = Annotated[
    dict[Macro, Annotated[str, Constraint(pattern=r"^[^\x00]*$", min_length=1, max_length=10_000)]],
    Constraint(max_length=200),
]
VariableName = Annotated[
    str,
    Constraint(
        pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,99}$", message="should be a variable's name: letters, digits and _"
    ),
]
Environment = Annotated[
    dict[
        VariableName,
        Annotated[
            str,
            Constraint(
                pattern=r"^[^\x00]*$",
                max_length=10_000,
                message="should be at most 10000 characters, none NUL",
            ),
        ],
    ],
    Constraint(max_length=100),
]
TERMINAL_TYPE = "[A-Za-z0-9_.+-]{1,100}"
LABEL_KEY = "[A-Za-z0-9_][A-Za-z0-9_./-]{0,99}"
LabelKey = Annotated[
    str, Constraint(pattern=f"^{LABEL_KEY}$", message="should be at most 100 ASCII letters, digits and _./-")
]
LabelValue = Annotated[str, Constraint(pattern=r"^[^\x00-\x1f\x7f]*$", max_length=500)]
MAX_LABEL_COUNT = 50
Labels = Annotated[dict[LabelKey, LabelValue], Constraint(max_length=MAX_LABEL_COUNT)]
RepoUrl = Annotated[
    str,
    Constraint(
        pattern=r"^(https?://|file:///)[!-~]+$",
        max_length=1000,
        message="should be an http, https or file URL",
    ),
]


@dataclass(frozen=True)
class Input(Strict):
    """A directory of the upload, which a spec finds through `macro`, at the absolute path `at`, or both."""

    path: Line
    macro: Macro | None = None
    at: Line | None = None


@dataclass(frozen=True)
class Revision(Strict):
    """The git commit of a variant's files, as the client states it. `spec` is a path in the repository."""

    commit: Annotated[str, Constraint(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")]
    url: Line | None = None
    ref: Line | None = None
    spec: Line | None = None
    dirty: Flag = False  # whether the files had uncommitted changes


@dataclass(frozen=True)
class Variant(Strict):
    """One run of rpmbuild. `file` is a spec or a source RPM, and `sources` a directory, in the upload.

    `chroot_sources` replaces `sources` in the chroots that it names.
    """

    file: Line
    name: Word | None = None
    sources: Line | None = None
    defines: Defines = field(default_factory=dict)
    inputs: Annotated[list[Input], Constraint(max_length=200)] = field(default_factory=list)
    chroot_sources: Annotated[dict[Line, Line], Constraint(max_length=200)] = field(default_factory=dict)
    revision: Revision | None = None


@dataclass(frozen=True)
class BuildRequest(Strict):
    """It has either `variants`, which are built, or `rpms`, the paths of ready RPMs in the upload."""

    project: Line
    upload: Annotated[str, Constraint(pattern="^[0-9a-f]{32}$")]
    variants: Annotated[list[Variant], Constraint(max_length=5000)] = field(default_factory=list)
    chroots: Annotated[list[Line], Constraint(max_length=200)] = field(default_factory=list)
    package: Line | None = None
    version: Line | None = None
    submitter: Line | None = None
    defines: Defines = field(default_factory=dict)
    with_options: Macros = field(default_factory=list)
    without_options: Macros = field(default_factory=list)
    binary_only: Flag = False
    repos: Annotated[list[RepoUrl], Constraint(max_length=100)] = field(default_factory=list)
    network: Flag = False
    devel: Flag = False
    tags: Annotated[list[Word], Constraint(max_length=20)] = field(default_factory=list)
    timeout: Annotated[int, Constraint(strict=True, ge=1, le=2**31 - 1)] | None = None
    priority: Annotated[int, Constraint(strict=True, ge=-100, le=100)] = 0
    background: Flag = False
    after: Id | None = None
    chain: Flag = False  # the variants may need each other
    labels: Labels = field(default_factory=dict)
    environment: Environment = field(default_factory=dict, repr=False)  # its values may be secrets
    nocheck: Flag = False
    scratch: Flag = False
    keep: Flag = False
    keep_time: Annotated[int, Constraint(strict=True, ge=1, le=2**31 - 1)] | None = None  # implies `keep`
    rpms: Annotated[list[Line], Constraint(max_length=20_000)] = field(default_factory=list)


@dataclass(frozen=True)
class Terminal(Strict):
    type: Annotated[str, Constraint(pattern=f"^{TERMINAL_TYPE}$")]
    columns: Annotated[int, Constraint(strict=True, ge=0, le=65_535)]
    rows: Annotated[int, Constraint(strict=True, ge=0, le=65_535)]


@dataclass(frozen=True)
class ShellRequest(Strict):
    """One word of `command` is a command line for bash, and several are a program and its arguments."""

    command: Annotated[
        list[Annotated[str, Constraint(pattern=r"^[^\x00]*$")]], Constraint(max_length=1000)
    ] = field(default_factory=list)
    variant: Word | None = None
    terminal: Terminal | None = None


@dataclass(frozen=True)
class PublishRequest(Strict):
    """`destination` is a directory or s3://BUCKET/PREFIX, and defaults to all that are configured."""

    destination: Line | None = None
    public_url: Line | None = None
    grace_period: Annotated[float, Constraint(strict=True, ge=0, allow_inf_nan=False)] | None = None
    allow_private: Flag = False
    repair: Flag = False


@dataclass(frozen=True)
class PromoteRequest(Strict):
    """`force` accepts packages that cannot be installed, and `public` a private project's in a public one."""

    builds: Annotated[list[Id], Constraint(min_length=1, max_length=1000)]
    force: Flag = False
    public: Flag = False


@dataclass(frozen=True)
class TokenRequest(Strict):
    """A token without owners has the operator's permissions."""

    name: Word
    owners: Annotated[list[Owner], Constraint(max_length=1000)] = field(default_factory=list)
    read_only: Flag = False
