"""The offline boundary, inside an outer private namespace whose own link is the only target."""

import select
import socket
import subprocess

import pytest
from intercept import Intercepted, once
from lab import eventually, in_mounts, python, threads_in
from network import IPV4, IPV6
from puppets import do, paused

pytestmark = pytest.mark.usefixtures("network")


@pytest.fixture(params=[IPV4, IPV6])
def host(request):
    return request.param


def listen(lab, host, protocol):
    """A listener in the outer namespace, and code that sends to it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
    listener = lab.undo.enter_context(socket.socket(family, kind))
    listener.bind((host, 4711))
    if protocol == "tcp":
        listener.listen()
    return (
        listener,
        f"s = socket.socket({int(family)}, {int(kind)}); s.connect(('{host}', 4711)); s.send(b'x')",
    )


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_the_first_packet_goes_nowhere_and_kills_the_tree(lab, host, protocol):
    listener, send = listen(lab, host, protocol)
    process = lab.running(
        f"os.fork() or idle(); ready(); input(); {send}; idle()", stdin=subprocess.PIPE
    )
    receipt = lab.result(process, "\n").proven(status=137)
    assert (receipt["trigger"], receipt["network_protocol"]) == ("network", protocol)
    assert receipt["network_destination"] == (f"[{host}]:4711" if ":" in host else f"{host}:4711")
    assert "--allow-network" in receipt["hint"] and "--block-network" in receipt["hint"]
    assert len(process.tree) == 2 and all(each.dead() for each in process.tree)
    assert not select.select([listener], [], [], 0.05)[0]


@pytest.mark.parametrize(
    "group, protocol", [("ff05::fb", "udp"), ("224.0.0.251", "udp"), ("ff05::1", "ip:58")]
)
def test_a_packet_to_a_multicast_group_is_a_trip_too(lab, group, protocol):
    """The last is a ping. The run's own link is all that they can reach."""
    family, number = 10 if ":" in group else 2, 0 if protocol == "udp" else 58
    # The port begins with the byte that would make ICMPv6 a router solicitation.
    send = f"s = socket.socket({family}, 2, {number}); s.bind(('', 0x8500))"
    send += f"; s.sendto(b'\\x80' + bytes(7), ('{group}', 5353))"
    receipt = lab.run("--", *python(f"{send}; time.sleep(5)")).proven(status=137)
    assert receipt["network_protocol"] == protocol and group in receipt["network_destination"]


def test_the_receipt_names_the_first_packet_though_it_looks_like_a_lookup(lab):
    query = bytes(12) + b"\x011\x010\x010\x03127\x07in-addr\x04arpa\0"
    send = f"[socket.socket(2, 2).sendto({query}, ('{IPV4}', port)) for port in (4711, 4712)]"
    process = lab.running(f"ready(); input(); {send}; ready(); idle()", stdin=subprocess.PIPE)
    with paused(lab.hold(process.pid)):
        do(process, "")
    assert lab.result(process).proven(status=137)["network_destination"] == f"{IPV4}:4711"


def test_allow_network_lets_it_through(lab, host):
    listener, send = listen(lab, host, "udp")
    lab.run("--allow-network", "--", *python(send)).proven("EXITED")
    assert listener.recv(1) == b"x"


def test_a_workload_that_sends_and_exits_at_once(lab, host):
    _, send = listen(lab, host, "udp")
    process = lab.running(f"ready(); input(); {send}; os._exit(0)", stdin=subprocess.PIPE)
    process.send_signal(19)  # so that the supervisor sees the packet and the exit together
    process.stdin.write("\n"), process.stdin.flush()
    assert process.tree[0].dead(30)
    process.send_signal(18)
    assert lab.result(process).proven(status=137)["trigger"] == "network"


@pytest.mark.intercepts
def test_a_leftover_that_sends_after_the_command_has_exited(lab):
    def let_it_send(_):
        tool.process.stdin.write("\n"), tool.process.stdin.flush()
        eventually(lambda: not threads_in(lab.leftovers().pop() / "target"))

    _, send = listen(lab, IPV4, "udp")
    hook = once(lambda call: call.is_write("cgroup.kill"), let_it_send)
    command = ["run", "--", *python(f"os.fork() and os._exit(0); input(); {send}")]
    tool = Intercepted(lab, hook, *command, stdin=subprocess.PIPE)
    tool.process.wait(60)
    assert tool.result().proven(status=137)["trigger"] == "network"


