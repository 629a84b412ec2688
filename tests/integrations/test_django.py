"""A shadow in a Django view, with DRF."""

import io

import pytest
from apps.django_helpers import get_totals, post_to_view
from apps.django_site import Group, Receipt, Sale, User, views
from django import forms
from django.contrib import messages
from django.contrib.auth.models import AnonymousUser
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.paginator import Paginator
from django.db import connection, connections, models
from django.db.models import F, Prefetch
from django.db.models.fields.files import FieldFile
from django.http import FileResponse, HttpResponse, JsonResponse, StreamingHttpResponse
from django.shortcuts import render
from django.urls import get_urlconf, reverse, set_script_prefix
from django.utils import timezone, translation
from django.utils.functional import LazyObject
from django.views.generic import FormView
from rest_framework import serializers
from rest_framework.response import Response
from rest_framework.views import APIView
from support import compare_values, get_paths

import shadowflow
from shadowflow._values.snapshot import Snapshot


@pytest.mark.parametrize(
    ("body", "read_body"),
    [
        ({"data": {"a": 1}, "content_type": "application/json"}, lambda r: r.body),
        ({"data": "a=1", "content_type": "application/x-www-form-urlencoded"}, lambda r: r.POST),
        ({"data": {"a": 1, "f": io.BytesIO(b"x")}}, lambda r: [r.POST, r.FILES["f"].size]),
    ],
)
def test_candidate_reads_the_request_after_it_has_ended(create_flow, client, body, read_body):
    def read_request(request):
        return [
            [request.build_absolute_uri(), request.GET, request.headers["X-A"], request.COOKIES],
            [request.user.username, dict(request.session), request.resolver_match.kwargs],
            [translation.gettext_lazy("Yes"), timezone.get_current_timezone_name()],
            [reverse("view", args=["a"]), get_urlconf(), read_body(request)],
        ]

    def view(request):
        set_script_prefix("/shop/")
        with translation.override("de"), timezone.override("Asia/Tokyo"):
            flow.compare(read_request, lambda copy: flow.hang() or read_request(copy), request)
        set_script_prefix("/")

    flow = create_flow()
    post_to_view(client, view, headers={"X-A": "b"}, **body)
    flow.release.set()
    assert flow.outcomes == ["match"]


def test_candidate_cannot_modify_the_live_request(create_flow, client):
    def mutate_request(request):
        request.user.username = request.META["ADDED"] = "x"
        messages.info(request, "hello")
        request.session.flush()
        translation.activate("fr")
        timezone.activate("Asia/Tokyo")

    def view(request):
        before = translation.get_language(), timezone.get_current_timezone_name()
        flow.compare(lambda _: None, mutate_request, request)
        assert flow.outcomes == ["mismatch"]
        assert (translation.get_language(), timezone.get_current_timezone_name()) == before
        assert "ADDED" not in request.META

    flow = create_flow()
    response = post_to_view(client, view)
    assert not response.cookies
    assert "Vary" not in response
    assert (
        post_to_view(client, lambda request: HttpResponse(request.user.username)).content == b"ann"
    )


class SaleSerializer(serializers.ModelSerializer):
    class Meta:
        model = Sale
        fields = ["total"]


def test_drf_view_method_is_shadowed(create_flow, client):
    flow = create_flow()

    class Sales(APIView):
        def new_post(self, request):
            self.headers["X-Candidate"] = "1"
            rows = [{"total": total} for total in get_totals()]
            return Response([rows, self.request.data.pop("n") * 2, request.user.username])

        @flow.shadow(new_post)
        def post(self, request):
            rows = SaleSerializer(Sale.objects.all(), many=True).data
            return Response([rows, request.data["n"] ** 2, request.user.username])

    for n in (2, 3):
        response = post_to_view(client, Sales.as_view(), {"n": n}, content_type="application/json")
        assert response.json() == [[{"total": 10}], n * n, "ann"]
        assert "X-Candidate" not in response
        assert flow.wait()
    assert [(comparison.outcome, comparison.paths) for comparison in flow.comparisons] == [
        ("match", ()),
        ("mismatch", ("$.body[1]",)),
    ]


