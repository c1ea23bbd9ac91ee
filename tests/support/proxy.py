"""A loopback TCP proxy, so that a test can have an outage of a server that other tests are using."""

import asyncio
import re
import threading
from contextlib import suppress

from headrace.stack.server import HOST, free_port
from tests.support.processes import changed


class Proxy:
    def __init__(self, address):
        """`address` is the server's `host:port`. Clients use `self.address`."""
        host, port = address.rsplit(":", 1)
        self._target = host, int(port)
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self._transports = set()
        self._flowing = asyncio.Event()
        self._server = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.restore()

    def cut(self):
        """Reset every connection, and refuse new ones."""
        self._call(self._cut())

    def stall(self):
        """Keep connections open but pass nothing on, like a network that drops packets."""
        self._loop.call_soon_threadsafe(self._flowing.clear)

    def restore(self):
        self._call(self._restore())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _restore(self):
        self._flowing.set()
        self._server = self._server or await asyncio.start_server(self._serve, HOST, self.port)

    async def _cut(self):
        if self._server:
            self._server.close()
            self._server = None
        for transport in list(self._transports):
            transport.abort()
        self._flowing.set()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        ends = {to_client.transport}
        with suppress(OSError):
            from_server, to_server = await asyncio.open_connection(*self._target)
            ends.add(to_server.transport)
            self._transports |= ends
            if self._server:
                await asyncio.gather(
                    self._pump(lambda: from_client.read(2**16), to_server),
                    self._pump(lambda: self._read_reply(from_server), to_client),
                )
        self._transports -= ends
        for transport in ends:
            transport.abort()

    async def _pump(self, read, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            while data := await read():
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        writer.close()

    async def _read_reply(self, reader):
        return await reader.read(2**16)


class KafkaProxy(Proxy):
    """For one plaintext broker. `settings` are the test's, through the proxy."""

    def __init__(self, settings):
        super().__init__(settings.kafka.bootstrap_servers)
        self.settings = changed(settings, kafka__bootstrap_servers=self.address)

    async def _read_reply(self, reader):
        # A client goes on to the address that the broker names in its replies, so ours is put in its place.
        size = await reader.readexactly(4)
        reply = await reader.readexactly(int.from_bytes(size))
        host, port = self._target
        return size + reply.replace(host.encode() + port.to_bytes(4), host.encode() + self.port.to_bytes(4))


class MongoProxy(Proxy):
    """For a replica set of one member. `settings` are the test's, through the proxy."""

    def __init__(self, settings):
        credentials, address, rest = re.fullmatch(r"mongodb://([^/]*@)?([^/]+)/?(.*)", settings.mongo.uri).groups("")
        super().__init__(address)
        database, _, query = rest.partition("?")
        # Without a direct connection the driver would go on to the address in the replica set's configuration.
        kept = [option for option in query.split("&") if option and not re.match("replicaSet|directConnection", option)]
        uri = f"mongodb://{credentials}{self.address}/{database}?{'&'.join([*kept, 'directConnection=true'])}"
        self.settings = changed(settings, mongo__uri=uri)
