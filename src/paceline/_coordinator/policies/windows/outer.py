"""The built-in outer optimizers, as the coefficients of each round's step."""

from collections.abc import Iterable

from paceline._protocol.messages import OuterStep
from paceline._protocol.settings import Settings

# Their rate and momentum. SlowMo's and DiLoCo's are those that their papers recommend.
_DEFAULTS = {
    "momentum": (1.0, 0.7),
    "slowmo": (1.0, 0.7),
    "diloco": (0.7, 0.9),
    "average": (1.0, 0.0),
}

# For each worker. The first changes are large and much alike, and going beyond them overshoots.
_WARM_UP_STEPS = 100


def outer_step(weights: Iterable[float], settings: Settings, *, done: int) -> OuterStep:
    """`weights` are the workers' shares of the round's samples. `done` steps came before it."""
    rate, momentum = _DEFAULTS[settings.outer]
    rate = settings.outer_lr or rate
    momentum = momentum if settings.outer_momentum is None else settings.outer_momentum
    concentration = sum(weight**2 for weight in weights)
    if settings.outer == "momentum":
        warmth = min(1.0, done * concentration / _WARM_UP_STEPS)
        momentum = warmth * min(momentum, 1 - concentration)
    of_change, of_velocity = (0.0, rate) if settings.outer == "slowmo" else (rate, rate * momentum)
    return OuterStep(momentum, of_change, of_velocity, workers=1 / concentration)
