"""Which field of a row plays which part: as `columns` says, and otherwise by its name."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from megatune_engine.catalog import methods_for
from megatune_engine.data.fields.names import LABEL_NAMES, PART_OF, PARTS, SPEAKERS, normalize_name
from megatune_engine.data.fields.objects import decoded, normalized
from megatune_engine.data.findings import excerpt
from megatune_engine.errors import ConfigError, DataError

_OPTIONAL = {"system", "history", "input", "reasoning", "tools"}
_BESIDE_SPEAKERS = _OPTIONAL - {"input"} | {"label"}
_FIELDS_SHOWN = 12
_CONTENTS_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["']parts["']\s*:""", re.DOTALL)


class Columns:
    def __init__(self, columns: Mapping[str, str], *, labelled: bool) -> None:
        self._part_of = PART_OF | dict.fromkeys(LABEL_NAMES if labelled else (), "label")
        self.mapped: dict[str, str] = {}  # part: the field that the user gave it
        for key, field in columns.items():
            part = self._part_of.get(normalize_name(key), normalize_name(key))
            if part == "label" and not labelled:
                raise ConfigError(
                    f"columns maps label, which only the method {methods_for('labelled')} reads. To learn "
                    'a class as the reply, map it as in {"completion": "FIELD"}.',
                    param="columns",
                )
            if part not in PARTS:
                raise ConfigError(
                    f"columns has the unknown key {excerpt(key)}. Each key is one of {', '.join(PARTS)}, and "
                    "its value is the name of a field in the file.",
                    param="columns",
                )
            if self.mapped.setdefault(part, field) != field:
                raise ConfigError(f"columns names two fields for {part}.", param="columns")
        self._maps_undesirable = "undesirable" in map(normalize_name, columns)
        self._taken = {normalize_name(field) for field in self.mapped.values()}
        # A prompt that the user names is the whole prompt: no other field replaces it or adds to it.
        self._settled = {*self.mapped, *(("messages", "input") if "prompt" in self.mapped else ())}

    @property
    def known_fields(self) -> list[str]:
        """Those that play a part, which help to find a table's header."""
        return [*self._part_of, *self.mapped.values()]

    def parts(self, fields: dict[str, Any]) -> "Parts":
        candidates: dict[str, list[str]] = {}
        for name, value in fields.items():
            normal = normalize_name(name)
            part = self._part_of.get(normal) or _part_by_shape(normal, value)
            if part and value is not None and part not in self._settled and normal not in self._taken:
                candidates.setdefault(part, []).append(name)
        for part, field in self.mapped.items():
            names = _spellings_of(field, fields)
            if not names and part not in _OPTIONAL:
                raise DataError(f"columns takes {part} from {excerpt(field)}; the row has {listing(fields)}")
            candidates[part] = [name for name in names if fields[name] is not None]
        if candidates.keys() <= _BESIDE_SPEAKERS:
            candidates.update(self._speakers(fields))
        return Parts(fields, candidates, self.mapped, self._maps_undesirable)

    def _speakers(self, fields: dict[str, Any]) -> dict[str, list[str]]:
        """A row that is one turn, as {human, assistant}. Beside other parts, such fields are metadata."""
        speakers: dict[str, list[str]] = {}
        for name, value in fields.items():
            normal = normalize_name(name)
            if normal in SPEAKERS and value is not None and normal not in self._taken:
                speakers.setdefault(SPEAKERS[normal], []).append(name)
        return speakers if len(speakers) == 2 else {}


class Parts:
    """One row by its parts. It remembers which fields were used, so that the rest can be reported."""

    def __init__(
        self,
        fields: dict[str, Any],
        candidates: dict[str, list[str]],
        mapped: Collection[str],
        maps_undesirable: bool,
    ) -> None:
        self.fields = fields
        self.mapped = mapped  # the parts that `columns` names
        self.maps_undesirable = maps_undesirable  # as in {"undesirable": "flagged"}, where true is bad
        self._candidates = candidates
        self._part_names = {name for names in candidates.values() for name in names}
        self._used: set[str] = set()

    def __contains__(self, part: str) -> bool:
        return bool(self._candidates.get(part))

    def take(self, part: str) -> Any:
        """The value, or None. Fields that claim the same part must agree."""
        names = self._candidates.get(part)
        if not names:
            return None
        self._used.update(names)
        first, *others = [name for name in names if self.fields[name] != ""] or names
        for other in others:
            if self.fields[other] != self.fields[first]:
                raise DataError(
                    f"both {excerpt(first)} and {excerpt(other)} could be the {part}. Choose with columns, as "
                    f'in {{"{part}": "{first}"}}'
                )
        return self.fields[first]

    def fields_of(self, part: str) -> list[str]:
        return self._candidates.get(part, [])

    def mark_used(self, name: str) -> None:
        self._used.add(name)

    def is_part(self, name: str) -> bool:
        return name in self._part_names

    def unused(self) -> list[str]:
        return [name for name, value in self.fields.items() if name not in self._used and value is not None]


def listing(fields: Collection[str]) -> str:
    names = [excerpt(name) for name in fields]
    more = ", ..." if len(names) > _FIELDS_SHOWN else ""
    label = "the field" if len(names) == 1 else "the fields"
    return f"{label} {', '.join(names[:_FIELDS_SHOWN])}{more}" if names else "no fields"


def _spellings_of(field: str, names: Collection[str]) -> list[str]:
    """The exact name if the row has it. Otherwise those that differ from it only in case or spacing."""
    if field in names:
        return [field]
    wanted = normalize_name(field)
    return [name for name in names if normalize_name(name) == wanted]


def _part_by_shape(name: str, value: Any) -> str | None:
    """Gemini's `contents` and Bedrock's `toolConfig`. Other files use these names for other things."""
    if name == "contents":
        if isinstance(value, str):
            return "messages" if _CONTENTS_AS_TEXT.match(value) else None
        entries = value if isinstance(value, list) else [value]
        return "messages" if any("parts" in normalized(entry) for entry in entries) else None
    if name == "tool_config" and "tools" in normalized(decoded(value)):
        return "tools"
    return None
