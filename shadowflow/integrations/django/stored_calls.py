"""Django's checks of credentials and its process-wide caches, whose results a case stores."""

from functools import partial
from typing import Any

lazy from django.conf import settings

from ..web.stored_calls import declare_secret, store_results

_CSRF = "django.middleware.csrf"
_HASHERS = "django.contrib.auth.hashers"
_SIGNER = "django.core.signing:Signer"
_TOKEN_GENERATOR = "django.contrib.auth.tokens:PasswordResetTokenGenerator"
_CONTENT_TYPES = "django.contrib.contenttypes.models:ContentTypeManager"

_store_secrets = partial(store_results, returns_secret=True)
_store_cached_rows = partial(store_results, is_cached=True)


def _get_password_inputs(password: Any, *args: Any, **kwargs: Any) -> object:
    return declare_secret(password), args, kwargs


def _get_site_inputs(_manager: Any, request: Any = None) -> object:
    return getattr(settings, "SITE_ID", None) or request.get_host()


PATCHES = [
    _store_secrets(_CSRF, "_get_new_csrf_string", tuple),
    _store_secrets(_CSRF, "_mask_cipher_secret", declare_secret),
    store_results(_CSRF, "_does_token_match", lambda *tokens: [*map(declare_secret, tokens)]),
    store_results(_HASHERS, "verify_password", _get_password_inputs),
    store_results(
        f"{_HASHERS}:BasePasswordHasher",
        "encode",
        lambda hasher, *args, **kwargs: (hasher.algorithm, _get_password_inputs(*args, **kwargs)),
        includes_subclasses=True,
    ),
    _store_secrets(
        "django.contrib.auth.base_user:AbstractBaseUser",
        "get_session_auth_hash",
        lambda user: (user.pk, vars(user)["password"]),
    ),
    _store_secrets(
        _TOKEN_GENERATOR, "make_token", lambda generator, user: (generator.key_salt, user.pk)
    ),
    store_results(
        _TOKEN_GENERATOR,
        "check_token",
        lambda generator, user, token: (generator.key_salt, user.pk, declare_secret(token)),
    ),
    _store_secrets(_SIGNER, "sign", lambda signer, value: (signer.algorithm, signer.salt, value)),
    store_results(
        _SIGNER,
        "unsign",
        lambda signer, signed_value: (signer.algorithm, signer.salt, declare_secret(signed_value)),
    ),
    _store_cached_rows(
        _CONTENT_TYPES, "_get_from_cache", lambda manager, options: (manager.db, options.label)
    ),
    _store_cached_rows(_CONTENT_TYPES, "get_for_id", lambda manager, id: (manager.db, id)),
    _store_cached_rows(
        _CONTENT_TYPES,
        "get_by_natural_key",
        lambda manager, app_label, model: (manager.db, app_label, model),
    ),
    _store_cached_rows("django.contrib.sites.models:SiteManager", "get_current", _get_site_inputs),
]
