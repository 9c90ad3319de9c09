"""The `services` command, and what a user adds to the catalogue."""

import re

import pytest

from agentidem_otel.catalogue import lookup
from checks.notation import twice
from support import assert_refused, batch, command_in_process, lines

SHOP = '[services."shop.test"]\n'
KEYED = SHOP + 'key = "header.Idempotency-Key"\nkey_lifetime = "1h"\n'
CALL = '[[services."shop.test".calls]]\n'


@pytest.fixture
def run(tmp_path):
    """Runs a command beside a config, and spans of a retry ten minutes later under one key."""
    (tmp_path / "spans").write_bytes(lines(batch(twice(first="SUCCESS", apart=600))))

    def run(*words, config=None):
        if config is not None:
            (tmp_path / "agentidem.toml").write_text(config)
        return command_in_process(*words, cwd=tmp_path)

    return run


def test_the_list_has_each_service_and_the_users_own(run):
    done = run("services", config=KEYED)
    rows = {x.split()[0]: re.split("  +", x)[1:] for x in done.stdout.splitlines() if x}
    assert done.returncode == 0
    assert rows.keys() > lookup.heads().keys()
    assert rows["stripe"][:2] == ["payments", "yes"]
    assert rows["sendgrid"][:2] == ["mail", "none"]
    assert rows["shop.test"] == ["other", "yes"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("stripe", "key: header.Idempotency-Key, for 24h"),
        ("Stripe", "Stripe (payments)"),
        ("https://api.stripe.com/v1/refunds", "Stripe (payments)"),
        ("twilio", "key: none"),
        ("slack", "on a retry: X-Slack-Retry-Num"),
        ("svix", "delivery id: header.webhook-id"),
        ("shop.test", "key: header.Idempotency-Key, for 1h"),
        ("aws", "sqs"),
    ],
)
def test_one_service_is_found_by_its_name_or_its_host(run, name, words):
    done = run("services", name, config=KEYED)
    assert (done.returncode, words in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("words", "mentions"),
    [
        (["services", "strpie"], ["'strpie'", "stripe"]),
        (["services", "unknown.test"], ["'unknown.test'"]),
        (["services", ""], ["no service is named"]),
        (["services", "--config", "absent.toml"], ["absent.toml", "No such file"]),
        (["analyze", "spans", "--service", "shop.test"], ["--service", "HOST=NAME"]),
        (["analyze", "spans", "--service", "shop.test=strpie"], ["--service", "'strpie'"]),
        (["analyze", "spans", "--service", "shop.test="], ["--service", "no service is named"]),
        (["analyze", "spans", "--service", "=stripe"], ["--service", "one host"]),
        (["analyze", "spans", "--trust-keys", "a.test,b.test"], ["--trust-keys", "one host"]),
        (["analyze", "spans", "--trust-keys", "shop.test:web"], ["--trust-keys", "one host"]),
        (["analyze", "spans", "--trust-keys", ""], ["--trust-keys", "one host"]),
    ],
)
def test_a_bad_name_or_option_is_refused(run, words, mentions):
    assert_refused(run(*words), *mentions)


@pytest.mark.parametrize(
    ("config", "mentions"),
    [
        (SHOP + 'kye = "header.X"', ['[services."shop.test"]', "'kye'", "did you mean key?"]),
        (SHOP + 'key = "Idempotency-Key"', ["key takes a place", "not 'Idempotency-Key'"]),
        (SHOP + 'key = "status"', ["key takes a place"]),
        (SHOP + 'key = "header.X Y"', ["key takes a place"]),
        (SHOP + 'key = "body.items[0].k"', ["body.items.0.id"]),
        (SHOP + CALL + 'requests = "PSOT /a"', ["call 1", "'PSOT /a'"]),
        (SHOP + CALL + 'requests = "POST /a/:id"', ["call 1", "/{id}"]),
        (SHOP + "key = true", ["key is text", "not 'True'"]),
        (SHOP + 'key_lifetime = "a while"', ["key_lifetime is a duration", "'a while'"]),
        (SHOP + 'extends = "strpie"', ["extends", "'strpie'", "stripe"]),
        (SHOP + 'hosts = ["b.test"]', ["hosts is not for a config"]),
        (SHOP + 'failed = "body.ok"', ["failed is a table"]),
        (SHOP + 'failed = {"body.error" = "("}', ["failed", "no regular expression"]),
        (SHOP + 'calls = "POST /a"', ["calls is a list of tables"]),
        (SHOP + CALL + 'kind = "read"', ["call 1", "give its requests"]),
        (SHOP + CALL + 'requests = "post /a"', ["call 1", "requests", "'post /a'"]),
        (SHOP + CALL + 'requests = "POST /a"\nkind = "safe"', ["call 1", "kind is one of"]),
        (SHOP + 'trust_keys = ["shop.test"]', ["trust_keys", "top of the file"]),
        ("[services.shop.test]\nkey = false", ["'test'", "quote a host"]),
        ('[services."a b"]\nkey = false', ['[services."a b"]', "one host"]),
        ('[services]\n"shop.test" = "stripe"', ['[services."shop.test"]', "must be a table"]),
        ("services = 1", ["give each service a table"]),
        ("trust_keys = true", ["trust_keys is a list of hosts"]),
        ('trust_keys = ["a b"]', ["trust_keys takes one host"]),
        ('service = ["shop.test"]', ["service takes HOST=NAME"]),
    ],
)
def test_a_bad_entry_is_refused_with_its_file_key_and_cause(run, config, mentions):
    assert_refused(run("analyze", "spans", config=config), "agentidem.toml", *mentions)


@pytest.mark.parametrize(
    ("config", "code", "found"),
    [
        (None, 3, "possible_duplicate_write"),
        (SHOP, 3, "possible_duplicate_write"),
        (KEYED, 0, "deduplicated_write"),
        (KEYED.replace("shop.test", "*.test"), 0, "deduplicated_write"),
        (KEYED.replace("shop", "other"), 3, "possible_duplicate_write"),
        (KEYED.replace("1h", "5m"), 1, "duplicate_write"),
        (KEYED.replace("Idempotency-Key", "Request-Id"), 1, "duplicate_write"),
        (KEYED + CALL + 'requests = "POST /refunds"\nkey = false', 1, "duplicate_write"),
        (KEYED + CALL + 'requests = "POST /refunds"\nkind = " Write"', 0, "deduplicated_write"),
        (SHOP + 'extends = "stripe"', 0, "deduplicated_write"),
        ('service = ["shop.test=stripe"]', 0, "deduplicated_write"),
        ('trust_keys = ["shop.test"]', 0, "deduplicated_write"),
    ],
)
def test_an_entry_changes_the_verdict(run, config, code, found):
    done = run("analyze", "spans", config=config)
    counted = f"For information: 1 {found}." if code == 0 else f" 1 {found} in "
    assert (done.returncode, counted in done.stdout) == (code, True)
