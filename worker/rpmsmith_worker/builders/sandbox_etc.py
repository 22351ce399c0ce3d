"""What a sandbox sees of the host's /etc. A build can print all of it into a public log."""

import os
from pathlib import Path

# What build tools read, in formats that have no place for a credential. A directory is listed only if that
# holds for all its files. So these are missing: Maven's settings.xml, Java's net.properties and management/,
# CPAN's configuration, sitecustomize.py, rpm's `macros`, openssl.cnf, and the servers' files in ssl/certs.
ETC_PATTERNS = """
    alternatives crypto-policies fonts groff ld.so.* magic mime.types os-release protocols services sgml
    terminfo texmf xml
    java*/**/*.policy java*/**/blocked.certs java*/**/java.conf java*/**/java.security java*/**/jvm*.cfg
    java*/**/logging.properties java*/**/nss*.cfg java*/**/public_suffix_list.dat java*/**/cacerts
    m2.conf maven/logging maven/m2.conf
    python3/debian_config
    rpm/macros.dist rpm/platform
    ssl/certs/ca-bundle.crt ssl/certs/ca-certificates.crt ssl/certs/java/cacerts
"""
# The CA trust store below /etc/pki. The rest of that directory has private keys and entitlements.
PKI_TRUST_STORE = ("ca-trust/extracted", "java/cacerts", "tls/cert.pem")
# `openssl req` needs a configuration, and the host's can hold passwords and PINs.
OPENSSL_CONFIG_PATHS = ("/etc/ssl/openssl.cnf", "/etc/pki/tls/openssl.cnf")
OPENSSL_CONFIG = """\
[req]
distinguished_name = req_distinguished_name
x509_extensions = v3_ca
[req_distinguished_name]
commonName = Common Name
[v3_req]
basicConstraints = CA:FALSE
[v3_ca]
subjectKeyIdentifier = hash
authorityKeyIdentifier = keyid:always,issuer
basicConstraints = critical,CA:TRUE
"""


def build_etc_arguments(etc_directory: Path) -> list[str]:
    """bwrap arguments that show the allowed files of `etc_directory` at /etc."""
    arguments = []
    for pattern in ETC_PATTERNS.split():
        for path in etc_directory.glob(pattern):
            arguments += ["--ro-bind-try", str(path), f"/etc/{path.relative_to(etc_directory)}"]
    return [*arguments, *build_trust_store_arguments(etc_directory / "pki")]


def build_trust_store_arguments(pki_directory: Path) -> list[str]:
    """bwrap arguments that show the CA certificates of `pki_directory`, and nothing else, at /etc/pki."""
    arguments = []
    for name in PKI_TRUST_STORE:
        arguments += ["--ro-bind-try", str(pki_directory / name), f"/etc/pki/{name}"]
    # The symlinks point into the trust store. A regular file is a server's, and may include its key.
    for path in pki_directory.glob("tls/certs/*"):
        if path.is_symlink():
            arguments += ["--symlink", os.readlink(path), f"/etc/pki/tls/certs/{path.name}"]
    return arguments
