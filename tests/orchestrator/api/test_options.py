"""The execution options of `sweep`, `tune`, `diagnose` and `ope`, in the API and the CLI."""

from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

import offsweep
from offsweep.cli.app import app

POSITIONAL_ARGUMENTS = {
    "sweep": ["quickstart", "store"],
    "tune": ["tune_beta", "store"],
    "diagnose": ["store"],
    "ope": ["store"],
}
DEFAULTS = {"address": None, "detach": False, "cpus": None, "device": "auto", "population": None}


@pytest.mark.parametrize("function_name", POSITIONAL_ARGUMENTS)
@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"cpu": 2}, TypeError, r"{name}\(\) got an unexpected keyword argument 'cpu'; .* cpus\?"),
        ({"detatch": True}, TypeError, r"did you mean detach\?"),
        ({"cpus": 0}, offsweep.InputError, "cpus is 0"),
    ],
)
def test_an_invalid_option_is_rejected_before_the_store_is_created(
    function_name, options, error_type, message
):
    with pytest.raises(error_type, match=message.format(name=function_name)):
        getattr(offsweep, function_name)(*POSITIONAL_ARGUMENTS[function_name], **options)
    assert not Path("store").exists()


@pytest.mark.parametrize(
    "command", ["sweep spec --out store", "tune spec --out store", "diagnose store", "ope store"]
)
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", DEFAULTS),
        (
            "--address auto --detach --cpus 3 --device cpu --population 8",
            {"address": "auto", "detach": True, "cpus": 3, "device": "cpu", "population": 8},
        ),
    ],
)
def test_a_command_passes_the_execution_options_to_its_api_function(command, flags, expected):
    arguments = f"{command} {flags}".split()
    detached = offsweep.Detached(job="job", address="address", store="store", sweep="sweep")
    with mock.patch.object(offsweep, arguments[0], return_value=detached) as function:
        result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    assert expected.items() <= function.call_args.kwargs.items()
