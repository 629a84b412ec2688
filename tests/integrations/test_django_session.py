"""Django's sessions and messages are compared as writes, and a shadow never saves one."""

import pytest
from apps.django_helpers import post_to_view
from apps.django_site import User
from django.contrib import auth, messages
from django.contrib.sessions.backends.cache import SessionStore
from django.http import HttpResponse
from django.shortcuts import render
from django.template.response import TemplateResponse
from django.test import Client, override_settings

from shadowflow.integrations.web.call_state import CallState


@pytest.fixture(params=["cache", "db", "cached_db", "file", "signed_cookies"])
def session_client(request, client, tmp_path):
    engine = f"django.contrib.sessions.backends.{request.param}"
    with override_settings(SESSION_ENGINE=engine, SESSION_FILE_PATH=str(tmp_path)):
        new_client = Client()
        post_to_view(
            new_client, lambda request: request.session.update({"cart": ["tea"], "step": 1})
        )
        yield new_client


def compare_views(create_flow, client, current, candidate):
    flow = create_flow()
    response = post_to_view(client, lambda request: flow.compare(current, candidate, request))
    [outcome] = flow.outcomes
    return outcome, list(flow.comparisons[0].paths), response


def load_session(client):
    data = {}
    post_to_view(client, lambda request: data.update(request.session.items()))
    return data


def do_nothing(request):
    pass


def set_step(value):
    return lambda request: request.session.update({"step": value})


def append_item(request, *, modified=True):
    request.session["cart"].append("jam")
    request.session.modified = modified


@pytest.mark.parametrize(
    ("current", "candidate", "expected"),
    [
        (set_step(2), set_step(2), []),
        (set_step(1), do_nothing, []),
        (set_step(2), set_step(3), ["@.session.step"]),
        (set_step(True), do_nothing, ["@.session.step"]),
        (lambda request: request.session.pop("step") and None, set_step(None), ["@.session.step"]),
        (append_item, append_item, []),
        (
            append_item,
            lambda request: append_item(request, modified=False),
            ["@.session._modified"],
        ),
        (lambda request: request.session.clear(), do_nothing, ["@.session._cleared"]),
    ],
)
def test_session_changes_are_compared(create_flow, client, current, candidate, expected):
    post_to_view(client, lambda request: request.session.update({"cart": ["tea"], "step": 1}))
    outcome, paths, _ = compare_views(create_flow, client, current, candidate)
    assert (outcome, paths) == ("mismatch" if expected else "match", expected)


def test_login_and_logout_match_themselves(create_flow, session_client):
    def log_in(request):
        auth.login(request, User.objects.get(), "django.contrib.auth.backends.ModelBackend")
        return HttpResponse(request.META["CSRF_COOKIE"])

    outcome, _, _ = compare_views(create_flow, session_client, log_in, log_in)
    assert outcome in ("match", "ignored")  # `last_login` is a timestamp
    assert {"cart", "_auth_user_id"} <= load_session(session_client).keys()
    assert compare_views(create_flow, session_client, auth.logout, auth.logout)[:2] == ("match", [])
    assert load_session(session_client) == {}


def test_shadow_never_modifies_the_session_store(create_flow, session_client):
    def modify_store(request):
        request.session["step"] = 9
        request.session.save()
        type(request.session)().delete(request.session.session_key)
        request.session.cycle_key()
        request.session.flush()

    outcome, _, response = compare_views(create_flow, session_client, do_nothing, modify_store)
    assert (outcome, "Vary" in response, dict(response.cookies)) == ("mismatch", False, {})
    assert load_session(session_client) == {"cart": ["tea"], "step": 1}


def test_new_session_key_is_replayed(create_flow, client):
    def create_session(request):
        session = SessionStore()
        session.create()
        return HttpResponse(session.session_key)

    assert compare_views(create_flow, client, create_session, create_session)[0] == "match"


