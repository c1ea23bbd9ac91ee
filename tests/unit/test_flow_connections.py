"""The `http` step on real sockets. Names and addresses are made up: every connection goes to the test's own server."""

import asyncio
import logging
import socket
import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace

import httpcore
import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from headrace.fleet.flows.http import pools
from headrace.fleet.flows.http.addresses import AddressGuard
from headrace.fleet.flows.http.connecting import Resolver
from headrace.fleet.flows.http.pools import Pools
from headrace.model.errors import ConfigError
from headrace.model.settings import load_settings
from headrace.testing import Kit
from tests.apps import offering
from tests.support.http_servers import http_server
from tests.support.personal import new_key
from tests.unit.test_flow_http import error_of
from tests.unit.test_flows import value_of

PUBLIC, PRIVATE = "1.2.3.4", "10.0.0.7"
ONCE = {"retry": {"max_attempts": 1}}


def stand_in(port, names, allowed=()):
    """Pools whose connections all go to that port of loopback, and the addresses that they asked for."""
    asked = []

    async def resolve(workspace, host):
        found = names.get(host, [])
        return found() if callable(found) else found

    async def connect(address, _, timeout):
        asked.append(address)
        if address in names.get("down", ()):
            raise httpcore.ConnectError
        return await httpcore.AnyIOBackend().connect_tcp("127.0.0.1", port, timeout)

    return Pools(allowed, resolve, connect), asked


@pytest.fixture
def kit():
    with Kit(offering.app, encryption={"keys": [new_key()]}) as kit:
        step = kit._world._worker.executor.flow_actions.http

        def use(port, names=None, allowed=()):
            kit._world.call(step.close())
            step.network, asked = stand_in(port, names or {"api.test": [PUBLIC]}, allowed)
            return asked

        kit.use = use
        yield kit
        kit._world.call(step.close())


