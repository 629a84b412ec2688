"""HTTP errors, routes and signed cookies: in a view, and behind `ShadowMiddleware`."""

import asyncio
import sys
from types import ModuleType

import flask
import pytest
from apps.django_helpers import get_totals, post_to_view
from apps.django_site import Sale, close_database, use_database, views
from django.conf import settings
from django.conf.urls.i18n import i18n_patterns
from django.contrib import messages
from django.core import exceptions
from django.core.handlers.wsgi import WSGIHandler
from django.db import transaction
from django.http import Http404, HttpResponse
from django.http.multipartparser import MultiPartParserError
from django.test import AsyncClient, override_settings
from django.test import Client as DjangoClient
from django.urls import include, path, re_path
from rest_framework.exceptions import NotFound, ValidationError
from rest_framework.views import APIView
from support import create_failing_function
from werkzeug.exceptions import Forbidden
from werkzeug.test import Client

from shadowflow import NoopEncryptionService, in_shadow
from shadowflow._experiment.case_files import LoggedCase
from shadowflow._logs.events import FlowLogger
from shadowflow.testing import run_suite
from shadowflow.wsgi import ShadowMiddleware

HTTP_ERRORS = [
    *(Http404, exceptions.PermissionDenied, exceptions.BadRequest, exceptions.DisallowedHost),
    *(MultiPartParserError, NotFound, Forbidden),
]


@pytest.fixture
def results(monkeypatch):
    """The `Result` of each comparison, which has the unmasked route and URL."""
    logged_results, log_result = [], FlowLogger.log_result

    def store_result(logger, result, *args):
        logged_results.append(result)
        log_result(logger, result, *args)

    monkeypatch.setattr(FlowLogger, "log_result", store_result)
    return logged_results


def raise_error(error_type, *args):
    raise error_type(*args)


def send_request(flow, current_app, candidate_app, url="/", **options):
    client = Client(ShadowMiddleware(flow, current_app, candidate_app), use_cookies=False)
    response = client.open(url, buffered=True, **options)
    assert flow.wait()
    return response


def create_flask_app(view, **config):
    app = flask.Flask(__name__)
    app.config.update({"SECRET_KEY": "test", **config})
    app.get("/")(view)
    return app


# HTTP errors


@pytest.mark.parametrize("serve", [0, 100])
@pytest.mark.parametrize("error_type", HTTP_ERRORS)
def test_http_error_is_a_result(create_flow, error_type, serve):
    def deny():
        raise error_type

    flow, raised_errors = create_flow(serve=serve), []
    for functions in (deny, deny), (deny, str), (str, deny):
        try:
            flow.compare(*functions)
        except error_type as error:
            raised_errors.append(error)
        assert flow.wait()
    assert (flow.outcomes, len(raised_errors)) == (["match", "mismatch", "mismatch"], 2)


def test_failure_in_place_of_an_http_error_is_an_error(create_flow):
    flow = create_flow()
    with pytest.raises(Http404):
        flow.compare(create_failing_function(Http404()), lambda: 1 / 0)
    assert (flow.line["outcome"], flow.line["error_type"]) == ("error", "ZeroDivisionError")


@pytest.mark.parametrize(("field", "outcome"), [("name", "match"), ("email", "mismatch")])
def test_details_of_an_http_error_are_compared(create_flow, field, outcome):
    flow = create_flow()
    with pytest.raises(ValidationError):
        flow.compare(
            lambda: raise_error(ValidationError, {"name": ["required"]}),
            lambda: raise_error(ValidationError, {field: ["required"]}),
        )
    assert flow.outcomes == [outcome]


def test_http_error_is_compared_for_a_stored_case(create_flow):
    candidates = (lambda: flask.abort(403)), (lambda: flask.abort(403, "Expired")), str
    outcomes = [
        run_suite(create_flow(), lambda: raise_error(Forbidden), candidate, [LoggedCase()])[
            0
        ].outcome
        for candidate in candidates
    ]
    assert outcomes == ["match", "mismatch", "mismatch"]


@pytest.mark.parametrize("is_drf", [False, True])
def test_http_error_is_compared_after_its_rollback(create_flow, database_url, is_drf):
    def deny(*_args):
        Sale.objects.create(total=20)
        transaction.on_commit(lambda: Sale.objects.create(total=30))
        raise Http404

    if is_drf:
        deny = type("View", (APIView,), {"post": deny}).as_view()
    use_database(database_url, atomic=True)
    flow = create_flow()
    try:
        for candidate in deny, lambda request: HttpResponse():
            assert post_to_view(DjangoClient(), flow.shadow(candidate)(deny)).status_code == 404
            assert flow.wait()
        assert (flow.outcomes, get_totals()) == (["match", "mismatch"], [10])
    finally:
        close_database()


