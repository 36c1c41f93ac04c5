"""Copying a program's values into the examiner's process as plain data, so that none brings its own `==`."""

import collections
import sys
from collections.abc import Callable
from typing import Any

_BUILT_IN_TYPES: dict[str, Any] = {
    kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset)
}

# For each type of the standard library that is copied, by module and name: the arguments that make an equal value.
_ARGUMENTS: dict[tuple[str, str], Callable[[Any], tuple[Any, ...]]] = {
    ("builtins", "complex"): lambda value: (value.real, value.imag),
    ("builtins", "range"): lambda value: (value.start, value.stop, value.step),
    ("array", "array"): lambda value: (value.typecode, value.tolist()),
    ("collections", "Counter"): lambda value: (dict(value),),
    ("collections", "OrderedDict"): lambda value: (dict(value),),
    ("collections", "defaultdict"): lambda value: (_plain_factory(value), dict(value)),
    ("collections", "deque"): lambda value: (list(value), value.maxlen),
    ("datetime", "date"): lambda value: (value.year, value.month, value.day),
    ("datetime", "datetime"): lambda value: (*value.timetuple()[:6], value.microsecond, _fixed_zone(value)),
    ("datetime", "time"): lambda value: (value.hour, value.minute, value.second, value.microsecond, value.tzinfo),
    ("datetime", "timedelta"): lambda value: (value.days, value.seconds, value.microseconds),
    ("datetime", "timezone"): lambda value: (value.utcoffset(None),),
    ("decimal", "Decimal"): lambda value: (str(value),),
    ("fractions", "Fraction"): lambda value: (value.numerator, value.denominator),
}


def describe_copy(value: Any) -> tuple[Any, ...] | None:
    """Describe a value as a kind and plain data, from which `make_copy` builds an equal one, or return None.

    Common types of the standard library and NumPy can be described, and so can subclasses of built-in types.
    """
    value_type = type(value)
    type_name = (value_type.__module__, value_type.__name__)
    if type_name in _ARGUMENTS:
        return "standard", type_name, _ARGUMENTS[type_name](value)
    if value_type is type and value in _BUILT_IN_TYPES.values():
        return "type", value.__name__
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        return "ndarray", value.tolist(), str(value.dtype), value.shape
    if numpy and isinstance(value, numpy.number | numpy.bool_) and type(value.item()) is not value_type:
        return "plain", value.item()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", value_type.__name__, value._fields, tuple(value)
    if isinstance(value, type({}.keys())):
        return "keys", list(value)
    if isinstance(value, type({}.items())):
        return "items", list(value)
    return _describe_as_base(value)


def make_copy(kind: str, *data: Any) -> Any:
    """Build the value that `describe_copy` has described.

    The description comes from the untrusted program, so only listed types are built, and anything else raises.
    """
    match kind, data:
        case "plain", [value]:
            return value
        case "standard", [(module, name), arguments] if (module, name) in _ARGUMENTS:
            return getattr(__import__(module), name)(*arguments)
        case "type", [name]:
            return _BUILT_IN_TYPES[name]
        case "ndarray", [items, dtype, shape]:
            return __import__("numpy").array(items, dtype).reshape(shape)
        case "namedtuple", [name, fields, items]:
            return collections.namedtuple(name, fields, rename=True)(*items)
        case "keys", [keys]:
            return dict.fromkeys(keys).keys()
        case "items", [items]:
            return dict(items).items()
    raise ValueError(f"no value of the kind {kind!r:.40} can be copied")


def _describe_as_base(value: Any) -> tuple[str, Any] | None:
    """Describe an instance of a built-in type's subclass as a value of that type, or return None if it is not one."""
    if isinstance(value, str):
        return "plain", "".join(str.__iter__(value))  # `str` would give an enumeration's name, and not its value
    for base in _BUILT_IN_TYPES.values():
        if isinstance(value, base):
            return "plain", base(value)
    return None


def _plain_factory(mapping: collections.defaultdict[Any, Any]) -> Any:
    """Return a `defaultdict`'s factory if it is a built-in type, and None if it could be the program's own code."""
    factory = mapping.default_factory
    return factory if factory in _BUILT_IN_TYPES.values() else None


def _fixed_zone(moment: Any) -> Any:
    """Return a time zone with a datetime's UTC offset, or None if the datetime is naive."""
    offset = moment.utcoffset()
    return None if offset is None else sys.modules["datetime"].timezone(offset)
