"""The templates of the HTML pages."""

import re

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape


def page_templates() -> Environment:
    """Those in templates/. Every value is escaped, and one that is missing is an error."""
    environment = Environment(
        loader=PackageLoader("cryobench"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["with_code"] = with_code
    return environment


def with_code(text: object) -> Markup:
    """Messages put settings and commands in backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
