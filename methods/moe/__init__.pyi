from .bound import Bound as Bound
from .fit import Fit as Fit, fit_bound as fit_bound
from .logs import read_logs as read_logs
from .solvable import solvable_errors as solvable_errors
from .step.job import Job as Job, training_job as training_job
from .step.search import Step as Step, simulate_step as simulate_step