def test_missing_key_rotation_is_a_difference(create_flow, client):
    _, paths, _ = compare_views(
        create_flow, client, lambda request: request.session.cycle_key(), do_nothing
    )
    assert sorted(paths) == ["@.session._created", "@.session._deleted"]


class View:
    def __init__(self, request):
        self.request = request

    def add_saved_message(self):
        messages.success(self.request, "Saved")

    def add_deleted_message(self):
        messages.success(self.request, "Deleted")


@pytest.mark.parametrize(
    ("get_functions", "expected"),
    [
        (lambda view: (view.add_saved_message, view.add_saved_message), []),
        (
            lambda view: (view.add_saved_message, view.add_deleted_message),
            ["@.session._messages[0].message"],
        ),
        (
            lambda view: (lambda: view.add_saved_message(), lambda: view.add_deleted_message()),
            ["@.session._messages[0].message"],
        ),
        (lambda view: (lambda: view.add_saved_message(), lambda: None), ["@.session._messages"]),
    ],
)
def test_messages_added_through_self_and_closures_are_compared(
    create_flow, client, get_functions, expected
):
    flow = create_flow()
    post_to_view(client, lambda request: flow.compare(*get_functions(View(request))))
    assert flow.wait()
    assert list(flow.comparisons[0].paths) == expected
    assert (
        post_to_view(client, lambda request: render(request, "messages.html")).content == b"Saved"
    )


def test_pending_messages_are_consumed_once(create_flow, client):
    def template_view(request):
        return TemplateResponse(request, "messages.html")

    def consume_messages(request):
        list(messages.get_messages(request))

    post_to_view(client, lambda request: View(request).add_saved_message())
    assert compare_views(create_flow, client, do_nothing, consume_messages)[1] == [
        "@.session._messages_read"
    ]
    outcome, _, response = compare_views(
        create_flow, client, template_view, lambda r: render(r, "messages.html")
    )
    assert (outcome, response.content) == ("match", b"Saved")


def test_lazy_attributes_are_isolated_from_the_live_request(create_flow, client):
    def mutate_arguments(basket, user):
        basket.append("jam")
        user.username = "bob"

    def view(request):
        flow.compare(lambda *_: None, mutate_arguments, request.basket, request.user)
        assert flow.outcomes == ["mismatch"]
        assert (request.load_count, request.session.accessed) == (0, False)
        assert (request.basket, request.user.username) == (["tea"], "ann")

    flow = create_flow()
    post_to_view(client, view)
    assert "@.session.basket" in flow.comparisons[0].paths


def test_password_salt_is_replayed(create_flow, client):
    def create_hashing_view(password):
        return lambda request: HttpResponse(auth.hashers.make_password(password))

    assert (
        compare_views(create_flow, client, create_hashing_view("a"), create_hashing_view("a"))[0]
        == "match"
    )
    assert (
        compare_views(create_flow, client, create_hashing_view("a"), create_hashing_view("b"))[0]
        == "mismatch"
    )


def test_loading_a_lazy_result_is_not_a_session_change(create_flow, client):
    flow = create_flow()
    post_to_view(client, lambda r: flow.compare(lambda: r.basket, lambda: r.basket) is None)
    assert flow.outcomes == ["match"]


def test_failure_in_call_state_does_not_fail_the_request(create_flow, client, monkeypatch):
    def use_request(request):
        request.session["step"] = 2
        request.session.save()
        request.session.cycle_key()
        messages.info(request, "saved")
        texts = [str(message) for message in messages.get_messages(request)]
        return HttpResponse(request.read() + "".join(texts).encode())

    monkeypatch.setattr(CallState, "get_state", property())  # raises AttributeError
    flow = create_flow()
    response = post_to_view(
        client,
        lambda request: flow.compare(use_request, use_request, request),
        data=b"body ",
        content_type="text/plain",
    )
    assert (response.status_code, response.content) == (200, b"body saved")
    assert flow.outcomes == ["uncomparable"]
