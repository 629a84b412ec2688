"""Verdicts on seeded random SQL programs, checked against running each program alone.

A program is a list of steps. A step is a SQL string, "commit", "rollback", or one of:

- `("load", query)` stores the first value of `query`, which later statements bind to `?`.
- `("count", sql)` adds the row count of `sql` to the result.
- `("branch", query, steps, other_steps)` runs `steps` if `query` has a row, else `other_steps`.
- `("try", steps, other_steps)` runs `steps` in a savepoint, and `other_steps` if they fail.
- `("undo", steps)` runs `steps` in a savepoint, and rolls back to it.
"""

import re
import sqlite3
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial
from pprint import pformat
from random import Random

import django.db
import psycopg
import pytest
import sqlalchemy
from apps.django_site import close_database, use_database

from shadowflow import effects

PAIR_COUNT = 16  # Raise it for a longer search; each pair has its own seed.
PAIR_KINDS = "identical", *["rewrite", "reordering", "mutation"] * 3
INTEGRITY_ERRORS = sqlite3.IntegrityError, psycopg.IntegrityError, django.db.IntegrityError
SCHEMA = """
    create table team (
        id integer primary key,
        name varchar(20) not null unique,
        budget integer not null default 10 check (budget >= 0)
    );
    create table player (
        id integer primary key,
        team_id integer not null references team on delete cascade,
        score integer not null default 1 check (score < 12),
        shirt integer unique
    );
    create table award (id {serial} primary key, kind text not null default 'cup', amount integer);
    create view standing as select team_id, sum(score) as total from player group by team_id;
"""
RESET = """
    begin; delete from player; delete from team; delete from award;
    insert into team values (1, 't1', 8), (2, 't2', 3), (3, 't3', 0);
    insert into player values
        (1, 1, 2, 1), (2, 1, 5, null), (3, 2, 9, 3), (4, 2, 5, 4), (5, 3, 0, null);
    insert into award (amount) values (4);
    commit;
"""
# `award.id` is omitted, because a rolled back insert consumes a sequence value.
ROW_QUERIES = "select * from team", "select * from player", "select kind, amount from award"
AUDIT = "insert into award (kind, amount) values ('audit', new.score)"
TRIGGERS = {
    "sqlite": f"create trigger audit after update on player begin {AUDIT}; end",
    "postgresql": f"""
        create function audit_player() returns trigger language plpgsql
            as 'begin {AUDIT.replace("'", "''")}; return null; end';
        create trigger audit after update on player for each row execute function audit_player()
    """,
}
OTHER_WRITES = [
    "update player set score = score + 1",
    "update team set budget = budget + 2",
    "update player set team_id = 3 where id in (1, 3)",
    "insert into player values (6, 1, 7, 6), (7, 2, 3, 7)",
    "delete from team where id = 2",
]
TEXT_MUTATIONS = [
    (r"\d+", lambda match: str(int(match[0]) + 1)),
    (r"\d+", lambda match: str(abs(int(match[0]) - 1))),
    (r" \+ ", lambda _: " - "),
    (r" >= ", lambda _: " > "),
    (r"\bmax\(", lambda _: "min("),
    (r"\bsum\(", lambda _: "count("),
    (r"^commit$", lambda _: "rollback"),
    (r"^rollback$", lambda _: "commit"),
]


def generate_read(random, team_id):
    """Return the steps of two equivalent reads."""
    score = random.randint(0, 9)
    players = f"from player where team_id = {team_id}"
    queries = [
        (
            f"select sum(score) {players} group by team_id",
            f"select total from standing where team_id = {team_id}",
        ),
        (
            f"select id, score, shirt {players} order by id",
            "select p.id, score, shirt from player p join team t on t.id = p.team_id"
            f" where t.id = {team_id} order by p.id",
        ),
        (
            f"select count(*) from player where score >= {score}",
            f"select count(id) from player where not score < {score}",
        ),
        (
            "select (select sum(budget) from team), sum(score), (select sum(amount) from award)"
            " from player",
            "select sum(budget), (select sum(score) from player), (select sum(amount) from award)"
            " from team",
        ),
        (
            "select t.id, name, budget, total from team t left join standing on team_id = t.id"
            " order by t.id",
            "select id, name, budget, (select sum(score) from player where team_id = team.id)"
            " from team order by id",
        ),
    ]
    return random.sample([[query] for query in random.choice(queries)], 2)


