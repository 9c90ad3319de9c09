"""SQS takes the message, and its reply is lost. The client that use_aws makes sends it again."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

from fakes import Request, Server, confirm, model, reply_lost

SEND = "POST /"


def send(request: Request) -> object:
    digest = hashlib.md5(request.json()["MessageBody"].encode()).hexdigest()
    return {"MessageId": "1", "MD5OfMessageBody": digest}


turns = json.loads(Path("model.json").read_text())
with Server({"POST /v1/chat/completions": model(*turns), SEND: reply_lost(send)}) as fake:
    env = os.environ | {
        "AWS_ENDPOINT_URL": fake.url,
        "AWS_ACCESS_KEY_ID": "placeholder",
        "AWS_SECRET_ACCESS_KEY": "placeholder",
        "AWS_EC2_METADATA_DISABLED": "true",
        "BYPASS_TOOL_CONSENT": "true",
        "OPENAI_BASE_URL": f"{fake.url}/v1",
        "OPENAI_API_KEY": "placeholder",
    }
    ask = ["python", "-c", "import agent; agent.ask('Queue the shipment of order 42.')"]
    subprocess.run(ask, env=env, check=True, stdout=subprocess.DEVNULL)
confirm(len(fake.got(SEND)), "messages")
