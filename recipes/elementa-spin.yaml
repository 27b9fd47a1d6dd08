# PET-OMat-S with spins, fine-tuned on ELEMENTA's spin set for MAG188; see docs/mag188.md.
# It has run only on a small stand-in, so its length, batch and rate are untuned. In this folder:
#
#   hf download kairosmaterial/ELEMENTA ELEMENTA_spin.extxyz.tar.zst --repo-type dataset --local-dir .
#   hf download kairosmaterial/MAG188 --repo-type dataset --local-dir MAG188
#   torchrun --nproc-per-node 4 -m limpet train elementa-spin.yaml
#   limpet benchmark mag188 MAG188 -m pet-omat-s-spin.safetensors --spin given
from: pet-omat-s
output: pet-omat-s-spin.safetensors
data:
  - path: ELEMENTA_spin.extxyz.tar.zst  # streamed; it is never unpacked
    theory: PBE (Materials Project settings)
    # magmoms_key: NAME  # if the column of site moments is not called magmoms
exclude: MAG188/MAG188-SAMPLE/mag188_sample.extxyz  # no frame of its reduced formulas is used
split_by: formula  # the steps of a relaxation are too alike to validate one another
spin: true
direct: false  # a spin model's forces are always the energy's gradient
epochs: 10
batch_atoms: 2048
optimizer: adamw
learning_rate: 2e-4
warmup: 0.05
loss: {energy: 5}  # relaxed states of one material differ in energy, and hardly in forces
