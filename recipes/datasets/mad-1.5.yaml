# MAD-1.5 and PET-MAD-1.5-S, as sections II and III.1 of the paper make them. It has not been run.
#
# Put beside this file the four sets of structures that it names, and FHI-aims's folder
# species_defaults/defaults_2020/tight. The counts are those of the paper's Table 2, which
# leaves out its failures.
generate:
  - {subset: mc3d, parents: mc3d.xyz}
  - {subset: mc3d_rattled, parents: mc3d.xyz, count: 29228}
  - {subset: mc3d_random, parents: mc3d.xyz, count: 2117}
  - {subset: mc3d_surface, parents: mc3d.xyz, count: 4958}
  - {subset: mc3d_cluster, parents: mc3d.xyz, count: 4490}
  - {subset: mc3d_cluster, from: {subset: mc3d_rattled, parents: mc3d.xyz}, count: 4491}
  - {subset: mc2d, parents: mc2d.xyz}
  - {subset: shiftml_molcrys, parents: shiftml.xyz}
  - {subset: shiftml_molfrags, parents: shiftml.xyz}
  - monomers
  - dimers
  - {subset: trimers, count: 2481}
  - {subset: mc3d_ext, parents: mc3d-extended.xyz}
  - {subset: mc3d_random_ext, parents: mc3d.xyz, count: 5574}
  - binary_random

# With no command, each calculation is left as a folder for a batch system.
label:
  - with: aims
    settings: {species_dir: tight}
  # The paper has PBE labels for only a part of the structures.
  - with: aims
    settings: {species_dir: tight, xc: PBE}
    head: pbe
    keep_head: false

# The paper gives the size of its preliminary model, but not how it was trained.
clean:
  training: {from: pet-omat-s, epochs: 20, batch_atoms: 3860, optimizer: adamw, learning_rate: 1e-4}

train:
  from: pet-omat-s
  direct: true
  epochs: 200
  batch_atoms: 3860  # 256 structures of the data set's mean size
  optimizer: adamw
  learning_rate: 1e-4
  weight_decay: 1e-5
  warmup: 0.1
  loss: {kind: rmse, energy: 10, forces: 1, stress: 1, direct_forces: 0.1, direct_stress: 0.1}
