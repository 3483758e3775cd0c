"""Choose how a file is counted, from what its labelled rows are worth, and say why."""

from collections.abc import Sequence

import numpy as np

from branchfit.errors import listing
from branchfit.inference.counting.label_shift import estimate_unchecked
from branchfit.inference.counting.planning import FEWEST_TO_CHECK, Planner
from branchfit.inference.counting.prediction_powered import PredictionPowered
from branchfit.inference.counting.sample import PageDraws, excess, is_uneven, lacks_classless_rows, why_not_random
from branchfit.inference.counting.tally import ErrorRate, Estimate, HeldOut, Positions, Tally, Z, combined

# A random sample is spread evenly over so many stretches of the file.
_STRETCHES = 20


class Estimator:
    def __init__(self, tally: Tally, groups: Sequence[Positions] = ()) -> None:
        """`groups` hold all the rows between them, if there are any."""
        drawn = tally.labelled[:0] if tally.origins is None else tally.labelled[tally.origins == "random"]
        unmarked = tally.labelled if tally.origins is None else tally.labelled[tally.origins == ""]
        if len(drawn):
            tally = tally.with_copies_labelled()
        self._tally = tally
        self.everything = np.arange(len(tally))
        self.warnings: list[str] = []
        self._groups = groups
        self._strata: Sequence[Positions] = [self.everything]
        self._checked: PredictionPowered | None = None
        page = PageDraws(tally, drawn) if len(drawn) else None
        self.sample = tally.labelled[:0]
        if not tally.is_labelled.all():
            self._choose_sample(page, unmarked)
        self.lumps: list[tuple[int, int]] = page.lump_sizes() if page and self._checked else []
        """The first row and the size of each much-repeated text that has no label."""
        self._in_lump = tally.mask(page.lumps if page and self._checked else self.everything[:0])
        self._in_sample = tally.mask(self.sample)
        self.whole = self.estimate(self.everything)
        self.method = self._describe_method()
        """In words."""
        lacking = tally.labels[tally.predicted.shape[1] :]
        if lacking:
            self.warnings.append(f"the model has no class {listing(lacking)}, so only the labelled rows count it")
        unmeasured = [tally.labels[label] for label in tally.unmeasured]
        if unmeasured and self.whole.method == "model":
            self.warnings.append(
                f"no held-out row has the class {listing(unmeasured)}, so nothing bounds its share: "
                "check a random sample"
            )

    def _choose_sample(self, page: PageDraws | None, unmarked: Positions) -> None:
        """The page's draws are random by design. Other labels are tested apart, so they cannot discredit those."""
        tally = self._tally
        if page:
            self.sample = page.sample
            unmarked = page.further(unmarked)
            if len(page.sample) and len(unmarked) < FEWEST_TO_CHECK:
                # Too few to test, and likelier picked than drawn.
                unmarked = unmarked[:0]
        if len(unmarked) and not self._admit(unmarked, page.ordinary if page else self.everything):
            unmarked = unmarked[:0]
        sample = self.sample
        if not len(sample):
            return
        trusts_model = self._trusts_model(sample)
        if tally.memorised is None:
            self.warnings.append(
                "this model does not record which rows it learned, so the checked rows count without its help. For "
                "narrower intervals, fit it again or, if it learned none of them, give --unseen (unseen=True)"
            )
        elif not trusts_model:
            self.warnings.append(
                "the model has learned the checked rows and has no out-of-fold predictions for them, so they count "
                "without its help. For narrower intervals, train it with `branchfit fit`, or check other rows"
            )
        weights = page.weights(len(unmarked)) if page else None
        self._checked = PredictionPowered(
            tally, sample, trusts_model, excess(tally, sample, tally.out_of_fold), weights
        )

    def _trusts_model(self, sample: Positions) -> bool:
        tally = self._tally
        return tally.memorised is not None and not excess(tally, sample, tally.memorised)

    def _admit(self, rows: Positions, pool: Positions) -> bool:
        """Add these rows to the sample, unless they are plainly no random sample of the pool."""
        tally = self._tally
        refusal = f"the {len(rows):,} labelled rows{' with no origin' * bool(len(self.sample))} are not used as"
        if lacks_classless_rows(tally, rows):
            self.warnings.append(
                f"{refusal} a random sample, as each has a class, though many texts seem to have none. A blank is "
                "not checked: write [] for a checked row that has no class"
            )
            return False
        in_pool = tally.mask(pool)
        groups = [group[in_pool[group]] for group in self._groups]
        uneven = len(groups) > 1 and is_uneven(tally, rows, groups)
        reason = why_not_random(tally, rows, groups if uneven else [pool], is_memorised=not self._trusts_model(rows))
        if reason:
            self.warnings.append(
                f"{refusal} a random sample, as {reason}: "
                "leave their labels out, and check rows that are drawn at random"
            )
            return False
        self.sample = np.union1d(self.sample, rows)
        if uneven:
            self._stratify()
        elif is_uneven(tally, rows, np.array_split(pool, _STRETCHES)):
            self.warnings.append(
                "the checked rows are bunched in parts of the file, so they are a random sample only if its order "
                "is random. If rows were added later, check some of those too, and count by their date"
            )
        return True

    def _stratify(self) -> None:
        in_sample = self._tally.mask(self.sample)
        self._strata = [rows for rows in self._groups if in_sample[rows].any()]
        unchecked = [rows for rows in self._groups if not in_sample[rows].any()]
        warning = "the checked rows are spread unevenly over the groups, so each group's are taken as its own sample"
        if unchecked:
            # As one, since they share the model's errors.
            self._strata = [*self._strata, np.concatenate(unchecked)]
            warning += f". Groups with none are counted by the model alone: {len(unchecked):,}"
        self.warnings.append(warning)

    def estimate(self, rows: Positions, plain: bool = False) -> Estimate:
        """A `plain` one is for comparing: it leans on no other rows, and each side of it takes half of the risk."""
        in_lump = self._in_lump[rows]
        if self._checked and in_lump.any():
            others = [] if in_lump.all() else [self.estimate(rows[~in_lump], plain)]
            return combined([*others, self._checked.unsampled(rows[in_lump])], independent=False)
        if len(self._strata) == 1:
            return self._within_stratum(rows, plain)
        wanted = self._tally.mask(rows)
        parts = [stratum[wanted[stratum]] for stratum in self._strata if wanted[stratum].any()]
        return combined([self._within_stratum(part, plain or len(parts) > 1) for part in parts])

    def _within_stratum(self, rows: Positions, plain: bool) -> Estimate:
        tally = self._tally
        if tally.is_labelled[rows].all():
            share = tally.known_total(rows) / len(rows)
            return Estimate(share, share, share, len(rows), len(rows), "exact")
        if self._checked and (len(self._strata) == 1 or self._in_sample[rows].any()):
            return self._checked.estimate(rows, plain)
        return estimate_unchecked(tally, rows)

    def _describe_method(self) -> str:
        tally = self._tally
        if self.whole.method == "exact":
            return "Every row has a label, so the figures are exact, and the model plays no part."
        if not self._checked:
            known = f", so the {len(tally.labelled):,} labelled rows count only for themselves" * bool(
                len(tally.labelled)
            )
            return f"No random sample was checked{known}. {self._assumption()}"
        checked = f"The {len(self.sample):,} checked rows are taken as a random sample"
        others = len(tally.labelled) - len(self.sample)
        if others:
            checked += f", and {others:,} other labelled rows count only for themselves"
        if tally.kind == "multi_label" and tally.origins is None and tally.truth.any(1).all():
            checked += " (a checked row with no class must hold [], as a blank is not checked)"
        if self.whole.method == "model":
            return f"{checked}. Some groups have none. {self._assumption()}"
        if self.whole.method == "checked":
            return f"{checked}. The figures come from them alone."
        return f"{checked}. They correct the model's errors, so the intervals hold however poor the model is."

    def _assumption(self) -> str:
        errors = self._tally.errors
        if isinstance(errors, HeldOut):
            alike = "each class" if self._tally.has_classes else "each value"
            return (
                f"The model's figures are corrected by its errors on {len(errors.truth):,} held-out rows. The "
                f"intervals assume that the texts of {alike} are like those in training, and would be labelled alike."
            )
        if isinstance(errors, ErrorRate):
            return (
                f"This model keeps only how often it erred on {errors.rows:,} held-out rows, so the intervals are "
                "wide. They assume that it errs no more often here. Fit it again for narrower ones."
            )
        if self._tally.has_classes:
            return "This model's errors were never measured, so nothing bounds the shares."
        return "This model's errors were never measured, so the intervals span the usual values in its training."

    def planner(self) -> Planner:
        tally = self._tally
        in_lumps = int(self._in_lump.sum())
        pool = len(tally) - len(tally.labelled) - in_lumps + len(self.sample)
        # The typical group is that of the middle row, when groups are ordered by size.
        sizes = np.sort([len(rows) for rows in self._groups])
        typical = int(sizes[np.searchsorted(sizes.cumsum(), len(tally) / 2)]) if len(sizes) > 1 else 0
        whole = self.estimate(self.everything[~self._in_lump]) if in_lumps else self.whole
        widest = float((whole.high - whole.low).max()) * (whole.rows / len(tally))
        variance = self._variance(pool)
        return Planner(variance, len(self.sample), pool, len(tally), typical, widest, tally.has_classes, bool(in_lumps))

    def _variance(self, pool: int) -> float:
        tally = self._tally
        if self._checked and FEWEST_TO_CHECK <= len(self.sample) < pool:
            plain = self._checked.estimate(self.everything[~self._in_lump], plain=True)
            error = (plain.high - plain.low).max() * plain.rows / pool / (2 * Z)
            return float(error**2 / (1 / len(self.sample) - 1 / pool))
        if isinstance(tally.errors, HeldOut):
            return float((tally.errors.truth - tally.errors.predicted).var(0).max())
        share = self.whole.share
        return float((share * (1 - share)).max()) if tally.has_classes else tally.spread**2
