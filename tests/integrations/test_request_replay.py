"""A recorded request replays to the same response, though its case holds no credential."""

import gzip
import hashlib
import secrets
import sqlite3
from base64 import b64encode, urlsafe_b64decode
from contextlib import closing

import flask
import flask_login
import jwt
import pytest
from apps.corpus_helpers import read_corpus_text
from apps.django_helpers import post_to_view
from apps.django_site import User
from django.contrib.contenttypes.models import ContentType
from django.http import HttpResponse
from itsdangerous import URLSafeTimedSerializer
from werkzeug.security import check_password_hash, generate_password_hash

from shadowflow import effects
from shadowflow.testing import load_cases, replay_cases
from shadowflow.wsgi import ShadowMiddleware

PASSWORD = "p&ss w0rd<é>"
PASSWORD_HASH = generate_password_hash(PASSWORD, "pbkdf2:sha256:1")
API_KEY = "k3y-0123456789abcdef"


@pytest.fixture
def flow(create_flow, encryption, private_key, tmp_path):
    def read_cases(**options):
        assert flow.wait(60)
        return load_cases(flow.corpus, keys=[private_key], **options)

    def replay(function, **options):
        """A request that runs into the next second is `ignored`, for a cookie's expiry."""
        comparisons = replay_cases(flow, function, read_cases(**options))
        return [item.outcome if item.diverged else "match" for item in comparisons]

    flow = create_flow(encryption=encryption, corpus=tmp_path / "corpus")
    flow.replay, flow.read_text = replay, lambda: read_corpus_text(flow.corpus, private_key)
    return flow


class Member(flask_login.UserMixin):
    id = 7


def create_app(secret_key, discount=10):
    app = flask.Flask(__name__)
    app.secret_key = secret_key
    flask_login.LoginManager(app).user_loader(lambda _: Member())
    signer = URLSafeTimedSerializer(secret_key, salt="csrf")

    @app.get("/login")
    def get_form():
        flask.session["csrf_token"] = hashlib.sha1(secrets.token_bytes()).hexdigest()
        return signer.dumps(flask.session["csrf_token"])

    @app.post("/login")
    def log_in():
        form = flask.request.get_json(silent=True) or flask.request.form
        assert signer.loads(form["csrf_token"]) == flask.session["csrf_token"]
        assert check_password_hash(PASSWORD_HASH, form["password"])
        flask_login.login_user(Member(), remember=True)
        return flask.render_template_string("{{ password }}", password=form["password"])

    @app.get("/price")
    def get_price():
        return {"cents": 100 - discount * flask_login.current_user.is_authenticated}

    return app


@pytest.mark.parametrize("encoding", ["json", "form", "multipart"])
def test_flask_login_replays_under_another_secret_key(flow, encoding):
    app = create_app("production")
    app.wsgi_app = ShadowMiddleware(flow, app.wsgi_app)
    client = app.test_client()
    token = client.get("/login", buffered=True).text
    fields = {"password": PASSWORD, "csrf_token": token}
    options = {"json": fields} if encoding == "json" else {"data": fields}
    if encoding == "multipart":
        options["content_type"] = "multipart/form-data"
    assert client.post("/login", buffered=True, **options).status_code == 200
    cookies = [client.get_cookie(name).value for name in ("session", "remember_token")]
    assert client.get("/price", buffered=True).json == {"cents": 90}
    client.delete_cookie("session")
    assert client.get("/price", buffered=True).json == {"cents": 90}

    assert flow.replay(create_app("ci")) == ["match"] * 4
    assert sorted(flow.replay(create_app("ci", discount=0))) == ["match"] * 2 + ["mismatch"] * 2
    text = flow.read_text()
    assert not [secret for secret in (*cookies, token, "w0rd") if secret in text]


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": f"Bearer {API_KEY}"}},
        {"headers": {"Authorization": f"Basic {b64encode(f'ann:{API_KEY}'.encode()).decode()}"}},
        {"headers": {"X-Api-Key": API_KEY}},
        {"headers": {"Cookie": f"theme=dark; visitor={API_KEY}"}},
        {"query_string": {"access_token": API_KEY}},
    ],
)
def test_credential_is_replaced_in_the_recording_and_in_a_compressed_body(flow, tmp_path, options):
    app, connect = flask.Flask(__name__), effects.database(sqlite3.connect)

    @app.get("/")
    def echo_key():
        request, authorization = flask.request, flask.request.authorization
        key = authorization and (authorization.token or authorization.password)
        key = key or request.headers.get("X-Api-Key") or request.cookies.get("visitor")
        connection = connect(tmp_path / "keys.db")
        [row] = connection.execute("select 'key ' || ?", [key or request.args["access_token"]])
        connection.close()
        body = f"{row[0]} {request.cookies.get('theme')}"
        return gzip.compress(body.encode(), mtime=0), {"Content-Encoding": "gzip"}

    app.wsgi_app = ShadowMiddleware(flow, app.wsgi_app)
    response = app.test_client(use_cookies=False).get("/", buffered=True, **options)
    assert API_KEY.encode() in gzip.decompress(response.data)
    assert flow.replay(app) == ["match"]
    assert API_KEY not in flow.read_text()


