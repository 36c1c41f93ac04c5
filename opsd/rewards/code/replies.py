"""Selection of the program in a reply, which may also hold earlier attempts, usage examples and their output."""

import ast
import re
import textwrap
from dataclasses import dataclass

from opsd.rewards.code.fences import Block, fenced_blocks
from opsd.rewards.code.imports import imports_for
from opsd.rewards.code.suites import Suite
from opsd.rewards.code.syntax import NOT_PYTHON, compiles, global_names, parse, parses, with_plain_line_ends

# Code that reads standard input, such as `input()`, `sys.stdin` or `open(0)`.
_READS = re.compile(r"\b(?:input|stdin|fileinput)\b|\b(?:open|read|FileIO)\(0")
# Code that replaces standard input for a demonstration, such as `sys.stdin = StringIO("3")`.
_FAKES_INPUT = re.compile(r"""stdin *= *(?:io\.)?StringIO\(["']|\bpatch\(["']""")
_WRITES = re.compile(r"\b(?:print|stdout|write)\b")
_RETURNS = re.compile(r"\b(?:return|yield)\b")
_DEFINITION = re.compile(r"\b(?:def|class) +(\w+)")
# Text between tags, such as `<code>print(1)</code>`. The second group is the content.
_TAGGED = re.compile(r"<(answer|code|solution)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)
_INDENT = "    "


@dataclass(frozen=True)
class _Candidate:
    """A block of a reply that could be its program.

    Attributes:
        source: The block's code, ready to run.
        block: The block as the reply has it.
        is_solution: Whether it looks like a solution: it defines what the tests call, or else it reads and prints.
        defined: The global names that it defines.
        undefined: The global names that it uses without defining them.
        is_body: Whether the block is only a function's body, so that `source` starts with the prompt's code.
    """

    source: str
    block: Block
    is_solution: bool
    defined: set[str]
    undefined: set[str]
    is_body: bool = False


def find_program(reply: str, suite: Suite) -> str:
    """Return the program in a reply, or an empty string if it has none.

    The program is the last block that looks like a solution to `suite`, or else the longest block. Earlier blocks that
    define names which it needs are put before it.
    """
    reply = with_plain_line_ends(reply)
    reply = reply.encode(errors="replace").decode()  # Python's compiler rejects a lone surrogate
    candidates = [_analyze_block(block, suite) for block in _code_blocks(reply, suite) if block.code.strip()]
    if not candidates:
        return ""

    sort_keys = []
    defined_earlier: set[str] = set()
    for index, candidate in enumerate(candidates):
        merits = _merits(candidate, defined_earlier, suite)
        sort_keys.append((*merits, index))  # among equals, the last one wins
        defined_earlier |= candidate.defined
    best_index = max(sort_keys)[-1]
    return _with_earlier_parts(candidates[best_index], candidates[:best_index])


def _code_blocks(reply: str, suite: Suite) -> list[Block]:
    """Return a reply's possible code blocks: all of it if it is a program, or else its tagged and fenced parts."""
    if _is_bare_program(reply, suite):
        return [Block(reply)]
    fenced = list(fenced_blocks(reply))
    before_first_fence = reply.partition("```")[0]  # if the prompt has opened a fence, the reply only closes it
    tagged_texts = [match[2] for match in _TAGGED.finditer(reply)]
    unfenced = [Block(text) for text in (before_first_fence, *tagged_texts) if _is_bare_program(text, suite)]
    return unfenced + fenced


def _is_bare_program(text: str, suite: Suite) -> bool:
    """Return whether a text without fences is Python that calls or defines something.

    Parsing is not enough, since `42` and `Answer: yes` are valid Python too.
    """
    if _complete_prefix(text, suite):
        return True
    try:
        nodes = ast.walk(parse(_dedented(text)))
    except NOT_PYTHON:
        return False
    return any(isinstance(node, ast.Call | ast.FunctionDef | ast.ClassDef | ast.Lambda) for node in nodes)


def _analyze_block(block: Block, suite: Suite) -> _Candidate:
    """Analyse a block as a possible program: the names that it defines and needs, and whether it is a solution."""
    source = _dedented(block.code)
    try:
        defined, undefined = global_names(source)
    except NOT_PYTHON:
        defined = set()
        undefined = set()

    tested_names = suite.tested_names
    if tested_names:
        # `_DEFINITION` also finds the methods of a `Solution` class, which are not global names.
        is_solution = not tested_names.isdisjoint([*defined, *_DEFINITION.findall(source)])
    else:
        is_solution = bool(_READS.search(source) and _WRITES.search(source))

    if not (is_solution and compiles(source)):
        completed_function = _complete_prefix(block.code, suite)
        if completed_function:
            return _Candidate(completed_function, block, is_solution=True, defined=set(), undefined=set(), is_body=True)
    return _Candidate(source, block, is_solution, defined, undefined)


def _merits(candidate: _Candidate, defined_earlier: set[str], suite: Suite) -> tuple[int, ...]:
    """Return a sort key that is greater for a candidate which is more likely to be the reply's program.

    Any solution beats any other block. `defined_earlier` holds the names that the reply's earlier blocks define.
    """
    block = candidate.block
    is_valid = parses(candidate.source)
    is_whole = block.is_closed or is_valid
    may_be_python = block.is_tagged_python or not block.tag
    if not candidate.is_solution or not (is_valid or block.is_tagged_python):
        return False, may_be_python, block.is_tagged_python, is_whole, len(candidate.source)
    stands_alone = not _is_excerpt(candidate, defined_earlier, suite)
    return True, is_whole, stands_alone, may_be_python


def _is_excerpt(candidate: _Candidate, defined_earlier: set[str], suite: Suite) -> bool:
    """Return whether a block only illustrates the program: a signature, a demonstration, or a few of its lines."""
    if candidate.is_body:  # after the whole function, these are some of its lines
        return not suite.tested_names.isdisjoint(defined_earlier)
    if suite.tested_names:
        return not _RETURNS.search(candidate.source)
    if _FAKES_INPUT.search(candidate.source):
        return True
    borrowed_names = candidate.undefined & defined_earlier
    return bool(borrowed_names - imports_for(borrowed_names).keys())


def _with_earlier_parts(program: _Candidate, earlier_candidates: list[_Candidate]) -> str:
    """Return the chosen program, preceded by the earlier blocks that define names it lacks, such as imports."""
    parts = [program.source]
    missing_names = set(program.undefined)
    for candidate in reversed(earlier_candidates):
        is_helper_block = candidate.block.is_tagged_python and not candidate.is_solution and compiles(candidate.source)
        if is_helper_block and missing_names & candidate.defined:
            parts.insert(0, candidate.source)
            missing_names = (missing_names - candidate.defined) | candidate.undefined
    return "\n".join(parts)


def _complete_prefix(code: str, suite: Suite) -> str:
    """Append code to the prompt's function signature, `suite.prefix`, and return the whole function.

    Return an empty string if there is no prefix, or if the code is not a function body that compiles there.
    """
    if not suite.prefix or not _RETURNS.search(code) or compiles(code):
        return ""
    prefix = suite.prefix.rstrip() + "\n"
    last_line = prefix.splitlines()[-1]
    indent = last_line.removesuffix(last_line.lstrip())
    if last_line.endswith(":") or not indent:
        indent += _INDENT
    # A body comes indented, or not at all, or with only its first line stripped.
    for body in (code, textwrap.indent(textwrap.dedent(code), indent), indent + code.lstrip()):
        if compiles(prefix + body):
            return prefix + body
    return ""


def _dedented(code: str) -> str:
    """Remove the common indentation of code, unless it parses as it is."""
    return code if parses(code) else textwrap.dedent(code)
