"""SQLAlchemy without Flask: scoped sessions, Core, and a test's transaction."""

import dataclasses
import sqlite3

import pytest
from databases import run_query
from sqlalchemy import JSON, ForeignKey, Integer, create_engine, func, insert, select, text
from sqlalchemy.ext.mutable import MutableComposite, MutableDict
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    composite,
    load_only,
    mapped_column,
    relationship,
    scoped_session,
    selectinload,
    sessionmaker,
)
from support import compare_values, get_paths, run_python

from shadowflow.testing import Case, run_suite


class Base(DeclarativeBase):
    pass


@dataclasses.dataclass
class Size(MutableComposite):
    width: int
    height: int

    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)
        self.changed()


class Shelf(Base):
    __tablename__ = "plain_shelf"
    id: Mapped[int] = mapped_column(primary_key=True)
    notes = mapped_column(MutableDict.as_mutable(JSON))
    books: Mapped[list[Book]] = relationship(backref="shelf")
    book_query = relationship("Book", lazy="dynamic", overlaps="books,shelf")
    size = composite(Size, mapped_column("width", Integer), mapped_column("height", Integer))


class Book(Base):
    __tablename__ = "plain_book"
    id: Mapped[int] = mapped_column(primary_key=True)
    pages: Mapped[int | None]
    shelf_id: Mapped[int | None] = mapped_column(ForeignKey(Shelf.id))


@pytest.fixture
def engine(database_url):
    engine = create_engine(database_url)
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(Shelf(notes={"a": 1}, size=Size(1, 2), books=[Book(pages=100)]))
    yield engine
    engine.dispose()


def count_books(session):
    return session.scalar(select(func.count(Book.id)))


def count_committed_books(engine):
    return run_query(engine.url, "select count(*) from plain_book")[0][0]


def insert_book(session):
    session.execute(insert(Book).values(pages=1))
    session.commit()


@pytest.mark.parametrize("scopefunc", [None, lambda: "one scope for the request and its shadow"])
def test_scoped_session_is_isolated(create_flow, engine, scopefunc):
    def read_shelf(book):
        return [scope.get(Shelf, 1) is book.shelf, book.shelf.notes["a"], count_books(scope)]

    def candidate(book):
        result = read_shelf(book)
        book.shelf.notes["a"] = book.pages = 0
        scope.rollback()
        scope.remove()
        return result

    flow, scope = create_flow(), scoped_session(sessionmaker(engine), scopefunc)
    book = scope.get(Book, 1)
    for _ in range(2):
        assert flow.compare(read_shelf, candidate, book) == [True, 1, 1]
        assert flow.wait()
    assert flow.outcomes == ["match"] * 2
    assert book in scope
    assert not scope.dirty
    scope.remove()
    assert engine.pool.checkedout() == 0


@pytest.mark.parametrize("connect", [Session, lambda engine: engine.connect()])
def test_session_and_connection_arguments_are_redirected(create_flow, engine, connect):
    flow = create_flow()
    with connect(engine) as live:
        live.execute(insert(Book).values(pages=2))
        flow.compare(count_books, count_books, live)
        flow.compare(count_books, insert_book, live)
        assert flow.outcomes == []
        live.commit()
        assert sorted(flow.outcomes) == ["match", "mismatch"]
        insert_book(live)
    assert count_committed_books(engine) == 3


def test_savepoint_rollback_drops_only_its_shadows(create_flow, engine):
    flow = create_flow()
    with Session(engine) as session, session.begin():
        session.add(Book())
        flow.compare(count_books, count_books, session)
        with session.begin_nested() as savepoint:
            session.add(Book())
            flow.compare(count_books, count_books, session)
            savepoint.rollback()
    assert (flow.outcomes, flow.drops) == (["match"], {"rollback": 1})


def test_autocommit_engine_does_not_defer_the_shadow(create_flow, engine):
    flow, autocommit_engine = create_flow(), create_engine(engine.url, isolation_level="AUTOCOMMIT")
    with Session(autocommit_engine) as session:
        session.execute(insert(Book))
        flow.compare(count_books, count_books, session)
        flow.compare(count_books, insert_book, session)
        assert sorted(flow.outcomes) == ["match", "mismatch"]
    assert count_committed_books(engine) == 2
    autocommit_engine.dispose()


