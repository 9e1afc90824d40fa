"""Build a model for some data, and make the spec that both then follow."""

from dataclasses import replace
from typing import TYPE_CHECKING

from marginal_abuse.encoding.pretrained import SCRATCH, load_pretrained, make_scratch
from marginal_abuse.errors import UserError
from marginal_abuse.models import Classifier, MultiRater
from marginal_abuse.models.spec import TrainingSpec
from marginal_abuse.training import provenance
from marginal_abuse.training.warm_start import Earlier

if TYPE_CHECKING:
    from marginal_abuse.training.datamodule import RaterDataModule


def prepare(model: Classifier, data: "RaterDataModule", seed: int) -> TrainingSpec:
    """A model that is already built keeps its weights, tokenizer and raters."""
    path = None if model.is_built else model.hparams["warm_start"]
    if earlier := Earlier.load(path) if path else None:
        earlier.check_settings(model)
        earlier.check_filters(data.settings())
        data.inherit(earlier.record, earlier.path)
        earlier.check_labels(data.questions)
    if data.teacher and isinstance(model, MultiRater):
        raise UserError(
            f"{type(model).__name__} learns from raters' votes, and would ignore the teacher. "
            "Use `distil`, or a method with one head, such as majority_soft."
        )
    training = data.training_split(seed)
    data.split("val")  # bad input should fail before an encoder is fetched
    settings = data.settings()
    record = provenance.remember(data.questions, training, data.earlier, data.source.group)
    crowds = training.crowds
    tasks = {name: crowd.task for name, crowd in crowds.items()}
    model.check_questions(tasks)
    if model.is_built:
        if (model.spec.tasks, bool(model.spec.context)) != (tasks, bool(training.context)):
            raise UserError("This model was built for other questions, classes or context.")
        for member in model.members:
            member.check_raters(crowds[member.question])
        model.follow(replace(model.spec, seed=seed, data_settings=settings, data_record=record))
        return model.spec
    name, readout = model.hparams["encoder"], model.readout
    if earlier:
        encoder, tokenizer = earlier.encoder, earlier.tokenizer
    elif name == SCRATCH:
        encoder, tokenizer = make_scratch([" ".join(parts) for parts in training.inputs()], readout)
    else:
        encoder, tokenizer = load_pretrained(name, readout)
    length = model.length_for(encoder)
    spec = TrainingSpec(crowds, tokenizer, length, seed, settings, record, training.context)
    if earlier:
        earlier.build(model, spec)
    else:
        model.build(spec, encoder)
    return spec
