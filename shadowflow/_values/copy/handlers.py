"""The copy functions, by `package.Class`, that override the default for a class's structure."""

import threading
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from . import standard, third_party
from .copier import create_placeholder, share_original

# The groups are: language and runtime objects, loggers, applications, caches, recorded clients,
# telemetry, and immutable classes that are written in C.
_SHARED_CLASSES = """
    builtins.type builtins.module builtins.slice builtins.ellipsis builtins.method_descriptor
    builtins.wrapper_descriptor types.GenericAlias builtins.lazy_import datetime.tzinfo re.Match
    builtins.PyCapsule builtins.code builtins.property builtins.staticmethod builtins.classmethod
    builtins.NotImplementedType builtins.getset_descriptor builtins.member_descriptor
    _contextvars.ContextVar _struct.Struct ssl.SSLContext random.SystemRandom os._Environ
    builtins.sentinel typing_extensions.Sentinel unittest._SentinelObject sqlalchemy.symbol
    threading.Event concurrent.Executor shadowflow.ShadowFlow shadowflow.ShadowRun

    logging.Logger logging.LoggerAdapter logging.Handler loguru.Logger
    structlog.BoundLoggerBase structlog.BoundLoggerLazyProxy

    flask.Scaffold flask_sqlalchemy.SQLAlchemy jinja2.Environment jinja2.Template
    django.BaseHandler django.Apps django.AppConfig django.AdminSite django.Options django.Signal
    django.URLResolver django.URLPattern django.Engine django.BaseEngine
    celery.Celery celery.Task celery.Proxy blinker.Signal

    django.BaseCache django.BaseConnectionHandler django.ConnectionProxy
    flask_caching.Cache cachelib.BaseCache

    requests.BaseAdapter httpx.Client httpx.BaseTransport urllib3.PoolManager urllib3.ConnectionPool
    httpx2.Client httpx2.BaseTransport
    urllib.OpenerDirector botocore.BaseClient botocore.Session boto3.Session boto3.ResourceMeta
    redis.Redis redis.RedisCluster redis.Sentinel redis.ConnectionPool

    prometheus_client.MetricWrapperBase opentelemetry.Tracer opentelemetry.Instrument
    ddtrace.Tracer

    _json.Scanner pydantic_core.SchemaValidator pydantic_core.SchemaSerializer polars.Expr
    sqlite3.Row lxml.XPath lxml.XSLT cryptography.Fernet cryptography.AESGCM
    cryptography.ChaCha20Poly1305 numpy.dtype numpy.ufunc numpy.generic pandas.NAType
    pydantic_core.Url pydantic_core.MultiHostUrl
"""
# These are written in Python, but a copy would be disconnected from the threads that use them.
_RESOURCE_CLASSES = """
    queue.Queue multiprocessing.Queue multiprocessing.SimpleQueue multiprocessing.BaseProcess
    multiprocessing.SemLock multiprocessing.BaseProxy threading.Thread threading.Barrier
    concurrent.Future asyncio.AbstractEventLoop weakref.finalize contextlib._BaseExitStack
    psycopg_pool.BasePool psycopg2.AbstractConnectionPool pymysql.Connection sqlalchemy.Pool
"""

COPY_FUNCTIONS: dict[str, Any] = {
    **dict.fromkeys(_SHARED_CLASSES.split(), share_original),
    **dict.fromkeys(_RESOURCE_CLASSES.split(), create_placeholder),
    "builtins.function": standard.copy_function,
    "builtins.method": standard.copy_method,
    "builtins.builtin_function_or_method": standard.copy_native_method,
    "builtins.method-wrapper": standard.copy_native_method,
    "functools.partial": standard.copy_partial,
    "functools._lru_cache_wrapper": standard.copy_lru_cache,
    "_wrappers.ObjectProxy": third_party.copy_wrapt_proxy,
    "_wrappers.PartialCallableObjectProxy": create_placeholder,  # its arguments are held in C
    "_wrappers.FunctionWrapper": third_party.copy_wrapt_function,
    "_wrappers.BoundFunctionWrapper": third_party.copy_wrapt_method,
    # Locks
    "_thread.lock": lambda _copier, _lock: threading.Lock(),
    "_thread.RLock": lambda _copier, _lock: threading.RLock(),
    "threading._RLock": lambda _copier, _lock: threading.RLock(),
    "gevent.LockType": lambda _copier, _lock: threading.Lock(),
    "threading.Condition": lambda copier, value: threading.Condition(copier.copy(value._lock)),
    "threading.Semaphore": standard.copy_semaphore,
    "_thread._local": standard.copy_thread_local,
    "gevent.local": standard.copy_thread_local,
    # Weak references
    "weakref.ReferenceType": standard.copy_weak_reference,
    "weakref.ProxyType": standard.copy_weak_proxy,
    "weakref.CallableProxyType": standard.copy_weak_proxy,
    "_weakrefset.WeakSet": partial(standard.copy_weak_collection, WeakSet),
    "weakref.WeakKeyDictionary": partial(standard.copy_weak_collection, WeakKeyDictionary),
    "weakref.WeakValueDictionary": partial(standard.copy_weak_collection, WeakValueDictionary),
    # The standard library's data
    "builtins.bytearray": standard.copy_bytearray,
    "builtins.memoryview": standard.copy_memoryview,
    "builtins.mappingproxy": standard.copy_mapping_proxy,
    "builtins.dict_keys": lambda copier, view: copier.copy(dict.fromkeys(view)).keys(),
    "builtins.dict_values": lambda copier, view: copier.copy(dict(enumerate(view))).values(),
    "builtins.dict_items": lambda copier, view: copier.copy(dict(view)).items(),
    "array.array": standard.copy_typed_array,
    "decimal.Context": lambda _copier, context: context.copy(),
    **dict.fromkeys(
        ("_hashlib.HASH", "_hashlib.HMAC", "lxml._BaseParser"), lambda _copier, value: value.copy()
    ),
    "random.Random": standard.copy_random,
    "types.SimpleNamespace": standard.copy_namespace,
    "xml.etree.Element": standard.copy_element,
    # Other libraries' data
    "numpy.ndarray": third_party.copy_array,
    "numpy.void": third_party.copy_array,
    "pandas.NDFrame": third_party.copy_pandas,
    "pandas.Index": lambda _copier, index: index.copy(),
    **dict.fromkeys(
        ("polars.DataFrame", "polars.Series", "polars.LazyFrame"), third_party.copy_polars
    ),
    **dict.fromkeys(
        ("pyarrow._Tabular", "pyarrow.Array", "pyarrow.ChunkedArray"), third_party.share_arrow
    ),
    "google.protobuf.Message": third_party.copy_protobuf,
    "lxml._Element": third_party.copy_lxml,
    "lxml._ElementTree": third_party.copy_lxml_tree,
    "lxml._ElementUnicodeResult": third_party.copy_lxml_text,
    "PIL.Image": third_party.copy_image,
    "builtins.ImagingCore": third_party.copy_pixels,
    # Its finalizer only clears its cache. `peers` refers to every other row of the same query.
    "django.ModelState": partial(third_party.copy_with_overrides, {"peers": ()}),
    "psycopg.Error": third_party.copy_psycopg_error,
    # Clients that have per-operation state
    "smtplib.SMTP": partial(third_party.copy_with_overrides, {"sock": None, "file": None}),
    "redis.Pipeline": partial(third_party.copy_with_overrides, {"connection": None}),
    "redis.ClusterPipeline": create_placeholder,
}
