import pytest
from apps.django_site import User, close_database, use_database
from apps.flask_helpers import FlaskSite
from django.test import Client


@pytest.fixture
def database(database_url):
    use_database(database_url, pool=True)
    yield database_url
    close_database()


@pytest.fixture
def client(tmp_path):
    use_database(f"sqlite:///{tmp_path}/web.db")
    django_client = Client()
    django_client.force_login(User.objects.get())
    yield django_client
    close_database()


@pytest.fixture
def site(database_url):
    flask_site = FlaskSite(database_url)
    yield flask_site
    flask_site.engine.dispose()


@pytest.fixture
def web(tmp_path):
    flask_site = FlaskSite(f"sqlite:///{tmp_path}/web.db")
    yield flask_site
    flask_site.engine.dispose()
