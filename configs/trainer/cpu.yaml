# One process on all cores. On a processor with AVX512-BF16 or AMX, add
# --trainer.precision bf16-mixed; on any other it is slower.
trainer:
  accelerator: cpu
  devices: 1
  precision: 32-true
