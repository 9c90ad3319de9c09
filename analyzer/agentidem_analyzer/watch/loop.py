"""Read, tell what is new, send the alerts, and wait a moment; until it is stopped."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from ..analysis import Analysis
from ..checks.findings import plural
from ..errors import StateError
from ..model.masking import without_secrets
from ..model.report import Finding
from ..outputs.accepted import Entries, is_accepted
from ..outputs.text import say
from ..state import State, blind_spots
from ..state.findings import News
from .alerts import Queue, Receiver, undelivered

if TYPE_CHECKING:
    from .metrics import Figures

# Twice the time for which the SDK keeps a batch of spans, in microseconds.
_PAUSE = 10_000_000
_TOLD_AT_ONCE = 1000
# During a long reading, such as that of a backlog.
_SECONDS_BETWEEN_TELLINGS = 5
_SECONDS_BETWEEN_WARNINGS = 600
# However long the interval.
_SECONDS_BETWEEN_DELIVERIES = 1


class Watch:
    def __init__(
        self,
        analysis: Analysis,
        state: State,
        *,
        receivers: list[Receiver],
        accepted: Entries,
        show: Callable[[Finding, str], None],
    ) -> None:
        self._analysis, self._state, self._accepted = analysis, state, accepted
        self._show = show
        self._figures: Figures | None = None
        self._queues = [Queue(state, each, self._warn) for each in receivers]
        # All that the input held at this time has been judged.
        self._caught_up_at = time.time()
        self._told_at = time.monotonic()
        self._warned_at: dict[str, float] = {}
        # The keys of those that were shown, and could not yet be marked as told.
        self._shown: set[str] = set()
        self._blind_spots: set[str] = set()

    def measured(self) -> "Figures":
        """They are kept up to date from now on."""
        from .metrics import Figures

        self._figures = Figures()
        self._update_figures()
        return self._figures

    def run(self, interval: float) -> NoReturn:
        deliveries = [queue.deliver for queue in self._queues]
        self._note_waiting_alerts(but_for=[queue.receiver.name for queue in self._queues])
        try:
            while True:
                next_step = time.monotonic() + interval
                self._do(self._read, self._tell, *deliveries)
                while next_step - time.monotonic() > _SECONDS_BETWEEN_DELIVERIES:
                    time.sleep(_SECONDS_BETWEEN_DELIVERIES)
                    self._do(*deliveries)
                time.sleep(max(0, next_step - time.monotonic()))
        except KeyboardInterrupt:
            with suppress(StateError), self._state.guarded():
                self._note_waiting_alerts(but_for=[])
            raise

    def _note_waiting_alerts(self, but_for: list[str]) -> None:
        for name, count in undelivered(self._state).items():
            if name not in but_for:
                self._warn(
                    f"{self._state.path} keeps {plural(count, 'alert')} until watch runs "
                    f"with --{name} again"
                )

    def _do(self, *parts: Callable[[], None]) -> None:
        """Only a state that is damaged or gone stops it. Whatever else fails is tried again."""
        for part in parts:
            try:
                with self._state.guarded():
                    part()
                    self._update_figures()
            except StateError as error:
                self._warn(str(error))

    def _read(self) -> None:
        analysis = self._analysis
        reading = self._state.read(
            analysis.inputs,
            [],
            analysis.columns,
            after_each_commit=self._after_a_commit,
            pause=_PAUSE,
        )
        for error in reading.errors:
            self._warn(f"{error}; trying again")
        if reading.is_whole:
            self._caught_up_at = reading.began / 1e6
            sentences = set(blind_spots(self._state, reading))
            for sentence in sorted(sentences - self._blind_spots):
                say(f"note: {sentence}")
            self._blind_spots = sentences

    def _after_a_commit(self) -> None:
        if time.monotonic() > self._told_at + _SECONDS_BETWEEN_TELLINGS:
            self._tell()
            for queue in self._queues:
                queue.deliver()
            self._update_figures()
            self._told_at = time.monotonic()

    def _tell(self) -> None:
        findings, names = self._state.findings, [each.receiver.name for each in self._queues]
        while news := findings.news(_TOLD_AT_ONCE):
            shown = (
                replace(each, finding=without_secrets(self._analysis.with_links(each.finding)))
                for each in sorted(news, key=lambda each: each.finding.severity != "ERROR")
            )
            wanted = [each for each in shown if not is_accepted(each.finding, self._accepted)]
            self._show_once(wanted)
            with self._state.transaction():
                findings.mark_as_told(news, wanted, names)
                for queue in self._queues:
                    queue.add([each for each in wanted if each.finding.severity != "INFO"])
            self._shown.clear()
        while retracted := findings.retractions(_TOLD_AT_ONCE):
            with_links = self._analysis.with_links
            retracted = [replace(each, finding=with_links(each.finding)) for each in retracted]
            self._show_once(retracted)
            with self._state.transaction():
                findings.mark_as_retracted(retracted, names)
            self._shown.clear()
        self._told_at = time.monotonic()

    def _show_once(self, news: list[News]) -> None:
        for each in news:
            if each.key not in self._shown:
                self._show(each.finding, each.key)
                self._shown.add(each.key)

    def _update_figures(self) -> None:
        if self._figures:
            waiting = {queue.receiver.name: 0 for queue in self._queues} | undelivered(self._state)
            self._figures.copy_from(self._state, waiting, self._caught_up_at)

    def _warn(self, text: str) -> None:
        """The same trouble is not repeated every second."""
        since = time.monotonic() - _SECONDS_BETWEEN_WARNINGS
        self._warned_at = {each: at for each, at in self._warned_at.items() if at > since}
        if text not in self._warned_at:
            self._warned_at[text] = time.monotonic()
            say(f"warning: {text}")
