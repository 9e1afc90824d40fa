# Every GPU of one machine. Before Ampere, use --trainer.precision 16-mixed.
trainer:
  accelerator: gpu
  devices: auto
  precision: bf16-mixed
