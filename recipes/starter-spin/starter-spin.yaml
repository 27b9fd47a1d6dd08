# The built-in spin model. Run prepare.py first, then: limpet train starter-spin.yaml
# For the same network without spins, add: --no-spin -o data/no-spin.safetensors
output: data/starter-spin.safetensors
data:
  - path: data/train.xyz
    validation: data/validation.xyz
spin: true
size: tiny
zbl: true
direct: false
epochs: 200
batch_atoms: 64
