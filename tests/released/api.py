"""Describes the Python API of whichever fitcheck is installed. As a program, prints that."""

import dataclasses
import inspect
import json

import msgspec

import fitcheck

MODEL = "tinyllama-1.1b-q4_k_m"
# The engine's other methods were released as private.
CALLABLES = (
    "plan",
    "builtin_names",
    "find_model",
    "Card",
    "Engine",
    "Engine.fit",
    "Engine.inspect",
    "Engine.use_cards",
    "Engine.close",
    "Plan.to_json",
)
ERRORS = ("FitcheckError", "BadInputError", "EngineCrashError")


def signature(dotted_name):
    """Each parameter's place among the positional ones (or None), keyword use and default."""
    function = fitcheck
    for name in dotted_name.split("."):
        function = getattr(function, name)
    parameters = inspect.signature(function).parameters.values()
    return {
        p.name: {
            "position": None if p.kind is p.KEYWORD_ONLY else position,
            "by_keyword": p.kind is not p.POSITIONAL_ONLY,
            "default": "required" if p.default is p.empty else repr(p.default),
        }
        for position, p in enumerate(parameters)
    }


def attributes(value):
    """A result as a caller reads it: fields and properties alike, all the way down."""
    if isinstance(value, list | tuple):
        return [attributes(entry) for entry in value]
    if isinstance(value, dict):
        return {key: attributes(entry) for key, entry in value.items()}
    if isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        public = {name: getattr(value, name) for name in dir(value) if name[0] != "_"}
        return {name: attributes(each) for name, each in public.items() if not callable(each)}
    return value


def results():
    card = fitcheck.Card(1500 * 2**20)
    args = ["-m", str(fitcheck.find_model(MODEL)), "-c", "2048"]
    with fitcheck.Engine([card]) as engine:
        fit = engine.fit(args)
        upstream = engine.fit(args, program="llama-fit-params", upstream=True)
        loaded = engine.inspect([*args, *fit.flags], trace=True)
        engine.use_cards([fitcheck.Card(2**20)])
        hopeless = engine.fit(args)
    plan = fitcheck.plan(MODEL, ["-c", "2k"], vram="1500MiB")
    found = {
        "card": card,
        "fit": fit,
        "upstream_fit": upstream,
        "hopeless_fit": hopeless,
        "inspection": loaded,
        "plan": plan,
    }
    described = {name: attributes(each) for name, each in found.items()}
    tensors = described["inspection"]["tensors"]
    described["inspection"]["tensors"] = [each for each in tensors if each["layer"] in (-1, 0)]
    types = found | {"trace": loaded.decode, "placement": plan.stock}
    exported = {name: getattr(fitcheck, name) for name in fitcheck.__all__}
    classes = {name: each for name, each in exported.items() if isinstance(each, type)}
    return described | {
        "plan_json": json.loads(plan.to_json()),
        "is_instance": {
            name: {kind: True for kind, each in classes.items() if isinstance(value, each)}
            for name, value in types.items()
        },
    }


def describe():
    return {
        "exports": {name: callable(getattr(fitcheck, name)) for name in fitcheck.__all__},
        "signatures": {name: signature(name) for name in CALLABLES},
        "caught_as": {
            name: {base.__name__: True for base in getattr(fitcheck, name).__mro__}
            for name in ERRORS
        },
        "builtin_names": dict.fromkeys(fitcheck.builtin_names(), True),
        "results": results(),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
