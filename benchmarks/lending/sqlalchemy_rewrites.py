"""Rewrites of code that uses SQLAlchemy's ORM."""

from datetime import date

from sqlalchemy import ForeignKey, func, insert, literal, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, joinedload, mapped_column, relationship

from . import Rewrite


class Model(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)


class Book(Model):
    __tablename__ = "book"
    isbn: Mapped[str]
    title: Mapped[str]
    loan_count: Mapped[int] = mapped_column(default=0)


class Volume(Model):
    __tablename__ = "volume"
    book_id: Mapped[int] = mapped_column(ForeignKey("book.id"))
    number: Mapped[int]
    branch: Mapped[str] = mapped_column(server_default="central")
    status: Mapped[str] = mapped_column(server_default="shelved")
    book: Mapped[Book] = relationship()


class Loan(Model):
    __tablename__ = "loan"
    volume_id: Mapped[int] = mapped_column(ForeignKey("volume.id"))
    due_on: Mapped[date]
    renewal_count: Mapped[int]
    is_returned: Mapped[bool]
    volume: Mapped[Volume] = relationship()


class SqlalchemyRewrite(Rewrite):
    def call_function(self, database, function):
        with Session(database.engine) as session:
            return function(session)


class AttributesToBulkUpdate(SqlalchemyRewrite):
    defect = "renews a loan that is at the limit"

    def run_current(self, session):
        loans = session.scalars(select(Loan).where(~Loan.is_returned)).all()
        renewable_loans = [loan for loan in loans if loan.renewal_count < 2]
        for loan in renewable_loans:
            loan.renewal_count += 1
        session.commit()
        return len(renewable_loans)

    def run_candidate(self, session):
        is_renewable = Loan.renewal_count <= 2 if self.has_defect else Loan.renewal_count < 2
        statement = update(Loan).where(~Loan.is_returned, is_renewable)
        row_count = session.execute(statement.values(renewal_count=Loan.renewal_count + 1)).rowcount
        session.commit()
        return row_count


class LookupToOnConflict(SqlalchemyRewrite):
    defect = "keeps the old title"

    def run_current(self, session):
        book = session.scalar(select(Book).filter_by(isbn="111")) or Book(isbn="111")
        book.title = "Emma, revised"
        session.add(book)
        session.commit()
        return book.id

    def run_candidate(self, session):
        dialect = sqlite if session.get_bind().name == "sqlite" else postgresql
        statement = dialect.insert(Book).values(isbn="111", title="Emma, revised")
        title = Book.title if self.has_defect else statement.excluded.title
        statement = statement.on_conflict_do_update(index_elements=["isbn"], set_={"title": title})
        book_id = session.scalar(statement.returning(Book.id))
        session.commit()
        return book_id


class FlushesToRelationship(SqlalchemyRewrite):
    defect = "numbers the volumes from 0"

    def run_current(self, session):
        session.add(book := Book(isbn="555", title="Kim"))
        session.flush()
        for number in 1, 2:
            session.add(Volume(book_id=book.id, number=number, status="shelved"))
            session.flush()
        session.commit()
        return book.id

    def run_candidate(self, session):
        book, numbers = Book(isbn="555", title="Kim"), (0, 1) if self.has_defect else (1, 2)
        session.add_all(Volume(book=book, number=number) for number in numbers)
        session.commit()
        return book.id


class MaxToInsertFromSelect(SqlalchemyRewrite):
    defect = "takes the maximum over all books"

    def run_current(self, session):
        highest = session.scalar(select(func.max(Volume.number)).where(Volume.book_id == 2))
        session.add(Volume(book_id=2, number=highest + 1))
        session.commit()

    def run_candidate(self, session):
        query = select(literal(2), func.max(Volume.number) + 1)
        query = query if self.has_defect else query.where(Volume.book_id == 2)
        session.execute(insert(Volume).from_select(["book_id", "number"], query))
        session.commit()


class LengthToCountAfterAutoflush(SqlalchemyRewrite):
    defect = "counts without the pending change"

    def run_current(self, session):
        session.get(Volume, 1).status = "shelved"
        volumes = session.scalars(select(Volume).filter_by(book_id=1, status="shelved")).all()
        session.commit()
        return len(volumes)

    def run_candidate(self, session):
        session.get(Volume, 1).status = "shelved"
        query = select(func.count(Volume.id)).filter_by(book_id=1, status="shelved")
        volume_count = session.scalar(query.execution_options(autoflush=not self.has_defect))
        session.commit()
        return volume_count


class LazyLoadToJoinedLoad(SqlalchemyRewrite):
    defect = "reports the status from before the return"

    def return_loan(self, session, loan):
        loan.is_returned, loan.volume.status = True, "shelved"
        session.commit()
        return loan.volume.status

    def run_current(self, session):
        return self.return_loan(session, session.get(Loan, 3))

    def run_candidate(self, session):
        loan = session.get(Loan, 3, options=[joinedload(Loan.volume)])
        old_status, new_status = loan.volume.status, self.return_loan(session, loan)
        return old_status if self.has_defect else new_status


class CaughtViolationToCheck(SqlalchemyRewrite):
    defect = "checks the title instead of the ISBN"

    def run_current(self, session):
        session.add(Book(isbn="666", title="Emma"))
        try:
            session.commit()
        except IntegrityError:
            session.rollback()
            return False
        return True

    def run_candidate(self, session):
        is_duplicate = Book.title == "Emma" if self.has_defect else Book.isbn == "666"
        if session.scalar(select(select(Book).where(is_duplicate).exists())):
            return False
        session.add(Book(isbn="666", title="Emma"))
        session.commit()
        return True
