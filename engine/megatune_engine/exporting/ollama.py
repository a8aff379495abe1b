"""An Ollama Modelfile for a GGUF file.

Older releases of Ollama read no Jinja. Given no Go template they guess one, or send the bare prompt. So this writes
one: it renders a dummy conversation with the model's own template, and copies the text around each message.
"""

import json
from collections.abc import Sequence

from megatune_engine.data.rendering.template import ChatTemplate
from megatune_engine.errors import DataError
from megatune_engine.reports import Message, Reporter

_CONTENT = "qz7content"
_THREE_TURNS = ("user", "assistant", "user", "assistant", "user")
_GO_TEMPLATE = """\
{{- if .System }}{{ %(before_system)s }}{{ .System }}{{ %(after_system)s }}
{{- else }}{{ %(start)s }}
{{- end }}
{{- range $index, $_ := .Messages }}
  {{- $last := eq (len (slice $.Messages $index)) 1 }}
  {{- if eq .Role "user" }}{{ .Content }}
    {{- if $last }}{{ %(generation_prompt)s }}{{ else }}{{ %(after_user)s }}{{ end }}
  {{- else if eq .Role "assistant" }}{{ .Content }}
    {{- if not $last }}{{ %(after_reply)s }}{{ end }}
  {{- end }}
{{- end }}"""


def render_modelfile(
    gguf_name: str, template: ChatTemplate, added_bos: str, stops: Sequence[str], report: Reporter
) -> str:
    """`added_bos` is the token that Ollama's tokenizer puts first by itself, or empty."""
    lines = [f"FROM ./{gguf_name}"]
    if go_template := _go_template(template, added_bos):
        lines.append(f'TEMPLATE """{go_template}"""')
    else:
        text = "The Modelfile has no TEMPLATE, as this chat template does not write every turn alike."
        report(Message(f"{text} It needs a release of Ollama that reads the GGUF file's own.", "warn"))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    return "\n".join(lines) + "\n"


def _go_template(template: ChatTemplate, added_bos: str) -> str | None:
    """None unless it gives the same prompts as `template`, for one turn and for three."""

    def around(*roles: str) -> list[str]:
        """The text before, between and after such messages. Empty where the template refuses or drops one."""
        messages = [{"role": role, "content": _CONTENT} for role in roles]
        try:
            text = template.render(messages, add_generation_prompt=True)
        except DataError:
            return []
        parts = text.removeprefix(added_bos).split(_CONTENT)
        return parts if len(parts) == len(roles) + 1 else []

    if not (plain := around(*_THREE_TURNS)):
        return None
    start, after_user, after_reply, *_, generation_prompt = plain
    turns = [after_user, after_reply, after_user, after_reply, generation_prompt]
    if plain != [start, *turns] or around("user") != [start, generation_prompt]:
        return None
    # A template with no place for a system message gets it as the start of the first question.
    before_system, after_system = start, "\n\n"
    if with_system := around("system", "user"):
        before_system, after_system, _ = with_system
        if around("system", *_THREE_TURNS) != [before_system, after_system, *turns]:
            return None
    texts = {
        "start": start,
        "before_system": before_system,
        "after_system": after_system,
        "after_user": after_user,
        "after_reply": after_reply,
        "generation_prompt": generation_prompt,
    }
    # A JSON string is a Go string too. Inside one, neither braces nor quotes mean anything to Ollama.
    return _GO_TEMPLATE % {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}
