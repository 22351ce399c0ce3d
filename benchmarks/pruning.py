"""The daily pruning of a frontend's projects, one at a time and in parallel."""

import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import report
from tests.backend.copr.daemon import open_copr_daemon
from tests.backend.copr.frontend import CHROOT
from tests.support.polling import wait_until
from tests.support.results_trees import create_result_dir, set_age, write_repodata

PROJECT_COUNT, WORKER_COUNT = 200, 8
ACTIVE_INTERVAL = 20  # one project in this many has RPMs to prune; the others are idle
FRONTEND_DELAY = 0.1  # seconds for a project's settings
RETIRED_CHROOT = "fedora-40-x86_64"


def measure_round(directory: Path, worker_count: int) -> float:
    config = {"prune": {"days": 14, "workers": worker_count}, "workers": {"action_slots": WORKER_COUNT}}
    with open_copr_daemon(directory, poll_seconds=2, **config) as copr:
        frontend, template = copr.frontend, directory / "template"
        old_hrefs = create_result_dir(template, "00000001-hello", days_old=20)
        write_repodata(template, old_hrefs + create_result_dir(template, "00000002-hello", "2", days_old=20))
        frontend.projects = {f"user{index % 100}/p{index}": {} for index in range(PROJECT_COUNT)}
        for index, project in enumerate(frontend.projects):
            shutil.copytree(template, copr.results / project / CHROOT)
            set_age(copr.results / project / CHROOT, 100 if index % ACTIVE_INTERVAL else 0)
        frontend.chroots[RETIRED_CHROOT] = status = {"active": False, "final_prunerepo_done": False}
        frontend.before = lambda request: time.sleep(FRONTEND_DELAY * ("api_3/project" in request))
        copr.start().stop()
        copr.execute_sql("UPDATE facts SET value = '1' WHERE name = 'daily actions'")
        copr.start()
        seconds = report.measure_seconds(lambda: wait_until(lambda: status["final_prunerepo_done"], 3600))
        if (count := copr.read_daemon_log().count("Pruned 2 RPMs")) != PROJECT_COUNT // ACTIVE_INTERVAL:
            raise RuntimeError(f"{count} projects were pruned")
        return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        parallel, serial = (measure_round(Path(directory, str(count)), count) for count in (WORKER_COUNT, 1))
    case = f"Daily pruning of {PROJECT_COUNT:,} projects, {WORKER_COUNT} at once"
    report.print_speedup(case, parallel, "one at a time", serial, 2)


if __name__ == "__main__":
    main()
