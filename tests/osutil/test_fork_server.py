import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rpmsmith_osutil.fork_server import ForkServer
from rpmsmith_osutil.subprocesses import CommandError
from tests.support.daemon import is_alive
from tests.support.polling import wait_until

FUNCTIONS = """
import os, pathlib, shutil, signal, sys, time

call_count = 0

def copy_input():
    shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)

def count_calls():
    global call_count
    print(call_count := call_count + 1)

def print_server_pid():
    print(SERVER_PID)

def raise_error():
    raise ValueError("invalid input")

def exit_with_message():
    sys.exit("invalid input")

def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)

def sleep_forever():
    path = pathlib.Path(__file__).with_name("pid.new")
    path.write_text(str(os.getpid()))
    path.rename(path.with_suffix(""))
    time.sleep(600)

SERVER_PID = os.getpid()
"""


@pytest.fixture
def run_function(tmp_path, monkeypatch):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    server = ForkServer(["functions"])
    yield lambda name, timeout=60, **options: server.run_function(
        f"functions:{name}", timeout=timeout, **options
    )
    server.stop_server()


def find_sleeping_process(tmp_path):
    wait_until((tmp_path / "pid").exists)
    return psutil.Process(int((tmp_path / "pid").read_text()))


def test_concurrent_calls_with_large_input_and_output_do_not_mix(run_function):
    inputs = [bytes([index]) * 2**21 for index in range(8)]
    with ThreadPoolExecutor(len(inputs)) as executor:
        assert list(executor.map(lambda data: run_function("copy_input", stdin=[data]), inputs)) == inputs


def test_a_call_does_not_affect_the_next(run_function):
    assert [run_function("count_calls") for _ in range(2)] == [b"1\n", b"1\n"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("raise_error", "(?s)failed with status 1: .*ValueError: invalid input$"),
        ("exit_with_message", "failed with status 1: invalid input$"),
        ("kill_process", "failed with status -9$"),
    ],
)
def test_a_failure_has_its_status_and_stderr(run_function, name, expected):
    with pytest.raises(CommandError, match=expected):
        run_function(name, stdin=[b"x" * 2**20])
    assert run_function("count_calls") == b"1\n"


def test_a_call_times_out(run_function):
    with pytest.raises(CommandError, match=r"timeout=0\.1 s"):
        run_function("sleep_forever", timeout=0.1, stdin=[b"x" * 2**20])


def test_cancellation_kills_the_call(run_function, tmp_path):
    processes = []

    def check_canceled():
        processes.append(find_sleeping_process(tmp_path))
        raise InterruptedError

    with pytest.raises(InterruptedError):
        run_function("sleep_forever", check_canceled=check_canceled)
    wait_until(lambda: not is_alive(processes[0]))


def test_a_killed_server_is_replaced(run_function):
    server = psutil.Process(int(run_function("print_server_pid")))
    server.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_alive(server))
    assert int(run_function("print_server_pid")) != server.pid


@pytest.mark.usefixtures("run_function")
def test_no_process_outlives_a_killed_caller(tmp_path):
    program = "from rpmsmith_osutil.fork_server import ForkServer\n"
    program += "ForkServer([]).run_function('functions:sleep_forever', timeout=60)"
    with subprocess.Popen([sys.executable, "-c", program]) as caller:
        find_sleeping_process(tmp_path)
        descendants = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    wait_until(lambda: not any(map(is_alive, descendants)))
