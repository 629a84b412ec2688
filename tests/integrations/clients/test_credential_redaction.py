"""Which names are credentials, and how they are removed from an HTTP request."""

import json

import pytest
import requests

from shadowflow import NoopEncryptionService, ShadowFlow
from shadowflow._recording.redaction import contains_credential, is_credential_name, redact_url
from shadowflow.testing import load_cases, run_suite

CREDENTIAL_NAMES = """
    password new_password1 passWord user[password] passphrase pwd db_pass client_secret
    X-Amz-Credential csrfmiddlewaretoken X-XSRF-TOKEN Authorization auth auth_code jwt key apikey
    apiKey APIKey api-key subscription-key AWSAccessKeyId appid token session_token accesstoken
    sessionid session_key otp X-Otp HTTP_X_OTP cvv cvc sig X-Goog-Signature Cookie dsn
"""
FIELD_NAMES = """
    author keyword monkey concert passenger signal token_count max_tokens session_date sort_key
    page_token nextPageToken Idempotency-Key WWW-Authenticate footprint
"""


@pytest.mark.parametrize("name", CREDENTIAL_NAMES.split())
def test_credential_name(name):
    assert is_credential_name(name)
    assert is_credential_name(name, is_header=True)


@pytest.mark.parametrize("name", FIELD_NAMES.split())
def test_ordinary_field_name(name):
    assert not is_credential_name(name)


def test_contains_credential():
    for text in "amqp://ann:1@host", "host=db Password=1", "UID=ann;PWD=1", "db_pass=1", "a-secret":
        assert contains_credential(text)
    for text in "orders", "https://host/passengers", "key-events", "":
        assert not contains_credential(text)


def test_any_part_of_header_name_counts():
    for name in "X-Auth-User", "X-Session-Info", "X-Sitekey", "X-Forwarded-Client-Cert-Chain":
        assert is_credential_name(name, is_header=True)
    for name in "Idempotency-Key", "HTTP_IDEMPOTENCY_KEY", "WWW-Authenticate", "X-Tenant":
        assert not is_credential_name(name, is_header=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://ann:1@host/a?q=a+b&key=1#token=2", "http://host/a?q=a+b&key=masked#token=masked"),
        ("/a?user%5Bkey%5D=1&page=2", "/a?user%5Bkey%5D=masked&page=2"),
        ("/a?next=/b?token=1;sig=2&q=", "/a?next=/b?token=masked&q="),
        ('</a?session_token=1>; rel="next"', '</a?session_token=masked>; rel="next"'),
    ],
)
def test_redact_url(text, expected):
    assert redact_url(text) == expected == redact_url(expected)


@pytest.mark.parametrize("is_older_case", [False, True])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_case_replays_without_query_credential(
    create_flow, server, tmp_path, method, is_older_case
):
    def fetch_data():
        return requests.request(method, f"{server.url}/data?session_token=hunter2").json()

    flow = create_flow(encryption=NoopEncryptionService(), capture_inputs=True)
    flow.compare(fetch_data, lambda: "wrong")
    text = json.dumps(flow.payload)
    assert "hunter2" not in text
    if is_older_case:  # stored by a release that did not recognize the name
        text = text.replace("session_token=masked", "session_token=hunter2")
    (path := tmp_path / "cases.jsonl").write_text(text)
    [comparison] = run_suite(ShadowFlow("test", 0), fetch_data, fetch_data, load_cases(path))
    assert (comparison.outcome, len(server.received)) == ("match", 1)
