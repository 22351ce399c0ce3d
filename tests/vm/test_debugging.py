"""A shell, and the environment of rpm, in a virtual machine."""

import pytest

from tests.support.debugging_specs import assert_launcher_applies, assert_shell_works
from tests.support.polling import wait_until

pytestmark = pytest.mark.timeout(1800)  # there may be no KVM


def test_a_shell_enters_a_kept_vm(create_vm_daemon, project):
    daemon = create_vm_daemon(booted_ahead=0)
    daemon.run_cli("release", assert_shell_works(daemon, project))
    wait_until(lambda: not any(daemon.state.glob("builders/vm-*")))


def test_rpm_runs_through_the_launcher(create_vm_daemon, project, tmp_path):
    assert_launcher_applies(create_vm_daemon(booted_ahead=0), project, tmp_path)
