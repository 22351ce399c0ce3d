"""The built-in chroot definitions and their keys. No test contacts a mirror."""

import subprocess
import sys
from dataclasses import asdict

import pytest
import rpm_rs
from pydantic import TypeAdapter
from pysequoia import Cert

from rpmsmith_backend.chroots.builtin import KEY_DIRECTORY, load_builtin_chroots
from rpmsmith_backend.chroots.definition import ARMORED_KEY, ChrootDefinition

EXPECTED_FINGERPRINTS = {
    "almalinux-10": ["EE6DB7B98F5BF5EDD9DA0DE5DEE5C11CC2A1E572"],
    "almalinux-8": ["5E9B8F5617B5066CE92057C3488FCF7C3ABB34F8", "BC5EDDCADF502C077F1582882AE81E8ACED7258B"],
    "almalinux-9": ["BF18AC2876178908D6E71267D36CB86CB86B3716"],
    "amazonlinux-2023": ["B21C50FA44A99720EAA72F7FE951904AD832C631"],
    "amazonlinux-2027": ["37CE7C3833E5A33C4A1E4B0D5408EAA4B1E92E3D"],
    "centos-extras": ["363FC0972F64B699AED3968E1FF6A2171D997668"],
    "centos": ["99DB70FAE1D7CE227FB6488205B555B38483C65D"],
    "epel-10": ["7D8D15CBFC4E62688591FB2633D98517E37ED158"],
    "epel-8": ["94E279EB8D8F25B21810ADF121EA45AB2F86D6A1"],
    "epel-9": ["FF8AD1344597106ECE813B918A3872BF3228467C"],
    "fedora-43": ["C6E7F081CF80E13146676E88829B606631645531"],
    "fedora-44": ["36F612DCF27F7D1A48A835E4DBFCF71C6D9F90A6"],
    "fedora-45": ["4F50A6114CD5C6976A7F1179655A4B02F577861E"],
    "fedora-46": ["D924B10D3E810DABDD8B56B596E7E91491211FCE"],
    "fedora-47": ["B2E766FA50CA6FA2D5ED06FC09D879E09488FB64"],
    "opensuse-16-backports": ["BF3F9A67D3A2FF98A73F5E07488C583D287A0027"],
    "opensuse-2008": ["22C07BA534178CD02EFE22AAB88B2FD43DBDC284"],
    "opensuse-2022": ["AD485664E901B867051AB15F35A2F86E29B700A4"],
    "rocky-10": ["FC226859C0860BF0DDB95B085B106C736FEDFC85"],
    "rocky-8": ["7051C470A929F454CEBE37B715AF5DAC6D745A60"],
    "rocky-9": ["21CB256AE16FC54C6E652949702D426D350D275D"],
    "suse-alp": ["1C59D66FCD52563A16933DBCFEC28EAF09D9EA69"],
}
FEDORA_METALINK = "metalink=https://mirrors.fedoraproject.org/metalink"


def read_key(stem: str) -> str:
    return (KEY_DIRECTORY / f"{stem}.asc").read_text()


def test_every_definition_validates() -> None:
    adapter = TypeAdapter(ChrootDefinition)
    for name, definition in load_builtin_chroots().items():
        assert adapter.validate_python(asdict(definition)) == definition
        assert definition.name == name
        for values in (definition.repos, definition.gpgkeys, definition.base):
            assert len(set(values)) == len(values), f"{name} has a duplicate entry"


def test_every_url_is_https_and_fully_substituted() -> None:
    for definition in load_builtin_chroots().values():
        for location in definition.repos:
            assert location.startswith(("https://", "metalink=https://", "mirrorlist=https://"))
            assert "$" not in location


@pytest.mark.parametrize("stem", EXPECTED_FINGERPRINTS)
def test_key_has_its_pinned_fingerprint_and_loads_in_the_verifier(stem: str) -> None:
    blocks = [block.encode() for block in ARMORED_KEY.findall(read_key(stem))]
    assert [Cert.from_bytes(block).fingerprint.upper() for block in blocks] == EXPECTED_FINGERPRINTS[stem]
    verifier = rpm_rs.Verifier()
    for block in blocks:
        verifier.load_from_asc_bytes(block)


