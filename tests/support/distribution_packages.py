"""The packages of the test distribution: the host's installed Debian packages, and a few synthetic ones.

They have the traits of Fedora's that make a root hard to create without privileges: usr-merge links,
directories of mode 555, files of mode 000, epochs, a file trigger, a file capability, scriptlets that create
a user, and file, rich and weak dependencies.
"""

import platform
import re
import stat
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.distribution_repository import Directory, File, PackageSpec, Symlink

ARCH = platform.machine()
BASE_DEBS = (
    *("bash", "binutils", "bzip2", "coreutils", "cpio", "diffutils", "file", "findutils", "grep", "gzip"),
    *("libc-bin", "mawk", "patch", "pkgconf", "rpm", "sed", "tar", "util-linux", "xz-utils"),
)
OPTIONAL_DEBS = ("gcc", "libbz2-dev", "make", "passwd", "zlib1g-dev")
# Dependencies that only Debian's packaging tools, maintainer scripts and logins need.
EXCLUDED_DEBS = re.compile(
    r"base-(files|passwd)|debconf.*|debianutils|dpkg|init-system-helpers|install-info|libdpkg-perl"
    r"|libpam-runtime|perl(-base)?|python3.*|systemd.*|usrmerge|util-linux-extra"
)
EXCLUDED_PATHS = re.compile(r"/usr/share/(bug|doc|info|lintian|locale|man)/|/etc/(cron|init|pam)")
RPM_NAMES = {
    "libbz2-dev": "bzip2-devel",
    "libc-bin": "glibc-common",
    "libc6": "glibc",
    "libc6-dev": "glibc-devel",
    "linux-libc-dev": "kernel-headers",
    "mawk": "gawk",
    "passwd": "shadow-utils",
    "xz-utils": "xz",
    "zlib1g": "zlib",
    "zlib1g-dev": "zlib-devel",
}
USR_MERGED_DIRECTORIES = ("bin", "lib", "lib64", "sbin")
# Merged into the imported package of the same name. The links replace dash and update-alternatives.
PACKAGE_OVERLAYS = (
    PackageSpec("bash", provides=["/bin/bash", "/bin/sh"], files={"/usr/bin/sh": Symlink("bash")}),
    PackageSpec("gawk", files={"/usr/bin/awk": Symlink("mawk"), "/usr/bin/gawk": Symlink("mawk")}),
    PackageSpec(
        "gcc", requires=["glibc-devel"], recommends=["zlib-devel"], files={"/usr/bin/cc": Symlink("gcc")}
    ),
    PackageSpec("glibc", provides=["rtld(GNU_HASH)"]),
    PackageSpec(
        "glibc-common", provides=["/sbin/ldconfig"], file_triggers={"/usr/lib": "/usr/sbin/ldconfig"}
    ),
    PackageSpec("rpm", requires=["/bin/sh"]),
)


@dataclass(frozen=True)
class DebianPackage:
    name: str
    version: str
    architecture: str
    dependencies: tuple[str, ...]


def list_debian_packages() -> list[DebianPackage]:
    """BASE_DEBS, OPTIONAL_DEBS and their transitive dependencies, as installed on the host."""
    fields = "${db:Status-Status}\t${Package}\t${Version}\t${Architecture}\t${Provides}"
    query = ["dpkg-query", "--show", "--showformat", fields + "\t${Pre-Depends},${Depends}\n"]
    architectures = ("all", subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip())
    installed, providers = {}, {}
    for line in subprocess.check_output(query, text=True).splitlines():
        status, name, version, architecture, provides, depends = line.split("\t")
        if status == "installed" and architecture in architectures:
            installed[name] = version, architecture, depends
            providers = dict.fromkeys(_parse_names(provides), name) | providers | {name: name}
    names = [*BASE_DEBS, *OPTIONAL_DEBS]
    if missing := [name for name in names if name not in installed]:
        raise RuntimeError(f"the test distribution needs the Debian packages {missing}: run `make dev`")
    packages = []
    for name in names:  # the loop appends to `names`
        version, architecture, depends = installed[name]
        selected = {
            next((providers[choice] for choice in _parse_names(clause) if choice in providers), name)
            for clause in depends.split(",")
        }
        dependencies = sorted(other for other in selected - {name} if not EXCLUDED_DEBS.fullmatch(other))
        names.extend([other for other in dependencies if other not in names])
        packages.append(DebianPackage(name, version, architecture, tuple(dependencies)))
    return packages


