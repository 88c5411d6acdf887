"""Labels whose meaning has changed, under today's names."""

from typing import Any

from fsdbench.estimators.basics.options import format_options, split_options


def relabelled(record: dict[str, Any]) -> dict[str, Any]:
    """A row or a piece. `variant=authors` once compared probabilities, as `authors-softmax` does.

    A record's own options tell which form it had, so a folder needs no mark and may hold both.
    """
    if "variant=authors" not in record["label"]:
        return record
    name, _, text = record["label"].removesuffix("]").partition("[")
    written = dict(split_options(text))
    is_softmax = ("distance", "probability") in split_options(record["options"])
    if not is_softmax or written.get("variant") != "authors" or "distance" in written:
        return record
    return record | {"label": f"{name}[{format_options(written | {'variant': 'authors-softmax'})}]"}
