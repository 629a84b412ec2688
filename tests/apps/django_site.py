"""A Django site with DRF, whose database a test can choose."""

import django
import pymysql
import sqlalchemy
from django.conf import settings
from django.db import connection, connections, models
from django.urls import path
from django.utils.functional import SimpleLazyObject

pymysql.install_as_MySQLdb()
SALES_TEMPLATE = "{% csrf_token %}{{ user }}: {% for sale in sales %}{{ sale.total }} {% endfor %}"
TEMPLATE_SOURCES = {
    "sales.html": SALES_TEMPLATE,
    "script.html": "<script>token = '{{ csrf_token }}'</script>{{ text }}{{ banner }}",
    "cached.html": "{% load cache %}{% cache 60 part %}{{ csrf_token }} {{ text }}{% endcache %}",
    "clock.html": "{% now 'H:i:s.u' %}",
    "messages.html": "{% for message in messages %}{{ message }}{% endfor %}",
}
settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=[
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "django.contrib.sessions",
        "rest_framework",
    ],
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    SESSION_ENGINE="django.contrib.sessions.backends.cache",
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
        f"{__name__}.ShopMiddleware",
    ],
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "OPTIONS": {
                "loaders": [("django.template.loaders.locmem.Loader", TEMPLATE_SOURCES)],
                "context_processors": [
                    "django.contrib.auth.context_processors.auth",
                    "django.contrib.messages.context_processors.messages",
                ],
            },
        }
    ],
)
django.setup()

from django.contrib.auth.models import Group, Permission, User  # noqa: E402
from django.contrib.contenttypes.models import ContentType  # noqa: E402
from django.contrib.sessions.models import Session  # noqa: E402


class Sale(models.Model):
    id = models.AutoField(primary_key=True)
    total = models.IntegerField()
    user = models.ForeignKey(User, models.CASCADE, null=True)

    class Meta:
        app_label = "auth"
        db_table = "django_sale"
        ordering = ["id"]


class Receipt(models.Model):
    sale = models.OneToOneField(Sale, models.CASCADE, primary_key=True)
    text = models.CharField(max_length=20)

    class Meta:
        app_label = "auth"
        db_table = "django_receipt"


class ShopMiddleware:
    """Attaches a lazy basket to the request, and modifies template responses."""

    def __init__(self, get_response):
        self.get_response = get_response

    def __call__(self, request):
        request.currency, request.load_count = "GBP", 0
        request.basket = SimpleLazyObject(lambda: self.load_basket(request))
        return self.get_response(request)

    def load_basket(self, request):
        request.load_count += 1
        return request.session.setdefault("basket", ["tea"])

    def process_template_response(self, request, response):
        if response.template_name == "script.html":
            response.context_data["banner"] = response.context_data.pop("offer", "")
        return response


views = {}
urlpatterns = [path("<name>", lambda request, name: views[name](request), name="view")]


def use_database(url, *, atomic=False, pool=False):
    """Switch to a database, with one user who has one sale."""
    parsed_url = sqlalchemy.make_url(url)
    engine = {"sqlite": "sqlite3"}.get(parsed_url.get_backend_name(), parsed_url.get_backend_name())
    pool = pool and engine == "postgresql"
    close_database()
    connections.settings["default"].update(
        ENGINE=f"django.db.backends.{engine}",
        NAME=parsed_url.database or ":memory:",
        USER=parsed_url.username or "",
        HOST=parsed_url.host or "",
        PORT=parsed_url.port or "",
        ATOMIC_REQUESTS=atomic,
        OPTIONS={"pool": {"min_size": 1, "max_size": 4}} if pool else {},
    )
    tables = connection.introspection.table_names()
    with connection.schema_editor() as editor:
        for model in (ContentType, Permission, Group, User, Session, Sale, Receipt):
            if model._meta.db_table not in tables:
                editor.create_model(model)
    User.objects.all().delete()
    Sale.objects.all().delete()
    Sale.objects.create(total=10, user=User.objects.create(username="ann"))


def close_database():
    connection.close()
    getattr(connections["default"], "close_pool", bool)()
    del connections["default"]
