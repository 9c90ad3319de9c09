"""A Temporal worker whose activity refunds. With "key" as its argument, it sends a key."""

import asyncio
import os
import sys
from datetime import timedelta
from urllib.request import Request, urlopen

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


@activity.defn
async def refund(charge: str) -> None:
    key = {"Idempotency-Key": f"refund-{charge}"} if sys.argv[1] == "key" else {}
    urlopen(Request(f"{os.environ['PAYMENTS_URL']}/v1/refunds", charge.encode(), key)).read()


@workflow.defn
class Refund:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity(refund, "ch_1", start_to_close_timeout=timedelta(seconds=3))


async def main():
    await Worker(
        await Client.connect(os.environ["TEMPORAL_ADDRESS"]),
        task_queue="refunds",
        workflows=[Refund],
        activities=[refund],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=0,  # or the server would wait ten seconds for the killed worker
    ).run()


asyncio.run(main())
