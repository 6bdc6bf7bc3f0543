"""Detection jobs, as `unitbox detect` runs them: source files in, results and output files out."""

from unitbox.jobs.job import Job, detect_files
from unitbox.jobs.results import Result

__all__ = ["Job", "Result", "detect_files"]
