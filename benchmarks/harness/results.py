"""The file of results. It is a list of runs, each with a suite's name, a setup, and a line for each row."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fusion_backend.bench.benchmark import OURS, speedup

PUBLISHED = Path(__file__).parents[1] / "results.json"

# For each variant, some of gpu_us, call_us, launches, peak_mib, share_of_limit and seconds.
Variants = dict[str, dict[str, float]]


class Setup(NamedTuple):
    card: str  # or the processor, where no GPU took part
    torch: str
    commit: str

    @property
    def release(self) -> str:
        return ".".join(self.torch.split(".")[:2])

    def is_comparable(self, other: Setup) -> bool:
        return (self.card, self.release) == (other.card, other.release)


@dataclass(frozen=True)
class Result:
    """One row. A ratio is the best baseline's time over our best."""

    setup: Setup
    variants: Variants = field(default_factory=dict)
    gpu_ratio: float | None = None
    call_ratio: float | None = None
    taken: bool | None = None  # by fuse="auto"
    expected_ratio: float | None = None  # by its estimate, for the matches alone
    matches: str | None = None  # how many of each family's valid matches it takes
    mark: str | None = None
    error: str | None = None
    baseline_commit: str | None = None  # if the baselines are from an earlier run

    def figure(self, variant: str, name: str) -> float | None:
        return self.variants.get(variant, {}).get(name)

    def figures(self, name: str, ours: bool) -> dict[str, float]:
        """Those of our variants, or of the baselines."""
        return {who: x[name] for who, x in self.variants.items() if name in x and (who in OURS) == ours}

    def least(self, name: str, ours: bool) -> float | None:
        return min(self.figures(name, ours).values(), default=None)

    def with_ratios(self) -> Result:
        def ratio(name: str) -> float | None:
            ours, theirs = self.figures(name, ours=True), self.figures(name, ours=False)
            return round(speedup(ours | theirs), 4) if ours and theirs and all(ours.values()) else None

        return replace(self, gpu_ratio=ratio("gpu_us"), call_ratio=ratio("call_us"))

    def after(self, old: Result | None) -> Result:
        """If it has no baselines, it takes those of the old result, provided that the card and PyTorch are the same."""
        if not old or not old.setup.is_comparable(self.setup) or self.variants.keys() - OURS.keys():
            return self
        if not (baselines := {name: x for name, x in old.variants.items() if name not in OURS}):
            return self
        commit = old.baseline_commit or old.setup.commit
        return replace(self, variants=baselines | self.variants, baseline_commit=commit).with_ratios()


class Results:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.rows = defaultdict[str, dict[str, Result]](dict)  # by suite and name
        for run in json.loads(file.read_text("utf-8")) if file.exists() else []:
            setup = Setup(*(run[name] for name in Setup._fields))
            for row in run["rows"]:
                name = row.pop("row")
                self.rows[run["suite"]][name] = Result(setup, **row)

    def save(self) -> None:
        runs = defaultdict[tuple[str, Setup], list[dict[str, Any]]](list)
        for suite, rows in self.rows.items():
            for name, result in rows.items():
                given = {key: x for key, x in asdict(result).items() if key != "setup" and x not in (None, {})}
                runs[suite, result.setup].append({"row": name, **given})
        texts = []
        for (suite, setup), lines in runs.items():
            head = json.dumps({"suite": suite, **setup._asdict()}).removesuffix("}")
            body = ",\n".join(f"    {json.dumps(line)}" for line in lines)
            texts.append(f'  {head}, "rows": [\n{body}\n  ]}}')
        draft = self.file.with_name(f"{self.file.name}.new")  # so that a run that is killed leaves a whole file
        draft.write_text("[\n" + ",\n".join(texts) + "\n]\n", "utf-8")
        draft.replace(self.file)