def test_nextval_is_treated_as_a_write(create_flow, postgresql_url):
    flow, engine = create_flow(), create_engine(postgresql_url)
    run_query(postgresql_url, "create sequence if not exists tickets")
    flow.compare(int, lambda: engine.connect().scalar(text("select nextval('tickets')")))
    assert flow.line["paths"] == ["@.sql.statements[0]"]
    assert run_query(postgresql_url, "select is_called from tickets") == [(False,)]
    engine.dispose()


def test_sql_function_that_writes_is_blocked(create_flow, postgresql_url):
    flow, engine = create_flow(), create_engine(postgresql_url)
    run_query(postgresql_url, "create table if not exists notes (n int)")
    insert_note = "insert into notes values (1) returning n"
    run_query(
        postgresql_url,
        f"create or replace function note() returns int as '{insert_note}' language sql",
    )

    def candidate(sql):
        with engine.begin() as connection:
            return connection.scalar(text(sql))

    for sql in (insert_note, "select note()"):
        flow.compare(lambda _: 1, candidate, sql)
        assert flow.wait()
    assert flow.outcomes == ["mismatch", "uncomparable"]
    assert run_query(postgresql_url, "select * from notes") == []
    engine.dispose()


@pytest.mark.parametrize("mode", ["create_savepoint", "rollback_only"])
def test_outer_transaction_rows_are_visible_and_read_only(create_flow, engine, mode):
    with engine.connect() as connection, connection.begin() as outer:
        connection.execute(insert(Book))
        session = Session(connection, join_transaction_mode=mode)
        session.add(Book())
        session.flush()
        candidates = [
            count_books,
            insert_book,
            Session.rollback,
            lambda _: count_books(Session(engine)),
        ]
        outcomes = [
            run_suite(create_flow(), count_books, candidate, [Case(session)])[0].outcome
            for candidate in candidates
        ]
        assert outcomes == ["match", "mismatch", "mismatch", "match"]
        insert_book(session)
        assert count_books(session) == 4
        outer.rollback()
    assert count_committed_books(engine) == 1


def test_rows_compare_by_their_loaded_columns(engine):
    with Session(engine) as one, Session(engine) as other:
        partial = other.get(Book, 1, options=[load_only(Book.id)])
        assert sorted(get_paths(compare_values(one.get(Book, 1), partial))) == [
            "$.pages",
            "$.shelf_id",
        ]
        row = one.execute(select(Book.id, Book.pages)).one()
        assert (
            compare_values(row, {"id": 1, "pages": 100}, compare_classes=False).outcome == "match"
        )
    assert compare_values(Book(pages=None), Book()).outcome == "match"


def test_session_methods_behave_equally_live_and_in_a_shadow(create_flow, engine):
    def use_session_methods(session):
        with session.no_autoflush:
            book = session.merge(Book(id=1, pages=5))
            session.add(new := Book())
            observed = [
                list(session.dirty) == [book],
                list(session.new) == [new],
                not session.deleted,
            ]
            observed += [count_books(session), book in session, session.in_transaction()]
        session.rollback()
        return observed

    flow = create_flow()
    with Session(engine) as session:
        assert flow.compare(use_session_methods, use_session_methods, session) == [
            True,
            True,
            True,
            1,
            True,
            True,
        ]
    assert flow.outcomes == ["match"]


@pytest.mark.parametrize(
    "options", [[], [selectinload(Shelf.books)], [load_only(Shelf.notes)]], ids=range(3)
)
@pytest.mark.parametrize("pending", [False, True])
def test_row_argument_that_is_returned_matches(create_flow, engine, options, pending):
    flow = create_flow()
    with Session(engine, autoflush=False) as session:
        shelf = session.get(Shelf, 1, options=options)
        if pending:
            shelf.books.append(Book(pages=1))
        flow.compare(lambda row: row, lambda row: row, shelf)
    assert flow.outcomes == ["match"]


