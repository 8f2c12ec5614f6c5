"""What `import fitcheck` gave in version 0.1.0, it still gives."""

import pytest

import fitcheck
from tests.released import api
from tests.released.frozen import broken, released
from tests.released.samples import portable


def test_names_signatures_and_results_are_kept():
    assert broken("api", portable(api.describe())) == {}


@pytest.mark.parametrize("name", api.CALLABLES)
def test_an_added_parameter_is_optional(name):
    known = released("api")["signatures"][name]
    required = {key for key, p in api.signature(name).items() if p["default"] == "required"}
    assert required <= set(known)


def test_bad_input_raises_the_released_error(tmp_path):
    with pytest.raises(fitcheck.BadInputError, match=r"missing\.gguf"):
        fitcheck.plan(tmp_path / "missing.gguf", vram="8GB")
