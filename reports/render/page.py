"""The self-contained HTML page."""

import base64
import hashlib
import inspect
import json
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fsdbench.reports.render import text
from fsdbench.reports.render.tables import TextTable

_FOLDER = Path(__file__).parent
_HEADINGS = tomllib.loads((_FOLDER / "headings.toml").read_text(encoding="utf-8"))
_ENVIRONMENT = Environment(
    loader=FileSystemLoader(_FOLDER),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "embedded": lambda png: f"data:image/png;base64,{_base64(png)}",
    "json": json.dumps,
    **{show.__name__: show for show in (text.nbytes, text.seconds)},
}
_ENVIRONMENT.globals["not_run"] = text.NOT_RUN


class Subsection(NamedTuple):
    """What stands under one heading of the page, and folds away. Its title and body are HTML."""

    id: str
    title: str
    body: str
    is_open: bool


def split_at_headings(html: str, id_: str, unfolded: bool) -> list[Subsection]:
    """A section's HTML, to be folded under its h3 headings. What precedes them has no title."""
    lead, *rest = re.split(r"<h3>(.*?)</h3>", html, flags=re.DOTALL)
    parts = [Subsection("", "", lead, True)] if lead.strip() else []
    for number, (title, body) in enumerate(zip(rest[::2], rest[1::2], strict=True), 1):
        parts.append(Subsection(f"{id_}-{number}", title, body, unfolded and number == 1))
    return parts


def with_first_figure_open(parts: list[Subsection]) -> list[Subsection]:
    """A chapter's first figure is its main one."""
    main = next((part for part in parts if "<figure>" in part.body), None)
    return [part._replace(is_open=True) if part is main else part for part in parts]


def heading(title: str) -> tuple[str, str]:
    """A chapter's title as a heading in words, and its small print."""
    subject, _, rest = title.partition(", ")
    dataset, subset, _ = subject.partition("-subset-")
    if dataset not in _HEADINGS:
        return subject, rest
    return _HEADINGS[dataset] + (", a subset" if subset else ""), title


def _with_headings(table: TextTable) -> TextTable:
    """Of a table with a line for each study."""
    lines = [replace(x, name="\n".join(filter(None, heading(x.name)))) for x in table.lines]
    return replace(table, lines=lines)


_ENVIRONMENT.filters |= {"heading": heading, "with_headings": _with_headings}


def render_beside(code: Any, stem: str, **values: Any) -> str:
    """HTML from `STEM.jinja` beside the module of a class or function, or else a plain section.

    The template can use the macros of `macros.jinja`.
    """
    path = Path(inspect.getfile(code)).with_name(f"{stem}.jinja")
    source = (path if path.exists() else _FOLDER / "section.jinja").read_text(encoding="utf-8")
    macros = vars(_ENVIRONMENT.get_template("macros.jinja").module)
    return _ENVIRONMENT.from_string(source).render(macros | values)


def render_page(manifest: dict[str, Any], **values: Any) -> bytes:
    script = (_FOLDER / "page.js").read_text(encoding="utf-8")
    # The page's policy lets this script run, and no other.
    values |= {"script": script, "script_hash": _base64(hashlib.sha256(script.encode()).digest())}
    html = render_beside(render_page, "page", runs=_provenance(manifest), **values)
    return html.encode(errors="backslashreplace")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _provenance(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """Each run with what it contributed, in an order in which a reader can find one."""
    runs = []
    for key, run in manifest["runs"].items():
        pieces = [piece for piece in manifest["pieces"] if piece["run"] == key]
        fields = ("dataset", "experiment", "label")
        runs.append(
            run | {f"{name}s": list(dict.fromkeys(p[name] for p in pieces)) for name in fields}
        )
    return sorted(runs, key=lambda r: (r["profile"], r["datasets"], r["experiments"], r["labels"]))
