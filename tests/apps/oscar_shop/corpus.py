"""The shop without shadowed views, to record its requests and to replay them.

If SHOP_DEFECTS is set, it has a defect in a view, in a template and in a write.
"""

import os
from pathlib import Path

import django
from django.apps import apps
from django.conf import settings
from django.contrib import admin
from django.core.handlers.wsgi import WSGIHandler
from django.urls import include, path

import shadowflow
from shadowflow.wsgi import ShadowMiddleware

os.environ["DJANGO_SETTINGS_MODULE"] = "oscar_shop.settings"
settings.ROOT_URLCONF = __name__
settings.SECRET_KEY = os.environ["SHOP_SECRET_KEY"]
HAS_DEFECTS = "SHOP_DEFECTS" in os.environ
if HAS_DEFECTS:
    templates = {"oscar/offer/list.html": "{% extends 'oscar/layout.html' %}"}
    settings.TEMPLATES[0]["APP_DIRS"] = False
    settings.TEMPLATES[0]["OPTIONS"]["loaders"] = [
        ("django.template.loaders.locmem.Loader", templates),
        "django.template.loaders.app_directories.Loader",
    ]
django.setup()

from oscar.apps.customer.views import LogoutView  # noqa: E402

from .api import router  # noqa: E402
from .checkout import Checkout  # noqa: E402

if HAS_DEFECTS:
    Checkout.bug, LogoutView.url = "row", "/offers/"

urlpatterns = [
    path("checkout/preview/", Checkout.as_view()),
    path("admin/", admin.site.urls),
    path("api/", include(router.urls)),
    path("i18n/", include("django.conf.urls.i18n")),
    path("", include(apps.get_app_config("oscar").urls[0])),
]
application = WSGIHandler()


def create_recording_application():
    shadowflow.configure(cpu_budget=None, exit_drain=20)
    encryption = shadowflow.PublicKeyEncryptionService(Path(os.environ["SHOP_PUBLIC_KEY"]))
    flow = shadowflow.ShadowFlow(
        "shop",
        100,
        timeout=60,
        max_concurrent=200,
        encryption=encryption,
        corpus=os.environ["SHOP_CORPUS"],
    )
    return ShadowMiddleware(flow, application)
