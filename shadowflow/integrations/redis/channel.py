"""Classifies Redis commands.

A request has the `command`, its `args` as bytes, the `server` and its `db`, and the `options`,
`decode` and `format` that determine how the client parses the response.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..._recording.allowlist import Allowlist
from ..._recording.channel import Channel, MatchedWrite, Target, Write
from ..._recording.redaction import mask_secret
from ..._recording.replayer import get_replayer
from ..._values.decoding import decode_text, parse_json
from ..._values.paths import UnreadableError

_PARSER_FIELDS = "decode", "format", "options"
_OTHER_FORMAT = (
    "the response to a Redis write was recorded in another format; give both clients the same "
    "protocol, decode_responses and response callbacks"
)


def _parse_commands(text: str) -> set[str]:
    return {name.replace("|", " ") for name in text.split()}


# Any command that is not listed as a read is a write, including `EVAL` and blocking commands.
# A keyless read does not name the keys that it depends on.
_KEYLESS_READS = _parse_commands("""
    CLUSTER|INFO CLUSTER|KEYSLOT CLUSTER|NODES CLUSTER|SHARDS CLUSTER|SLOTS COMMAND CONFIG|GET
    DBSIZE ECHO EVALSHA_RO EVAL_RO FCALL_RO FT.AGGREGATE FT.EXPLAIN FT.HYBRID FT.INFO FT.SEARCH
    FT.SPELLCHECK FT.TAGVALS FT._LIST FUNCTION|LIST INFO KEYS LASTSAVE LOLWUT MEMORY|STATS PING
    PUBSUB|CHANNELS PUBSUB|NUMPAT PUBSUB|NUMSUB PUBSUB|SHARDCHANNELS PUBSUB|SHARDNUMSUB RANDOMKEY
    ROLE SCAN SCRIPT|EXISTS SENTINEL|GET-MASTER-ADDR-BY-NAME SENTINEL|MASTER SENTINEL|MASTERS
    SENTINEL|REPLICAS SENTINEL|SENTINELS SENTINEL|SLAVES SORT_RO TIME TS.MGET TS.MRANGE TS.MREVRANGE
    TS.QUERYINDEX
""")
_READS = _KEYLESS_READS | _parse_commands("""
    BF.CARD BF.EXISTS BF.INFO BF.MEXISTS BITCOUNT BITFIELD_RO BITPOS CF.COUNT CF.EXISTS CF.INFO
    CF.MEXISTS CMS.INFO CMS.QUERY DIGEST DUMP EXISTS EXPIRETIME FT.SUGGET FT.SUGLEN GEODIST GEOHASH
    GEOPOS GEORADIUSBYMEMBER_RO GEORADIUS_RO GEOSEARCH GET GETBIT GETRANGE HEXISTS HEXPIRETIME HGET
    HGETALL HKEYS HLEN HMGET HPEXPIRETIME HPTTL HRANDFIELD HSCAN HSTRLEN HTTL HVALS JSON.ARRINDEX
    JSON.ARRLEN JSON.GET JSON.MGET JSON.OBJKEYS JSON.OBJLEN JSON.RESP JSON.STRLEN JSON.TYPE LCS
    LINDEX LLEN LPOS LRANGE MEMORY|USAGE MGET OBJECT|ENCODING OBJECT|FREQ OBJECT|IDLETIME
    OBJECT|REFCOUNT PEXPIRETIME PFCOUNT PTTL SCARD SDIFF SINTER SINTERCARD SISMEMBER SMEMBERS
    SMISMEMBER SRANDMEMBER SSCAN STRLEN SUBSTR SUNION TDIGEST.CDF TDIGEST.INFO TDIGEST.MAX
    TDIGEST.MIN TDIGEST.QUANTILE TDIGEST.RANK TOPK.COUNT TOPK.INFO TOPK.LIST TOPK.QUERY TOUCH TS.GET
    TS.INFO TS.RANGE TS.REVRANGE TTL TYPE VCARD VDIM VEMB VGETATTR VINFO VISMEMBER VLINKS
    VRANDMEMBER VRANGE VSIM XINFO|CONSUMERS XINFO|GROUPS XINFO|STREAM XLEN XPENDING XRANGE XREAD
    XREVRANGE ZCARD ZCOUNT ZDIFF ZINTER ZINTERCARD ZLEXCOUNT ZMSCORE ZRANDMEMBER ZRANGE ZRANGEBYLEX
    ZRANGEBYSCORE ZRANK ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE ZREVRANK ZSCAN ZSCORE ZUNION
""")
_SINGLE_KEY_WRITES = _parse_commands("""
    APPEND DECR DECRBY EXPIRE EXPIREAT GEOADD GETDEL GETEX GETSET HDEL HINCRBY HINCRBYFLOAT HMSET
    HSET HSETNX INCR INCRBY INCRBYFLOAT JSON.DEL JSON.SET LINSERT LPOP LPUSH LREM LSET LTRIM
    PERSIST PEXPIRE PEXPIREAT PFADD PSETEX PUBLISH RPOP RPUSH SADD SET SETBIT SETEX SETNX SETRANGE
    SPOP SREM XACK XADD XDEL XTRIM ZADD ZINCRBY ZPOPMAX ZPOPMIN ZREM ZREMRANGEBYRANK
    ZREMRANGEBYSCORE
