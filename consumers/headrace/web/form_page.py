"""A form's own page: plain HTML with no script, and reading what a browser sends from it."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from html import escape
from typing import Any

from starlette.responses import HTMLResponse

from headrace.flows.fields import Fields, fit_field
from headrace.flows.values import as_text
from headrace.model import payloads
from headrace.model.durations import to_datetime
from headrace.model.errors import BadInput
from headrace.model.forms import Form

_STYLE = """
:root { color-scheme: light dark; --wrong: #b3261e; --accent: #0b57d0; }
@media (prefers-color-scheme: dark) { :root { --wrong: #ffb4ab; } }
* { box-sizing: border-box; }
body { font: 1rem/1.45 system-ui, sans-serif; max-width: 36rem; margin: 0 auto; padding: 1.25rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1.35rem; line-height: 1.3; white-space: pre-line; }
.field { display: block; min-width: 0; margin: 1.25rem 0; padding: 0; border: 0; }
.name { display: block; padding: 0; font-weight: 600; }
.hint { font-weight: 400; opacity: .75; }
.fault { display: block; color: var(--wrong); font-weight: 400; }
.faults { padding: .75rem 1rem; border: 2px solid var(--wrong); border-radius: .5rem; }
.faults ul { margin: .25rem 0 0; padding-left: 1.25rem; }
input, select, textarea, button, .option { width: 100%; min-height: 2.75rem; margin: .4rem 0 0; padding: .55rem .7rem; border: 1px solid gray; border-radius: .5rem; font: inherit; }
[aria-invalid] { border: 2px solid var(--wrong); }
.option { display: flex; gap: .6rem; align-items: center; }
.option input { flex: none; width: 1.25rem; height: 1.25rem; min-height: 0; margin: 0; }
button { border: 0; background: var(--accent); color: white; font-weight: 600; cursor: pointer; }
"""  # noqa: E501
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "content-security-policy": f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    # The address is the right to answer.
    "referrer-policy": "no-referrer",
    "x-robots-tag": "noindex",
}
_INPUTS = {"date": 'type="date"', "datetime": 'type="datetime-local"'}
_NUMBERS = ("integer", "number", "decimal")
_HINTS = {"datetime": "in UTC", "list": "one on each line", "object": "as JSON"}
_BOOLEANS = (("true", "Yes"), ("false", "No"))
# More are offered in a list that drops down.
_BUTTONS = 6
_LINE_END = re.compile(r"\r\n?")


def notice(title: str, text: str, status: int = 200, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    return _page(title, f"<p>{escape(text)}</p>", status, headers)


def form_page(
    form: Form,
    typed: Mapping[str, str] | None = None,
    faults: Mapping[str, str] | None = None,
    trouble: str = "",
    status: int = 200,
) -> HTMLResponse:
    """`typed` is what was sent, by field, and `faults` or `trouble` why it was not taken."""
    faults, parts = faults or {}, []
    if faults or trouble:
        wrong = (f"{_label(name, form.fields.get(name, {}))} {fault}" for name, fault in faults.items())
        items = "".join(f"<li>{escape(each)}</li>" for each in ([trouble] if trouble else wrong))
        parts.append(
            f'<div class="faults" role="alert"><strong>Your answer has not been taken.</strong><ul>{items}</ul></div>'
        )
    if form.expires is not None:
        parts.append(f'<p class="hint">Open until {to_datetime(form.expires):%Y-%m-%d %H:%M} UTC</p>')
    parts.append('<form method="post" novalidate>')
    for name, field in form.fields.items():
        parts.append(_field(name, field, _default(field) if typed is None else typed.get(name, ""), faults.get(name)))
    parts.append(f"<button>{'Send' if form.fields else 'Confirm'}</button></form>")
    return _page(form.title or form.flow, "\n".join(parts), status)


def typed_in(fields: Fields, sent: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Browsers change the ends of lines, in names and options too."""
    texts = {_plain(name): _plain(text) for name, text in sent}
    return {name: texts.get(_plain(name), "") for name in fields}


def answers_in(fields: Fields, typed: Mapping[str, str]) -> dict[str, Any]:
    return {name: _value(fields[name], text) for name, text in typed.items()}


def _plain(text: str) -> str:
    return _LINE_END.sub("\n", text)


def _value(field: Mapping[str, Any], text: str) -> Any:
    """Text that cannot be converted stays as it is, for the check to name."""
    match field["type"]:
        case "choice":
            return next((each for each in field["options"] if _plain(each) == text), text)
        case _ if not text.strip():
            return None
        case "text":
            return text
        case "list":
            return [line.strip() for line in text.split("\n") if line.strip()]
        case "object":
            with suppress(BadInput):
                payloads.check_limits(text.encode(), "the field")
                return payloads.decode(text.encode())
    return text.strip()


def _default(field: Mapping[str, Any]) -> str:
    if field.get("default") is None:
        return ""
    value = fit_field(field, None)
    match field["type"]:
        case "date":
            return str(value.date())
        case "datetime":
            return str(value.replace(tzinfo=None).isoformat(timespec="seconds" if value.second else "minutes"))
        case "list":
            return "\n".join(map(as_text, value))
    return as_text(value)


def _label(name: str, field: Mapping[str, Any]) -> str:
    words = name.replace("_", " ")
    return str(field.get("label") or words[:1].upper() + words[1:])


def _field(name: str, field: Mapping[str, Any], text: str, fault: str | None) -> str:
    kind, is_required = field["type"], field.get("required", True)
    hints = ", ".join(filter(None, (_HINTS.get(kind), None if is_required else "optional")))
    title = escape(_label(name, field)) + (f' <span class="hint">({hints})</span>' if hints else "")
    said = f'<span class="fault">This {escape(fault)}</span>' if fault else ""
    named = f'name="{escape(name)}"' + " required" * is_required + ' aria-invalid="true"' * bool(fault)
    options = _BOOLEANS if kind == "boolean" else [(each, each) for each in field.get("options", ())]
    if 0 < len(options) <= _BUTTONS:
        buttons = "".join(
            f'<label class="option"><input type="radio" {named} value="{escape(value)}"'
            f"{' checked' * (_plain(value) == _plain(text))}><span>{escape(label)}</span></label>"
            for value, label in options
        )
        return f'<fieldset class="field"><legend class="name">{title}</legend>{said}{buttons}</fieldset>'
    if options:
        listed = "".join(
            f'<option value="{escape(value)}"{" selected" * (_plain(value) == _plain(text))}>{escape(label)}</option>'
            for value, label in [("", ""), *options]
        )
        control = f"<select {named}>{listed}</select>"
    elif kind in _NUMBERS or kind in _INPUTS:
        # A number's input would drop what is mistyped, and phones' keypads for digits have no minus sign.
        control = f'<input {_INPUTS.get(kind, "")} {named} value="{escape(text)}">'
    else:
        # HTML drops the first line break in a textarea.
        control = f'<textarea {named} rows="{2 if kind == "text" else 4}">\n{escape(text)}</textarea>'
    return f'<label class="field"><span class="name">{title}</span>{said}{control}</label>'


def _page(title: str, content: str, status: int, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    html = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title[:100])}</title><style>{_STYLE}</style></head>\n"
        f'<body><main><h1 dir="auto">{escape(title)}</h1>\n{content}</main></body></html>\n'
    )
    return HTMLResponse(html, status, {**_HEADERS, **(headers or {})})
