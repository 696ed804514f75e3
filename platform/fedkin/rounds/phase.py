"""What the server is doing at the moment, which every order carries to the hosts."""

from dataclasses import dataclass
from enum import Enum, auto


class Activity(Enum):
    """The purpose for which the server runs a method's code."""

    TRAINING = auto()
    """The method makes its state, in `start`, `round` or `after_rounds`."""
    SELECTING = auto()
    """Within a round of training, candidates for the cohort are scored on their training rows."""
    EVALUATING = auto()
    """The method's predictors are scored on held-out rows."""
    ADMITTING = auto()
    """Newcomers personalise and are scored, after the members have finished."""


@dataclass(frozen=True)
class Phase:
    """The part of a run that the server is in.

    Attributes:
        activity: The purpose for which the method's code runs.
        final: Whether training is over, so that the predictors that are scored now are the run's.
        variant: The position of the method's variant that is being evaluated, if it has variants.
        candidates: While selecting, the clients whose training loss is wanted.
    """

    activity: Activity = Activity.EVALUATING
    final: bool = False
    variant: int | None = None
    candidates: tuple[int, ...] = ()

    @property
    def affects_training(self) -> bool:
        """Whether what the method learns now can change what is trained."""
        return self.activity in (Activity.TRAINING, Activity.SELECTING)

    @property
    def selecting(self) -> bool:
        """Whether predictors are scored on training rows, to choose a cohort."""
        return self.activity is Activity.SELECTING

    @property
    def admitting(self) -> bool:
        """Whether the clients at work are newcomers."""
        return self.activity is Activity.ADMITTING
