"""Runs a decoder without its process, for tests of what it reads and not of its limits."""

import io
import pickle
import warnings
from unittest import mock

from megatune_engine.data.fields.names import PART_OF


def replies_of(decoder, content):
    with mock.patch("resource.setrlimit"), warnings.catch_warnings():
        replies = decoder(io.BytesIO(content), len(content), set(PART_OF)).replies("file's")
        return list(filter(None, map(pickle.loads, replies)))
