"""Random exports of an app with hooks: the same few calls again and again, with other values.

The compiled module folds one call of each sort, and takes the others to be like it. So here many
calls are alike in all but the ids, texts and times that could make a difference.
"""

import json

from agentidem_analyzer import at_most_once
from agentidem_otel import attributes as attr
from agentidem_otel.catalogue.rules import ToolRule
from agentidem_otel.contract.canonical import digest
from agentidem_otel.export.otlp_json import encode_attributes
from engine.traffic import Traffic

LAYERS = ["hook", "genai", "openinference", "beside", "mcp", "mark", "other mark", "step"]
TOOLS = ["refund", "refund", "refund", "search", "email"]
ENDPOINTS = [
    ("shop.test", "/v1/refunds", {}),
    ("shop.test", "/v1/orders/{}/cancel", {}),
    ("api.stripe.com", "/v1/refunds", {attr.SERVICE: "stripe"}),
    ("api.stripe.com", "/v1/payment_intents/{}/confirm", {attr.SERVICE: "stripe"}),
    ("api.stripe.com", "/v1/{}", {attr.SERVICE: "stripe"}),
    ("api.stripe.com", "/v1/{}", {}),
    ("127.0.0.1", "/v1/refunds", {attr.SERVICE: "stripe"}),
]
ODD_ARGUMENTS = ['{"args": ["pay_1"], "kwargs": {}}', "{'payment_id': 'pay_1'}", '{"payment', "", 7]
ODD_RESULTS = [
    *('{"type": "tool", "data": {"content": "x", "status": "error"}}', '{"error": "no"}'),
    *('{"content": [], "isError": true}', '{"id": "***"}', "***", "null", "", 7),
]
RULES = [
    {},
    {"write": ["refund:payment_id"]},
    {"write": ["refund:payment_id", "email"], "read": ["search"]},
    {"write": ["refund", "POST /v1/orders/{order}/cancel"]},
    {"write": ["POST /v1/charges"], "read": ["POST /v1/refunds"]},
    {"config": 'identity = ["payment_id"]\neffect_id = "id"\nidempotency_key = "key"'},
    {"config": 'identity = ["payment_id", "note"]\nmatch = "loose"'},
    {"config": 'identity = ["payment_id"]\nguess = true'},
]
OPTIONS = [
    *[{}] * 8,
    {"harmless": ["email", "POST /v1/refunds"]},
    {"scope": "trace"},
    {"trust_keys": ["shop.test"]},
    {"service": ["shop.test=stripe"]},
    {"attributes": ["tenant"]},
    {"invariants": [at_most_once("refund")]},
]


def options(random, folder):
    chosen = random.choice(RULES) | random.choice(OPTIONS)
    if "config" in chosen:
        (folder / "rules.toml").write_text(f'[tools.refund]\nkind = "write"\n{chosen["config"]}')
        chosen["config"] = folder / "rules.toml"
    return chosen


