"""Retries that go by an error's attributes, by a deadline or by a result."""

import asyncio
import errno
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import anyio
import pytest
import requests
import stripe
import tenacity
from botocore.exceptions import ClientError

from agentidem_analyzer import test_agent
from agentidem_otel import write
from agentidem_otel.faults.details import Detail

LOST = {"scenarios": ["lost_acknowledgement"]}
HOUR = 3600


class GatewayError(Exception):
    def __init__(self, message, retryable=False):
        super().__init__(message)
        self.retryable = retryable


@pytest.fixture
def pay(world):
    return write(name="pay", identity=lambda: "p1")(lambda: world.make("p1"))


@pytest.fixture
def pay_async(world):
    @write(name="pay", identity=lambda: "p1")
    async def pay():
        return world.make("p1")

    return pay


def errors_in(report):
    return [result.case.error for result in report.results if not result.safe]


def gaps(report, words):
    return [sentence for sentence in report.not_covered if words in sentence]


def retry_if(pay, classes, test):
    try:
        pay()
    except classes as error:
        if test(error):
            pay()


def by_a_code(pay):
    try:
        pay()
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code not in ("ThrottlingException", "InternalFailure"):
            raise
        pay()


def by_a_flag(pay):
    retry_if(pay, stripe.APIConnectionError, lambda error: error.should_retry)


def by_a_header(pay):
    retry_if(pay, requests.HTTPError, lambda error: "Retry-After" in error.response.headers)


def by_an_errno(pay):
    retry_if(pay, OSError, lambda error: error.errno == errno.EPIPE)


def by_two_attributes(pay):
    try:
        pay()
    except Exception as error:
        if getattr(error, "transient", False) and error.kind == "timeout":
            pay()


def by_a_retry_condition(pay):
    condition = tenacity.retry_if_exception(lambda error: getattr(error, "retryable", False))
    tenacity.Retrying(retry=condition, stop=tenacity.stop_after_attempt(2))(pay)


@pytest.mark.parametrize(
    "agent",
    [by_a_code, by_a_flag, by_a_header, by_an_errno, by_two_attributes, by_a_retry_condition],
)
def test_a_retry_on_an_attribute_is_found_and_its_case_can_be_rerun(world, pay, agent):
    report = test_agent(lambda: agent(pay), reset=world.reset, **LOST)
    [spec] = [result.case.spec for result in report.results if not result.safe]
    assert test_agent(lambda: agent(pay), reset=world.reset, cases=[spec]).safety == "unsafe"


def test_a_code_that_refuses_is_no_lost_reply(world, pay):
    def agent():
        retry_if(pay, ClientError, lambda e: e.response["Error"]["Code"] == "ThrottlingException")

    report = test_agent(agent, reset=world.reset, **LOST)
    assert report.safe
    assert not gaps(report, "only one way")


def test_a_flag_has_the_value_that_the_write_gives_it(world):
    @write(identity=lambda: "p1")
    def careless():
        try:
            world.make("p1")
        except requests.RequestException as error:
            raise GatewayError("failed", retryable=True) from error

    @write(identity=lambda: "p1")
    def careful():
        try:
            world.make("p1")
        except requests.ConnectTimeout as error:
            raise GatewayError("not sent", retryable=True) from error
        except requests.RequestException as error:
            raise GatewayError("unknown") from error

    def verdict(pay):
        def agent():
            retry_if(pay, GatewayError, lambda error: error.retryable)

        return test_agent(agent, reset=world.reset, **LOST).safety

    assert (verdict(careless), verdict(careful)) == ("unsafe", "safe")


@pytest.mark.parametrize(
    ("test", "words"),
    [
        (lambda error: error.response.reason == "E17", "response.reason at test_reach.py"),
        (lambda error: error.response.json().get("again"), "It is not known which errors"),
    ],
)
def test_a_test_that_went_one_way_is_named(world, pay, test, words):
    report = test_agent(lambda: retry_if(pay, requests.HTTPError, test), reset=world.reset, **LOST)
    assert gaps(report, words)


@pytest.mark.parametrize("value", [True, None, 7, "7", "True", "a+b,c/d:e=f", ""])
def test_a_detail_survives_being_written_in_a_case(value):
    detail = Detail(("headers", "a.b"), value)
    assert Detail.parse(str(detail)) == detail
    assert not set(str(detail)) & set("+,/:")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_retry_after_a_cancel_scope_is_found(world, pay_async, backend):
    async def agent():
        for _ in range(2):
            with anyio.move_on_after(HOUR) as scope:
                await pay_async()
            if not scope.cancelled_caught:
                return

    report = test_agent(lambda: anyio.run(agent, backend=backend), reset=world.reset, **LOST)
    assert errors_in(report) == ["deadline"]
    assert not gaps(report, "too slow")


@pytest.mark.parametrize(("then", "errors"), [("cancel", 1), ("hedge", 1), ("wait", 0)])
def test_a_reply_misses_a_timed_wait(world, pay_async, then, errors):
    late = []

    async def agent():
        task = asyncio.create_task(pay_async())
        _, pending = await asyncio.wait([task], timeout=HOUR)
        late.extend(pending)
        if pending and then != "wait":
            await pay_async()
        if pending and then == "cancel":
            task.cancel()
        else:
            await task

    report = test_agent(agent, reset=world.reset, **LOST)
    assert late
    assert errors_in(report) == ["deadline"] * errors


def in_a_pool(pay):
    with ThreadPoolExecutor() as pool:
        wait([pool.submit(pay)], timeout=HOUR)


def in_a_thread(pay):
    def work():
        with suppress(OSError):
            pay()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join(timeout=HOUR)


def beneath_a_loop(pay):
    async def main():
        with anyio.move_on_after(HOUR):
            await anyio.to_thread.run_sync(pay, abandon_on_cancel=True)

    anyio.run(main)


@pytest.mark.parametrize("agent", [in_a_pool, in_a_thread, beneath_a_loop])
def test_a_deadline_that_cannot_be_missed_is_named(world, pay, agent):
    report = test_agent(lambda: agent(pay), reset=world.reset, **LOST)
    assert gaps(report, "too slow for the deadline at test_reach.py")


def test_a_failure_that_may_be_returned_is_named(world, pay):
    @write(identity=lambda: "p1")
    def tool():
        try:
            return {"ok": bool(world.make("p1"))}
        except requests.RequestException:
            return {"ok": False}

    retrying = tenacity.Retrying(retry=tenacity.retry_if_result(lambda result: result == 503))
    named = [
        bool(gaps(test_agent(agent, reset=world.reset, **LOST), "may return a failure"))
        for agent in (tool, lambda: retrying(pay), pay)
    ]
    assert named == [True, True, False]


@pytest.mark.parametrize(
    ("classes", "is_done"),
    [
        (sqlite3.IntegrityError, lambda error: True),
        (FileExistsError, lambda error: True),
        (requests.HTTPError, lambda error: error.response.status_code == 409),
        (ClientError, lambda e: e.response["Error"]["Code"] == "ConditionalCheckFailedException"),
    ],
)
def test_work_is_not_said_to_be_done_when_it_is_not(world, pay, classes, is_done):
    def agent():
        try:
            pay()
        except classes as error:
            if not is_done(error):
                raise

    report = test_agent(
        agent, reset=world.reset, scenarios=["before_operation_failure"], exactly_once=True
    )
    assert report.safe
    assert gaps(report, "already done")
