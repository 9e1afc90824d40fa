# Logs to Weights & Biases too. Needs the `wandb` extra, and `wandb login` or WANDB_MODE=offline.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: marginal_abuse
