"""The table of the operations that a shadow may not perform, and the rule for each."""

import queue
from enum import Enum, auto

from . import sockets


class Rule(Enum):
    RECEIVER = auto()  # changes its object: blocked if a module or class variable holds that
    ARGUMENT = auto()  # the same, for its first argument
    LOCK = auto()  # allowed, and undone if the shadow is interrupted
    RESOURCE = auto()  # blocked unless the shadow created the object
    SOCKET = auto()  # see `sockets`
    DESCRIPTOR = auto()  # blocked if a variable holds its first argument, a file descriptor
    PATH = auto()  # changes a file from C: its path is checked like any other
    CLIENT = auto()  # other I/O from C: always blocked
    INTERPRETER = auto()  # blocked, and like a process if the serving function uses it
    SETTING = auto()  # changes the interpreter: always blocked
    SET_UP = auto()  # allowed only in lazy initialization; otherwise skipped if it is patched


RESOURCE_REASON = (
    "the shadow used a {} that it did not create; wrap the call in effects.reads or "
    "effects.writes, or list the object in share"
)
CLIENT_REASON = (
    "the shadow called {}, whose I/O is not recorded; wrap the call in effects.reads or "
    "effects.writes"
)
ALL_METHODS = "*"
_FILE_METHODS = """
    __enter__ __next__ close detach read read1 readinto readline readlines reconfigure seek truncate
    write writelines
"""
_QUEUE_METHODS = "close get get_nowait put put_nowait shutdown task_done"

MONITORED: list[tuple[Rule, str, str]] = [
    (
        Rule.RECEIVER,
        """
        builtins.list builtins.dict builtins.set builtins.bytearray collections.deque array.array
        collections.MutableMapping collections.MutableSequence collections.MutableSet
        """,
        """
        __delitem__ __iadd__ __ior__ __setitem__ add append appendleft clear difference_update
        discard extend extendleft insert intersection_update move_to_end pop popitem popleft remove
        reverse rotate setdefault sort subtract symmetric_difference_update update
        """,
    ),
    (Rule.RECEIVER, "builtins.object", "__delattr__ __next__ __setattr__"),
    (Rule.RECEIVER, "builtins.generator", "close send throw"),
    (Rule.RECEIVER, "numpy.ndarray", "fill partition put resize sort"),
    (Rule.RECEIVER, "_hashlib.HASH _hashlib.HMAC", "update"),
    (Rule.RECEIVER, "_random.Random numpy.RandomState numpy.Generator", ALL_METHODS),
    (
        Rule.RECEIVER,
        "xml.etree.Element configparser.RawConfigParser",
        "add_section append read set",
    ),
    (Rule.RECEIVER, "sched.scheduler threading.Timer", "cancel enter enterabs"),
    (Rule.RECEIVER, "functools._lru_cache_wrapper _weakrefset.WeakSet", "add cache_clear discard"),
    (Rule.LOCK, "_thread.lock _thread.RLock threading.Semaphore", "acquire release"),
    (Rule.ARGUMENT, "builtins", "delattr setattr"),
    (Rule.ARGUMENT, "_heapq", "heapify heappop heappush heappushpop heapreplace"),
    (Rule.ARGUMENT, "_bisect", "insort_left insort_right"),
    (Rule.ARGUMENT, "_operator", "delitem iadd ior setitem"),
    (Rule.ARGUMENT, "random", "shuffle"),
    (Rule.RESOURCE, "_io._IOBase tempfile._TemporaryFileWrapper mmap.mmap", _FILE_METHODS),
    (Rule.RESOURCE, "_csv.writer csv.DictWriter zipfile.ZipFile tarfile.TarFile", ALL_METHODS),
    (Rule.RESOURCE, "codecs.StreamWriter codecs.StreamReaderWriter", _FILE_METHODS),
    (Rule.RESOURCE, "_queue.SimpleQueue gevent.SimpleQueue gevent.Queue", _QUEUE_METHODS),
    (Rule.RESOURCE, "sqlite3.Connection sqlite3.Cursor", ALL_METHODS),
    (Rule.SOCKET, "_socket.socket", sockets.METHOD_NAMES),  # bound before it was patched
    (Rule.DESCRIPTOR, "posix nt", "close ftruncate lseek pwrite read write writev"),
    (
        Rule.CLIENT,
        """
        cimpl.Producer cimpl.Consumer cimpl._AdminClientImpl _pylibmc.client psycopg2.connection
        psycopg2.cursor _mysql.connection pyodbc.Connection pyodbc.Cursor pycurl.Curl zmq.Socket
        """,
        ALL_METHODS,
    ),
    (Rule.CLIENT, "pyodbc oracledb MySQLdb", "connect Connect"),
    (Rule.PATH, "lxml._ElementTree", "write write_c14n write_output"),
    (Rule.PATH, "polars.DataFrame", "write_csv write_ipc write_ndjson write_parquet"),
    (Rule.PATH, "pyarrow", "write_feather write_table"),
    (Rule.PATH, "posix", "mkfifo mknod"),
    (Rule.SETTING, "_signal signal", "alarm pthread_kill raise_signal setitimer signal"),
    (Rule.SETTING, "sys", "set_int_max_str_digits setrecursionlimit setswitchinterval"),
    (Rule.SETTING, "posix", "_exit abort nice setgid setuid umask"),
    (Rule.SETTING, "_socket", "setdefaulttimeout"),
    (Rule.SETTING, "gc", "disable enable freeze set_threshold"),
    (Rule.SETTING, "numpy", "seed set_state"),
    (Rule.SET_UP, "atexit", "register"),
    (Rule.SETTING, "time", "tzset"),
    (Rule.SETTING, "resource", "setrlimit"),
    (Rule.SETTING, "locale _locale", "setlocale"),
]
"""Checked where application code calls them, since most are in C and cannot be patched.

An owner is a package, or a class as `package.Class`, which includes its subclasses.
"""