def test_which_addresses_are_refused():
    refused = """127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.99
        198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1%lo
        fc00::1 fd00::1 fec0::1 ff0e::1 ::ffff:127.0.0.1
        ::ffff:a00:1 ::10.0.0.1 ::ffff:0:a00:1 64:ff9b::a00:1 64:ff9b:1::102:304 2002:a00:1:: 2001:0:102:304::1"""
    guard = AddressGuard(())
    assert list(filter(guard.permits, refused.split())) == []
    assert all(map(guard.permits, (PUBLIC, "172.32.0.1", f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2a00::1")))
    permitted = filter(AddressGuard(("10.0.0.0/24", "::1")).permits, refused.split())
    assert list(permitted) == ["10.0.0.1", "::1", "::ffff:a00:1"]


def test_the_setting_takes_addresses_and_networks(monkeypatch):
    for text in ("127.0.0.1, 10.0.0.0/8", '["127.0.0.1", "10.0.0.0/8"]'):
        monkeypatch.setenv("HEADRACE_FLOWS__ALLOW_NETWORKS", text)
        assert load_settings().flows.allow_networks == ("127.0.0.1/32", "10.0.0.0/8")
    monkeypatch.setenv("HEADRACE_FLOWS__ALLOW_NETWORKS", "localhost")
    with pytest.raises(ConfigError, match="list addresses or networks"):
        load_settings()


def test_the_address_that_is_judged_is_the_one_connected_to(kit):
    changing = iter([[PUBLIC], [PRIVATE]])
    names = {
        "inner.test": [PRIVATE, f"::ffff:{PRIVATE}"],
        "mixed.test": [PRIVATE, "1.2.3.5", PUBLIC],
        "down": ["1.2.3.5"],
        "changing.test": lambda: next(changing),
    }
    with http_server(lambda request: request.reply(connection="close")) as server:
        asked = kit.use(server.port, names)
        error = error_of(kit, {"url": "http://inner.test"})
        assert "GET inner.test: its address is not public" in error
        assert PRIVATE not in error
        assert "no address was found" in error_of(kit, {"url": "http://none.test"}, **ONCE)
        assert value_of(kit, {"http": {"url": "http://mixed.test"}})["status"] == 200
        assert value_of(kit, {"http": {"url": "http://changing.test"}})["status"] == 200
        assert "is not public" in error_of(kit, {"url": "http://changing.test"})
        assert asked == ["1.2.3.5", PUBLIC, PUBLIC]
        assert [headers["host"] for _, headers, _ in server.seen] == ["mixed.test", "changing.test"]


def test_each_redirect_is_judged_unless_its_network_is_allowed(kit):
    def answer(request):
        request.reply(302, location="http://inner.test/in") if request.path == "/" else request.reply(body=b"inner")

    with http_server(answer) as server:
        names = {"api.test": [PUBLIC], "inner.test": [PRIVATE]}
        asked = kit.use(server.port, names)
        assert "redirected to inner.test: its address is not public" in error_of(kit, {"url": "http://api.test"})
        assert asked == [PUBLIC]
        kit.use(server.port, names, ["10.0.0.0/24"])
        assert value_of(kit, {"http": {"url": "http://api.test"}})["text"] == "inner"


def test_connections_are_kept_and_cookies_and_the_environment_are_not_used(kit, monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text("default login operator password theirs")
    with http_server(lambda request: request.reply(set_cookie="session=1")) as server, http_server() as proxy:
        monkeypatch.setenv("NETRC", str(netrc))
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
        kit.use(server.port)
        for workspace in ("a", "a", "b"):
            flow = {"name": "flow", "steps": [{"http": {"url": "http://api.test/x"}}]}
            kit.client.flows.publish(flow, workspace=workspace)
            kit.client.start("flow", workspace=workspace).result()
        paths, headers, ports = zip(*server.seen, strict=True)
        assert (paths, proxy.seen) == (("/x",) * 3, [])
        assert ports[0] == ports[1] != ports[2]
        assert [each["cookie"] or each["authorization"] for each in headers] == [None] * 3


def test_a_body_with_no_end_meets_a_limit(kit, monkeypatch):
    ended = threading.Event()

    def answer(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while not ended.wait(0.01):
            request.wfile.write(b"x" * int(request.path[1:]))

    with http_server(answer) as server:
        kit.use(server.port)
        assert "may have 1 MB" in error_of(kit, {"url": "http://api.test/300000"})
        monkeypatch.setattr("headrace.fleet.flows.http.step.USUAL_SECONDS", 0.2)
        assert "no whole answer within 0.2 s" in error_of(kit, {"url": "http://api.test/1"}, **ONCE)
        ended.set()


def test_the_libraries_errors_and_logs_hold_no_secret(kit, caplog):
    def answer(request):
        echo = request.headers["x-key"]
        request.reply(x_echo=echo) if request.path == "/" else request.wfile.write(f"{echo}\r\n\r\n".encode())

    caplog.set_level(logging.DEBUG)
    kit.client.secrets.set("key", "Zq81xKw7", hosts="api.test")
    with http_server(answer) as server:
        kit.use(server.port)
        options = {"url": "http://api.test", "headers": {"x-key": "${{ secrets.key }}"}}
        assert value_of(kit, {"http": options})["headers"]["x-echo"] == "[secret]"
        error = error_of(kit, options | {"url": "http://api.test/garbage"}, **ONCE)
    assert "the answer was not HTTP" in error
    assert "Zq81xKw7" not in error + caplog.text


def test_a_certificate_is_checked_against_the_name(kit, tmp_path, monkeypatch):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=api.test")
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, datetime(2020, 1, 1, tzinfo=UTC), datetime(2099, 1, 1, tzinfo=UTC)
    )
    signed = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("api.test")]), False).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (file := tmp_path / "api.pem").write_bytes(signed.public_bytes(pem) + private)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file)
    with http_server(tls=tls) as server:
        names = {"api.test": [PUBLIC], "other.test": [PUBLIC]}
        kit.use(server.port, names)
        assert "its certificate is not trusted" in error_of(kit, {"url": "https://api.test"}, **ONCE)
        monkeypatch.setenv("SSL_CERT_FILE", str(file))
        kit.use(server.port, names)
        assert value_of(kit, {"http": {"url": "https://api.test"}})["status"] == 200
        assert "Hostname mismatch" in error_of(kit, {"url": "https://other.test"}, **ONCE)


