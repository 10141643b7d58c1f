from .probe import linear_cost as linear_cost
from .schedulers import Scheduler as Scheduler, scheduler as scheduler
from .theory import (
    LinearCost as LinearCost,
    crossover_batch_size as crossover_batch_size,
    eb_advantage as eb_advantage,
    eb_throughput as eb_throughput,
    mb_throughput as mb_throughput,
    optimal_threshold as optimal_threshold,
    paper_safe_batch_size as paper_safe_batch_size,
    safe_batch_size as safe_batch_size,
    threshold_correction as threshold_correction,
)
