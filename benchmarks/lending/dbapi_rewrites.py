"""Rewrites of SQL that is sent through psycopg or sqlite3."""

from contextlib import closing

from . import Rewrite


class DbapiRewrite(Rewrite):
    def call_function(self, database, function):
        self.placeholder = "?" if database.engine.name == "sqlite" else "%s"
        with closing(database.connect()) as connection:
            return function(connection)

    def execute_sql(self, connection, sql, *parameters):
        return connection.execute(sql.replace("?", self.placeholder), parameters)


class InsertsToInsertSelect(DbapiRewrite):
    defect = "includes a loan that is due on the cutoff date"

    def run_current(self, connection):
        query = "SELECT member_id FROM loan WHERE NOT is_returned AND due_on < '2020-03-20'"
        for (member_id,) in connection.execute(f"{query} ORDER BY id").fetchall():
            sql = "INSERT INTO notice (member_id, topic) VALUES (?, 'overdue')"
            self.execute_sql(connection, sql, member_id)
        connection.commit()

    def run_candidate(self, connection):
        connection.execute(
            "INSERT INTO notice (member_id, topic) SELECT member_id, 'overdue' FROM loan"
            f" WHERE NOT is_returned AND due_on {'<=' if self.has_defect else '<'} '2020-03-20'"
            " ORDER BY id"
        )
        connection.commit()


class UpdatesToUpdateFrom(DbapiRewrite):
    defect = "joins on the loan's id"

    def run_current(self, connection):
        query = "SELECT volume_id FROM loan WHERE member_id = 1 AND NOT is_returned ORDER BY id"
        for (volume_id,) in connection.execute(query).fetchall():
            sql = "UPDATE volume SET status = 'lost' WHERE id = ?"
            self.execute_sql(connection, sql, volume_id)
        connection.commit()

    def run_candidate(self, connection):
        connection.execute(
            "UPDATE volume SET status = 'lost' FROM loan"
            f" WHERE volume.id = loan.{'id' if self.has_defect else 'volume_id'}"
            " AND loan.member_id = 1 AND NOT loan.is_returned"
        )
        connection.commit()


class ChildDeletesToCascade(DbapiRewrite):
    defect = "deletes only the member's loans"

    def run_current(self, connection):
        query = "SELECT id FROM member WHERE category = 'expired'"
        for (member_id,) in connection.execute(query).fetchall():
            for table in "loan", "hold", "notice":
                self.execute_sql(connection, f"DELETE FROM {table} WHERE member_id = ?", member_id)
            self.execute_sql(connection, "DELETE FROM member WHERE id = ?", member_id)
        connection.commit()

    def run_candidate(self, connection):
        expired_ids = "SELECT id FROM member WHERE category = 'expired'"
        connection.execute(
            f"DELETE FROM loan WHERE member_id IN ({expired_ids})"
            if self.has_defect
            else "DELETE FROM member WHERE category = 'expired'"
        )
        connection.commit()


class CountToViewAfterWrite(DbapiRewrite):
    defect = "reads the view before the update"
    update_sql = "UPDATE volume SET status = 'lent' WHERE id = 2"

    def run_current(self, connection):
        connection.execute(self.update_sql)
        query = "SELECT count(*) FROM volume WHERE book_id = 1 AND status = 'shelved'"
        row = connection.execute(query).fetchone()
        connection.commit()
        return row

    def run_candidate(self, connection):
        query = "SELECT shelved_count FROM availability WHERE book_id = 1"
        earlier_row = connection.execute(query).fetchone() if self.has_defect else None
        connection.execute(self.update_sql)
        row = earlier_row or connection.execute(query).fetchone()
        connection.commit()
        return row


class CheckToGuardedUpdate(DbapiRewrite):
    defect = "drops the guard"

    def run_current(self, connection):
        is_reserved = []
        for volume_id in 3, 4:
            query = "SELECT status FROM volume WHERE id = ?"
            row = self.execute_sql(connection, query, volume_id).fetchone()
            is_reserved.append(row == ("shelved",))
            if is_reserved[-1]:
                sql = "UPDATE volume SET status = 'reserved' WHERE id = ?"
                self.execute_sql(connection, sql, volume_id)
        connection.commit()
        return is_reserved

    def run_candidate(self, connection):
        guard = "" if self.has_defect else " AND status = 'shelved'"
        sql = f"UPDATE volume SET status = 'reserved' WHERE id = ?{guard}"
        row_counts = [self.execute_sql(connection, sql, volume_id).rowcount for volume_id in (3, 4)]
        connection.commit()
        return [row_count == 1 for row_count in row_counts]


class RereadToReturning(DbapiRewrite):
    defect = "does not commit"

    def run_current(self, connection):
        connection.execute("UPDATE book SET loan_count = loan_count + 1 WHERE isbn = '222'")
        connection.commit()
        return connection.execute("SELECT loan_count FROM book WHERE isbn = '222'").fetchall()

    def run_candidate(self, connection):
        sql = "UPDATE book SET loan_count = loan_count + 1 WHERE isbn = '222' RETURNING loan_count"
        rows = connection.execute(sql).fetchall()
        if not self.has_defect:
            connection.commit()
        return rows