def test_responses_compare_by_content():
    assert (
        compare_values(JsonResponse({"a": 1, "b": 2}), Response({"b": 2, "a": 1})).outcome
        == "match"
    )
    assert sorted(get_paths(compare_values(HttpResponse("a"), HttpResponse("b", status=201)))) == [
        "$.body",
        "$.status",
    ]
    with_cookie = HttpResponse()
    with_cookie.set_cookie("id", "1")
    assert get_paths(compare_values(HttpResponse(), with_cookie)) == ["$.cookies.id"]
    for stream in StreamingHttpResponse(iter([b"a"])), FileResponse(io.BytesIO(b"a")):
        assert compare_values([stream], [stream]).outcome == "uncomparable"
        assert stream.getvalue() == b"a"


def test_deferred_rendering_differences_are_detected():
    assert get_paths(compare_values(*(Response({}, template_name=name) for name in "ab"))) == [
        "$.template"
    ]
    assert get_paths(compare_values(*(Paginator(range(n), 2).page(1) for n in (2, 9)))) == [
        "$.count"
    ]
    response = Response({})
    response.add_post_render_callback(lambda rendered: setattr(rendered, "status_code", 201))
    assert get_paths(compare_values(Response({}), response)) == ["$.status"]
    assert response.status_code == 200


def test_forms_and_anonymous_users_are_compared(create_flow, client):
    def build_results(request, data):
        form = type("Form", (forms.Form,), {"n": forms.IntegerField()})(data)
        errors = [form.errors, form.errors.as_data(), AnonymousUser()]
        return [render(request, "sales.html"), *errors]

    def view(request):
        for data in ({}, {"n": "x"}):
            flow.compare(
                build_results, lambda copy, _, data=data: build_results(copy, data), request, {}
            )
            assert flow.wait()

    flow = create_flow()
    post_to_view(client, view)
    assert flow.outcomes == ["match", "mismatch"]
    assert flow.comparisons[1].paths[0] == "$[1].n[0]"


def test_arguments_do_not_expose_live_resources(create_flow, client):
    flow, serializer = create_flow(), SaleSerializer(Sale.objects.get(), data={"total": 11})
    assert serializer.is_valid()
    flow.compare(lambda _: 0, lambda copy: copy.validated_data.clear() or 0, serializer)
    assert (flow.outcomes, serializer.validated_data) == (["match"], {"total": 11})
    for argument, use in [
        (connection.cursor(), lambda cursor: cursor.fetchall()),
        (StreamingHttpResponse(iter([b"a"])), list),
    ]:
        flow = create_flow()
        flow.compare(bool, use, argument)
        assert flow.outcomes == ["uncomparable"]
        assert type(argument).__name__ in flow.line["reason"]
    flow = create_flow()
    flow.compare(
        bool, lambda c: not c.cursor().execute("delete from django_sale"), connections["default"]
    )
    assert (flow.outcomes, get_totals()) == (["mismatch"], [10])


def test_snapshot_does_not_reinitialize_a_shared_lazy_object():
    class Storage(LazyObject):
        def _setup(self):
            self._wrapped = ["opened"]

    lazy = Storage()
    snapshot = Snapshot(lazy)
    lazy.append("appended")
    snapshot.finish()
    assert list(lazy) == ["opened", "appended"]


def test_field_files_are_copied_and_compared(create_flow):
    flow, file = create_flow(), FieldFile(Sale(), models.FileField(), "a.txt")
    flow.compare(lambda f: [f, f.name], lambda f: [f, f.name], file)
    assert flow.outcomes == ["match"]
    unsaved = [FieldFile(Sale(), models.FileField(), "a.txt") for _ in "ab"]
    for field_file, content in zip(unsaved, (b"a", b"b"), strict=True):
        field_file.file, field_file._committed = SimpleUploadedFile("a.txt", content), False
    assert get_paths(compare_values(*unsaved)) == ["$.sha256"]


def test_rows_compare_by_content(client):
    sales = Sale.objects.all()
    changed, renamed = sales.get(), sales.get()
    changed.total, renamed.user.username = 11, "bob"
    assert get_paths(compare_values(sales.get(), changed)) == ["$.total"]
    assert get_paths(compare_values(*(sales.annotate(due=F("total") + n) for n in (1, 2)))) == [
        "$[0].due"
    ]
    assert compare_values(sales.all(), list(sales.select_related("user"))).outcome == "match"
    assert get_paths(compare_values(sales.select_related("user").get(), renamed)) == [
        "$.user.username"
    ]
    users = [
        User.objects.prefetch_related(Prefetch("sale_set", rows)) for rows in (sales, sales.none())
    ]
    assert get_paths(compare_values(*users)) == ["$[0].sale_set[0]"]


