# The names that a study knows, for config.py and plan.py.

# The keys of a study's config.
keys: [extends, data, methods, baseline, seeds, folds, metric, fit_configs, settings, axes, trials, space]

# The settings of `fit` that a study decides itself.
set_by_the_study: [seed_everything, trainer.default_root_dir, resume, ckpt_path, data.source, data.fold,
  data.cross_fit]

# Left out of a run's key: these change no result, or the seed and the data's fingerprint stand for them.
not_in_key:
  - seed_everything
  - checkpoint_minutes
  - data.source
  - data.cross_fit
  - data.num_workers
  - trainer.default_root_dir
  - trainer.enable_model_summary
  - trainer.enable_progress_bar
  - trainer.log_every_n_steps
  - trainer.logger
  - trainer.profiler

# The endings of the settings that may name a file, which then counts in a key by its content.
may_name_files: [.encoder, .first_step, .gold, .warm_start, .teacher, .unlabelled]

# The metrics that can pick the winner, as reports call them.
metrics: {pr_auc: PR AUC, roc_auc: ROC AUC, cross_entropy: cross-entropy}
