"""Pickles an object that holds a tokenizer, so that the copy gives exactly the same tokens."""

import copyreg
import io
import json
import pickle

from tokenizers import Tokenizer
from tokenizers.models import Unigram


def pickle_exactly(value: object) -> bytes | None:
    """None if no exact copy can be made, as when a model's own code puts a Python step in its tokenizer."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.dispatch_table = {**copyreg.dispatch_table, Tokenizer: lambda each: (_restore, (each.to_str(),))}
    try:
        pickler.dump(value)
        pickle.loads(stream.getvalue())
    except Exception:  # a tokenizer's own code may raise anything, and the Rust one raises nothing narrower
        return None
    return stream.getvalue()


def _restore(description: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(description)
    if isinstance(tokenizer.model, Unigram):
        # Its own JSON parser can be off in a score's last bit, which changes how a tie is split. Python's is exact.
        model = json.loads(description)["model"]
        vocabulary = [(token, score) for token, score in model["vocab"]]
        tokenizer.model = Unigram(vocabulary, model["unk_id"], model["byte_fallback"])
    if tokenizer.to_str() != description:
        raise pickle.UnpicklingError("The copy of the tokenizer differs from the original.")
    return tokenizer
