"""The resalloc pool: real SSH servers, allocated by a fake resalloc server."""

import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sqlalchemy import select

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.pools import ResallocPoolConfig
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Lease
from rpmsmith_backend.store.tickets import list_tickets
from rpmsmith_worker.builders.resalloc import ResallocPool, parse_spawn_output
from rpmsmith_worker.builders.resalloc_client import ResallocClient
from rpmsmith_worker.errors import BuilderLost
from tests.support.clients import read_log
from tests.support.polling import wait_until
from tests.support.specs import render_spec
from tests.worker.builders.fake_resalloc import FakeResalloc, Ticket


@pytest.fixture
def server():
    with FakeResalloc() as server:
        yield server


@pytest.fixture
def daemon(server, ssh_servers, create_daemon):
    pool = ssh_servers.configure_pool(
        "resalloc", url=server.url, tags=["big"], retry_delay=0.1, exclusive_server=True
    )
    return create_daemon(pools=[pool]).start()


def format_spawn_output(vm):
    return f"---\nhost: 127.0.0.1\nname: vm_{vm.port}\nssh_port: {vm.port}\n".encode()


def wait_for_release(daemon, server):
    wait_until(
        lambda: (
            all(ticket.closed for ticket in server.tickets) and not daemon.execute_sql("SELECT * FROM leases")
        )
    )


@pytest.mark.slow
def test_a_waiting_task_leaks_no_ticket(server, ssh_servers, daemon):
    vm = ssh_servers.add_server("vm", known=False)

    def submit_build():
        count, build_id = len(server.tickets), daemon.submit(render_spec(), tags=["big"])
        wait_until(lambda: len(server.tickets) > count)
        return build_id

    for set_responsiveness in (
        server.is_responsive.set,
        server.is_responsive.clear,
    ):  # the second ticket comes after its cancel
        set_responsiveness()
        build_id = submit_build()
        daemon.run_cli("cancel", build_id)
        assert daemon.wait(build_id)["state"] == "canceled"
    server.is_responsive.set()
    wait_for_release(daemon, server)
    assert server.tickets[0].tags == ["arch_x86_64", "big", "copr_builder"]
    assert server.tickets[0].sandbox.startswith("acme/tools")

    build_id = submit_build()
    wait_until(lambda: "Waiting for resalloc ticket 3" in read_log(daemon.get_task(build_id)))
    daemon.kill()
    server.output = format_spawn_output(vm)
    task = daemon.start().wait(build_id)
    assert task["state"] == "succeeded" and f"ticket_id=4, name=vm_{vm.port}" in read_log(task)
    wait_for_release(daemon, server)
    assert ssh_servers.is_clean()


@pytest.mark.slow
def test_a_ticket_whose_worker_died_is_found_and_a_retry_gets_another_vm(server, ssh_servers, daemon):
    server.tickets += [Ticket(["of another client"], "")] * 5
    server.is_responsive.clear()
    build_id = daemon.submit(render_spec(build=ssh_servers.gated_script))
    lost_ticket = wait_until(lambda: server.tickets[5:])[0]
    daemon.kill()
    vms = [ssh_servers.add_server(name, known=False) for name in ("dead", "dead2", "alive")]
    server.vms = [*map(format_spawn_output, vms)]
    for vm in vms[:2]:
        vm.stop()
    server.is_responsive.set()
    daemon.start().wait_for_gate(build_id)
    wait_until(lambda: lost_ticket.closed and len(daemon.client.list_tickets()) == 3)
    assert [ticket.output for ticket in server.tickets[6:]] == server.vms
    assert [line.split()[:4] for line in daemon.run_cli("tickets").stdout.splitlines()[1:]] == [
        ["7", "remote", "set", "aside"],
        ["8", "remote", "set", "aside"],
        ["9", "remote", "in", "use"],
    ]
    ssh_servers.open_gate()
    assert daemon.wait(build_id)["state"] == "succeeded"
    wait_until(lambda: not daemon.client.list_tickets())
    assert [ticket.closed for ticket in server.tickets] == [False] * 5 + [True] * 4


def test_by_default_a_lost_ticket_is_listed_and_no_unknown_ticket_is_closed(server, tmp_path):
    def run_cleanup():
        for lease in database.read_with_retry(lambda session: session.scalars(select(Lease)).all()):
            if lease.id == "lost":
                pool.release_and_delete(lease)
        return {ticket["id"]: ticket["state"] for ticket in database.read_with_retry(list_tickets)}

    database = Database(Installation(tmp_path, Config()))
    database.write_with_retry(schema.migrate)
    pool = ResallocPool(
        ResallocPoolConfig(name="vms", driver="resalloc", chroots=("a-x86_64",), url=server.url), database
    )
    server.tickets += [Ticket([], sandbox) for sandbox in ("earlier", "other client", "lost", "held")]
    with database.begin_write() as session:
        session.add(Lease(id="lost", pool=pool.key, handle={"after_ticket": 1}, changed_at=0))
        session.add(Lease(id="held", pool=pool.key, handle={"ticket": 4}, changed_at=0))
    assert run_cleanup() == {2: "unconfirmed", 3: "unconfirmed", 4: "closing"}
    assert not any(ticket.closed for ticket in server.tickets)
    server.tickets.append(Ticket([], "later"))
    server.closeTicket(2)
    assert run_cleanup() == {3: "unconfirmed", 4: "closing"}
    server.closeTicket(3)
    assert run_cleanup() == {4: "closing"}
    assert database.read_with_retry(lambda session: session.get(Lease, "lost")) is None
    database.engine.dispose()


