"""Offline checks of the cluster configuration files, after Ray has merged in its defaults."""

import subprocess
import tomllib
from pathlib import Path

import botocore.session
import pytest
import yaml
from botocore.exceptions import ParamValidationError
from botocore.validate import validate_parameters
from ray.autoscaler._private.aws import config as aws_bootstrap
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[2]
COMMAND_KEY_PREFIXES = ["head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]


def load_merged_config(name):
    return prepare_config(yaml.safe_load((ROOT / name).read_text()))


@pytest.fixture(params=["cluster.yaml", "cluster-local.yaml"])
def config(request):
    return load_merged_config(request.param)


@pytest.fixture
def aws_config():
    return load_merged_config("cluster.yaml")


def list_commands(config):
    return [command for prefix in COMMAND_KEY_PREFIXES for command in config[f"{prefix}_commands"]]


def test_the_ray_schema_accepts_the_file_but_not_a_misspelled_key(config):
    validate_config(config)
    with pytest.raises(Exception, match="idle_minutes"):
        validate_config(config | {"idle_minutes": 5})


def test_the_ec2_api_schema_accepts_each_node_type_but_not_a_misspelled_key(aws_config):
    # A service model is read from botocore's own files. No client is created.
    model = botocore.session.Session().get_service_model("ec2")
    shape = model.operation_model("RunInstances").input_shape
    assert aws_config["available_node_types"].keys() == {"head", "cpu", "gpu"}
    for node_type in aws_config["available_node_types"].values():
        request = node_type["node_config"] | {"MinCount": 1, "MaxCount": 1}  # Ray adds these two
        validate_parameters(request, shape)
        with pytest.raises(ParamValidationError, match="InstanceTyp"):
            validate_parameters(request | {"InstanceTyp": "m5.large"}, shape)


def test_every_command_is_valid_shell(config):
    for command in list_commands(config):
        result = subprocess.run(["bash", "-n", "-c", f"({command})"], capture_output=True)
        assert (result.returncode, result.stderr) == (0, b""), command


def test_a_token_is_required_and_the_dashboard_is_on_loopback(config):
    assert config["auth_mode"] == "token"
    [start_command] = [
        command for command in config["head_start_ray_commands"] if "ray start" in command
    ]
    assert "--dashboard-host=127.0.0.1" in start_command.split()
    assert "RAY_USAGE_STATS_ENABLED=0" in start_command.split()


def test_nodes_install_only_the_checkout_at_its_pinned_versions(config):
    for phase in ("head_setup_commands", "worker_setup_commands"):
        # The command with "uv==" installs uv itself.
        [install_command] = [
            line for line in config[phase] if "pip install" in line and "uv==" not in line
        ]
        assert "-c constraints.txt '.[aws]'" in install_command


def test_the_file_mounts_are_exactly_the_build_inputs(config):
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = pyproject["tool"]["setuptools"]["package-dir"].values()
    build_inputs = {"pyproject.toml", "constraints.txt", pyproject["project"]["readme"], *packages}
    assert config["file_mounts"] == {f"~/offsweep-source/{name}": name for name in build_inputs}


def test_the_venv_is_prepended_to_the_path_once_even_if_setup_runs_twice(config, tmp_path):
    [command] = [command for command in config["head_setup_commands"] if ".bashrc" in command]
    (tmp_path / ".bashrc").write_text("# no newline at the end")
    search_path = subprocess.check_output(
        ["bash", "-c", f'({command}); ({command}); source ~/.bashrc; echo "$PATH"'],
        env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"},
        stdin=subprocess.DEVNULL,
        text=True,
    )
    assert search_path == f"{tmp_path}/offsweep-venv/bin:/usr/bin:/bin\n"


def test_ray_adds_no_security_group_role_or_image_of_its_own(aws_config, monkeypatch):
    for factory_name in ("_client", "_resource"):
        monkeypatch.setattr(aws_bootstrap, factory_name, lambda *_: pytest.fail("Ray called AWS"))
    # Ray's default security group would allow SSH from anywhere.
    aws_bootstrap._configure_security_group(aws_config)
    aws_bootstrap._configure_iam_role(aws_config)
    aws_bootstrap._check_ami(aws_config)
    assert aws_config == load_merged_config("cluster.yaml")


def test_workers_are_spot_instances_scale_from_zero_and_have_their_own_iam_profile(aws_config):
    head, cpu, gpu = (aws_config["available_node_types"][name] for name in ("head", "cpu", "gpu"))
    assert head["resources"] == {"CPU": 0}
    assert "InstanceMarketOptions" not in head["node_config"]
    for worker in (cpu, gpu):
        assert worker["min_workers"] == 0
        assert worker["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
        profile = worker["node_config"]["IamInstanceProfile"]
        assert profile == {"Name": aws_config["metadata"]["worker_profile"]}
    assert cpu["max_workers"] > 0
    assert gpu["max_workers"] == 0
    assert aws_config["idle_timeout_minutes"] <= 10
    assert aws_config["provider"]["cache_stopped_nodes"] is False