def generate_write(random, team_id):
    """Return the steps of two writes that are equivalent without triggers. They may fail."""
    team_id = random.choice([team_id] * 5 + [4])  # There is no team 4.
    player_id, amount = 2 * team_id - random.randint(0, 1), random.randint(1, 6)
    team, player, members = f"id = {team_id}", f"id = {player_id}", f"team_id = {team_id}"
    insert_team = f"insert into team (id, name) values ({team_id}, 'n{amount}')"
    insert_player = f"insert into player (id, team_id) values ({player_id + 3}, {team_id})"
    spend = f"update team set budget = budget - {amount} where {team}"
    writes = [
        (  # read-modify-write, and an expression
            [
                ("load", f"select score from player where {player}"),
                f"update player set score = ? + {amount} where {player}",
            ],
            [f"update player set score = score + {amount} where {player}"],
        ),
        (  # a skipped no-op
            [f"update player set score = 5 where {members}"],
            [f"update player set score = 5 where {members} and score <> 5"],
        ),
        (  # one column at a time, and both at once
            [
                f"update player set score = {amount} where {player}",
                f"update player set shirt = {amount} where {player}",
            ],
            [f"update player set shirt = {amount}, score = {amount} where {player}"],
        ),
        (  # a subquery, and a join
            [
                "update player set score = score + 1"
                f" where team_id in (select id from team where budget >= {amount})"
            ],
            [
                "update player set score = score + 1"
                f" from team where team.id = team_id and budget >= {amount}"
            ],
        ),
        (  # explicit defaults
            [insert_player],
            [f"insert into player values ({player_id + 3}, {team_id}, 1, null)"],
        ),
        (  # the next key
            [
                ("load", "select coalesce(max(id), 0) from player"),
                f"insert into player (id, team_id) values (? + 1, {team_id})",
            ],
            [
                "insert into player (id, team_id)"
                f" select coalesce(max(id), 0) + 1, {team_id} from player"
            ],
        ),
        (  # an aggregate in a write, which violates `not null` for an empty team
            [
                ("load", f"select sum(score) from player where {members}"),
                f"update team set budget = ? where {team}",
            ],
            [f"update team set budget = (select total from standing where {members}) where {team}"],
        ),
        (  # a generated key
            [
                ("load", f"select max(score) from player where {members}"),
                "insert into award (amount) values (?)",
            ],
            [
                "insert into award (kind, amount)"
                f" select 'cup', max(score) from player where {members}"
            ],
        ),
        (  # an upsert
            [("branch", f"select id from team where {team}", [spend], [insert_team])],
            [f"{insert_team} on conflict (id) do update set budget = team.budget - {amount}"],
        ),
        (  # a caught unique violation
            [("try", [insert_team], [])],
            [f"{insert_team} on conflict do nothing"],
        ),
        (  # a caught check violation
            [("try", [spend], [])],
            [f"{spend} and budget >= {amount}"],
        ),
        (  # a cascade
            [f"delete from player where {members}", f"delete from team where {team}"],
            [f"delete from team where {team}"],
        ),
        (  # a row count
            [("count", f"delete from player where {members} and score >= {amount}")],
            [("count", f"delete from player where {members} and not score < {amount}")],
        ),
        (  # `returning`
            [spend, f"select budget from team where {team}"],
            [f"{spend} returning budget"],
        ),
    ]
    return random.sample(random.choice(writes), 2)


def generate_programs(random, *, is_reordered, owns_transaction):
    """Return a program, and a rewrite of its reads, its writes or both.

    With `is_reordered`, the rewrite has the same writes, and the operations of each block reversed.
    """
    program, rewrite, team_id = [], [], random.randint(1, 3)
    read, write = generate_read, generate_write
    rewritten = [read] if is_reordered else random.choice([[read], [write], [read, write]])
    block_shapes = [write], [write, read], [read, write], [write, write, read]
    for _ in range(random.choice([1, 1, 2, 3])):
        steps, rewritten_steps = [], []
        for generate in random.choice(block_shapes):
            original, equivalent = generate(random, team_id)
            steps += original
            index = 0 if is_reordered else len(rewritten_steps)
            rewritten_steps[index:index] = equivalent if generate in rewritten else original
        wrapper = random.choices(["none", "try", "undo"], [6, 3, 1])[0]
        ending = random.choices([[], ["commit"], ["rollback"]], [6, 3, 1])[0]
        for target, block in (program, steps), (rewrite, rewritten_steps):
            match wrapper:
                case "try":
                    block = [("try", block, ["select 'failed'"])]
                case "undo":
                    block = [("undo", block)]
            target += block + ending * owns_transaction
    return program + ["commit"] * owns_transaction, rewrite + ["commit"] * owns_transaction


