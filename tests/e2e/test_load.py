"""Under gunicorn with threads, on PostgreSQL, with a live pool of four connections."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from databases import count_other_connections, run_query
from servers import Server
from support import wait_until


@pytest.mark.parametrize(("app", "table"), [("flask", "flask_order"), ("django", "django_sale")])
def test_live_requests_succeed_and_commit_under_load(postgresql_url, app, table):
    def send_requests(kinds):
        with ThreadPoolExecutor(4) as clients:
            responses = Counter(clients.map(lambda kind: server.request(f"/{kind}", "{}"), kinds))
        assert responses == {(200, "7"): len(kinds)}

    def count_finished_shadows():
        drop_count = sum(line["dropped"] for line in server.get_events("dropped"))
        return drop_count + len(server.get_events("comparison"))

    def count_outcomes(flow):
        return Counter(
            event["outcome"]
            for event in server.get_events("comparison")
            if event["instance"] == flow
        )

    command = "gunicorn -k gthread --threads 4"
    with Server(
        command, f"load_test_site:create_{app}_app()", DATABASE_URL=postgresql_url
    ) as server:
        send_requests(["same"] * 600)
        wait_until(lambda: count_finished_shadows() == 600)
        assert [
            str(event) for event in server.get_events("comparison") if event["outcome"] != "match"
        ] == []
        wait_until(lambda: count_other_connections(postgresql_url) <= 4)

        send_requests(["hang", "write", "rollback"] * 50)
        wait_until(lambda: count_finished_shadows() == 750)
        assert count_outcomes("hang")["timeout"]
        assert count_outcomes("write")["mismatch"]
        # One more connection stays idle, for the next snapshot.
        wait_until(lambda: count_other_connections(postgresql_url) <= 5)
    assert run_query(postgresql_url, f"select count(*) from {table} where total = 7") == [(750,)]
