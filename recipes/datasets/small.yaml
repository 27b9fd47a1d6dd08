# The whole pipeline on real r2SCAN labels, cut down until the tests can run it: a minimal basis,
# a coarse grid and few structures. Its model is of no use.
elements: [H, Li]
generate:
  - monomers
  - {subset: dimers, distances: 3}
  - subset: mc3d_cluster
    count: 24
    max_atoms: 3
    from:
      subset: mc3d_rattled
      from: {subset: mc3d_random, from: binary_random}
label:
  with: pyscf
  settings: {basis: sto-3g, grid: 1, density_fit: false, max_scf: 30}
clean:
  training: {from: starter, epochs: 5, batch_atoms: 24}
split:
  fractions: [70, 15, 15]
train: {from: starter, epochs: 8, batch_atoms: 24}
