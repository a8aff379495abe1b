"""Reads a reply as the model writes it: its reasoning, its answer and its tool calls.

transformers' response parser does the splitting. It follows a *response template*, which names the delimiters of
each part. Few models ship one, so `template.py` derives it from what the chat template makes of a few *probes*:
replies whose parts are placeholders, so that the text around each part is its delimiters.
"""

from megatune_engine.generation.responses.parser import ReplyParser

__all__ = ["ReplyParser"]
