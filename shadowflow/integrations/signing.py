"""Replays the timestamps in a signature or an archive, where the clock rule cannot see them."""

from typing import Any

from .._recording.nondeterminism import replay_module_results, replay_results, replay_timestamps
from .base import Integration
from .web.stored_calls import declare_secret, store_results


def _get_jwt_inputs(
    _jws: Any, jwt: Any, key: Any = None, algorithms: Any = None, options: Any = None, **_: Any
) -> object:
    return declare_secret(jwt), algorithms, options


INTEGRATION = Integration(
    patches=[
        replay_results("itsdangerous.timed:TimestampSigner", "get_timestamp"),
        replay_results("django.core.signing:TimestampSigner", "timestamp"),
        replay_results("django.contrib.auth.tokens:PasswordResetTokenGenerator", "_now"),
        *(replay_module_results(name, "time.time") for name in ("gzip", "zipfile")),
        replay_timestamps("jwt.api_jws:PyJWS", "encode", 1),
        store_results("jwt.api_jws:PyJWS", "decode_complete", _get_jwt_inputs),
    ]
)
