"""The Decide tab: the views that help to choose a cache for a deployment."""

from .plan import PlanView
from .services import Services


def lay_out(services: Services) -> None:
    PlanView(services)
