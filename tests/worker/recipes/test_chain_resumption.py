"""A chain's state, as a slot derives it after another has been killed."""

from unittest.mock import Mock

from rpmsmith_backend.request import Variant
from rpmsmith_backend.states import Code, Reason, State
from rpmsmith_worker.recipes.chain import Chain
from rpmsmith_worker.recipes.dispatcher import JobState
from rpmsmith_worker.recipes.variant_results import create_summary


def test_a_member_is_retried_if_its_provider_ended_while_it_was_failing(tmp_path):
    def evaluate_variant(name, _):
        summary = create_summary(variants[name], State.SUCCEEDED if name == "lib" else State.FAILED)
        return summary, None if name == "lib" else Reason(Code.MISSING_DEPENDENCY, "pkgconfig(lib)")

    variants = {name: Variant(f"{name}.spec", name) for name in ("app", "lib")}
    (tmp_path / "queries").mkdir()
    store = Mock(directory=tmp_path, variants_dir=tmp_path / "store/variants")
    store.download_directory.return_value, store.list_names.return_value = tmp_path / "queries", ["lib"]
    store.variants_dir.mkdir(parents=True)
    context = Mock()
    context.services.rpm_parsers.describe_all.return_value = []
    chain = Chain(context, variants, store, evaluate_variant)
    chain.load_state(Mock(), {"app"})
    assert chain.select_variants(JobState({"app"}, 2), Mock()) == []
    chain.record_end("app")
    assert chain.select_variants(JobState(set(), 2), Mock()) == ["app"]
