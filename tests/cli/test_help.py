import pytest
from typer.testing import CliRunner

from fitcheck.cli import COMMANDS, build_app


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_a_report_has_json(name):
    text = CliRunner().invoke(build_app([name]), [name, "--help"]).stdout
    assert f"fitcheck {name}" in text.partition("Example")[2]
    assert ("--json" in text) == (name not in ("charts", "exec", "patch", "serve"))
