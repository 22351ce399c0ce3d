"""Small specs."""


def render_spec(
    name="hello", *, version="1", tags="", build="", content="hello", description="A test.", extra=""
):
    """Return the spec of a package whose only file is /opt/NAME/content."""
    return f"""\
Name: {name}
Version: {version}
Release: 1
Summary: A test
License: MIT
BuildArch: noarch
{tags}

%description
{description}

%build
{build}

%install
mkdir -p %{{buildroot}}/opt/%{{name}}
echo {content} > %{{buildroot}}/opt/%{{name}}/content

%files
/opt/%{{name}}/content

{extra}
"""


def render_subpackages(count):
    return "".join(
        f"%package part{n}\nSummary: Part\n%description part{n}\nA part.\n%files part{n}\n"
        for n in range(count)
    )


# A %build script that logs its start, then blocks until the test calls `daemon.open_gate()`.
GATED = "echo at the gate; until [ -e /tmp/gate ]; do sleep 0.1; done; echo through the gate"
