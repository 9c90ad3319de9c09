import work
from flask import Flask, request

app = Flask(__name__)


@app.get("/health")
def health():
    return "ok"


@app.post("/hook")
def hook():
    body, how = request.get_data(), request.args.get("how")
    if how == "stream":
        return work.stream(body)
    work.start(how, body)
    return str(len(body))
