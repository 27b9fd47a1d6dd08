# The built-in spin model. Run prepare.py first, then: limpet train starter-spin.yaml
output: data/starter-spin.safetensors
data:
  - path: data/train.xyz
    validation: data/validation.xyz
spin: true
size: tiny
zbl: true
direct: false
epochs: 250
batch_atoms: 64
# Short of the third neighbours, which the training orderings cannot tell from the first.
exchange_cutoff: 5.3
loss: {energy: 3.0}
