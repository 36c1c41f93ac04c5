"""Sphinx's settings for the manual, which scripts/build_site.sh builds.

The source folder is the checkout's root, so that a relative link works both on GitHub and on the site.
"""

import re

from sphinx.application import Sphinx

from opsd.version import VERSION

project = "opsd"
release = VERSION
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["docs/*.md", "CHANGELOG.md", "CONTRIBUTING.md", "examples/*/README.md"]
# These hold no pages, and Sphinx would take long to walk through them.
exclude_patterns = [".*", "build", "data", "runs", "tests"]
myst_heading_anchors = 4

default_role = "code"  # Docstrings put code in single backticks, as Markdown does.
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
add_module_names = False  # A name is public as `opsd.NAME`, whichever module defines it.
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 90

html_theme = "furo"
html_title = f"opsd {VERSION}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_extra_path = ["index.html"]
html_copy_source = False
html_show_copyright = False


def add_navigation(_app: Sphinx, page: str, source: list[str]) -> None:
    """Append a hidden table of contents to the front page for each of its sections, from the links in that section.

    The front page thus stays plain Markdown, and is the only list of the pages. Sphinx warns of a page that it lacks.
    """
    if page != root_doc:
        return
    introduction, *sections = source[0].split("\n## ")
    for section in sections:
        caption = section.partition("\n")[0]
        links = re.findall(r"^- \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE)
        entries = "\n".join(f"{title} <{path}>" for title, path in links)
        introduction += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"
    source[0] = "\n## ".join([introduction, *sections])


def setup(app: Sphinx) -> None:
    """Register `add_navigation`. Sphinx calls this function by its name."""
    app.connect("source-read", add_navigation)
