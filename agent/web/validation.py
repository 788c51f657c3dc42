"""Validation of request bodies and query strings, with one-line errors."""

from aiohttp import web
from pydantic import BaseModel, ValidationError

from agent.errors import NarratorError


async def parse_body[Body: BaseModel](request: web.Request, model: type[Body]) -> Body:
    try:
        return model.model_validate_json(await request.read())
    except ValidationError as error:
        raise _convert_error(error) from None


def parse_query[Query: BaseModel](request: web.Request, model: type[Query]) -> Query:
    try:
        return model.model_validate(dict(request.query))
    except ValidationError as error:
        raise _convert_error(error) from None


def _convert_error(error: ValidationError) -> NarratorError:
    details = error.errors()[0]
    field_name = " ".join(".".join(map(str, details["loc"])).split()) or "Request body"
    return NarratorError(f"{field_name}: {details['msg']}.")
