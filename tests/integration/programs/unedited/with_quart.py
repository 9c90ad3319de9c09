import work
from quart import Quart, request

app = Quart(__name__)


@app.get("/health")
async def health():
    return "ok"


@app.post("/hook")
async def hook():
    body, how = await request.get_data(), request.args.get("how")
    if how == "background":
        app.add_background_task(work.reply_later, body)
    else:
        work.start(how, body)
    return str(len(body))