def test_loopback_works_and_an_idle_workload_never_trips_it(lab):
    code = f"""
        for family, loopback, far in ((2, "127.0.0.1", "{IPV4}"), (10, "::1", "{IPV6}")):
            asking = socket.socket(family, socket.SOCK_DGRAM)
            asking.connect((far, 4711))  # how programs learn their own address; it sends nothing
            for host in (loopback, asking.getsockname()[0]):
                server = socket.create_server((host, 0), family=family)
                socket.create_connection(server.getsockname()[:2]).send(b"x")
                assert server.accept()[0].recv(1) == b"x"
        time.sleep(5)  # the kernel's listener reports and router solicitations go out meanwhile"""
    lab.run("--", *python(code)).proven("EXITED")


def with_resolver(lab, host):
    """A prefix under which names that are not in the hosts file are asked of this address."""
    (lab.dir / "resolv.conf").write_text(f"nameserver {host}\n")
    (lab.dir / "hosts").write_text("127.0.0.1 localhost\n127.0.0.7 listed\n")
    return in_mounts("for f in resolv.conf hosts; do mount --bind $f /etc/$f; done")


def test_asking_for_the_name_of_its_own_address_is_no_trip(lab, host):
    code = """
        own = ["127.0.0.2", "::1", "::ffff:127.0.0.1", "192.0.0.8", "::ffff:192.0.0.8"]
        for address in [*own, "fd65:6767::1"]:
            socket.getnameinfo((address, 0), 0)
        print(socket.gethostbyname("listed"), socket.gethostbyaddr("127.0.0.7")[0])"""
    result = lab.run("--timeout", 60, "--", *python(code), prefix=with_resolver(lab, host))
    assert result.proven("EXITED") and result.out == "127.0.0.7 listed\n"
    assert (lab.dir / "hosts").read_text() == "127.0.0.1 localhost\n127.0.0.7 listed\n"


@pytest.mark.parametrize("name", [IPV4, IPV6, "192.0.2.127", "example.test"])
def test_any_other_lookup_is_a_trip(lab, name):
    code = python(f"socket.gethostbyaddr({name!r})")
    receipt = lab.run("--", *code, prefix=with_resolver(lab, IPV4)).proven(status=137)
    assert receipt["network_destination"] == f"{IPV4}:53"


@pytest.mark.needs("ping")
def test_ping_works_on_loopback_and_trips_elsewhere(lab, host):
    lab.run("--", "ping", "-c1", "::1" if ":" in host else "127.0.0.1").proven("EXITED")
    receipt = lab.run("--", "ping", "-c1", host).proven(status=137)
    assert receipt["network_protocol"] == ("ip:58" if ":" in host else "ip:1")


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_block_network_fails_connections_and_kills_nothing(lab, host, protocol):
    listener, send = listen(lab, host, protocol)
    code = f"""
        socket.create_connection((server := socket.create_server(("localhost", 0))).getsockname())
        try: {send}
        except OSError: print("failed")"""
    no_tun = in_mounts("mount -t tmpfs none /dev/net")
    result = lab.run("--block-network", "--", *python(code), prefix=no_tun)
    assert result.proven("EXITED") and result.out == "failed\n"
    assert not select.select([listener], [], [], 0)[0]


def test_the_network_is_not_both_allowed_and_blocked(lab):
    result = lab.run("--allow-network", "--block-network", "--", "echo", "ran")
    assert result.failed(125, "bad_value") and result.out == ""


def test_the_callers_network_is_unchanged(lab):
    def view():
        return subprocess.check_output(
            "ip -o address; ip route; ip -6 route | cut -d' ' -f1-3", shell=True
        )

    before = view()
    process = lab.running("ready(); idle()")
    assert view() == before
    process.terminate()
    lab.result(process).proven(status=143)


def test_without_a_boundary_it_does_not_run(lab):
    prefix = in_mounts("mount -t tmpfs none /dev/net")
    result = lab.run("--", "echo", "ran", prefix=prefix)
    assert "/dev/net/tun" in result.failed(125, "admission")["reason"] and result.out == ""


def test_its_namespace_ends_with_it(lab):
    """Handing it a device gives it an id in ours, which lasts as long as it does."""

    def ids():
        return subprocess.check_output(["ip", "netns", "list-id"])

    process = lab.running("ready(); idle()")
    subprocess.run(["ip", "link", "set", "test0", "netns", str(process.tree[0].pid)], check=True)
    assert ids()
    process.terminate()
    lab.result(process).proven(status=143)
    eventually(lambda: not ids())
