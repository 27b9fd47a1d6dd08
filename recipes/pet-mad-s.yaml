# PET-MAD-1.5-S, as section III.1 and Table 3 of the MAD-1.5 paper train it. Put the data set's
# files beside this one. The paper does not say which version of PET-OMat it starts from.
#
#   torchrun --nproc-per-node 4 -m limpet train pet-mad-s.yaml
from: pet-omat-s
output: pet-mad-s.safetensors
data:
  - path: mad-1.5-r2scan-train.xyz
    validation: mad-1.5-r2scan-val.xyz
    energy_key: atomization_energy
    theory: r2SCAN
  # Take the frames of the r2SCAN validation and test files out of this one first.
  - path: mad-1.5-pbe.xyz
    head: energy/pbe
    theory: PBE
    keep_head: false
direct: true
epochs: 200
batch_atoms: 3860  # 256 structures of the data set's mean size
optimizer: adamw
learning_rate: 1e-4
weight_decay: 1e-5
warmup: 0.1
loss: {kind: rmse, energy: 10, forces: 1, stress: 1, direct_forces: 0.1, direct_stress: 0.1}
