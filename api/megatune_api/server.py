"""Runs the API on uvicorn."""

import socket
import tempfile

import uvicorn

from megatune_api.app import create_app
from megatune_core.service import Service
from megatune_core.settings import Settings

_SECONDS_TO_DRAIN = 3  # an open event stream would otherwise hold up a shutdown for ever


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
    uvicorn.Server(config).run([listener])
