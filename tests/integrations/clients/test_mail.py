import smtplib
import ssl
from email.message import EmailMessage

import pytest
from apps import django_site  # noqa: F401
from databases import find_free_port
from django.core import mail
from django.core.mail.backends.base import BaseEmailBackend
from django.test import override_settings
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from loopback import run_smtp_server

BACKEND_PATH = "django.core.mail.backends.{}.EmailBackend"
DELIVERED = []
_UNVERIFIED_CONTEXT = ssl._create_unverified_context()


@pytest.fixture(scope="module")
def _mailbox():
    with run_smtp_server() as mailbox:
        yield mailbox


@pytest.fixture
def mailbox(_mailbox):
    _mailbox.received.clear()
    _mailbox.ehlo_count = _mailbox.login_count = 0
    with override_settings(
        EMAIL_BACKEND=BACKEND_PATH.format("smtp"), EMAIL_HOST="127.0.0.1", EMAIL_PORT=_mailbox.port
    ):
        yield _mailbox


RECEIPT = {
    "subject": "Your order – thank you " * 5 + "!",  # noqa: RUF001
    "to": "Zoë <zoe@example.com>",
    "bcc": "audit@example.com",
    "body": "Total: 5 €\nGoodbye",
    "html": "<b>5 €</b>",
    "file": b"\x00\xff",
}


def send_with_smtplib(port, password="secret-password", **changes):
    fields, message = RECEIPT | changes, EmailMessage()
    for name in "subject", "to", "bcc":
        message[name] = fields[name]
    message["From"] = "shop@example.com"
    message.set_content(fields["body"])
    message.add_alternative(fields["html"], "html")
    message.add_attachment(fields["file"], "application", "pdf", filename="bill.pdf")
    with smtplib.SMTP("127.0.0.1", port, "localhost") as smtp:
        smtp.ehlo()
        assert smtp.has_extn("starttls")
        smtp.starttls(context=_UNVERIFIED_CONTEXT)
        smtp.login("shop", password)
        return not smtp.send_message(message)


def send_with_django(_port=None, **changes):
    fields = RECEIPT | changes
    subject, body = gettext_lazy(fields["subject"]), mark_safe(fields["body"])
    message = mail.EmailMultiAlternatives(
        subject, body, "shop@example.com", [fields["to"]], [fields["bcc"]]
    )
    message.attach_alternative(fields["html"], "text/html")
    message.attach("bill.pdf", fields["file"], "application/pdf")
    return message.send() == 1


@pytest.mark.parametrize("candidate", [send_with_smtplib, send_with_django])
@pytest.mark.parametrize("current", [send_with_smtplib, send_with_django])
def test_message_is_sent_once_with_either_client(create_flow, mailbox, current, candidate):
    flow = create_flow()
    assert flow.compare(current, candidate, mailbox.port) is True
    assert flow.outcomes == ["match"], flow.line
    is_logged_in = current is send_with_smtplib
    assert (len(mailbox.received), mailbox.login_count) == (1, is_logged_in)
    assert mailbox.ehlo_count == 1 + is_logged_in


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ({"subject": "Hello"}, "subject"),
        ({"to": "Zoë <other@example.com>"}, "to[0]"),
        ({"bcc": "other@example.com"}, "bcc[0]"),
        ({"body": "Total: 6 €"}, "body"),
        ({"html": "<b>6 €</b>"}, "html"),
        ({"file": b"\x00"}, "attachments[0].content"),
    ],
)
@pytest.mark.parametrize("client", [send_with_smtplib, send_with_django])
def test_difference_has_field_path(create_flow, mailbox, client, change, path):
    flow, port = create_flow(), mailbox.port
    flow.compare(lambda: client(port), lambda: client(port, **change))
    assert (flow.line["paths"], len(mailbox.received)) == ([f"@.mail[0].{path}"], 1)


