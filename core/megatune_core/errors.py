"""Refusals that a caller can act on. Each carries its HTTP status, so that one handler answers them all."""


class ServiceError(Exception):
    status = 500
    code = "server_error"

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code or self.code
        self.status = status or self.status


class InvalidRequestError(ServiceError):
    status = 400
    code = "invalid_request"


class AuthenticationError(ServiceError):
    status = 401
    code = "invalid_api_key"


class NotFoundError(ServiceError):
    status = 404
    code = "not_found"


class ConflictError(ServiceError):
    status = 409
    code = "in_use"


class TooLargeError(ServiceError):
    status = 413
    code = "too_large"


class QueueFullError(ServiceError):
    status = 429
    code = "queue_full"


class TooManyRequestsError(ServiceError):
    status = 429
    code = "too_many_requests"


class UnavailableError(ServiceError):
    status = 503
    code = "unavailable"


class DiskFullError(ServiceError):
    status = 507
    code = "disk_full"
