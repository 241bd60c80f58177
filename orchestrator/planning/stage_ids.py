"""The ids of the dataset, evaluation and analysis stages. Algorithms declare their own stages.

An id is part of the store's format, like a protobuf field number. It has the form of an import
path, but is never imported: `registry.json` maps it to the function that computes the stage.
"""

from collections.abc import Mapping

from offsweep.planning.stage_node import StageKind

IMPORT = "offsweep.data.sources:load"
COLLECTION = "offsweep.data.rollout:roll_out"
EVALUATION = "offsweep.simulator:Simulator"

# The stages of `diagnose`.
GRADIENT_STATISTICS = "offsweep.diagnosis.survey:survey"
GRADIENT_AGREEMENT = "offsweep.diagnosis.survey:agreement"
ACTION_RMSE = "offsweep.diagnosis.survey:stray"
BEHAVIOUR_NOISE = "offsweep.diagnosis.survey:logging_noise"
REFIT = "offsweep.diagnosis.refit:refit"
REFIT_ERROR = "offsweep.diagnosis.refit:held_out"
SIMULATOR_PROBE = "offsweep.diagnosis.truth:probe"
PROBE_COMPARISON = "offsweep.diagnosis.truth:compare"

# The stages of `ope`. FQE is fitted Q evaluation.
FQE = "offsweep.algorithms.fqe:fqe"
FQE_VALUE = "offsweep.estimation.measures:fitted"
IMPORTANCE_SAMPLING = "offsweep.estimation.measures:weighted"
HOLDOUT_TRAINING = "offsweep.estimation.measures:on_half"
HOLDOUT_BOUND = "offsweep.estimation.measures:held_out"
TRUE_VALUE = "offsweep.estimation.measures:truth"

# The stages that use a dynamics ensemble. The first two are shared by `diagnose` and `ope`.
HELD_OUT_DYNAMICS = "offsweep.analysis:held_out_dynamics"
IDENTIFIABILITY = "offsweep.analysis:identifiability"
JACOBIAN_COMPARISON = "offsweep.analysis:jacobian_comparison"
REFERENCE_BC = "offsweep.analysis:reference_bc"
ROLLOUT_CALIBRATION = "offsweep.analysis:rollout_calibration"
MODEL_ROLLOUT = "offsweep.analysis:model_rollout"

STAGES: Mapping[str, tuple[StageKind, int]] = {
    COLLECTION: ("collect", 1),
    EVALUATION: ("evaluate", 1),
    FQE: ("train", 1),
    GRADIENT_STATISTICS: ("measure", 1),
    GRADIENT_AGREEMENT: ("measure", 1),
    ACTION_RMSE: ("measure", 1),
    BEHAVIOUR_NOISE: ("measure", 1),
    REFIT: ("train", 1),
    REFIT_ERROR: ("measure", 1),
    SIMULATOR_PROBE: ("measure", 1),
    PROBE_COMPARISON: ("measure", 1),
    FQE_VALUE: ("measure", 2),
    IMPORTANCE_SAMPLING: ("measure", 1),
    HOLDOUT_TRAINING: ("train", 1),
    HOLDOUT_BOUND: ("measure", 1),
    TRUE_VALUE: ("measure", 1),
    HELD_OUT_DYNAMICS: ("train", 1),
    IDENTIFIABILITY: ("measure", 1),
    JACOBIAN_COMPARISON: ("measure", 1),
    REFERENCE_BC: ("train", 1),
    ROLLOUT_CALIBRATION: ("measure", 1),
    MODEL_ROLLOUT: ("measure", 1),
}
"""Stage id → (kind, version). `IMPORT` is absent, since its key depends only on the data."""
