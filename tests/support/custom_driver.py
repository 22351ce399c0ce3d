"""A pool driver with configuration keys of its own."""

from dataclasses import dataclass

from rpmsmith_backend.config.pools import SandboxPoolConfig
from rpmsmith_backend.validation import File
from rpmsmith_worker.builders.sandbox import SandboxPool


@dataclass(frozen=True, kw_only=True)
class CloudPoolConfig(SandboxPoolConfig):
    region: str
    token_file: File | None = None


class CloudPool(SandboxPool):
    config: CloudPoolConfig

    def acquire(self, lease, requirements, cancellation):
        requirements.log.info(self.check_health(""))
        return super().acquire(lease, requirements, cancellation)

    def check_health(self, target):
        return f"region {self.config.region}, with {self.config.token_file}"
