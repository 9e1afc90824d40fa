"""Read JSON and JSON Lines as records."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from marginal_abuse.data import limits
from marginal_abuse.data.columns import roles_named, split_named, usual_columns
from marginal_abuse.data.source import Source
from marginal_abuse.data.tables.cells import TOO_DEEP, Record, is_objects
from marginal_abuse.errors import UserError, listed


def _object(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        raise UserError(f"A JSON object has the key {listed(twice)} more than once.")
    return record


# Numbers stay as written, so that a long id keeps its digits.
_DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda _: None,
    object_pairs_hook=_object,
    strict=False,
)


def json_values(text: str, first_line: int = 1) -> Iterator[Any]:
    """Each JSON value in a text: one for JSON, many for JSON Lines."""
    limits.check(sum(map(text.count, ",[{")), "values in one JSON document")
    end = 0
    try:
        while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
            value, end = _DECODER.raw_decode(text, start)
            yield value
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(
            f"It is not valid JSON at line {line:,}, column {error.colno:,}: {error.msg}."
        ) from error
    except RecursionError:
        raise UserError(TOO_DEEP) from None


def is_json(head: str) -> bool:
    """A title such as `[draft] labels` does not make a file JSON."""
    # After a comment or a code fence it is still JSON, whose parser then names the line.
    return bool(re.match(r'\s*((//|```).*\s*)?(\{\s*["}]|\[\s*[\[\]{"])', head))


def read_records(
    blocks: Iterator[str], source: Source
) -> Iterator[tuple[str | None, list[Record]]]:
    """Lists of records, each with its split if the file is an object of splits."""
    head = next(blocks) + next(blocks, "")
    if re.match(r"\s*\{.*\}[ \t\r]*\n\s*\{", head):  # JSON Lines: a record on each line
        line = 1
        for block in chain([head], blocks):
            yield None, _records(list(json_values(block, line)), source)
            line += block.count("\n")
        return
    pieces = [head]
    for block in blocks:
        pieces.append(block)
        limits.check(sum(map(len, pieces)), "bytes in one line or JSON document")
    values = list(json_values("".join(pieces).rstrip()))
    top = values[0] if len(values) == 1 else values
    if isinstance(top, dict) and top and all(_is_split(*part) for part in top.items()):
        yield from ((split_named(name), _records(part, source)) for name, part in top.items())
    else:
        yield None, _records(top, source)


def _is_split(name: str, part: Any) -> bool:
    return name.isalpha() and bool(split_named(name)) and isinstance(part, list | dict)


def _records(top: Any, source: Source) -> list[Record]:
    if isinstance(top, dict):
        top = _unwrapped(top, source)
    if not isinstance(top, list) or not all(isinstance(record, dict) for record in top):
        raise UserError("The JSON must hold objects, one for each item or vote.")
    return top


def _unwrapped(top: Record, source: Source) -> list[Any]:
    """Find the records in a file that is one JSON object.

    The object may hold columns, records keyed by id, or a field with a list of records. Otherwise
    it is a record itself.
    """
    values = list(top.values())
    if len(roles_named(top, source)) >= 2 or {"_input_hash", "was_cancelled"} & top.keys():
        if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            return [dict(zip(top, row, strict=True)) for row in zip(*values, strict=True)]
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            return [{name: top[name][row] for name in top} for row in values[0]]
        return [top]
    if all(isinstance(value, dict) for value in values):
        return [
            record if usual_columns(record, "item") else {"id": key, **record}
            for key, record in top.items()
        ]
    lists = [value for value in values if is_objects(value)]
    has_votes = len(lists) == 1 and (usual_columns(top, "item") or usual_columns(top, "text"))
    return lists[0] if len(lists) == 1 and not has_votes else [top]
