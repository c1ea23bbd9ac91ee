"""Acme's billing service. It wants a token, and issues one invoice per idempotency key."""

import json
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT = 8098
TOKEN = "example-token"
invoices: dict[str, str] = {}


class Billing(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        deal = json.loads(self.rfile.read(int(self.headers["Content-Length"])), parse_float=Decimal)
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"error": "wrong token"})
        key = self.headers["Idempotency-Key"]
        if key not in invoices:
            invoices[key] = f"INV-{len(invoices) + 1}"
            print(f"Issued {invoices[key]} for {deal['deal']}: {deal['gross']}", flush=True)
        self.answer(201, {"number": invoices[key]})

    def answer(self, status: int, body: dict[str, str]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", PORT), Billing)
    print(f"Listening on http://127.0.0.1:{PORT}", flush=True)
    server.serve_forever()
