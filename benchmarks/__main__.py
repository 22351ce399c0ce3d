"""Run the named benchmarks, or all that need no virtual machine, and print one table."""

import subprocess
import sys

DEFAULT_BENCHMARKS = (
    "overhead",
    "buildroot",
    "chain",
    "signing",
    "repodata",
    "transfer",
    "variants",
    "scale",
    "followers",
    "copr",
    "fork",
    "pruning",
    "publish",
    "releases",
    "growth",
    "operations",
    "latency",
    "usage",
    "pages",
    "messages",
    "pulp",
)

print("| Work | Measured | Target | |\n|---|---|---|---|", flush=True)
# Each runs in its own process, so that another's threads and garbage do not affect it.
sys.exit(
    max(
        abs(subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]))
        for name in sys.argv[1:] or DEFAULT_BENCHMARKS
    )
)