def test_every_key_file_is_pinned_and_used() -> None:
    assert {path.stem for path in KEY_DIRECTORY.glob("*.asc")} == set(EXPECTED_FINGERPRINTS)
    used_keys = {key for definition in load_builtin_chroots().values() for key in definition.gpgkeys}
    assert used_keys == {read_key(stem) for stem in EXPECTED_FINGERPRINTS}


@pytest.mark.parametrize(
    ("name", "expected_repos", "expected_keys"),
    [
        (
            "fedora-43-x86_64",
            [
                f"{FEDORA_METALINK}?repo=fedora-43&arch=x86_64",
                f"{FEDORA_METALINK}?repo=updates-released-f43&arch=x86_64",
            ],
            ["fedora-43"],
        ),
        (
            "fedora-rawhide-aarch64",
            [f"{FEDORA_METALINK}?repo=rawhide&arch=aarch64"],
            ["fedora-45", "fedora-46", "fedora-47"],
        ),
        (
            "alma+epel-8-ppc64le",
            [
                "mirrorlist=https://mirrors.almalinux.org/mirrorlist/8/baseos",
                "mirrorlist=https://mirrors.almalinux.org/mirrorlist/8/appstream",
                "mirrorlist=https://mirrors.almalinux.org/mirrorlist/8/extras",
                "mirrorlist=https://mirrors.almalinux.org/mirrorlist/8/powertools",
                f"{FEDORA_METALINK}?repo=epel-8&arch=ppc64le",
            ],
            ["almalinux-8", "epel-8"],
        ),
        (
            "opensuse-tumbleweed-s390x",
            ["https://cdn.opensuse.org/ports/zsystems/tumbleweed/repo/oss/"],
            ["opensuse-2008", "opensuse-2022"],
        ),
        (
            "amazonlinux-2023-aarch64",
            ["mirrorlist=https://cdn.amazonlinux.com/al2023/core/mirrors/latest/aarch64/mirror.list"],
            ["amazonlinux-2023"],
        ),
    ],
)
def test_pinned_repositories_and_keys(name: str, expected_repos: list[str], expected_keys: list[str]) -> None:
    definition = load_builtin_chroots()[name]
    assert definition.repos == expected_repos
    assert definition.gpgkeys == [read_key(stem) for stem in expected_keys]


@pytest.mark.parametrize(
    ("alias", "target", "epel_repository"),
    [
        ("epel-8", "alma+epel-8", "epel-8"),
        ("epel-9", "alma+epel-9", "epel-9"),
        ("epel-10", "centos-stream+epel-10", "epel-10s"),
    ],
)
def test_copr_epel_names_are_aliases(alias: str, target: str, epel_repository: str) -> None:
    chroots = load_builtin_chroots()
    definition = chroots[f"{alias}-x86_64"]
    assert asdict(definition) == asdict(chroots[f"{target}-x86_64"]) | {"name": definition.name}
    assert definition.repos[-1] == f"{FEDORA_METALINK}?repo={epel_repository}&arch=x86_64"
    assert "epel-rpm-macros" in definition.base


def test_base_and_defines_depend_on_the_release() -> None:
    chroots = load_builtin_chroots()
    assert chroots["fedora-44-x86_64"].base == ["@buildsys-build"]
    assert chroots["fedora-44-x86_64"].defines == {}
    assert "gcc" in chroots["rocky-8-x86_64"].base
    assert "gcc" not in chroots["rocky-9-x86_64"].base
    assert chroots["opensuse-leap-16.0-x86_64"].defines == {"dist": ".suse.lp160"}


@pytest.mark.parametrize(
    "name", ["rocky-8-s390x", "rocky+epel-8-ppc64le", "amazonlinux-2023-s390x", "epel-common-9-x86_64"]
)
def test_unavailable_combination_is_not_defined(name: str) -> None:
    assert name not in load_builtin_chroots()


def test_loading_does_not_import_pydantic() -> None:
    script = (
        "import sys; from rpmsmith_backend.chroots.builtin import load_builtin_chroots; "
        "load_builtin_chroots(); sys.exit('pydantic' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
