# One task a GPU, started by srun. scripts/train.sbatch sets the numbers from the allocation:
# devices must equal --ntasks-per-node, and num_nodes must equal --nodes.
trainer:
  accelerator: gpu
  strategy: ddp
  devices: 4
  num_nodes: 2
  precision: bf16-mixed