# Server errors behind the middleware


def create_failing_view(current_error, candidate_error, create_response):
    def view(*_args):
        if error_type := candidate_error if in_shadow() else current_error:
            raise error_type("card 4111")
        return create_response("ok")

    return view


SERVER_ERRORS = pytest.mark.parametrize(
    ("current_error", "candidate_error", "outcome", "error_type"),
    [
        (None, ValueError, "error", "ValueError"),
        (ValueError, ValueError, "match", None),
        (ValueError, KeyError, "mismatch", "KeyError"),
        (ValueError, None, "mismatch", "ValueError"),
    ],
)


def assert_server_error(flow, outcome, error_type):
    assert (flow.line["outcome"], flow.line.get("error_type")) == (outcome, error_type)
    assert not error_type or "test_web_requests.py" in flow.line["error_location"]
    assert "4111" not in str(flow.lines)


@SERVER_ERRORS
@pytest.mark.parametrize("debug", [False, True])
def test_django_server_error(
    create_flow, client, debug, current_error, candidate_error, outcome, error_type
):
    flow, views["fail"] = (
        create_flow(),
        create_failing_view(current_error, candidate_error, HttpResponse),
    )
    with override_settings(DEBUG=debug):
        response = send_request(flow, WSGIHandler(), WSGIHandler(), "/fail")
    assert response.status_code == (500 if current_error else 200)
    assert_server_error(flow, outcome, error_type)


@SERVER_ERRORS
@pytest.mark.parametrize("handled", [None, 500, Exception])
def test_flask_server_error(
    create_flow, handled, current_error, candidate_error, outcome, error_type
):
    flow, app = (
        create_flow(),
        create_flask_app(create_failing_view(current_error, candidate_error, str)),
    )
    if handled:
        app.register_error_handler(handled, lambda error: ("Sorry", 500))
    assert send_request(flow, app, app).status_code == (500 if current_error else 200)
    assert_server_error(flow, outcome, error_type)


def test_server_error_of_a_serving_candidate_is_an_error(create_flow):
    flow, failing_app = create_flow(serve=100), create_flask_app(lambda: 1 / 0)
    assert send_request(flow, create_flask_app(lambda: "ok"), failing_app).status_code == 500
    assert_server_error(flow, "error", "ZeroDivisionError")


def test_exception_that_becomes_a_client_error_is_compared_as_a_response(create_flow):
    flow, app = create_flow(), create_flask_app(lambda: {}["sku"])
    app.register_error_handler(KeyError, lambda error: ("No such SKU", 404))
    send_request(flow, create_flask_app(lambda: ("No such SKU", 404)), app)
    assert flow.outcomes == ["match"]


# Routes


@pytest.fixture
def django_routes(client, monkeypatch):
    def view(request, **_kwargs):
        return views["routed"](request)

    urlconf = ModuleType("routed_urls")
    urlconf.urlpatterns = [
        path(
            "shop/", include([path("orders/<int:pk>/", view), re_path(r"^(?P<user>[^/]+)/$", view)])
        ),
        *i18n_patterns(path("reset/<token>/", view)),
    ]
    monkeypatch.setitem(sys.modules, "routed_urls", urlconf)
    middleware = ["django.middleware.locale.LocaleMiddleware", f"{__name__}.create_middleware"]
    views.update(routed=lambda request: HttpResponse(), middleware=lambda: None)
    with override_settings(ROOT_URLCONF="routed_urls", MIDDLEWARE=middleware):
        yield
    sys.modules["django.utils.translation"].deactivate()


def create_middleware(get_response):
    return lambda request: views["middleware"]() or get_response(request)


@pytest.mark.parametrize("caller", ["view", "function", "async", "middleware", "application"])
@pytest.mark.parametrize(
    ("url", "route", "redacted_url"),
    [
        (
            "/shop/orders/7/?api_key=k&q=1",
            "/shop/orders/<int:pk>/",
            "/shop/orders/7/?api_key=masked&q=1",
        ),
        ("/shop/a%20b/", "/shop/(?P<user>[^/]+)/", "/shop/a%20b/"),
        ("/de/reset/x9y8/", "/de/reset/<token>/", "/de/reset/masked/"),
    ],
)
def test_django_route(create_flow, django_routes, results, caller, url, route, redacted_url):
    flow = create_flow()
    if caller == "view":
        views["routed"] = flow.shadow(views["routed"])(views["routed"])
    elif caller == "middleware":
        views["middleware"] = lambda: flow.compare(int, int)
    elif caller != "application":
        views["routed"] = lambda request: HttpResponse(flow.compare(int, float))
    if caller == "application":
        send_request(flow, WSGIHandler(), WSGIHandler(), url)
    elif caller == "async":
        asyncio.run(AsyncClient().get(url))
    else:
        DjangoClient().get(url)
    flow.wait()
    flow.compare(int, int)
    assert flow.wait()
    assert [result.route for result in results] == [f"GET {route}", None]
    assert results[0].url.endswith(redacted_url)


