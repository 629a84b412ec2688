"""A case's values are deserialized exactly, and only as allowed classes."""

import collections
import dataclasses
import enum
import json
import logging
import sys
import threading
import types
from decimal import Decimal

import attrs
import pydantic
import pytest
import requests
import sqlalchemy as sa
import urllib3
from apps.django_site import Group, Receipt, Sale, User, close_database, use_database
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import orm

from shadowflow import UncomparableError, canonicalize
from shadowflow._values.copy.copier import Copier
from shadowflow._values.serialize.codec import (
    Deserializer,
    TooLargeError,
    deserialize_value,
    serialize_value,
)

calls = []


@dataclasses.dataclass(frozen=True, slots=True)
class Cart:
    items: object


@attrs.define
class Basket:
    items: object


class Model(pydantic.BaseModel, extra="allow"):
    items: object
    _note: str = "private"


class Plain:
    def __init__(self, items):
        self.items = items


class Money(Decimal):
    currency = "USD"


class Page(list):
    total = 0


class CallSpy:
    def __new__(cls):
        calls.append("new")
        return object.__new__(cls)

    def __init__(self):
        calls.append("init")
        vars(self)["items"] = 1

    def __setstate__(self, _state):
        calls.append("setstate")

    def __setattr__(self, _name, _value):
        calls.append("setattr")


class DeclinedError(Exception):
    def __init__(self, *, code):
        calls.append("init")
        super().__init__(f"declined: {code}")
        self.code = code


Line = collections.namedtuple("Line", "items")
Suit = enum.Enum("Suit", "HEARTS SPADES")
Permission = enum.Flag("Permission", "READ WRITE")
LISTED_TYPES = [Cart, Basket, Model, Plain, Line, Suit, Permission, Money, Page, CallSpy]


def serialize_to_json(value):
    return json.loads(json.dumps(serialize_value(value, 10**6), allow_nan=False))


def round_trip(value, classes=LISTED_TYPES):
    return deserialize_value(serialize_to_json(value), classes)


def set_attributes(value, **attributes):
    vars(value).update(attributes)
    return value


@pytest.mark.parametrize(
    "value",
    [
        *(cls(items=[1, {"a": (2,)}]) for cls in (Cart, Basket, Model, Plain, Line)),
        set_attributes(Money("1.50"), currency="JPY"),
        set_attributes(Page([1]), total=9),
        Model(items=1, more=2),
        Suit.SPADES,
        Permission.READ | Permission.WRITE,
        {Suit.HEARTS: {Cart(1)}},
        types.SimpleNamespace(a=1),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        collections.deque([1], maxlen=2),
        KeyError("k"),
        FileNotFoundError(2, "gone", "a.txt"),
        TimeoutError(110, "slow"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_value_round_trips(value):
    loaded = round_trip(value)
    assert type(loaded) is type(value)
    assert canonicalize(loaded) == canonicalize(value)
    assert isinstance(value, Plain) or (repr(loaded), str(loaded)) == (repr(value), str(value))


@given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(0, 9), max_size=3)), min_size=1))
def test_shared_references_and_cycles_round_trip(plan):
    kinds = [lambda items: items, lambda items: {"items": items}, Cart, Basket, Plain, Line]
    lists = [[] for _ in plan]
    nodes = [kinds[kind](items) for (kind, _), items in zip(plan, lists, strict=True)]
    for (_, targets), items in zip(plan, lists, strict=True):
        items += [nodes[target % len(nodes)] for target in targets]

    def get_items(node):
        return node if type(node) is list else node["items"] if type(node) is dict else node.items

    def get_edges(nodes):
        indexes = {id(get_items(node)): index for index, node in enumerate(nodes)}
        return [
            (type(node), [indexes[id(get_items(item))] for item in get_items(node)])
            for node in nodes
        ]

    assert get_edges(round_trip(nodes)) == get_edges(nodes)


def test_deserialization_runs_no_class_code():
    data = serialize_to_json([CallSpy(), DeclinedError(code=51)])
    calls.clear()
    spy, error = deserialize_value(data, [CallSpy])
    assert (spy.items, error.code, str(error), calls) == (1, 51, "declined: 51", [])


@pytest.mark.parametrize("value", [Cart(1), Suit.HEARTS, [{"a": Plain(Cart)}]])
def test_unlisted_class_error_names_the_remedy(value):
    with pytest.raises(ValueError, match=r"test_cases\.(Cart|Suit), which is not listed.*types="):
        round_trip(value, [Plain])


def test_listed_class_is_matched_across_modules():
    data = json.loads(json.dumps(serialize_to_json(Cart(1))).replace("test_cases:", "__main__:"))
    assert deserialize_value(data, [Cart]) == Cart(1)


@pytest.mark.parametrize(
    "data",
    [
        {"$instance": {"class": "this:Zen", "state": {}}},
        {"$error": {"class": "this:Zen", "state": {}}},
        {"$error": {"class": "test_cases:CallSpy", "state": {}}},
        {"$enum": ["this:Zen", "A"]},
        {"$enum": ["test_cases:CallSpy", "A"]},
        {"$class": "this:Zen"},
        {"$fresh": ["this.Zen", ""]},
        {"$django_row": {"model": "this.Zen"}},
        {"$sqlalchemy_row": {"model": "this:Zen"}},
        {"$this_zen": 1},
        {"$instance": {"class": "test_cases:Cart", "state": {"other": 1}}},
        {"$instance": {"class": "test_cases:Plain", "state": [1]}},
        {"$instance": None},
        {"$ref": 0},
        {"$shared": []},
        {"$set": [[1]]},
        {"$decimal": "x"},
        {"$uuid": 1},
        {"$tuple": [], "more": 1},
    ],
)
def test_malformed_data_raises_and_imports_nothing(data):
    calls.clear()
    with pytest.raises(ValueError, match=r"the case|unknown tag|no member"):
        deserialize_value(data, LISTED_TYPES)
    assert "this" not in sys.modules
    assert not calls