async def get(network, workspace, url="http://api.test/"):
    async with network.turn(workspace) as send:
        response = await send(httpx.Request("GET", url))
        await response.aread()
        await response.aclose()
        return response.status


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def test_one_workspace_cannot_use_up_the_connections():
    release = threading.Event()

    async def scenario(server):
        network, asked = stand_in(server.port, {"api.test": [PUBLIC]})
        noisy = asyncio.gather(*(get(network, "noisy", "http://api.test/slow") for _ in range(120)))
        await until(lambda: len(server.seen) >= 50)
        assert await get(network, "quiet") == 200
        assert len(asked) == 51
        release.set()
        assert await noisy == [200] * 120
        assert len(asked) == 51
        await network.close()

    with http_server(lambda request: (request.path == "/" or release.wait(30)) and request.reply()) as server:
        asyncio.run(scenario(server))


@pytest.mark.parametrize("url", ["http://api.test/", "https://api.test/"])
def test_a_request_that_is_cancelled_at_any_moment_ends_and_leaves_no_socket(url):
    async def scenario(listener, turns):
        network, _ = stand_in(listener.getsockname()[1], {"api.test": [PUBLIC]})
        task = asyncio.create_task(get(network, "w", url))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=10)
        assert task.cancelled(), turns
        with suppress(BlockingIOError), listener.accept()[0] as connection, suppress(ConnectionResetError):
            connection.setblocking(False)
            while await asyncio.wait_for(asyncio.get_running_loop().sock_recv(connection, 65536), 10):
                pass

    for turns in range(30):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            asyncio.run(scenario(listener, turns))


def test_no_socket_is_left_by_idle_workspaces_or_cancelled_requests(monkeypatch):
    monkeypatch.setattr(pools, "IDLE_CONNECTIONS", 3)
    count = SimpleNamespace(open=0)

    async def serve(reader, writer):
        count.open += 1
        while data := await reader.read(65536):
            if data.startswith(b"GET / "):
                writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        count.open -= 1
        writer.close()

    async def scenario():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            network, _ = stand_in(server.sockets[0].getsockname()[1], {"api.test": [PUBLIC]})
            stuck = [asyncio.create_task(get(network, "w", url)) for url in ("https://api.test/", "http://api.test/x")]
            await until(lambda: count.open == 2)
            for task in stuck:
                task.cancel()
            await until(lambda: count.open == 0)
            for number in range(10):
                await get(network, f"w{number}")
            await until(lambda: count.open == 3)
            await network.close()
            await until(lambda: count.open == 0)

    asyncio.run(scenario())


def test_one_workspaces_slow_lookups_leave_threads_for_others():
    release, begun = threading.Event(), []

    def look_up(host, *_, **__):
        if host == b"none.test":
            raise socket.gaierror
        if host == b"slow.test":
            begun.append(host)
            release.wait(30)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (PUBLIC, 0))] * 2

    async def scenario():
        resolve = Resolver(look_up)
        for _ in range(20):
            given_up = [asyncio.create_task(resolve("noisy", "slow.test")) for _ in range(10)]
            await until(lambda: len(begun) >= 4)
            await asyncio.sleep(0)
            for task in given_up:
                task.cancel()
        assert [await resolve("quiet", host) for host in ("api.test", "none.test")] == [[PUBLIC], []]
        assert len(begun) == 4
        release.set()
        assert await resolve("noisy", "api.test") == [PUBLIC]

    asyncio.run(scenario())