def test_relation_loaded_on_one_side_is_compared_with_the_database(client):
    Receipt.objects.create(sale=Sale.objects.get(), text="thanks")
    sales, receipts = Sale.objects.all(), Receipt.objects.all()
    renamed, edited, annotated, nested = sales.get(), sales.get(), sales.get(), receipts.get()
    renamed.user.username = nested.sale.user.username = "bob"
    edited.receipt.text = "void"
    annotated.user.note = "late"
    no_user = sales.prefetch_related(Prefetch("user", User.objects.none())).get()
    cases = [
        (sales, renamed, ["$.user.username"]),
        (sales, edited, ["$.receipt.text"]),
        (sales, annotated, ["$.user.note"]),
        (sales, no_user, ["$.user"]),
        (receipts, nested, ["$.sale.user.username"]),
        (sales, sales.select_related("user", "receipt").get(), []),
        (sales, sales.select_related("user").defer("user__email").get(), []),
        (receipts, receipts.select_related("sale__user").get(), []),
    ]
    for rows, loaded, expected in cases:
        unloaded = rows.get()
        assert (
            get_paths(compare_values(unloaded, loaded))
            == get_paths(compare_values(loaded, unloaded))
            == expected
        )
        assert (shadowflow.canonicalize(unloaded) == shadowflow.canonicalize(loaded)) == (
            not expected
        )
    assert compare_values(sales.get(), renamed, ignore=["..username"]).outcome == "ignored"
    assert compare_values([sales.get()], [renamed], unordered=["$"]).outcome == "mismatch"


def test_prefetch_differs_only_if_it_differs_from_the_database(client):
    group = Group.objects.get_or_create(name="staff")[0]
    group.user_set.set(User.objects.all())
    users, groups = User.objects.all(), Group.objects.all()
    edited = users.prefetch_related("sale_set").get()
    edited.sale_set.all()[0].total = 11
    cases = [
        (users, users.prefetch_related("sale_set__receipt", "groups__permissions"), []),
        (groups, groups.prefetch_related("user_set__sale_set"), []),
        (users, [edited], ["$[0].sale_set[0].total"]),
        (users, users.prefetch_related(Prefetch("groups", groups.none())), ["$[0].groups[0]"]),
    ]
    for unloaded, loaded, expected in cases:
        for pair in [list(unloaded.all()), list(loaded)], [list(loaded), list(unloaded.all())]:
            assert get_paths(compare_values(*pair)) == expected


def test_row_attributes_are_compared_except_caches(client):
    plain, changed_balance, with_permission_cache = (User.objects.get() for _ in range(3))
    plain._balance = with_permission_cache._balance = 100
    changed_balance._balance = 999
    with_permission_cache.has_perm("auth.add_user")
    assert get_paths(compare_values(plain, changed_balance, plaintext_paths=True)) == ["$._balance"]
    assert compare_values(plain, with_permission_cache).outcome == "match"


class Attributes:
    """An attribute of a row that refers back to the row, and contains a generator."""

    def __init__(self, row):
        self._row, self._pending = row, (name for name in ("colour", "size"))


def test_row_with_a_generator_is_copied_but_uncomparable(create_flow, client):
    flow, sale = create_flow(), Sale.objects.get()
    sale.attributes = Attributes(sale)
    flow.compare(lambda row: row.total, lambda row: row.total, sale)
    assert flow.outcomes == ["match"]
    reason = compare_values(sale, sale).reason
    assert "Attributes" in reason
    assert "register_type" in reason or "ignore" in reason


class SaleForm(forms.ModelForm):
    class Meta:
        model = Sale
        fields = ["total", "user"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda context: context["form"].errors, ()),
        (lambda context: context["form"].fields.pop("user"), ("$.form.rendered.html",)),
        (lambda context: setattr(context["view"], "step", 2), ("$.view.step",)),
    ],
)
def test_view_context_with_a_form_is_compared(create_flow, client, change, expected):
    class Edit(FormView):
        form_class = SaleForm

        def new_context(self):
            context = self.get_context_data()
            change(context)
            return context

        def get(self, request):
            flow.compare(self.get_context_data, self.new_context)
            return HttpResponse()

    flow = create_flow()
    views["view"] = Edit.as_view()
    client.get("/view")
    assert flow.outcomes == ["mismatch" if expected else "match"]
    assert flow.comparisons[0].paths == expected
