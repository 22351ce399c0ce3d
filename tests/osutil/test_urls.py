import pytest

from rpmsmith_osutil.urls import has_url_prefix, redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://example.org/repos", True),
        ("https://example.org/repos/a/b.rpm?x=/../", True),
        ("https://example.org/repos-private/a", False),
        ("https://example.org/repos/../private", False),
        ("https://example.org/repos/%2e%2E/private", False),
        ("https://example.org/repos/a%2f..%2f..%2fprivate", False),
        ("https://example.org/repos/..;/private", False),
        ("http://example.org/repos/a", False),
        ("https://mirror.example.org/a", True),
        ("https://mirror.example.org.example.net/a", False),
        ("https://mirror.example.org@example.net/a", False),
        ("https://mirror.example.org:8443/a", False),
    ],
)
def test_has_url_prefix(url, expected):
    assert has_url_prefix(url, ["https://example.org/repos/", "https://mirror.example.org"]) is expected


def test_redact_url():
    assert (
        redact_url("metalink=https://u:p@ss@h/@group/m?repo=a&token=1#x")
        == "metalink=https://h/@group/m?repo=a"
    )
