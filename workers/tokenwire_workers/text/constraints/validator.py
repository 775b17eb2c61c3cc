"""A process that checks values against their schemas: a line of JSON in, and a line out.

The caller wrote the schema, so a check may take any time or memory, all with the GIL held.
"""

import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import jsonschema
import regex
from jsonschema import ValidationError, _keywords, _utils
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry

_MOST_BYTES = 2**30
_HUNG_SECONDS = 60  # in code that hears no signal; the process then ends
_LATEST = jsonschema.Draft202012Validator
_OLDER = (jsonschema.Draft201909Validator, jsonschema.Draft4Validator)
# A schema's patterns are ECMA's, in which digits and words are ASCII, and `$` is the very end.
_RANGES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9_A-Za-z",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
}
_ALONE = {"$": r"\Z", "[^]": r"[\s\S]", r"\k<": r"\g<"}
_ALONE |= {escape: f"[{ranges}]" for escape, ranges in _RANGES.items()}
_ESCAPE = r"\\[ux]\{(\p{Hex_Digit}+)\}|\\k<|\\."
_PART = rf"{_ESCAPE}|\$|\[\^\](?![^\[]*\])|\[\^?\]?(?:\\.|[^\]\\])*\]"


class _OutOfTime(BaseException):
    """Not an `Exception`, which a format's checker might catch."""


def fault_of(text: str, schema: dict[str, Any]) -> str:
    """What is wrong with a value, or nothing. It quotes no more of the value than keys."""
    try:
        value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except ValueError:
        return "is not whole JSON"
    draft = validator_for(schema, _LATEST)
    fault = _fault_by(draft, value, schema)
    if fault and not _is_written_in(draft, schema):
        # Many are written in an older draft without saying so, and constraints accept that.
        older = next((each for each in _OLDER if _is_written_in(each, schema)), None)
        return _fault_by(older, value, schema) if older else fault
    return fault


def _is_written_in(draft: Any, schema: dict[str, Any]) -> bool:
    return bool(draft(draft.META_SCHEMA).is_valid(schema))


def _fault_by(draft: Any, value: Any, schema: dict[str, Any]) -> str:
    # Later drafts have split `dependencies` in two, and would pass over it.
    keywords = {"multipleOf": _multiple_of, "dependencies": _OLDER[-1].VALIDATORS["dependencies"]}
    # With a registry of its own it fetches no `$ref`. With no `$schema` it keeps our keywords.
    validator = extend(draft, keywords)(  # type: ignore[no-untyped-call]
        {key: each for key, each in schema.items() if key != "$schema"},
        format_checker=_LATEST.FORMAT_CHECKER,
        registry=Registry(),
    )
    try:
        first = next(validator.iter_errors(value), None)
    except Exception as error:
        return f"can't be checked against its schema: {type(error).__name__}: {error}"
    if not first:
        return ""
    found = best_match([first])
    return f"breaks its schema: {found.validator or 'false'} fails at {found.json_path}"


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """The library divides doubles, by which 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("not a multiple")


@lru_cache(256)
def _compiled(pattern: str) -> regex.Pattern[str]:
    def in_class(escape: regex.Match[str]) -> str:
        return rf"\U{escape[1]:0>8}" if escape[1] else _RANGES.get(escape[0], escape[0])

    def translated(part: regex.Match[str]) -> str:
        return _ALONE.get(part[0]) or regex.sub(_ESCAPE, in_class, part[0])

    return regex.compile(regex.sub(_PART, translated, pattern))


def _time_is_up(*_: object) -> None:
    raise _OutOfTime


def main() -> None:
    # The library has no setting for this, and `re` lacks ECMA's `\p{L}` and `(?<name>`.
    patterns = SimpleNamespace(search=lambda pattern, text: _compiled(pattern).search(text))
    vars(_keywords)["re"] = vars(_utils)["re"] = patterns
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    sys.setrecursionlimit(5000)
    signal.signal(signal.SIGPROF, _time_is_up)
    for line in sys.stdin:
        text, schema, seconds = json.loads(line)
        fault: str | None
        signal.alarm(_HUNG_SECONDS)
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                fault = fault_of(text, schema)[:300]
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except _OutOfTime:
            fault = None
        except Exception as error:
            fault = f"can't be checked against its schema: {type(error).__name__}"
        signal.alarm(0)
        sys.stdout.write(json.dumps(fault) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
