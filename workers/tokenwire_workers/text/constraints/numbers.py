"""Fits a schema's numbers to llguidance, which reads each as a double and writes whole ones as i64.

A bound is moved inwards to one that it can keep. Any other number is kept exactly, or refused.
"""

import json
import math
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher

from tokenwire_workers.text.schemas import SAME_VALUE, Json, listed, walk

_EXACT = 2**53  # a double holds every integer below this
_LARGEST = 2**63 - 1
_NEEDS_BOTH_BOUNDS = 10**18  # llguidance overflows as it looks for the next power of ten
_TINY = 1e-70  # each zero nests a bound's regex deeper, and not many more would compile
# Each side's keywords, by the sign that makes them upper bounds.
_SIDES = {1: ("maximum", "exclusiveMaximum"), -1: ("minimum", "exclusiveMinimum")}


def hold_numbers(root: Json) -> None:
    """Raises `ValueError`, which names the keyword and the number that can't be held."""
    text = json.dumps(root)
    has_integers = '"integer"' in text
    combines = any(f'"{keyword}"' in text for keyword in SAME_VALUE)
    for schema in walk(root):
        may_be_integer = has_integers and (combines or schema.get("type") != "number")
        for key in ("const", "enum"):
            _check_constant(key, schema.get(key), may_be_integer)
        if _is_number(schema.get("multipleOf")):
            schema["multipleOf"] = _step(schema["multipleOf"])
        schema |= _bounds(schema)


def _check_constant(keyword: str, value: Any, may_be_integer: bool) -> None:
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            _check_constant(keyword, member, may_be_integer)
    elif _is_number(value) and not _is_written_exactly(value, may_be_integer):
        raise ValueError(f"{keyword}: {value} can't be held exactly; a string can")


def _is_written_exactly(number: float, may_be_integer: bool) -> bool:
    if abs(number) > _LARGEST and may_be_integer:
        return False
    read = _read(number)
    if isinstance(number, float):
        return read == number
    if abs(number) > _LARGEST:
        return Decimal(repr(read)) == number
    return number == _LARGEST or (read == number and abs(read) < _LARGEST)


def _step(step: float) -> float:
    """llguidance multiplies by ten until it is whole, which 0.07 misses and its neighbour hits."""
    exact = Decimal(repr(step)).copy_abs().normalize()
    places = len(f"{exact:f}".partition(".")[2])
    digits = exact.scaleb(places)
    for ulps in sorted(range(-8, 9), key=abs) if digits < 2**32 else ():
        scaled = _read(near := float(exact) + ulps * math.ulp(step))
        for _ in range(places):
            scaled *= 10
        if scaled == digits:
            return near
    raise ValueError(f"multipleOf: {step} can't be held exactly; a whole step below 2^32 can")


def _bounds(schema: Json) -> Json:
    signs = {key: sign for sign in _SIDES for key in _SIDES[sign] if _is_number(schema.get(key))}
    types = listed(schema.get("type"))
    is_whole = "integer" in types and "number" not in types
    is_narrow = _width(schema, signs) < 1
    moved: Json = {}
    for key, sign in signs.items():
        limit, exclusive = sign * schema[key], _SIDES[sign][1]
        is_open = key == exclusive or schema.get(exclusive) is True  # as in draft 4
        # llguidance lets an exclusive bound itself through where it is large, or the range narrow.
        if is_open and abs(limit) >= _EXACT:
            limit = int(limit) - 1
        elif is_open and is_narrow and not is_whole and limit % 1 == 0:
            limit = min(math.nextafter(limit, -math.inf), limit - _TINY)
        if is_whole and sign == 1 and limit >= _LARGEST:
            moved[key] = _LARGEST  # where llguidance's integers end anyway
        else:
            moved[key] = sign * _at_most(limit, is_whole)
        if sign * moved[key] < -_LARGEST:
            raise ValueError(f"{key}: {schema[key]} can't be held; numbers end at ±2^63")
        if sign * moved[key] <= -_NEEDS_BOTH_BOUNDS and -sign not in signs.values():
            moved[_SIDES[-sign][0]] = -sign * _at_most(_LARGEST, is_whole)
    if _width(moved, signs) < 0 <= _width(schema, signs):
        named = " and ".join(f"{key} {schema[key]}" for key in reversed(signs))
        raise ValueError(f"no number between {named} can be held exactly")
    return moved


def _width(bounds: Json, signs: dict[str, int]) -> Decimal:
    upper, lower = (
        [Decimal(bounds[key]) for key in signs if signs[key] == side] for side in _SIDES
    )
    return min(upper) - max(lower) if upper and lower else Decimal("inf")


def _at_most(limit: float, is_whole: bool) -> float:
    """The greatest upper bound under which llguidance writes nothing over `limit`."""
    limit = max(-2 * _LARGEST, min(limit, _LARGEST))
    if 0 < abs(limit) < _TINY:
        limit = 0 if limit > 0 else -_TINY
    bound = float(limit)
    while True:
        if abs(bound) < _EXACT:
            if _read(bound) <= limit:
                return limit if bound == limit else bound
        # A number that may have a fraction is written by the double's shortest digits.
        elif bound <= limit and (is_whole or Decimal(repr(bound)) <= limit):
            return int(bound)
        bound = math.nextafter(bound, -math.inf)


def _read(number: float) -> float:
    """The double that llguidance takes a number for. With 17 digits it may not be the nearest."""
    if abs(number) < _EXACT and number % 1 == 0:
        return float(number)
    schema = json.dumps({"const": number})
    grammar = json.loads(LLMatcher.grammar_from_json_schema(schema, overrides={}))
    return float(grammar["grammars"][0]["json_schema"]["const"])


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf  # llguidance refuses the rest
