"""Failures that end a command with a message and an exit code, never with a traceback."""

from enum import IntEnum


class ExitCode(IntEnum):
    FAILED = 1  # the job failed, or the work could not be done
    BAD_INPUT = 2  # a flag, a file or a name is wrong
    UNAVAILABLE = 3  # the service does not answer, is busy, or refuses the key
    STOPPED = 4  # the job was cancelled or paused


class CommandError(Exception):
    exit_code = ExitCode.FAILED


class InputError(CommandError):
    exit_code = ExitCode.BAD_INPUT


class ServiceAccessError(CommandError):
    exit_code = ExitCode.UNAVAILABLE


class ConnectionLostError(ServiceAccessError):
    """No whole answer came, so asking again may work."""


class NoWorkerError(ServiceAccessError):
    """A chat or a grade needs a worker, and none has registered."""


class StoppedError(CommandError):
    exit_code = ExitCode.STOPPED
