"""`trials.jsonl` is the file that joins collection to analysis. It holds numbers, never prompts or keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import msgspec

from partywall.audit.settings import Settings
from partywall.errors import UserError

FORMAT = 1
OWN_REUSE = "own_reuse"
SCREEN_TRIALS = 40
UNPLANNED = "other-shapes"
"""This placeholder is listed among a run's screens until the server has been asked what it offers."""
_ALPHA_FOR_SCREENS = 0.2


class Control(msgspec.Struct, frozen=True):
    claim: str
    remedy: str


class Run(msgspec.Struct, frozen=True, tag="run"):
    format: int
    partywall: str
    python: str
    started: str
    target: str
    settings: Settings
    experiments: list[str]
    """Alpha is split over all these planned experiments, whether or not they ran."""
    model: str | None = None
    engine: str = "unknown"
    engine_version: str | None = None
    imported: bool = False
    """An imported run comes from another tool's recording: its labels were shuffled, and it has no control."""
    notes: list[str] = []
    unread: list[str] = []
    """Each sentence names a row or column of the file that could not be read. Any of them forbids a pass."""
    same_credentials: bool = False
    """If set, the server could not tell the victim from the prober."""
    screens: list[str] = []
    """Screens are brief experiments on other shapes of request. They share a fifth of alpha."""
    sizings: list[str] = []
    """A sizing is an experiment with a secret of many levels. It runs only if its channel has leaked."""

    def alpha_of(self, name: str) -> float:
        if name in self.screens:
            return self.settings.alpha * _ALPHA_FOR_SCREENS / len(self.screens)
        return self.settings.alpha * (1 - _ALPHA_FOR_SCREENS * bool(self.screens)) / len(self.experiments)


class Setup(msgspec.Struct, frozen=True, tag="experiment"):
    experiment: str
    question: str
    arms: tuple[str, str]
    observer: str
    observables: list[str]
    controls: dict[str, Control]
    remedy: str
    prompt_tokens: int | None = None
    notes: list[str] = []
    copies: int = 1
    """One party sent this many copies of each request, so as to reach the other's replica."""
    shape: str = ""
    levels: int = 2
    rehearsals: list[tuple[dict[str, float | None], int]] = []
    """Rehearsals are rounds before the first trial, each with its chosen arm. The predictor learns from them."""
    sent: list[str] = []
    """A screen lists here the routes, models and features of its requests."""
    found_by: str = ""
    """The experiment confirms this screen's leak. It counts only if the screen leaks, so it takes no part of alpha."""


class Offered(msgspec.Struct, frozen=True, tag="offered"):
    """This lists what the server accepted from both keys, and the screens that were planned for it."""

    screens: list[str]
    routes: list[str]
    models: list[str]
    features: list[str]
    out_of_reach: list[str]
    """The server offers these too, or may do so, but the audit cannot try them."""


class Trial(msgspec.Struct, frozen=True, tag="trial", omit_defaults=True, gc=False):
    experiment: str
    index: int
    secret: int
    observation: dict[str, float | None]
    served: bool = True
    checks: dict[str, bool] = {}
    seconds: float | None = None
    """The observer's own requests took this long on average."""
    echoed: bool = False


class Stop(msgspec.Struct, frozen=True, tag="stop", omit_defaults=True):
    experiment: str
    reason: str
    does_not_apply: bool = False
    """If set, the experiment was left out as not applicable, rather than failing while it ran."""


class OpenRoute(msgspec.Struct, frozen=True):
    path: str
    shows: str
    needs_key: bool


class Surface(msgspec.Struct, frozen=True, tag="surface"):
    open_routes: list[OpenRoute]
    echoed: bool
    """This is true if text that only the victim sent came back to the prober."""


Line = Run | Setup | Trial | Stop | Surface | Offered