PATCHED: list[tuple[Rule, str, str]] = [
    (Rule.RESOURCE, "multiprocessing.queues:Queue", "close get put"),
    (
        Rule.RESOURCE,
        "multiprocessing.connection:_ConnectionBase",
        "close recv recv_bytes send send_bytes",
    ),
    (Rule.RESOURCE, "multiprocessing.pool:Pool", "_check_running close terminate"),
    (Rule.RESOURCE, "asyncio.base_events:BaseEventLoop", "call_soon_threadsafe"),
    (Rule.RESOURCE, "pymemcache.pool:ObjectPool", "get"),
    (Rule.RESOURCE, "amqp.transport:_AbstractTransport", "close read_frame write"),
    (
        Rule.CLIENT,
        "grpc:UnaryUnaryMultiCallable grpc:StreamUnaryMultiCallable",
        "__call__ future with_call",
    ),
    (Rule.CLIENT, "grpc:UnaryStreamMultiCallable grpc:StreamStreamMultiCallable", "__call__"),
    (Rule.INTERPRETER, "concurrent.interpreters:Interpreter", "call call_in_thread exec"),
    (Rule.INTERPRETER, "concurrent.futures.interpreter:InterpreterPoolExecutor", "submit"),
    (Rule.SET_UP, "logging:Logger", "addFilter addHandler removeFilter removeHandler setLevel"),
    (Rule.SET_UP, "logging", "basicConfig disable"),
    (Rule.SET_UP, "logging.config", "dictConfig fileConfig"),
]
"""Written in Python, so they are checked wherever they are called. An owner is as for a `Patch`."""

if queue.Queue.__module__ == "queue":  # gevent's replacement is a C class
    PATCHED.append((Rule.RESOURCE, "queue:Queue", "shutdown task_done"))  # see also `threads`
