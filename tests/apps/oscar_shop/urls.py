"""Every view of the shop is shadowed by itself, in a flow that has its name."""

import os

from django.apps import apps
from django.contrib import admin
from django.db import transaction
from django.http import HttpResponse
from django.urls import URLResolver, include, path

import shadowflow

from .api import router
from .checkout import Checkout

shadowflow.configure(cpu_budget=None, db_connections=20)  # so that no call is dropped
flows, comparisons = {}, []


def get_flow(name):
    if name not in flows:
        key = os.environ.get("SHOP_PUBLIC_KEY")
        encryption = shadowflow.PublicKeyEncryptionService(key) if key else None
        flows[name] = shadowflow.ShadowFlow(
            name, 100, timeout=60, encryption=encryption, hooks=[comparisons.append]
        )
    return flows[name]


class ShadowedCheckout(Checkout):
    def handle_place_order_submission(self, request):
        return get_flow("checkout").compare(self.run_current, self.run_candidate)

    def run_current(self):
        return self.submit(**self.build_submission())

    def run_candidate(self):
        self.bug = self.request.POST.get("bug")
        return self.submit(**self.build_submission())


def shadow_views(patterns, prefix=""):
    for pattern in patterns:
        if isinstance(pattern, URLResolver):
            shadow_views(
                pattern.url_patterns,
                f"{prefix}{pattern.namespace}:" if pattern.namespace else prefix,
            )
        elif not hasattr(pattern, "is_shadowed"):
            pattern.is_shadowed, view = True, pattern.callback
            pattern.callback = get_flow(f"{prefix}{pattern.name}").shadow(view)(view)
    return patterns


@transaction.non_atomic_requests
def wait_for_shadows(request):
    """Wait for the shadows, and return the number of comparisons."""
    assert all(flow.wait(60) for flow in flows.values())
    return HttpResponse(len(comparisons))


urlpatterns = [
    path("wait/", wait_for_shadows),
    path("checkout/preview/", ShadowedCheckout.as_view()),
    *shadow_views(
        [
            path("admin/", admin.site.urls),
            path("api/", include(router.urls)),
            path("i18n/", include("django.conf.urls.i18n")),
            path("", include(apps.get_app_config("oscar").urls[0])),
        ]
    ),
]
