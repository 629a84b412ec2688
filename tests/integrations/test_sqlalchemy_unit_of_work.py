"""Sessions that a shadow constructs, and the order of a flush's writes."""

import pytest
from sqlalchemy import Column, ForeignKey, Table, Text, create_engine, event, insert, select
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    object_session,
    relationship,
    scoped_session,
    sessionmaker,
)

ROW_COUNT = 12  # enough that two sets are unlikely to have the same order


class Base(DeclarativeBase):
    pass


def create_association_table(name):
    columns = [Column(f"{table}_id", ForeignKey(f"uow_{table}.id")) for table in ("post", "label")]
    return Table(name, Base.metadata, *columns)


class Label(Base):
    __tablename__ = "uow_label"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str | None] = mapped_column(Text)


class Post(Base):
    __tablename__ = "uow_post"
    id: Mapped[int] = mapped_column(primary_key=True)
    parent_id: Mapped[int | None] = mapped_column(ForeignKey("uow_post.id"))
    replies: Mapped[list[Post]] = relationship()
    label_list: Mapped[list[Label]] = relationship(secondary=create_association_table("uow_list"))
    label_set: Mapped[set[Label]] = relationship(secondary=create_association_table("uow_set"))
    shared_labels: Mapped[list[Label]] = relationship(
        secondary=create_association_table("uow_shared"), backref="posts"
    )


INSERT_LABEL = insert(Label.__table__).values(name="new")


@pytest.fixture
def engine(database_url):
    engine = create_engine(database_url)
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        labels = [Label() for _ in range(ROW_COUNT)]
        session.add_all([Post(label_list=labels[:2]) for _ in range(ROW_COUNT)] + labels)
    yield engine
    engine.dispose()


def load_rows(session, model):
    return session.scalars(select(model).order_by(model.id)).all()


def insert_through_second_session(engine):
    with Session(engine) as session:
        Session(session.connection()).execute(INSERT_LABEL)
        session.commit()


def insert_in_outer_transaction(engine):
    with engine.begin() as connection, Session(connection) as session:
        session.execute(INSERT_LABEL)


def roll_back_outer_transaction(engine):
    with engine.connect() as connection, connection.begin() as transaction:
        with Session(binds={Label.__table__: connection}) as session, session.begin():
            session.execute(INSERT_LABEL)
        transaction.rollback()


@pytest.mark.parametrize(
    "function",
    [insert_through_second_session, insert_in_outer_transaction, roll_back_outer_transaction],
)
def test_session_joins_the_shadows_connection(create_flow, engine, function):
    flow = create_flow()
    flow.compare(function, function, engine)
    assert flow.outcomes == ["match"]


def test_rolled_back_outer_transaction_is_a_mismatch(create_flow, engine):
    flow = create_flow()
    flow.compare(insert_in_outer_transaction, roll_back_outer_transaction, engine)
    assert flow.outcomes == ["mismatch"]


@pytest.mark.parametrize("begin_method", ["begin", "begin_nested"])
def test_session_joins_the_callers_transaction(create_flow, engine, begin_method):
    def insert_label(connection):
        with Session(connection) as session:
            session.execute(INSERT_LABEL)
        connection.commit()

    flow = create_flow()
    with engine.connect() as connection:
        getattr(connection, begin_method)()
        flow.compare(insert_label, insert_label, connection)
        assert flow.outcomes == ["match"]


@pytest.mark.parametrize("is_scoped", [False, True])
def test_constructed_session_keeps_its_identity(create_flow, engine, is_scoped):
    factory = scoped_session(sessionmaker(engine)) if is_scoped else sessionmaker(engine)

    def check_identity():
        listener_arguments = []
        with factory() as session:
            label = session.get(Label, 1)
            event.listen(session, "before_commit", listener_arguments.append)
            session.commit()
            return [listener_arguments == [session], object_session(label) is session]

    flow = create_flow()
    assert flow.compare(check_identity, check_identity) == [True, True]
    assert flow.outcomes == ["match"]


def test_live_sessions_info_is_copied(create_flow, engine):
    def queue_name(session):
        session.info["queued"].append("second")
        session.commit()
        return list(session.info["committed"])

    def move_queue(session):
        session.info["committed"] = session.info.pop("queued")

    flow = create_flow()
    with Session(engine, info={"queued": ["first"]}) as session:
        event.listen(session, "after_commit", move_queue)
        session.begin()
        flow.compare(queue_name, queue_name, session)
        assert flow.outcomes == ["match"]
        assert session.info == {"committed": ["first", "second"]}


def add_posts(session, labels):
    session.add_all([Post(label_list=labels[:2]) for _ in range(ROW_COUNT)])


def add_set_members(session, labels):
    session.add(Post(label_set=set(labels)))


def replace_list_members(session, labels):
    for post in load_rows(session, Post):
        post.label_list = labels[2:4]


def delete_posts(session, _labels):
    for post in load_rows(session, Post):
        session.delete(post)


def add_replies(session, labels):
    replies = [Post(shared_labels=labels[::-1]) for _ in range(3)]
    session.add(Post(replies=replies, shared_labels=labels))


def audit_dirty_rows(session, labels):
    for label in labels:
        label.name = "changed"
    session.add_all([Label(name=f"audit {label.id}") for label in session.dirty])


@pytest.mark.parametrize(
    "change_rows",
    [add_posts, add_set_members, replace_list_members, delete_posts, add_replies, audit_dirty_rows],
)
def test_flush_matches_itself(create_flow, engine, change_rows):
    def commit_changes():
        with Session(engine, autoflush=False) as session, session.begin():
            change_rows(session, load_rows(session, Label))

    flow = create_flow()
    for _ in range(5):
        flow.compare(commit_changes, commit_changes)
        assert flow.wait()
    assert flow.outcomes == ["match"] * 5


@pytest.mark.parametrize(
    "change_rows",
    [
        lambda session, labels: session.add(Post(label_list=labels)),
        lambda session, labels: session.add_all([Label(name=str(row.id)) for row in labels]),
    ],
    ids=["list members", "added rows"],
)
def test_applications_order_is_compared(create_flow, engine, change_rows):
    def commit_changes(step):
        with Session(engine) as session, session.begin():
            change_rows(session, load_rows(session, Label)[::step])

    flow = create_flow()
    flow.compare(lambda: commit_changes(1), lambda: commit_changes(-1))
    assert flow.outcomes == ["mismatch"]