def test_composite_and_dynamic_relationship_copies_are_isolated(create_flow, engine):
    def mutate_arguments(size, book_query, _url):
        size.width = 99
        book_query.append(Book())
        return []

    flow = create_flow()
    with Session(engine) as session:
        shelf = session.get(Shelf, 1)
        shelf.notes["a"] = 2
        flow.compare(
            lambda _, book_query, __: book_query,
            mutate_arguments,
            shelf.size,
            shelf.book_query,
            engine.url,
        )
        assert [path for path in flow.line["paths"] if "@.unflushed" not in path] == ["$[0]"]
        assert shelf in session.dirty  # so the snapshot did not flush
        session.commit()
        assert (shelf.size.width, count_committed_books(engine)) == (1, 1)


def test_creator_with_a_single_connection_drops_the_shadow(create_flow):
    flow, raw = create_flow(), sqlite3.connect(":memory:", check_same_thread=False)
    engine = create_engine("sqlite://", creator=lambda: raw)
    flow.compare(int, lambda: engine.connect().scalar(text("select 0")))
    assert flow.drops == {"database": 1}
    assert raw.execute("pragma query_only").fetchall() == [(0,)]
    raw.close()


def test_candidate_cannot_make_its_transaction_writable(create_flow, engine):
    def candidate(session):
        session.execute(text("set session transaction read write"))
        insert_book(session)

    flow = create_flow()
    with Session(engine) as session:
        flow.compare(count_books, candidate, session)
    assert (flow.outcomes, count_committed_books(engine)) == (["mismatch"], 1)


def test_transaction_from_before_install_is_borrowed():
    run_python("""
        from sqlalchemy import create_engine, text
        with create_engine("sqlite://").connect() as connection:
            connection.execute(text("create table t (n)"))
            connection.execute(text("insert into t values (1)"))
            from shadowflow import ShadowFlow
            from shadowflow.testing import run_suite
            read = lambda c: c.scalar(text("select n from t"))
            assert run_suite(ShadowFlow("f", 1), read, read, [connection])[0].outcome == "match"
            assert read(connection) == 1
    """)


def test_other_threads_transaction_from_before_install_defers_the_shadow(tmp_path):
    run_python(
        """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from shadowflow import ShadowFlow
        flow = ShadowFlow("f", 100)  # before SQLAlchemy is imported
        from sqlalchemy import Column, Integer, create_engine, orm

        class Row(orm.declarative_base()):
            __tablename__, id = "t", Column(Integer, primary_key=True)

        engine = create_engine(f"sqlite:///{sys.argv[1]}")
        Row.metadata.create_all(engine)
        session, submit = orm.Session(engine), ThreadPoolExecutor(1).submit
        count_books = lambda: session.query(Row).count()
        row = Row()
        submit(lambda: (session.add(row), session.flush())).result()
        flow.compare(int, int)
        assert submit(flow.compare, count_books, count_books).result() == 1
        flow.wait()
        submit(session.commit).result()
        assert flow.wait() and flow.stats.match == flow.stats.sampled == 2, flow.stats
        """,
        tmp_path / "test.db",
    )


def test_call_does_not_access_another_threads_connection(tmp_path):
    run_python(
        """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from shadowflow import ShadowFlow
        flow = ShadowFlow("f", 100)  # before SQLAlchemy is imported
        from sqlalchemy import Connection, create_engine

        other_connection = create_engine(f"sqlite:///{sys.argv[1]}").connect()
        ThreadPoolExecutor(1).submit(other_connection.begin).result()
        accessed, original = [], Connection.connection.fget
        Connection.connection = property(lambda self: accessed.append(self) or original(self))
        flow.compare(int, int)
        assert flow.wait() and flow.stats.match == 1, flow.stats
        assert accessed == []
        """,
        tmp_path / "test.db",
    )


