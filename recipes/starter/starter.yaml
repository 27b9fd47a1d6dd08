# The starter model. Run prepare.py first, then: limpet train recipes/starter/starter.yaml
output: data/starter.safetensors
data:
  - path: data/broad-pbe-train.xyz.gz
    validation: data/broad-pbe-val.xyz.gz
    theory: PBE
  # Also PBE, from other codes and settings, so each has its own energy zero.
  - path: data/eos-train.xyz
    own_offsets: true
    repeat: 0.5
  - path: data/silicon-train.xyz.gz
    own_offsets: true
    repeat: 0.3
size: tiny
zbl: true
direct: true
epochs: 36
learning_rate: 3e-3
weight_decay: 0.1
warmup: 0.03
loss: {energy: 1.0, forces: 1.5, stress: 0.5, direct_forces: 1.0, direct_stress: 0.05}
