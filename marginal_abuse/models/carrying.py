"""Carry a trained head over to a model whose raters are partly new."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from marginal_abuse.models.network import Line, Network
from marginal_abuse.tasks.pooling import Pooling


def mean_head(heads: Line, pooling: Pooling) -> Line:
    """The one head whose logits are the average of all the heads' logits."""
    shares = pooling.weights if pooling.kind in ("mean", "vote") else None
    weight, bias = (
        np.average(part.reshape(-1, pooling.task.n_logits, *part.shape[1:]), 0, shares)
        for part in heads
    )
    return weight, bias


def carry_over(old: Network, new: Network) -> bool:
    """Give `new` the head of `old`, if they are of one method and shape. Return whether they are.

    A known rater keeps their terms, and a new one gets the mean of the earlier raters' terms.
    """
    if type(old) is not type(new):
        return False
    given, wanted, wider = _head_state(old), _head_state(new), _with_one_more_rater(new)
    place = {rater: row for row, rater in enumerate(old.crowd.raters)}
    rows = torch.tensor([place.get(rater, len(place)) for rater in new.crowd.raters])
    shares = torch.tensor(old.crowd.n_votes) / sum(old.crowd.n_votes)
    carried = {}
    for name in wanted.keys() & given.keys():
        value = given[name]
        for axis in np.flatnonzero(np.not_equal(wanted[name].shape, wider[name].shape)).tolist():
            by_rater = value.movedim(axis, 0).unflatten(0, (len(place), -1))
            mean = torch.tensordot(shares, by_rater, dims=1)
            value = torch.cat([by_rater, mean[None]])[rows].flatten(0, 1).movedim(0, axis)
        carried[name] = value
    if given.keys() != wanted.keys() or any(carried[n].shape != v.shape for n, v in wanted.items()):
        return False
    new.load_state_dict(carried, strict=False)
    new.is_warm = True
    return True


def _head_state(member: Network) -> dict[str, Tensor]:
    state = member.state_dict().items()
    return {name: value for name, value in state if not name.startswith(("encoder.", "others."))}


def _with_one_more_rater(member: Network) -> dict[str, Tensor]:
    """The axes that are longer in this head are those that run over the raters."""
    crowd = member.crowd
    crowd = replace(crowd, raters=[*crowd.raters, ""], n_votes=[*crowd.n_votes, 1])
    with torch.random.fork_rng([]):
        wider = type(member)(**member.hparams)
        spec = replace(member.spec, crowds={member.question: crowd})
        wider.build_head(spec, member.question, member.width)
    return _head_state(wider)