@pytest.mark.parametrize("is_application", [False, True])
def test_flask_route(create_flow, results, is_application):
    def get_order(number):
        return "" if is_application else flow.compare(str, flow.hang)

    flow = create_flow(timeout=10 if is_application else 0.05)
    app, blueprint = flask.Flask(__name__), flask.Blueprint("shop", __name__)
    blueprint.post("/orders/<int:number>")(get_order)
    app.register_blueprint(blueprint, url_prefix="/shop")
    application = ShadowMiddleware(flow, app, app) if is_application else app
    Client(application).post("/shop/orders/7?password=p", buffered=True)
    assert flow.outcomes == ["match" if is_application else "timeout"]
    assert results[0].route == "POST /shop/orders/<int:number>"
    assert results[0].url == "http://localhost/shop/orders/7?password=masked"


def test_route_is_set_when_the_arguments_cannot_be_copied(create_flow, results):
    flow = create_flow()
    create_flask_app(lambda: str(flow.compare(len, len, [object()] * 2_000_000))).test_client().get(
        "/"
    )
    assert (flow.outcomes, results[0].route) == (["uncomparable"], "GET /")


def respond_without_framework(environ, start_response):
    start_response("200 OK", [])
    return []


@pytest.mark.parametrize(("method", "logged_method"), [("PUT", "PUT"), ("ADA", "OTHER")])
def test_unmatched_request_has_no_part_of_its_path_in_the_route(
    create_flow, django_routes, results, method, logged_method
):
    flow, get_only_app = create_flow(), flask.Flask(__name__)
    get_only_app.get("/<name>")(str)
    apps = WSGIHandler(), flask.Flask(__name__), get_only_app, respond_without_framework
    for app in apps:
        send_request(flow, app, app, "/ada@example.test", method=method)
    assert flow.outcomes == ["match"] * len(apps)
    assert {(result.route, result.url) for result in results} == {
        (f"{logged_method} (no route)", "http://localhost/ada@example.test")
    }


# Signed cookies


def create_session_app(quantity, **config):
    def update_cart():
        flask.session.permanent = True
        flask.session["cart"] = {"tea": quantity}
        return ""

    return create_flask_app(update_cart, **config)


@pytest.mark.parametrize(
    ("quantity", "config", "paths"),
    [
        (1, {}, ()),
        (2, {}, ("@.session.cart.tea",)),
        (1, {"SECRET_KEY": "other"}, ("$.cookies.session.value",)),
        (1, {"PERMANENT_SESSION_LIFETIME": 60}, ("$.cookies.session.expires",)),
    ],
)
def test_flask_session_cookie_is_compared_as_data(create_flow, quantity, config, paths):
    flow, app = (
        create_flow(encryption=NoopEncryptionService(), plaintext_paths=True),
        create_session_app(1),
    )
    response = send_request(flow, app, create_session_app(quantity, **config))
    cookie = response.headers["Set-Cookie"].partition(";")[0].partition("=")[2]
    assert app.session_interface.get_signing_serializer(app).loads(cookie)["cart"] == {"tea": 1}
    assert flow.comparisons[0].paths == paths


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("backend", ["signed_cookies", "cache", "db"])
@pytest.mark.parametrize(
    ("text", "paths"), [("tea", ()), ("jam", ("@.session._messages[0].message", "@.session.cart"))]
)
def test_django_cookies_are_compared_as_data(create_flow, client, backend, text, paths, is_lazy):
    def update_cart(request):
        request.session["cart"] = value = text if in_shadow() else "tea"
        messages.info(request, value)
        return HttpResponse()

    def call_lazily(environ, start_response):
        yield from handler(environ, start_response)

    flow, views["cart"] = create_flow(), update_cart
    with override_settings(SESSION_ENGINE=f"django.contrib.sessions.backends.{backend}"):
        handler = WSGIHandler()
        app = call_lazily if is_lazy else handler
        cookies = send_request(flow, app, app, "/cart").headers.getlist("Set-Cookie")
    assert {cookie.partition("=")[0].strip() for cookie in cookies} == {
        "messages",
        settings.SESSION_COOKIE_NAME,
    }
    assert (flow.outcomes, flow.comparisons[0].paths) == (["mismatch" if paths else "match"], paths)
