"""A suite's options, checked, and what follows from them."""

import json
import math
import os
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from agentidem_otel.catalogue.config import (
    find_config,
    load_list,
    load_rules,
    load_tape,
    rules_or_default,
    with_specs,
)
from agentidem_otel.catalogue.hosts import HostPattern
from agentidem_otel.catalogue.lookup import Catalogue
from agentidem_otel.catalogue.own import load_catalogue
from agentidem_otel.channels.guard import Guard
from agentidem_otel.channels.rules import RequestRules
from agentidem_otel.contract.masking.credentials import in_fields
from agentidem_otel.contract.masking.values import remember_settings
from agentidem_otel.recording.operation import ErrorSource
from agentidem_otel.taps import clients_hooked

from ..durations import Duration, microseconds, optional_microseconds
from ..errors import InputError
from ..invariants.evaluation import Invariant, as_invariants
from ..model.records import Settings
from ..relay.upstreams import Variable, proxied_host, upstream_at
from ..running.programs import output_of
from ..targets.command.definition import Command
from ..targets.runs import RunRecord
from ..world.discovery import Discovery
from ..world.effects import lines_of
from ..world.stand_in.addresses import reserve
from ..world.stand_in.script import load_script
from ..world.stores import Stores, named_in, private_copies
from ..world.witness import Copy
from .loading import load_callable, load_error, load_invariants
from .options import Options

_DEFAULT_SETTLE = 2.0
# A little over 30 s, the longest timeout that is commonly set.
_DEFAULT_MAX_STALL = 35.0
# Together they outlast the usual timeouts of 60, 80 and 90 seconds, but no key's lifetime.
_DEFAULT_EXTRA_STALL = 60.0