def mutate_node(random, node):
    """Return `node`, a program or part of one, with a step dropped, moved or edited."""
    if isinstance(node, str):
        edits = [
            node[: match.start()] + replace(match) + node[match.end() :]
            for pattern, replace in TEXT_MUTATIONS
            for match in re.finditer(pattern, node)
        ]
        return random.choice(edits or [node])
    if not node:
        return node
    children, is_step = list(node), isinstance(node, tuple)
    index = random.randrange(is_step, len(children))
    match "edit" if is_step else random.choice(["edit", "drop", "move", "move"]):
        case "edit":
            children[index] = mutate_node(random, children[index])
        case "drop":
            del children[index]
        case "move":
            children.insert(random.randrange(len(children)), children.pop(index))
    return type(node)(children)


def generate_pair(oracle, seed, index, *, owns_transaction=True):
    """Return one of `PAIR_KINDS`, a program that raises no error, and a candidate of that kind."""
    random, kind = Random(f"{seed} {index}"), PAIR_KINDS[index % len(PAIR_KINDS)]
    while True:
        current, rewrite = generate_programs(
            random, is_reordered=kind == "reordering", owns_transaction=owns_transaction
        )
        expected = oracle.run_alone(current)
        if rewrite != current and isinstance(expected[0], list):  # An error is not compared.
            break
    if kind != "mutation":
        return kind, current, current if kind == "identical" else rewrite
    for _ in range(3):  # Many mutations have no effect, so prefer one that has.
        mutation = mutate_node(random, random.choice([current, rewrite, rewrite]))
        if oracle.run_alone(mutation) != expected:
            break
    return kind, current, mutation


def run_program(program, placeholder, connection=None):
    """Run `program` on `connection`, by default Django's. A callable step is called."""
    connection = connection or django.db.connection
    results, loaded_value = [], 0

    def execute_sql(sql):
        """Return the rows, or None for a statement without a result set, and the row count."""
        with closing(connection.cursor()) as cursor:
            cursor.execute(sql.replace("?", placeholder), [loaded_value] * sql.count("?"))
            return cursor.fetchall() if cursor.description else None, cursor.rowcount

    def run_savepoint(steps, *, is_undone):
        execute_sql("savepoint block")
        try:
            run_steps(steps)
        except INTEGRITY_ERRORS:
            is_undone = True
            raise
        finally:
            if is_undone:
                execute_sql("rollback to savepoint block")
            execute_sql("release savepoint block")

    def run_steps(steps):
        nonlocal loaded_value
        for step in steps:
            match step:
                case "commit" | "rollback":
                    getattr(connection, step)()
                case str():
                    if (rows := execute_sql(step)[0]) is not None:
                        results.append(rows)
                case "load", query:
                    rows = execute_sql(query)[0]
                    loaded_value = rows[0][0] if rows else None
                case "count", sql:
                    results.append(execute_sql(sql)[1])
                case "branch", query, block, other_block:
                    run_steps(block if execute_sql(query)[0] else other_block)
                case "try", block, other_block:
                    try:
                        run_savepoint(block, is_undone=False)
                    except INTEGRITY_ERRORS:
                        run_steps(other_block)
                case "undo", block:
                    run_savepoint(block, is_undone=True)
                case _:
                    step()

    run_steps(program)
    return results


def connect_sqlite(path):
    connection = sqlite3.connect(path)
    connection.execute("pragma foreign_keys = on")
    connection.execute("pragma synchronous = off")
    return connection


