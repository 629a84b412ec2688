"""What distinguishes two messages, besides their addresses and text."""

import smtplib
from email import policy
from email.message import EmailMessage
from email.utils import make_msgid

import django
import pytest
from apps import django_site  # noqa: F401
from django.core import mail
from django.test import override_settings
from loopback import run_smtp_server

LOCMEM = "django.core.mail.backends.locmem.EmailBackend"


@pytest.fixture(scope="module")
def port():
    with run_smtp_server() as mailbox:
        yield mailbox.port


def send_invitation(port, headers=(), is_alternative=True, link=None, **changes):
    message, content_id = EmailMessage(policy.SMTP), make_msgid(domain="shop.test")
    message.set_content("Hello")
    html = f'<img src="cid:{link or content_id[1:-1]}">'
    if is_alternative:
        message.add_alternative(html, "html")
    else:
        message.add_attachment(html, "html", disposition="inline")
    image_options = {"filename": "a.png", "disposition": changes.pop("disposition", "inline")}
    message.add_attachment(b"PNG", "image", "png", cid=content_id, **image_options)
    message.add_attachment("BEGIN", "calendar", params={"method": changes.pop("method", "REQUEST")})
    for name, value in {"Message-ID": make_msgid(domain="shop.test"), **dict(headers)}.items():
        message[name] = value
    with smtplib.SMTP("127.0.0.1", port, "localhost") as smtp:
        return smtp.sendmail("a@shop.test", ["b@shop.test"], message.as_bytes(), **changes)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({}, None),
        ({"mail_options": ["BODY=8BITMIME"]}, None),
        ({"headers": {"Bcc": "b@shop.test"}}, "headers.bcc"),
        ({"headers": {"Content-Language": "de"}}, 'headers["content-language"]'),
        ({"headers": {"Date-Due": "Monday"}}, 'headers["date-due"]'),
        ({"link": "missing"}, "html"),
        ({"is_alternative": False}, "alternatives"),
        ({"disposition": "attachment"}, 'attachments[0].headers["content-disposition"]'),
        ({"method": "CANCEL"}, "attachments[1].type"),
        ({"rcpt_options": ["NOTIFY=SUCCESS"]}, "options.rcpt_options"),
    ],
)
def test_field_is_compared_unless_volatile(create_flow, port, change, field):
    flow = create_flow(plaintext_paths=True)
    flow.compare(send_invitation, lambda port: send_invitation(port, **change), port)
    assert flow.outcomes == ["mismatch" if field else "match"]
    assert flow.comparisons[0].paths == ((f"@.mail[0].{field}",) if field else ())


def test_smtp_server_is_compared(create_flow, port):
    flow = create_flow()
    with run_smtp_server() as other:
        other_port = other.port
        flow.compare(lambda: send_invitation(port), lambda: send_invitation(other_port))
        assert (flow.line["paths"], other.received) == (["@.mail[0].server[1]"], [])


def send_notice(**options):
    return mail.send_mail("Notice", "text", "a@shop.test", ["b@shop.test"], **options)


def test_django_backend_is_compared(create_flow):
    def send_with_backend(path):
        return lambda: send_notice(connection=mail.get_connection(path))

    flow = create_flow()
    flow.compare(send_with_backend(LOCMEM), send_with_backend(LOCMEM.replace("locmem", "dummy")))
    assert flow.line["paths"] == ["@.mail[0].server"]


class DuckTypedBackend:
    def __init__(self, alias):
        self.alias = alias

    def send_messages(self, messages):
        mail.outbox.extend(messages)
        return len(messages)


@pytest.mark.skipif(django.VERSION < (6, 1), reason="MAILERS is new in Django 6.1")
@pytest.mark.parametrize("backend", [LOCMEM, f"{__name__}.DuckTypedBackend"])
@pytest.mark.parametrize(("alias", "paths"), [("default", []), ("bulk", ["@.mail[0].mailer"])])
def test_django_mailer_is_compared(create_flow, backend, alias, paths):
    flow, mail.outbox = create_flow(), []
    with override_settings(MAILERS={name: {"BACKEND": backend} for name in ("default", "bulk")}):
        flow.compare(send_notice, lambda: send_notice(using=alias))
        assert (flow.line.get("paths", []), len(mail.outbox)) == (paths, 1)
