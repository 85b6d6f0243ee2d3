"""The `format`s of strings that are enforced, as patterns. JSON Schema makes any other a mere note."""

_HEX = "[0-9a-fA-F]"

_LEAP_PAIR = "(?:0[48]|[2468][048]|[13579][26])"  # two digits that four divides
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_LEAP_PAIR}|{_LEAP_PAIR}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M)?(?:[0-9]+S)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DAYS = "(?:[0-9]+Y(?:[0-9]+M)?(?:[0-9]+D)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _ipv6() -> str:
    """Eight groups, or at most seven around `::`. The last two may be written as an IPv4 address."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{6}}(?:{group}:{group}|{_IPV4})"]
    for before in range(8):
        endings = []
        if before < 7:
            endings.append(f"(?:{group}:){{0,{6 - before}}}{group}")
        if before < 6:
            endings.append(f"(?:{group}:){{0,{5 - before}}}{_IPV4}")
        forms.append(f"{':'.join([group] * before)}::(?:{'|'.join(endings)})?")
    return f"(?:{'|'.join(forms)})"


def _uris(letters: str) -> tuple[str, str]:
    """RFC 3986's absolute and relative references, with more `letters` than its own."""

    def one(more: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    segments = f"(?:/{one(':@')}*)*"
    authority = rf"//(?:{one(':')}*@)?(?:\[{_ipv6()}\]|{one('')}*)(?::[0-9]*)?{segments}"
    ending = rf"(?:\?{one(':@/?')}*)?(?:#{one(':@/?')}*)?"
    return (
        f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{authority}|/?(?:{one(':@')}+{segments})?){ending}",
        f"(?:{authority}|(?:/{one(':@')}+|{one('@')}+){segments}|/?){ending}",
    )


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_URIS, _IRIS = _uris(""), _uris("\u00a0-\ud7ff\uf900-\U000efffd")
_BODIES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_WORD}(?:\.{_WORD})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _URIS[0],
    "uri-reference": "|".join(_URIS),
    "iri": _IRIS[0],
    "iri-reference": "|".join(_IRIS),
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},  # as pydantic names them
}
STRING_FORMATS = {name: f"^(?:{body})$" for name, body in _BODIES.items()}