def test_install_tolerates_a_partially_initialized_connection():
    run_python("""
        import sqlalchemy, shadowflow
        uninitialized = object.__new__(sqlalchemy.Connection)
        flow = shadowflow.ShadowFlow("f", 100)
        flow.compare(int, int)
        assert flow.wait() and flow.stats.match == 1, flow.stats
    """)


def test_install_succeeds_inside_a_query_listener():
    """SQLAlchemy raises in a query if a listener is added to the event that it is running."""
    run_python("""
        import shadowflow
        from sqlalchemy import Engine, create_engine, event, text
        for name in "before_cursor_execute", "after_cursor_execute":  # as tracers do
            event.listen(Engine, name, lambda *_: None)
        event.listen(Engine, name, lambda *_: shadowflow.ShadowFlow("f", 1))
        assert create_engine("sqlite://").connect().scalar(text("select 1")) == 1
    """)


def test_install_does_not_enable_engine_events():
    run_python("""
        import shadowflow, sqlalchemy
        shadowflow.ShadowFlow("f", 1)
        engine = sqlalchemy.create_engine("sqlite://")
        assert not (engine._has_events or engine.dialect._has_events)
    """)


def test_driver_sql_that_is_not_text_defers_the_shadow(create_flow, postgresql_url):
    flow, engine = create_flow(), create_engine(postgresql_url)
    with engine.begin() as connection:
        connection.exec_driver_sql(b"create temporary table notes (n int)")
        flow.compare(int, int)
        assert flow.outcomes == []
    assert flow.outcomes == ["match"]
    engine.dispose()


def test_shadows_disconnect_does_not_invalidate_the_live_pool(create_flow, engine, monkeypatch):
    def get_driver_connection():
        with engine.connect() as connection:
            return connection.connection.driver_connection

    flow, original = create_flow(), get_driver_connection()
    monkeypatch.setattr(engine.dialect, "is_disconnect", lambda *_: True)
    flow.compare(int, lambda: engine.connect().scalar(text("select 1 from missing_table")))
    assert flow.line["error_type"].endswith(("OperationalError", "ProgrammingError"))
    assert get_driver_connection() is original


def add_book(pages):
    return lambda session, shelf: session.add(Book(pages=pages, shelf_id=shelf.id))


def set_pages(pages):
    return lambda session, _: setattr(session.get(Book, 1), "pages", pages)


UNFLUSHED = {
    "same row": (add_book(5), lambda s, shelf: s.add(Book(pages=5, shelf=shelf)), []),
    "wrong row": (add_book(5), add_book(6), ["@.unflushed[0].values.pages"]),
    "never added": (add_book(5), lambda *_: None, ["@.unflushed[0]"]),
    "same change": (set_pages(Book.pages + 1), set_pages(Book.pages + 1), []),
    "wrong change": (set_pages(5), set_pages(6), ["@.unflushed[0].values.pages"]),
    "no change": (set_pages(100), lambda *_: None, []),
    "never deleted": (lambda s, _: s.delete(s.get(Book, 1)), lambda *_: None, ["@.unflushed[0]"]),
}


@pytest.mark.parametrize("rewrite", UNFLUSHED)
def test_unflushed_changes_are_compared(create_flow, engine, rewrite):
    current, candidate, expected = UNFLUSHED[rewrite]
    flow = create_flow(ignore=["@.arguments"])
    with Session(engine) as session:
        flow.compare(current, candidate, session, session.get(Shelf, 1))
        assert flow.outcomes == ["mismatch" if expected else "match"], flow.line
    assert list(flow.comparisons[0].paths) == expected


def test_callers_unflushed_changes_are_not_a_mismatch(create_flow, engine):
    flow = create_flow()
    with Session(engine) as session:
        book, shelf = session.get(Book, 1), Shelf(notes={})
        session.add_all([Book(pages=1), shelf, Book(shelf=shelf)])
        book.pages = 7
        flow.compare(int, int)
        assert flow.outcomes == ["match"], flow.line
        assert len(session.new) == 3


