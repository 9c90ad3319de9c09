"""The attributes of an error that handlers test: how one is read and set, and what it can mean."""

import errno
import re
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

# The attributes and keys that lead from an error to a value: ("response", "Error", "Code").
Path = tuple[str, ...]

_CONSTANTS = {"True": True, "False": False, "None": None}
_LOST_ERRNOS = (errno.ECONNRESET, errno.ECONNABORTED, errno.ETIMEDOUT, errno.EPIPE)
# Each of these is matched against a name or a code, in lower case and with only its letters.
_ALREADY_DONE = re.compile(
    "integrity|unique|duplicate|(?<!not)exists|already|conditionalcheck|preconditionfailed"
    "|^conflict(error|exception)?$"
)
_REFUSAL = re.compile(
    "throttl|slowdown|toomany|ratelimit|limitexceeded|throughput|declined|denied|invalid"
    "|validation|notfound|nosuch|refused|connecttimeout"
)
_LOST_REPLY = re.compile(
    "internal|unavailable|timeout|timedout|deadline|servererror|servicefailure|badgateway"
    "|apierror|connection(error|reset|lost|closed|aborted)|network"
)
_ASKS_FOR_A_RETRY = re.compile("^(is|should|can)?(retry(able)?|retriable|transient|temporary)$")


class Detail(NamedTuple):
    """One value that an error is given. As text, `response.Error.Code=InternalError`."""

    path: Path
    value: object

    @classmethod
    def parse(cls, text: str) -> "Detail":
        path, _, value = text.partition("=")
        return cls(tuple(map(unquote, path.split("."))), _value_of(value))

    def __str__(self) -> str:
        value = quote(str(self.value), safe="")
        if _value_of(value) != self.value:  # a string that looks like a number or a constant
            value = "".join(f"%{byte:02X}" for byte in str(self.value).encode())
        steps = (quote(step, safe="").replace(".", "%2E") for step in self.path)
        return f"{'.'.join(steps)}={value}"

    def put_on(self, error: BaseException) -> None:
        owner: Any = error
        for step in self.path[:-1]:
            if value_at(owner, (step,)) is None:
                _put(owner, step, _Fields())
            owner = value_at(owner, (step,))
        _put(owner, self.path[-1], self.value)

    @property
    def is_already_done(self) -> bool:
        word = self.path[-1] if self.value is True else self.value
        # The numbers are those of a unique violation in SQL, MySQL and MongoDB.
        return means_already_done(str(word)) or word in ("23505", 1062, 11000, errno.EEXIST)

    @property
    def is_a_refusal(self) -> bool:
        return self.is_already_done or bool(_REFUSAL.search(_letters(self.value)))

    @property
    def is_retry_after(self) -> bool:
        return _letters(self.path[-1]) == "retryafter"

    @property
    def can_mean_lost_reply(self) -> bool:
        """Going by its words alone."""
        if self.is_a_refusal:
            return False
        if self.path[-1] == "errno":
            return self.value in _LOST_ERRNOS
        if isinstance(self.value, str):
            return bool(_LOST_REPLY.search(_letters(self.value)))
        name = _letters(self.path[-1])
        if _ASKS_FOR_A_RETRY.search(name):
            return True
        return self.value is True and bool(_LOST_REPLY.search(name)) and not _REFUSAL.search(name)


def means_already_done(word: str) -> bool:
    """Whether a class's name, or a code, says that the work was done before."""
    return bool(_ALREADY_DONE.search(_letters(word)))


def value_at(owner: Any, path: Path) -> Any:
    """None if there is none."""
    with suppress(Exception):
        for step in path:
            if isinstance(owner, Mapping):
                owner = owner[step]
            else:
                owner = owner[int(step)] if step.isdigit() else getattr(owner, step)
        return owner
    return None


class _Fields(dict[str, Any]):
    """A part that the error lacks. A handler may read it by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _put(owner: Any, step: str, value: object) -> None:
    if isinstance(owner, MutableMapping):
        owner[step] = value
    else:
        setattr(owner, step, value)


def _value_of(text: str) -> object:
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else _CONSTANTS.get(text, unquote(text))


def _letters(word: object) -> str:
    return re.sub("[^a-z]", "", str(word).lower())
