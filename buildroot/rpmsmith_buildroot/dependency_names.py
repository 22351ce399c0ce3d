"""The names in a dependency's text, which is in rpm's syntax."""

import re

OPERATORS = frozenset(("and", "or", "if", "unless", "else", "with", "without"))
COMPARISON = re.compile(r" (?:[<>]=?|=) [^ )]+")
HOST_NAME = re.compile(r"(/usr)?/bin/sh$|glibc($|\()|libc\.so\.|ld-linux|ld64\.so\.|rtld\(")


def list_words(dependency: str) -> list[str]:
    """Return the words of a simple or rich dependency. Its capabilities' names are among them."""
    words = [word.lstrip("(") for word in dependency.split()]
    return [name for word in words if (name := word[: len(word) - max(0, word.count(")") - word.count("("))])]


def list_names(dependency: str) -> list[str]:
    """Return the names of the capabilities."""
    if " " not in dependency:
        return [dependency]
    return [word for word in list_words(COMPARISON.sub("", dependency)) if word not in OPERATORS]


def split_conjunction(dependency: str) -> list[str]:
    """Return the operands of `(a and b)`, or else only `dependency`."""
    if not dependency.startswith("("):
        return [dependency]
    operands: list[list[str]] = [[]]
    depth = 0
    for word in dependency[1:-1].split():
        if not depth and word in OPERATORS:
            if word != "and":
                return [dependency]
            operands.append([])
        else:
            operands[-1].append(word)
            depth += word.count("(") - word.count(")")
    return list(map(" ".join, operands))


def is_secondary_path(name: str) -> bool:
    """Whether `name` is a path that only the filelists metadata has, by the rule of createrepo_c."""
    return name.startswith("/") and not (
        name.startswith("/etc/") or "bin/" in name or name == "/usr/lib/sendmail"
    )


def is_host_name(name: str) -> bool:
    """Whether `name` is of the shell or the C library, which a host has even if a project bundles one."""
    return bool(HOST_NAME.match(name))
