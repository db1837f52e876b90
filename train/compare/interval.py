"""How sure a difference between two models is, given that both the people and the seeds are samples."""

from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95


class Difference(NamedTuple):
    mean: float
    margin: float | None  # half the interval; None with one person and one seed


class Part(NamedTuple):
    """One source of variance in the mean difference."""

    variance: float
    measured: float  # before what another part holds was taken out
    freedom: float


def paired_difference(
    errors: np.ndarray, baseline: np.ndarray, faces: np.ndarray, same_seeds: bool = False
) -> Difference:
    """From two [seeds, people] tables of mean errors, and each person's number of faces.

    People are paired, which removes how hard each one is. That alone is too sure: a lucky seed is lucky for
    everybody, so the spread of the seeds is added. With `same_seeds`, line for line, those are paired too:
    a seed decides the order of the batches, which is much of its luck.
    """
    shares = faces / faces.sum()
    by_person = errors.mean(0) - baseline.mean(0)
    both, seeds_alone = [], []
    if len(shares) > 1:
        variance = _variance_over_people(by_person, shares)
        # A few people with most of the faces count as a few.
        both.append(Part(variance, variance, max(1 / np.sum(shares**2) - 1, 1)))
    for table in (errors - baseline,) if same_seeds else (errors, baseline):
        if (seeds := len(table)) > 1:
            whole = float(np.var(table @ shares, ddof=1)) / seeds
            # What differs from person to person within a seed is in the people's variance already.
            counted = sum(_variance_over_people(run, shares) for run in table - table.mean(0))
            both.append(Part(max(whole - counted / (seeds - 1) / seeds, 0), whole, seeds - 1))
            seeds_alone.append(Part(whole, whole, seeds - 1))
    # A few people may agree by chance, but other people cannot make the seeds surer than they are on these.
    return Difference(float(by_person @ shares), max(_margin(both), _margin(seeds_alone)) if both else None)


def _margin(parts: list[Part]) -> float:
    from scipy.special import stdtrit

    variance = sum(part.variance for part in parts)
    if variance == 0:
        return 0.0
    # Satterthwaite's degrees of freedom. Small samples can make them fewer than any part's own.
    freedom = variance**2 / sum(part.measured**2 / part.freedom for part in parts)
    freedom = max(freedom, min(part.freedom for part in parts))
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * variance**0.5)


def _variance_over_people(values: np.ndarray, shares: np.ndarray) -> float:
    """Of the weighted mean. With equal shares it is the paired t-test's s² / n."""
    if len(shares) == 1:
        return 0.0
    return float(np.sum((shares * (values - values @ shares)) ** 2 / (1 - shares)))
