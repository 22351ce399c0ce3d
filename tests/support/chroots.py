"""The test distribution as a chroot."""

from tests.support.distribution import BASE_GROUP, get_distribution
from tests.support.mirror import ARCH

TEST_CHROOT = f"testdistro-1-{ARCH}"


def configure_chroot(*repos, name=TEST_CHROOT, **keys):
    """Return a `[[chroots]]` table. Without `repos`, the distribution is read from the disk."""
    distribution = get_distribution()
    return {
        "name": name,
        "repos": list(repos) or [distribution.repository_directory.as_uri()],
        "gpgkeys": [str(distribution.key_file)],
        "base": [BASE_GROUP],
        **keys,
    }
