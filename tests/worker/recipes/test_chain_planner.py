"""The planner against a simulated builder."""

from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_worker.recipes.chain_planner import ChainPlanner, Member, Progress


def simulate(needs, *, hidden=(), failing=(), in_chroot=(), pick=lambda count: 0, max_started_count=3):
    """Member NAME provides NAME. A `hidden` one does so only once it is built.

    Return the planner, and the members in the order in which they were built.
    """
    members = {name: Member(set(each), set() if name in hidden else {name}) for name, each in needs.items()}
    planner, started, built, attempt_count = ChainPlanner(members), [], [], 0
    while started := [*started, *planner.start_ready_members(max_started_count)]:
        assert len(started) <= max_started_count
        assert (attempt_count := attempt_count + 1) <= len(needs) * (len(needs) + 1)
        name = started.pop(pick(len(started)))
        if missing := set(needs[name]) - {*built, *in_chroot}:
            planner.record_unresolved(name, missing)
        elif name in failing:
            planner.record_failure(name)
        else:
            built.append(name)
            planner.record_done(name, {name})
    assert planner.is_finished
    return planner, built


NAMES = st.sampled_from("abcdefg")


@given(
    st.fixed_dictionaries({name: st.sets(NAMES, max_size=2) for name in "abcdefg"}),
    *(st.sets(NAMES, max_size=size) for size in (7, 1)),
    st.randoms(),
)
def test_exactly_the_buildable_members_are_built_once(needs, hidden, failing, random):
    planner, built = simulate(needs, hidden=hidden, failing=failing, pick=random.randrange)
    expected = set()
    for _ in needs:
        expected |= {name for name in needs if needs[name] <= expected} - failing
    assert sorted(built) == sorted(expected)
    outcome = planner.get_outcome()
    for cycle in outcome.cycles:
        assert cycle[0] == cycle[-1]
        assert all(cycle[index + 1] in needs[name] for index, name in enumerate(cycle[:-1]))
    assert {*outcome.causes, *outcome.causes.values()}.isdisjoint(built)
    for name, member in planner.members.items():
        was_tried = member.progress is not Progress.WAITING or member.unresolved_at is not None
        assert was_tried or name in outcome.causes


def test_a_member_waits_for_the_chain_although_the_chroot_has_its_dependency():
    assert simulate({"app": ["lib"], "lib": []}, in_chroot=["lib"])[1] == ["lib", "app"]


def test_a_cycle_is_entered_where_the_chroot_has_a_dependency():
    needs = {"a": ["b"], "b": ["c"], "c": ["a"], "app": ["b"]}
    assert simulate(needs, in_chroot=["c"])[1] == ["b", "a", "app", "c"]


def test_a_cycle_and_a_failure_are_named_with_what_they_block():
    needs = {"a": ["b"], "b": ["a"], "c": ["a"], "bad": [], "d": ["bad"], "e": ["d"], "good": []}
    planner, built = simulate(needs, failing=["bad"])
    assert built == ["good"]
    assert planner.get_outcome().cycles == [["a", "b", "a"]]
    assert planner.get_outcome().causes == {"c": "a", "d": "bad", "e": "bad"}


def test_a_long_chain_needs_no_recursion():
    needs = {f"p{index}": [f"p{index + 1}"] for index in range(2000)} | {"p2000": []}
    planner, built = simulate(needs, failing=["p1000"])
    assert built == [f"p{index}" for index in range(2000, 1000, -1)]
    assert len(planner.get_outcome().causes) == 1000
