"""Creates and populates the shop's tables: `python -m oscar_shop.populate`."""

import io
from datetime import timedelta
from decimal import Decimal

from django.apps import apps
from django.conf import settings
from django.core.files.base import ContentFile
from django.core.management import call_command
from django.utils import timezone
from PIL import Image

from . import wsgi  # noqa: F401 (sets Django up)


def create_row(model, **fields):
    return apps.get_model(model).objects.create(**fields)


def populate_database():
    settings.MIGRATION_MODULES = {app.label: None for app in apps.get_app_configs()}
    call_command("migrate", run_syncdb=True, verbosity=0)
    create_row("address.Country", iso_3166_1_a2="GB", printable_name="UK", is_shipping_country=True)
    users = apps.get_model("auth.User").objects
    users.create_user("shopper", "shopper@example.com", "secret")
    users.create_superuser("staff", "staff@example.com", "secret")

    books, partner = (
        create_row("catalogue.ProductClass", name="Book"),
        create_row("partner.Partner", name="P"),
    )
    for code in "pages", "year":
        create_row(
            "catalogue.ProductAttribute", product_class=books, name=code, code=code, type="integer"
        )
    fiction = apps.get_model("catalogue.Category").add_root(name="Fiction")
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "PNG")
    for n, title in enumerate(["Atlas", "Bestiary", "Cookbook"], 1):
        book = create_row("catalogue.Product", title=title, product_class=books, upc=title)
        book.attr.pages, book.attr.year = 100 * n, 2000 + n
        book.save()
        book.categories.add(fiction)
        create_row(
            "catalogue.ProductImage",
            product=book,
            original=ContentFile(image.getvalue(), "a.png"),
        )
        offer = {"price": Decimal("9.99") * n, "num_in_stock": 10**6}
        create_row("partner.StockRecord", product=book, partner=partner, partner_sku=title, **offer)

    everything = create_row(
        "offer.Range", name="Everything", includes_all_products=True, is_public=True
    )
    for kind, minimum_count in ("Site", 2), ("Voucher", 1):
        offer = create_row(
            "offer.ConditionalOffer",
            name=f"{kind} offer",
            offer_type=kind,
            exclusive=False,
            condition=create_row(
                "offer.Condition", range=everything, type="Count", value=minimum_count
            ),
            benefit=create_row("offer.Benefit", range=everything, type="Percentage", value=10),
        )
    now, year = timezone.now(), timedelta(days=365)
    dates = {"start_datetime": now - year, "end_datetime": now + year}
    create_row("voucher.Voucher", name="Ten", code="TEN", usage="Multi-use", **dates).offers.add(
        offer
    )


if __name__ == "__main__":
    populate_database()
