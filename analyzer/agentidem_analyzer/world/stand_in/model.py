"""A model that follows a script.

Its place in the script follows from the conversation that it is sent, so a resend, a redelivery
and a race each get the right step.
"""

import json
from functools import partial

from agentidem_otel.channels.channel import Exchange
from agentidem_otel.channels.http import HTTP, Request
from agentidem_otel.channels.model_turns import Conversation, Turn, TurnRequest, new_id
from agentidem_otel.channels.substitute import Answerer, Given

from .echo import json_reply
from .script import Script
from .stubborn import Stubborn


class Model:
    def __init__(self, script: Script, stubborn: Stubborn) -> None:
        self._script, self._stubborn = script, stubborn
        # By a reply's id: the step that comes after it.
        self._after: dict[str, int] = {}
        # Why the script did not fit a request.
        self.misfit: str | None = None
        # What it was last told that a tool gave.
        self.last_result = ""

    def answerer_for(self, request: Request, exchange: Exchange) -> Answerer | None:
        asked = HTTP.turn_request(request)
        return partial(self._answer, asked, exchange) if asked else None

    def _answer(self, asked: TurnRequest, exchange: Exchange, _scenario: str | None) -> Given:
        if (conversation := asked.conversation()) is None:
            return self._refuse(f"no conversation could be read in {exchange.name}")
        if result := conversation.last_result:
            self.last_result = result if isinstance(result, str) else json.dumps(result)
        place = self._place_in(conversation)
        if again := self._stubborn.repeat(conversation, exchange):
            turn = Turn(calls=again)
        else:
            step = self._script.steps[place]
            if missing := [x.name for x in step.calls if x.name not in conversation.tools]:
                return self._refuse(
                    f"step {place + 1}: the agent offers the model no tool {missing[0]!r}; "
                    f"it offers {', '.join(conversation.tools) or 'none'}"
                )
            turn, place = (
                step._replace(calls=tuple(x.anew() for x in step.calls)),
                self._next(place),
            )
        turn = turn._replace(id=new_id("resp"))
        self._after[turn.id] = place
        self._stubborn.gave(turn, exchange)
        return Given(asked.reply_with(turn))

    def _place_in(self, conversation: Conversation) -> int:
        """A turn that is not the next step, such as older history or a repeat, is passed over."""
        place = self._after.get(conversation.previous, 0)
        for turn in conversation.turns:
            if _is_like(turn, self._script.steps[place]) and not self._stubborn.is_a_repeat(turn):
                place = self._next(place)
        return place

    def _next(self, place: int) -> int:
        """Asked again after its last step, it does the work again."""
        return (place + 1) % len(self._script.steps)

    def _refuse(self, why: str) -> Given:
        self.misfit = message = f"--model-script {self._script.path}: {why}"
        error = {"type": "invalid_request_error", "message": message}
        return Given(json_reply({"type": "error", "error": error}, 400))


def _is_like(turn: Turn, step: Turn) -> bool:
    if not step.calls:
        return not turn.calls and turn.text.strip() == step.text.strip()
    said = [(x.name, x.arguments) for x in turn.calls]
    return any((x.name, x.arguments) in said for x in step.calls)
