"""Stand-ins for a framework's side of the search."""

from types import SimpleNamespace

from hloscope.fixes.ladders import climb
from hloscope.fixes.plan import PlannedEdit
from hloscope.fixes.search import Candidate, Change


def name_of(edits):
    return edits[-1].kind if edits else "start"


class FakeProblem:
    """A plan goes by its last edit's kind. `results` has what compiling it gives or raises, and `rungs` its ladders."""

    subject, name = "jax", "fake"

    def __init__(self, results, rungs, notes=(), change=lambda name: Change(name, f"Do {name}.", (), f"{name}()")):
        self.results, self.rungs, self.notes, self.change, self.asked = results, rungs, list(notes), change, []

    def start(self):
        return Candidate((), (), *self.compile(()))

    def compile(self, edits):
        self.asked.append(name_of(edits))
        result = self.results[name_of(edits)]
        if isinstance(result, BaseException):
            raise result
        if isinstance(result, int):
            return None, SimpleNamespace(timeline=SimpleNamespace(allocated_bytes=result))
        return result._files, result._explanation

    def proposals(self, outcome):
        def ladders(base):
            return [[(PlannedEdit(rung, {}),) for rung in ladder] for ladder in self.rungs.get(name_of(base.edits), [])]

        return climb(ladders, outcome)

    def describe(self, edits):
        return [self.change(edit.kind) for edit in edits]

    def edited(self, edits):
        return SimpleNamespace(function=None, jit_options={})

    def obstacles(self, best):
        return []
