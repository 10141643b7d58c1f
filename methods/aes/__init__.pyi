from .agents import PPO as PPO, SAC as SAC
from .drift import Drift as Drift, MujocoDrift as MujocoDrift
from .multi_goal import GoalDrift as GoalDrift, MultiGoal as MultiGoal
from .scheduler import Scheduler as Scheduler
from .soft_q import SoftQ as SoftQ
