"""The string formats of JSON Schema, OpenAPI and pydantic, as patterns. zod writes a pattern beside its own."""

import functools
import sys

from kvrelay.services.tokenizer.grammar.schema.budget import Budget
from kvrelay.services.tokenizer.grammar.schema.pattern_parser import parse_pattern
from kvrelay.services.tokenizer.grammar.schema.patterns import Choice, search

FREE_FORMATS = frozenset(
    {"binary", "password", "path", "file-path", "directory-path", "new-path", "unknown", "string", "text", "textarea"}
    | {"int32", "int64", "float", "double"}  # These say how a program stores a number.
)
"""Any string has these formats."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(\d{{4}}-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_HOUR_AND_MINUTE})"
_SECONDS = r"\d+(\.\d+)?S"
_DURATION_TIME = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"
_DURATION = rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_DURATION_TIME})?|{_DURATION_TIME})"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Eight groups, or fewer around `::`. The last two may be written as an IPv4 address."""
    forms = [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    for num_before in range(8):
        before = f"({_GROUP}:){{{num_before}}}:" if num_before else "::"
        room = 7 - num_before
        endings = [f"({_GROUP}:){{0,{room - 1}}}{_GROUP}"] if room else []
        if room >= 2:
            endings.append(f"({_GROUP}:){{0,{room - 2}}}{_IPV4}")
        forms.append(f"{before}({'|'.join(endings)})?")
    return f"({'|'.join(forms)})"


_IPV6 = _ipv6()
_IPV4_NETWORK = rf"{_IPV4}(/(3[0-2]|[12]?\d))?"
_IPV6_NETWORK = rf"{_IPV6}(/(12[0-8]|1[01]\d|[1-9]?\d))?"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])"
_NON_ASCII = r"\u00a0-\u{10ffff}"
_POINTER = "(/([^~/]|~[01])*)*"


def _uri(*, is_relative: bool, more_characters: str = "") -> str:
    """RFC 3986's syntax. A relative reference is one without the scheme."""

    def characters(delimiters: str) -> str:
        return rf"([\w.~!$&'()*+,;={delimiters}{more_characters}-]|%{_HEX}{_HEX})"

    authority = rf"//({characters(':')}*@)?(\[{_IPV6}\]|{characters('')}*)(:\d*)?"
    path = f"(/{characters(':@/')}*)?"
    end = rf"(\?{characters(':@/?')}*)?(#{characters(':@/?')}*)?"
    from_root = f"{authority}{path}|/({characters(':@')}+{path})?"
    absolute = f"[a-zA-Z][a-zA-Z0-9+.-]*:({from_root}|{characters(':@')}+{path})?{end}"
    return f"{absolute}|({from_root}|{characters('@')}+{path})?{end}" if is_relative else absolute


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": rf"[^\s@]+@[\w{_NON_ASCII}-]+(\.[\w{_NON_ASCII}-]+)*",
    "name-email": f"{_EMAIL}|[^<>\n]*<{_EMAIL}>",
    "hostname": _HOSTNAME,
    "idn-hostname": rf"[a-zA-Z0-9{_NON_ASCII}-]+(\.[a-zA-Z0-9{_NON_ASCII}-]+)*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4network", "ipv4interface"), _IPV4_NETWORK),
    **dict.fromkeys(("ipv6network", "ipv6interface"), _IPV6_NETWORK),
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"{_IPV4_NETWORK}|{_IPV6_NETWORK}"),
    **dict.fromkeys(("uri", "url"), _uri(is_relative=False)),
    "uri-reference": _uri(is_relative=True),
    "iri": _uri(is_relative=False, more_characters=_NON_ASCII),
    "iri-reference": _uri(is_relative=True, more_characters=_NON_ASCII),
    "multi-host-uri": r"[a-zA-Z][a-zA-Z0-9+.-]*://\S+",
    **dict.fromkeys(("uuid", "guid"), _uuid(_HEX, _HEX)),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _BASE64),
    "base64url": r"([\w-]{4})*([\w-]{2}(==)?|[\w-]{3}=?)?",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
}

_SAMPLE_DATES = {"time": "", "date-time": "2025-01-01T"}
_SAMPLE_TIMES = ["12:00:00", *("12:00:00." + "0" * digits for digits in range(1, 10))]
_ZONED_TIMES = [time + zone for time in _SAMPLE_TIMES for zone in ("Z", "+00:00")]
_OTHER_TIMES = ["12:00", "12:00Z", "12:00+00:00", *_SAMPLE_TIMES]


def is_other_time_format(name: str, pattern: Choice, budget: Budget) -> bool:
    """Whether a pattern beside the format `name` asks for times that lack the zone or the seconds, as zod's may.

    JSON Schema's formats need both, so no string would fit the format and the pattern.
    """
    if name not in _SAMPLE_DATES:
        return False

    def matches_any(times: list[str]) -> bool:
        return any(search(pattern, _SAMPLE_DATES[name] + time, budget) for time in times)

    return not matches_any(_ZONED_TIMES) and matches_any(_OTHER_TIMES)


def format_pattern(name: str) -> Choice | None:
    return _parsed(name) if name in _PATTERNS else None


@functools.cache
def _parsed(name: str) -> Choice:
    return parse_pattern(f"^({_PATTERNS[name]})$", Budget(sys.maxsize))
