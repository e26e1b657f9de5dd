"""Fills the Jinja2 templates in `page/`, which escape every value. Jinja2 is imported on first use."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING

from hloscope.render.words import printable

if TYPE_CHECKING:
    import jinja2
    from markupsafe import Markup


def fill(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hloscope.render", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    environment.filters["prose"] = _prose
    environment.filters["markdown"] = _markdown
    environment.globals["asset"] = _asset
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _prose(text: str) -> Markup:
    """Marks up a sentence of hloscope's own, with its `commands` set as code.

    It may quote a dump, so it is no Markdown.
    """
    from markupsafe import Markup, escape

    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))


def _markdown(text: str) -> Markup:
    """Renders a page of the manual. Text from a dump must never come this way."""
    from markdown_it import MarkdownIt
    from markupsafe import Markup

    return Markup(MarkdownIt("commonmark", {"html": False}).enable("table").render(text))


def _asset(name: str) -> str:
    """Returns a script or style sheet as it is. `{% include %}` would read its braces as template syntax."""
    return (resources.files("hloscope.render") / "page" / name).read_text(encoding="utf-8")