class Oracle:
    """Runs programs on the seed rows, alone or in a flow. `run_script` is never recorded."""

    def __init__(self, url, create_flow):
        self.url, self._create_flow, self._shared_flow = url, create_flow, create_flow()
        self.counts, self.false_matches = Counter(), []
        parts = sqlalchemy.make_url(url)
        self.dialect = parts.get_backend_name()
        if self.dialect == "sqlite":
            connect, self.placeholder = partial(connect_sqlite, parts.database), "?"
            self._admin_connection = connect()
            self.run_script = self._admin_connection.executescript
            self.run_script("pragma journal_mode = wal;" + SCHEMA.format(serial="integer"))
        else:
            address = str(parts.set(drivername="postgresql"))
            connect, self.placeholder = partial(psycopg.connect, address), "%s"
            self._admin_connection = connect(autocommit=True)
            self.run_script = self._admin_connection.execute
            self.run_script(SCHEMA.format(serial="serial"))
        self.connection = effects.database(connect)()
        self.open_caller = self.open_connection

    def close(self):
        self.connection.close()
        if self.dialect == "postgresql":
            self.run_script("drop table team, player, award cascade")
            self.run_script("drop function if exists audit_player")
        self._admin_connection.close()

    @contextmanager
    def open_connection(self):
        """Yield a program's arguments. Roll back whatever it has not committed."""
        try:
            yield [self.connection]
        finally:
            self.connection.rollback()

    def observe_call(self, function, flow=None):
        """Return the result or the error's class, and the rows once `flow` is idle."""
        self.run_script(RESET)
        try:
            with self.open_caller() as arguments:
                result = function(*arguments)
        except INTEGRITY_ERRORS as error:
            result = type(error)
        assert flow is None or flow.wait(30)
        tables = [self._admin_connection.execute(query).fetchall() for query in ROW_QUERIES]
        return result, [sorted(rows, key=repr) for rows in tables]

    def create_function(self, program):
        return partial(run_program, program, self.placeholder)

    def run_alone(self, program):
        return self.observe_call(self.create_function(program))

    def judge_pair(self, kind, current, candidate, *, is_equivalent=None):
        """Count the pair's verdict, and assert that no call affects the caller.

        A flow pins snapshots only after a call has needed one. So the pair runs in a new flow,
        which has none, and in the flow that all pairs share.
        """
        description = pformat((kind, current, candidate), width=120)
        expected, is_match = self.run_alone(current), False
        if is_equivalent is None:
            is_equivalent = self.run_alone(candidate) == expected
        for flow in self._create_flow(), self._shared_flow:
            flow.comparisons.clear()
            compare = partial(flow.compare, *map(self.create_function, (current, candidate)))
            assert self.observe_call(compare, flow) == expected, description
            is_match |= any(comparison.outcome == "match" for comparison in flow.comparisons)
        self.counts[kind, is_equivalent, is_match] += 1
        if is_match and not is_equivalent:
            self.false_matches.append(description)
        elif is_equivalent and not is_match:
            print(description, flow.comparisons)  # shown if the test fails

    def get_match_rate(self, kind):
        """Return the share of the equivalent pairs of `kind` that matched."""
        match_count = self.counts[kind, True, True]
        return match_count / (match_count + self.counts[kind, True, False])

    def assert_matches_are_true(self):
        assert not self.false_matches, "\n\n".join(self.false_matches)
        assert self.counts["mutation", False, False] > 0
        assert self.get_match_rate("identical") > 0


@pytest.fixture(params=["sqlite", "postgresql"])
def oracle(request, tmp_path, create_flow):
    url = f"sqlite:///{tmp_path}/league.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgresql_url")
    with closing(Oracle(url, create_flow)) as oracle:
        yield oracle


def test_match_implies_equal_results_and_rows(oracle):
    for index in range(3 * PAIR_COUNT):
        oracle.judge_pair(*generate_pair(oracle, "plain", index))
    oracle.assert_matches_are_true()
    assert oracle.get_match_rate("rewrite") >= 0.7


def test_match_is_true_with_a_trigger(oracle):
    oracle.run_script(TRIGGERS[oracle.dialect])
    for index in range(PAIR_COUNT):
        oracle.judge_pair(*generate_pair(oracle, "trigger", index))
    oracle.assert_matches_are_true()


def test_match_is_true_before_or_after_a_concurrent_write(oracle):
    random = Random("concurrent")
    for index in range(PAIR_COUNT):
        kind, current, candidate = generate_pair(oracle, "concurrent", index)
        write = partial(oracle.run_script, f"begin; {random.choice(OTHER_WRITES)}; commit")
        first_read, _ = generate_read(random, 1)
        current, candidate = first_read + current, first_read + candidate
        is_equivalent = any(
            oracle.run_alone(prefix + current) == oracle.run_alone(prefix + candidate)
            for prefix in ([], [write])
        )
        # The write follows the leading reads of `current`, which hold no lock that it needs.
        is_read = [step[0] == "load" or str(step).startswith("select") for step in current]
        current.insert(is_read.index(False), write)
        oracle.judge_pair(kind, current, candidate, is_equivalent=is_equivalent)
    oracle.assert_matches_are_true()


def judge_pairs_in_transaction(oracle, seed, open_transaction):
    """Call each pair inside `open_transaction(sql)`, which has executed a write."""
    for index in range(PAIR_COUNT):
        oracle.open_caller = partial(open_transaction, OTHER_WRITES[index % len(OTHER_WRITES)])
        oracle.judge_pair(*generate_pair(oracle, seed, index, owns_transaction=False))


def test_match_is_true_after_an_uncommitted_write_of_the_caller(oracle):
    @contextmanager
    def open_transaction(sql):
        with oracle.open_connection() as arguments:
            oracle.connection.execute(sql)
            yield arguments
            oracle.connection.commit()

    judge_pairs_in_transaction(oracle, "uncommitted", open_transaction)
    oracle.assert_matches_are_true()


def test_match_is_true_after_an_earlier_write_in_atomic(oracle, request):
    @contextmanager
    def open_atomic(sql):
        with django.db.transaction.atomic():
            run_program([sql], "%s")
            yield []

    use_database(oracle.url)
    request.addfinalizer(close_database)
    oracle.placeholder = "%s"
    judge_pairs_in_transaction(oracle, "atomic", open_atomic)
    oracle.assert_matches_are_true()
