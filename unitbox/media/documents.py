"""Parsing of users' JSON and YAML, with size limits."""

import json
from typing import Any

from unitbox.errors import UnitBoxError, format_exception_reason

_MAX_YAML_CHARACTERS, _MAX_YAML_VALUES, _MAX_YAML_DEPTH = 1_000_000, 100_000, 20


def parse_json(text: str, source_name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise UnitBoxError(f"{source_name}{line}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise UnitBoxError(f"{source_name}: its JSON is nested too deeply, or holds too long a number") from error


def parse_yaml(text: str, source_name: str) -> Any:
    """Parse YAML 1.2, in which 1e-3 is a number and a repeated key is an error."""
    from ruamel.yaml import YAML

    try:
        _check_yaml_size(text, source_name)
        return YAML(typ="safe", pure=True).load(text)
    except UnitBoxError:
        raise
    except Exception as error:  # A bad date or tag raises whatever its constructor does.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        reason = (getattr(error, "problem", None) or format_exception_reason(error)).splitlines()[0]
        raise UnitBoxError(f"{source_name}{line}: {reason}") from error


def _check_yaml_size(text: str, source_name: str) -> None:
    """An alias counts as the size of its anchor, so that nested aliases cannot expand to gigabytes."""
    from ruamel.yaml import YAML, events

    if len(text) > _MAX_YAML_CHARACTERS:
        raise UnitBoxError(f"{source_name}: over the limit of {_MAX_YAML_CHARACTERS:,} characters of YAML")
    value_count = 0
    sizes: dict[str, int] = {}
    open_collections: list[tuple[str, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            sizes[anchor] = value_count - start_count
        elif isinstance(event, events.AliasEvent):
            is_recursive = any(anchor == event.anchor for anchor, _ in open_collections)
            value_count += _MAX_YAML_VALUES if is_recursive else sizes.get(event.anchor, 1)
        elif isinstance(event, events.NodeEvent):
            if isinstance(event, events.CollectionStartEvent):
                open_collections.append((event.anchor, value_count))
            size = sizes[event.anchor] = 1 + len(getattr(event, "value", "")) // 100
            value_count += size
        if value_count > _MAX_YAML_VALUES or len(open_collections) > _MAX_YAML_DEPTH:
            raise UnitBoxError(
                f"{source_name}: over the limit of {_MAX_YAML_VALUES:,} YAML values, nested {_MAX_YAML_DEPTH} deep"
            )
