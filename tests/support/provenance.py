"""Verifies a result directory's provenance with gpgv, rpm and the in-toto project's library."""

import hashlib
import json
import subprocess
import tempfile
from pathlib import Path

from google.protobuf import json_format
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.resource_descriptor import ResourceDescriptor
from in_toto_attestation.v1.statement import Statement


def verify_provenance(result_dir, pubkey=None):
    """Return the statement. Its subjects must be exactly the directory's RPMs."""
    result_dir = Path(result_dir)
    path, pubkey = (
        result_dir / "provenance.json",
        pubkey or (result_dir.parents[1] / "pubkey.gpg").read_bytes(),
    )
    with tempfile.TemporaryDirectory() as home:
        subprocess.run(
            ["gpg", "--homedir", home, "-o", f"{home}/keys", "--dearmor"], input=pubkey, check=True
        )
        command = ["gpgv", "--homedir", home, "--keyring", f"{home}/keys", f"{path}.asc", path]
        subprocess.run(command, check=True, capture_output=True)
    Statement.copy_from_pb(json_format.Parse(path.read_text(), statement_pb2.Statement())).validate()
    statement = json.loads(path.read_text())
    assert statement["predicateType"] == "https://slsa.dev/provenance/v1"
    predicate = json_format.ParseDict(statement["predicate"], Provenance())  # rejects unknown fields
    for dependency in predicate.build_definition.resolved_dependencies:
        ResourceDescriptor.copy_from_pb(dependency).validate()
    assert predicate.run_details.builder.id and predicate.build_definition.external_parameters
    rpms = sorted(result_dir.rglob("*.rpm"))
    query = ["rpm", "-qp", "--nosignature", "--qf", "%{SHA256HEADER}\n", *rpms]
    header_digests = subprocess.run(query, check=True, capture_output=True, text=True).stdout.split()
    assert {
        each["name"]: (each["digest"]["sha256"], each["annotations"]["headerSha256"])
        for each in statement["subject"]
    } == {
        str(rpm.relative_to(result_dir)): (hashlib.sha256(rpm.read_bytes()).hexdigest(), header_digest)
        for rpm, header_digest in zip(rpms, header_digests, strict=True)
    }
    return statement


def select_dependencies(statement, role):
    """Return them by name."""
    dependencies = statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    return {each.get("name"): each for each in dependencies if each["annotations"]["role"] == role}
