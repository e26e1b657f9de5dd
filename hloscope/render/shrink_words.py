"""What every output says about the result of `shrink`. It knows no framework."""

from __future__ import annotations

from collections.abc import Iterator

from hloscope.analysis import outlook
from hloscope.analysis.fit import what_is_not_counted
from hloscope.analysis.planned import error_bytes, notes_on_plan
from hloscope.causes import levers
from hloscope.dumps.source_text import SourceText
from hloscope.fixes.account import Account, Edit, Point
from hloscope.model.units import KIB, counted, format_bytes
from hloscope.render import verdicts
from hloscope.render.words import printable

_CODE_WIDTH = 100
_REASON_WIDTH = 300  # a compiler's message can quote the whole program


def basis(account: Account) -> str:
    target = account.after.record.target
    return f"planned for {printable(target)}" if target else "compiled"


def headline(account: Account) -> str:
    before, after = format_bytes(account.before_bytes), format_bytes(account.after_bytes)
    return f"{before} -> {after}, {basis(account)}" if account.edits else f"{before}, {basis(account)}, and unchanged"


def verdict(account: Account) -> str:
    if account.budget_bytes is None and account.is_given:
        return "That is with the plan that was given."
    if account.budget_bytes is None and account.outcome.was_cut_short:
        return "That is the smallest program found before the search was cut short."
    if account.budget_bytes is None:
        return "That is the smallest program found." if account.edits else "No edit was found that makes it smaller."
    budget = f"the budget of {format_bytes(account.budget_bytes)}"
    margin = format_bytes(abs(account.budget_bytes - account.after_bytes))
    if account.fits is None:
        return f"It may not fit {budget}, since that is not all it needs (see the notes)."
    if account.fits:
        said = f"It fits {budget}{'' if account.edits else ' already'}, with {margin} to spare."
    else:
        found = "with the plan that was given, it" if account.is_given else "the smallest program found"
        said = f"It does not fit {budget}: {found} is {margin} over."
    if account.is_within_error:
        error = format_bytes(error_bytes(account.after_bytes))
        said += f" That is within the plan's error of about {error}, so a real run may go the other way."
    return said


def cost(account: Account) -> str:
    can_measure = account.edits and not account.after.record.target
    return added_work(account) + (" verify() measures the time." if can_measure else "")


def added_work(account: Account) -> str:
    if not account.edits:
        return ""
    if account.added_work is None:
        return "Added work is unknown, since the dump does not give a loop's trips."
    return f"Added work: {work(account.added_work)} ({estimate(account)})."


def estimate(account: Account) -> str:
    return f"estimated for {'a typical CPU' if account.device.name == 'cpu' else account.device.name}"


def work(share: float | None) -> str:
    if share is None:
        return "unknown"
    return f"{share:+.0%}" if round(share, 2) else "0%"


def saving(account: Account, edit: Edit) -> str:
    if edit.is_share and edit.saving_bytes < KIB:
        return "saves nothing by itself, by the planner's estimate"
    if edit.is_share:
        return f"saves about {format_bytes(edit.saving_bytes)}, its estimated share of what was {basis(account)}"
    return f"saves {format_bytes(edit.saving_bytes)}, {basis(account)}"


def places(edit: Edit, source_text: SourceText | None) -> list[tuple[str, str]]:
    """Gives each line of the edit, with its code if the file is at hand."""
    quoted = ((source, source_text.quote(source) if source_text else None) for source in edit.sources)
    return [(printable(source.short), printable(code or "")[:_CODE_WIDTH]) for source, code in quoted]


def code_lines(edit: Edit) -> list[str]:
    return [printable(line) for line in edit.code.splitlines()]


def added_changes(account: Account, point: Point) -> str:
    """Says what a candidate adds to its parent."""
    if not point.changes:
        return "As it is."
    added = point.changes[len(account.frontier[point.parent or 0].changes) :]
    return (f"On top of {point.parent}: " if point.parent else "") + printable(" ".join(c.summary for c in added))


def wants_remainder(account: Account) -> bool:
    """Once the budget is met, what remains is of no interest."""
    return account.fits is False or (account.budget_bytes is None and not account.is_given)


def remainder(account: Account) -> Iterator[str]:
    """Says what the smallest program holds, and what stands in the way that no finding says."""
    after = account.after
    if roles := verdicts.chief_roles(after):
        yield f"It is {roles}."
    yield from account.obstacles
    kinds = after.dump.assignment.bytes_by_kind() if after.dump.assignment else {}
    fixed_bytes = account.after_bytes - kinds.get("temporary", 0)
    if account.budget_bytes is not None and fixed_bytes > account.budget_bytes:
        yield (
            f"Arguments, outputs and constants alone take {format_bytes(fixed_bytes)}, more than the budget, and no "
            "edit makes them smaller."
        )
    if outlook.share_if_mostly(after, outlook.MODEL_STATE) and (conclusion := verdicts.conclusion(after)):
        yield conclusion
    if any(suspect.remedy.lever is levers.DONATE for suspect in after.diagnosis.suspects):
        yield "shrink never donates an argument, since your own array would then be invalid. That is yours to decide."


def notes(account: Account) -> Iterator[str]:
    outcome = account.outcome
    if outcome.was_cut_short:
        tried = len(outcome.compiled) + len(outcome.failures) - 1
        when = f"after trying {counted(tried, 'edit')}" if tried else "before its first edit"
        yield f"The search was cut short {when}, so a smaller program may exist."
    for changes, reason in outcome.failures:
        said = " ".join(reason.split())
        said = said if len(said) <= _REASON_WIDTH else f"{said[:_REASON_WIDTH]}..."
        summary = " ".join(change.summary for change in changes if change not in outcome.best.changes)
        yield f'"{summary.removesuffix(".")}" did not compile, and was left out: {said}'
    yield from account.notes
    yield from what_is_not_counted(account.after)
    yield from notes_on_plan(account.after.dump, account.after.record)
