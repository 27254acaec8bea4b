"""How large each term of the model is likely to be before any launch, and which sizes tend to move together.

Terms of the sharding rule start large. Terms of the raw flags start small where the rule speaks, and the fit enlarges
them if the timings need them. Sizes are standard deviations of log time.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mxtune import sharding
from mxtune.flags.table import DMA_SIZE, FLAGS, PREMAP
from mxtune.search.space import LAYOUT_FLAGS, RULED_FLAGS, Floats, Space
from mxtune.workload import Case

Role = Literal["inert", "ruled", "dma", "unruled", "listed", "shared", "shared-dma", "shared-unruled", "premap"]

RULE_SIZES = {
    "pieces": 0.2,
    "pieces, in detail": 0.04,
    "reads": 0.05,
    "reads, in detail": 0.015,
    "splits": 0.04,
    "splits, at either end": 0.12,
    "pieces and reads": 0.03,
    "pieces and DMA size": 0.015,
    "pieces and listed flags": 0.15,
}
RAW_SIZES: dict[Role, tuple[float, float, float]] = {  # a smooth effect, a rough one, and one that others modify
    "inert": (0.01, 0.004, 0.003),  # by the rule, the flag cannot touch the case
    "ruled": (0.008, 0.005, 0.005),  # the rule says all that it does
    "dma": (0.04, 0.008, 0.008),  # the rule counts reads, but their size may matter too
    "unruled": (0.10, 0.025, 0.03),  # the rule does not describe the case
    "listed": (0.08, 0.03, 0.02),  # the rule does not know the flag
    "shared": (0.008, 0.003, 0.003),  # an effect on all cases alike
    "shared-dma": (0.02, 0.003, 0.003),
    "shared-unruled": (0.03, 0.01, 0.005),
    "premap": (0.1, 0.1, 0.005),
}
# What is not the flags' doing, for one case and for all cases at once.
NUISANCE_SIZES = {"noise": (0.015, 0.045), "drift": (0.002, 0.02), "cold": (0.01, 0.1), "hosts": (0.03, 0.1)}

# The columns of a table of variances. It has a row for each case, and a last row for what all cases share.
RULE, RAW = slice(len(RULE_SIZES)), slice(len(RULE_SIZES), -len(NUISANCE_SIZES))
NOISE, DISTURBANCES = -len(NUISANCE_SIZES), slice(1 - len(NUISANCE_SIZES), None)
_LISTED_TERM = list(RULE_SIZES).index("pieces and listed flags")
_DMA_TERMS = [term for term, name in enumerate(RULE_SIZES) if any(word in name for word in ("reads", "splits", "DMA"))]

# How far the fit may move a log variance: alone, with the same term of other cases, and with its whole family.
OWN_SPREAD, TERM_SPREAD, FAMILY_SPREAD, CASE_SPREAD = 1.0, 1.3, 1.8, 0.7


@dataclass(frozen=True)
class Prior:
    roles: list[list[Role]]  # (row, dimension)
    variances: Floats  # (row, term)
    groups: Floats  # (row x term, group): how far each log variance moves with each group

    def without_effects(self) -> "Prior":
        """The belief that no flag does anything."""
        variances = self.variances.copy()
        variances[:, :NOISE] = 0
        return replace(self, variances=variances)

    def without_flag(self, name: str, column: int) -> "Prior":
        """The belief that one flag does nothing but change the pieces."""
        variances = self.variances.copy()
        variances[:, RAW.start + 3 * column : RAW.start + 3 * column + 3] = 0
        if name == DMA_SIZE.name:
            variances[:, _DMA_TERMS] = 0
        return replace(self, variances=variances)

    def surprise(self, moves: Floats) -> float:
        """The log of how much less likely it is that log variances move so far than not at all."""
        own, groups = moves.ravel() / OWN_SPREAD, self.groups / OWN_SPREAD
        together = groups.T @ own
        return float(own @ own - together @ np.linalg.solve(np.eye(len(together)) + groups.T @ groups, together)) / 2


def make_prior(space: Space, unruled: Collection[str] = ()) -> Prior:
    """`unruled` names the cases for which the sharding rule is not believed."""
    cases = space.problem.cases
    roles = [[_role(name, case, case.name in unruled) for name in space.columns] for case in cases]
    roles.append([_shared_role(name, bool(unruled)) for name in space.columns])
    rule = np.outer([case.op is not None for case in cases] + [False], list(RULE_SIZES.values()))
    if set(space.columns) <= set(RULED_FLAGS):
        rule[:, _LISTED_TERM] = 0
    raw = [[size for role in row for size in RAW_SIZES[role]] for row in roles]
    nuisance = np.repeat(np.array(list(NUISANCE_SIZES.values())).T, [len(cases), 1], axis=0)
    variances = np.hstack([rule, raw, nuisance]) ** 2
    return Prior(roles, variances, _groups(roles, variances.shape))


def _role(name: str, case: Case, unruled: bool) -> Role:
    if name not in LAYOUT_FLAGS:
        return "premap" if name == PREMAP.name else "listed"
    if case.op is None or unruled:
        return "unruled"
    if name == DMA_SIZE.name:
        return "dma"
    return "ruled" if FLAGS[name] in sharding.flags_that_act(case) else "inert"


def _shared_role(name: str, unruled: bool) -> Role:
    if name == PREMAP.name:
        return "premap"
    if unruled or name not in LAYOUT_FLAGS:
        return "shared-unruled"
    return "shared-dma" if name == DMA_SIZE.name else "shared"


def _groups(roles: list[list[Role]], shape: tuple[int, ...]) -> Floats:
    spreads: dict[tuple[object, ...], Floats] = defaultdict(lambda: np.zeros(shape))

    def join(row: int, term: int, spread: float, *group: object) -> None:
        spreads[group][row, term] = spread

    for row, of_row in enumerate(roles):
        shared = row == len(roles) - 1
        for term in range(RULE.stop):
            join(row, term, TERM_SPREAD / 2, "rule", term)
            join(row, term, FAMILY_SPREAD / 2, "rule")
            join(row, term, CASE_SPREAD, "case", row)
        join(row, _LISTED_TERM, FAMILY_SPREAD, "family", "listed")  # a flag that does much also moves the best pieces
        for column, role in enumerate(of_row):
            for kind in range(3):
                term = RAW.start + 3 * column + kind
                join(row, term, TERM_SPREAD, "flag", column, shared)
                join(row, term, FAMILY_SPREAD, "family", "broken" if role in ("inert", "ruled") else role)
                join(row, term, CASE_SPREAD, "kind", kind)
        if not shared:
            join(row, NOISE, TERM_SPREAD, "noise")
    return np.array([each.ravel() for each in spreads.values()]).T