@pytest.mark.parametrize("client", [send_with_smtplib, send_with_django])
def test_extra_message_is_a_difference_and_shadow_continues(create_flow, mailbox, client):
    flow = create_flow()
    flow.compare(lambda _port: True, client, mailbox.port)
    assert (flow.line["paths"], flow.line.get("reason")) == (["@.mail[0]"], None)
    assert (mailbox.received, mailbox.ehlo_count) == ([], 0)


@pytest.mark.parametrize("fault", ["refused", "password", "recipient", "one recipient"])
def test_error_is_replayed(create_flow, mailbox, fault):
    port = find_free_port() if fault == "refused" else mailbox.port
    changes = {"password": "wrong"} if fault == "password" else {"bcc": "nobody@example.com"}
    changes |= {"to": "nobody-else@example.com"} if fault == "recipient" else {}

    def send_receipt():
        try:
            return send_with_smtplib(port, **changes)
        except OSError as error:
            return repr(error)

    flow = create_flow()
    assert flow.compare(send_receipt, send_receipt) == send_receipt() is not True
    assert flow.outcomes == ["match"]


class DuckTypedBackend:
    def __init__(self, **_options):
        pass

    def send_messages(self, messages):
        DELIVERED.extend(messages)
        return len(messages)


class ProviderBackend(DuckTypedBackend, BaseEmailBackend):
    def open(self):
        raise AssertionError("open() must not be called")


@pytest.mark.parametrize(
    "backend", ["locmem", "console", "filebased", "ProviderBackend", "DuckTypedBackend"]
)
def test_every_backend_delivers_once(create_flow, backend, tmp_path, capsys):
    flow, mail.outbox = create_flow(), []
    DELIVERED.clear()
    name = BACKEND_PATH.format(backend) if backend.islower() else f"{__name__}.{backend}"
    messages = [(subject, "text", "a@example.com", ["b@example.com"]) for subject in "xy"]
    with override_settings(EMAIL_BACKEND=name, EMAIL_FILE_PATH=tmp_path):
        flow.compare(
            lambda: mail.send_mass_mail(messages),
            lambda: sum(mail.send_mail(*message) for message in messages),
        )
        assert flow.outcomes == ["match"]
    text = capsys.readouterr().out + "".join(path.read_text() for path in tmp_path.iterdir())
    assert len(mail.outbox) + len(DELIVERED) + text.count("Subject:") == 2


def test_provider_options_are_compared(create_flow):
    def send_receipt(template):
        message = mail.EmailMessage(to=["b@example.com"], connection=ProviderBackend())
        message.template_id = template
        return message.send()

    flow = create_flow(plaintext_paths=True)
    flow.compare(lambda: send_receipt(1), lambda: send_receipt(2))
    assert flow.line["paths"] == ["@.mail[0].options.template_id"]


LIVE = {}


def test_shadow_cannot_use_or_close_live_connection(create_flow, mailbox):
    def use_live_connection():
        LIVE["smtp"].sendmail("a@example.com", "b@example.com", "Subject: shadow\n\nhello")
        LIVE["smtp"].quit()
        LIVE["smtp"].close()
        LIVE["smtp"].mail("a@example.com")

    flow = create_flow()
    with smtplib.SMTP("127.0.0.1", mailbox.port, "localhost") as LIVE["smtp"]:
        flow.compare(lambda: None, use_live_connection)
        assert flow.outcomes == ["error"]
        LIVE["smtp"].sendmail("a@example.com", "b@example.com", "Subject: live\n\nhello")
    assert [b"live" in message.content for message in mailbox.received] == [True]


@pytest.mark.parametrize("client", [send_with_smtplib, send_with_django])
def test_allowed_server_receives_message(create_flow, mailbox, client):
    flow = create_flow(allow=[f"127.0.0.1:{mailbox.port}"])
    flow.compare(lambda _port: True, client, mailbox.port)
    assert (flow.outcomes, len(mailbox.received)) == (["match"], 1)
