"""Runs a stand-in for someone else's server."""

import threading
from contextlib import contextmanager


@contextmanager
def serving(server):
    """On a thread of its own. On leaving, it is stopped and closed."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
