"""Helpers for the tests that use the Flask site."""

from apps.flask_site import Order, create_app, db
from databases import run_query
from sqlalchemy import func, select


class FlaskSite:
    def __init__(self, url):
        self.url = url
        pool_options = {} if url == "sqlite://" else {"pool_size": 2, "max_overflow": 0}
        self.app = create_app(url, **pool_options)
        self.app.testing = True
        self.app.add_url_rule("/<int:n>", "view", lambda n: self._view() or "", methods=["POST"])
        self.client = self.app.test_client()
        with self.app.app_context():
            self.engine = db.engine

    def post_to_view(self, view, path="/7", **options):
        self._view = view
        return self.client.post(path, **options)

    def get_totals(self):
        return [
            total for (total,) in run_query(self.url, "select total from flask_order order by id")
        ]


def count_orders():
    return db.session.scalar(select(func.count(Order.id)))


def write_order():
    db.session.add(Order(total=666))
    db.session.commit()
