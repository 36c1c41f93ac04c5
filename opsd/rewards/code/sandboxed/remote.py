"""Proxies in the examiner's process for objects that stay in the program's, such as a function or a tree."""

import operator
import reprlib
from collections.abc import Callable
from typing import Any, Protocol

_QUERIES: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "bool": bool,
    "delitem": operator.delitem,
    "float": float,
    "getattr": getattr,
    "getitem": operator.getitem,
    "hash": hash,
    "int": int,
    "iter": iter,
    "len": len,
    "neg": operator.neg,
    "next": next,
    "repr": repr,
    "reversed": reversed,
    "round": round,
    "setattr": setattr,
    "setitem": operator.setitem,
    "str": str,
}
_ARITHMETIC = ("add", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
# Tests compare a result with the expected value by these, as in `abs(result - 0.5) < 1e-6`. A program's object could
# simply agree with anything, so they are forwarded only when both operands are the program's.
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "sub")
_IN_NO_CONTAINER = "\0 a value that no test has added"


class Owner(Protocol):
    """The connection through which a `Remote` reaches the program's process."""

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a standard function, such as `len`, on these arguments in the program's process."""

    def call(self, function: "Remote", arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call one of the program's functions, and return its result."""


class Remote:
    """A proxy for an object in the program's process, to which it forwards calls, attributes and operators."""

    __doc__ = None  # or a test would see the text above as the docstring of the program's function

    # Any other attribute is the real object's, so these have names that it is unlikely to use.
    __slots__ = ("remote_handle", "remote_name", "remote_owner")
    remote_owner: Owner
    remote_handle: int
    remote_name: str

    def __init__(self, owner: Owner, handle: int, name: str) -> None:
        object.__setattr__(self, "remote_owner", owner)
        object.__setattr__(self, "remote_handle", handle)
        object.__setattr__(self, "remote_name", name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Call the real object in the program's process."""
        return self.remote_owner.call(self, arguments, keywords)

    def __contains__(self, item: Any) -> bool:
        """Return whether the real object contains an item, unless it claims to contain everything."""
        return bool(self.remote_owner.apply(operator.contains, self, item)) and not self._claims_everything()

    def __instancecheck__(self, value: Any) -> bool:
        return bool(self.remote_owner.apply(isinstance, value, self))

    def __enter__(self) -> Any:
        return self.remote_owner.apply(operator.methodcaller("__enter__"), self)

    def __exit__(self, *_: Any) -> None:
        """Leave the context as if nothing were raised, so that the program cannot swallow a failed assertion."""
        self.remote_owner.apply(operator.methodcaller("__exit__", None, None, None), self)

    def _claims_everything(self) -> bool:
        """Return whether the real object claims to contain a value that no test has added, to pass any `in` test."""
        try:
            return bool(self.remote_owner.apply(operator.contains, self, _IN_NO_CONTAINER))
        except TypeError:  # a container of numbers cannot even look for a text
            return False


def _forwarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method for `Remote` that runs `function(real_object, *operands)` in the program's process."""
    return lambda remote, *operands: remote.remote_owner.apply(function, remote, *operands)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method such as `__radd__` for `Remote`, which runs `function(other, real_object)` remotely."""
    return lambda remote, other: remote.remote_owner.apply(function, other, remote)


def _between_remotes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a binary method for `Remote` that is forwarded to the program only if both operands are proxies."""

    def method(remote: Remote, other: Any) -> Any:
        """Apply the operator in the program's process, or decline if the other operand is not a proxy."""
        return remote.remote_owner.apply(function, remote, other) if type(other) is Remote else NotImplemented

    return method


def _add_operators() -> None:
    """Define the special methods of `Remote`, which Python looks up on the class and not through `__getattr__`."""
    for name, function in _QUERIES.items():
        setattr(Remote, f"__{name}__", _forwarded(function))
    for name in _ARITHMETIC:
        setattr(Remote, f"__{name}__", _forwarded(getattr(operator, f"__{name}__")))
        setattr(Remote, f"__r{name}__", _reflected(getattr(operator, f"__{name}__")))
    for name in _COMPARISONS:
        setattr(Remote, f"__{name}__", _between_remotes(getattr(operator, name)))


_add_operators()


class BriefRepr(reprlib.Repr):
    """A `repr` that abbreviates a value of any size, and never calls into the program."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        for limit in ("maxlist", "maxtuple", "maxdict", "maxset", "maxfrozenset"):
            setattr(self, limit, 40)  # items
        for limit in ("maxstring", "maxlong", "maxother"):
            setattr(self, limit, 300)  # characters

    def repr_Remote(self, remote: Remote, level: int) -> str:
        """Show a proxy by its name alone. `reprlib` finds this method by the name of the value's class."""
        return f"<{remote.remote_name}>"

    def repr_int(self, number: int, level: int) -> str:
        """Show an integer's digits, or only its number of bits if it is huge."""
        # Writing a number's digits takes time that grows with the square of their count.
        bits = number.bit_length()
        return super().repr_int(number, level) if bits < 10_000 else f"<a number of {bits} bits>"
