"""Source files from configurations."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError
from tiletune.formats.abi import FORMAT_1_FLAGS, TOP_K_SHIFT, WEIGHT_FLAGS, Flags
from tiletune.space import weight_formats
from tiletune.space.config import Config
from tiletune.space.family import Family

TEMPLATES = Path(__file__).parent / "templates"


def render(family: Family[Any], kernels: Sequence[Config]) -> str:
    """One source file that holds these kernels, which are all for one kind of problem."""
    if not Path(family.template).is_absolute():
        return _template(family.template).render(kernels=kernels)
    try:  # a user's template may be edited while the process lives
        return _template.__wrapped__(family.template).render(kernels=kernels)
    except (jinja2.TemplateError, UnicodeError) as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise TiletuneError(f"cannot render {family.template}{line}: {error}") from None


@cache
def render_launcher(template: str) -> str:
    """The host library of a family whose kernels are bare cubins."""
    return _template(template).render()


def render_text(template: str, **values: object) -> str:
    """Any packaged template."""
    return _template(template).render(**values)


@cache
def _template(name: str) -> jinja2.Template:
    """A packaged template, or the one at an absolute path, which may include packaged ones."""
    path = TEMPLATES / name
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([TEMPLATES, path.parent]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(Flags=Flags, FORMAT_1_FLAGS=FORMAT_1_FLAGS, TOP_K_SHIFT=TOP_K_SHIFT)
    environment.globals.update(WEIGHT_FLAGS=WEIGHT_FLAGS, weight_formats=weight_formats)
    return environment.get_template(path.name if Path(name).is_absolute() else name)


@cache
def templates_hash() -> str:
    """Changes whenever a packaged template does."""
    files = sorted(path for path in TEMPLATES.rglob("*") if path.is_file())
    return content_hash(*(path.read_bytes() for path in files))[:12]
