"""Which pool serves which chroot."""

import difflib
from collections.abc import Iterable, Mapping
from functools import cached_property

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.config.pools import ANY, REMOTE_DRIVERS
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import SOURCE_BUILDS, get_arch, get_host_chroot
from rpmsmith_backend.responses import ChrootInfo, ChrootSource, PoolInfo
from rpmsmith_backend.scheduling.pending_queue import TaskRequirements
from rpmsmith_backend.states import Origin
from rpmsmith_backend.store.chroot_registry import load_definitions
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import Worker
from rpmsmith_backend.tasks.origins import POLICIES
from rpmsmith_osutil.urls import redact_url


class Router:
    """A pool serves the chroots that it lists. With `*-ARCH` it also serves each defined chroot of that
    architecture that no pool lists, so a chroot that is meant for mock or a VM never runs in a sandbox.
    """

    def __init__(self, session: Session, workers: Iterable[Worker] | None = None) -> None:
        self._session = session
        workers = session.scalars(select(Worker)) if workers is None else workers
        self._pools = [pool.describe(pool.name) for pool in get_installation(session).config.pools]
        self._pools += [pool for worker in workers for pool in worker.pools]
        self._native_pools = [
            pool for pool in self._pools if pool["recipe"] in POLICIES[Origin.NATIVE].recipes
        ]
        self._listed = {name for pool in self._native_pools for name in pool["chroots"] if name[0] != ANY}

    def can_serve(self, pool: PoolInfo, requirements: TaskRequirements) -> bool:
        return (
            pool["recipe"] in POLICIES[requirements.origin].recipes
            and self._has_chroot(pool, requirements.chroot)
            and (ANY in pool["tags"] or {*requirements.tags} <= {*pool["tags"]})
        )

    def get_default_chroot(self) -> str | None:
        """The only chroot that the pools list, or else the host's own."""
        if len(self._listed) == 1:
            return next(iter(self._listed))
        if get_host_chroot() in self._listed:
            return get_host_chroot()
        custom_names = [each["name"] for each in self.list_chroots() if each["source"] != "built-in"]
        return custom_names[0] if len(custom_names) == 1 else None

    def check_known(self, chroot: str) -> None:
        if not self._is_served(chroot) and not self._is_defined(chroot):
            raise BadRequest(f"unknown chroot {chroot!r}; {self.describe_choices(chroot)}")

    def check_chroot(self, chroot: str, tags: list[str]) -> None:
        """Raise BadRequest unless a pool can build for `chroot` with `tags`."""
        self.check_known(chroot)
        if not self._is_served(chroot):
            arches = sorted({get_arch(name) for pool in self._native_pools for name in pool["chroots"]})
            if arches and get_arch(chroot) not in arches:
                raise BadRequest(
                    f"no builder can run architecture {get_arch(chroot)}, which chroot {chroot} needs; "
                    f"the builders run {', '.join(arches)}"
                )
            raise BadRequest(f'no pool serves chroot {chroot}: add it, or "*", to the chroots of a pool')
        requirements = TaskRequirements(Origin.NATIVE, chroot, get_arch(chroot), tuple(tags), user_ssh=False)
        if not any(self.can_serve(pool, requirements) for pool in self._pools):
            raise BadRequest(f"no pool for {chroot} has the tags {', '.join(tags)}")

    def describe_choices(self, misspelled: str = "") -> str:
        chroots = self.list_chroots()
        custom_names = [each["name"] for each in chroots if each["source"] != "built-in"]
        similar = difflib.get_close_matches(misspelled.lower(), [each["name"] for each in chroots], n=3)
        choices = [*dict.fromkeys([*similar, *custom_names])]
        if len(chroots) > len(choices):
            choices.append(
                "the others of `rpmsmith chroot list`" if choices else "those of `rpmsmith chroot list`"
            )
        return f"the choices are: {', '.join(choices) or 'none, for no pool is configured'}"

    def list_chroots(self) -> list[ChrootInfo]:
        """Return the chroots that a pool serves."""
        chroots = {
            name: ChrootInfo(
                name=name, source="host" if name == get_host_chroot() else "pool", repos=[], base=[]
            )
            for name in self._listed
        }
        for source, definitions in reversed(self._definitions.items()):
            for name, definition in definitions.items():
                repos = list(map(redact_url, definition.repos))
                chroots[name] = ChrootInfo(name=name, source=source, repos=repos, base=definition.base)
        return [chroots[name] for name in sorted(chroots) if self._is_served(name)]

    def has_clean_roots(self, chroot: str) -> bool:
        """Whether the daemon itself may fetch packages for a build in `chroot`."""
        pools = (pool for pool in self._native_pools if self._has_chroot(pool, chroot))
        return self._is_defined(chroot) and any(
            pool["recipe"] == "rpmbuild" and pool["driver"] not in REMOTE_DRIVERS for pool in pools
        )

    def can_install_dependencies(self, chroot: str) -> bool:
        pools = (pool for pool in self._native_pools if self._has_chroot(pool, chroot))
        return self.has_clean_roots(chroot) or any(pool["recipe"] == "mock" for pool in pools)

    @cached_property
    def _definitions(self) -> dict[ChrootSource, Mapping[str, ChrootDefinition]]:
        return load_definitions(self._session)

    def _is_defined(self, chroot: str) -> bool:
        return any(chroot in definitions for definitions in self._definitions.values())

    def _is_served(self, chroot: str) -> bool:
        return any(self._has_chroot(pool, chroot) for pool in self._native_pools)

    def _has_chroot(self, pool: PoolInfo, chroot: str) -> bool:
        names = pool["chroots"]
        if pool["recipe"] in POLICIES[Origin.COPR].recipes:
            return chroot == SOURCE_BUILDS or chroot in names or ANY in names
        if chroot in self._listed:
            return chroot in names
        return f"{ANY}-{get_arch(chroot)}" in names and self._is_defined(chroot)
