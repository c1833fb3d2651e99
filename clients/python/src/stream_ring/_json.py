"""JSON in which no number is rounded."""

import json
import re
import secrets
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

# The encoder cannot write a Decimal, so that passes through it as a string with this mark.
_MARK = secrets.token_hex(12)
_MARKED = re.compile(f'"{_MARK}([^"]*)"')


def _stand_in(value: object) -> str:
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise ValueError(f"JSON has no {value}")
        return f"{_MARK}{value}"
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    raise TypeError(f"JSON has no {type(value).__name__}")


_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_stand_in)
_decoder = json.JSONDecoder(parse_float=Decimal)


def dumps(value: object) -> str:
    """As json.dumps, but it also takes a Decimal, a UUID, a date or a time."""
    return _MARKED.sub(r"\1", _encoder.encode(value))


def loads(text: str) -> Any:
    """As json.loads, but each number that is no integer becomes a Decimal."""
    return _decoder.decode(text)
