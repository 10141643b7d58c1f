from .bound import Bound as Bound
from .fit import Fit as Fit, fit_bound as fit_bound
from .job import Job as Job, training_job as training_job
from .logs import read_logs as read_logs
from .solvable import solvable_errors as solvable_errors
from .step import Step as Step, simulate_step as simulate_step
