"""A small billing service: `python billing.py [PORT]`. It issues one invoice per idempotency key."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

invoices: dict[str, str] = {}


class Billing(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Idempotency-Key"]
        if key not in invoices:
            invoices[key] = f"INV-{len(invoices) + 1}"
            print(f"Issued {invoices[key]} for {order}", flush=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"invoice": invoices[key]}).encode())


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8099), Billing)
    print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
