"""The estimate of a training stage's peak memory, and the limit that planning enforces."""

import pytest

import offsweep
from offsweep import InputError
from offsweep.planning.memory_limit import estimate_stage_bytes
from tests.support import disable_ray, run_in_process, tiny


def test_the_estimate_counts_networks_snapshots_and_activations():
    settings = {"hidden": (10,), "batch_size": 8, "snapshots": 5, "steps": 3, "members": 4}
    bytes_per_float = 4
    parameter_count = (3 + 1) * 10 + (10 + 1) * 2  # the layer sizes are 3, 10 and 2
    network_count = 1 + 4  # an actor, and one critic per member
    snapshot_count = 3  # 5 are requested, but a step takes at most one
    pass_count = 6 // 3  # a forward and backward pass takes 3 of the step's 6 matmuls
    activations_per_pass = 8 * (3 + 10 + 2)  # batch_size times the sum of the layer sizes
    # `memory_limit` lists what each of these copies holds.
    network_copies, snapshot_copies, activation_copies = 7, 2, 2
    assert estimate_stage_bytes(settings, matmuls_per_step=6, dimensions=(3, 2)) == {
        "weights and optimiser state": (
            bytes_per_float * network_copies * network_count * parameter_count
        ),
        "snapshots": bytes_per_float * snapshot_copies * snapshot_count * parameter_count,
        "activations": bytes_per_float * activation_copies * pass_count * activations_per_pass,
    }


@pytest.mark.parametrize(
    ("algorithm", "common_settings", "setting_name", "accepted_value", "rejected_value"),
    [
        ("bc", {}, "hidden", [4096] * 8, [16384] * 64),
        ("bc", {"hidden": [16384] * 2}, "batch_size", 4096, 2**20),
        ("bc", {"hidden": [8192] * 2, "steps": 1000}, "snapshots", 20, 1000),
        ("ensemble", {"hidden": [8192] * 2}, "members", 10, 100),
    ],
)
def test_a_dry_run_rejects_a_stage_over_the_limit(
    algorithm, common_settings, setting_name, accepted_value, rejected_value
):
    def plan_sweep(value):
        spec = tiny(algorithms={algorithm: common_settings | {setting_name: value}})
        return offsweep.dry_run(spec, "store")

    assert len(plan_sweep(accepted_value).missing) == 3  # collection, training and evaluation
    with pytest.raises(
        InputError, match=rf"for {algorithm}.* limit .* 128 GiB; reduce .*{setting_name}"
    ):
        plan_sweep(rejected_value)


def test_ope_rejects_an_fqe_stage_over_the_limit():
    run_in_process(tiny())
    with disable_ray(), pytest.raises(InputError, match=r"fqe of .* needs about"):
        offsweep.ope("store", settings={"hidden": [16384] * 64})
