"""What the pools of builders on the worker's own host share."""

import dataclasses
import os

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.pools import LocalPoolConfig
from rpmsmith_backend.names import get_arch
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Lease
from rpmsmith_buildroot.script import get_root_script
from rpmsmith_osutil.files import remove_tree
from rpmsmith_osutil.locks import lock_file
from rpmsmith_worker.builders.base import BuilderRequirements, Pool
from rpmsmith_worker.builders.health import CheckWarning, cancel_after, probe_build_tool
from rpmsmith_worker.builders.recipe_checks import check_recipe
from rpmsmith_worker.remote.ssh import SshConnection


class LocalPool(Pool):
    config: LocalPoolConfig
    can_mount_layers = True

    def probe_builder(self, timeout: float, clean_root_remedy: str) -> str:
        """Start a builder and describe its build tool.

        It uses a temporary state directory, where a running daemon does not remove it as an orphan.
        """
        config, installation = self.config, self.installation
        state_dir = installation.builders / f"doctor-{config.name}"
        temporary = Installation(state_dir, dataclasses.replace(installation.config, database_url=None))
        lease, chroot = Lease(id="0" * 16, pool=self.key, handle={}), config.chroots[0]
        requirements = BuilderRequirements(
            chroot, get_arch(chroot), (), "doctor", "doctor", has_clean_root=config.has_clean_roots
        )
        with (
            lock_file(installation.run_dir / f"doctor-{config.name}.lock"),
            cancel_after(timeout) as cancellation,
        ):
            pool = type(self)(config, Database(temporary))
            pool.release(lease)  # the builder of an earlier probe that was killed
            remove_tree(state_dir / "builders")
            temporary.builders.mkdir(mode=0o700, exist_ok=True)
            try:
                pool.acquire(lease, requirements, cancellation)
                with pool.connect(lease, cancellation) as connection:
                    build_tool = probe_build_tool(connection, config.recipe)
                    check_recipe(connection, config, installation.config)
                    if config.has_clean_roots:
                        _probe_clean_root(connection, build_tool, clean_root_remedy)
                    return build_tool
            finally:
                pool.release(lease)
                remove_tree(state_dir)


def _probe_clean_root(connection: SshConnection, build_tool: str, remedy: str) -> None:
    script = get_root_script(os.uname().machine).encode()
    status, output = connection.run_unchecked('bash -c "$(cat)" root.sh probe "$PWD/probe"', [script])
    if status:
        problem = f"a builder has {build_tool}, but cannot enter a clean root: {output.strip()[:500]}"
        raise CheckWarning(problem, remedy)
