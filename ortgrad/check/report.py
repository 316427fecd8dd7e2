"""What a check of gradients found."""

from dataclasses import dataclass

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.check.judge import SEVERITY, Status

_ADVICE = {
    "failed": "Narrow it down with wrt and of: the faulty rule lies between them.",
    "inconclusive": "The finite differences are too uncertain here, from kinks or from rounding. "
    "Try other or smaller inputs, another random_seed, or a larger tolerance.",
}


@dataclass(frozen=True)
class Finding:
    """For one tensor at one order. The figures are fractions of the gradient's size."""

    order: int
    wrt: str
    precision: str
    status: Status
    error: float
    uncertainty: float

    def __str__(self) -> str:
        return (
            f"{quoted(self.wrt)} at order {self.order} is off by {self.error:.1e} "
            f"± {self.uncertainty:.1e} in {self.precision}"
        )


@dataclass(frozen=True)
class GradientCheck:
    """True only if every finding passed."""

    findings: list[Finding]

    @property
    def status(self) -> Status:
        return max((finding.status for finding in self.findings), key=SEVERITY.index)

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __str__(self) -> str:
        if self:
            return (
                f"The check passed: {len(self.findings)} gradients agree with finite differences."
            )
        worst = [finding for finding in self.findings if finding.status == self.status]
        verb = "failed" if self.status == "failed" else "is inconclusive"
        return (
            f"The check {verb} for {len(worst)} of {len(self.findings)} gradients: "
            f"{'; '.join(map(str, worst[:3]))}. {_ADVICE[self.status]}"
        )


class GradientCheckError(OrtgradError, AssertionError):
    """A check failed, or was inconclusive."""

    def __init__(self, report: GradientCheck) -> None:
        super().__init__(str(report))
        self.report = report
