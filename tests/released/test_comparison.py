"""The comparison can fail, and lets additions pass."""

import pytest

from tests.released.comparison import differences
from tests.released.frozen import CORRECTED, broken, released, rules_for
from tests.released.samples import JSON_SAMPLES, flags_in

ADVICE = "advice_format_1"


def holders(value):
    """Every object in a document, but of a list only its first entry."""
    if isinstance(value, dict):
        yield value
        for key, each in value.items():
            if key != "rejected":  # its keys are data
                yield from holders(each)
    elif isinstance(value, list) and value:
        yield from holders(value[0])


def first_entries(value):
    if isinstance(value, dict):
        return {key: first_entries(each) for key, each in value.items()}
    return [first_entries(each) for each in value[:1]] if isinstance(value, list) else value


@pytest.mark.parametrize("name", [*JSON_SAMPLES, "api"])
def test_no_field_can_go_or_change_its_type(name):
    was, today, rules = (
        first_entries(released(name)),
        first_entries(released(name)),
        rules_for(name),
    )
    assert differences(was, today, rules) == {}
    for holder in list(holders(today)):
        for key, value in list(holder.items()):
            del holder[key]
            assert differences(was, today, rules), f"{key} went unnoticed"
            if value is not None:
                holder[key] = 1 if isinstance(value, str) else "text"
                assert differences(was, today, rules), f"{key} changed its type unnoticed"
            holder[key] = value


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda a: a["given"]["plan"].update(cpu_weights_mib=1.5), ".given.plan.cpu_weights_mib"),
        (lambda a: a["given"]["plan"]["args"].append("-nkvo"), ".given.plan.args"),
        (lambda a: a["given"]["plan"]["layers"].pop(), ".given.plan.layers"),
        (lambda a: a["given"]["plan"].update(test_loads=3.5), ".given.plan.test_loads"),
        (lambda a: a["given"]["plan"].update(fits=1), ".given.plan.fits"),
        (lambda a: a["given"]["predicted"].update(tg=None), ".given.predicted.tg"),
        (lambda a: a["given"]["predicted"].update(tg_range=[]), ".given.predicted.tg_range"),
    ],
)
def test_a_break_is_named_by_its_path(change, path):
    advice = released(ADVICE)
    change(advice)
    assert list(broken(ADVICE, advice)) == [path]


def test_a_released_option_cannot_go():
    advice = released(ADVICE)
    gone = advice["options"].pop()
    assert broken(ADVICE, advice) == {f".options[{gone['name']}]": "missing"}


def test_additions_new_wording_and_new_predictions_pass():
    advice = released(ADVICE)
    advice["options"] = [advice["options"][0] | {"name": "new"}, *reversed(advice["options"])]
    advice["notes"].append("A new note.")
    advice["given"] |= {"added": 1, "change": "other words"}
    advice["given"]["predicted"]["tg"] *= 2
    advice["given"]["plan"]["test_loads"] += 1
    assert broken(ADVICE, advice) == {}


def test_flags_are_read_from_the_options_alone():
    text = """Usage: fitcheck x
  --in-an-example 3
Options:
  -t, --threads N  Like
                   --wrapped text.
  --json           Print JSON.
"""
    assert flags_in(text) == {"-t": True, "--threads": True, "--json": False}


def test_a_correction_excuses_one_value_and_no_other(monkeypatch):
    monkeypatch.setitem(CORRECTED, "plan", {".context": "2048 became 4096"})
    assert broken("plan", released("plan") | {"context": 4096}) == {}
    assert list(broken("plan", released("plan") | {"context": 512})) == [".context"]
    assert list(broken("plan", released("plan"))) == [".context"]
