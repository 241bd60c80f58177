"""The file names and log markers that the job client and the job's entry point share."""

PREFLIGHT_CHECK_FILENAME = "offsweep-challenge.json"
"""A `PreflightCheck` as JSON, which the head node can read even if its Python version differs."""
PAYLOAD_FILENAME = "offsweep-work.pickle"
"""The pickled workflow, plan, execution options and callbacks."""

PREFLIGHT_PASSED_MARKER = "The head has the same code, and can use the store."
"""The line that the job prints once the head node has passed the preflight check."""
ERROR_MARKER = "offsweep stopped: "
"""The prefix of the error message that a failed job prints before it exits."""
