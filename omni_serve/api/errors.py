"""Failures in OpenAI's error shape."""

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from omni_serve.errors import GenerationError, InvalidRequestError, UnavailableError


def error_response(error: Exception) -> JSONResponse:
    param, headers, message = None, None, str(error)
    if isinstance(error, InvalidRequestError):
        status, code, param = error.status, error.code, error.param
    elif isinstance(error, HTTPException):
        status, code, message, headers = error.status_code, None, error.detail, error.headers
    elif isinstance(error, UnavailableError):
        status, code, headers = 503, "unavailable", {"Retry-After": "5"}
    elif isinstance(error, GenerationError):
        status, code = 500, "generation_failed"
    else:
        status, code, message = 500, "internal_error", "The server failed. Its log has the details."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": param, "code": code}}, status, headers)


async def handle_error(request: Request, error: Exception) -> JSONResponse:
    return error_response(error)


def invalid_body(error: ValidationError) -> InvalidRequestError:
    first = error.errors(include_input=False)[0]
    if not first["loc"]:
        return InvalidRequestError(None, f"The body must be a JSON object in UTF-8. {first['msg']}.", "invalid_json")
    param = str(first["loc"][0])
    if first["type"] == "missing":
        return InvalidRequestError(param, f"`{param}` is required.", "missing_required_parameter")
    return InvalidRequestError(param, f"`{param}`: {first['msg'].removeprefix('Value error, ')}.")
