"""The Redis keys that one run's programs use: how they use them, what they hold, and their time.

The server's clock cannot be moved. So when the programs' is, the relay ends their blocking pops by
it, and shortens a key's life just before the key is next used. One that is not used again stays,
for the witness to see.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .resp import Error, Frames
from .wire import Wire

_POLL = 0.02
# A key that is read twice so many seconds apart, with no work between, is being polled.
_POLLED_AFTER = 0.5

# Takes milliseconds off each key's life. Gives those that are left, and how many entries it has.
# A stream keeps its entries, so it has those that some group has not read or not acknowledged.
_AGE_AND_MEASURE = b"""
local counts = {list = 'LLEN', set = 'SCARD', zset = 'ZCARD', hash = 'HLEN'}
local function fields(flat)
  local all = {}
  for i = 1, #flat, 2 do all[flat[i]] = flat[i + 1] end
  return all
end
local found = {}
for i, key in ipairs(KEYS) do
  local life, age = redis.call('PTTL', key), tonumber(ARGV[i])
  if life >= 0 and age > 0 then redis.call('PEXPIRE', key, string.format('%d', life - age)) end
  local kind, size = redis.call('TYPE', key).ok, 0
  if counts[kind] then size = redis.call(counts[kind], key) end
  for _, flat in ipairs(kind == 'stream' and redis.call('XINFO', 'GROUPS', key) or {}) do
    local group = fields(flat)
    local unread = redis.call('XRANGE', key, '(' .. group['last-delivered-id'], '+', 'COUNT', 1000)
    size = size + group.pending + #unread
  end
  found[i] = {redis.call('PTTL', key), size}
end
return found
"""


@dataclass(kw_only=True)
class Key:
    # The seconds of skipped time that its life already allows for.
    aged: float
    # Seconds that it has left on the programs' clock, and its entries, as of the last look.
    life: float = math.inf
    size: int = 0
    # The fewest entries that it has been seen with. So many were there before the run.
    least: float = math.inf
    is_polled: bool = False
    is_taken_from: bool = False
    # The time of the last work, and of the first read since.
    first_read: tuple[float, float] = (0, 0)


@dataclass(eq=False)
class Blocked:
    """A command that waits for an entry."""

    client: Wire
    seconds: float
    began: float
    received: int
    # The number of writes that there had been when it last found nothing.
    looked_at: int = -1
    is_answered: bool = False

    @property
    def was_given_up(self) -> bool:
        return self.client.received() != self.received and not self.is_answered


class Keyspace:
    """Any thread may call it. Keys are followed only once `skipped` is set."""

    def __init__(self, since: Callable[[float], float]) -> None:
        self._since = since
        # By how many seconds the programs' clock has been moved.
        self.skipped: Callable[[], float] | None = None
        self.blocked: set[Blocked] = set()
        self._writes = 0
        self._news = threading.Condition()
        self._lock = threading.Lock()
        # By a store's variable.
        self._servers: dict[str, Frames] = {}
        self._keys: dict[str, dict[bytes, Key]] = {}
        # The server would not show or age the keys, so their time is not the programs'.
        self.has_failed = False

    @property
    def is_used(self) -> bool:
        return bool(self._keys)

    def start_afresh(self, skipped: Callable[[], float]) -> None:
        """For another run, where the relay outlasts them."""
        self.close()
        with self._lock:
            self.skipped, self.has_failed, self._servers, self._keys = skipped, False, {}, {}

    def will_use(self, store: str, names: Iterable[bytes], connect: Callable[[], Frames]) -> None:
        assert self.skipped
        with self._lock:
            if store not in self._servers:
                self._servers[store], self._keys[store] = connect(), {}
            keys, now, ages = self._keys[store], self.skipped(), {}
            for name in names:
                if name not in keys or keys[name].aged < now:
                    key = keys.setdefault(name, Key(aged=now))
                    ages[name], key.aged = now - key.aged, now
            self._measure(store, ages)

    def key(self, store: str, name: bytes) -> Key:
        """One that is still in use as a new run starts has been forgotten."""
        return self._keys.get(store, {}).get(name) or Key(aged=0)

    def note_read(self, key: Key, last_work: float) -> None:
        if key.first_read[0] != last_work:
            key.first_read = last_work, time.monotonic()
        key.is_polled |= self._since(key.first_read[1]) > _POLLED_AFTER

    def look(self) -> dict[tuple[str, bytes], Key]:
        """Every key that has been used, as it is now."""
        with self._lock:
            for store, keys in self._keys.items():
                self._measure(store, dict.fromkeys(keys, 0))
            return {(store, x): keys[x] for store, keys in self._keys.items() for x in keys}

    def _measure(self, store: str, ages: dict[bytes, float]) -> None:
        if not ages or self.has_failed:
            return
        assert self.skipped
        milliseconds = (b"%d" % round(each * 1000) for each in ages.values())
        server = self._servers[store]
        try:
            server.send((b"EVAL", _AGE_AND_MEASURE, b"%d" % len(ages), *ages, *milliseconds))
            found: Any = server.read().value
        except OSError:
            found = Error()
        if isinstance(found, Error):
            self.has_failed = True
            return
        for name, (life, size) in zip(ages, found, strict=True):
            key = self._keys[store][name]
            key.life = life / 1000 - (self.skipped() - key.aged) if life >= 0 else math.inf
            key.size = size if key.life > 0 else 0
            key.least = min(key.least, key.size)

    def note_change(self) -> None:
        """Something was written, or the clock has moved."""
        with self._news:
            self._writes += 1
            self._news.notify_all()

    def seconds_left(self, blocked: Blocked) -> float:
        return blocked.seconds - self._since(blocked.began)

    @contextmanager
    def blocking(self, client: Wire, seconds: float) -> Iterator[Iterator[None]]:
        """Gives a turn whenever there may be an entry, until the time is up."""
        blocked = Blocked(client, seconds, time.monotonic(), client.received())
        self.blocked.add(blocked)
        client.is_excused = lambda: (
            blocked.looked_at == self._writes and self.seconds_left(blocked) > 0
        )
        try:
            yield self._turns(blocked)
            blocked.is_answered = True
        finally:
            client.is_excused = lambda: False
            self.blocked.discard(blocked)

    def _turns(self, blocked: Blocked) -> Iterator[None]:
        while True:
            writes = self._writes
            yield
            if self.seconds_left(blocked) <= 0:
                return
            blocked.looked_at = writes
            with self._news:
                if writes == self._writes:
                    self._news.wait(_POLL)
            if blocked.client.has_ended():
                raise ConnectionAbortedError("nobody is waiting for the reply")

    def close(self) -> None:
        with self._lock:
            self.has_failed = True
            for each in self._servers.values():
                each.wire.close()