def _parse_names(relation: str) -> list[str]:
    return re.findall(r"(?:^|[,|])\s*([\w.+-]+)", relation)


def get_rpm_name(debian_name: str) -> str:
    return RPM_NAMES.get(debian_name) or re.sub(r"-dev$", "-devel", debian_name).removesuffix("t64")


def create_package_specs(debian_packages: list[DebianPackage]) -> list[PackageSpec]:
    overlays = {overlay.name: overlay for overlay in PACKAGE_OVERLAYS}
    synthetic_specs = _create_synthetic_specs()
    owned_paths = {path for spec in (*synthetic_specs, *PACKAGE_OVERLAYS) for path in spec.files}
    specs = []
    for package in debian_packages:
        files = {path: entry for path, entry in _list_files(package).items() if path not in owned_paths}
        owned_paths.update(files)
        name = get_rpm_name(package.name)
        specs.append(_convert_package(package, files, overlays.get(name, PackageSpec(name))))
    # Files of EXCLUDED_DEBS, such as libperl, leave library requirements that nothing provides.
    provided = {capability for spec in specs for capability in spec.provides}
    for spec in specs:
        spec.requires = [each for each in spec.requires if ".so" not in each or each in provided]
    return [*specs, *synthetic_specs]


def _list_files(package: DebianPackage) -> dict[str, File | Symlink]:
    query = ["dpkg-query", "--listfiles", f"{package.name}:{package.architecture}"]
    files = {}
    for line in subprocess.check_output(query, text=True).splitlines():
        if not line.startswith("/") or EXCLUDED_PATHS.match(line):
            continue
        source = Path(line)
        path = f"/usr{line}" if line.split("/")[1] in USR_MERGED_DIRECTORIES else line
        if source.is_symlink():
            files[path] = Symlink(str(source.readlink()))
        elif source.is_file() and (mode := source.stat().st_mode) & stat.S_IROTH:
            files[path] = File(source, stat.S_IMODE(mode))
    return files


def _convert_package(
    package: DebianPackage, files: dict[str, File | Symlink], overlay: PackageSpec
) -> PackageSpec:
    epoch, _, full_version = package.version.rpartition(":")
    version = full_version.rsplit("-", 1)[0].replace("-", ".")
    sources = [entry.content for entry in files.values() if isinstance(entry, File)]
    elf_files = [source for source in sources if _is_linked_elf(source)]
    modules = [f"pkgconfig({source.stem}) = {version}" for source in sources if source.suffix == ".pc"]
    return PackageSpec(
        overlay.name,
        version,
        epoch=int(epoch) if epoch else None,
        arch="noarch" if package.architecture == "all" else ARCH,
        requires=[
            *map(get_rpm_name, package.dependencies),
            *_list_elf_dependencies("--requires", elf_files),
            *overlay.requires,
        ],
        requires_pre=["filesystem"],
        provides=[*_list_elf_dependencies("--provides", elf_files), *modules, *overlay.provides],
        recommends=overlay.recommends,
        files={**files, **overlay.files},
        file_triggers=overlay.file_triggers,
    )