class Setup:
    """Bad input is refused at once. Only the process that runs the user's code imports it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        if not 0 < options.timeout < 1e6:
            raise InputError(f"the timeout is a number of seconds above 0, not {options.timeout}")
        if not isinstance(options.jobs, int) or options.jobs < 0:
            raise InputError(f"--jobs is a whole number, or 0 for all cores, not {options.jobs}")
        if (options.reset and options.reset_command) or (
            options.effects and options.effects_command
        ):
            raise InputError(
                "give the reset, and the effects, as a function or as a command, not both"
            )
        if not (callable(options.effects) or isinstance(options.effects, str | None)):
            raise InputError(
                f"effects= is a function that returns the effects, not {options.effects!r}"
            )
        self.arguments()
        # While `stores` is open.
        self.copies: tuple[Copy, ...] = ()
        self.script = load_script(Path(options.model_script)) if options.model_script else None
        self.hold = _seconds(options.hold, "--hold")
        self.max_time = _seconds(options.max_time, "--max-time", math.inf)
        config = options.config or find_config()
        try:
            reserved: list[socket.socket] = []
            weakref.finalize(self, _close_all, reserved)
            self.addresses = reserve(
                [*load_list(config, "stand_in"), *options.stand_in],
                reserved,
                has_a_model=bool(options.model_script or options.tape),
            )
            self.stand_ins = [
                Variable(name=x.variable, url=x.url, upstream=upstream_at(x.url), port=x.port)
                for x in self.addresses
                if x.variable
            ]
            stand_for = [f"{x.host}={x.service}" for x in self.addresses if x.service]
            catalogue = load_catalogue(
                config, service=[*options.service, *stand_for], trust_keys=options.trust_keys
            )
            # None if its requests are not to be recorded.
            self.rules = _request_rules(options, catalogue)
            named = dict.fromkeys(load_list(config, "sandbox"), f"{config}: sandbox")
            named |= dict.fromkeys(options.sandbox, "--sandbox")
            self.named_stores = named_in([*load_list(config, "store"), *options.store], os.environ)
            self.tape = Path(options.tape) if options.tape else load_tape(config)
            harmless = {*load_list(config, "harmless"), *options.harmless}
            self.sandboxes = [HostPattern.parse(spec, place) for spec, place in named.items()]
        except ValueError as error:
            raise InputError(str(error)) from None
        self.settings = Settings(
            given_key_lifetime=optional_microseconds(options.key_lifetime, "--key-lifetime"),
            catalogue=catalogue,
            harmless=tuple(sorted(harmless)),
            exactly_once=options.exactly_once,
        )

    def arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """The agent's. JSON is read anew for each delivery, as a queue would give it."""
        given = self.options.args
        if not isinstance(given, str):
            return given or (), dict(self.options.kwargs or {})
        try:
            value = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise InputError(f"--args is not JSON: {error}") from None
        remember_settings(in_fields(value))  # the agent may pass one on under no name
        if isinstance(value, dict):
            return (), value
        return value if isinstance(value, list) else [value], {}

    def bound(self, agent: Callable[..., object]) -> Callable[[], object]:
        def call() -> object:
            args, kwargs = self.arguments()
            return agent(*args, **kwargs)

        return call

    def load(self) -> None:
        """Import all that the options name."""
        _ = self.reset, self.effects, self.invariants, self.error

    @cached_property
    def reset(self) -> Callable[[], object] | None:
        if command := self.options.reset_command:
            return partial(output_of, command, "the reset command")
        return _loaded(self.options.reset)

    @cached_property
    def effects(self) -> Callable[[], object] | None:
        command = self.options.effects_command
        return partial(lines_of, command) if command else _loaded(self.options.effects)

    @cached_property
    def invariants(self) -> tuple[Invariant, ...]:
        given = self.options.invariants
        named = load_invariants([each for each in given if isinstance(each, str)])
        return (*named, *as_invariants(each for each in given if not isinstance(each, str)))

    @cached_property
    def error(self) -> ErrorSource | None:
        given = self.options.error
        return load_error(given) if isinstance(given, str) else given

    def command(self, argv: Sequence[str | os.PathLike[str]]) -> Command:
        options = self.options
        variables = tuple(Variable.parse(x, os.environ) for x in dict.fromkeys(options.upstream))
        if both := {x.name for x in variables} & {x.name for x in self.stand_ins}:
            raise InputError(f"{min(both)} is given to both --upstream and --stand-in")
        names = [variable.name for variable in variables]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"--upstream {repeated} is given more than once")
        if options.serve and argv:
            raise InputError(
                "give --serve or a command, not both. Put each other process in --worker"
            )
        if not options.serve and (options.deliver or options.sender):
            raise InputError("--deliver and --sender are for a server. Give its command in --serve")
        if not options.serve and not (argv and argv[0]):
            raise InputError("the command is empty")
        command = Command(
            argv=tuple(os.fspath(word) for word in argv),
            variables=(*variables, *self.stand_ins),
            hosts=tuple(dict.fromkeys(map(proxied_host, options.proxy))),
            workers=tuple(options.worker),
            settle=_seconds(options.settle, "--settle", _DEFAULT_SETTLE),
            settle_was_given=options.settle is not None,
            max_stall=_seconds(
                options.max_stall, "--max-stall", min(_DEFAULT_MAX_STALL, options.timeout)
            ),
            extra_stall=_DEFAULT_EXTRA_STALL if options.max_stall is None else 0,
        )
        return _as_a_server(command, options) if options.serve else command

    @contextmanager
    def stores(self) -> Iterator[Stores]:
        """Around a whole suite. Meanwhile each store's variable leads to its copy."""
        with private_copies(self.named_stores, self._guard()) as stores:
            self.copies = stores.copies
            yield stores

    def _guard(self) -> Guard:
        rules = self.rules or RequestRules(None, self.settings.catalogue)
        stood_in = (host for x in self.addresses for host in (x.host, *x.real_hosts))
        return Guard(self.sandboxes, rules, stood_in)

    @contextmanager
    def guarded(self) -> Iterator[Guard]:
        """Raises `InputError` if anything was refused, in place of whatever came of that."""
        guard = self._guard()
        try:
            with clients_hooked(guard):
                yield guard
        finally:
            if guard.refusal:
                raise InputError(guard.refusal) from None

    def discovery(self, guard: Guard) -> Discovery:
        """For one run. `init` overrides this and `ran`, to learn from its baselines."""
        return Discovery(self.copies, guard)

    def ran(self, record: RunRecord) -> RunRecord:
        return record


def _as_a_server(command: Command, options: Options) -> Command:
    from ..targets.server.definition import Server
    from ..targets.server.senders import sender_named
    from ..targets.server.steps import steps_in

    if options.replicas < 1:
        raise InputError(f"--replicas is at least 1, not {options.replicas}")
    return Server(
        **vars(command),
        program=options.serve or "",
        steps=steps_in(list(options.deliver)),
        sender=sender_named(options.sender, os.environ),
        replicas=options.replicas,
    )


def _close_all(sockets: list[socket.socket]) -> None:
    for each in sockets:
        each.close()


def _request_rules(options: Options, catalogue: Catalogue) -> RequestRules | None:
    """Those of the config, which by default is the current folder's, and those given."""
    if not options.clients:
        if options.write or options.read or options.replay_model:
            raise InputError("rules for requests and --replay-model need the client hooks on")
        return None
    in_file = load_rules(config=options.config) if options.config else rules_or_default({})
    return RequestRules(with_specs(in_file, write=options.write, read=options.read), catalogue)


def _loaded(given: Callable[[], object] | str | None) -> Callable[[], object] | None:
    return load_callable(given) if isinstance(given, str) else given


def _seconds(wait: Duration | None, option: str, default: float = 0) -> float:
    if wait is None:
        return default
    seconds = microseconds(wait, option) / 1e6
    if seconds >= 1e6:
        raise InputError(f"{option}: {wait!r} is too long to wait; shorten the delay for the test")
    return seconds
