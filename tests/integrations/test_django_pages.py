"""Pages that Django renders, in the view or after it."""

import gzip

import pytest
from apps.django_helpers import post_to_view
from apps.django_site import Sale
from django.core.cache import cache
from django.core.mail import send_mail
from django.db import connection
from django.http import HttpResponse, JsonResponse
from django.middleware.csrf import get_token
from django.shortcuts import render
from django.template.response import TemplateResponse
from django.test import override_settings
from django.test.utils import CaptureQueriesContext
from django.utils import translation
from django.views.decorators.cache import cache_page, never_cache
from django.views.decorators.csrf import csrf_protect
from support import compare_values, get_paths

import shadowflow


def create_view(template="script.html", respond=TemplateResponse, **context):
    return lambda request: respond(request, template, dict(context))


def compare_views(create_flow, client, current, candidate):
    """Return the differing paths, or else the outcome, and the live response."""
    flow = create_flow()
    response = post_to_view(client, lambda request: flow.compare(current, candidate, request))
    assert flow.wait()
    [comparison] = flow.comparisons
    return list(comparison.paths) or comparison.outcome, response


@pytest.mark.parametrize(("minimum", "outcome"), [(0, "match"), (99, "mismatch")])
def test_template_response_is_rendered_in_the_shadow(create_flow, client, minimum, outcome):
    def create_sales_view(minimum):
        return create_view("sales.html", sales=Sale.objects.filter(total__gt=minimum))

    def view(request):
        with CaptureQueriesContext(connection) as queries:
            response = flow.compare(create_sales_view(0), create_sales_view(minimum), request)
            assert flow.outcomes == [outcome]
        assert not queries
        assert not response.is_rendered
        return response

    flow = create_flow(timeout=4)
    assert post_to_view(client, view).content.endswith(b"ann: 10 ")


def test_live_rendering_is_replayed_to_both_sides(create_flow, client):
    """Rendering creates a row, which a later request deletes before the shadow runs."""

    def create_sales():
        return [Sale.objects.get_or_create(total=20)[0]]

    def sales_view(request):
        return create_view("sales.html", sales=create_sales)(request)

    flow = create_flow()
    response = post_to_view(
        client, lambda r: flow.compare(sales_view, lambda r: flow.hang() or sales_view(r), r)
    )
    assert Sale.objects.filter(total=20).delete()[0] == 1
    flow.release.set()
    assert (flow.outcomes, response.content[-3:]) == (["match"], b"20 ")


@pytest.mark.parametrize("first", [TemplateResponse, render])
@pytest.mark.parametrize("second", [TemplateResponse, render])
def test_csrf_token_in_a_page_is_replayed(create_flow, client, first, second):
    assert (
        compare_views(create_flow, client, create_view(respond=first), create_view(respond=second))[
            0
        ]
        == "match"
    )
    token_like_views = (
        create_view(respond=first, text="aB" * 32),
        create_view(respond=second, text="Ba" * 32),
    )
    assert compare_views(create_flow, client, *token_like_views)[0] != "match"


@pytest.mark.parametrize("respond", [TemplateResponse, render])
def test_current_time_in_a_page_is_replayed(create_flow, client, respond):
    assert (
        compare_views(
            create_flow,
            client,
            create_view("clock.html", respond),
            create_view("clock.html", respond),
        )[0]
        == "match"
    )


def test_csrf_token_in_json_is_replayed(create_flow, client):
    def token_view(request):
        return JsonResponse({"token": get_token(request)})

    assert compare_views(create_flow, client, token_view, token_view)[0] == "match"


def test_template_response_middleware_runs_on_both_sides(create_flow, client):
    assert (
        compare_views(create_flow, client, create_view(offer="a"), create_view(offer="a"))[0]
        == "match"
    )
    result, response = compare_views(
        create_flow, client, create_view(offer="a"), create_view(offer="b")
    )
    assert result[0].startswith("$.body")
    assert response.content.endswith(b"</script>a")


def test_shadow_rendering_bypasses_the_fragment_cache(create_flow, client):
    def view(request):
        response = flow.compare(
            create_view("cached.html", text="a"), create_view("cached.html", text="b"), request
        )
        assert flow.wait()
        assert bool(cache._cache.keys() - before) == (len(flow.comparisons) == 2)
        return response

    flow, before = create_flow(timeout=2), set(cache._cache)
    pages = [post_to_view(client, view).content for _ in range(2)]
    cache.clear()
    assert flow.outcomes == ["mismatch"] * 2
    assert pages[0] == pages[1]
    assert len(pages[0]) == len(" a") + 64


def test_unrendered_response_is_uncomparable_without_the_integration(create_flow, client):
    shadowflow.configure(integrations=[])
    views = create_view("cached.html", text="a"), create_view("cached.html", text="b")
    assert compare_views(create_flow, client, *views)[0] == "uncomparable"
    cache.clear()


def test_post_render_callbacks_run_on_both_sides(create_flow, client):
    def force_get_method(view):
        return lambda request: setattr(request, "method", "GET") or view(request)

    decorated = force_get_method(never_cache(csrf_protect(create_view())))
    assert compare_views(create_flow, client, decorated, decorated)[0] == "match"
    result, _ = compare_views(
        create_flow,
        client,
        force_get_method(cache_page(60)(create_view())),
        force_get_method(create_view()),
    )
    assert result == ['$.headers["Cache-Control"]']
    cache.clear()


@override_settings(EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend")
def test_write_in_a_post_render_callback_is_a_difference(create_flow, client):
    def mailing_view(request):
        response = create_view()(request)
        response.add_post_render_callback(
            lambda _: send_mail("a", "b", None, ["a@b.test"]) and None
        )
        return response

    assert compare_views(create_flow, client, create_view(), mailing_view)[0] == ["@.rendering[0]"]


def test_page_is_rendered_in_the_active_language(create_flow, client):
    def german_view(request):
        translation.activate("de")
        return create_view(text=translation.gettext_lazy("Yes"))(request)

    result, response = compare_views(create_flow, client, german_view, german_view)
    translation.deactivate()
    assert (result, response.content[-2:]) == ("match", b"Ja")


def test_context_iterators_are_not_consumed(create_flow, client):
    def create_sales_view(create_rows):
        return lambda request: create_view("sales.html", sales=create_rows())(request)

    def create_iterator():
        return map(dict, zip(zip(["total"] * 2, [1, 2], strict=True)))

    result, response = compare_views(
        create_flow, client, create_sales_view(create_iterator), create_sales_view(create_iterator)
    )
    assert (result, response.content[-4:]) == ("match", b"1 2 ")
    flow, generator_view = (
        create_flow(),
        create_sales_view(lambda: (row for row in create_iterator())),
    )
    response = post_to_view(
        client, lambda request: flow.compare(generator_view, generator_view, request)
    )
    assert flow.outcomes == ["match"]
    assert response.content.endswith(b"1 2 ")


def test_compressed_body_is_compared_by_content():
    def create_gzip_response(text, mtime):
        headers = {"Content-Encoding": "gzip", "Content-Type": "application/json"}
        return HttpResponse(gzip.compress(text, mtime=mtime), headers=headers)

    assert (
        compare_values(
            create_gzip_response(b'{"a": 1}', 1), create_gzip_response(b'{"a": 1}', 2)
        ).outcome
        == "match"
    )
    assert get_paths(
        compare_values(
            create_gzip_response(b'{"total": 1}', 1), create_gzip_response(b'{"total": 2}', 1)
        )
    ) == ["$.body.total"]
