"""A statement stays true when its RPMs are signed again."""

import hashlib
import json
import os

import pytest

from rpmsmith_backend.projects.action_types import Branch, Fork, Resign
from rpmsmith_backend.states import State
from rpmsmith_worker.results.provenance.signed_statement import create_statement_files, describe_rpm
from rpmsmith_worker.results.signed_copies import SWITCH_TIME_FILE
from tests.support.daemon import CHROOT
from tests.support.provenance import verify_provenance
from tests.support.results_trees import set_age
from tests.worker.actions.action_harness import FORK, NEW, OLD, PROJECT

PREDICATE = {"buildDefinition": {"externalParameters": {"a": 1}}, "runDetails": {"builder": {"id": "urn:a"}}}


@pytest.fixture
def result_dir(harness):
    directory = harness.chroot_dir / NEW
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [
            describe_rpm(directory, rpm.name, hashlib.sha256(rpm.read_bytes()).hexdigest())
            for rpm in directory.glob("*.rpm")
        ],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": PREDICATE,
    }
    create_statement_files(directory, statement, harness.tree.signer, harness.tree.get_key(PROJECT))
    return directory


def run_action(harness, arguments):
    row = harness.run(arguments)
    assert row.state is State.SUCCEEDED, row.error


def verify_with_current_key(harness, result_dir, project=PROJECT):
    statement = verify_provenance(result_dir, harness.tree.get_key(project).armored.encode())
    assert statement["predicate"] == PREDICATE
    return statement


def test_it_is_true_after_each_step_of_a_key_change(harness, result_dir, grace_period):
    run_action(harness, Resign(PROJECT, rotate=True))
    subject_counts = [len(verify_with_current_key(harness, result_dir)["subject"])]
    for _ in range(2):
        set_age(harness.chroot_dir / SWITCH_TIME_FILE, 1)
        run_action(harness, Resign(PROJECT, rotate=False, is_resumed=True))
        subject_counts.append(len(verify_with_current_key(harness, result_dir)["subject"]))
    assert subject_counts == [4, 4, 2]


def test_a_copy_gets_its_own_and_a_foreign_statement_is_never_signed(harness, result_dir):
    forged = harness.chroot_dir / OLD / "provenance.json"
    forged.write_text(json.dumps(json.loads((result_dir / "provenance.json").read_text())))
    forged.with_suffix(".json.asc").write_bytes((result_dir / "provenance.json.asc").read_bytes())
    run_action(harness, Fork(PROJECT, FORK))
    (copy,) = harness.installation.layout.get_chroot_dir(FORK, CHROOT).glob("*/provenance.json")
    verify_with_current_key(harness, copy.parent, FORK)
    verify_with_current_key(harness, result_dir)
    signature = forged.with_suffix(".json.asc").read_bytes()
    run_action(harness, Resign(PROJECT, rotate=True))
    assert forged.with_suffix(".json.asc").read_bytes() == signature


@pytest.mark.slow
def test_a_branch_shares_it_until_a_key_change(harness, result_dir):
    run_action(harness, Branch(PROJECT, CHROOT, "test-2-x86_64"))
    branched = harness.chroot_dir.with_name("test-2-x86_64") / NEW
    verify_with_current_key(harness, branched)
    run_action(harness, Resign(PROJECT, rotate=True))
    for directory in (result_dir, branched):
        verify_with_current_key(harness, directory)


@pytest.mark.slow
@pytest.mark.parametrize("name", [".provenance.json.asc.next", "provenance.json", "provenance.json.asc"])
def test_an_interrupted_replacement_is_completed(harness, result_dir, monkeypatch, name):
    def replace(source, destination, original=os.replace):
        if os.path.basename(destination) == name:
            raise OSError("interrupted")
        original(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        assert harness.run(Resign(PROJECT, rotate=True)).error == "interrupted"
    run_action(harness, Resign(PROJECT, rotate=False, is_resumed=True))
    verify_with_current_key(harness, result_dir)


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["payload", "another package"])
def test_a_changed_file_does_not_become_a_subject(harness, result_dir, damage):
    rpm = result_dir / "hello-2-1.noarch.rpm"
    other = (harness.chroot_dir / OLD / "hello-1-1.noarch.rpm").read_bytes()
    rpm.write_bytes(rpm.read_bytes()[:-4] + b"evil" if damage == "payload" else other)
    harness.run(Resign(PROJECT, rotate=True))
    text = (result_dir / "provenance.json").read_text()
    assert hashlib.sha256(rpm.read_bytes()).hexdigest() not in text
    assert hashlib.sha256((result_dir / "hello-2-1.src.rpm").read_bytes()).hexdigest() in text