@pytest.mark.slow
def test_the_only_vm_is_tried_again_after_it_was_set_aside(server, ssh_servers, create_daemon):
    pool = ssh_servers.configure_pool("resalloc", url=server.url, set_aside=1, retry_delay=6)
    vm = ssh_servers.add_server("vm", known=False)
    server.vms = [format_spawn_output(vm)]
    vm.stop()
    daemon = create_daemon(pools=[pool]).start()
    build_id = daemon.submit(render_spec())
    wait_until(lambda: server.tickets and server.tickets[0].closed)
    vm.start()
    if pending_tickets := server.tickets[1:]:
        pending_tickets[0].output = server.vms[0]
    task = daemon.wait(build_id)
    assert (task["state"], task["attempts"]) == ("succeeded", 2)


@pytest.mark.slow
def test_neither_faults_nor_a_pending_ticket_fail_a_task(server, ssh_servers, create_daemon):
    stage_timeout, server.is_locked = 5, True
    pool = ssh_servers.configure_pool("resalloc", url=server.url)
    daemon = create_daemon(pools=[pool], limits={"stage_timeout": stage_timeout}).start()
    build_id = daemon.submit(render_spec())
    wait_until(lambda: server.request_count > 3)
    assert "database is locked" in daemon.get_task(build_id)["waiting"]
    server.is_locked = False
    (ticket,) = wait_until(lambda: server.tickets)
    time.sleep(2 * stage_timeout)
    server.is_locked = True
    wait_until(lambda: "fails in collectTicket" in (daemon.get_task(build_id)["waiting"] or ""))
    server.is_locked, ticket.output = False, format_spawn_output(ssh_servers.add_server("vm", known=False))
    task = daemon.wait(build_id)
    assert (task["state"], task["attempts"], len(server.tickets)) == ("succeeded", 1, 1)


def test_the_newest_ticket_is_found_in_few_requests(server):
    client = ResallocClient(server.url)
    for count in (0, 1, 2, 3, 7, 8, 1000, 1001):
        server.tickets, server.request_count = [Ticket([], "")] * count, 0
        assert client.find_newest_id() == count
        assert server.request_count <= 2 * count.bit_length() + 1


def test_a_task_survives_a_server_outage_and_its_release_is_retried(server, ssh_servers, daemon):
    server.output = format_spawn_output(ssh_servers.add_server("vm", known=False))
    server.stop()
    build_id = daemon.submit(render_spec(build=ssh_servers.gated_script))
    wait_until(lambda: "the resalloc server does not respond" in read_log(daemon.get_task(build_id)))
    server.start()
    daemon.wait_for_gate(build_id)
    server.stop()
    daemon.run_cli("cancel", build_id)
    assert daemon.wait(build_id)["state"] == "canceled"
    wait_until(ssh_servers.is_clean)
    assert not server.tickets[0].closed
    server.start()
    wait_for_release(daemon, server)


@pytest.mark.slow
def test_a_vm_that_fails_or_changes_its_key_is_replaced(server, ssh_servers, daemon):
    vm = ssh_servers.add_server("vm", known=False)
    build_id = daemon.submit(render_spec(build=ssh_servers.gated_script))
    wait_until(lambda: server.tickets)
    server.output, server.tickets[0].failed = format_spawn_output(vm), True
    daemon.wait_for_gate(build_id)
    vm.stop()
    vm.change_key()
    vm.start()
    daemon.wait_for_gate(build_id, 2)
    ssh_servers.open_gate()
    task = daemon.wait(build_id)
    assert task["state"] == "succeeded" and len(server.tickets) == 3
    assert "ticket 1 has lost its VM" in read_log(task) and "is not the expected one" in read_log(task)
    wait_for_release(daemon, server)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (b"192.0.2.17\r\nmore words\n", ("192.0.2.17", None, "")),
        (b"---\r\nhost: 1:2:3:4:5:6:7:8\r\nname: 007\r\n", ("1:2:3:4:5:6:7:8", None, "007")),
        (b"---\nhost: vm.example.org\nname: vm\nssh_port: '2222'\n", ("vm.example.org", 2222, "vm")),
    ],
)
def test_parse_spawn_output(output, expected):
    assert parse_spawn_output(output) == expected


@pytest.mark.parametrize(
    "output",
    [
        b"",
        b"-oOption",
        b"two words",
        b"---\n",
        b"---\n[",
        b"---\nhost: [a]",
        b"---\nhost: a\nssh_port: 70000",
    ],
)
def test_invalid_spawn_output_is_rejected(output):
    with pytest.raises(BuilderLost, match="names no usable host"):
        parse_spawn_output(output)


VALID_FRAGMENTS = ["---\n", "host: ", "a", "\n", "ssh_port: ", "1"]


@example(VALID_FRAGMENTS)
@given(
    st.lists(
        st.sampled_from(["---\n", "host: ", "ssh_port: ", "\n", "[", "]", "-", " ", "a", "1", "\0", "*"])
    )
)
def test_any_spawn_output_gives_a_valid_host_or_raises_builder_lost(fragments):
    try:
        host, port, _ = parse_spawn_output("".join(fragments).encode())
    except BuilderLost:
        assert fragments != VALID_FRAGMENTS
        return
    assert host[0] != "-" and host.split() == [host] and (port is None or 0 < port < 2**16)
