"""Renders the HTML templates of this package. A page extends layout.html, and may import macros.html and run.html."""

import re
from typing import Any

import jinja2
from markupsafe import Markup, escape

from mimir_dlm_plugin.report import charts
from mimir_dlm_plugin.report.glossary import Glossary


def _format_code(text: str) -> Markup:
    """Escape `text`, and mark up each flag, and each part that is in backticks, as code."""
    return Markup(re.sub(r"`([^`]+)`|(--[a-z_]+)", r"<code>\1\2</code>", escape(text)))


def render_template(name: str, **context: Any) -> str:
    """Render one page. `{% filter define_terms %}` appends the definitions of the terms that a block uses first."""
    glossary = Glossary()

    def define_terms(html: Markup) -> Markup:
        entry = Markup("<div><dt>{}</dt> <dd>{}</dd></div>")
        definitions = glossary.take_new_definitions(html)
        entries = Markup("\n").join(entry.format(term, _format_code(text)) for term, text in definitions.items())
        return html + Markup('<dl class="terms">{}</dl>\n').format(entries) if definitions else html

    loader = jinja2.PackageLoader("mimir_dlm_plugin.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"define_terms": define_terms, "format_code": _format_code}
    environment.globals["colours"] = {"member": charts.MEMBER_COLOUR, "nonmember": charts.NONMEMBER_COLOUR}
    return environment.get_template(name).render(context)
