"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.ensembles._decomposition import LOSSES, norm_order, probed_member, refuse_mask, scalar_targets
from lightning_robust.ensembles._dverge import distil
from lightning_robust.ensembles._igat import WRONG_CLASS_RULES
from lightning_robust.ensembles._inner_layers import layer_at
from lightning_robust.ensembles._input_gradients import check_twice_differentiable
from lightning_robust.ensembles._linf import checked_radius, linf_feasible_set
from lightning_robust.ensembles._lotos import REDUCTIONS, is_frozen, normalised_weights
from lightning_robust.ensembles._member_loss import summed_task_loss
from lightning_robust.ensembles._outputs import read_logits, stack_logits, summed_cross_entropy
from lightning_robust.ensembles._pdd import MOST_BINS, pdd_layer
