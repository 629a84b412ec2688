"""A one-file Django site that shadows a rewritten view. Run it to send it two requests."""

import atexit
import tempfile
from pathlib import Path

import django
from django.conf import settings
from django.db import connection, models
from django.http import JsonResponse
from django.test import Client
from django.urls import path

from shadowflow import ShadowFlow

database_directory = tempfile.TemporaryDirectory()
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["testserver"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": Path(database_directory.name, "shop.db"),
            "ATOMIC_REQUESTS": True,
        }
    },
)
django.setup()


class Order(models.Model):
    customer = models.IntegerField()
    cents = models.IntegerField()

    class Meta:
        app_label = "shop"


flow = ShadowFlow("customer-spend", percentage=100)
atexit.register(flow.wait)


def new_spend(request, customer):
    """Contains a bug: the sum of no rows is null in SQL, and 0 in Python."""
    orders = Order.objects.filter(customer=customer)
    return JsonResponse(orders.aggregate(cents=models.Sum("cents")))


@flow.shadow(new_spend)
def spend(request, customer):
    orders = Order.objects.filter(customer=customer)
    return JsonResponse({"cents": sum(order.cents for order in orders)})


urlpatterns = [path("spend/<int:customer>", spend)]

if __name__ == "__main__":
    with connection.schema_editor() as editor:
        editor.create_model(Order)
    Order.objects.create(customer=1, cents=1250)
    for customer in (1, 2):
        print(Client().get(f"/spend/{customer}").json())
