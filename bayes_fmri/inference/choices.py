"""What a user may change in an explicit PyMC model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

LIKELIHOODS = ("normal", "student_t", "bounded")


@dataclass(frozen=True)
class ModelChoices:
    """Priors and a likelihood.

    Attributes
    ----------
    priors : mapping
        From a variable's name to a distribution such as ``pm.HalfNormal.dist(0.5)``.
    likelihood : {"normal", "student_t", "bounded"} or callable
        A callable takes the mean and the SD, and returns a distribution.
    wide : bool
        Give the means the far wider prior of the fast path and the exact sampler.
    swappable : bool
        Hold whatever differs between features in ``pm.Data``, to compile one for all. Users do not
        get such models: PyMC redraws whatever follows from data that a posterior has not recorded.
    guided : bool
        Let the examples choose the coordinates that a sampler sees. It then has no prior draws.
    """

    priors: Mapping[str, Any] = field(default_factory=dict)
    likelihood: str | Callable[[Any, Any], Any] = "normal"
    wide: bool = False
    swappable: bool = False
    guided: bool = False

    def __post_init__(self) -> None:
        if not callable(self.likelihood) and self.likelihood not in LIKELIHOODS:
            raise ValueError(
                f"likelihood={self.likelihood!r} is not one of {LIKELIHOODS}, or a function from "
                "the mean and the SD to a PyMC distribution."
            )
        if not isinstance(self.priors, Mapping):
            raise TypeError("priors must be a mapping, such as {'tau': pm.HalfNormal.dist(0.5)}.")
        for name, prior in self.priors.items():
            if getattr(prior, "owner", None) is None or prior.name is not None:
                raise TypeError(
                    f"priors[{name!r}] must be a distribution made by .dist(), such as "
                    f"pm.HalfNormal.dist(0.5), not {prior!r}."
                )

    @property
    def likelihood_name(self) -> str:
        """One of ``LIKELIHOODS``, or ``"custom"``."""
        return "custom" if callable(self.likelihood) else self.likelihood

    @property
    def is_default(self) -> bool:
        """Whether the model is the one that the fast path solves."""
        return not self.priors and self.likelihood == "normal"


DEFAULT_CHOICES = ModelChoices()