def _is_linked_elf(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(17)
    return header[:4] == b"\x7fELF" and header[16] in (2, 3)  # ET_EXEC or ET_DYN


def _list_elf_dependencies(option: str, elf_files: list[Path]) -> list[str]:
    if not elf_files:
        return []
    output = subprocess.check_output(["/usr/lib/rpm/elfdeps", option, *elf_files], text=True)
    return sorted({line for line in output.splitlines() if ".so" in line})


def _create_synthetic_specs() -> list[PackageSpec]:
    directories = "/dev /etc /etc/rpm /home /opt /run /usr /usr/include /usr/lib/sysimage /usr/share /var"
    read_only_directories = ("/proc", "/sys", *(f"/usr/{name}" for name in USR_MERGED_DIRECTORIES))
    filesystem = PackageSpec(
        "filesystem",
        arch=ARCH,
        files={
            **dict.fromkeys((*directories.split(), "/var/cache", "/var/lib", "/var/log"), Directory()),
            **dict.fromkeys(read_only_directories, Directory(0o555)),
            **dict.fromkeys(("/tmp", "/var/tmp"), Directory(0o1777)),
            **{f"/{name}": Symlink(f"usr/{name}") for name in USR_MERGED_DIRECTORIES},
            "/root": Directory(0o550),
        },
    )
    setup = PackageSpec(
        "setup",
        requires=["system-release"],
        requires_pre=["filesystem"],
        files={
            "/etc/passwd": File(
                "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/usr/bin/false\n", is_config=True
            ),
            "/etc/group": File("root:x:0:\nmail:x:12:\nnobody:x:65534:\n", is_config=True),
            "/etc/shadow": File("root:*::0:99999:7:::\nnobody:*::0:99999:7:::\n", 0o000, is_config=True),
            "/etc/gshadow": File("root:::\nmail:::\nnobody:::\n", 0o000, is_config=True),
            "/etc/profile": "export PATH=/usr/bin:/usr/sbin\n",
        },
    )
    release = PackageSpec(
        "testdistro-release",
        requires_pre=["filesystem"],
        provides=["system-release", "system-release(releasever) = 1"],
        files={
            "/etc/os-release": Symlink("../usr/lib/os-release"),
            "/etc/rpm/macros.dist": "%dist .td1\n%testdistro 1\n%_dbpath /usr/lib/sysimage/rpm\n",
            "/usr/lib/os-release": 'NAME="Test Distribution"\nID=testdistro\nVERSION_ID=1\n',
        },
    )
    rpm_build = PackageSpec("rpm-build", requires=["rpm", "setup", "/usr/bin/awk", "binutils", "pkgconf"])
    systemd_macros = PackageSpec(
        "systemd-rpm-macros",
        requires_pre=["filesystem"],
        files={
            "/usr/lib/rpm/macros.d/macros.systemd": "%_unitdir /usr/lib/systemd/system\n"
            + "".join(f"%systemd_{section}() : %*\n" for section in ("post", "preun", "postun_with_restart"))
        },
    )
    daemon = PackageSpec(
        "testdaemon",
        epoch=2,
        requires=["(systemd-rpm-macros if rpm-build)"],
        requires_pre=["/usr/sbin/useradd", "/usr/bin/getent", "coreutils", "setup"],
        provides=["user(testdaemon)", "group(testdaemon)"],
        scriptlets={
            "pre": "getent passwd testdaemon >/dev/null || useradd --system --user-group testdaemon",
            "post": "set -e\ncd /var/lib/testdaemon\necho configured >post.new\n"
            "chown testdaemon:testdaemon post.new\nmv post.new post",
        },
        files={
            "/usr/bin/testdaemon": File(
                "#!/bin/sh\necho running\n", 0o755, capabilities="cap_net_bind_service=ep"
            ),
            "/var/lib/testdaemon": Directory(owner="testdaemon"),
            "/var/lib/testdaemon/state": File("initial\n", owner="testdaemon"),
        },
    )
    return [filesystem, setup, release, rpm_build, systemd_macros, daemon]


def render_comps() -> str:
    """The group buildsys-build. Installing it must not install its optional package, make."""
    mandatory_names = [*map(get_rpm_name, BASE_DEBS), "rpm-build", "testdistro-release"]
    entries = "".join(f'      <packagereq type="mandatory">{name}</packagereq>\n' for name in mandatory_names)
    return f"""\
<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE comps PUBLIC "-//Red Hat, Inc.//DTD Comps info//EN" "comps.dtd">
<comps>
  <group>
    <id>buildsys-build</id>
    <name>Buildsystem building group</name>
    <description/>
    <default>false</default>
    <uservisible>false</uservisible>
    <packagelist>
{entries}      <packagereq type="optional">make</packagereq>
    </packagelist>
  </group>
</comps>
"""
