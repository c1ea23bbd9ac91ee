"""An HTTP server on loopback, whose answers a test writes."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.path, self.headers, self.client_address[1]))
        with suppress(OSError):
            self.server.answer(self)

    do_POST = do_GET

    def reply(self, status=200, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"content_length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass


@contextmanager
def http_server(answer=Handler.reply, tls=None):
    """`seen` has each request's path, headers and client port."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.answer, server.seen, server.port = answer, [], server.server_address[1]
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
