"""createrepo_c, imported without the host's rpm configuration.

Its wheel bundles librpm 4.14, which parses the host's macro files on import and prints errors for rpm 6's.
"""

import os
from pathlib import Path

__all__ = ["createrepo_c"]

# putenv does not change os.environ, which therefore still has the value to restore.
os.putenv("RPM_CONFIGDIR", Path(__file__).with_name("rpm_config"))
try:
    import createrepo_c
finally:
    if "RPM_CONFIGDIR" in os.environ:
        os.putenv("RPM_CONFIGDIR", os.environ["RPM_CONFIGDIR"])
    else:
        os.unsetenv("RPM_CONFIGDIR")