class Layered(Traffic):
    def __init__(self, random):
        super().__init__(random)
        self.oddness = random.choice([0, 0, 0.002, 0.01])
        self.stacks = [
            sorted(random.sample(LAYERS, random.choice([0, 1, 1, 2, 2, 3])), key=LAYERS.index)
            for _ in range(random.randint(1, 2))
        ]
        self.endpoints = random.sample(ENDPOINTS, random.randint(1, 2))
        self.has = {
            each: random.random() < 0.5
            for each in ("requests", "client spans", "keys", "ids", "seals", "parallel calls")
        }
        self.has["identities"] = random.random() < 0.7
        self.has["odd texts"] = random.random() < 0.4
        self.has["capture"] = random.random() < 0.15
        self.pool = random.choice([30, 300, 10**6])

    def spans(self):
        return [each for _ in range(5) for each in Traffic.spans(self)]

    def trace(self):
        random = self.random
        self.trace_id, root = f"{random.getrandbits(128):032x}", self.new_id()
        self.made, self.index, self.request_index, self.place = [], 0, 0, {}
        if self.has["seals"]:
            delivery = f"m{random.randrange(self.pool)}"
            self.place = {attr.INVOCATION_ID: self.new_id(), attr.DELIVERY_ID: delivery}
        start = self.clock
        for _ in range(random.randint(1, 3)):
            if self.has["requests"] and random.random() < 0.3:
                model = {attr.KIND: attr.REQUEST, attr.REQUEST_KIND: attr.MODEL}
                self.add(
                    "POST", model | self.place | {attr.STATUS: attr.SUCCESS}, root, self.tick()
                )
            began = self.clock
            self.call(root)
            if self.has["parallel calls"] and random.random() < 0.4:
                self.clock = began + 500_000
        counts = {attr.OPERATION_COUNT: self.index, attr.REQUEST_COUNT: self.request_index}
        self.clock += 10**9
        self.add("agent", self.place and self.place | counts, "", start, span_id=root)
        return [("production", span) for span in self.made]

    def call(self, root):
        random = self.random
        number, self.name = random.randrange(self.pool), random.choice(TOOLS)
        self.payment = random.choice(["pay_{}"] * 8 + ["PAY_{}", "***"]).format(number)
        self.key = f"k{random.choice([number] * 9 + [0])}"
        self.effect = f"re_{random.getrandbits(30)}"
        self.arguments = {"payment_id": self.payment}
        self.arguments |= random.choice([{}] * 6 + [{"note": "$5"}, {"key": self.key}])
        self.result = random.choice([{"id": self.effect}] * 6 + [{"id": ""}, {"made": 1}, "ok"])
        self.layers(random.choice(self.stacks), root, root, in_operation=False)

    def layers(self, stack, parent, root, *, in_operation):
        if not stack:
            for _ in range(self.random.choice([0, 1, 1, 1, 1, 2])):
                self.request(parent, in_operation=in_operation)
            return
        layer, *inner = stack
        start, span_id, attributes = self.tick(), self.new_id(), self.attributes(layer)
        for _ in range(1 + (self.random.random() < 0.05)):
            is_ours = in_operation or attr.KIND in attributes
            self.layers(inner, parent if layer == "beside" else span_id, root, in_operation=is_ours)
        self.add("step", attributes, root if layer == "beside" else parent, start, span_id=span_id)

    def attributes(self, layer):
        arguments, result = json.dumps(self.arguments), json.dumps(self.result)
        if self.random.random() < 0.03:
            arguments = json.dumps({"payment_id": f"other {self.random.randrange(9)}"})
        if self.has["odd texts"]:
            arguments = self.random.choice([arguments] * 9 + [self.payment, *ODD_ARGUMENTS])
            result = self.random.choice([result] * 9 + ODD_RESULTS)
        if layer in ("openinference", "beside"):
            kind = {"openinference.span.kind": "TOOL", "tool.name": self.name}
            kind["tool.parameters"] = '{"payment_id": {"type": "string"}}'
            return kind | {"input.value": arguments, "output.value": result}
        if layer == "genai":
            call = {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": result}
            call["gen_ai.tool.call.id"] = self.new_id()
            if self.has["odd texts"]:
                call["gen_ai.tool.type"] = self.random.choice(["function"] * 5 + ["FunctionTool"])
            return call | {"gen_ai.tool.name": self.name}
        if layer == "mcp":
            return {"mcp.method.name": "tools/call", "gen_ai.tool.name": self.name}
        if layer == "step":
            return {"note": "a span between"}
        own = {attr.NAME: "save" if layer == "other mark" else self.name, attr.INDEX: self.index}
        own |= self.place | self.outcome()
        self.index += 1
        own |= {attr.HOOK: "langchain"} if layer == "hook" else {}
        if self.has["capture"]:
            own |= {attr.ARGUMENTS: arguments, attr.RESULT: result}
        if self.name == "search":
            return own | {attr.KIND: attr.READ}
        own |= {attr.KIND: attr.WRITE} | self.in_the_ledger()
        if layer == "hook":
            return own | ToolRule(identity=("payment_id",)).attributes_for(self.arguments)
        made = self.effect if self.random.random() < 0.8 else "re_other"
        own |= self.with_hash(attr.EFFECT_ID, made) if self.has["ids"] else {}
        if self.has["identities"]:
            return own | self.with_hash(attr.IDENTITY, self.payment)
        refused = {attr.STATUS: attr.FAILED, attr.BASIS: attr.OWN_ERROR, attr.ERROR_TYPE: "No"}
        own |= refused if self.random.random() < 0.1 else {}
        return own | {attr.IDENTITY_HASH: digest(self.payment)}

    def request(self, parent, *, in_operation):
        random = self.random
        host, template, named = random.choice(self.endpoints)
        path = template.format(random.choice([self.payment, "charges", "refunds", "search"]))
        method, start = "GET" if self.name == "search" else "POST", self.tick()
        if self.has["client spans"]:
            contrib = {"http.method": method, "http.url": f"https://{host}{path}"}
            contrib["http.status_code"] = random.choice([200] * 20 + [504])
            client = self.new_id()
        if self.has["requests"]:
            send = named | self.place | self.outcome() | {attr.KIND: attr.REQUEST}
            send |= {attr.NAME: f"{method} {template.format('{id}')}", attr.HTTP_METHOD: method}
            send |= {attr.SERVER_ADDRESS: host, attr.URL_PATH: path, attr.REQUEST_KIND: attr.READ}
            send |= {attr.IN_OPERATION: True} if in_operation else {}
            if method == "POST":
                send |= {attr.REQUEST_KIND: attr.WRITE} | self.in_the_ledger()
                send[attr.IDENTITY_HASH] = digest(path + self.payment)
                send |= {attr.REQUEST_INDEX: self.request_index} if self.place else {}
                self.request_index += 1
                if self.has["keys"]:
                    send |= self.with_hash(attr.KEY, self.key)
                    send[attr.KEY_PLACE] = "header.idempotency-key"
                send |= self.with_hash(attr.EFFECT_ID, self.effect) if self.has["ids"] else {}
                send |= {attr.REPLAYED: True} if random.random() < 0.01 else {}
            is_inside = self.has["client spans"] and not in_operation
            self.add(method, send, client if is_inside else parent, self.tick())
        if self.has["client spans"]:
            self.add(method, contrib, parent, start, span_id=client)

    def outcome(self):
        return {attr.STATUS: self.random.choice([attr.SUCCESS] * 30 + [attr.FAILED, attr.UNKNOWN])}

    def in_the_ledger(self):
        self.sequence += 1
        return {attr.LEDGER_ID: "ledger", attr.LEDGER_SEQUENCE: self.sequence - 1}

    def with_hash(self, name, text):
        return {name: text, f"{name}_hash": digest(text)}

    def tick(self):
        self.clock += 1_000_000 * (self.random.random() < 0.97)
        return self.clock

    def add(self, name, attributes, parent, start, span_id=None):
        if self.has_labels and self.random.random() < 0.3:
            label = self.random.choice(["user.id", "session.id", "tenant"])
            attributes = attributes | {label: self.random.choice(["ann", "ann", "bob"])}
        span = {"traceId": self.trace_id, "spanId": span_id or self.new_id(), "name": name}
        span |= {"parentSpanId": parent, "startTimeUnixNano": str(start), "status": {}}
        span |= {"endTimeUnixNano": str(self.tick()), "attributes": encode_attributes(attributes)}
        self.made.append(span)
        kinds = attributes.get(attr.KIND), attributes.get(attr.REQUEST_KIND)
        if self.is_a_journal and attr.WRITE in kinds:
            saved = attributes | {attr.STATUS: attr.UNKNOWN, attr.PENDING: True}
            self.made.append(span | {"attributes": encode_attributes(saved)})
