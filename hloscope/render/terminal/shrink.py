"""The text form of `shrink`'s result."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from hloscope.dumps.source_text import SourceText
from hloscope.fixes.account import Account, Edit
from hloscope.render import shrink_words
from hloscope.render.terminal.explanation import as_text, finding_parts, line


def shrink_text(account: Account, source_text: SourceText) -> str:
    opening = [shrink_words.headline(account), shrink_words.verdict(account), shrink_words.cost(account)]
    paragraphs = [
        as_text(line(text) for text in opening if text),
        *(_edit(account, edit, number, source_text) for number, edit in enumerate(account.edits, 1)),
        as_text(_remainder(account, source_text)) if shrink_words.wants_remainder(account) else "",
        as_text(line(f"Note: {note}") for note in shrink_words.notes(account)),
    ]
    return "\n\n".join(filter(None, paragraphs))


def short_account(account: Account, source_text: SourceText) -> str:
    """This goes between the lines of a script's own output, so it has no code, and says nothing of `verify`."""
    opening = [f"{shrink_words.headline(account)}. {shrink_words.verdict(account)}", shrink_words.added_work(account)]
    parts = [line(text) for text in opening if text]
    for number, edit in enumerate(account.edits, 1):
        parts.append(line(f"{number}. {edit.summary}  [{edit.kind}]", indent=2))
        parts += (line(f"{where}  {code}", indent=5) for where, code in shrink_words.places(edit, source_text)[:1])
    if account.fits is False:
        parts.append(line("What remains"))
        parts += (line(sentence, indent=2) for sentence in shrink_words.remainder(account))
        parts += (line(f"Note: {note}") for note in shrink_words.notes(account))
    return as_text(parts)


def _edit(account: Account, edit: Edit, number: int, source_text: SourceText) -> str:
    """The code is not wrapped, so that it can be pasted."""
    places = (f"{where}  {code}" for where, code in shrink_words.places(edit, source_text))
    details = [shrink_words.saving(account, edit), *places, *(["To write it yourself:"] if edit.has_recipe else [])]
    prose = as_text([line(f"{number}. {edit.summary}  [{edit.kind}]"), *(line(text, indent=3) for text in details)])
    return "\n".join([prose, *(f"     {code}".rstrip() for code in shrink_words.code_lines(edit))])


def _remainder(account: Account, source_text: SourceText) -> Iterator[RenderableType]:
    yield line("What remains")
    for sentence in shrink_words.remainder(account):
        yield line(sentence, indent=3)
    for finding in account.after.findings:
        yield ""
        yield from finding_parts(finding, source_text)
