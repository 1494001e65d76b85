"""Checks JSON against a schema, and names the field that is wrong."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from omni_serve.errors import InvalidRequestError

MOST_JSON_VALUES = 200_000
"""Parsing holds up every stream, and costs by the value rather than by the byte."""

M = TypeVar("M", bound=BaseModel)


def parse_object(data: bytes) -> dict[str, Any]:
    """The parser refuses nesting deeper than 200 levels."""
    if len(data) > MOST_JSON_VALUES and data.count(b",") + data.count(b"[") + data.count(b"{") > MOST_JSON_VALUES:
        raise InvalidRequestError(None, f"The JSON has over {MOST_JSON_VALUES:,} values.", "body_too_large", 413)
    try:
        parsed = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InvalidRequestError(None, f"The body is not valid JSON in UTF-8: {error}.", "invalid_json") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError(None, "The body must be a JSON object.", "invalid_json")
    return parsed


def validate(shape: type[M], fields: Any, within: str = "") -> M:
    """`within` is the name of the field that holds `fields`, if there is one."""
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
    prefix = [within] if within else []
    param, place = (".".join(prefix + list(map(str, first["loc"][:depth]))) for depth in (1, None))
    if first["type"] == "missing":
        raise InvalidRequestError(param, f"`{place}` is required.", "missing_required_parameter")
    problem = first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        problem = f"this model takes only {', '.join(shape.model_fields)}"
    raise InvalidRequestError(param or None, f"`{place}`: {problem}.")
