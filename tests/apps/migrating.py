"""A Django checkout in the middle of a migration. Its flags are files in the working directory."""

import os
from dataclasses import dataclass
from pathlib import Path

import django
import httpx
import requests
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import JsonResponse
from django.urls import path
from django.utils import timezone

import shadowflow

DATABASE = {
    "ENGINE": "django.db.backends.postgresql",
    "HOST": "127.0.0.1",
    "PORT": os.environ["DATABASE_PORT"],
    "NAME": "postgres",
    "USER": "test",
    "ATOMIC_REQUESTS": True,
}
settings.configure(
    ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], DATABASES={"default": DATABASE}, USE_TZ=True
)
django.setup()
shadowflow.configure(cpu_budget=None)
PAYMENTS_URL, AUTH_HEADERS = (
    os.environ["PAYMENTS"],
    {"Authorization": f"Bearer {os.environ['PAYMENTS_KEY']}"},
)


class Product(models.Model):
    cents = models.IntegerField()

    class Meta:
        app_label = "shop"


class Order(models.Model):
    product = models.ForeignKey(Product, models.CASCADE)
    cents = models.IntegerField()
    receipt = models.TextField()
    placed_at = models.DateTimeField(default=timezone.now)

    class Meta:
        app_label = "shop"


@dataclass
class Line:
    product: Product
    quantity: int


def place_order(request, line):
    discount = requests.get(
        f"{PAYMENTS_URL}/coupons/{request.GET['coupon']}", headers=AUTH_HEADERS
    ).json()
    is_first = not line.product.order_set.exists()
    cents = line.product.cents * line.quantity - discount["cents"]
    payment = requests.post(
        f"{PAYMENTS_URL}/charges", json={"cents": cents}, headers=AUTH_HEADERS
    ).json()
    order = Order.objects.create(product=line.product, cents=cents, receipt=payment["receipt"])
    return JsonResponse({"order": order.pk, "first": is_first})


def _place_order_with_httpx(request, line, compute_total):
    is_first = not line.product.order_set.exists()
    with httpx.Client(base_url=PAYMENTS_URL, headers=AUTH_HEADERS) as client:
        cents = compute_total(client.get(f"/coupons/{request.GET['coupon']}").json()["cents"])
        receipt = client.post("/charges", json={"cents": cents}).json()["receipt"]
    (order := Order(product=line.product, cents=cents, receipt=receipt)).save()
    return JsonResponse({"order": order.pk, "first": is_first})


def incorrect(request, line):
    return _place_order_with_httpx(
        request, line, lambda discount: (line.product.cents - discount) * line.quantity
    )


def fixed(request, line):
    return _place_order_with_httpx(
        request, line, lambda discount: line.product.cents * line.quantity - discount
    )


flow = shadowflow.ShadowFlow(
    "checkout",
    100,
    serve=lambda: int(Path("serve").read_text()),
    encryption=shadowflow.PublicKeyEncryptionService(Path("shop.pub.pem")),
    capture_inputs=True,
)


def checkout(request, quantity):
    candidate = globals()[os.environ["CANDIDATE"]]
    return flow.compare(place_order, candidate, request, Line(Product.objects.get(), quantity))


def create_tables():
    with connection.schema_editor() as editor:
        editor.create_model(Product)
        editor.create_model(Order)
    Product.objects.create(cents=500)


urlpatterns = [path("checkout/<int:quantity>", checkout)]
app = get_wsgi_application()