""")
_INFALLIBLE_WRITES = {"SET", "SETEX", "PSETEX", "MSET", "HMSET", "LTRIM"}
_SET_CONDITIONS = {b"NX", b"XX", b"GET", b"IFEQ", b"IFNE", b"IFDEQ", b"IFDNE"}
_EXPIRY_OPTIONS = {"SETEX": b"EX", "PSETEX": b"PX"}
_FIRST_PAIR_INDEXES = {"MSET": 0, "HSET": 1, "HMSET": 1}
# Their arguments are parsed as JSON. Elsewhere formatting matters: it distinguishes set members.
_VALUE_WRITES = _INFALLIBLE_WRITES | _parse_commands("SETNX HSET LPUSH RPUSH PUBLISH XADD JSON.SET")
_CREDENTIAL_COMMANDS = {"ACL", "AUTH", "CONFIG", "HELLO", "MIGRATE", "SENTINEL"}


def _parse_value(argument: bytes) -> object:
    if argument.startswith((b"{", b"[")):
        with suppress(ValueError, RecursionError):
            return parse_json(argument)
    return decode_text(argument)


def _parse_arguments(command: str, args: list[bytes]) -> list[object]:
    if command in _CREDENTIAL_COMMANDS:
        return [*map(mask_secret, args)]
    parse = _parse_value if command in _VALUE_WRITES else decode_text
    start = _FIRST_PAIR_INDEXES.get(command)
    if start is None or (len(args) - start) % 2:
        return [*map(decode_text, args[:1]), *map(parse, args[1:])]
    pairs = zip(map(decode_text, args[start::2]), map(parse, args[start + 1 :: 2]), strict=True)
    return [*map(decode_text, args[:start]), dict(pairs)]


def _is_read(command: str, args: list[bytes]) -> bool:
    if command == "XREAD":
        return b"BLOCK" not in map(bytes.upper, args)
    return command in _READS or bool(
        args and f"{command} {decode_text(args[0].upper())!s}" in _READS
    )


def redact_request(request: Any) -> dict[str, Any]:
    """This also removes the server, because a case is replayed with another server or none."""
    args = [] if request["command"] in _CREDENTIAL_COMMANDS else request["args"]
    return {**request, "args": args, "server": None, "masked": True}


class _RedisChannel(Channel):
    name = "redis"

    def get_writes(self, request: Any) -> Sequence[Write] | None:
        command, args = request["command"], request["args"]
        if _is_read(command, args):
            return None
        if command in _EXPIRY_OPTIONS and len(args) == 3:  # an older form of `SET`
            name, lifetime, value = args
            command, args = "SET", [name, value, _EXPIRY_OPTIONS[command], lifetime]
        content = {"command": command, "args": _parse_arguments(command, args)}
        content |= {"server": request["server"], "db": request["db"]}
        deletes_one_key = command in ("DEL", "UNLINK") and len(args) == 1
        has_one_key = deletes_one_key or command in _SINGLE_KEY_WRITES
        key = (args[0].decode("latin-1"),) if args and has_one_key else ()
        return [Write(("redis",), content, (command, key), key)]

    def get_identity(self, request: Any) -> object:
        return {**request, "args": list(map(decode_text, request["args"]))}

    def is_affected_by(self, request: Any, target: Target) -> bool:
        """`target` includes the key if the write can change only one."""
        if target[0] != self.name:
            return False
        affects_any_key = len(target) == 1 or request["command"] in _KEYLESS_READS
        return affects_any_key or target[1].encode("latin-1") in request["args"]

    def is_allowed(self, request: Any, allowlist: Allowlist) -> bool:
        host, port = request["server"] or (None, None)
        if allowlist.allows_everything or not host:
            return allowlist.allows_everything
        if host.startswith("/"):  # a Unix socket
            return allowlist.covers_path(host)
        return allowlist.covers_address(host, port)

    def build_response(self, request: Any, matches: Sequence[MatchedWrite | None]) -> Any:
        is_infallible = not matches[0] and request["command"] in _INFALLIBLE_WRITES
        if is_infallible and _SET_CONDITIONS.isdisjoint(map(bytes.upper, request["args"][2:])):
            return True
        response = super().build_response(request, matches)
        # Only these types are the same in every format.
        if matches[0] and not isinstance(response, int | None) and (replayer := get_replayer()):
            recorded = matches[0].interaction.request
            if any(recorded.get(name) != request.get(name) for name in _PARSER_FIELDS):
                replayer.abort_replay(UnreadableError(_OTHER_FORMAT, has_path=False))
        return response

    def redact_for_case(self, request: Any, response: Any) -> tuple[Any, Any]:
        if request["command"] in _CREDENTIAL_COMMANDS and isinstance(response, dict):
            names = [name for name in response if not re.search("pass|auth", str(name))]
            response = {name: response[name] for name in names}
        elif request["command"] == "ACL":
            response = None
        return redact_request(request), response


REDIS = _RedisChannel()
