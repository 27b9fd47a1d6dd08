# From nothing to a calibrated model of small clusters, on r2SCAN labels from PySCF:
#
#   limpet build recipes/datasets/light-elements.yaml
elements: [H, Li, Be]
generate:
  - monomers
  - dimers
  - {subset: trimers, count: 30}
  # With no crystals to start from, make some: fcc and bcc cells, packed by covalent radii.
  - subset: mc3d_cluster
    count: 200
    max_atoms: 4
    from:
      subset: mc3d_rattled
      from: {subset: mc3d_random, from: binary_random}
label:
  with: pyscf
  # Cheaper than the defaults, which are def2-TZVP, grid 3 and 200 cycles.
  settings: {basis: def2-SVP, grid: 2, max_scf: 40}
clean:
  training: {from: starter, epochs: 30, batch_atoms: 64}
split:
  group: parent
train: {from: starter, epochs: 80, batch_atoms: 64}
