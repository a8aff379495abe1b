"""Runs the API on uvicorn."""

import asyncio
import socket
import tempfile
from collections.abc import Callable

import uvicorn

from megatune_api.app import create_app
from megatune_core.service import Service
from megatune_core.settings import Settings

_SECONDS_TO_DRAIN = 5  # a download or a chat would otherwise hold up a shutdown for as long as it lasts


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, wind_down: Callable[[], bool]) -> None:
        super().__init__(config)
        self._wind_down = wind_down

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        while not (self._wind_down() or self.force_exit):
            await asyncio.sleep(0.05)
        # The app's own shutdown comes only after its connections close, so requests are told first.
        self.config.app.state.closing.set()  # type: ignore[union-attr]
        await super().shutdown(sockets)


def run_api(settings: Settings, listener: socket.socket, wind_down: Callable[[], bool]) -> None:
    """After a signal, the API goes on answering until `wind_down` returns True, or until a second Ctrl-C."""
    tempfile.tempdir = str(settings.scratch_dir)  # uploads are spooled there, and /tmp is often memory
    config = uvicorn.Config(
        create_app(Service(settings)),
        log_config=None,
        access_log=False,  # it would print the signatures of links
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SECONDS_TO_DRAIN,
    )
    _Server(config, wind_down).run([listener])