def test_jwt_is_verified_without_its_signature(flow):
    def create_api(key):
        app = flask.Flask(__name__)
        app.get("/")(lambda: jwt.decode(flask.request.authorization.token, key, ["HS256"]))
        return app

    app, token = create_api("production" * 4), jwt.encode({"sub": "ann"}, "production" * 4)
    app.wsgi_app = ShadowMiddleware(flow, app.wsgi_app)
    app.test_client().get("/", headers={"Authorization": f"Bearer {token}"}, buffered=True)
    assert flow.replay(create_api("ci" * 20)) == ["match"]
    signature = token.rpartition(".")[2]
    raw_signature = urlsafe_b64decode(f"{signature}=").decode("latin-1")
    assert not [
        text for text in (signature, raw_signature, "production") if text in flow.read_text()
    ]


def test_short_password_is_not_stored(flow):
    app, password_hash = flask.Flask(__name__), generate_password_hash("x~y", "pbkdf2:sha256:1")
    app.post("/")(lambda: [check_password_hash(password_hash, flask.request.form["password"])])
    app.wsgi_app = ShadowMiddleware(flow, app.wsgi_app)
    assert app.test_client().post("/", data={"password": "x~y"}, buffered=True).json == [True]
    assert flow.replay(app) == ["match"]
    assert "x~y" not in flow.read_text()


def test_flask_function_gets_its_session(flow):
    def get_price():
        return 90 if flask.session.get("is_member") else 100

    app = create_app("production")
    with app.test_request_context():
        flask.session.update(is_member=True, oauth={"access_token": API_KEY})
        flow.record_call(get_price)
    assert flow.replay(get_price, app=app) == ["match"]
    assert flow.replay(lambda: 100, app=app) == ["mismatch"]
    assert API_KEY not in flow.read_text()


def test_django_view_gets_its_session_and_user(flow, client):
    def greet_user(request):
        return HttpResponse(f"{request.user.username} {request.session['tier']}")

    session = client.session
    session["tier"] = "gold"
    session.save()
    post_to_view(client, lambda request: flow.record_call(greet_user, request))
    assert flow.wait(60)
    session.flush()
    User.objects.all().delete()
    assert flow.replay(greet_user) == ["match"]
    assert client.cookies["sessionid"].value not in flow.read_text()


def test_session_that_the_case_lacks_is_uncomparable(flow, client):
    post_to_view(client, lambda request: flow.record_call(lambda _: HttpResponse("None"), request))
    assert flow.replay(lambda request: HttpResponse(str(request.session.get("tier")))) == [
        "uncomparable"
    ]


def test_cached_content_types_need_no_rows(flow, client):
    def get_ids():
        manager = ContentType.objects
        user_type = manager.get_by_natural_key("auth", "user")
        return manager.get_for_model(User).id, manager.get_for_id(user_type.id).id

    ContentType.objects.clear_cache()
    ContentType.objects.get_for_model(User)
    flow.record_call(get_ids)
    assert flow.wait(60)
    ContentType.objects.clear_cache()
    assert flow.replay(get_ids) == ["match"]


def test_changed_writes_are_judged_without_a_catalog(flow, tmp_path):
    def run_statements(*statements):
        with closing(connect(tmp_path / "shop.db", autocommit=True)) as connection:
            return [row for text in statements for row in connection.execute(text).fetchall()]

    connect = effects.database(sqlite3.connect)
    run_statements("create table sales (total)", "create view report as select * from sales")
    write, read = "insert into sales values (5)", "select * from report"
    flow.record_call(lambda: run_statements(write, read))
    assert flow.replay(lambda: run_statements(write, read)) == ["match"]
    assert flow.replay(lambda: run_statements(read)) == ["mismatch"]
    assert flow.replay(lambda: run_statements(read, write)) == ["uncomparable"]


def test_middleware_without_a_candidate_needs_a_corpus(create_flow):
    with pytest.raises(ValueError, match="a flow that has a corpus"):
        ShadowMiddleware(create_flow(), create_app("production"))
