from .deployment import Deployment as Deployment, deploy as deploy
from .engine.fleet import Fleet as Fleet
from .engine.policy import NO_GATE as NO_GATE, Plan as Plan, Policy as Policy, Server as Server
from .results.run import Run as Run
from .simulation import simulate as simulate
from .torch_step.batches import largest_batch as largest_batch
from .torch_step.estimate import Estimate as Estimate, estimate_step as estimate_step
from .torch_step.models import weightless_model as weightless_model
from .torch_step.record import record_operations as record_operations, weightless as weightless
from .traffic.prefixes import Prefixes as Prefixes
from .traffic.requests import Traffic as Traffic
from .traffic.traces import read_trace as read_trace
