import psutil
import pytest

from rpmsmith_osutil.subprocesses import CommandError, run_command
from tests.support.daemon import is_alive
from tests.support.polling import wait_until


def test_large_input_and_output_do_not_deadlock():
    assert run_command(["cat"], timeout=60, stdin=[b"x" * 2**20] * 4) == b"x" * 2**22


def test_a_failure_shows_the_command_and_the_end_of_stderr():
    with pytest.raises(CommandError, match=r"(?s)`sh -c .*` failed with status 3: .*\n99999$") as raised:
        run_command(["sh", "-c", "seq 99999 >&2; exit 3"], timeout=60, stdin=[b"x" * 2**20])
    assert len(raised.value.stderr) <= 4000


def test_cancellation_kills_the_process_group(tmp_path):
    children = []

    def check_canceled():
        if (tmp_path / "pid").exists():
            children.append(psutil.Process(int((tmp_path / "pid").read_text())))
            raise InterruptedError

    script = 'sleep 600 & echo $! >"$0.new" && mv "$0.new" "$0"; wait'
    with pytest.raises(InterruptedError):
        run_command(["sh", "-c", script, tmp_path / "pid"], timeout=60, check_canceled=check_canceled)
    wait_until(lambda: not is_alive(children[0]))


def test_timeout():
    with pytest.raises(CommandError, match=r"did not finish within timeout=0\.2 s"):
        run_command(["sleep", "600"], timeout=0.2)


def test_an_error_of_the_input_is_raised():
    with pytest.raises(ZeroDivisionError):
        run_command(["cat"], timeout=60, stdin=(bytes(1 // size) for size in (1, 0)))


def test_a_detached_process_with_an_output_descriptor_is_not_waited_for(tmp_path):
    script = "until [ -e gate ]; do sleep 0.05; done; echo detached"
    with (tmp_path / "log").open("wb") as log:
        run_command(["setsid", "-f", "sh", "-c", script], timeout=60, output=log.fileno(), cwd=tmp_path)
    (tmp_path / "gate").touch()
    wait_until(lambda: (tmp_path / "log").read_text() == "detached\n")


def test_a_command_can_clean_up_within_the_grace_period(tmp_path):
    def check_canceled():
        if (tmp_path / "started").exists():
            raise InterruptedError

    argv = ["sh", "-c", "trap 'rm started; exit' TERM; : >started; sleep 600 & wait"]
    with pytest.raises(InterruptedError):
        run_command(argv, timeout=60, cwd=tmp_path, grace_period=60, check_canceled=check_canceled)
    assert not (tmp_path / "started").exists()
