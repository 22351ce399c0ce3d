"""A bus consumer that keeps packages on this host at the versions that one project has released.

fedora-messaging --conf examples/consumer.toml consume --callback-file examples/consumer.py:on_message
"""

import subprocess

from fedora_messaging.config import conf


def on_message(message):
    """Deploying is idempotent, so a message that arrives twice needs no special handling."""
    settings, body = conf["consumer_config"], message.body
    # A pull request's project is "acme/tools:pr:7", so it does not match.
    if body["project"] != settings["project"]:
        return
    if message.topic.endswith("rpmsmith.build.finished"):
        print(f"Build {body['build']} {body['state']}, with the labels {body['labels']}", flush=True)
    elif message.topic.endswith("rpmsmith.repository.changed") and is_deployed_repository(settings, body):
        changed_names = {rpm["name"] for rpm in body["added"] + body["removed"] if rpm["arch"] != "src"}
        if names := sorted(changed_names.intersection(settings["packages"])):
            outcome = "Deployed" if deploy_packages(settings["dnf"], names) else "Cannot deploy"
            print(f"{outcome} {' '.join(names)} after: {body['what']}", flush=True)


def is_deployed_repository(settings, body):
    return body["chroot"] == settings["chroot"] and not body["devel"]


def deploy_packages(dnf, names):
    """Return whether dnf succeeded. distro-sync upgrades, and downgrades after a build has been deleted."""
    # Not --refresh, which dnf5 ignores if it has fetched the metadata within the last second.
    commands = (["clean", "expire-cache"], ["install", *names], ["distro-sync", *names])
    return all(subprocess.run([*dnf, *command]).returncode == 0 for command in commands)
