# The paper's Table 5: ways to pool the raters' heads. Each weight of the double loss is a method
# of its own, so that the choice among them is made on validation.
methods:
  - majority
  - multi_label
  - {name: multi_label_vote, config: multi_label, settings: {model.pooling: vote}}
  - multi_label_two_step
  - multi_label_label_model
  - {name: multi_label_beta_0.1, config: multi_label_double_loss, settings: {model.beta: 0.1}}
  - {name: multi_label_beta_0.3, config: multi_label_double_loss, settings: {model.beta: 0.3}}
  - {name: multi_label_beta_1, config: multi_label_double_loss, settings: {model.beta: 1.0}}
  - {name: multi_label_beta_3, config: multi_label_double_loss, settings: {model.beta: 3.0}}
  - multi_task
  - {name: multi_task_vote, config: multi_task, settings: {model.pooling: vote}}
  - multi_task_two_step
  - multi_task_label_model
  - {name: multi_task_beta_0.1, config: multi_task_double_loss, settings: {model.beta: 0.1}}
  - {name: multi_task_beta_0.3, config: multi_task_double_loss, settings: {model.beta: 0.3}}
  - {name: multi_task_beta_1, config: multi_task_double_loss, settings: {model.beta: 1.0}}
  - {name: multi_task_beta_3, config: multi_task_double_loss, settings: {model.beta: 3.0}}
