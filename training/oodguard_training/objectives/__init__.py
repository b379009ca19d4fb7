"""The training objectives, one a file. Batch sizes, mining and attacks are in their recipes."""

from oodguard_training.objectives.acet import Acet
from oodguard_training.objectives.atom import Atom
from oodguard_training.objectives.base import Objective
from oodguard_training.objectives.ccu import Ccu
from oodguard_training.objectives.ceda import Ceda
from oodguard_training.objectives.ntom import Ntom
from oodguard_training.objectives.outlier_exposure import OutlierExposure
from oodguard_training.objectives.rotation import Rotation
from oodguard_training.objectives.rowl import Rowl
from oodguard_training.objectives.sofl import Sofl
from oodguard_training.objectives.standard import Standard

OBJECTIVES: dict[str, type[Objective]] = {
    "atom": Atom,
    "ntom": Ntom,
    "oe": OutlierExposure,
    "sofl": Sofl,
    "ceda": Ceda,
    "acet": Acet,
    "ccu": Ccu,
    "rowl": Rowl,
    "rotation": Rotation,
    "standard": Standard,
}
