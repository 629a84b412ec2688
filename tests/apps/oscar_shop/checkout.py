"""A checkout that charges, writes, mails, caches and queues two tasks."""

import os
from decimal import Decimal

import requests
from celery import Celery
from django.core.cache import cache
from django.core.mail import send_mail
from django.db import transaction
from oscar.apps.checkout.views import PaymentDetailsView
from oscar.apps.payment.models import Source, SourceType

celery = Celery("shop", broker=os.environ["SHOP_REDIS"])
gateway = requests.Session()


@celery.task(name="shop.pack")
def pack(number):
    """No worker runs, so that the tasks can be counted in the broker."""


@celery.task(name="shop.invoice")
def invoice(number):
    """Queued on commit."""


class Checkout(PaymentDetailsView):
    preview = True
    bug = None  # the defect to inject

    def handle_payment(self, order_number, total, **kwargs):
        amount = total.incl_tax + (Decimal("0.01") if self.bug == "amount" else 0)
        charge = {"order": order_number, "amount": str(amount)}
        reference = gateway.post(os.environ["SHOP_PAYMENTS"], json=charge, timeout=30).json()["id"]
        cache.set(f"payment:{order_number}", reference)
        card, _ = SourceType.objects.get_or_create(name="Card")
        if self.bug != "row":
            self.add_payment_source(
                Source(source_type=card, amount_debited=total.incl_tax, reference=reference)
            )
        self.add_payment_event("Paid", total.incl_tax, reference)

    def handle_successful_order(self, order):
        pack.delay(order.number)
        if self.bug != "task":
            transaction.on_commit(lambda: invoice.delay(order.number))
        if self.bug == "mail":
            send_mail("Rate us", "How did we do?", None, [order.email])
        return super().handle_successful_order(order)
