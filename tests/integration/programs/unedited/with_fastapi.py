import asyncio

import work
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse
from starlette.middleware.wsgi import WSGIMiddleware
from with_flask import app as flask_app

api, tasks, workers, inbox = FastAPI(), [], [], asyncio.Queue()


async def serve():
    while True:
        await asyncio.to_thread(work.reply_later, await inbox.get())


@api.get("/health")
def health():
    return "ok"


@api.post("/hook")
async def hook(request: Request, background: BackgroundTasks, how: str = ""):
    body = await request.body()
    if how == "stream":
        return StreamingResponse(work.stream(body))
    if how == "background":
        background.add_task(work.reply_later, body)
    elif how == "task":
        tasks.append(asyncio.create_task(asyncio.to_thread(work.reply_later, body)))
    elif how == "inbox":
        if not workers:
            workers.append(asyncio.create_task(serve()))
        await inbox.put(body)
    else:
        work.start(how, body)
    return len(body)


app = FastAPI()
app.mount("/flask", WSGIMiddleware(flask_app))
app.mount("/", api)
