"""Work that is done in steps, so that an event loop can run, gives what it gives in one."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentidem_otel.contract import in_steps
from agentidem_otel.contract.canonical import to_json
from agentidem_otel.contract.masking import mask, mask_text

DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=25,
)
PIECES = [
    "sk_live_4eC39HqLyjWDarjt",
    "xsk_live_4eC39HqLyjWDarjt",
    "password=hunter2000",
    '"api_key": "a b c"',
    "postgres://ann:s3cr3t@db/shop",
    "https://hooks.example/hook/Zq8xK2mVb7TnR4wYp?key=77aa",
    "Bearer Zq8xK2mVb7",
    "curl -u ann:s3cr3t",
    "<Password>abc</Password>",
    "-----BEGIN RSA PRIVATE KEY-----\nabc",
    "an ordinary sentence",
    *" \n:/é",
]


@pytest.fixture(autouse=True, scope="module")
def tiny_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_steps, "_STEP", 7)
        patch.setattr(in_steps, "_KEYS_IN_A_STEP", 2)
        in_steps._up_to.cache_clear()
        yield
    in_steps._up_to.cache_clear()


def outcome(function, *given):
    try:
        return function(*given)
    except ValueError:
        return "refused"


@settings(max_examples=60)
@given(DATA, st.sampled_from([None, 1]), st.integers(0, 200))
def test_json_is_read_and_written_alike(data, indent, cut):
    text, canonical = json.dumps(data, indent=indent), to_json(data)
    damaged = text[:cut] + text[cut + 1 :]
    with in_steps.giving_way():
        assert in_steps.loads(text) == data
        assert outcome(in_steps.loads, damaged) == outcome(json.loads, damaged)
        assert to_json(data) == canonical
        assert in_steps.dumps(data) == json.dumps(data, ensure_ascii=False)


def test_json_that_is_too_deep_for_steps_is_still_read():
    text = "[" * 600 + "]" * 600
    with in_steps.giving_way():
        assert to_json(in_steps.loads(text)) == text


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), min_size=3, max_size=12))
def test_a_secret_is_masked_wherever_a_step_ends(pieces):
    text = "so long that it is not remembered, " * 8 + "".join(pieces)
    in_one_step = mask_text(text), mask(json.dumps({"note": text, "token": 1}))
    with in_steps.giving_way():
        assert (mask_text(text), mask(json.dumps({"note": text, "token": 1}))) == in_one_step


def test_the_switch_interval_is_put_back_unless_the_app_has_set_it():
    usual = sys.getswitchinterval()
    with in_steps.giving_way():
        with in_steps.giving_way():
            pass
        assert sys.getswitchinterval() < usual
    assert sys.getswitchinterval() == usual
    try:
        with in_steps.giving_way():
            sys.setswitchinterval(0.5)
        assert sys.getswitchinterval() == 0.5
    finally:
        sys.setswitchinterval(usual)


def test_data_that_holds_itself_is_large():
    (loop := []).append(loop)
    assert in_steps.is_large(loop)
    assert in_steps.is_large({"a": [{"b": "x" * 5000}]})
    assert not in_steps.is_large({"a": [{"b": "x" * 50}], "client": object()})
