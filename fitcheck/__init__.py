"""Plan where llama.cpp puts a model. The names here are the public API: see docs/reference.md."""

from fitcheck.engine import Card, Engine, Fit, Inspection, Trace
from fitcheck.errors import BadInputError, EngineCrashError, FitcheckError
from fitcheck.features.plan.planner import Plan, plan
from fitcheck.models import builtin_names, find_model
from fitcheck.planning.placement import Placement

__all__ = [
    "BadInputError",
    "Card",
    "Engine",
    "EngineCrashError",
    "Fit",
    "FitcheckError",
    "Inspection",
    "Placement",
    "Plan",
    "Trace",
    "builtin_names",
    "find_model",
    "plan",
]
