"""The limits on the results of all of a task's variants."""

from unittest.mock import Mock

import pytest

from rpmsmith_worker.errors import TaskEnded
from rpmsmith_worker.recipes.variant_store import VariantStore


def open_store(tmp_path, **record):
    context = Mock(own_staging_dir=tmp_path / "own")
    context.task.record, context.get_lasting_staging_dir.return_value = record, tmp_path
    context.services.installation.config.limits = Mock(result_files=100, result_size=100)
    return VariantStore(context, set("abcd"))


def add_variant(store, name, size):
    ((directory := store.create_temporary_directory()) / "a.rpm").write_bytes(bytes(size))
    store.add_variant(name, directory)


def test_the_total_includes_an_earlier_slots_variants_but_no_replaced_or_deleted_one(tmp_path):
    add_variant(open_store(tmp_path), "a", 40)
    add_variant(store := open_store(tmp_path), "b", 60)
    store.list_names = Mock(side_effect=AssertionError("the store is listed for each variant"))
    add_variant(store, "b", 50)
    store.delete_variant("b")
    add_variant(store, "c", 60)
    with pytest.raises(TaskEnded, match="result_size"):
        add_variant(store, "d", 1)


def test_the_total_includes_the_variants_of_a_part(tmp_path):
    add_variant(store := open_store(tmp_path, part_ids=[2]), "a", 40)
    add_variant(open_store(tmp_path, parent_task_id=1), "b", 40)
    with pytest.raises(TaskEnded, match="result_size"):
        add_variant(store, "c", 40)
