"""Methods: ways to get an alignment at a site. To add one, subclass `Method` and list it here."""

from intervene.methods.base import Method
from intervene.methods.das import DAS
from intervene.methods.full import Full
from intervene.methods.gradient import Gradient, GradientDAS
from intervene.methods.mean import MeanDifference
from intervene.methods.pca import PCA
from intervene.methods.probe import Probe
from intervene.methods.random import Random

_ALL = DAS(), Gradient(), GradientDAS(), Full(), MeanDifference(), Probe(), PCA(), Random()
METHODS: dict[str, Method] = {method.name: method for method in _ALL}