@dataclass
class Record:
    run: Run
    setups: dict[str, Setup] = field(default_factory=dict)
    trials: dict[str, list[Trial]] = field(default_factory=dict)
    stops: dict[str, str] = field(default_factory=dict)
    surface: Surface | None = None
    offered: Offered | None = None
    file: BinaryIO | None = None
    left_out: set[str] = field(default_factory=set)
    """These experiments do not apply to the server."""

    def add(self, line: Line) -> None:
        if isinstance(line, Trial):
            self.trials[line.experiment].append(line)
        elif isinstance(line, Setup):
            self.setups[line.experiment], self.trials[line.experiment] = line, []
        elif isinstance(line, Stop):
            self.stops[line.experiment] = line.reason
            self.left_out |= {line.experiment} if line.does_not_apply else set()
        elif isinstance(line, Surface):
            self.surface = line
        elif isinstance(line, Offered):
            screens = [name for name in dict.fromkeys(self.run.screens + line.screens) if name != UNPLANNED]
            self.offered, self.run = line, msgspec.structs.replace(self.run, screens=screens)
        self._write(line)

    def override(self, **settings: float | None) -> None:
        """Judge with other settings than the run's own. None keeps a setting."""
        changed = msgspec.structs.replace(self.run.settings, **{k: v for k, v in settings.items() if v is not None})
        self.run = msgspec.structs.replace(self.run, settings=changed)

    def write_to(self, file: BinaryIO) -> None:
        """Write the record so far to `file`, and from now on each line as it is added."""
        self.file = file
        for line in self._lines():
            self._write(line)

    def _lines(self) -> Iterator[Line]:
        yield from filter(None, (self.run, self.offered))
        for name, setup in self.setups.items():
            yield setup
            yield from self.trials[name]
        yield from (Stop(name, reason, name in self.left_out) for name, reason in self.stops.items())
        if self.surface:
            yield self.surface

    def _write(self, line: Line) -> None:
        if self.file:
            self.file.write(msgspec.json.encode(line) + b"\n")
            self.file.flush()


def parse_record(text: str) -> Record:
    decode = msgspec.json.Decoder(Line).decode
    rows = [(number, row) for number, row in enumerate(text.replace("\r", "\n").split("\n"), 1) if row.strip()]
    record: Record | None = None
    for number, row in rows:
        try:
            line = decode(row)
        except (msgspec.DecodeError, RecursionError) as error:
            if record and number == rows[-1][0] and not isinstance(error, msgspec.ValidationError):
                record.run.unread.append(f"Line {number}, the last, is cut short or broken, and was left out.")
                break
            raise UserError(f"line {number}: {error}") from None
        if problem := _misfit(record, line):
            raise UserError(f"line {number}: {problem}")
        if record:
            record.add(line)
        elif isinstance(line, Run):
            record = Record(line)
    assert record
    return record


def _misfit(record: Record | None, line: Line) -> str | None:
    if isinstance(line, Run):
        if line.format != FORMAT:
            return f"format {line.format} is not one that this version reads; upgrade Partywall"
        if not (0 < line.settings.alpha < 1 and line.experiments):
            return "the run needs experiments, and an alpha between 0 and 1"
        return "a second run begins here; analyze each run's file by itself" if record else None
    if record is None:
        return "the first line, which describes the run, is missing"
    if isinstance(line, Setup):
        run = record.run
        is_planned = line.experiment in (*run.experiments, *run.screens, *run.sizings) or line.found_by in run.screens
        if line.experiment in record.setups or not (is_planned and line.observables):
            return "this experiment is repeated, unplanned or has no observables"
        if line.levels not in (range(2, 257) if line.experiment in run.sizings else (2,)):
            return "only a sizing can have more than 2 levels, and at most 256"
        if any(secret not in (0, 1) for _, secret in line.rehearsals):
            return "a rehearsal's secret must be 0 or 1"
    elif isinstance(line, Trial):
        if line.experiment not in record.setups:
            return "this trial's experiment is not described above it"
        if line.index != (expected := len(record.trials[line.experiment])):
            return f"trial {expected} is missing or out of order; no verdict holds once trials are dropped"
        if line.secret not in range(levels := record.setups[line.experiment].levels):
            return "the secret must be 0 or 1" if levels == 2 else f"the secret must be from 0 to {levels - 1}"
        if unlisted := line.observation.keys() - record.setups[line.experiment].observables:
            return f"{min(unlisted)!r} would not be judged; add it to the experiment's observables, or remove it"
    return None
