"""What the stand-ins for other people's servers share."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler


class QuietHandler(BaseHTTPRequestHandler):
    """It logs no requests. A subclass answers every GET, POST and PUT in its `respond`."""

    def do_GET(self):
        self.respond()

    do_POST = do_PUT = do_GET  # noqa: N815

    def read_body(self):
        return self.rfile.read(int(self.headers.get("content-length", 0)))

    def reply(self, status, body=b"", **headers):
        """Write a header's hyphens as underscores: `retry_after=7`."""
        self.send_response(status)
        for name, value in {"content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(server):
    """Runs a `socketserver` server on a thread until the block ends, and then closes it."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
