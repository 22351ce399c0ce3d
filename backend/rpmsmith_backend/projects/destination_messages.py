"""The message that reports a change at a project's destination."""

from sqlalchemy.orm import Session

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import package_lists
from rpmsmith_backend.responses import PublishedChroot
from rpmsmith_backend.tasks import outbox


def announce_switch(session: Session, project: Project, published: PublishedChroot) -> None:
    if delivery := package_lists.select_delivery(session, project):
        chroot, is_served = published["chroot"], published["repository_url"] is not None
        body = {
            **{
                key: dict(published)[key]
                for key in ("chroot", "repository_url", "mirrorlist_url", "repo_file_url")
            },
            "what": f"{project}/{chroot} is {'published at' if is_served else 'withdrawn from'} "
            + published["mirrorlist_url"],
        }
        outbox.enqueue_project_message(session, project, outbox.REPOSITORY_PUBLISHED, body, delivery)