def test_closing_a_raw_connection_records_its_rollback(create_flow, engine):
    def insert_without_commit():
        connection = engine.raw_connection()
        connection.cursor().execute("insert into plain_book (pages) values (1)")
        connection.close()

    flow = create_flow()
    flow.compare(insert_without_commit, insert_without_commit)
    assert (flow.outcomes, count_committed_books(engine)) == (["match"], 1)


def test_shadow_without_queries_creates_no_session(create_flow):
    flow = create_flow()
    first_key = Session().hash_key
    flow.compare(int, int)
    assert flow.outcomes == ["match"]
    assert Session().hash_key == first_key + 1


def test_uninstall_restores_methods_and_removes_listeners():
    run_python("""
        from sqlalchemy import Connection, Engine, orm
        import shadowflow
        from shadowflow.integrations import loader

        def get_state():
            listeners = list(orm.Session().dispatch.after_transaction_create)
            methods = [orm.Session.commit, Connection.execute, Engine.raw_connection]
            return [*methods, listeners]

        original = get_state()
        shadowflow.ShadowFlow("f", 100)
        assert [old for new, old in zip(get_state(), original) if new == old] == []
        loader.import_integration("sqlalchemy").uninstall()
        assert get_state() == original
    """)


LATE_IMPORT_SCRIPT = """
import sqlite3, sys
from shadowflow import ShadowFlow
{module_import}

engine = None
database = sqlite3.connect("shop.db")
database.execute("create table sale (cents)")

def insert_sale():
    global engine
    {function_import}
    engine = engine or sqlalchemy.create_engine("sqlite:///shop.db")
    with engine.begin() as connection:
        connection.execute(sqlalchemy.text("insert into sale values (5)"))

flow = ShadowFlow("sales", 100)
assert "sqlalchemy" not in sys.modules
flow.compare({current}, insert_sale)
assert flow.wait(60)
[(row_count,)] = database.execute("select count(*) from sale")
print(row_count, flow.stats.match, flow.stats.mismatch, flow.stats.dropped)
"""


@pytest.mark.parametrize(
    "imports",
    [
        {"module_import": "", "function_import": "import sqlalchemy"},
        {"module_import": "lazy import sqlalchemy", "function_import": ""},
    ],
    ids=["local", "lazy"],
)
@pytest.mark.parametrize(
    ("current", "expected"), [("insert_sale", "1 1 0 0"), ("lambda: None", "0 0 1 0")]
)
def test_first_import_during_a_call_sends_no_shadow_write(tmp_path, imports, current, expected):
    process = run_python(LATE_IMPORT_SCRIPT.format(current=current, **imports), cwd=tmp_path)
    assert process.stdout.splitlines()[-1] == expected


LAZY_MODELS = """
from sqlalchemy import Column, Integer, create_engine, orm

class Sale(orm.declarative_base()):
    __tablename__, id = "sale", Column(Integer, primary_key=True)

session = orm.scoped_session(orm.sessionmaker(create_engine("sqlite://")))
"""


@pytest.mark.parametrize(
    ("candidate", "outcome"), [("add_sale", "match"), ("lambda: None", "mismatch")]
)
def test_first_import_during_a_call_compares_unflushed_rows(tmp_path, candidate, outcome):
    (tmp_path / "models.py").write_text(LAZY_MODELS)
    source = f"""
        from shadowflow import ShadowFlow
        lazy import models

        def add_sale():
            models.session.add(models.Sale(id=1))

        flow = ShadowFlow("sales", 100)
        flow.compare(add_sale, {candidate})
        assert flow.wait(60) and flow.stats.{outcome} == 1, flow.stats
    """
    run_python(source, cwd=tmp_path)


def test_unflushed_rows_do_not_match_if_only_the_candidate_imports_sqlalchemy(tmp_path):
    (tmp_path / "models.py").write_text(LAZY_MODELS)
    source = """
        from shadowflow import ShadowFlow
        lazy import models

        def add_sale():
            models.session.add(models.Sale(id=1))

        flow = ShadowFlow("sales", 100)
        flow.compare(lambda: None, add_sale)
        assert flow.wait(60) and flow.stats.mismatch == 1, flow.stats
    """
    run_python(source, cwd=tmp_path)
