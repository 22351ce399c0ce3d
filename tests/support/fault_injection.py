"""A pool driver that is the real sandbox, with the faults that a test has written to `faults/`."""

import errno
import os
import signal
import socket
import threading
from pathlib import Path

from rpmsmith_backend.projects import package_lists
from rpmsmith_backend.tasks import lifecycle
from rpmsmith_createrepo.repository import Repository
from rpmsmith_signer.signer import Signer
from rpmsmith_worker.builders import keys
from rpmsmith_worker.builders.sandbox import SandboxPool
from rpmsmith_worker.claims.cancellation import ClaimMonitor
from rpmsmith_worker.claims.task_claim import TaskClaim
from rpmsmith_worker.errors import ConnectionLost
from rpmsmith_worker.pipeline import result_files
from rpmsmith_worker.pipeline.finish_stage import FinishStage
from rpmsmith_worker.pipeline.publish_stages import PublishStages
from rpmsmith_worker.remote import transfer
from rpmsmith_worker.remote.job import Job
from rpmsmith_worker.remote.ssh import SshConnection
from rpmsmith_worker.results import task_log
from rpmsmith_worker.results.disk_repository import DiskRepository
from rpmsmith_worker.results.results_tree import ResultsTree
from tests.support.daemon import CHROOT
from tests.support.polling import wait_until

SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "stop": signal.SIGSTOP}
ERRORS = {
    "enospc": lambda: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
    "eio": lambda: OSError(errno.EIO, os.strerror(errno.EIO)),
    "bug": lambda: ValueError("an injected bug"),
}
STEPS = {
    "claim": (TaskClaim, "__init__"),
    "acquire": (SandboxPool, "acquire"),
    "send": (transfer, "send_files"),
    "start": (Job, "start"),
    "transfer": (transfer, "download_directory"),
    "release": (SandboxPool, "release"),
    "key": (ResultsTree, "get_key"),
    "signature": (Signer, "sign_rpms"),
    "move": (result_files, "move_results"),
    "mark": (DiskRepository, "_mark_published"),
    "apply": (Repository, "apply"),
    "announce": (package_lists, "record_publication"),  # right after the switch, under the lock
    "pubkey": (ResultsTree, "write_pubkey"),
    "details": (PublishStages, "_log_details"),  # the first step after the packages are listed
    "destination": (PublishStages, "_update_destinations"),
    "summary": (FinishStage, "_write_summary"),
    "compress": (task_log, "compress_log"),
    "end": (lifecycle, "finish_task"),
    "monitor": (ClaimMonitor, "_poll_claims"),
    "stage": (TaskClaim, "enter_stage"),  # its faults are named by the stage that is entered
}


def configure_faulty_pool(**keys):
    return {"name": "faulty", "driver": f"{__name__}:FaultyPool", "chroots": [CHROOT], **keys}


def inject_fault(daemon, fault, times=1):
    """Create the file of `fault`, which is deleted once the fault has triggered `times` times.

    A step's fault is "ACTION before|after STEP", where ACTION is `hang` or a key of SIGNALS or ERRORS. For a
    stage, `times` may be a word: the fault then triggers for every package whose name contains it.
    """
    path = daemon.state / "faults" / fault
    path.parent.mkdir(exist_ok=True)
    path.write_text(str(times))
    return path


def consume_fault(installation, fault, package=""):
    """Return whether `fault` triggers now."""
    path = installation.state_dir / "faults" / fault
    if not path.exists():
        return False
    if not (times := path.read_text()).isdigit():
        return times in package
    path.unlink() if times == "1" else path.write_text(str(int(times) - 1))
    return True


class FaultyPool(SandboxPool):
    def __init__(self, config, database):
        super().__init__(config, database)
        for step, (owner, name) in STEPS.items():
            setattr(owner, name, wrap_step(self.installation, step, getattr(owner, name)))

    def acquire(self, lease, requirements, cancellation):
        while (self.installation.state_dir / "faults/no builder").exists():
            cancellation.sleep(0.1)
        return super().acquire(lease, requirements, cancellation)

    def connect(self, lease, cancellation):
        if consume_fault(self.installation, "refuse"):
            raise ConnectionLost("Connection refused")
        if consume_fault(self.installation, "no response"):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                credentials = keys.create_credentials("builder", *keys.generate_key_pair())
                client = socket.create_connection(listener.getsockname())
                return SshConnection(client, credentials, cancellation, self.idle_timeout)
        connection = super().connect(lease, cancellation)
        if consume_fault(self.installation, "endless output"):
            connection.directory = "/build && head -c 200M /dev/zero"
        return connection

    def release(self, lease):
        if (self.installation.state_dir / "faults/no release").exists():
            raise ConnectionRefusedError("the allocator is unavailable")
        super().release(lease)


def wrap_step(installation, step, original):
    def trigger_faults(position, arguments):
        name, package = (arguments[1], arguments[0].row.build.package) if step == "stage" else (step, "")
        if step == "compress" and arguments[0].name != "backend.log":
            return
        if threading.current_thread().name == "key preparation":  # the faults of "key" are the sign stage's
            return
        for action, number in SIGNALS.items():
            if consume_fault(installation, f"{action} {position} {name}", package):
                os.kill(os.getpid(), number)
        for action, create_error in ERRORS.items():
            if consume_fault(installation, f"{action} {position} {name}", package):
                raise create_error()
        hang_file = Path(installation.state_dir, "faults", f"hang {position} {name}")
        if hang_file.exists():
            hang_file.write_text("hanging")
            wait_until(lambda: not hang_file.exists())

    def run_step(*arguments, **options):
        trigger_faults("before", arguments)
        result = original(*arguments, **options)
        trigger_faults("after", arguments)
        return result

    return run_step
