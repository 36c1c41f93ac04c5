"""Reads and runs the code blocks of a model card."""

from markdown_it import MarkdownIt


def code_blocks(text):
    """Map each fenced block's language to its content, as a Markdown parser finds them."""
    return {token.info: token.content for token in MarkdownIt().parse(text) if token.type == "fence"}


def run_snippet(folder, monkeypatch):
    """Run the Python of the folder's card in that folder, and return its variables."""
    monkeypatch.chdir(folder)
    variables = {}
    exec(code_blocks((folder / "README.md").read_text())["python"], variables)
    return variables
