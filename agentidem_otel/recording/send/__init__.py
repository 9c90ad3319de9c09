"""One send of a request, and the span that records it.

A client's hook goes through these steps. None of them raises, apart from an injected crash
and the guard's `Stopped`.

    send = start_send(watch, channel, request)  # None: let it pass unseen
    for wait in send.waits(): wait.run()  # or `await wait.run_async()`
    answer = send.instead()               # if there is one, give it and send nothing
    ...                                   # send; on an error, `send.failed(error)`
    send.replied(status, headers)         # then `received(piece)` as long as `wants_body`
    answer = send.after()                 # only if `must_read_ahead`, and after reading it all
    send.end()

Whatever reply the client then gets, its body is to pass through `send.cut`, if there is one.
An async hook uses `start_send_async` and `failed_async`, and awaits `sent` before `replied`.
"""

from .recorded import Send
from .start import start_send, start_send_async
from .tested import SendUnderTest

__all__ = ["Send", "SendUnderTest", "start_send", "start_send_async"]
