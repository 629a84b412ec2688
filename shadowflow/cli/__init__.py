"""The `shadowflow` command. Only `replay` imports and runs the application's code."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from .._terminal import CommandError, print_error
lazy from ._decrypt import run_decrypt
lazy from ._keys import run_keygen
lazy from ._replay import run_replay
lazy from ._report import run_report  # imports the packages of the `report` extra

_LOG_HELP = "a log or an export; none or - for stdin"
_KEY_HELP = "a private key; repeatable. Its passphrase is SHADOWFLOW_KEY_PASSPHRASE, or prompted"
_TYPE_HELP = "a class that may be rebuilt; repeatable"
_RATE_HELP = "exit with 1 above this diff rate; 0 by default"


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see `{self.prog} --help`)")


def _parse_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (rate := float(text)) < 1:
            return rate
    raise argparse.ArgumentTypeError(f"expected at least 0 and below 1 (0.05 is 5%), got {text}")


def _parse_job_count(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")


def _parse_shard(text: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) and 0 < int(match[1]) <= int(match[2]):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, such as 1/4, got {text}")


def _add_replay_arguments(replay: argparse.ArgumentParser) -> None:
    add_argument, metavar = replay.add_argument, "MODULE:NAME"
    add_argument("corpus", metavar="CORPUS", help="a directory of corpus files")
    add_argument("--app", metavar=metavar, help="the WSGI application")
    add_argument("--function", metavar=metavar, help="the function")
    add_argument("--rules", metavar=metavar, help="a flow whose rules replace the stored ones")
    add_argument("--type", action="append", default=[], metavar=metavar, help=_TYPE_HELP)
    add_argument("--live-reads", action="store_true", help="make the reads that a case lacks")
    add_argument("--fail-above", type=_parse_rate, default=0, metavar="RATE", help=_RATE_HELP)
    add_argument("--jobs", type=_parse_job_count, default=1, metavar="N", help="use N processes")
    add_argument("--shard", type=_parse_shard, default=(1, 1), metavar="I/N", help="part I of N")
    add_argument("--log", metavar="FILE", help="also write a log, for `decrypt` and `report`")


def _create_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="shadowflow", description="Read logs, and replay a corpus.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    keygen = commands.add_parser("keygen", help="write a key pair, NAME.pem and NAME.pub.pem")
    keygen.add_argument("name", metavar="NAME")
    decrypt = commands.add_parser("decrypt", help="print the values in the logs' tokens")
    report = commands.add_parser("report", help="summarize each flow and milestone")
    replay = commands.add_parser("replay", help="run a corpus against this version of the code")
    _add_replay_arguments(replay)
    for command in decrypt, report:
        command.add_argument("logs", nargs="*", metavar="LOG", help=_LOG_HELP)
    for command in decrypt, report, replay:
        command.add_argument("--key", action="append", default=[], metavar="PEM", help=_KEY_HELP)
        command.add_argument("--flow", metavar="NAME", help="only this flow")
        command.add_argument("--milestone", metavar="NAME", help="only this milestone")
        command.add_argument("--json", action="store_true", help="print JSON")
    decrypt.add_argument("--unique", action="store_true", help="omit repeated causes and inputs")
    decrypt.add_argument("--full", action="store_true", help="do not truncate values")
    for command in report, replay:
        command.add_argument("--suggest", action="store_true", help="print patterns for `ignore`")
        command.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    return parser


def _run_command(options: argparse.Namespace) -> int:
    try:
        if options.command == "keygen":
            return run_keygen(options.name)
        if options.command == "replay":
            return run_replay(options)
        return run_decrypt(options) if options.command == "decrypt" else run_report(options)
    except ModuleNotFoundError as error:
        extra = "replay" if options.command == "replay" else "report"
        message = f"{options.command} needs {error.name}; install the extra: shadowflow[{extra}]"
        raise CommandError(message) from None


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run_command(_create_parser().parse_args(argv))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader exited, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 2
    except CommandError as error:
        print_error(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
