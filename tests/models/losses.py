from lm_lightning.batch import packed


def loss_of(model, inputs, targets, documents=None):
    """The summed training loss, each target's nats, and the means that are logged."""
    total, _, nats, means = model.training_loss({"inputs": inputs, "targets": targets} | packed(documents))
    return total, nats, means
