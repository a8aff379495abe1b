"""Runs the API on uvicorn."""

import socket
import tempfile

import uvicorn

from megatune_api.app import create_app
from megatune_core.service import Service
from megatune_core.settings import Settings

_SECONDS_TO_DRAIN = 5  # a download or a chat would otherwise hold up a shutdown for as long as it lasts


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The app's own shutdown comes only after its connections close, so event streams are told first."""
        self.config.app.state.closing.set()  # type: ignore[union-attr]
        await super().shutdown(sockets)


def run_api(settings: Settings, listener: socket.socket) -> None:
    tempfile.tempdir = str(settings.scratch_dir)  # uploads are spooled there, and /tmp is often memory
    config = uvicorn.Config(
        create_app(Service(settings)),
        log_config=None,
        access_log=False,  # it would print the signatures of links
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SECONDS_TO_DRAIN,
    )
    _Server(config).run([listener])