def test_value_past_max_length_is_rejected():
    nested = ()
    for _ in range(60):
        nested = nested, nested
    for value in Plain("x" * 1000), nested:
        with pytest.raises(TooLargeError, match="more than 500 characters"):
            serialize_value(value, 500)


def test_omitted_attribute_raises_only_on_use():
    session = requests.Session()
    session.headers["Authorization"] = "secret"
    parts = threading.Lock(), logging.getLogger("shop"), session, iter([1])
    data = serialize_to_json(Copier().copy(Plain(parts)))
    lock, logger, client, rows = deserialize_value(data, [Plain]).items
    assert "secret" not in json.dumps(data)
    assert (lock.locked(), logger, type(client)) == (False, parts[1], requests.Session)
    with pytest.raises(UncomparableError, match="list_iterator, which a case file cannot hold"):
        next(rows)
    with pytest.raises(ValueError, match="list_iterator, which cannot be rebuilt"):
        round_trip([parts[3]])


def test_client_error_keeps_causes_and_omits_credentials():
    request = requests.Request("GET", "http://a/", headers={"Authorization": "secret"}).prepare()
    inner = urllib3.exceptions.MaxRetryError(urllib3.HTTPConnectionPool("a"), "/", OSError(1, "no"))
    error = requests.ConnectionError(inner, request=request)
    error.__cause__ = ExceptionGroup("both", [KeyError(1), inner])
    data = serialize_to_json(Copier().copy(error))
    loaded = deserialize_value(data)
    assert "secret" not in json.dumps(data)
    assert (type(loaded), str(loaded), loaded.args[0].reason.errno) == (type(error), str(error), 1)
    assert loaded.__cause__.exceptions[1] is loaded.args[0]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_database_error_is_copied_and_round_trips(postgresql_url, driver):
    engine = sa.create_engine(sa.make_url(postgresql_url).set(drivername=f"postgresql+{driver}"))
    with engine.connect() as connection, pytest.raises(sa.exc.IntegrityError) as raised:
        connection.execute(sa.text("CREATE TEMP TABLE t (n int CONSTRAINT once UNIQUE)"))
        connection.execute(sa.text("INSERT INTO t VALUES (:n), (:n)"), {"n": 1})
    engine.dispose()
    copy = Copier().copy(raised.value)
    for error in copy, round_trip(copy):
        assert (type(error), str(error)) == (sa.exc.IntegrityError, str(raised.value))
        assert error.orig is error.__cause__ is not raised.value.orig
        assert type(error.orig) is type(raised.value.orig)
        if driver == "psycopg":
            assert (error.orig.sqlstate, error.orig.diag.constraint_name) == ("23505", "once")
        else:
            assert error.orig.pgcode == "23505"


def test_django_rows_load_without_types_or_database(tmp_path):
    use_database(f"sqlite:///{tmp_path}/cases.db")
    try:
        user = User.objects.get()
        user.groups.add(Group.objects.create(name="staff"))
        Receipt.objects.create(sale=Sale.objects.create(total=7, user=user), text="thanks")
        query = Sale.objects.select_related("receipt", "user").filter(total=7)
        sale = query.prefetch_related("user__groups", "user__sale_set").get()
        data = serialize_to_json(Copier().copy(sale))
        Receipt.objects.all().delete()
        Sale.objects.all().delete()
        user.groups.clear()
        loaded = deserialize_value(data)
        assert (loaded, loaded.total, loaded._state.adding, loaded._state.db) == (
            sale,
            7,
            False,
            "default",
        )
        assert (loaded.receipt.text, loaded.receipt.sale is loaded) == ("thanks", True)
        assert [group.name for group in loaded.user.groups.all()] == ["staff"]
        assert sale in loaded.user.sale_set.all()
    finally:
        close_database()


class Base(orm.DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "author"
    id = sa.Column(sa.Integer, primary_key=True)
    name = sa.Column(sa.String)
    books = orm.relationship("Book", back_populates="author")

    def __init__(self, **columns):
        calls.append("init")
        super().__init__(**columns)


class Book(Base):
    __tablename__ = "book"
    id = sa.Column(sa.Integer, primary_key=True)
    author_id = sa.Column(sa.ForeignKey("author.id"))
    author = orm.relationship(Author, back_populates="books")


def test_sqlalchemy_rows_load_detached_with_relations():
    engine = sa.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(author := Author(name="Ann", books=[Book(), Book()]))
        session.flush()
        data = serialize_to_json(Copier().copy([author, Author(name="new")]))
    engine.dispose()
    calls.clear()
    loaded, new = deserialize_value(data, deserializer := Deserializer())
    assert (loaded.name, [book.author is loaded for book in loaded.books]) == ("Ann", [True, True])
    assert (sa.inspect(loaded).detached, sa.inspect(new).transient, calls) == (True, True, [])
    assert {*deserializer.rows} == {loaded, *loaded.books}
