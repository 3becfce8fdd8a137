# The public names. `__init__.py` imports each from here when it is first used.
from .analysis.audit.report import Audit as Audit, Control as Control
from .analysis.audit.run import audit as audit
from .analysis.circuits.circuit import Circuit as Circuit
from .analysis.circuits.edges import patch_edges as patch_edges
from .analysis.circuits.explain import explain as explain
from .analysis.circuits.explanation import Explanation as Explanation
from .analysis.circuits.faithfulness import (
    Faithfulness as Faithfulness,
    FaithfulnessCurve as FaithfulnessCurve,
)
from .analysis.collect import collect as collect
from .analysis.evaluate import (
    Evaluation as Evaluation,
    evaluate as evaluate,
    keep_correct as keep_correct,
)
from .analysis.features.check import (
    AutoencoderCheck as AutoencoderCheck,
    check_autoencoder as check_autoencoder,
)
from .analysis.features.result import FeatureEffects as FeatureEffects
from .analysis.features.run import patch_features as patch_features
from .analysis.locate.result import Located as Located
from .analysis.locate.run import locate as locate
from .analysis.locate.screen import Screen as Screen
from .analysis.logit_lens import LogitLens as LogitLens, logit_lens as logit_lens
from .analysis.overlap import Overlap as Overlap, overlap as overlap
from .analysis.patching.presets import patch_heads as patch_heads, patch_tokens as patch_tokens
from .analysis.patching.result import PatchGrid as PatchGrid
from .analysis.patching.run import patch as patch
from .analysis.steering.result import SteeringSweep as SteeringSweep
from .analysis.steering.run import steer as steer, sweep_steering as sweep_steering
from .analysis.sweeps.result import Sweep as Sweep
from .analysis.sweeps.run import sweep_das as sweep_das
from .architectures import register_family as register_family
from .data.causal.data import Comparison as Comparison, Counterfactuals as Counterfactuals
from .data.causal.model import CausalModel as CausalModel
from .data.causal.sampling import counterfactuals as counterfactuals
from .data.examples import AnyOf as AnyOf, Example as Example
from .effects.ace import ace as ace, individual_effect as individual_effect
from .effects.credo import credo_penalty as credo_penalty
from .effects.curves import CausalEffect as CausalEffect
from .effects.mediation import (
    MediatedEffects as MediatedEffects,
    measure_effects as measure_effects,
)
from .effects.mediators import fit_mediators as fit_mediators
from .effects.priors import PriorCurve as PriorCurve
from .effects.sequences import (
    SequenceEffect as SequenceEffect,
    lookback as lookback,
    sequence_ace as sequence_ace,
)
from .effects.site_ace import site_ace as site_ace
from .errors import (
    InputError as InputError,
    InterveneError as InterveneError,
    JudgeError as JudgeError,
    ModelMismatchError as ModelMismatchError,
    ProcessError as ProcessError,
    SiteError as SiteError,
    StorageError as StorageError,
)
from .example_files.reading import read_examples as read_examples
from .execution.planner import Plan as Plan
from .execution.storage.budget import Budget as Budget
from .execution.storage.shared_cache import Cache as Cache
from .inputs.batch import Batch as Batch, Occurrence as Occurrence
from .inputs.template import Template as Template
from .interventions.alignment import Alignment as Alignment
from .interventions.bases import (
    Basis as Basis,
    Boundless as Boundless,
    Invertible as Invertible,
    Mask as Mask,
    Nested as Nested,
    Neurons as Neurons,
    Rotation as Rotation,
    SparseAutoencoder as SparseAutoencoder,
    Subspace as Subspace,
)
from .interventions.builtin import (
    Add as Add,
    Apply as Apply,
    InfoOf as InfoOf,
    Mean as Mean,
    Noise as Noise,
    Set as Set,
    SourceOf as SourceOf,
    Swap as Swap,
    Zero as Zero,
)
from .interventions.edit import Edit as Edit
from .interventions.intervention import Intervention as Intervention
from .interventions.knockout import Knockout as Knockout
from .interventions.learned import (
    DiReFT as DiReFT,
    LoReFT as LoReFT,
    SteeringVector as SteeringVector,
)
from .methods.das import train_das as train_das
from .methods.iit import train_iit as train_iit
from .methods.localist import (
    Search as Search,
    brute_force as brute_force,
    nearest_localist as nearest_localist,
)
from .methods.train import train as train
from .metrics import Metric as Metric
from .metrics.judge import Judge as Judge
from .model import (
    Generation as Generation,
    IntervenableModel as IntervenableModel,
    Result as Result,
)
from .reports.run import report as report
from .results.agreement import Agreement as Agreement
from .results.scores import Score as Score
from .sites import Site as Site
from .training.plots import plot_angles as plot_angles, plot_training as plot_training
from .training.result import Fit as Fit
from .utils.indexing import Ends as Ends, New as New

__version__: str
