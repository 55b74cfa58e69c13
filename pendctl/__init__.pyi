from .errors import InputError as InputError
from .loop.controllers import Policy as Policy
from .loop.loop import Loop as Loop
from .loop.response import Outcome as Outcome
from .loop.sensors import Sensors as Sensors
from .loop.signals import Noise as Noise
from .loop.signals import Pulse as Pulse
from .loop.signals import Reference as Reference
from .loop.signals import Sine as Sine
from .loop.signals import Step as Step
from .network.network import Network as Network
from .network.network import load as load
from .plant.rig import Rig as Rig
from .plant.teacher import Teacher as Teacher
from .training.dataset import Dataset as Dataset
from .training.least_squares import least_squares as least_squares
from .training.objective import Objective as Objective
from .training.registry import make_trainer as make_trainer
from .training.registry import register as register
from .training.registry import trainers as trainers
from .training.train import Fit as Fit
from .training.train import train as train
from .training.trainer import Iterate as Iterate
from .training.trainer import Stop as Stop
from .training.trainer import Trainer as Trainer

__version__: str
