"""`shadowflow.effects` identifies a declared function, without evaluating its annotations."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pytest

from shadowflow import effects


class Topic:
    def __init__(self, name, password="secret"):
        self._name, self.password, self.last = name, password, ""

    def send_undeclared(self, event):
        self.last += event

    @effects.writes
    def send(self, event):
        self.last += event


class RetryingTopic(Topic):
    def __init__(self, *args, attempts=3):
        super().__init__(*args)


@dataclass(slots=True)
class Directory:
    path: Path

    @effects.writes
    def send(self, event):
        pass


def create_closure(name):
    return effects.writes(lambda event: name and None)


def publish(name, event):
    pass


FACTORIES = {
    "method": lambda name: Topic(name).send,
    "bound": lambda name: effects.writes(Topic(name).send_undeclared),
    "subclass": lambda name: RetryingTopic(name).send,
    "slots": lambda name: Directory(Path(name)).send,
    "named": lambda name: effects.writes(Topic(name).send_undeclared, name="publish"),
    "closure": create_closure,
    "partial": lambda name: effects.writes(partial(publish, name)),
    "lambda": {
        "orders": effects.writes(lambda event: publish("orders", event)),
        "refunds": effects.writes(lambda event: publish("refunds", event)),
    }.get,
}
ORDERS = Topic("orders")


@pytest.mark.parametrize("kind", FACTORIES)
@pytest.mark.parametrize(("name", "outcome"), [("orders", "match"), ("refunds", "mismatch")])
def test_write_to_another_topic_is_a_mismatch(create_flow, kind, name, outcome):
    flow = create_flow()
    flow.compare(lambda: FACTORIES[kind]("orders")("a"), lambda: FACTORIES[kind](name)("a"))
    assert flow.outcomes == [outcome], flow.line


def test_client_state_and_credentials_are_not_compared(create_flow):
    flow = create_flow()
    flow.compare(lambda: ORDERS.send("a"), lambda: ORDERS.send("a"))
    flow.compare(lambda: ORDERS.send("a"), lambda: Topic("orders", "other").send("a"))
    assert flow.outcomes == ["match", "match"]


def test_forward_annotations_are_not_evaluated(create_flow):
    orders = []

    @effects.writes
    def save_order(order: Undefined) -> Undefined:  # noqa: F821
        orders.append(order)
        return len(orders)

    @effects.writes
    def notify_customer(order: Undefined) -> None:  # noqa: F821
        return orders.append(order)

    flow = create_flow()
    flow.compare(lambda: save_order(1), lambda: save_order(1))
    assert flow.wait()
    flow.compare(int, lambda: notify_customer(2) or 1)  # `-> None`, so the shadow continues
    assert (flow.outcomes, orders) == (["match", "mismatch"], [1])
    assert flow.comparisons[1].paths == ("$", "@.calls.notify_customer[0]")


class Bucket:
    def __init__(self, url, region=None, endpoint=None):
        self._url, self.region = url, region

    @cached_property
    def url(self):
        return self._url + "/"

    @cached_property
    def endpoint(self):
        return "local"

    @effects.writes
    def save(self, data):
        self.region = self.region or "detected"
        return self.url + self.endpoint


def test_lazily_filled_attributes_are_not_compared(create_flow):
    flow, bucket = create_flow(share=[Bucket]), Bucket("media")

    def save_twice():
        return bucket.save(1), bucket.save(2)

    flow.compare(save_twice, save_twice)
    assert flow.outcomes == ["match"], flow.line


class Gateway:
    def __init__(self, url):
        self.url = url

    @effects.writes(name="charge")
    def create_payment(self, cents):
        raise AssertionError("a shadow must not call a declared write")


@effects.writes(name="charge")
def charge_card(cents):
    return {"receipt": cents}


@pytest.mark.parametrize(("cents", "paths"), [(5, []), (6, ["@.calls.charge[0].cents"])])
def test_functions_with_one_name_are_paired(create_flow, cents, paths):
    flow = create_flow()
    flow.compare(lambda: charge_card(5), lambda: Gateway("new").create_payment(cents))
    assert (flow.line.get("paths", []), flow.line.get("reason")) == (paths, None)
    assert flow.outcomes == ["mismatch" if paths else "match"]


def test_unnamed_functions_are_not_paired_by_their_short_name(create_flow):
    class Archive:
        @effects.writes
        def send(self, event):
            pass

    flow = create_flow()
    flow.compare(lambda: Topic(None).send("a"), lambda: Archive().send("a"))
    assert flow.line["paths"] == ["@.calls.send[0].__qualname__"]


@pytest.mark.parametrize(("name", "error"), [(5, TypeError), ("", ValueError), ("a.b", ValueError)])
def test_name_must_be_an_identifier(name, error):
    with pytest.raises(error, match="name"):
        effects.writes(name=name)
