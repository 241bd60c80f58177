from . import data as data
from .errors import InputError as InputError
from .errors import RunError as RunError
from .execution.sweep import sweep as sweep
from .plan.preview import dry_run as dry_run
from .results.report import Report as Report
from .results.report import report as report
