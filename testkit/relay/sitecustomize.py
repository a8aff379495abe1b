"""Has a child of the service run as a fork of `testkit.engine_server`.

Python imports this file as it starts, since `forks.EngineServer` puts its folder on PYTHONPATH. The child's own
process stays, as a relay: it ends as the fork does, and the fork ends with it.
"""

import os
import sys


def relay(address, connection):
    import marshal
    import signal
    import socket
    from contextlib import suppress
    from pathlib import Path

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps((str(Path.cwd()), dict(os.environ)))], [0, 1, 2, connection])
        os.close(connection)
        status = int(server.recv(16) or -signal.SIGKILL)  # no answer: the fork's whole group was killed
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if sys.orig_argv[-2:-1] == ["megatune_core.processes.child_main"]:
    relay(os.environ["ENGINE_SERVER"], int(sys.orig_argv[-1]))
