"""Inspects what a corpus stores."""

from base64 import b64decode

import pytest

from shadowflow._experiment.corpus_files import read_corpus


def _iterate_texts(data):
    match data:
        case {"$bytes": text}:
            yield bytes.fromhex(text).decode("latin-1")
        case {"body": [text, _, _]}:
            yield b64decode(text).decode("latin-1")
        case dict():
            yield from _iterate_texts([*data, *data.values()])
        case list():
            for item in data:
                yield from _iterate_texts(item)
        case _:
            yield str(data)


def read_corpus_text(directory, private_key):
    """Return every string in the corpus, including those in bytes and in response bodies."""
    return "\n".join(_iterate_texts(list(read_corpus(directory, [private_key], pytest.fail))))
