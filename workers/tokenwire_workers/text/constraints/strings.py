"""A string's `format` and `pattern` as regexes that take what llguidance's JSON strings do."""

import re

_HEX = r"[\da-fA-F]"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_DOMAIN = r"[a-zA-Z\d]+((\.|-+)[a-zA-Z\d]+)*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_IPV4 = r"\.".join([r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"] * 4)
_GROUP = _HEX + "{1,4}"
_UP_TO = ["", *(f"({_GROUP}(:{_GROUP}){{0,{more}}})?" for more in range(7))]  # so many groups
_IPV6 = "|".join([":".join([_GROUP] * 8), *(f"{_UP_TO[n]}::{_UP_TO[7 - n]}" for n in range(8))])
_PLAIN = r"[\w.~!$&'()*+,;=-]"
_IN_NAME = f"({_PLAIN}|%{_HEX}{{2}})"
_IN_PATH = f"({_IN_NAME}|[:@])"
_HOST = rf"(\[({_IPV6}|v{_HEX}+\.({_PLAIN}|:)+)\]|{_IN_NAME}*)"
_PLACE = rf"(//(({_IN_NAME}|:)*@)?{_HOST}(:\d*)?(/{_IN_PATH}*)*|/?({_IN_PATH}+(/{_IN_PATH}*)*)?)"
# Those that llguidance checks. Any other is only a remark.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_DOMAIN}|\[{_IPV4}\])",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:{_PLACE}(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?",
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
}
# An escape, a class of characters, or one character.
_PIECE = re.compile(r"(?s)\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^]\\])*\]?|.")


def whole_match(pattern: str) -> str:
    """A `pattern` may match anywhere in a string, except where an alternative is anchored."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    return "|".join(
        "(?s:.*)" * (each[:1] != ["^"]) + "".join(each) + "(?s:.*)" * (each[-1:] != ["$"])
        for each in alternatives
    )
