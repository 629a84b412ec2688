"""An engine, session or connection that a shadow creates, and that later calls use."""

import functools
import threading

import pytest
from databases import run_query
from sqlalchemy import create_engine, func, insert, select, text
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    object_session,
    scoped_session,
    sessionmaker,
)


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "lazy_note"
    id: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int]


# For each kind: create it from an engine, and get a session or connection from it.
KINDS = {
    "engine": (lambda engine: engine, lambda engine: engine.connect()),
    "sessionmaker": (sessionmaker, lambda create_session: create_session()),
    "scoped_session": (lambda engine: scoped_session(sessionmaker(engine)), None),
    "session": (Session, None),
    "connection": (lambda engine: engine.connect(), None),
    "session on a connection": (lambda engine: Session(engine.connect()), None),
}
shared_object = None


@functools.cache
def get_engine(url):
    return create_engine(url)


@functools.cache
def get_connection(url):
    return get_engine(url).connect().execution_options(isolation_level="AUTOCOMMIT")


@pytest.fixture
def url(database_url):
    setup_engine = create_engine(database_url)
    Base.metadata.drop_all(setup_engine)
    Base.metadata.create_all(setup_engine)
    setup_engine.dispose()
    yield database_url
    get_engine(database_url).dispose()
    get_engine.cache_clear()
    get_connection.cache_clear()


@pytest.fixture(params=KINDS)
def get_executor(request, url, monkeypatch):
    """Returns a function that gets a session or connection from a lazily initialized global."""
    create, derive = KINDS[request.param]
    monkeypatch.setitem(globals(), "shared_object", None)

    def get_shared_executor():
        global shared_object
        if shared_object is None:
            shared_object = create(get_engine(url))
        return derive(shared_object) if derive else shared_object

    yield get_shared_executor
    if not derive:
        shared_object.close()
    if request.param == "session on a connection":
        shared_object.bind.close()


def get_numbers(url):
    return [number for [number] in run_query(url, "select number from lazy_note order by id")]


def add_note(get_executor, number):
    executor = get_executor()
    executor.execute(insert(Note).values(number=number))
    executor.commit()
    return number


def leave_pending_changes(get_executor):
    executor = get_executor()
    executor.scalar(select(func.count(Note.id)))
    executor.execute(text("insert into lazy_note (number) values (-1)"))
    if hasattr(executor, "add"):
        executor.add(Note(number=-2))


def test_later_calls_use_what_a_shadow_created(create_flow, get_executor, url):
    first_flow, flow, serving_flow = create_flow(), create_flow(), create_flow(serve=100)
    first_flow.compare(lambda: None, lambda: leave_pending_changes(get_executor))
    assert first_flow.outcomes == ["mismatch"]
    first_flow.compare(lambda: 0, lambda: add_note(get_executor, -3))  # a later shadow
    assert first_flow.outcomes == ["mismatch"] * 2

    add_note(get_executor, 1)
    flow.compare(add_note, add_note, get_executor, 2)
    assert flow.outcomes == ["match"]
    serving_flow.compare(lambda *_: 3, add_note, get_executor, 3)
    assert serving_flow.outcomes == ["mismatch"]
    assert get_numbers(url) == [1, 2, 3]


def test_live_code_uses_it_while_the_shadow_runs(create_flow, get_executor, url):
    has_created, has_committed = threading.Event(), threading.Event()

    def candidate():
        leave_pending_changes(get_executor)
        has_created.set()
        assert has_committed.wait(60)
        add_note(get_executor, -3)

    flow = create_flow(share=[has_created, has_committed], timeout=60)
    flow.compare(lambda: None, candidate)
    assert has_created.wait(60)
    try:
        add_note(get_executor, 1)
    finally:
        has_committed.set()
    assert flow.outcomes == ["mismatch"]
    add_note(get_executor, 2)
    assert get_numbers(url) == [1, 2]


def test_cached_connection_keeps_its_options_and_not_its_transaction(create_flow, url):
    flow = create_flow()
    flow.compare(lambda: 1, lambda: get_connection(url).scalar(text("select 1")))
    assert flow.outcomes == ["match"]
    with get_connection(url) as connection:
        assert not (connection.closed or connection.invalidated or connection.in_transaction())
        connection.execute(insert(Note).values(number=1))
        assert get_engine(url).pool.checkedout() == 1
    assert (connection.closed, get_engine(url).pool.checkedout()) == (True, 0)
    assert get_numbers(url) == [1]


def test_connection_outlives_a_shadow_that_was_stopped(create_flow, url):
    """Stopping a shadow inside a statement makes SQLAlchemy invalidate the connection."""
    flow, get_executor = create_flow(), lambda: get_connection(url)
    flow.compare(lambda *_: None, add_note, get_executor, -1)
    assert flow.outcomes == ["mismatch"]
    with get_executor():
        add_note(get_executor, 1)
    assert get_numbers(url) == [1]


def test_connection_that_the_shadow_closed_stays_closed(create_flow, url):
    flow = create_flow()
    flow.compare(lambda: None, lambda: get_connection(url).close())
    assert flow.outcomes == ["match"]
    assert (get_connection(url).closed, get_engine(url).pool.checkedout()) == (True, 0)


@pytest.mark.parametrize("get_executor", ["session"], indirect=True)
def test_shadows_cleanup_keeps_the_live_sessions_pending_rows(create_flow, get_executor, url):
    has_created, has_added = threading.Event(), threading.Event()

    def candidate():
        leave_pending_changes(get_executor)
        with get_executor().no_autoflush:
            has_created.set()
            assert has_added.wait(60)

    flow = create_flow(share=[has_created, has_added], timeout=60)
    flow.compare(lambda: None, candidate)
    assert has_created.wait(60)
    session, note = get_executor(), Note(number=1)
    try:
        assert (session.autoflush, session.in_transaction(), list(session.new)) == (True, False, [])
        session.add(note)
    finally:
        has_added.set()
    assert flow.outcomes == ["mismatch"]
    assert object_session(note) is session
    session.commit()
    assert get_numbers(url) == [1]
