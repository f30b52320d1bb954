"""The `rankwise` command."""

import sys

from rankwise.moved import Forwarder, moved

_HOMES = {
    **moved("", "data", "cache check phantoms rehearsal"),
    **moved("", "running", "demo folds jobs launch scale slots slurm studies tether"),
    **moved("", "results", "collect comparison masks postprocessing report score tables"),
    **moved("", "sharing", "bundle_checks export model_card own_code pack packed_configs trained verify"),
}
sys.meta_path.append(Forwarder(__name__, _HOMES))
