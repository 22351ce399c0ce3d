"""Which recipe builds a task."""

from pkgutil import resolve_name

from sqlalchemy.orm import Session

from rpmsmith_backend.builds.submission import get_build, load_request
from rpmsmith_backend.names import get_host_chroot
from rpmsmith_backend.states import Code, Origin
from rpmsmith_backend.store.chroot_registry import find_definition
from rpmsmith_backend.store.permissions import LOCAL
from rpmsmith_worker.builders.base import Pool
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import TaskEnded
from rpmsmith_worker.recipes.base import Recipe
from rpmsmith_worker.recipes.clean_root import CleanRootRpmbuild
from rpmsmith_worker.recipes.evaluation import Evaluation
from rpmsmith_worker.recipes.variants import VariantRecipe

RECIPES = {
    "rpmbuild": "rpmsmith_worker.recipes.rpmbuild:Rpmbuild",
    "mock": "rpmsmith_worker.recipes.mock:Mock",
    "copr-rpmbuild": "rpmsmith_worker.recipes.copr:CoprRpmbuild",
}


def create_recipe(context: TaskContext, pool: Pool) -> Recipe:
    recipe = _create_build_recipe(context, pool)
    if context.task.origin == Origin.EVALUATION and isinstance(recipe, VariantRecipe):
        return Evaluation(recipe)
    return recipe


def _create_build_recipe(context: TaskContext, pool: Pool) -> Recipe:
    task, config, database = context.task, pool.config, context.services.database

    def has_requested_root(session: Session) -> bool:
        """On Fedora, the host's own chroot has the name of a built-in one."""
        request = load_request(get_build(session, task.build_id, LOCAL))
        return bool(request.chroots or request.chain)

    if config.has_clean_roots and pool.can_mount_layers:
        definition = database.read_with_retry(lambda session: find_definition(session, task.chroot))
        if definition and (task.chroot != get_host_chroot() or database.read_with_retry(has_requested_root)):
            return CleanRootRpmbuild(context, definition)
    is_listed = task.chroot in config.chroots and config.driver != "sandbox"
    if config.recipe == "rpmbuild" and not is_listed and task.chroot != get_host_chroot():
        message = f"Pool {config.name} has no clean root for {task.chroot}; `rpmsmith chroot add` defines one"
        raise TaskEnded(Code.UNSUPPORTED, message)
    recipe: Recipe = resolve_name(RECIPES[config.recipe])(context)
    return recipe
