"""The processes that a command starts for its service. Ctrl-C does not reach them, and they end with it."""

import ctypes
import logging
import os
import signal
import subprocess
import threading

from megatune_core.settings import Settings

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


def start(
    command: list[str], settings: Settings, stop_signal: signal.Signals, output: int | None = None
) -> subprocess.Popen[bytes]:
    """The child gets `stop_signal` if this process is killed, and may get it several times."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)

    def prepare() -> None:
        signal.signal(stop_signal, signal.SIG_DFL)  # `nohup` is meant for this process alone
        if prctl:
            prctl(_PR_SET_PDEATHSIG, stop_signal)

    return subprocess.Popen(
        command,
        env=os.environ | {"MEGATUNE_DATA_DIR": str(settings.data_dir)},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=prepare,
    )


class KeptRunning:
    """Restarts a command when it ends. One thread starts and stops it, as PDEATHSIG fires when that thread exits."""

    def __init__(self, command: list[str], settings: Settings, stop_signal: signal.Signals) -> None:
        self._command, self._settings, self._stop_signal = command, settings, stop_signal
        self._stop, self._kill = threading.Event(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def wind_down(self) -> bool:
        """Ask it to stop. Returns whether it has."""
        self._stop.set()
        return not self._keeper.is_alive()

    def close(self) -> None:
        """Stop it and wait. If `wind_down` has already asked and it is still running, it is killed."""
        (self._kill if self._stop.is_set() else self._stop).set()
        self._keeper.join()

    def _keep(self) -> None:
        while not self._stop.is_set():
            process = start(self._command, self._settings, self._stop_signal)
            while process.poll() is None and not self._stop.wait(0.2):
                pass
            if not self._stop.is_set():
                log.warning(
                    "%s ended with status %s. Restarting it.", " ".join(self._command), process.returncode
                )
                self._stop.wait(2)
            process.send_signal(self._stop_signal)
            while process.poll() is None and not self._kill.wait(0.02):
                pass
            process.kill()
            process.wait()
