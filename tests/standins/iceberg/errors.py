"""The error bodies of the REST specification."""

from ..web import RequestRejectedError, json_response

DEFAULT_ERROR_TYPES = {
    400: "BadRequestException",
    401: "NotAuthorizedException",
    403: "ForbiddenException",
    409: "CommitFailedException",
    419: "AuthenticationTimeoutException",
    500: "CommitStateUnknownException",
    502: "CommitStateUnknownException",
    503: "ServiceUnavailableException",
    504: "CommitStateUnknownException",
}


def build_error(status: int, message: str, error_type: str | None = None) -> RequestRejectedError:
    error_type = error_type or DEFAULT_ERROR_TYPES.get(status, "RESTException")
    return RequestRejectedError(
        json_response({"error": {"message": message, "type": error_type, "code": status}}, status)
    )


def require(condition: object, message: str) -> None:
    """Rejects the request with a 400 unless `condition` is truthy."""
    if not condition:
        raise build_error(400, message, "ValidationException")
