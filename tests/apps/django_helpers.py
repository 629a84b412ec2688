"""Helpers for the tests that use the Django site."""

from apps.django_site import Sale, views
from django.http import HttpResponse


def post_to_view(client, view, *args, **options):
    views["view"] = lambda request: view(request) or HttpResponse()
    return client.post("/view?q=1", *args, **options)


def get_totals():
    return list(Sale.objects.values_list("total", flat=True))
