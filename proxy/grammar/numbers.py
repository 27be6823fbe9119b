"""A regex for the numbers between two bounds, in decimal notation."""

from decimal import Decimal
from math import ceil, floor, inf

from proxy.core.request import Json

_WHOLE = r"(0|[1-9]\d*)"
_DECIMALS = 6
_MAX_DECIMALS = 30


def numbers(node: Json) -> str:
    """For a fitted `integer` or `number`, less its `multipleOf`."""
    whole = node["type"] == "integer"
    bounds = {key: Decimal(str(node[key])) for key in node if key.lower().endswith("mum")}
    if not bounds:
        return f"-?{_WHOLE}" + ("" if whole else r"(\.\d+)?([eE][+-]?\d+)?")
    given = max(-int(bound.as_tuple().exponent) for bound in bounds.values())
    places = 0 if whole else min(max(given + 1, _DECIMALS), _MAX_DECIMALS)
    low, high = -inf, inf
    for key, bound in bounds.items():
        units, exclusive = bound.scaleb(places), key.startswith("exclusive")
        if key.lower().endswith("minimum"):
            low = max(low, floor(units) + 1 if exclusive else ceil(units))
        else:
            high = min(high, ceil(units) - 1 if exclusive else floor(units))
    options = _magnitudes(max(low, 0), high, places)
    return "|".join([*options, *("-" + x for x in _magnitudes(max(-high, 1), -low, places))])


def _magnitudes(low: float, high: float, places: int) -> list[str]:
    """From `low` to `high`, counted in units of the last of the decimal `places`."""
    if low > high:
        return []
    first, fraction = str(low).zfill(places + 1), r"(\.\d+)?" if places else ""
    last = "9" * len(first) if high == inf else str(high).zfill(places + 1)
    if len(first) == len(last):
        options = _between(first, last, len(first) - places, places)
    else:
        options = _between(first, "9" * len(first), len(first) - places, places)
        options += _between("1".ljust(len(last), "0"), last, len(last) - places, places)
    if (most := len(last) - places - 2) >= (least := len(first) - places) or high == inf:
        options.append(rf"[1-9]\d{{{least},{'' if high == inf else most}}}{fraction}")
    return options


def _between(low: str, high: str, whole: int, places: int) -> list[str]:
    """The rows of digits from `low` to `high`. The point stands after `whole` of them."""
    if not low.strip("0") and not high.strip("9"):
        if whole < 0:
            return [r"\d*"]
        return [(rf"\d{{{whole}}}" if whole else "") + (r"(\.\d+)?" if places else "")]
    if not low.strip("0") and not high.strip("0") and whole <= 0:
        return ["0*" if whole else r"(\.0+)?"]
    first, last, size = int(low[0]), int(high[0]), len(low) - 1
    spans = [(first, first, low[1:], high[1:])]
    if first < last:
        spans = [(first, first, low[1:], "9" * size), (last, last, "0" * size, high[1:])]
        spans += [(first + 1, last - 1, "0" * size, "9" * size)] * (last - first > 1)
    options = [
        r"\." * (whole == 0) + (str(start) if start == end else f"[{start}-{end}]") + rest
        for start, end, least, most in spans
        for rest in (_between(least, most, whole - 1, places) if size else [""])
    ]
    # Zeros at the end of a fraction need not be written.
    return [*options, ""] if whole <= 0 and not low.strip("0") else options
