"""Flask and Django views that write an order and shadow a read of it."""

import os
import time

import shadowflow

shadowflow.configure(cpu_budget=None, db_connections=20, exit_drain=0)
URL = os.environ["DATABASE_URL"]
flows = {
    kind: shadowflow.ShadowFlow(kind, 100, timeout=60) for kind in ("same", "write", "rollback")
}
flows["hang"] = shadowflow.ShadowFlow("hang", 100, timeout=2)


def compare_read(kind, row_id, read, write, rollback):
    candidates = {
        "same": read,
        "hang": lambda row_id: time.sleep(1000 * bool(read(row_id))),
        "write": lambda _: write(),
        "rollback": lambda _: rollback(),
    }
    return str(flows[kind].compare(read, candidates[kind], row_id))


def create_flask_app():
    from flask_site import Order, create_app, db

    app = create_app(URL, pool_size=4, max_overflow=0, pool_timeout=20)

    @app.post("/<kind>")
    def view(kind):
        db.session.add(order := Order(total=7))
        db.session.flush()
        body = compare_read(
            kind,
            order.id,
            lambda row_id: db.session.get(Order, row_id).total,
            lambda: (Order.query.delete(), db.session.commit()),
            db.session.rollback,
        )
        db.session.commit()
        return body

    return app


def create_django_app():
    from django.core.wsgi import get_wsgi_application
    from django.db import connection
    from django.http import HttpResponse
    from django_site import Sale, use_database, views

    def view(request):
        row_id = Sale.objects.create(total=7).pk
        read = lambda row_id: Sale.objects.get(pk=row_id).total  # noqa: E731
        delete_sales = Sale.objects.all().delete
        return HttpResponse(
            compare_read(
                request.path[1:], row_id, read, delete_sales, lambda: connection.rollback()
            )
        )

    use_database(URL, atomic=True, pool=True)
    connection.close()
    views.update(dict.fromkeys(flows, view))
    return get_wsgi_application()
